"""The steps that need all samples at once, against brute force in exact arithmetic."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from xpmetrics._engines import Output, choose_engine, use_engine
from xpmetrics._engines.order import run_steps
from xpmetrics._engines.runner import make_runner
from xpmetrics._inputs.backends import NUMPY, backend_of
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import constant, node, variable
from xpmetrics._plan.namespace import Pairs
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, make_plan, make_sampling

X, Y = variable("x", per_sample=True), variable("y", per_sample=True)
LEVEL = variable("level")
LEVELS = (0, 0.1, 0.25, 0.5, 0.9, 1)
RANK, PREVIOUS = (node(op, (X,), per_sample=True) for op in ("rank", "previous"))
MEAN_DIFFERENCE = node("mean_difference", (X,))
PAIRS = [node("pairs", (X, Y), field) for field in Pairs._fields]


def quantile(level):
    level = level if level is LEVEL else constant(level)
    return [node("quantile", (X, level), part) for part in ("low", "high")]


QUANTILES = [step for level in LEVELS for step in quantile(level)]
STEPS = [*QUANTILES, RANK, PREVIOUS, MEAN_DIFFERENCE, *PAIRS]


@pytest.fixture(params=["auto", "portable"])
def engine(request):
    with use_engine(request.param):
        yield


@pytest.fixture
def library(backend):
    return backend_of(backend.array([0.0]))


def run_on_host(steps, x, y=None, weights=None, groups=None, level=None):
    """The compiled steps, which exist only within a plan. Boolean weights are a mask."""
    masked = weights is not None and weights.dtype == bool
    given = {X: x, Y: y, LEVEL: level, MASK if masked else SAMPLE_WEIGHT: weights}
    known = {name: array for name, array in given.items() if array is not None}
    sampling = make_sampling([], weighted=SAMPLE_WEIGHT in known, masked=masked, omit=False)
    plan, (codes, n_groups) = make_plan(steps, sampling), groups or (None, None)
    batch = Batch(NUMPY, Frame(x.shape, (1,), n_groups), known, codes)
    output = Output((len(plan.stages[-1].scan.scores), *batch.frame.result_shape), NUMPY.float)
    runner = make_runner(plan, batch, choose_engine(NUMPY, [x]), output, known)
    scores, stores = runner([*known.values(), *[codes] * bool(groups)])
    found = dict(zip(plan.outputs, [*scores[: output.shape[0]], *stores], strict=True))
    return [found[step] for step in steps]


def run(library, steps, x, y=None, weights=None, groups=None, level=None):
    """The steps from NumPy arrays to NumPy arrays."""
    if library is NUMPY and choose_engine(library, [x]).name == "cpu":
        return run_on_host(steps, x, y, weights, groups, level)

    def call(x, y, level, weights, codes):
        grouping = groups and (codes, groups[1])
        values = {key: a for key, a in {X: x, Y: y, LEVEL: level}.items() if a is not None}
        with library.quietly():
            return run_steps(library, steps, values, weights, grouping)

    if library.name == "JAX":  # one program compiles much sooner than its operations one by one
        call = pytest.importorskip("jax").jit(call)
    arrays = (x, y, level, weights, groups and groups[0])
    results = call(*(a if a is None else library.from_numpy(np.array(a)) for a in arrays))
    return [library.to_numpy(result) for result in results]


def tolerance(library):
    return 1e-5 if library.float == library.xp.float32 else 1e-13


def exact(step, x, y, weights):
    """What `step` is for one group of kept samples."""
    x, y, weights = x.tolist(), y.tolist(), [Fraction(w) for w in weights.tolist()]
    samples, total = list(zip(x, y, weights, strict=True)), sum(weights)

    def weight_where(holds):
        return sum(w for value, _, w in samples if holds(value))

    if step.op == "quantile":
        target = Fraction(str(step.args[1].detail)) * total
        if step.detail == "low":
            return min(v for v in x if weight_where(v.__ge__) >= target)
        return max(v for v in x if weight_where(v.__gt__) <= target)
    if step.op == "rank":
        return [weight_where(v.__gt__) + weight_where(v.__eq__) / Fraction(2) for v in x]
    if step.op == "previous":
        return [np.nan, *x[:-1]]
    pairs = [
        (0 if a == c else a - c, 0 if b == d else b - d, v * w)
        for (a, b, v), (c, d, w) in itertools.combinations(samples, 2)
    ]
    if step.op == "mean_difference":
        return 2 * sum(abs(dx) * (w / total**2) for dx, _, w in pairs)
    return {
        "surplus": sum(int(np.sign(dx) * np.sign(dy)) * w for dx, dy, w in pairs),
        "untied_first": sum(w for dx, _, w in pairs if dx),
        "untied_second": sum(w for _, dy, w in pairs if dy),
        "distinct_first": len(set(x)),
        "distinct_second": len(set(y)),
    }[step.detail]


def check(library, x, y, weights=None, groups=None, steps=STEPS):
    results = run(library, steps, x, y, weights, groups)
    codes, n_groups = groups or (np.zeros(x.shape[1]), 1)
    weights = np.ones(x.shape) if weights is None else weights
    for step, result in zip(steps, results, strict=True):
        assert result.shape == (x.shape if step.per_sample else (n_groups, len(x)))
        for row, group in itertools.product(range(len(x)), range(n_groups)):
            kept = (codes == group) & (weights[row] != 0)
            if kept.any():
                w = weights[row, kept]
                expected = np.array(exact(step, x[row, kept], y[row, kept], w), float)
                found = result[row, kept] if step.per_sample else result[group, row]
                scale = float(w.sum()) ** 2 if step.detail == "surplus" else 0
                np.testing.assert_allclose(
                    found,
                    expected,
                    rtol=tolerance(library),
                    atol=tolerance(library) * scale,
                    err_msg=f"{step} of row {row}, group {group}",
                )


def tied(rng, shape):
    return (rng.integers(-6, 7, shape) / 4).astype("float32")


@pytest.mark.parametrize("grouped", [False, True], ids=["whole", "grouped"])
@pytest.mark.parametrize("weighted", [False, True], ids=["even", "weighted"])
def test_every_step_matches_brute_force(library, weighted, grouped):
    rng, shape = np.random.default_rng(0), (3, 40)
    x, y = tied(rng, shape), tied(rng, shape)
    x[0], y[0] = rng.normal(size=(2, shape[1]))
    x[1, :8] = [np.inf, -np.inf, 0.0, -0.0] * 2
    y[1, 2:6] = np.inf
    weights = rng.integers(0, 4, shape) if weighted else None
    if weighted:
        x[weights == 0] = y[weights == 0] = np.nan
    groups = (rng.choice([-3, 0, 1, 3, 5, 99], shape[1]), 5) if grouped else None
    check(library, x, y, weights, groups)


@pytest.mark.parametrize("size", [1, 2, 3, 32, 33])
def test_sizes_at_the_edges_of_blocks(engine, size):
    rng = np.random.default_rng(size)
    x, y, weights = tied(rng, (2, size)), tied(rng, (2, size)), rng.integers(1, 4, (2, size))
    for w, groups in itertools.product((None, weights), (None, (rng.integers(0, 2, size), 2))):
        for steps in (STEPS, quantile(0.5), [MEAN_DIFFERENCE]):
            check(NUMPY, x, y, w, groups, steps)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16"])
def test_any_real_dtype(library, dtype):
    rng = np.random.default_rng(1)
    x, y, weights = rng.integers(0, 200, (3, 1, 8)) % [[[200]], [[2]], [[3]]]
    if dtype in ("int32", "int64") and library.float != library.xp.float32:
        x = x + 2**30  # more digits than float32 has
    steps = [*quantile(0.5), RANK, PREVIOUS, MEAN_DIFFERENCE]
    check(library, x.astype(dtype), y, weights.astype(dtype), steps=steps)


@pytest.mark.parametrize("size", [100, 300_000])
def test_equal_weights_equal_no_weights(library, size):
    x = np.tile(np.random.default_rng(2).permutation(size).astype("float32"), (3, 1))
    weights = np.broadcast_to([[0.1], [0.3], [1e-7 / 3]], x.shape)
    results = run(library, [*quantile(0.5), *quantile(0.1)], x, weights=weights)
    for result, place in zip(
        results, (size / 2 - 1, size / 2, size / 10 - 1, size / 10), strict=True
    ):
        np.testing.assert_array_equal(result, [[place] * 3])


def test_scaling_the_weights_moves_no_quantile(library):
    rng = np.random.default_rng(3)
    x, weights = rng.normal(size=(200, 12)), rng.integers(0, 4, (200, 12)) + np.eye(1, 12)
    scaled = np.concatenate([weights * scale for scale in (1, 0.1, 0.3, 1e-9, 7e11)])
    found = np.reshape(run(library, QUANTILES, np.tile(x, (5, 1)), weights=scaled), (-1, 5, 200))
    np.testing.assert_array_equal(found, np.repeat(found[:, :1], 5, axis=1))


def test_extreme_levels_find_the_lightest_samples(library):
    x, weights = np.array([[1.0, 2, 3, 4, 5]]), np.array([[0, 1e-30, 1, 1e-30, 0]])
    results = run(library, [*quantile(0), *quantile(1)], x, weights=weights)
    np.testing.assert_array_equal(np.ravel(results), [2, 2, 4, 4])


def test_a_light_group_keeps_its_digits_between_heavy_ones(library):
    rng = np.random.default_rng(4)
    x, y, codes = tied(rng, (1, 45)), tied(rng, (1, 45)), rng.integers(0, 3, 45)
    weights = rng.integers(1, 9, x.shape) * np.where(codes == 1, 2.0**-30, 2.0**30)
    check(library, x, y, weights, (codes, 3))


def test_a_level_for_each_group_and_output(library):
    x, codes = np.array([np.arange(8.0), -np.arange(8.0)]), np.arange(8) % 2
    level = np.array([[0, 0.5], [0.6, 1]])
    low, high = run(library, quantile(LEVEL), x, groups=(codes, 2), level=level)
    np.testing.assert_array_equal([low, high], [[[0, -4], [5, -1]], [[0, -2], [5, -1]]])
    low, high = run(library, quantile(LEVEL), x, level=level[:1])
    np.testing.assert_array_equal([low, high], [[[0, -4]], [[0, -3]]])


@pytest.mark.parametrize("groups", [None, (np.array([0, 7, 2, 2, -1, 0]), 4)])
def test_a_spoiled_row_harms_no_other(library, groups):
    x = np.tile([3.0, 1, 2, 2, 5, 4], (7, 1))
    weights = np.ones_like(x)
    x[1, 2], x[2] = np.nan, -np.nan
    weights[3], weights[4, 1], weights[5, 2], weights[6, 0] = 0, np.nan, -9, np.inf
    together = run(library, STEPS, x, x[::-1], weights, groups)
    alone = run(NUMPY, STEPS, x[:1], x[-1:], weights[:1], groups)
    for step, found, expected in zip(STEPS, together, alone, strict=True):
        kept = slice(None) if groups is None else [0, 2, 3, 5] if step.per_sample else [0, 2]
        found, expected = (a[0, kept] if step.per_sample else a[kept, 0] for a in (found, expected))
        np.testing.assert_allclose(found, expected, rtol=tolerance(library))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["smooth", "tied", "close", "crowded"])
def test_long_columns_match_scipy(kind, dtype):
    rng = np.random.default_rng(5)
    x, y = rng.normal(size=(2, 2, 140_001))
    if kind == "tied":
        x, y = np.round(3 * x), np.round(x + y)
    if kind == "close":  # a few samples share all but their last bits
        x = np.round(x, 4) * (1 + rng.integers(0, 3, x.shape) * float(np.finfo(dtype).eps))
    if kind == "crowded":  # most do, although the range is wide
        x = np.sign(y) * (1 + rng.integers(0, 5000, x.shape) * float(np.finfo(dtype).eps))
    x, y, weights = x.astype(dtype), y.astype(dtype), rng.integers(0, 3, x.shape)
    steps = [*quantile(0.3), RANK, *PAIRS[:3]]
    for w in (None, weights):
        low, high, rank, surplus, first, second = run(NUMPY, steps, x, y, w)
        for row in range(2):
            repeats = 1 if w is None else w[row]
            a, b = np.repeat(x[row], repeats), np.repeat(y[row], repeats)
            middle = np.quantile(a.astype(float), 0.3, method="averaged_inverted_cdf")
            assert (low[0, row] + high[0, row]) / 2 == pytest.approx(middle, rel=1e-15)
            np.testing.assert_array_equal(np.repeat(rank[row], repeats), stats.rankdata(a) - 0.5)
            tau = surplus[0, row] / np.sqrt(first[0, row] * second[0, row])
            assert tau == pytest.approx(stats.kendalltau(a, b).statistic, abs=1e-13)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("rows", [1, 3])
def test_threads_share_the_sorting(monkeypatch, rows, threads):
    monkeypatch.setenv("XPMETRICS_NUM_THREADS", str(threads))
    size = 300_001
    x = np.random.default_rng(9).permuted(np.tile(np.arange(size, dtype=float), (rows, 1)), axis=1)
    rank, spread = run(NUMPY, [RANK, MEAN_DIFFERENCE], x)
    np.testing.assert_array_equal(rank, x + 0.5)
    np.testing.assert_allclose(spread, (size**2 - 1) / (3 * size), rtol=1e-14)


def test_a_misleading_estimate_does_not_move_a_long_weighted_quantile():
    rng = np.random.default_rng(10)
    x, weights = rng.normal(size=(4, 2**17)), rng.integers(0, 3, (4, 2**17))
    x[0, ::4] += 100
    weights[1, ::4] = 0
    weights[2, 1] = 10**6
    x[3, :50_000], x[weights == 0] = np.inf, np.nan
    with use_engine("portable"):
        expected = run(NUMPY, QUANTILES, x, weights=weights)
    np.testing.assert_array_equal(run(NUMPY, QUANTILES, x, weights=weights), expected)


def test_long_sums_of_weights_do_not_drift(engine):
    size = 200_000
    x = np.random.default_rng(11).permutation(size)[None, :]
    rank, surplus = run(NUMPY, [RANK, PAIRS[0]], x, -x, np.full(x.shape, 0.1))
    np.testing.assert_allclose(rank, (x + 0.5) * 0.1, rtol=1e-14)
    np.testing.assert_allclose(surplus, -0.01 * size * (size - 1) / 2, rtol=1e-14)


def test_many_groups():
    rng, n_groups = np.random.default_rng(6), 100_000
    x, codes = rng.normal(size=(1, 3 * n_groups)), rng.permutation(3 * n_groups) // 3
    low, high = run(NUMPY, quantile(0.5), x, groups=(codes, n_groups))
    medians = np.median(x[0, np.argsort(codes)].reshape(-1, 3), axis=1)
    np.testing.assert_array_equal([low[:, 0], high[:, 0]], [medians, medians])


@pytest.mark.parametrize("weighted", [False, True])
def test_inputs_are_only_read_whatever_their_strides(engine, weighted):
    rng = np.random.default_rng(7)
    x, y = rng.normal(size=(60, 2)).T[:, ::-2], np.broadcast_to(rng.normal(size=30), (2, 30))
    weights = np.broadcast_to(rng.integers(0, 3, 30), x.shape) if weighted else None
    before, dense = [x.copy(), y.copy()], [x.copy(), y.copy()]
    for steps in (STEPS, quantile(0.5), [MEAN_DIFFERENCE]):
        expected = run(NUMPY, steps, x, y, weights)
        for columns in ((x, y), dense):
            for step, a, b in zip(
                steps, run_on_host(steps, *columns, weights), expected, strict=True
            ):
                kept = weights != 0 if weighted and step.per_sample else ...
                np.testing.assert_allclose(a[kept], b[kept], rtol=1e-14)
    np.testing.assert_array_equal([x, y, *dense], before * 2)


def torch_steps(steps, x, weights=None, groups=None):
    return run_steps(backend_of(x), steps, {X: x, Y: x * x}, weights, groups)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
class TestTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.fixture
    def arguments(self, torch, weighted, grouped):
        x = torch.from_numpy(np.random.default_rng(8).normal(size=(2, 9)))
        weights = (torch.arange(18.0).reshape(2, 9) % 4) if weighted else None
        return x, weights, (torch.arange(9) % 2, 2) if grouped else None

    def test_gradients(self, torch, arguments):
        x, weights, groups = arguments

        def smooth(x):
            x = x if weights is None else x.masked_fill(weights == 0, torch.nan)
            steps = [*quantile(0.5), MEAN_DIFFERENCE, PREVIOUS]
            *summaries, previous = torch_steps(steps, x, weights, groups)
            return *summaries, previous.nan_to_num()

        assert torch.autograd.gradcheck(smooth, x.requires_grad_())
        assert not any(r.requires_grad for r in torch_steps([RANK, *PAIRS], x, weights, groups))

    def test_no_value_is_read_on_the_host(self, torch, arguments):
        x, weights, groups = arguments
        weights = None if weights is None else weights.to("meta")
        groups = groups and (groups[0].to("meta"), groups[1])
        assert all(r.is_meta for r in torch_steps(STEPS, x.to("meta"), weights, groups))

    def test_vmap_and_tracing(self, torch, arguments):
        from torch.fx.experimental.proxy_tensor import make_fx

        x, weights, groups = arguments

        def call(x):
            results = torch_steps(STEPS, x, weights, groups)
            kept = 1 if weights is None else weights != 0
            return [r.nan_to_num() * kept if r.shape == x.shape else r for r in results]

        mapped = torch.vmap(call)(torch.stack([x, x.flip(1)]))
        torch.testing.assert_close([r[1] for r in mapped], call(x.flip(1)), check_dtype=False)
        torch.testing.assert_close(make_fx(call)(x)(x.flip(1)), call(x.flip(1)), check_dtype=False)


def test_jax_gradient():
    jax = pytest.importorskip("jax")
    x, weights = jax.numpy.array([[4.0, 1, np.nan, 2]]), jax.numpy.array([[2.0, 1, 0, 1]])

    def total(x):
        steps = [*quantile(0.5), MEAN_DIFFERENCE, RANK]
        return sum(r[0, 0] for r in run_steps(backend_of(x), steps, {X: x}, weights, None))

    gradients = jax.jit(jax.vmap(jax.grad(total)))(jax.numpy.stack([x, -x]))
    np.testing.assert_allclose(gradients[:, 0], [[1.5, -0.375, 0, 0.875], [0.5, 0.375, 0, 1.125]])
