"""Identities and invariances that hold for any data, on every backend."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import xpmetrics as xm

pytestmark = pytest.mark.emulated

SCORES = ["evs", "r2", "pearson"]
# The power of the data's unit that each error carries.
ERRORS = {"mae": 1, "mse": 2, "rmse": 1, "bias": 1}
# Few lengths, since JAX compiles for each shape.
LENGTHS = st.sampled_from([3, 37])


@st.composite
def samples(draw):
    """Whole numbers, so that shifting them or scaling by a power of two rounds nothing."""
    column = arrays("int64", draw(LENGTHS), elements=st.integers(-1000, 1000))
    y_true, y_pred = (draw(column).astype(float) for _ in range(2))
    assume(np.ptp(y_true) > 0)
    return y_true, y_pred


def scores(backend, y_true, y_pred, weight=None):
    y_true, y_pred, weight = (backend.array(values) for values in (y_true, y_pred, weight))
    return xm.evaluate(y_true, y_pred, [*SCORES, *ERRORS], sample_weight=weight).to_python()


def assert_close(backend, found, expected, names=(*SCORES, *ERRORS)):
    for name in names:
        floor = 1 if name in SCORES else expected["mae"] if name == "bias" else 0
        bounds = {"rel": backend.tolerance, "abs": backend.tolerance * floor}
        assert found[name] == pytest.approx(expected[name], **bounds, nan_ok=True), name


def rational(y_true, y_pred, weight):
    y, p, w = (np.array([Fraction(float(v)) for v in side]) for side in (y_true, y_pred, weight))

    def mean(x):
        return sum(w * x) / sum(w)

    def covariance(a, b):
        return mean(a * b) - mean(a) * mean(b)

    def skill(loss):
        if np.count_nonzero(weight) < 2:
            return math.nan
        return 1 - loss / covariance(y, y) if covariance(y, y) else loss == 0

    e, spreads, joint = p - y, covariance(y, y) * covariance(p, p), covariance(y, p)
    pearson = math.copysign(math.sqrt(joint**2 / spreads), joint) if spreads else math.nan
    exact = {"evs": skill(covariance(e, e)), "r2": skill(mean(e * e)), "pearson": pearson}
    exact |= {"mae": mean(abs(e)), "mse": mean(e * e), "rmse": math.sqrt(mean(e * e))}
    return {name: float(value) for name, value in (exact | {"bias": mean(e)}).items()}


@given(samples())
def test_evs_is_r2_when_the_residuals_have_no_mean(backend, data):
    y_true, residual = data
    residual[-1] -= residual.sum()
    found = scores(backend, y_true, y_true + residual)
    assert_close(backend, found, {"evs": found["r2"]}, ["evs"])


@given(samples())
def test_evs_exceeds_r2_by_the_squared_bias_over_the_variance(backend, data):
    y_true, y_pred = data
    found = scores(backend, y_true, y_pred)
    gap = np.mean(y_pred - y_true) ** 2 / np.var(y_true)
    assert_close(backend, found, {"r2": found["evs"] - gap}, ["r2"])


@given(samples(), st.floats(-1, 1))
def test_a_shift_changes_nothing(backend, data, share):
    y_true, y_pred = data
    shift = round(share * 2 ** (52 if backend.has_float64 else 23))
    expected = scores(backend, y_true, y_pred)
    assert_close(backend, scores(backend, y_true + shift, y_pred + shift), expected)
    assert_close(backend, scores(backend, y_true, y_pred + shift), expected, ["evs", "pearson"])


@given(samples(), st.floats(-1, 1))
def test_a_change_of_unit_scales_the_errors_and_leaves_the_scores(backend, data, share):
    y_true, y_pred = data
    unit = 2.0 ** round(share * (480 if backend.has_float64 else 40))
    plain = scores(backend, y_true, y_pred)
    expected = {name: value * unit ** ERRORS.get(name, 0) for name, value in plain.items()}
    assert_close(backend, scores(backend, y_true * unit, y_pred * unit), expected)


@given(samples(), st.data())
def test_the_order_of_the_samples_changes_nothing(backend, data, more):
    y_true, y_pred = data
    order = more.draw(st.permutations(range(len(y_true))))
    shuffled = scores(backend, y_true[order], y_pred[order])
    assert_close(backend, shuffled, scores(backend, y_true, y_pred))


@given(samples(), st.data())
def test_integer_weights_equal_repeated_rows(backend, data, more):
    y_true, y_pred = data
    rows = more.draw(arrays("int64", 37, elements=st.integers(0, len(y_true) - 1)))
    counts = np.bincount(rows, minlength=len(y_true))
    assume(np.count_nonzero(counts) > 1)  # one row is one sample, whatever it weighs
    weighted = scores(backend, y_true, y_pred, counts.astype(float))
    assert_close(backend, weighted, scores(backend, y_true[rows], y_pred[rows]))


@given(LENGTHS, st.booleans(), st.data())
def test_equals_exact_rational_arithmetic(backend, length, weighted, more):
    bits, reach = (64, 2.0**100) if backend.has_float64 else (32, 2.0**10)
    size = st.floats(1 / reach, reach, width=bits)
    value = st.just(0.0) | size | size.map(lambda x: -x)
    y_true, y_pred = (more.draw(arrays(f"float{bits}", length, elements=value)) for _ in range(2))
    if more.draw(st.booleans(), label="close to the truth"):
        y_pred = y_true + y_pred / reach
    weight = more.draw(arrays(f"float{bits}", length, elements=st.just(0.0) | size))
    assume(weight.any())
    found = scores(backend, y_true, y_pred, weight if weighted else None)
    assert_close(backend, found, rational(y_true, y_pred, weight if weighted else np.ones(length)))


@pytest.mark.parametrize("weights", ["none", "rising", "falling", "one heavy"])
@pytest.mark.parametrize("outlier", [0, 700, -1])
def test_an_outlier_or_a_heavy_sample_costs_no_digits(backend, outlier, weights):
    """A pivot far from the weighted mean would cancel, wherever in a run it is met."""
    rng, n = np.random.default_rng(0), 1500
    dtype, decades = ("float64", 30) if backend.has_float64 else ("float32", 6)
    y_true = rng.normal(1000, 1, n).astype(dtype)
    y_true[outlier] = 1e12 if backend.has_float64 else 1e5
    y_pred = y_true + rng.normal(0, 0.5, n).astype(dtype)
    ramp = np.logspace(-decades, decades, n)
    heavy = np.where(np.arange(n) // 40 == 20, 10.0**decades, 1)
    weight = {"none": np.ones(n), "rising": ramp, "falling": ramp[::-1], "one heavy": heavy}
    weight = weight[weights].astype(dtype)
    found = scores(backend, y_true, y_pred, None if weights == "none" else weight)
    assert_close(backend, found, rational(y_true, y_pred, weight))


def test_a_far_sample_of_almost_no_weight_costs_no_digits(backend):
    dtype, far = ("float64", 1e40) if backend.has_float64 else ("float32", 1e15)
    y_true, y_pred = np.array([[far, 1001, 1003.3], [far, 1002, 1003.1]], dtype)
    weight = np.array([far**-2, 1, 2], dtype)
    assert_close(backend, scores(backend, y_true, y_pred, weight), rational(y_true, y_pred, weight))


def test_rounding_never_takes_a_correlation_beyond_one(backend):
    y_true, slopes = np.random.default_rng(0).normal(size=(2, 7, 200))
    found = xm.pearson_correlation(*map(backend.array, (y_true, y_true * slopes[0])), axis=0)
    sizes = abs(backend.numpy(found))
    assert 1 - backend.tolerance < sizes.min() <= sizes.max() <= 1
