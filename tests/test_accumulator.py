"""A stream of batches scores as one call would, whatever the split, and survives bad batches."""

import copy
import gc
import math
import pickle
import threading
import tracemalloc
import weakref

import backends
import numpy as np
import pytest
import sklearn.metrics
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from references import BY_KEY, REFERENCES, make_data
from streams import FAMILIES, accumulator_for, feed, stored, wrong

import xpmetrics as xm

N = 16
WEIGHTS = stored(np.random.default_rng(1).uniform(0.1, 3, N) * (np.arange(N) % 5 > 0))
T = np.array([1.0, 2, 4, 7, 11])
P = np.array([2.0, 1, 5, 5, 12])
# The first keeps statistics, the second samples.
both_kinds = pytest.mark.parametrize("metrics", [["r2", "mse"], ["r2", "mse", "medae"]], ids=len)


def assert_has_seen_all(acc):
    found = acc.compute().to_python()
    assert (found["r2"], found["mse"]) == pytest.approx((29 / 33, 1.6), rel=1e-6)


def test_the_families_cover_the_catalogue():
    assert {row for family in FAMILIES.values() for row in family} == set(REFERENCES)


@pytest.mark.parametrize("name", ["statistics", "samples", "interval_score"])
def test_the_catalogue_with_weights(backend, name):
    # Kept samples go to the functions' own code, so a few of their metrics stand for all.
    family = FAMILIES[name][:2] if name == "samples" else FAMILIES[name]
    y, p = stored(*make_data(N, members=family[0].members))
    acc = accumulator_for(family)
    feed(acc, backend, y, p, [0, 8, 8], sample_weight=WEIGHTS)
    assert not wrong(acc.compute(), family, y, p, WEIGHTS, tolerance=backend.tolerance)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=settings().max_examples // 2)
@given(
    cuts=st.lists(st.integers(0, N), max_size=8).map(sorted),
    parts=st.integers(1, 3),
    weighted=st.booleans(),
)
def test_any_split_into_batches_and_accumulators(name, cuts, parts, weighted):
    family, weights = FAMILIES[name], WEIGHTS if weighted else None
    y, p = make_data(N, members=family[0].members)
    accs, bounds = [accumulator_for(family) for _ in range(parts)], [0, *cuts, N]
    for index in range(len(cuts) + 1):
        rows = slice(bounds[index], bounds[index + 1])
        acc = accs[index * parts // (len(cuts) + 1)]
        acc.update(y[rows], p[rows], sample_weight=WEIGHTS[rows] if weighted else None)
    for other in accs[1:]:
        accs[0].merge(other)
    assert not wrong(accs[0].compute(), family, y, p, weights)


@pytest.mark.emulated
def test_an_empty_batch_and_then_single_rows(backend):
    acc = xm.Accumulator(["r2", "mse"])
    feed(acc, backend, T, P, [0, 1, 2, 3, 4])
    assert_has_seen_all(acc)


@pytest.mark.emulated
@both_kinds
def test_calling_scores_the_batch_alone(backend, metrics):
    acc, y, p = xm.Accumulator(metrics), backend.array(T), backend.array(P)
    errors = [acc(y[rows], p[rows]).to_python()["mse"] for rows in np.s_[0:2, 2:2, 2:4, 4:5]]
    np.testing.assert_allclose(errors, [1, math.nan, 2.5, 1])
    assert_has_seen_all(acc)


@pytest.mark.emulated
@both_kinds
def test_groups_masks_and_outputs(backend, metrics):
    y, p = stored(*make_data((N, 2)))
    codes, kept = np.arange(N) // 3 % 3, np.arange(N) % 7 > 0
    acc = xm.Accumulator(metrics, n_groups=4, multioutput="raw_values")
    feed(acc, backend, np.where(kept[:, None], y, math.nan), p, [8], groups=codes, where=kept)
    expected = [
        sklearn.metrics.r2_score(y[rows], p[rows], multioutput="raw_values")
        for rows in (kept & (codes == code) for code in range(3))
    ]
    found = acc.compute().to_python()["r2"]
    np.testing.assert_allclose(found, [*expected, [math.nan] * 2], atol=backend.tolerance)


@both_kinds
@pytest.mark.parametrize("multioutput", ["uniform_average", "raw_values", [1, 0, 3]])
def test_multioutput(backend, metrics, multioutput):
    y, p = stored(*make_data((N, 3)))
    acc = xm.Accumulator(metrics, multioutput=multioutput)
    feed(acc, backend, y, p, [8])
    expected = sklearn.metrics.r2_score(y, p, multioutput=multioutput)
    np.testing.assert_allclose(acc.compute().to_python()["r2"], expected, atol=backend.tolerance)


@both_kinds
def test_axes_and_variance_weights(metrics):
    y, p = make_data((3, N))
    rows = xm.Accumulator(metrics, axis=-1)
    pooled = xm.Accumulator(metrics, axis=None)
    weighed = xm.Accumulator("r2", multioutput="variance_weighted")
    for part in np.s_[:5, 5:]:
        rows.update(y[0, part], p[:, part])
        pooled.update(y[:, part], p[:, part])
        weighed.update(y.T[part], p.T[part])
    r2 = sklearn.metrics.r2_score
    assert rows.compute()["r2"] == pytest.approx([r2(y[0], row) for row in p])
    assert pooled.compute()["r2"] == pytest.approx(r2(y.ravel(), p.ravel()))
    assert weighed.compute()["r2"] == pytest.approx(r2(y.T, p.T, multioutput="variance_weighted"))


@both_kinds
def test_batches_may_differ_in_what_they_bring(backend, metrics):
    acc, array = xm.Accumulator(metrics, nan_policy="omit"), backend.array
    acc.update(array(T[:2], "int16"), array(P[:2, None], "float32"))
    acc.update(array([4, 9, math.nan]), array([5.0, 0, 0]), where=array([True, False, True]))
    acc.update(array([3.0]), array([8.0]), sample_weight=array([0.0]))
    acc.update([7, 11], [5, 12], sample_weight=[1, 1])
    assert_has_seen_all(acc)


@both_kinds
def test_results_keep_the_library_and_follow_the_widest_batch(backend, metrics):
    acc = xm.Accumulator(metrics)
    for dtypes in (["float32"], ["float32", "float64", "float32"], ["float32"]):
        acc.reset()
        for dtype in dtypes:
            acc.update(backend.array(T, dtype), backend.array(P, dtype))
            acc.compute()
        widest = backend.array(T, max(dtypes))
        found, like = acc.compute()["r2"], xm.r2_score(widest, widest)
        assert (type(found), found.dtype, found.device) == (type(like), like.dtype, like.device)


@both_kinds
def test_reset_forgets_samples_and_shapes(backend, metrics):
    acc = xm.Accumulator(metrics)
    assert math.isnan(acc.compute()["r2"])
    for shape in [(4, 2), (4, 2), (5,)]:
        feed(acc, backend, *make_data(shape), [2])
        earlier = acc.compute()
        value = earlier.to_python()
        acc.reset()
        assert math.isnan(acc.compute().to_python()["mse"])
        assert earlier.to_python() == value
    feed(acc, backend, T, P, [])
    assert_has_seen_all(acc)


@both_kinds
@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ({"y_pred": P[:2]}, ValueError, "make them equal"),
        ({"y_true": np.ones((3, 2)), "y_pred": np.ones((3, 2))}, ValueError, "earlier ones had"),
        ({"y_pred": np.array([1, math.nan, 1])}, ValueError, "y_pred holds NaN"),
        ({"sample_weight": np.array([1.0, -1, 1])}, ValueError, "negative"),
        ({"where": np.ones(3)}, TypeError, "pass booleans"),
        ({"groups": np.zeros(3, int)}, TypeError, "needs n_groups"),
    ],
)
def test_an_error_changes_nothing(backend, metrics, batch, error, message):
    acc = xm.Accumulator(metrics, nan_policy="raise")
    feed(acc, backend, T[:3], P[:3], [])
    arrays = {
        name: backend.array(a) for name, a in ({"y_true": T[:3], "y_pred": P[:3]} | batch).items()
    }
    for take in (acc.update, acc):
        with pytest.raises(error, match=message):
            take(**arrays)
    feed(acc, backend, T[3:], P[3:], [])
    assert_has_seen_all(acc)


@both_kinds
@pytest.mark.parametrize(
    "fault",
    [{"sample_weight": [1, 1, -1, 1, 1]}, {"groups": [0, 0, 1, 0, 0]}, {"y_pred": P * math.nan}],
    ids=lambda fault: next(iter(fault)),
)
def test_a_bad_value_gives_nan_until_reset(backend, metrics, fault):
    acc = xm.Accumulator(metrics, n_groups=1)
    sound = {"y_true": T, "y_pred": P, "groups": [0] * 5}
    for batch in (sound, sound | fault, sound):
        acc.update(**{name: backend.array(values) for name, values in batch.items()})
    assert np.isnan(list(acc.compute().to_python().values())).all()
    acc.reset()
    acc.update(**sound)
    assert acc.compute().to_python()["mse"] == pytest.approx([1.6])


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_reused_buffer(convert):
    acc, y, p = xm.Accumulator("spearman"), np.empty(5), np.empty(5)
    for y[:], p[:] in [(T, P), (T + 20, -P)]:
        acc.update(convert(y), convert(p))
    assert float(acc.compute()["spearman"]) == pytest.approx(-0.762209291649)


def test_array_parameters_are_copied():
    series = np.array([0.0, 2, 4])
    acc = xm.Accumulator("mase", y_train=series)
    series *= 10
    acc.update(T, P)
    assert acc.compute()["mase"] == pytest.approx(1.2 / 2)


@both_kinds
def test_no_graph_or_tensor_is_kept(metrics):
    acc, y, p = xm.Accumulator(metrics), torch.tensor(T), torch.tensor(P, requires_grad=True)
    assert not any(acc(y, p * 1)["r2"].requires_grad for _ in range(2))
    assert not acc.compute()["r2"].requires_grad
    seen = [weakref.ref(y), weakref.ref(p)]
    del y, p
    gc.collect()
    assert [reference() for reference in seen] == [None, None]


@both_kinds
@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_a_state_born_in_inference_mode_lives_on_outside(metrics, engine):
    acc, y, p = xm.Accumulator(metrics), torch.tensor(T), torch.tensor(P)
    with xm.use_engine(engine):
        with torch.inference_mode():
            acc.update(y * 2, p)
            acc.compute()
        acc.reset()
        acc.update(y[:3], p[:3])
        with torch.inference_mode():
            acc.update(y[3:], p[3:])
        assert_has_seen_all(acc)


def test_transforms_are_refused():
    acc = xm.Accumulator("mse")
    with pytest.raises(TypeError, match="update it outside"):
        torch.vmap(lambda y: acc(y, y)["mse"])(torch.ones(2, 3))


def test_another_device_is_refused():
    acc = xm.Accumulator("mse")
    acc.update(torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match="state is torch on cpu but y_true is torch on meta"):
        acc.update(torch.ones(2, device="meta"), torch.ones(2, device="meta"))


@both_kinds
def test_no_value_is_read_on_the_meta_device(metrics):
    acc, y = xm.Accumulator(metrics, n_groups=2), torch.ones(4, device="meta")
    assert acc(y, y, sample_weight=y, where=y > 0, groups=y.long())["r2"].shape == (2,)
    assert acc.compute()["r2"].device == y.device


@both_kinds
def test_merge_from_another_backend_leaves_it_alone(backend, metrics):
    ours, theirs = xm.Accumulator(metrics), xm.Accumulator(metrics[::-1])
    feed(ours, backend, T[:3], P[:3], [])
    theirs.update(torch.tensor(T[3:]), torch.tensor(P[3:]))
    was_reset = xm.Accumulator(metrics)
    was_reset.update(np.ones((2, 3)), np.ones((2, 3)))
    was_reset.reset()
    assert ours.merge(theirs).merge(xm.Accumulator(metrics)).merge(was_reset) is ours
    assert_has_seen_all(ours)
    assert_has_seen_all(was_reset.merge(ours))
    assert_has_seen_all(ours.merge(ours))
    assert theirs.compute()["mse"] == 2.5


def test_merge_refuses_what_does_not_fit():
    acc, wide = xm.Accumulator(["r2", "mse"]), xm.Accumulator(["r2", "mse"])
    acc.update(T, P)
    wide.update(np.ones((2, 3)), np.ones((2, 3)))
    for other, error, message in [
        (wide, ValueError, r"shape \(3,\)"),
        (xm.Accumulator(["r2", "mae"]), ValueError, "mean_absolute_error"),
        (xm.Accumulator(["r2", "mse"], n_groups=2), ValueError, "n_groups=2"),
        (acc.state_dict(), TypeError, "needs an Accumulator"),
    ]:
        with pytest.raises(error, match=message):
            acc.merge(other)
    assert_has_seen_all(acc)


@both_kinds
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_a_copy_goes_its_own_way(backend, metrics, clone):
    acc = clone(xm.Accumulator(metrics))
    feed(acc, backend, T[:3], P[:3], [])
    twin = clone(acc)
    feed(twin, backend, T[3:], P[3:], [])
    assert_has_seen_all(twin)
    assert acc.compute().to_python()["mse"] == 1


def test_threads_lose_no_batch():
    acc = xm.Accumulator({"sum": BY_KEY["minkowski_distance,p=1.5"].metric})
    y, p = np.zeros(1000), np.ones(1000)

    def work():
        for _ in range(500):
            acc.update(y, p)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert acc.compute()["sum"] ** 1.5 == pytest.approx(2_000_000, abs=1e-3)


def drifting_stream(count, size, offset):
    rng = np.random.default_rng(0)
    y = offset + np.linspace(0, 5, count)[:, None] + rng.normal(size=(count, size))
    return y, y + rng.normal(0.1, 0.5, y.shape)


def long_errors(acc, y, p):
    """Against sums that are exact before their last rounding."""
    y, p = y.ravel().astype(float), p.ravel().astype(float)
    centred = y - y[0]
    mse, mean = math.fsum((p - y) ** 2) / y.size, math.fsum(centred) / y.size
    r2 = 1 - mse * y.size / math.fsum((centred - mean) ** 2)
    found = acc.compute().to_python()
    return max(abs(found["mse"] / mse - 1), abs(found["r2"] - r2))


def test_a_hundred_thousand_updates_keep_memory_flat_and_digits_whole():
    y, p = drifting_stream(100_000, 4, 1e9)
    acc = xm.Accumulator(["r2", "mse"])
    acc.update(y[0], p[0])
    tracemalloc.start()
    for batch in zip(y[1:], p[1:], strict=True):
        acc.update(*batch)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 20_000
    assert long_errors(acc, y, p) < 1e-10


def test_small_batches_still_count_late_in_a_float32_stream():
    """After 2**25 rows a plain float32 sum would ignore single ones."""
    device, head = backends.load("strict-float32"), xm.Accumulator(["r2", "mse"])
    head.update(np.array([999.0, 1001]), np.array([1000.0, 1000]), sample_weight=[2**24] * 2)
    acc = xm.Accumulator(["r2", "mse"])
    acc.load_state_dict(head.state_dict())
    y, p = device.array([1100.0]), device.array([1101.0])
    for _ in range(400):
        acc.update(y, p)
    weights, truth, prediction = [2**24, 2**24, 400], [999, 1001, 1100], [1000, 1000, 1101]
    r2 = sklearn.metrics.r2_score(truth, prediction, sample_weight=weights)
    assert acc.compute().to_python() == pytest.approx({"r2": r2, "mse": 1}, abs=1e-6)


def test_metrics_share_no_state_by_accident():
    acc = xm.Accumulator(["mape", "smape"])
    acc.update(T, T)
    acc.update(T, P)
    assert list(acc.compute().values()) == pytest.approx([0.212662338, 0.197584541])
