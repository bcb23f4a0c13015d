"""Random formulas on random layouts: each engine against the portable one and against NumPy.

`--hypothesis-profile long` runs six times as many cases. A failure names its seed.
"""

import functools
import math
import operator

import numpy as np
import pytest
from hypothesis import settings
from layouts import DTYPES, FLOATS, scattered

import xpmetrics as xm
from xpmetrics._engines.cpu import layout
from xpmetrics._engines.cuda.geometry import BLOCK
from xpmetrics._inputs.backends import NUMPY
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.rules import RUN_LENGTH

pytestmark = pytest.mark.emulated

# On small multiples of 1/4 these round nothing, so they may feed steps and comparisons.
EXACT_UNARY = ["abs", "negative", "positive", "square", "sign", "floor", "ceil", "trunc", "round"]
EXACT_BINARY = ["add", "subtract", "multiply", "maximum", "minimum"]
COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
LOGICAL = ["logical_and", "logical_or", "logical_xor"]
TESTS = ["isnan", "isinf", "isfinite", "logical_not"]
# The others, by the range of arguments in which they are well conditioned.
ANYWHERE = ["sin", "cos", "tanh", "asinh", "atan"]
NEAR_ZERO = ["exp", "expm1", "log1p", "tan", "sinh", "cosh", "asin", "acos", "atanh"]
ABOVE_ONE = ["sqrt", "log", "log2", "log10", "reciprocal", "acosh"]
SMOOTH_BINARY = ["divide", "pow", "atan2", "hypot", "logaddexp", "copysign"]
UNARY = EXACT_UNARY + TESTS + ANYWHERE + NEAR_ZERO + ABOVE_ONE
BINARY = EXACT_BINARY + COMPARISONS + LOGICAL + SMOOTH_BINARY


class Plain:
    """The formula language in NumPy, on rows of samples. A weight of 0 drops a sample."""

    def __init__(self, weight):
        self._weight, self._total = weight, weight.sum(1, keepdims=True)

    def __getattr__(self, name):
        return getattr(np, name)

    def sum(self, x):
        return np.where(self._weight > 0, self._weight * x, 0).sum(1, keepdims=True)

    def mean(self, x):
        return self.sum(x) / self._total

    def count(self):
        return (self._weight > 0).sum(1, keepdims=True)

    def covariance(self, a, b):
        return self.mean((a - self.mean(a)) * (b - self.mean(b)))

    def var(self, x):
        return self.covariance(x, x)

    def variance_of_difference(self, a, b):
        return self.var(a - b)

    def max(self, x):
        return np.where(self._weight > 0, x, -np.inf).max(1, keepdims=True)

    def min(self, x):
        return np.where(self._weight > 0, x, np.inf).min(1, keepdims=True)

    def any(self, x):
        return self.sum(x) > 0

    def all(self, x):
        return self.sum(~x) == 0

    def rank(self, x):
        below = (self.sum(x < v) + self.sum(x == v) / 2 for v in np.unique(x))
        return sum((x == v) * weight for v, weight in zip(np.unique(x), below, strict=True))

    def median(self, x):
        order = np.argsort(np.where(self._weight > 0, x, np.inf))
        x, weight = (np.take_along_axis(a, order, 1) for a in (x, self._weight))
        excess = weight.cumsum(1) - self._total / 2
        ends = (reached.argmax(1, keepdims=True) for reached in (excess >= 0, excess > 0))
        return sum(np.take_along_axis(x, end, 1) for end in ends) / 2


class Random:
    """Builds the same formula from the same seed, with any `xp`."""

    def __init__(self, seed, xp, y_true, y_pred):
        self.rng, self.xp, self.inputs = np.random.default_rng(seed), xp, (y_true, y_pred)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def call(self, names, *operands):
        return getattr(self.xp, self.pick(names))(*operands)

    def exact(self, depth=1):
        if depth < 0:
            return self.pick(self.inputs)
        x, number = self.exact(depth - 1), self.pick([-1.5, 0.25, 2.0])
        ways = [
            lambda: self.call(EXACT_UNARY, x),
            lambda: self.call(EXACT_BINARY, x, self.exact(-1)),
            lambda: self.call(EXACT_BINARY, *self.pick([(x, number), (number, x)])),
            lambda: self.xp.where(self.condition(depth - 1), x, self.pick([number, -x])),
            lambda: self.xp.clip(x, -2.5, 3),
        ]
        return self.pick(ways)()

    def condition(self, depth=0):
        test = self.call(COMPARISONS, self.exact(depth), self.pick([*self.inputs, 1.0]))
        if depth < 0:
            return test
        return self.pick([test, ~test, self.call(LOGICAL, test, self.condition(depth - 1))])

    def smooth(self, depth=1):
        if depth < 0:
            return self.exact(0)
        x = self.smooth(depth - 1)
        small, large = x / (2 + 2 * abs(x)), 1.5 + abs(x)
        ways = [
            lambda: self.call(ANYWHERE, x),
            lambda: self.call(NEAR_ZERO, small),
            lambda: self.call(ABOVE_ONE, large),
            lambda: self.call(SMOOTH_BINARY, small + 1, self.xp.clip(self.exact(0), 0.5, 4)),
            lambda: self.pick([operator.add, operator.sub, operator.mul])(small, self.exact(0)),
            lambda: self.xp.where(self.condition(), x, small),
        ]
        return self.pick(ways)()

    def summary(self):
        xp, x = self.xp, self.smooth()
        ways = [
            lambda: self.call(["mean", "var", "max", "min"], x),
            lambda: self.call(["covariance", "variance_of_difference"], x, self.smooth(0)),
            lambda: xp.sum(x) / (1 + xp.sum(abs(x))) + 1 / xp.count(),
            lambda: xp.where(self.call(["any", "all"], self.condition()), xp.mean(x), 2.0),
            lambda: xp.mean(abs(x - self.call(["mean", "max"], self.smooth(0)))),
            lambda: xp.mean(x * xp.median(self.exact(0))),
            lambda: xp.mean(x * xp.rank(self.exact(-1))) / xp.sum(abs(x) * 0 + 1),
        ]
        return self.pick(ways[:4] * 3 + ways)()


def random_formula(xp, y_true, y_pred, *, seed):
    random = Random(seed, xp, y_true, y_pred)
    return random.summary() + random.summary() * 0.5


def every_statistic(xp, y_true, y_pred, *, seed):
    """Moves by far more than the tolerance if one sample is lost, repeated or misplaced."""
    moments = xp.covariance(y_true, y_pred) + xp.variance_of_difference(y_pred, y_true)
    return moments + xp.max(y_true * y_pred) + xp.mean(y_pred) + 1 / xp.count()


def with_steps(xp, y_true, y_pred, *, seed):
    return xp.mean(abs(y_pred - xp.mean(y_true)) * xp.median(y_true - y_pred))


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)} - {0})


VECTORS = [1, 4, 8, 16]
SHORT = around(*VECTORS, 32, layout.LONG_AXIS, 64, 128)
WIDE = around(BLOCK, RUN_LENGTH, layout.PANEL, 2 * layout.PANEL)
LONG = around(*(RUN_LENGTH * n for n in VECTORS), NUMPY.block_size, 2 * layout.TASK_WORK // 8)


def random_shape(rng, budget):
    shape = []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4])):
        sizes = SHORT if rng.random() < (0.7 if shape else 0.2) else WIDE + LONG
        fitting = [size for size in sizes if size <= budget // math.prod(shape)]
        shape.append(int(rng.choice(fitting or [1, 2, 3])))
    return tuple(rng.permutation(shape).tolist())


def random_values(rng, shape, dtype):
    if dtype in FLOATS:
        return rng.integers(-20, 21, shape) / 4
    return rng.integers(-5 * dtype.startswith("i"), 2 if dtype == "bool" else 6, shape) * 1.0


class Case:
    """Random data as plain values (`self.values`) and as a call on a backend (`self.call`)."""

    def __init__(self, seed, backend, budgets, dtypes):
        rng = np.random.default_rng(seed)
        shape = self.shape = random_shape(rng, rng.choice(budgets))
        ndim = len(shape)
        count = 1 if rng.random() < 0.6 else rng.integers(1, ndim + 1)
        axes = self.axes = tuple(sorted(rng.permutation(ndim)[:count].tolist()))

        def thinned(fixed=()):
            return [n if a in fixed or rng.random() < 0.7 else 1 for a, n in enumerate(shape)]

        types = {name: str(rng.choice(dtypes)) for name in ("y_true", "y_pred", "sample_weight")}
        values = {
            "y_true": random_values(rng, thinned(axes), types["y_true"]),
            "y_pred": random_values(rng, shape, types["y_pred"]),
        }
        if rng.random() < 0.5:
            weight = abs(random_values(rng, thinned(), types["sample_weight"]))
            if types["sample_weight"] in FLOATS:  # heavy samples end runs early
                weight *= 2.0 ** rng.integers(-4, 7, weight.shape)
            weight.flat[0] = 1
            values["sample_weight"] = weight
        if rng.random() < 0.4:
            values["where"], types["where"] = rng.random(thinned()) < rng.random() + 0.2, "bool"
        options = {"axis": axes}
        if len(axes) == 1 and rng.random() < 0.25:
            options["n_groups"] = int(rng.choice([1, 3, 9]))
            values["groups"] = rng.integers(options["n_groups"], size=shape[axes[0]])
            types["groups"] = str(rng.choice([d for d in dtypes if "int" in d]))

        self.weight = np.ones(shape) * values.get("sample_weight", 1) * values.get("where", 1)
        if types["y_pred"] in FLOATS:
            if rng.random() < 0.3:
                options["nan_policy"] = "omit"
                self.weight *= rng.random(shape) < 0.9
            values["y_pred"][self.weight == 0] = np.nan
        self.values, self.types, self.options = values, types, options
        self.call = {name: scattered(backend, v, types[name], rng) for name, v in values.items()}

    def __str__(self):
        shapes = {name: (v.shape, self.types[name]) for name, v in self.values.items()}
        return f"{shapes} {self.options}"

    def expected(self, formula, seed):
        outputs = [a for a in range(len(self.shape)) if a not in self.axes]
        result_shape = [self.shape[a] for a in outputs]

        def rows(values):
            ordered = np.broadcast_to(values, self.shape).transpose(*outputs, *self.axes)
            return ordered.reshape(math.prod(result_shape), -1)

        def scored(weight):
            y_true, y_pred = (np.nan_to_num(rows(self.values[n])) for n in ("y_true", "y_pred"))
            with np.errstate(all="ignore"):
                score = formula(Plain(weight), y_true, y_pred, seed=seed)[:, 0]
            return np.where(weight.any(1), score, np.nan).reshape(result_shape)

        if "groups" not in self.values:
            return scored(rows(self.weight))
        groups = range(self.options["n_groups"])
        return np.stack([scored(rows(self.weight) * (self.values["groups"] == g)) for g in groups])


def check(backend, formula, seeds, *, budgets, dtypes=DTYPES):
    metric = xm.metric(best=None, direction=None, listed=False)(formula)
    for seed in seeds:
        case = Case(seed, backend, budgets, dtypes)
        varied = seed if formula is random_formula else 0
        found = backend.numpy(metric(**case.call, **case.options, seed=varied))
        references = [case.expected(formula, varied)]
        if backend.engine != "portable":
            with xm.use_engine("portable"):
                references.append(backend.numpy(metric(**case.call, **case.options, seed=varied)))
        tolerance = max(10 * backend.tolerance, 4 * float(np.finfo(found.dtype).eps))
        for expected in references:
            assert found.shape == expected.shape, f"seed {seed}: {case}"
            np.testing.assert_allclose(
                found, expected, tolerance, tolerance, err_msg=f"seed {seed}: {case}"
            )


def seeds(backend, share):
    """Each backend has seeds of its own, and fewer where a case takes long to compile."""
    effort = {"numpy": 2, "jax-portable": 0.04, "cuda-emulated": 0.12}.get(backend.name, 0.4)
    first = sum(backend.name.encode()) * 10**6
    cases = 5 * math.sqrt(settings().max_examples)  # one costs as much as many plain examples
    return range(first, first + math.ceil(cases * effort * share))


def test_random_formulas(backend):
    check(backend, random_formula, seeds(backend, 1), budgets=[3000])


@pytest.mark.parametrize(("formula", "share"), [(every_statistic, 1), (with_steps, 0.3)])
def test_random_layouts_around_every_boundary(backend, formula, share):
    dtypes = ["float64", "float64", "float32", "int32"]
    budgets = [5000] * 4 + [40_000] * 3 + [300_000]
    check(backend, formula, seeds(backend, share), budgets=budgets, dtypes=dtypes)


@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
def test_dense_arrays_at_every_boundary(backend, weighted):
    shapes = [(n, 1) for n in SHORT + WIDE + LONG] + [(n, 3) for n in LONG[:-3]]
    shapes += [(9, n) for n in SHORT + WIDE] + [(RUN_LENGTH + 1, n) for n in (17, 129)]
    if backend.engine == "portable":  # its only boundary is the block
        shapes = [(NUMPY.block_size + 1, 3)] + [(9, NUMPY.block_size // 8)] * backend.has_float64
    metric = xm.metric(best=None, direction=None, listed=False)(every_statistic)
    rng = np.random.default_rng(0)
    for shape in shapes:
        y_true, y_pred = (random_values(rng, shape, "float64") for _ in range(2))
        weight = 2.0 ** rng.integers(-4, 7, shape) if weighted else np.ones(shape)
        data = backend.array(y_true), backend.array(y_pred)
        given = backend.array(weight) if weighted else None
        found = backend.numpy(metric(*data, sample_weight=given, axis=0, seed=0))
        expected = every_statistic(Plain(weight.T), y_true.T, y_pred.T, seed=0)[:, 0]
        np.testing.assert_allclose(found, expected, *[backend.tolerance] * 2, err_msg=str(shape))


def test_a_second_pass_gives_each_output_its_own_summary(backend):
    """Wide enough for several panels, and for several of the portable engine's blocks."""
    y_true, y_pred = np.random.default_rng(0).normal(size=(2, 3, NUMPY.block_size // 2))
    found = xm.relative_absolute_error(backend.array(y_true), backend.array(y_pred), axis=0)
    y_true, y_pred = (backend.numpy(backend.array(side)).astype(float) for side in (y_true, y_pred))
    expected = abs(y_pred - y_true).sum(0) / abs(y_true - y_true.mean(0)).sum(0)
    np.testing.assert_allclose(backend.numpy(found), expected, backend.tolerance)


def test_the_table_above_holds_every_elementwise_function():
    import array_api_strict

    standard = {name for name in dir(array_api_strict._elementwise_functions) if name[0] != "_"}
    assert standard & set(vars(Namespace)) - {"clip", "asarray", "where"} == {*UNARY, *BINARY}


@xm.metric(best=None, direction=None, listed=False)
def operation(xp, y_true, y_pred, *, name):
    """A NaN in the data would spoil the score whatever the formula, so 777 stands for one."""
    operands = [xp.where(x == 777, xp.nan, x) for x in (y_true, y_pred)]
    return xp.sum(getattr(xp, name)(*operands[: 1 + (name in BINARY)]))


def test_every_operation_equals_numpy_at_the_edges(backend):
    sizes = [0, 1e-8, 0.5, 1, 1.5, 2, 2.5, 3, 30, math.inf]
    values = np.array([*sizes, *(-float(size) for size in sizes), 777], "float32").astype(float)
    a, b = (grid.reshape(1, -1) for grid in np.meshgrid(values, values))
    metrics = {name: functools.partial(operation, name=name) for name in UNARY + BINARY}
    found = xm.evaluate(backend.array(a), backend.array(b), metrics, axis=0).to_python()
    wide = "float64" if backend.has_float64 else "float32"
    a, b = (np.where(x == 777, np.nan, x)[0].astype(wide) for x in (a, b))
    for name in metrics:
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(*(a, b)[: 1 + (name in BINARY)]) * 1.0
        tolerance = backend.tolerance / 10
        np.testing.assert_allclose(found[name], expected, tolerance, 1e-37, err_msg=name)
