import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from backends import load
from references import BY_KEY, REFERENCES, make_data

import xpmetrics as xm

METRICS = ["r2", "mae", "pearson"]


def by_bincount(y, p, codes, count, weights=1.0):
    """Two passes in float64, with each group's values taken from one of its own."""
    weights = np.broadcast_to(weights, y.shape)

    def mean(x):
        return np.bincount(codes, weights * x, count) / np.bincount(codes, weights, count)

    def centred(x):
        anchors = np.zeros(count)
        anchors[codes] = x
        x = x - anchors[codes]
        return x - mean(x)[codes]

    with np.errstate(all="ignore"):
        a, b = centred(y), centred(p)
        pearson = mean(a * b) / np.sqrt(mean(a * a) * mean(b * b))
        r2 = np.where(
            np.bincount(codes, None, count) < 2, np.nan, 1 - mean((y - p) ** 2) / mean(a * a)
        )
        return {"r2": r2, "mae": mean(abs(y - p)), "pearson": pearson}


def assert_scores(backend, scores, expected):
    for name in scores:
        tolerance = {"rtol": backend.tolerance, "atol": backend.tolerance}
        np.testing.assert_allclose(backend.numpy(scores[name]), expected[name], **tolerance)


def stored(backend, values):
    """What the backend holds of `values`, in float64."""
    return backend.numpy(backend.array(values)).astype(float)


@pytest.mark.parametrize("is_sorted", [False, True], ids=["shuffled", "sorted"])
@pytest.mark.parametrize("count", [3, 700, 1_000_000])
def test_from_a_handful_of_groups_to_a_million(backend, count, is_sorted):
    y, p = (stored(backend, x) for x in make_data(4000))
    rng = np.random.default_rng(0)
    used = np.append(rng.choice(count - 1, min(count - 1, 600), replace=False), count - 1)
    codes = rng.choice(used, 4000)
    codes = np.sort(codes) if is_sorted else codes
    scores = xm.evaluate(*map(backend.array, (y, p)), METRICS, groups=backend.array(codes))
    assert_scores(backend, scores, by_bincount(y, p, codes, count))


def test_a_million_groups_that_all_have_samples():
    y, p = make_data(3_000_000)
    codes = np.random.default_rng(0).permutation(3_000_000) // 3
    expected = by_bincount(y, p, codes, 1_000_000)["r2"]
    np.testing.assert_allclose(xm.r2_score(y, p, groups=codes), expected, rtol=1e-10, atol=1e-10)


def test_weights_masks_and_an_offset_for_each_group(backend):
    rng = np.random.default_rng(0)
    codes = np.minimum(rng.geometric(0.3, 4000) - 1, 11)
    offsets = (-1.0) ** codes * np.geomspace(1, 1e12 if backend.has_float64 else 1e4, 12)[codes]
    y, p = (stored(backend, x + offsets) for x in make_data(4000))
    weights = stored(backend, rng.lognormal(0, 2, 4000) * (rng.random(4000) < 0.9))
    mask = rng.random(4000) < 0.8
    keep = mask & (weights > 0) & (np.arange(4000) % 9 > 0)
    expected = by_bincount(y[keep], p[keep], codes[keep], 13, weights[keep])
    y[~mask], p[weights == 0], p[::9] = np.inf, -np.inf, np.nan
    y, p, weights, mask, codes = map(backend.array, (y, p, weights, mask, codes))
    options = {"sample_weight": weights, "where": mask, "nan_policy": "omit"}
    scores = xm.evaluate(y, p, METRICS, groups=codes, n_groups=13, **options)
    assert_scores(backend, scores, expected)


def check_exact(backend, reference):
    y, p = (stored(backend, x) for x in reference.data(30))
    codes, weights = np.arange(30) * 7 % 3, np.arange(30) % 4 + 0.5
    arrays = map(backend.array, (y, p))
    options = {"groups": backend.array(codes), "sample_weight": backend.array(weights)}
    for code, actual in enumerate(backend.numpy(reference.metric(*arrays, **options))):
        expected = reference.exact(*(x[codes == code] for x in (y, p, weights)))
        assert reference.matches(actual, expected, backend.tolerance), reference


def test_every_metric_scores_each_group_alone():
    for reference in REFERENCES:
        check_exact(load("numpy"), reference)


@pytest.mark.parametrize("key", ["willmott_index", "median_absolute_error", "directional_accuracy"])
def test_metrics_of_several_passes(backend, key):
    check_exact(backend, BY_KEY[key])


def test_groups_lead_the_outputs(backend):
    y, p = (stored(backend, x) for x in make_data((2, 50)))
    codes = np.arange(50) % 3
    expected = np.transpose([by_bincount(y[0], row, codes, 3)["r2"] for row in p])
    arrays, options = (backend.array(y[0]), backend.array(p)), {"groups": backend.array(codes)}
    scores = {
        "raw": xm.r2_score(*arrays, axis=-1, **options),
        "mean": xm.r2_score(*arrays, axis=-1, multioutput="uniform_average", **options),
    }
    assert_scores(backend, scores, {"raw": expected, "mean": expected.mean(axis=1)})


def test_a_nan_stays_in_its_group(backend):
    y, p, codes = map(backend.array, ([1.0, np.nan, 3, 4], [2.0, 2, 5, 8], [0, 1, 0, 2]))
    scores = xm.evaluate(y, p, ["mae"], groups=codes)
    assert_scores(backend, scores, {"mae": [1.5, np.nan, 4]})


def test_bits_repeat_whatever_the_threads(backend, monkeypatch):
    size = 4000 if backend.engine == "portable" else 1_000_000
    y, p = map(backend.array, make_data(size))
    codes, runs = backend.array(np.random.default_rng(0).integers(0, 50, size)), set()
    for threads in "1414":
        monkeypatch.setenv("XPMETRICS_NUM_THREADS", threads)
        runs.add(backend.numpy(xm.r2_score(y, p, groups=codes, n_groups=50)).tobytes())
    assert len(runs) == 1


@pytest.mark.parametrize("stray", [-1, 2, 2**31 - 1])
def test_stray_codes(backend, stray):
    y, p, codes = map(backend.array, ([1.0, 2, 3, 4], [2.0, 2, 5, 8], [0, stray, 0, 1]))
    options = {"groups": codes, "n_groups": 2}
    with pytest.raises(ValueError, match="outside 0 to 1"):
        xm.max_error(y, p, nan_policy="propagate" if backend.on_host else "raise", **options)
    if not backend.on_host:
        assert np.isnan(backend.numpy(xm.max_error(y, p, **options))).all()
    masked = xm.max_error(y, p, where=backend.array([True, False, True, True]), **options)
    assert backend.numpy(masked).tolist() == [2, 4]

    accumulator = xm.Accumulator("mae", n_groups=2)
    accumulator.update(y, p, groups=codes)
    assert np.isnan(accumulator.compute().to_python()["mae"]).all()


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        (["a", "b", "a"], TypeError, r"numpy\.unique\(labels, return_inverse=True\)"),
        (pd.Series(["a", "b", "a"], dtype="category"), TypeError, r"numpy\.unique"),
        ([0.0, 1.0, 0.0], TypeError, "integer codes"),
        ([0, 1], ValueError, "one code per sample"),
    ],
)
def test_labels_that_are_not_codes(backend, groups, error, message):
    y = backend.array([1.0, 2, 3])
    with pytest.raises(error, match=message):
        xm.r2_score(y, y, groups=groups)


def test_an_accumulator_meets_groups_in_any_batch(backend):
    y, p = (stored(backend, x + 1000) for x in make_data(400))
    codes = np.arange(400) // 70
    first, second = (xm.Accumulator(METRICS, n_groups=7) for _ in range(2))
    for accumulator, start in zip((first, second, first, second), range(0, 400, 100), strict=True):
        *arrays, groups = (backend.array(x[start : start + 100]) for x in (y, p, codes))
        accumulator.update(*arrays, groups=groups)
    assert_scores(backend, first.merge(second).compute(), by_bincount(y, p, codes, 7))


@pytest.mark.parametrize("weighted", [False, True])
def test_large_groups_of_metrics_that_sort(weighted):
    rng = np.random.default_rng(5)
    y, p = rng.integers(0, 300, (2, 6000, 2))
    codes = rng.choice([0, 1, 3, -1], len(y))  # group 2 is empty, and the stray rows are masked
    weights = rng.integers(0, 3, len(y)) if weighted else np.ones(len(y), int)
    names = ["medae", "spearman", "directional_accuracy"]
    scores = xm.evaluate(
        y, p, names, axis=0, groups=codes, n_groups=5, where=codes >= 0,
        sample_weight=weights if weighted else None,
    )  # fmt: skip
    assert np.isnan([score[[2, 4]] for score in scores.values()]).all()
    for group, column in itertools.product((0, 1, 3), (0, 1)):
        kept = (codes == group) & (weights > 0)
        a, b, w = y[kept, column], p[kept, column], weights[kept]
        expected = [
            np.median(abs(a - b).repeat(w)),
            scipy.stats.spearmanr(a.repeat(w), b.repeat(w)).statistic,
            np.average(np.sign(np.diff(a)) == np.sign(np.diff(b)), weights=w[1:]),
        ]
        found = [score[group, column] for score in scores.values()]
        np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize("weight", [-1, np.nan])
def test_a_stray_code_with_a_bad_weight_is_refused(weight):
    with pytest.raises(ValueError, match="sample_weight holds a negative"):
        xm.max_error([1, 2], [2, 2], groups=[0, -1], n_groups=1, sample_weight=[1, weight])


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_unsigned_data_in_groups(backend, dtype):
    y, p = (backend.array(values, dtype) for values in ([200, 2, 3], [100, 4, 9]))
    scores = xm.evaluate(y, p, ["mae", "medae"], groups=backend.array([1, 0, 0]), sample_weight=y)
    assert scores.to_python() == {"mae": [pytest.approx(4.4), 100], "medae": [6, 100]}
