"""`xm.metric`: a user's formula gets everything that a built-in one has."""

import dataclasses
import functools
import gc
import inspect
import math
import pickle
import weakref

import cloudpickle
import numpy as np
import pytest

import xpmetrics as xm
from xpmetrics import _cache, _metric, _scoring
from xpmetrics._engines.cpu import launch
from xpmetrics._plan import graph

T = np.array([1.0, 2, 4, 7, 11])
P = np.array([2.0, 1, 5, 5, 12])
W = np.array([1.0, 0, 2, 1, 4])
unlisted = xm.metric(best=0.0, direction="lower", listed=False)


@unlisted
def mean_cubed_error(xp, y_true, y_pred):
    """The mean of the cubed errors."""
    return xp.mean(xp.abs(y_pred - y_true) ** 3)


@unlisted
def skewness(xp, y_true, y_pred):
    error = y_pred - y_true
    return xp.mean((error - xp.mean(error)) ** 3) / xp.std(error) ** 3


@unlisted
def upper_quartile(xp, y_true, y_pred):
    return xp.quantile(y_pred - y_true / 2, 0.75)


IN_NUMPY = {
    mean_cubed_error: lambda y, p: np.mean(abs(p - y) ** 3),
    skewness: lambda y, p: np.mean((p - y - np.mean(p - y)) ** 3) / np.std(p - y) ** 3,
    upper_quartile: lambda y, p: np.quantile(p - y / 2, 0.75, method="averaged_inverted_cdf"),
}


@pytest.mark.parametrize("metric", IN_NUMPY, ids=lambda metric: metric.__name__)
def test_gets_weights_masks_axes_groups_and_streaming(backend, metric):
    plain, array = IN_NUMPY[metric], backend.array
    y_true, y_pred, rows = array(T), array(P), np.repeat(range(5), W.astype(int))

    def check(found, expected):
        np.testing.assert_allclose(backend.numpy(found), expected, backend.tolerance)

    check(metric(y_true, y_pred, sample_weight=array(W)), plain(T[rows], P[rows]))
    check(metric(y_true, y_pred, where=array(W > 0)), plain(T[W > 0], P[W > 0]))
    check(metric(y_true, array([P, P * P]), axis=-1), [plain(T, P), plain(T, P * P)])
    grouped = metric(array([*T, *P]), array([*P, *T]), groups=[0] * 5 + [1] * 5)
    check(grouped, [plain(T, P), plain(P, T)])
    accumulator = xm.Accumulator([metric, "r2"])
    for part in (slice(0, 2), slice(2, 5)):
        accumulator.update(y_true[part], y_pred[part])
    check(accumulator.compute()[metric.__name__], plain(T, P))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda xp, y, p: xp.sum(p - y) / y.size + xp.sum(p) / y.shape[0], 5),
        (lambda xp, y, p: xp.var(y, correction=1) + xp.std(p, axis=0), 16.5 + 14.8**0.5),
        (lambda xp, y, p: xp.vecdot(y, p) + xp.count_nonzero(y > p), 193),
        (lambda xp, y, p: xp.mean(xp.astype(p - 5, xp.bool)) + xp.min(xp.ones_like(y)), 1.6),
        (lambda xp, y, p: xp.mean(y) + xp.finfo(y.dtype).eps * 2**52, 6),
        (lambda xp, y, p: xp.mean(np.float64(12) - y) + np.int8(2) ** xp.min(y), 9),
        (lambda xp, y, p: xp.sum(np.float32(2) < y) + xp.sum(np.True_ & (y > 7)), 4),
        (lambda xp, y, p: xp.max(xp.mean(y) - p) + xp.sqrt(4), 6),
        (lambda xp, y, p: xp.variance_of_difference(y > 3, p > 5), 0.24),
        (lambda xp, y, p: xp.max(xp.hypot(y * 3e200, y * 4e200)) / 1e200, 55),
        (lambda xp, y, p: xp.all(y > 0), 1),
        (lambda xp, y, p: 7, 7),
    ],
)
@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_usual_ways_to_write_a_formula(formula, expected, engine):
    with xm.use_engine(engine):
        assert unlisted(formula)(T, P) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "formula",
    [
        lambda xp, y, p: xp.mean(y > p),
        lambda xp, y, p: xp.mean(y),
        lambda xp, y, p: xp.mean(xp.where(p > 0, p, y)),
        lambda xp, y, p: xp.mean(xp.where(xp.isnan(p), y, p)),
        lambda xp, y, p: xp.mean(y + xp.pow(p, 0) + xp.copysign(1, p)),
        lambda xp, y, p: xp.min(xp.clip(p, 0, 1) * xp.sign(y)),
    ],
)
def test_a_formula_cannot_hide_a_nan(formula):
    assert math.isnan(unlisted(formula)(T, [2, 1, math.nan, 5, 12]))


def test_a_constant_column_equals_its_mean_exactly():
    @unlisted
    def off_the_mean(xp, y_true, y_pred):
        return xp.sum((y_true != xp.mean(y_true)) | (xp.mean(y_true) - y_true != 0))

    assert off_the_mean([0.1] * 3, P[:3]) == 0


def assigns(xp, y, p):
    y[y > 0] = 1


@pytest.mark.parametrize(
    ("operation", "formula"),
    [
        ("branch on values", lambda xp, y, p: xp.mean(y) if xp.max(y) > 0 else 0),
        ("branch on values", lambda xp, y, p: max(xp.mean(y), 1)),
        (r"float\(\)", lambda xp, y, p: math.sqrt(xp.mean(y))),
        (r"int\(\)", lambda xp, y, p: int(xp.mean(y))),
        (r"len\(\)", lambda xp, y, p: xp.sum(y) / len(y)),
        (r"round\(\)", lambda xp, y, p: round(xp.sum(y), 2)),
        ("indexing", lambda xp, y, p: xp.mean(y[y > 0])),
        ("loops", lambda xp, y, p: sum(y)),
        ("assignment", assigns),
        ("%", lambda xp, y, p: xp.mean(y % 2)),
        ("//", lambda xp, y, p: xp.mean(y // 2)),
        ("@", lambda xp, y, p: y @ p),
        (r"\.mean", lambda xp, y, p: (y - p).mean()),
        ("numpy.mean", lambda xp, y, p: np.mean(y)),
        ("numpy.absolute", lambda xp, y, p: xp.mean(np.abs(y))),
        ("xp.cumulative_sum", lambda xp, y, p: xp.max(xp.cumulative_sum(y))),
        ("ndarray", lambda xp, y, p: xp.mean(y * W)),
        (r"xp.mean\(axis=1\)", lambda xp, y, p: xp.mean(y, axis=1)),
        ("xp.max needs a value per sample", lambda xp, y, p: xp.max(xp.mean(y))),
        ("xp.quantile needs one level", lambda xp, y, p: xp.quantile(y, 50)),
        ("end it with a reduction", lambda xp, y, p: y - p),
        ("end it with a reduction", lambda xp, y, p: None),
    ],
)
def test_what_a_plan_cannot_express_is_named(operation, formula):
    with pytest.raises(xm.FormulaError, match=operation):
        unlisted(formula)(T, P)


def test_a_formula_may_ask_what_is_available():
    assert unlisted(lambda xp, y, p: hasattr(xp, "fft") + hasattr(y, "detach"))(T, P) == 0


def test_a_declared_domain_is_enforced():
    @unlisted
    def rooted(xp, y_true, y_pred):
        xp.forbid(y_pred > 10, "needs y_pred <= 10")
        return xp.mean(y_pred)

    assert rooted(T, P, where=P < 10) == 3.25
    with pytest.raises(ValueError, match="rooted: needs y_pred <= 10"):
        rooted(T, P)


def test_a_bad_declaration_is_refused():
    with pytest.raises(ValueError, match="direction must be"):
        xm.metric(best=0, direction="down")
    with pytest.raises(ValueError, match="needs a best value"):
        xm.metric(best=None, direction="nearest")
    with pytest.raises(TypeError, match="use it as a decorator"):
        xm.metric(assigns, best=0, direction="lower")
    for formula in (lambda xp, y, p, axis=0: 0, lambda xp, y, p, **options: 0):
        with pytest.raises(TypeError, match="cannot take"):
            unlisted(formula)


def test_equal_parameters_of_another_type_are_not_confused():
    @unlisted
    def spelled(xp, y_true, y_pred, *, value):
        return len(repr(value))

    values = [1, 1.0, True, (1,), (1.0,)]
    assert [spelled(T, P, value=value) for value in values] == [1, 3, 4, 4, 6]


def test_a_parameter_that_could_change_unseen_is_refused():
    @unlisted
    def configured(xp, y_true, y_pred, *, config):
        return xp.mean(y_true) * config.factor

    for options in ({}, {"eq": False}):
        mutable = dataclasses.make_dataclass("Config", ["factor"], **options)(2)
        with pytest.raises(TypeError, match="config is a Config; pass a number"):
            configured(T, P, config=mutable)
    frozen = dataclasses.make_dataclass("Config", ["factor"], frozen=True)
    assert [configured(T, P, config=frozen(factor)) for factor in (2, 3)] == [10, 15]


@pytest.fixture
def sources(monkeypatch):
    """The source of each CPU kernel that the test builds."""
    built, compile_function = [], launch.compile_function

    def recorded(source, *rest):
        built.append(source)
        return compile_function(source, *rest)

    monkeypatch.setattr(launch, "compile_function", recorded)
    return built


def test_a_sweep_compiles_one_kernel(sources):
    @unlisted
    def hinge(xp, y_true, y_pred, *, margin):
        return xp.mean(xp.maximum(xp.abs(y_pred - y_true) - margin, 0) * 2) + margin

    for margin in (0.3, 0, 1, 2, 0.5, 1e-9):  # some equal the formula's other numbers
        expected = np.mean(np.maximum(abs(P - T) - margin, 0) * 2) + margin
        assert hinge(T, P, margin=margin) == pytest.approx(expected, rel=1e-14)
    assert len(sources) == 1


@pytest.mark.parametrize("metric", [xm.mean_pinball_loss, xm.d2_pinball_score])
def test_a_sweep_over_alpha_compiles_nothing_new(sources, metric):
    metric = unlisted(metric.definition.formula)  # other tests leave plans of their own behind
    metric(T, P, alpha=0.123)
    sources.clear()
    for alpha in np.linspace(0, 1, 11):
        metric(T, P, alpha=alpha)
    assert sources == []


def test_names_and_parameters_never_reach_generated_source(sources, monkeypatch):
    import cuda_host

    def formula(xp, y_true, y_pred, *, zebra_text, zebra_number):
        xp.forbid(y_true > 99, zebra_text)
        return xp.mean(xp.cosh(y_true * 0) * zebra_number)

    formula.__name__ = 'zebra"; }\n#error'
    metric = functools.partial(unlisted(formula), zebra_text="zebra */", zebra_number=4321.0)
    load = cuda_host.HostRuntime.load
    monkeypatch.setattr(cuda_host.HostRuntime, "load", lambda r, s: sources.append(s) or load(r, s))
    for engine in (xm.use_engine("auto"), cuda_host.emulated_cuda()):
        with engine:
            assert xm.evaluate(T, P, {"zebra key": metric})["zebra key"] == 4321
    assert len(sources) == 2
    for text in ("zebra", "4321", "40b0e1", "1.0e1"):  # the last two are 4321 in hexadecimal
        assert not any(text in source.lower() for source in sources)


def test_caches_are_bounded():
    def sweep(start):
        for step in range(start, start + _cache.CAPACITY):
            xm.mean_huber_loss(T, P, delta=1 + step / 4096)
        gc.collect()
        return len(graph._interned)

    dropped = unlisted(lambda xp, y, p: xp.mean(y))
    dropped(T, P)
    dropped = weakref.ref(dropped)
    first, second = sweep(0), sweep(_cache.CAPACITY)
    assert second < first * 1.2
    assert max(len(_scoring._calls), len(_metric._requests)) <= _cache.CAPACITY
    assert dropped() is None


def test_it_looks_and_pickles_like_a_function():
    assert mean_cubed_error.__doc__ == "The mean of the cubed errors."
    assert list(inspect.signature(mean_cubed_error).parameters)[:2] == ["y_true", "y_pred"]
    assert pickle.loads(pickle.dumps(mean_cubed_error)) is mean_cubed_error
    in_a_notebook = unlisted(lambda xp, y, p: xp.max(p - y))
    assert in_a_notebook(T, P) == 1
    assert pickle.loads(cloudpickle.dumps(in_a_notebook))(T, P) == 1


def test_a_name_goes_to_the_latest_metric_but_never_from_a_built_in_one():
    for factor in (1, 2):

        @xm.metric("own_short", "mae", best=0.0, direction="lower")
        def own_metric(xp, y_true, y_pred, *, factor=factor):
            return xp.mean(y_true) * factor

        found = xm.evaluate(T, P, ["OWN_METRIC", "own_short", "mae"]).to_python()
        assert list(found.values()) == [5 * factor, 5 * factor, 1.2]
    infos = [info for info in xm.list_metrics() if info.name == "own_metric"]
    assert [info[2:] for info in infos] == [(0.0, "lower", True, own_metric)]


def test_the_list_says_what_streams():
    @xm.metric(best=None, direction=None)
    def fussy(xp, y_true, y_pred, *, table):
        return xp.mean(y_true) * {"only": 1}[table]

    listing = xm.list_metrics()
    streams = {info.name: info.streams for info in listing}
    assert streams["r2_score"] is streams["adjusted_r2_score"] is True
    assert streams["mean_absolute_scaled_error"] is True
    assert streams["median_absolute_error"] is streams["willmott_index"] is False
    assert streams["minkowski_distance"] is streams["fussy"] is None
    lines = {line.split()[0]: line.split()[1:] for line in repr(listing).splitlines()}
    assert lines["r2_score"] == ["r2,", "nse", "1", "higher", "yes"]
    assert lines["minkowski_distance"] == ["0", "lower", "depends"]
    assert "<td>r2_score</td>" in listing._repr_html_()


def test_a_domain_may_depend_on_a_training_series():
    @xm.metric(best=0.0, direction="lower", series=("y_train",), listed=False)
    def scaled(xp, y_true, y_pred, *, y_train):
        scale = xp.naive_score(xm.mean_absolute_error, y_train, 1)
        xp.forbid(scale == 0, "y_train is flat")
        return xp.mean(xp.abs(y_pred - y_true)) / scale

    assert scaled([1, 2], [2, 5], y_train=[0, 4]) == 0.5
    with pytest.raises(ValueError, match="y_train is flat"):
        scaled([1, 2], [2, 5], y_train=[4, 4])
    with pytest.raises(ValueError, match="y_train is flat"):
        xm.Accumulator(scaled, y_train=[4, 4], nan_policy="raise").update([1, 2], [2, 5])
