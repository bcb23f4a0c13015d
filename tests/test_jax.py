import functools

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import BY_KEY, REFERENCES, make_data
from sklearn.metrics import mean_absolute_error, r2_score

import xpmetrics as xm


def single(*arrays):
    return [jnp.asarray(array, "float32") for array in arrays]


def test_every_metric_under_jit():
    data = [single(*reference.data(12)) for reference in REFERENCES]

    @jax.jit
    def score_all(data):
        return [reference.metric(*pair) for reference, pair in zip(REFERENCES, data, strict=True)]

    for reference, pair, actual in zip(REFERENCES, data, score_all(data), strict=True):
        assert actual.dtype == "float32"
        assert reference.matches(float(actual), reference.exact(*map(np.asarray, pair)), 1e-4)


@pytest.mark.parametrize(
    "key", ["r2_score", "pearson_correlation", "willmott_index", "median_absolute_error"]
)
def test_gradients_match_differences_of_exact_scores(key):
    reference, weights = BY_KEY[key], np.arange(9) % 4 * 0.75
    y, p = reference.data(9)
    exact = functools.partial(reference.exact, y, sample_weight=weights)
    expected = [(exact(p + step) - exact(p - step)) / 2e-6 for step in np.eye(9) * 1e-6]
    p[weights == 0] = np.nan
    with jax.enable_x64():
        gradient = jax.jit(jax.grad(lambda p: reference.metric(y, p, sample_weight=weights)))(p)
    assert gradient.dtype == "float64"
    np.testing.assert_allclose(gradient, expected, atol=1e-8)


def test_gradients_without_jit_and_of_second_order():
    y, p = single([1, 2, 4], [2, 2, 1])
    loss = functools.partial(xm.mean_squared_error, y)
    np.testing.assert_allclose(jax.grad(loss)(p), [2 / 3, 0, -2], rtol=1e-6)
    np.testing.assert_allclose(jax.hessian(loss)(p), np.eye(3) * 2 / 3, rtol=1e-6)
    assert not jax.grad(functools.partial(xm.root_mean_squared_error, y))(y).any()
    assert not jax.grad(functools.partial(xm.mean_absolute_error, y))(y).any()


def test_scores_come_out_of_jit_and_vmap_by_name():
    y, p = make_data((3, 20))
    score = functools.partial(xm.evaluate, metrics=["r2", "mae"])
    expected = {
        name: peer(y.T, p.T, multioutput="raw_values")
        for name, peer in (("r2", r2_score), ("mae", mean_absolute_error))
    }
    y, p = single(y, p)
    mapped, first = jax.jit(jax.vmap(score))(y, p), jax.jit(score)(y[0], p[0])
    scanned = jax.lax.map(lambda pair: score(*pair), (y, p))
    assert type(first) is xm.Scores
    assert list(mapped) == ["r2", "mae"]
    assert repr(first).split()[2] == "r2"
    for name, values in expected.items():
        np.testing.assert_allclose(mapped[name], values, rtol=1e-5)
        np.testing.assert_allclose(scanned.to_python()[name], values, rtol=1e-5)
        assert jax.jit(lambda scores, name=name: scores[name])(first) == pytest.approx(values[0])


def test_vmap_over_masks_with_a_median_and_groups():
    y, p = make_data(24)
    codes, masks = np.arange(24) % 2, np.arange(24) < np.array([[9], [24]])

    def score(mask):
        return xm.median_absolute_error(*single(y, p), where=mask, groups=codes, n_groups=2)

    expected = [[np.median(abs(y - p)[mask & (codes == c)]) for c in (0, 1)] for mask in masks]
    np.testing.assert_allclose(jax.jit(jax.vmap(score))(masks), expected, rtol=1e-5)


def test_bootstrap_under_jit():
    errors, keep = np.random.default_rng(0).normal(size=200), np.arange(200) % 2 == 0

    @jax.jit
    def standard_error(errors, keep):
        return xm.bootstrap("bias", errors * 0, errors, where=keep, rng=0).standard_error

    assert standard_error(errors, keep) == pytest.approx(errors[keep].std() / 10, rel=0.06)


def test_bad_values_give_nan_under_a_tracer():
    y, weights = single([1, 2, 3], [1, -1, 1])
    with pytest.raises(ValueError, match="negative"):
        xm.r2_score(y, y, sample_weight=weights)
    assert jnp.isnan(jax.jit(lambda w: xm.r2_score(y, y, sample_weight=w))(weights))
    assert jnp.isnan(jax.jit(lambda: xm.mean_squared_log_error(y, -y))())
    stray = jax.jit(lambda codes: xm.max_error(y, y, groups=codes, n_groups=2))(jnp.arange(3))
    assert jnp.isnan(stray).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda y: xm.r2_score(y, y, nan_policy="raise"), ValueError, "cannot read values"),
        (lambda y: xm.r2_score(y, y, groups=y.astype(int)), ValueError, "pass n_groups"),
        (lambda y: xm.Accumulator().update(y, y), TypeError, "traced"),
    ],
)
def test_what_needs_values_is_refused_under_jit(call, error, message):
    with pytest.raises(error, match=message):
        jax.jit(call)(jnp.arange(3.0))


def test_host_arrays_are_scored_in_float64_and_come_back_as_jax():
    y, p = single(np.array([1, 2, 4]) * 2.0**-100, np.array([2, 2, 1]) * 2.0**-100)
    assert xm.engine_for(y, p) == "cpu"
    accumulator = xm.Accumulator("r2")
    results = [xm.r2_score(y, p), xm.evaluate(y, p)["r2"], accumulator(y, p)["r2"]]
    for result in [*results, accumulator(y, p)["r2"], accumulator.compute()["r2"]]:
        assert isinstance(result, jax.Array)
        assert (result.shape, result.dtype) == ((), "float32")
        assert result == pytest.approx(1 - 10 / (14 / 3))
    with xm.use_engine("portable"):
        assert xm.engine_for(y, p) == "portable"


def test_array_parameters_beside_host_arrays():
    y, p, train, shares = single([[1, 2], [3, 6]], [[2, 2], [3, 2]], [[0, 0], [2, 4]], [3, 1])
    options = {"y_train": train, "multioutput": shares}
    accumulator = xm.Accumulator("mase", **options)
    accumulator.update(y, p)
    expected = (3 * 0.5 / 2 + 2 / 4) / 4
    assert xm.mean_absolute_scaled_error(y, p, **options) == expected
    assert accumulator.compute()["mase"] == expected
    slope = jax.grad(lambda shares: xm.mean_absolute_error(y, p, multioutput=shares))(shares)
    np.testing.assert_allclose(slope, [(0.5 - 0.875) / 4, (2 - 0.875) / 4])


@pytest.mark.parametrize("metric", ["mae", "medae"])
def test_accumulators_of_both_engines_merge(metric):
    lent, portable = xm.Accumulator(metric), xm.Accumulator(metric)
    lent.update(*single([0, 0], [1, 2]))
    with xm.use_engine("portable"):
        portable.update(*single([0], [3]))
    assert lent.merge(portable).compute()[metric] == 2
    assert portable.merge(lent).compute()[metric] == {"mae": 2.25, "medae": 2.5}[metric]


@pytest.mark.parametrize("setting", [jax.disable_jit, lambda: jax.transfer_guard("disallow")])
def test_results_are_jax_arrays_under_any_setting(setting):
    y, p = single([1, 2], [2, 4])
    with setting():
        results = [xm.mean_absolute_error(y, p), xm.evaluate(y, p)["mae"]]
    assert all(isinstance(result, jax.Array) and result == 1.5 for result in results)


def test_kept_bfloat16_samples_move_between_engines():
    y, p = jnp.zeros(3, "bfloat16"), jnp.arange(3, dtype="bfloat16")
    lent, portable = xm.Accumulator("medae"), xm.Accumulator("medae")
    lent.update(y, p)
    with xm.use_engine("portable"):
        portable.update(y, p + 3)
    assert portable.merge(lent).compute()["medae"] == 2.5


def test_a_parameter_of_another_library_is_refused_by_name():
    y, train = jnp.ones(3), array_api_strict.arange(4.0)
    with pytest.raises(ValueError, match=r"y_train is array_api_strict .* the data is JAX"):
        xm.mean_absolute_scaled_error(y, y, y_train=train)
