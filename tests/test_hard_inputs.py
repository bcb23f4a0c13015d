"""Inputs on which other libraries return a plausible wrong number, through every interface."""

import importlib
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from layouts import DTYPES, typed
from references import POINTWISE

import xpmetrics as xm

T = np.array([1.0, 2, 4, 7, 11])
P = np.array([2.0, 1, 5, 5, 12])
R2, PEARSON = 29 / 33, 0.944400281603
CODES = {
    "r2": "R2",
    "pearson": "R",
    "mse": "MSE",
    "mae": "MAE",
    "max_error": "ME",
    "medae": "MedAE",
}
FUNCTIONS = {
    name: info.function for info in xm.list_metrics() for name in (info.name, *info.short_names)
}


def by_function(backend, name, y_true, y_pred, weight):
    return FUNCTIONS[name](y_true, y_pred, sample_weight=weight, multioutput="raw_values")


def by_evaluate(backend, name, y_true, y_pred, weight):
    metrics = list(dict.fromkeys([name, "r2", "pearson", "mse", "mae", "max_error"]))
    options = {"sample_weight": weight, "multioutput": "raw_values"}
    return xm.evaluate(y_true, y_pred, sorted(metrics), **options)[name]


def by_accumulator(backend, name, y_true, y_pred, weight):
    accumulator = xm.Accumulator(name, multioutput="raw_values")
    for rows in (slice(0, 1), slice(1, y_true.shape[0])):
        part = None if weight is None else weight[rows]
        accumulator.update(y_true[rows, ...], y_pred[rows, ...], sample_weight=part)
    return accumulator.compute()[name]


def by_groups(backend, name, y_true, y_pred, weight):
    options = {"groups": np.ones(y_true.shape[0], "int32"), "multioutput": "raw_values"}
    scores = FUNCTIONS[name](y_true, y_pred, sample_weight=weight, n_groups=2, **options)
    assert np.isnan(backend.numpy(scores[0, ...])).all()
    return scores[1, ...]


def by_permetrics(backend, name, y_true, y_pred, weight):
    if name not in CODES:
        return by_function(backend, name, y_true, y_pred, weight)
    return getattr(xm.RegressionMetric(y_true, y_pred), CODES[name])(sample_weight=weight)


@pytest.fixture(params=[by_function, by_evaluate, by_accumulator, by_groups, by_permetrics])
def score(request, backend):
    def scored(name, y_true, y_pred, weight=None):
        found = request.param(backend, name, y_true, y_pred, backend.array(weight))
        return backend.numpy(found).squeeze().tolist()

    scored.streams = request.param is by_accumulator
    return scored


class Row(NamedTuple):
    metric: str
    y_true: object
    y_pred: object
    dtype: str
    expected: float
    weight: object = None


def rows_for(backend):
    small, large = 2.0**-80, 2.0**70
    step = 1 if backend.has_float64 else 64  # the spacing of float32 at 1e9, or T is not stored
    errors, holed = np.arange(1.0, 101), [1, math.nan, 4, 7, 11]
    return {
        "offset": [
            Row("r2", T + 1e6, P + 1e6, "float32", R2),
            Row("r2", T * step + 1e9, P * step + 1e9, "float64", R2),
        ],
        "scale": [
            Row("r2", T / 4096, T[::-1] / 4096, "float32", -92 / 33),
            Row("pearson", T * small, P * small, "float32", PEARSON),
            Row("pearson", T * large, P * large, "float32", PEARSON),
            Row("pearson", T * small, P * large, "float32", PEARSON),
            Row("r2", T * small, P * small, "float32", R2),
            Row("r2", T * large, P * large, "float32", R2),
        ],
        "half types": [
            Row("r2", np.tile(T, 2000), np.tile(P, 2000), "float16", R2),
            Row("mse", [300, 0, 0, 0], [0] * 4, "float16", 22500),
            Row("r2", T + 100, P + 100, "bfloat16", R2),
        ],
        "integers": [
            Row("mae", [10, 200, 30], [40, 100, 30], "uint8", 130 / 3),
            Row("max_error", [1], [2], "uint8", 1),
            Row("mse", [0, 70000], [60000, 0], "int32", 4.25e9),
        ],
        "constant target": [
            Row("r2", [0.1] * 3, [0.2, 0.1, 0.3], "float64", 0),
            Row("pearson", [0.1] * 7, [*P, 3, 0], "float64", math.nan),
        ],
        "zero weights": [Row("mse", holed, P, "float64", 1.375, [1.0, 0, 2, 1, 4])],
        "medians": [
            Row("medae", errors * 0, errors, "float64", 50.5, np.full(100, 0.1)),
            Row("medae", errors * 0, errors, "float64", 50.5, np.full(100, 0.3)),
            Row("medae", [0] * 4, [1, 2, 6, 20], "float64", 4),
        ],
        "NaN": [Row("spearman", T, T * math.nan, "float64", math.nan)],
        "overflow in a term": [Row("log_cosh", [0], [100], "float32", 100 - math.log(2))],
    }


def close(expected, backend, dtype="float64"):
    rounding = 2.0**-23 if dtype != "float64" and backend.name.partition("-")[0] != "numpy" else 0
    return pytest.approx(expected, rel=max(backend.tolerance, rounding), abs=0, nan_ok=True)


KINDS = ["offset", "scale", "half types", "integers", "constant target", "zero weights", "medians",
         "NaN", "overflow in a term"]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_numbers(backend, score, kind):
    rows = rows_for(backend)
    assert list(rows) == KINDS
    for row in rows[kind]:
        data = (typed(backend, side, row.dtype) for side in (row.y_true, row.y_pred))
        found = score(row.metric, *data, row.weight)
        assert found == close(row.expected, backend, row.dtype), row


@pytest.mark.emulated
@pytest.mark.parametrize("kind", KINDS[:6])
def test_numbers_in_one_plan(backend, kind):
    for row in rows_for(backend)[kind]:
        data = (typed(backend, side, row.dtype) for side in (row.y_true, row.y_pred))
        found = by_evaluate(backend, row.metric, *data, backend.array(row.weight))
        assert backend.numpy(found).item() == close(row.expected, backend, row.dtype), row


@pytest.fixture(scope="module")
def long_columns():
    rng = np.random.default_rng(0)
    y_true = rng.normal(100, 1, (2_000_000, 2)).astype("float32")
    y_pred = y_true + rng.normal(0, 0.5, y_true.shape).astype("float32")
    columns = zip(y_true.T.astype(float, "C"), y_pred.T.astype(float, "C"), strict=True)
    return y_true, y_pred, [1 - np.mean((p - y) ** 2) / np.var(y) for y, p in columns]


@pytest.mark.parametrize("route", [by_function, by_accumulator, by_permetrics])
def test_long_columns(backend, route, long_columns):
    y_true, y_pred, expected = long_columns
    assert expected == pytest.approx([0.75, 0.75], abs=0.002)
    found = route(backend, "r2", backend.array(y_true), backend.array(y_pred), None)
    assert backend.numpy(found).tolist() == close(expected, backend, "float32")


def test_long_columns_in_groups(long_columns):
    y_true, y_pred, expected = long_columns
    found = xm.r2_score(y_true, y_pred, groups=np.zeros(len(y_true), "int8"), axis=0)
    assert found[0] == pytest.approx(expected, rel=1e-10)


def test_none_is_a_missing_value(backend, score):
    assert math.isnan(score("mae", backend.array(T), np.array([2, 1, None, 5, 12])))
    assert math.isnan(xm.mean_absolute_error(backend.array(T), [2, 1, None, 5, 12]))


def test_a_masked_value_is_dropped(backend, score):
    masked = np.ma.masked_equal([1, -9999, 4, 7, 11.0], -9999)
    assert score("mse", masked, backend.array(P)) == close(1.75, backend)


@pytest.mark.parametrize("bad", [-3, math.nan, math.inf])
def test_a_bad_weight_never_gives_a_number(backend, score, bad):
    call = "mse", backend.array(T), backend.array(P), [1.0, 1, 1, bad, 1]
    if backend.on_host and not score.streams:
        with pytest.raises(ValueError, match="sample_weight holds a negative, NaN or infinite"):
            score(*call)
    else:
        assert math.isnan(score(*call))


def test_a_column_equals_a_vector(backend, score):
    assert score("mse", backend.array(T), backend.array(P[:, None])) == close(1.6, backend)


def test_a_transposed_view(backend, score):
    y_true, y_pred = (backend.array(np.tile(side[:, None], 2)).T for side in (T, P))
    assert np.mean(score("mse", y_true, y_pred)) == close(1.6, backend)


def test_labels_in_another_order_are_refused():
    y_true, y_pred = pd.Series(T), pd.Series(P)[::-1]
    for call in (
        xm.mean_squared_error,
        xm.evaluate,
        xm.Accumulator("mse").update,
        lambda *data: xm.mean_squared_error(*data, groups=[0] * 5),
        lambda *data: xm.RegressionMetric(*data).MSE(),
    ):
        with pytest.raises(ValueError, match="same labels in another order"):
            call(y_true, y_pred)


def test_an_empty_batch_and_then_single_rows(backend):
    accumulator = xm.Accumulator("r2")
    for rows in (slice(0), *(slice(row, row + 1) for row in range(5))):
        accumulator.update(backend.array(T[rows]), backend.array(P[rows]))
    assert accumulator.compute().to_python()["r2"] == close(R2, backend)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_reused_buffer(library):
    accumulator, buffers = xm.Accumulator("spearman"), np.empty((2, 5))
    views = [importlib.import_module(library).asarray(buffer) for buffer in buffers]
    for batch in ((T, P), (T + 20, -P)):
        buffers[:] = batch
        accumulator.update(*views)
    assert float(accumulator.compute()["spearman"]) == pytest.approx(-0.762209291649, rel=1e-10)


def test_a_checkpoint(backend):
    saved, resumed = xm.Accumulator("mse"), xm.Accumulator("mse")
    saved.update(backend.array(T[:3]), backend.array(P[:3]))
    resumed.load_state_dict(saved.state_dict())
    resumed.update(backend.array(T[3:]), backend.array(P[3:]))
    assert resumed.compute().to_python()["mse"] == close(1.6, backend)


def test_metrics_that_agree_at_first_keep_their_own_state(backend):
    accumulator = xm.Accumulator(["mape", "smape"])
    for y_pred in (T, P):
        accumulator.update(backend.array(T), backend.array(y_pred))
    expected = {"mape": 0.212662338, "smape": 0.197584541}
    found = accumulator.compute().to_python()
    assert found == pytest.approx(expected, rel=max(backend.tolerance, 1e-8))


def test_a_worker_without_data(backend):
    idle, busy = (xm.Accumulator("r2", multioutput="raw_values") for _ in range(2))
    busy.update(*(backend.array(np.tile(side[:, None], 2)) for side in (T, P)))
    assert idle.merge(busy).compute().to_python()["r2"] == close([R2, R2], backend)


@pytest.mark.parametrize("dtype", DTYPES[1:-1])
def test_every_metric_widens_before_any_arithmetic(dtype):
    """Differences, squares and sums of these values overflow or round in their own type."""
    top = {"float16": 2**15, "bfloat16": 2**100, "float32": 2**100}.get(dtype)
    top = top or min(np.iinfo(dtype).max + 1, 2**53)
    y_true, y_pred = (side[[0, 4, 2, 3, 1]] * (top // 16) + top // 8 for side in (T, P))
    metrics = {row.key: row.metric for row in POINTWISE}
    with xm.use_engine(
        "portable"
    ):  # the fused engines have one load for each type, whatever the metric
        stored = getattr(ml_dtypes, dtype, dtype)
        found = xm.evaluate(y_true.astype(stored), y_pred.astype(stored), metrics).to_python()
        assert found == pytest.approx(
            xm.evaluate(y_true, y_pred, metrics).to_python(), rel=1e-14, nan_ok=True
        )


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_extremes_of_every_type_are_read(backend, dtype):
    floats = {
        "float16": [-65504, 2.0**-24],
        "bfloat16": [-(2.0**100), 3 * 2.0**-100],
        "bool": [0, 1],
    }
    if "int" in dtype:
        limits = np.iinfo(dtype if backend.has_float64 else dtype.replace("64", "32"))
        values = [limits.min, limits.max]
    else:
        values = floats.get(dtype, [-(2.0**100), 2.0**-100])
    y_pred = typed(backend, [values], dtype)
    found = xm.mean_bias_error(typed(backend, [[0, 0]], dtype), y_pred, axis=0)
    assert backend.numpy(found).tolist() == close(list(map(float, values)), backend, dtype)
