import collections
import functools

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
import xarray
from distributed import Client, LocalCluster
from references import REFERENCES, make_data

import xpmetrics as xm
from xpmetrics import plot
from xpmetrics._engines import FusedEngine

FIVE = ["evs", "r2", "mae", "mse", "pearson"]
NEED_ALL_SAMPLES = ("median", "d2_pinball", "d2_absolute", "spearman", "kendall", "gini", "iqr")


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def unreadable(shape=(10,), dtype=float):
    def fail(block):
        raise AssertionError("a chunk was computed")

    return da.zeros(shape, chunks=5).map_blocks(fail, meta=np.empty((0,) * len(shape), dtype))


def assert_same(lazy, expected):
    assert isinstance(lazy, da.Array)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    computed = lazy.compute()
    assert type(computed) is type(expected)
    np.testing.assert_allclose(computed, expected, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize("reference", REFERENCES, ids=repr)
def test_every_metric_is_exact_or_says_that_it_cannot_be_split(reference):
    y, p = reference.data(24)
    w = np.random.default_rng(0).integers(0, 3, 24) * 0.7
    chunked = da.from_array(y, 7), da.from_array(p, (10, 2)[: p.ndim])
    if reference.ordered or any(word in reference.key for word in NEED_ALL_SAMPLES):
        with pytest.raises(ValueError, match="needs all samples in one place"):
            reference.metric(*chunked)
        return
    with xm.use_engine("portable"):  # spares a hundred kernels
        lazy = reference.metric(*chunked, sample_weight=w)
    assert reference.matches(lazy.compute(), reference.exact(y, p, w))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multioutput": "raw_values"},
        {"multioutput": "variance_weighted"},
        {"multioutput": np.arange(30.0).reshape(6, 5)},
        {"axis": None},
        {"axis": 1},
        {"axis": (0, 2), "sample_weight": np.arange(5.0).reshape(1, 1, 5)},
        {"axis": -1, "multioutput": "uniform_average"},
        {"nan_policy": "omit", "where": np.arange(40) > 12},
        {"axis": 0, "groups": np.arange(40) % 3 * 2},
        {"groups": np.arange(40) // 9, "n_groups": 6},
    ],
    ids=lambda options: "-".join(options),
)
def test_keywords_mean_what_they_do_in_memory(options):
    y, p = make_data((40, 6, 5))
    if "nan_policy" in options:
        y[::7, 1] = np.nan
    metrics = ["r2"] + ["willmott_index"] * (str(options.get("multioutput")) != "variance_weighted")
    expected = xm.evaluate(y, p, metrics, **options)
    per_sample = options.keys() & {"sample_weight", "where", "groups"}
    options = options | {name: da.from_array(options[name], 11) for name in per_sample}
    lazy = da.from_array(y, (4, 4, 5)), da.from_array(p, (20, 6, 3))
    scores = xm.evaluate(*lazy, metrics, **options)
    assert_same(xm.r2_score(*lazy, **options), expected["r2"])
    assert_same(scores[metrics[-1]], expected[metrics[-1]])


def test_shapes_and_containers_beside_dask():
    y, p = make_data(30)
    models, lazy = p + np.arange(7)[:, None], da.from_array(y, ((0, 12, 0, 18),))
    assert_same(xm.r2_score(lazy, models, axis=-1), xm.r2_score(y, models, axis=-1))
    assert_same(xm.r2_score(lazy, pd.DataFrame(p)), xm.r2_score(y, p))
    assert_same(
        xm.r2_score(list(y), lazy * 0.9, multioutput="raw_values"),
        xm.r2_score(y, y * 0.9, multioutput="raw_values"),
    )
    scaled = functools.partial(xm.mean_absolute_scaled_error, y_train=models**2, axis=-1)
    assert_same(scaled(y, da.from_array(models, 4)), scaled(y, models))
    hidden = np.ma.masked_where(np.arange(30) < 5, p)
    for masked in (hidden, da.from_array(hidden, 10)):
        assert_same(xm.willmott_index(lazy, masked), xm.willmott_index(y[5:], p[5:]))


def test_regression_metric_computes_its_scores_chunk_by_chunk():
    y, p = make_data((20, 2))
    scores = xm.RegressionMetric(da.from_array(y, 6), da.from_array(p, 6)).MAE()
    assert type(scores) is np.ndarray
    np.testing.assert_allclose(scores, abs(y - p).mean(axis=0))


def test_xarray():
    y, p = (xarray.DataArray(x, dims=("time", "site")) for x in make_data((20, 20)))
    lazy = xm.r2_score(y.chunk(time=6), p.chunk(site=8), axis=0)
    assert_same(lazy, xm.r2_score(y.values, p.values, axis=0))
    with pytest.raises(ValueError, match="align them"):
        xm.r2_score(y.chunk(time=6), p.T)


def test_an_offset_costs_no_digits_however_the_data_is_split():
    y, p = (x + 1e12 for x in make_data(200))
    scores = xm.evaluate(da.from_array(y, 3), da.from_array(p, 3), ["evs", "pearson"]).compute()
    y, p = y - 1e12, p - 1e12
    assert scores["evs"] == pytest.approx(1 - np.var(y - p) / np.var(y), abs=1e-12)
    assert scores["pearson"] == pytest.approx(np.corrcoef(y, p)[0, 1], abs=1e-12)


@pytest.mark.parametrize(("metrics", "passes"), [(FIVE, 1), ([*FIVE, "willmott_index"], 2)])
def test_the_fused_engine_reads_each_chunk_once_per_pass(metrics, passes, monkeypatch):
    reads, scans, absorb = collections.Counter(), [], FusedEngine.absorb
    monkeypatch.setattr(FusedEngine, "absorb", lambda *a: scans.append(a[1]) or absorb(*a))

    def read(block):
        reads[block[0]] += 1
        return block

    y = da.arange(100.0, chunks=1).map_blocks(read, meta=np.empty(0), name="read")
    scores = xm.evaluate(y, y + 1, metrics)
    assert "lazy" in repr(scores)
    assert not reads
    assert scores.to_python()["mae"] == 1
    assert (len(reads), set(reads.values()), len(scans)) == (100, {passes}, 100 * passes)


def test_states_merge_in_a_tree():
    y = da.arange(200.0, chunks=1)
    graph = xm.r2_score(y, y).__dask_graph__()
    assert max(map(len, graph.get_all_dependencies().values())) <= 8


def test_scores_are_a_dask_collection():
    y, p = make_data(20)
    lazy, expected = xm.evaluate(da.from_array(y, 20), p), xm.evaluate(y, p).to_python()
    first, second = dask.compute(lazy, [lazy.persist()])
    assert type(first) is type(second[0]) is xm.Scores
    assert first.to_python() == second[0].to_python() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1, 1, 1, -1]}, "negative"),
        ({"sample_weight": [0, 0, 0, 0]}, "0 for every sample"),
        ({"y_pred": [1, 2, 3, np.nan], "nan_policy": "raise"}, "y_pred holds NaN"),
        ({"y_pred": [1, 2, 3, -2]}, "above -1"),
        ({"groups": [0, 1, 2, 0], "n_groups": 2}, "outside 0 to 1"),
    ],
)
def test_bad_values_raise_when_computed(options, message):
    lazy = xm.mean_squared_log_error(da.ones(4, chunks=2), **{"y_pred": [1, 2, 3, 4]} | options)
    with pytest.raises(ValueError, match=message):
        lazy.compute()


def test_a_chunk_alone_is_not_judged_by_a_rule_for_the_whole():
    @xm.metric(best=0.0, direction="nearest", listed=False)
    def relative_total(xp, y_true, y_pred):
        xp.forbid(xp.sum(y_true) <= 0, "the total must be positive")
        return xp.sum(y_pred) / xp.sum(y_true)

    y = da.from_array(np.array([-1.0, -1, 3, 3, 9, 9]), 2)
    assert relative_total(y, y * 2, sample_weight=[1, 1, 1, 1, 0, 0]).compute() == 2
    with pytest.raises(ValueError, match="must be positive"):
        relative_total(-y, y).compute()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: xm.r2_score(x, x[:5]), ValueError, "make them equal"),
        (lambda x: xm.r2_score(x[:0], x[:0]), ValueError, "no samples"),
        (lambda x: xm.r2_score(x[x > 0], x[x > 0]), ValueError, "compute_chunk_sizes"),
        (lambda x: xm.r2_score(x, x * 1j), TypeError, "complex"),
        (lambda x: xm.r2_score(x, x, where=x), TypeError, "pass booleans"),
        (lambda x: xm.r2_score(x, x, multioutput=[1, 2]), ValueError, "one weight per output"),
        (lambda x: xm.r2_score(x, torch.ones(10)), TypeError, "NumPy or CuPy chunks"),
    ],
)
def test_bad_arguments_raise_before_any_work(call, error, message):
    with pytest.raises(error, match=message):
        call(unreadable())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: xm.Accumulator().update(x, x),
        lambda x: xm.bootstrap("r2", x, x),
        lambda x: xm.compare("r2", np.ones(10), np.ones(10), xarray.DataArray(x)),
        lambda x: xm.RegressionMetric(x, x).AE(),
        lambda x: plot.residuals(x, x),
        lambda x: xm.r2_score([x, x], np.ones((2, 10))),
        lambda x: xm.mean_absolute_scaled_error(x, x, y_train=x),
    ],
)
def test_nothing_gathers_a_dask_array_silently(call):
    with pytest.raises(TypeError, match="would be gathered"):
        call(unreadable())


def test_a_cluster_scores_more_data_than_its_workers_can_hold():
    limit, size, chunks = 400 * 2**20, 2**20, 64

    def sawtooth(block_id=None):
        return np.arange(float(size)) + block_id[0] % 2 * size

    y = da.map_blocks(sawtooth, chunks=((size,) * chunks,), meta=np.empty(0))
    p = y + 3
    assert y.nbytes + p.nbytes > 2 * limit

    @xm.metric(best=0.0, direction="lower", listed=False)
    def cubed(xp, y_true, y_pred):
        return xp.mean((y_pred - y_true) ** 3)

    cubed([1.0], [1.0])  # a metric that has been used must still travel
    # With nothing spilled, a worker that held on to its chunks would be killed.
    strict = {f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause")}
    with (
        dask.config.set(strict | {"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=limit, host="127.0.0.1",
            dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):  # fmt: skip
        scores = xm.evaluate(y, p, ["r2", "mae", "relative_absolute_error", cubed])
        scores = client.compute(scores).result(timeout=120)
        held = client.persist(y[: 2 * size])
        twice = client.compute(xm.relative_absolute_error(held, held + 3)).result(timeout=120)
    n = 2 * size  # the truth is uniform on 0 to n - 1
    expected = [1 - 9 / ((n**2 - 1) / 12), 3, 3 / (n / 4), 27]
    assert list(scores.values()) == pytest.approx(expected, rel=1e-12)
    assert twice == pytest.approx(3 / (n / 4), rel=1e-12)
