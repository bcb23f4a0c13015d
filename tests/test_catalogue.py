"""Every metric against exact arithmetic, other libraries and the rules that all of them share."""

import dataclasses
import functools
import inspect
import math
import pickle

import numpy as np
import pytest
import sklearn.metrics
from references import BY_KEY, POINTWISE, REFERENCES, make_data

import xpmetrics as xm

N = 24
ENSEMBLES = [reference for reference in REFERENCES if reference.members]
# Metrics whose y_pred has one shape are scored together, in one plan.
FAMILIES = {"pointwise": POINTWISE} | {reference.name: [reference] for reference in ENSEMBLES}
COUNTS = np.array([1, 3, 0, 2, 1, 1, 4, 0] * (N // 8))
WEIGHTS = np.random.default_rng(1).uniform(0.1, 3, N) * (COUNTS > 0)

T = np.array([1.0, 2, 4, 7, 11])
P = np.array([2.0, 1, 5, 5, 12])


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def data_for(family, shape, seed=0):
    return make_data(shape, seed, members=family[0].members)


def scores(family, y_true, y_pred, **options):
    """Each metric's scores, flat, by reference."""
    options = {"multioutput": "raw_values"} | options
    found = xm.evaluate(y_true, y_pred, {row.key: row.metric for row in family}, **options)
    values = found.to_python()
    return {row: np.ravel(values[row.key]) for row in family}


def assert_agree(actual, expected, tolerance=1e-10, labels=None):
    """Compare two results of `scores` on the rows of `expected`, and report all that differ."""
    wrong = [
        (row, labels[index] if labels else index, found, wanted)
        for row in expected
        for index, (found, wanted) in enumerate(zip(actual[row], expected[row], strict=True))
        if not row.matches(found, wanted, tolerance)
    ]
    assert not wrong, "\n".join(map(str, wrong))


def exact(family, y_true, y_pred, weight=None):
    outputs = range(y_true.shape[1])
    return {row: [row.exact(y_true[:, j], y_pred[:, j], weight) for j in outputs] for row in family}


def joined(results):
    return {row: np.concatenate([result[row] for result in results]) for row in results[0]}


def without(result, trait):
    return {row: values for row, values in result.items() if not getattr(row, trait)}


def test_every_metric_has_a_reference():
    built_in = {
        info.name for info in xm.list_metrics() if info.function.__module__.startswith("xpmetrics.")
    }
    assert built_in == {row.name for row in REFERENCES}
    assert built_in <= set(xm.__all__)
    assert len(BY_KEY) == len(REFERENCES)


@pytest.mark.parametrize("row", [row for row in REFERENCES if row.peers], ids=repr)
def test_equals_other_libraries(row):
    y_true, y_pred = row.data(200)
    weight = np.random.default_rng(2).uniform(0, 2, 200)
    with xm.use_engine("portable"):  # spares a kernel per row; the other tests tie the engines
        plain, weighted = (row.metric(y_true, y_pred, sample_weight=w) for w in (None, weight))
    for peer in row.peers:
        expected = peer.score(y_true, y_pred)
        tolerance = 1e-6 if "float32" in str(getattr(expected, "dtype", "")) else 1e-10
        assert row.matches(plain, float(expected), tolerance), peer.library
        if peer.weighted:
            assert row.matches(weighted, peer.score(y_true, y_pred, sample_weight=weight))


def hard_columns(members, dtype):
    """Positive data that defeats naive formulas, as one output per case."""
    y, p = make_data(N, members=members)
    truth = y if members is None else np.broadcast_to(y[:, None], p.shape)
    offset, scale, nudge = (1e9, 1e149, 1e-9) if dtype == "float64" else (1e4, 1e12, 1e-3)
    cases = {
        "plain": (y, p),
        "offset": (y + offset, p + offset),
        "larger offset": (y + offset * 1000, p + offset * 1000),
        "near the series' edge": (y + 8, p + 8),
        "offset in the prediction": (y, p + offset),
        "offset in the truth": (y + offset, p),
        "large": (y * scale, p * scale),
        "small": (y / scale, p / scale),
        "many magnitudes": (y**9, p**9),
        "nearly perfect": (y, truth + (p - truth) * nudge),
        "perfect": (y, truth),
        "ties": (np.ceil(y * 2), np.ceil(p * 2) * 1.01),
        "constant truth": (y * 0 + 0.1, p),
        "constant prediction": (y, p * 0 + 0.1),
        "constant and perfect": (y * 0 + 0.1, p * 0 + 0.1),
    }
    y_true, y_pred = (
        np.stack(side, axis=1).astype(dtype) for side in zip(*cases.values(), strict=True)
    )
    return list(cases), y_true, y_pred


@functools.cache
def hard_case(name, dtype, weighted):
    labels, y_true, y_pred = hard_columns(FAMILIES[name][0].members, dtype)
    weight = WEIGHTS.astype(dtype) if weighted else None
    return labels, y_true, y_pred, weight, exact(FAMILIES[name], y_true, y_pred, weight)


@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("name", FAMILIES)
def test_equals_exact_arithmetic(backend, name, weighted):
    dtype = "float64" if backend.has_float64 else "float32"
    labels, y_true, y_pred, weight, expected = hard_case(name, dtype, weighted)
    found = scores(
        FAMILIES[name],
        backend.array(y_true),
        backend.array(y_pred),
        sample_weight=backend.array(weight),
    )
    assert_agree(found, expected, backend.tolerance, labels)


def test_signed_data_and_zeros():
    family = [row for row in POINTWISE if not row.positive]
    y, p = make_data(N, positive=False)
    y_true = np.stack([y, -y - 5, np.round(y / 3), y * 1e100, y * 1e-100], axis=1)
    y_pred = np.stack([p, p, np.round(p / 3), p * 1e-100, p * 1e100], axis=1)
    with xm.use_engine("portable"):
        assert_agree(scores(family, y_true, y_pred), exact(family, y_true, y_pred))


def test_one_sample(family):
    y_true, y_pred = data_for(family, (1, 2))
    assert_agree(scores(family, y_true, y_pred), exact(family, y_true, y_pred))


@pytest.mark.parametrize("side", [0, 1], ids=["y_true", "y_pred"])
def test_a_nan_spoils_its_output_and_no_other(family, side):
    data = data_for(family, (N, 4))
    data[0][:, 2] = 1.5  # force_finite must not hide it
    expected = exact(family, *data)
    for output, index in enumerate([0, N - 1, 5]):
        data[side][(index, output, -1)[: data[side].ndim]] = np.nan
    found = scores(family, *data)
    assert [row for row in family if not np.isnan(found[row][:3]).all()] == []
    assert_agree(
        {row: found[row][3:] for row in family}, {row: expected[row][3:] for row in family}
    )


def test_integer_weights_equal_repeated_rows(family):
    y_true, y_pred = data_for(family, (N, 2))
    repeated = scores(family, np.repeat(y_true, COUNTS, 0), np.repeat(y_pred, COUNTS, 0))
    weighted = scores(family, y_true, y_pred, sample_weight=COUNTS.astype(float))
    assert_agree(weighted, without(repeated, "counts_rows"))


@pytest.mark.parametrize("factor", [0.1, 1e-100, 1e100])
def test_scaling_the_weights_changes_no_average(family, factor):
    y_true, y_pred = data_for(family, (N, 2))
    scaled = scores(family, y_true, y_pred, sample_weight=np.full(N, factor))
    assert_agree(scaled, without(scores(family, y_true, y_pred), "grows"))


@pytest.mark.parametrize("way", ["zero weight", "where", "omit"])
def test_dropping_a_sample_equals_deleting_it(family, way):
    y_true, y_pred = data_for(family, (N, 2))
    keep = COUNTS > 0
    keep[0] = False
    expected = exact(family, y_true[keep], y_pred[keep])
    y_true[~keep], y_pred[~keep] = -5.0, np.nan  # outside several domains
    y_true[0], y_pred[0] = np.nan, 1.0
    options = {
        "zero weight": {"sample_weight": keep.astype(float)},
        "where": {"where": keep},
        "omit": {"nan_policy": "omit"},
    }
    assert_agree(scores(family, y_true, y_pred, **options[way]), expected)


def test_the_order_of_rows_is_irrelevant(family):
    y_true, y_pred = data_for(family, (N, 2))
    order = np.random.default_rng(0).permutation(N)
    shuffled = scores(family, y_true[order], y_pred[order], sample_weight=WEIGHTS[order])
    assert_agree(
        shuffled, without(scores(family, y_true, y_pred, sample_weight=WEIGHTS), "ordered")
    )


def test_axis_scores_each_candidate(family):
    y_true, y_pred = data_for(family, (3, N))
    expected = {row: [row.exact(y_true[0], one) for one in y_pred] for row in family}
    assert_agree(scores(family, y_true[0], y_pred, axis=-1), expected)


def test_axis_none_pools_everything(family):
    family = [row for row in family if not row.ordered and "y_train" not in row.parameters]
    y_true, y_pred = data_for(family, (4, 6))
    flat = y_true.reshape(N), y_pred.reshape(N, *y_pred.shape[2:])
    with xm.use_engine("portable"):
        found = scores(family, y_true, y_pred, axis=None)
    assert_agree(found, {row: [row.exact(*flat)] for row in family})


def test_groups_equal_separate_calls(family):
    y_true, y_pred = data_for(family, (2 * N, 2))
    codes = np.random.default_rng(3).choice([0, 1, 3], 2 * N)
    parts = [scores(family, y_true[codes == g], y_pred[codes == g]) for g in (0, 1, 3)]
    parts.insert(2, {row: np.full(2, np.nan) for row in family})
    assert_agree(scores(family, y_true, y_pred, groups=codes), joined(parts))


def variations(key, name, values):
    return [dataclasses.replace(BY_KEY[key], parameters={name: value}) for value in values]


@pytest.mark.parametrize(
    "row",
    [
        *variations("mean_tweedie_deviance,power=1.5", "power", [-3, -0.5, 1.0001, 1.9999, 3, 8]),
        *variations("d2_tweedie_score,power=1.25", "power", [-1, 0, 1, 2, 3]),
        *variations("minkowski_distance,p=1.5", "p", [1, 2, 3, 80]),
        *variations("mean_pinball_loss,alpha=0.9", "alpha", [0, 0.5, 1]),
        *variations("d2_pinball_score,alpha=0.75", "alpha", [0, 0.1, 0.5, 1]),
        *variations("adjusted_r2_score,n_features=3", "n_features", [0, N - 2, N - 1, N]),
        *variations("residual_standard_error,n_features=3", "n_features", [N - 2, N - 1]),
    ],
    ids=repr,
)
def test_other_parameter_values(row):
    labels, y_true, y_pred = hard_columns(None, "float64")
    if "tweedie" in row.name:  # such powers of such magnitudes are beyond any float
        kept = [index for index, label in enumerate(labels) if label not in ("large", "small")]
        labels, y_true, y_pred = [labels[i] for i in kept], y_true[:, kept], y_pred[:, kept]
    with xm.use_engine("portable"):
        assert_agree(scores([row], y_true, y_pred), exact([row], y_true, y_pred), labels=labels)


@pytest.mark.parametrize(
    ("key", "parameters", "y_true", "y_pred"),
    [
        ("mean_poisson_deviance", {}, [0, 0, 3], [1, 1e-9, 2]),
        ("mean_gamma_deviance", {}, [1e-30, 1, 3], [1, 1e-9, 2]),
        ("mean_tweedie_deviance,power=1.5", {"power": 1.2}, [0, 1, 3], [1, 2, 2]),
        ("mean_tweedie_deviance,power=1.5", {"power": 1.7}, [0, 1, 3], [1, 2, 2]),
        ("mean_tweedie_deviance,power=1.5", {"power": -1}, [0, -2, 3], [1, 2, 2]),
        ("d2_tweedie_score,power=1.25", {"power": 1}, [0, 0, 0], [1, 2, 2]),
        ("mean_squared_log_error", {}, [-1 + 1e-15, 1e15, 0], [3, -0.5, 1e-20]),
        ("log_cosh_error", {}, [0, 0], [1e-8, -1e-8]),
        ("log_cosh_error", {}, [0, 0, 0], [1e3, -19.5, 20.5]),
        ("kl_divergence", {}, [0, 0, 1, 3], [0, 2, 1, 1]),
        ("kl_divergence", {}, [1, 2], [0, 2]),
        ("jensen_shannon_divergence", {}, [0, 0, 1, 3], [0, 2, 0, 1]),
        ("jensen_shannon_divergence", {}, [1, 0], [0, 1]),
    ],
)
def test_edges_of_the_domain(key, parameters, y_true, y_pred):
    row = dataclasses.replace(BY_KEY[key], parameters=parameters)
    assert row.metric(y_true, y_pred) == pytest.approx(row.exact(y_true, y_pred), rel=1e-10, abs=0)


def test_a_perfect_prediction_scores_the_declared_best_exactly():
    y_true, _ = make_data((N, 50))
    best = {info.name: info.best for info in xm.list_metrics()}
    found = scores(POINTWISE, y_true, y_true)
    inexact = {row.key for row in POINTWISE if (found[row] != best[row.name]).any()}
    # No best value; 0/0; and a scale that reaches 1 only for equal classes of several samples.
    assert inexact <= {
        "covariance",
        "covariance,correction=1",
        "residual_gini_index",
        "kendall_tau,variant=c",
    }


def test_the_declared_direction_prefers_the_better_prediction():
    y_true, y_pred = make_data((400, 1))
    found = scores(
        POINTWISE, np.hstack([y_true] * 2), np.hstack([(y_true * 3 + y_pred) / 4, y_pred])
    )
    infos = {info.name: info for info in xm.list_metrics()}
    for row in POINTWISE:
        info, (good, bad) = infos[row.name], found[row]
        if info.direction == "nearest":
            assert abs(good - info.best) < abs(bad - info.best), row
        elif info.direction and row.name != "residual_gini_index":  # blind to the errors' scale
            assert (good > bad) == (info.direction == "higher"), row


@pytest.mark.parametrize(
    ("metric", "y_true", "y_pred", "expected"),
    [
        (xm.r2_score, T + 1e9, P + 1e9, 29 / 33),
        (xm.r2_score, T / 4096, T[::-1] / 4096, -92 / 33),
        (xm.r2_score, [0.1, 0.1, 0.1], [0.2, 0.1, 0.3], 0),
        (xm.explained_variance_score, [0.1, 0.1, 0.1], [0.7, 0.7, 0.7], 1),
        (functools.partial(xm.r2_score, force_finite=False), [1, 1], [1, 2], -math.inf),
        (functools.partial(xm.r2_score, force_finite=False), [1, 1], [1, 1], math.nan),
        (functools.partial(xm.minkowski_distance, p=math.inf), T, P, 2),
        (
            functools.partial(xm.ratio_within_tolerance, tolerance=0.1),
            [1.1, 0, 1],
            [1, 0, 0],
            2 / 3,
        ),
        (xm.pearson_correlation, [0.1] * 5, P, math.nan),
        (xm.median_absolute_error, [0, 0, 0, 0], [1, 2, 6, 20], 4),
        (xm.spearman_correlation, np.arange(10**5) >= 50000, np.arange(10**5), 0.866025403828),
        (xm.directional_accuracy, [1, 1, 2], [5, 5, 4], 0.5),
        (xm.crps_ensemble, T, P[:, None], 1.2),
    ],
)
def test_known_values(metric, y_true, y_pred, expected):
    assert metric(y_true, y_pred) == pytest.approx(expected, rel=1e-10, abs=0, nan_ok=True)


def test_published_values():
    evs = xm.explained_variance_score([3, -0.5, 2, 7], [2.5, 0, 2, 8])
    assert evs == pytest.approx(0.9571734475374732, abs=1e-15)
    y_true = [1.5, 1.9, 3.0, 4.5, 2.2, 8.8, 6.3, 4.5, 2.4]
    y_pred = [1.3, 1.8, 3.2, 4.1, 2.2, 8.9, 6.2, 4.0, 2.2]
    published = {
        "evs": 0.99134199134199,
        "mae": 0.2,
        "mse": 0.06222222222222,
        "r2": 0.98787878787879,
        "adjusted_r2": 0.98383838383838,
    }
    found = xm.evaluate(y_true, y_pred, list(published), n_features=2)
    assert found.to_python() == pytest.approx(published, abs=1e-13)


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("r2", "force_finite", "no"),
        ("adjusted_r2", "n_features", -1),
        ("adjusted_r2", "n_features", 1.5),
        ("residual_standard_error", "n_features", None),
        ("huber", "delta", 0),
        ("pinball", "alpha", 1.1),
        ("pinball", "alpha", math.nan),
        ("d2_pinball_score", "alpha", -0.1),
        ("minkowski_distance", "p", 0.5),
        ("ratio_within_tolerance", "tolerance", -0.1),
        ("nrmse", "normalization", "median"),
        ("kge", "version", 2010),
        ("mean_tweedie_deviance", "power", 0.5),
        ("d2_tweedie_score", "power", math.inf),
        ("covariance", "correction", -1),
        ("kendall", "variant", "a"),
        ("csi", "threshold", "high"),
        ("csi", "threshold", math.nan),
        ("interval_score", "alpha", 0),
    ],
)
def test_a_bad_parameter_is_named(name, parameter, value):
    with pytest.raises((TypeError, ValueError), match=f"{parameter} is {value!r}; pass"):
        xm.evaluate(T, P, [name], **{parameter: value})


def test_scaled_errors_check_their_series():
    with pytest.raises(ValueError, match="period is 0"):
        xm.mean_absolute_scaled_error(T, P, y_train=T, period=0)
    with pytest.raises(ValueError, match="y_train"):
        xm.root_mean_squared_scaled_error(T, P, y_train=T, period=5)


@pytest.mark.parametrize(
    ("metric", "y_true", "y_pred", "message"),
    [
        (xm.mean_squared_log_error, [-1, 1], [1, 1], "above -1"),
        (xm.root_mean_squared_log_error, [1, 1], [1, -2], "above -1"),
        (xm.mean_poisson_deviance, [-1, 1], [1, 1], "y_true >= 0"),
        (xm.mean_poisson_deviance, [1, 1], [0, 1], "y_pred > 0"),
        (xm.mean_gamma_deviance, [0, 1], [1, 1], "y_true > 0"),
        (functools.partial(xm.d2_tweedie_score, power=-1), [2, 1], [0, 1], "y_pred > 0"),
        (xm.kl_divergence, [-1, 3], [1, 1], "y_true >= 0"),
        (xm.jensen_shannon_divergence, [1, 3], [-1, 2], "y_pred >= 0"),
        (xm.interval_coverage, [1], [[2, 0]], "lower <= upper"),
        (xm.interval_coverage, [1], [[0, 1, 2]], "last axis of size 3"),
    ],
)
def test_values_outside_the_domain_are_refused(metric, y_true, y_pred, message):
    with pytest.raises(ValueError, match=message):
        metric(y_true, y_pred)


SCIKIT_LEARN = sorted(
    name
    for name, function in vars(sklearn.metrics).items()
    if getattr(function, "__module__", "") == "sklearn.metrics._regression"
)


@pytest.mark.parametrize("name", SCIKIT_LEARN)
def test_stands_in_for_scikit_learn(name):
    ours, theirs = getattr(xm, name), getattr(sklearn.metrics, name)
    own, wanted = (inspect.signature(function).parameters for function in (ours, theirs))
    for keyword in wanted.keys() - {"multioutput"}:
        assert own[keyword].default == wanted[keyword].default
    assert pickle.loads(pickle.dumps(ours)) is ours

    y_true, y_pred = make_data((N, 3) if "multioutput" in wanted else N)
    calls = [{}]
    if "multioutput" in wanted:
        y_true[:, 0] = 2.0
        averages = ["raw_values", [0.2, 0, 3]] + ["variance_weighted"] * ("force_finite" in wanted)
        calls += [{"multioutput": average} for average in averages]
    if "sample_weight" in wanted:
        calls += [options | {"sample_weight": COUNTS} for options in calls]
    for options in calls:
        with xm.use_engine("portable"):
            found = ours(y_true, y_pred, **options)
        np.testing.assert_allclose(found, theirs(y_true, y_pred, **options), 1e-10, strict=True)
