"""The routes that the compiled steps take by size, layout and sampling, against NumPy and SciPy."""

import gc
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from test_order import (
    LEVEL,
    LEVELS,
    MEAN_DIFFERENCE,
    PAIRS,
    PREVIOUS,
    QUANTILES,
    RANK,
    check,
    quantile,
    run_on_host,
    tied,
)

import xpmetrics as xm
from xpmetrics._inputs.backends import NUMPY

pytestmark = pytest.mark.skipif(
    xm.engine_for([1.0], [1.0]) != "cpu", reason="the portable engine is forced"
)

SHAPES = {
    "smooth": lambda rng, size: rng.normal(size=size),
    "tied": lambda rng, size: rng.integers(-2, 3, size) * 1.0,
    "constant": lambda rng, size: np.full(size, 0.1),
    "rising": lambda rng, size: np.arange(size) * 1.0,
    "periodic": lambda rng, size: np.arange(size) % 17 + rng.random(size),
    "infinite": lambda rng, size: rng.choice([-np.inf, -0.0, 0.0, 1e-300, np.inf], size),
}


def bounds_of(values, percent):
    """The low and the high quantile of equally heavy samples, in integer arithmetic."""
    ordered, target = np.sort(values), percent * len(values)
    return ordered[max(-(-target // 100) - 1, 0)], ordered[min(target // 100, len(values) - 1)]


def half_mean_difference(x):
    return np.sum(np.sort(x) * (2 * np.arange(len(x)) + 1 - len(x))) / len(x) ** 2


def draw_weights(rng, kind, shape):
    if kind == "weighted":
        return rng.integers(0, 4, shape)
    return rng.random(shape) < {"masked": 0.8, "sparse": 0.01}[kind] if kind != "even" else None


@pytest.mark.parametrize("kind", ["even", "masked", "sparse", "weighted"])
@pytest.mark.parametrize("size", [15, 16, 17, 63, 64, 65, 199, 200, 1500, 40_000, 200_000])
def test_quantiles_equal_those_of_sorted_repeats(size, kind):
    rng = np.random.default_rng(size)
    x = np.array([make(rng, size) for make in SHAPES.values()])
    weights = draw_weights(rng, kind, x.shape)
    found = np.reshape(run_on_host(QUANTILES, x, weights=weights), (len(LEVELS), 2, len(x)))
    for row in range(len(x)):
        repeated = x[row] if weights is None else np.repeat(x[row], weights[row].astype(int))
        if len(repeated):
            expected = [bounds_of(repeated, round(100 * level)) for level in LEVELS]
            np.testing.assert_array_equal(found[..., row], expected)


@pytest.mark.parametrize("size", [5, 100, 50_000])
def test_the_bounds_pass_over_samples_too_light_to_count(size):
    x, weights = np.arange(size, dtype=float)[None], np.full((1, size), 1e-40)
    weights[0, [1, -2]] = 1
    np.testing.assert_array_equal(
        np.ravel(run_on_host(quantile(0.5), x, weights=weights)), [1, size - 2]
    )


def test_weights_that_mislead_every_sample():
    size = 300_000
    x = np.arange(size, dtype=float)[None]
    weights = np.exp(np.linspace(-300, 0, size))[None]
    weights[0, 1] = 1e9
    np.testing.assert_array_equal(np.ravel(run_on_host(quantile(0.5), x, weights=weights)), [1, 1])


def test_any_level_ends_the_search():
    x = np.tile(np.random.default_rng(0).permutation(5000), (4, 1))
    low, _ = run_on_host(quantile(LEVEL), x, level=np.array([[np.nan, -1, 2, 0.5]]))
    np.testing.assert_array_equal(low[0, 1:], [0, 4999, 2499])


@pytest.mark.parametrize("grouped", [False, True])
def test_every_step_under_a_mask_matches_brute_force(grouped):
    rng, shape = np.random.default_rng(1), (2, 45)
    x, y, mask = tied(rng, shape), tied(rng, shape), rng.random(shape) < 0.7
    x[0], x[~mask] = rng.normal(size=shape[1]), np.nan
    groups = (rng.choice([-1, 0, 0, 2, 9], shape[1]).astype("int8"), 4) if grouped else None
    check(NUMPY, x, y, mask, groups)


@pytest.mark.parametrize("kind", ["smooth", "tied", "close", "crowded"])
@pytest.mark.parametrize("longest", [3000, 140_000])
def test_short_long_and_empty_groups_side_by_side(kind, longest):
    rng, sizes = np.random.default_rng(2), [0, 4, 31, 32, 33, 0, 200, longest]
    codes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, y = rng.normal(size=(2, 1, len(codes)))
    if kind == "tied":
        x, y = np.round(9 * x), np.round(9 * y)
    if kind == "close":  # a few samples share all but their last bits
        x = np.round(x, 3) * (1 + rng.integers(0, 3, x.shape) * 2.0**-52)
    if kind == "crowded":  # most do, although the range is wide
        x = np.sign(y) * (1 + rng.integers(0, 500, x.shape) * 2.0**-52)
    mask = rng.random(x.shape) < 0.95
    steps = [*quantile(0.5), RANK, PREVIOUS, MEAN_DIFFERENCE, *PAIRS]
    low, high, rank, previous, spread, surplus, first, second, distinct, _ = run_on_host(
        steps, x, y, mask, (codes, len(sizes))
    )
    for group in np.flatnonzero(sizes):
        kept = (codes == group) & mask[0]
        a, b = x[0, kept], y[0, kept]
        assert (low[group, 0], high[group, 0]) == bounds_of(a, 50)
        np.testing.assert_array_equal(rank[0, kept], stats.rankdata(a) - 0.5)
        np.testing.assert_array_equal(previous[0, kept], [np.nan, *a[:-1]])
        assert spread[group, 0] == pytest.approx(2 * half_mean_difference(a), rel=1e-12)
        tau = surplus[group, 0] / np.sqrt(first[group, 0] * second[group, 0])
        assert tau == pytest.approx(stats.kendalltau(a, b).statistic, abs=1e-13)
        assert distinct[group, 0] == len(np.unique(a))


def test_columns_that_are_read_in_place_keep_their_rows():
    @xm.metric(best=0.0, direction="lower", listed=False)
    def spread_of_truth(xp, y_true, y_pred):
        return xp.mean_difference(y_true)

    rng = np.random.default_rng(3)
    p = np.asfortranarray(rng.normal(size=(3000, 3)))
    y = np.asfortranarray(np.sign(p) * (1 + rng.integers(0, 500, p.shape) * 2.0**-52))
    before = y.copy()
    rho = [stats.spearmanr(a, b).statistic for a, b in zip(y.T, p.T, strict=True)]
    np.testing.assert_allclose(xm.spearman_correlation(y, p, axis=0), rho, rtol=1e-12)
    spreads = [2 * half_mean_difference(a) for a in y.T]
    np.testing.assert_allclose(spread_of_truth(y, p, axis=0), spreads, rtol=1e-12)
    np.testing.assert_array_equal(y, before)


@pytest.mark.parametrize("dtype", ["float64", "float16", "uint8", "bool"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((20_000,), 0), ((5000, 4), 0), ((2, 9000), 0), ((3, 300, 20), 1)]
)
def test_long_lags_match_differences(shape, axis, dtype):
    y, p = np.random.default_rng(4).integers(0, 3, (2, *shape)).astype(dtype)
    for truth in (y, np.flip(y), np.asfortranarray(y), y if y.ndim == 1 else y[..., :1]):
        a, b = (np.sign(np.diff(column.astype(float), axis=axis)) for column in (truth, p))
        found = xm.directional_accuracy(truth, p, axis=axis)
        np.testing.assert_allclose(found, np.mean(a == b, axis=axis), rtol=1e-14)


@pytest.mark.parametrize("place", [0, 255, 256, -1])
def test_a_nan_anywhere_spoils_a_long_lag(place):
    y, p = np.random.default_rng(5).normal(size=(2, 20_000, 2))
    y[place, 0] = np.nan
    found = xm.directional_accuracy(y, p, multioutput="raw_values")
    np.testing.assert_array_equal(np.isnan(found), [True, False])


def test_long_lags_share_their_pass_with_other_metrics():
    y, p = np.random.default_rng(6).normal(size=(2, 20_000)) + 1e6
    names = ["directional_accuracy", "pearson", "max_error", "mase"]
    expected = [
        np.mean(np.sign(np.diff(y)) == np.sign(np.diff(p))),
        stats.pearsonr(y - 1e6, p - 1e6).statistic,
        np.max(np.abs(y - p)),
        np.mean(np.abs(y - p)) / np.mean(np.abs(np.diff(y[:50]))),
    ]
    scores = xm.evaluate(y, p, names, y_train=y[:50])
    np.testing.assert_allclose(list(scores.values()), expected, rtol=1e-10)


@pytest.mark.parametrize("n_groups", [None, 5])
@pytest.mark.parametrize("outputs", [1, 3])
def test_any_number_of_threads_gives_the_same_bits(monkeypatch, outputs, n_groups):
    rng = np.random.default_rng(7)
    y, p = np.round(rng.normal(size=(2, 140_000, outputs)), 3)
    options = {"sample_weight": rng.random(len(y)), "multioutput": "raw_values"}
    if n_groups:
        options["groups"] = rng.integers(0, n_groups, len(y))
    names = ["spearman", "kendall", "residual_gini_index", "medae", "d2_absolute_error_score"]
    found = []
    for threads in "125":
        monkeypatch.setenv("XPMETRICS_NUM_THREADS", threads)
        found.append(list(xm.evaluate(y, p, names, **options).values()))
    np.testing.assert_array_equal(found[1:], found[:1] * 2)


@pytest.mark.parametrize("n_groups", [None, 2])
@pytest.mark.parametrize("name", ["medae", "spearman", "directional_accuracy"])
def test_a_prepared_call_keeps_no_data(name, n_groups):
    y, p, codes = np.arange(20_011.0), np.arange(20_011.0), np.arange(20_011) % 2
    xm.evaluate(y, p, [name], groups=codes if n_groups else None, n_groups=n_groups)
    references = [weakref.ref(array) for array in (y, p, codes)]
    del y, p, codes
    gc.collect()
    assert all(reference() is None for reference in references)


def test_expanded_bfloat16_tensors():
    torch.manual_seed(0)
    y = torch.rand(18, 1).bfloat16().T[:, None].expand(1, 4, 18)
    p = torch.rand(2, 1, 4, 18).bfloat16()
    expected = np.median((p.double() - y.double()).abs(), axis=-1)
    np.testing.assert_allclose(xm.median_absolute_error(y, p, axis=-1), expected, rtol=1e-6)
