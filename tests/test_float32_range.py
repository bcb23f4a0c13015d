"""Devices without float64 score data whose squares a float32 cannot hold."""

import math

import backends
import jax
import numpy as np
import pytest
from references import BY_KEY, POINTWISE, make_data
from streams import FAMILIES, accumulator_for, feed, stored, wrong

import xpmetrics as xm

STRICT, JAX, NUMPY = map(backends.load, ["strict-float32", "jax-portable", "numpy"])
METRICS = {row.key: row.metric for row in POINTWISE}
COMPILED = jax.jit(lambda y, p: xm.evaluate(y, p, METRICS))
Y, P, WEIGHTS = stored(*make_data(12), make_data(12, 1)[0])
SCALES = [2.0**exponent for exponent in (-100, -66, -40, 40, 63, 100, 124)]
SQUARED = [BY_KEY[key] for key in ("r2_score", "root_mean_squared_error", "pearson_correlation")]
TINY, HUGE = np.finfo("float32").tiny.item(), np.finfo("float32").max.item()


@pytest.fixture(autouse=True)
def portable():
    """Or the CPU engine would score JAX's arrays in float64."""
    with xm.use_engine("portable"):
        yield


def misses(scores, family, *data):
    """A score beyond the range of float32 may read 0 or inf, as may a sum that overflows."""
    return [
        (row, found, exact)
        for row, found, exact in wrong(scores, family, *data, tolerance=1e-4)
        if not (abs(exact) < TINY and abs(found) < TINY)
        and not (math.isinf(found) and abs(exact) * 100 > HUGE)
    ]


@pytest.mark.parametrize("scale", SCALES, ids=math.log2)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_every_metric_at_every_scale(scale, weights):
    y, p = Y * scale, P * scale
    scores = xm.evaluate(STRICT.array(y), STRICT.array(p), METRICS, sample_weight=weights)
    assert not misses(scores, POINTWISE, y, p, weights)


@pytest.mark.parametrize("scale", SCALES, ids=math.log2)
def test_a_compiler_does_not_undo_the_scaling(scale):
    y, p = Y * scale, P * scale
    assert not misses(COMPILED(JAX.array(y), JAX.array(p)), POINTWISE, y, p)


@pytest.mark.parametrize("scale", SCALES, ids=math.log2)
@pytest.mark.parametrize("device", [STRICT, JAX], ids=["strict", "jax"])
def test_every_stream_at_every_scale(device, scale):
    family, y, p = FAMILIES["statistics"], Y * scale, P * scale
    acc = accumulator_for(family)
    feed(acc, device, y, p, [4, 8])
    assert not misses(acc.compute(), family, y, p)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100], ids=math.log2)
def test_extreme_weights(scale):
    y, p, weights = Y * 2.0**-19, P * 2.0**-19, WEIGHTS * scale
    metrics = {row.key: row.metric for row in SQUARED}
    scores = xm.evaluate(STRICT.array(y), STRICT.array(p), metrics, sample_weight=weights)
    assert not misses(scores, SQUARED, y, p, weights)


def test_each_output_and_group_has_its_own_scale_and_dropped_samples_have_none():
    scales = np.array([[2.0**-90, 1], [2.0**80, 2.0**-70]]).repeat(13, axis=0)
    y, p = (STRICT.array(np.tile([*side, 1e9], 2)[:, None] * scales) for side in (Y, P))
    rows = np.arange(26)
    found = xm.r2_score(y, p, axis=0, groups=rows // 13, where=rows % 13 < 12)
    np.testing.assert_allclose(STRICT.numpy(found), 1 - np.mean((P - Y) ** 2) / Y.var(), 1e-5)


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**80], ids=math.log2)
@pytest.mark.parametrize("device", [STRICT, JAX], ids=["strict", "jax"])
def test_outputs_weigh_by_variances_beyond_the_range(device, scale):
    y, p = np.c_[Y, 3 * Y], np.c_[P, 3 * P[::-1]]
    expected = 1 - np.mean((p - y) ** 2, axis=0).sum() / y.var(axis=0).sum()
    data = device.array(y * scale), device.array(p * scale)
    acc = xm.Accumulator("r2", multioutput="variance_weighted")
    acc.update(*data)
    for found in (xm.r2_score(*data, multioutput="variance_weighted"), acc.compute()["r2"]):
        assert float(found) == pytest.approx(expected, rel=1e-5)


def test_small_errors_among_large_values():
    found = xm.root_mean_squared_error(STRICT.array([1e10, 0]), STRICT.array([1e10, 1e-30]))
    assert float(found) == pytest.approx(1e-30 / math.sqrt(2), rel=1e-6, abs=0)


@pytest.mark.parametrize("scale", [2.0**-90, 1, 2.0**80], ids=math.log2)
@pytest.mark.parametrize("device", [STRICT, JAX], ids=["strict", "jax"])
def test_a_users_formula(device, scale):
    @xm.metric(best=None, direction=None, listed=False)
    def odd(xp, y_true, y_pred):
        error = y_pred - y_true
        spread = xp.sqrt(xp.var(y_true) * xp.var(y_pred)) + xp.mean(error) ** 2
        return xp.mean(xp.where(error > 0, 2 * error**2, 0) + y_true**2) / spread

    e = P - Y
    expected = np.mean(2 * e**2 * (e > 0) + Y**2) / (Y.std() * P.std() + e.mean() ** 2)
    data, acc = (device.array(Y * scale), device.array(P * scale)), xm.Accumulator(odd)
    acc.update(*data)
    for found in (odd(*data), acc.compute()["odd"]):
        assert float(found) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70], ids=math.log2)
def test_values_and_gradients_under_jit(scale):
    data = (jax.numpy.asarray(side * scale) for side in (Y, P))
    value, slope = jax.jit(jax.value_and_grad(xm.r2_score, argnums=1))(*data)
    assert float(value) == pytest.approx(1 - np.mean((P - Y) ** 2) / Y.var(), rel=1e-5)
    np.testing.assert_allclose(slope, -2 * (P - Y) / (12 * Y.var() * scale), 1e-5)


@pytest.mark.parametrize("scales", [(2.0**-90, 1), (1, 2.0**80), (2.0**80, 2.0**-90)])
def test_a_stream_that_changes_scale_and_has_a_perfect_batch(scales):
    y, p = np.outer(scales, Y).ravel(), np.outer(scales, [*Y[:4], *P[4:]]).ravel()
    acc = accumulator_for(SQUARED)
    feed(acc, STRICT, y, p, [4, 12, 16])
    assert not misses(acc.compute(), SQUARED, y, p)


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**80], ids=math.log2)
@pytest.mark.parametrize(("source", "target"), [(STRICT, NUMPY), (NUMPY, STRICT), (STRICT, STRICT)])
def test_a_checkpoint_keeps_what_is_beyond_the_range(scale, source, target):
    y, p = Y * scale, P * scale
    saved, resumed = accumulator_for(SQUARED), accumulator_for(SQUARED)
    feed(saved, source, y[:8], p[:8], [4])
    resumed.load_state_dict(saved.state_dict())
    feed(resumed, target, y[8:], p[8:], [])
    assert not misses(resumed.compute(), SQUARED, y, p)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70], ids=math.log2)
def test_an_interval_does_not_depend_on_the_scale(scale):
    y, p = stored(*make_data(500))
    found = xm.bootstrap("r2", STRICT.array(y * scale), STRICT.array(p * scale), rng=0)
    expected = xm.bootstrap("r2", STRICT.array(y), STRICT.array(p), rng=0)
    assert float(expected.low) < float(expected.high) < 1
    assert float(found.low) == pytest.approx(float(expected.low), rel=1e-5)


def test_a_branch_that_is_not_taken_sets_no_scale():
    @xm.metric(best=None, direction=None, listed=False)
    def trimmed(xp, y_true, y_pred):
        return xp.mean(xp.where(xp.abs(y_true) < 1e9, (y_pred - y_true) ** 2, 0))

    assert float(trimmed(STRICT.array([1, 2, 3, 1e37]), STRICT.array([2.0, 4, 3, 0]))) == 1.25


@pytest.mark.parametrize(("target", "scale"), [(1e30, 1), (1e10, 1e-20)])
def test_a_large_constant_target_hides_no_error(target, scale):
    y, p = STRICT.array([target] * 4), STRICT.array(np.arange(4.0) * scale)
    assert float(xm.explained_variance_score(y, p)) == 0
