"""What every metric promises about keywords, shapes, results and errors."""

import functools
import inspect
import math
import pickle
import subprocess
import sys
import textwrap

import array_api_strict
import numpy as np
import pytest
import torch
from layouts import typed

import xpmetrics as xm
from xpmetrics._engines.portable.sweep import Sweep
from xpmetrics._inputs.backends import backend_of

T = np.array([1.0, 2, 4, 7, 11])
P = np.array([2.0, 1, 5, 5, 12])
TRUE, PRED = np.random.default_rng(0).integers(-9, 9, (2, 4, 3, 2)).astype(float)
SQUARES = (PRED - TRUE) ** 2
BUILT_IN = [i.function for i in xm.list_metrics() if i.function.__module__.startswith("xpmetrics.")]
mse = xm.mean_squared_error


def python(code):
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def on(backend, function, *data, **options):
    """Call `function` with its NumPy arguments on the backend, and return NumPy."""
    moved = {k: backend.array(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return backend.numpy(function(*map(backend.array, data), **moved))


def assert_equal(backend, found, expected):
    assert found.shape == np.shape(expected)
    np.testing.assert_allclose(found, expected, backend.tolerance)


ROW_WEIGHT, CELL_WEIGHT = np.array([1.0, 0, 2, 5]), np.array([[[1.0], [3], [0]]])
KEPT = SQUARES > 4
SHARES = np.array([[1.0, 0], [2, 3], [0, 4]])
CALLS = {
    "default": ({}, SQUARES.mean()),
    "raw": ({"multioutput": "raw_values"}, SQUARES.mean(0)),
    "shares": ({"multioutput": SHARES}, np.average(SQUARES.mean(0), weights=SHARES)),
    "axis": ({"axis": -2}, SQUARES.mean(1)),
    "axes": ({"axis": (2, 0)}, SQUARES.mean((0, 2))),
    "pooled": ({"axis": None}, SQUARES.mean()),
    "axis averaged": ({"axis": 1, "multioutput": "uniform_average"}, SQUARES.mean()),
    "weights": ({"axis": 0, "sample_weight": ROW_WEIGHT}, np.average(SQUARES, 0, ROW_WEIGHT)),
    "broadcast weights": (
        {"axis": None, "sample_weight": CELL_WEIGHT},
        np.average(SQUARES, weights=np.broadcast_to(CELL_WEIGHT, SQUARES.shape)),
    ),
    "where": ({"axis": (0, 1), "where": KEPT}, SQUARES.mean((0, 1), where=KEPT)),
    "groups": (
        {"groups": np.array([2, 0, 2, 2])},
        [SQUARES[1].mean(), math.nan, SQUARES[[0, 2, 3]].mean()],
    ),
    "groups along an axis": (
        {"axis": 2, "groups": np.array([1, 0])},
        np.stack([SQUARES[..., 1], SQUARES[..., 0]]),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_keywords_mean_what_they_do_in_numpy(backend, name):
    options, expected = CALLS[name]
    assert_equal(backend, on(backend, mse, TRUE, PRED, **options), expected)


def test_shapes_of_one_output(backend):
    assert_equal(backend, on(backend, mse, T, P, multioutput="raw_values"), [1.6])
    assert_equal(backend, on(backend, mse, T, P, axis=0), 1.6)
    assert_equal(backend, on(backend, mse, T, P, sample_weight=np.ones((5, 1))), 1.6)
    assert_equal(backend, on(backend, mse, T, np.stack([P, T]), axis=-1), [1.6, 0])


def test_variance_weighted(backend):
    y_true, y_pred = np.c_[T, 2 * T, T * 0], np.c_[P, 2 * T, P]
    r2 = functools.partial(xm.r2_score, multioutput="variance_weighted")
    assert_equal(backend, on(backend, r2, y_true, y_pred), (29 / 33 + 4) / 5)
    assert_equal(backend, on(backend, r2, y_true * 0, y_pred * [1, 0, 0]), 2 / 3)


def test_nan_policy(backend):
    y_true, y_pred = np.c_[T, T, T], np.c_[P, P, P]
    y_true[1, 0] = y_pred[3, 1] = math.nan
    assert_equal(backend, on(backend, mse, y_true, y_pred, axis=0), [math.nan, math.nan, 1.6])
    found = on(backend, mse, y_true, y_pred, axis=0, nan_policy="omit")
    assert_equal(backend, found, [1.75, 1, 1.6])
    for name, data in {"y_true": (y_true[:, 0], P), "y_pred": (T, y_pred[:, 1])}.items():
        with pytest.raises(ValueError, match=f"{name} holds NaN"):
            on(backend, mse, *data, nan_policy="raise")
    kept = ~np.isnan(y_true[:, 0])
    assert_equal(backend, on(backend, mse, y_true[:, 0], P, where=kept, nan_policy="raise"), 1.75)


@pytest.mark.emulated
def test_a_slice_without_samples_is_nan(backend):
    kept = np.c_[T > 0, T < 0]
    metrics = ["r2", "max_error", functools.partial(xm.minkowski_distance, p=2)]
    data = backend.array(np.c_[T, T]), backend.array(np.c_[P, P])
    found = xm.evaluate(*data, metrics, axis=0, where=backend.array(kept)).to_python()
    expected = [[29 / 33, math.nan], [2, math.nan], [8**0.5, math.nan]]
    assert_equal(backend, np.array(list(found.values())), expected)


BAD_VALUES = {
    "negative, NaN or infinite": (xm.max_error, T, {"sample_weight": T - 1.001}),
    "infinite value": (xm.max_error, T, {"sample_weight": np.array([1, 1, 1, math.inf, 1])}),
    "is 0 for every sample": (mse, T, {"sample_weight": T * 0}),
    "above -1": (xm.mean_squared_log_error, T - 2, {}),
    "code outside 0 to 1": (mse, T, {"groups": np.array([0, 1, 2, 0, 1]), "n_groups": 2}),
    "code outside 0 to 0": (mse, T, {"groups": np.array([0, 0, -1, 0, 0])}),
}  # fmt: skip


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values_raise_on_the_host_and_are_nan_on_a_device(backend, message):
    metric, y_true, options = BAD_VALUES[message]
    for policy in ["propagate"] * backend.on_host + ["raise"]:
        with pytest.raises(ValueError, match=message):
            on(backend, metric, y_true, P, nan_policy=policy, **options)
    if not backend.on_host:
        assert np.isnan(on(backend, metric, y_true, P, **options)).all()


def test_a_bad_value_in_a_dropped_sample_does_not_count(backend):
    kept, weight, codes = T != 2, np.array([1.0, -1, 1, 1, 1]), np.array([0, -1, 0, 0, 0])
    options = {"where": kept, "sample_weight": weight, "groups": codes, "n_groups": 2}
    found = on(backend, mse, T, P, **options, nan_policy="raise")
    assert_equal(backend, found, [1.75, math.nan])


def test_bad_output_weights_are_never_averaged(backend):
    for shares in ([2.0, -1], [0.0, 0], [1, math.inf]):
        call = functools.partial(on, backend, mse, np.c_[T, T], np.c_[P, P], multioutput=shares)
        if backend.on_host:
            with pytest.raises(ValueError, match="multioutput weights must be finite"):
                call()
        else:
            assert np.isnan(call())


@pytest.mark.parametrize(
    ("first", "second", "narrow"),
    [
        ("float16", "float32", True),
        ("bfloat16", "bfloat16", True),
        ("float32", "float64", False),
        ("float32", "int8", False),
        ("bool", "bool", False),
    ],
)
def test_a_result_is_of_the_input_library_on_its_device(backend, first, second, narrow):
    y_true, y_pred = typed(backend, T, first), typed(backend, P, second)
    for result in (mse(y_true, y_pred), xm.evaluate(y_true, y_pred, ["mse"])["mse"]):
        if isinstance(y_true, np.ndarray):
            assert type(result) is np.float64
        else:
            assert (type(result), result.device, result.shape) == (type(y_true), y_true.device, ())
            wide = backend.has_float64 and not narrow
            assert backend.numpy(result).dtype == ("float64" if wide else "float32")


def test_host_data_moves_to_the_tensor(backend):
    y_true = backend.array(T)
    result = mse(y_true, list(P), sample_weight=np.ones(5), multioutput="raw_values")
    assert backend_of(result) is backend_of(y_true)
    assert_equal(backend, backend.numpy(result), [1.6])


def test_inputs_are_not_written_to_and_results_are_not_shared(backend):
    y_true, y_pred = backend.array(P), backend.array(T)
    metrics = ["medae", "spearman", "d2_absolute_error_score"]
    first = mse(y_true, y_pred, multioutput="raw_values")
    xm.evaluate(y_true, y_pred, metrics, sample_weight=y_true)
    mse(y_true, y_true, multioutput="raw_values")
    assert (backend.numpy(y_true).tolist(), backend.numpy(y_pred).tolist()) == (list(P), list(T))
    assert_equal(backend, backend.numpy(first), [1.6])


def test_no_call_reads_a_device():
    """The meta device has no values, so any attempt to read one raises."""
    data = torch.empty(6, 2, device="meta")
    options = {"sample_weight": data, "where": data > 0, "multioutput": [1, 2]}
    grouped = {"groups": torch.empty(6, dtype=torch.int64, device="meta"), "n_groups": 3}
    for more in ({}, grouped):
        scores = xm.evaluate(data, data, ["r2", "msle", "medae"], **options, **more)
        assert scores["r2"].device == data.device


TWO = np.c_[T, T]
MISUSES = [
    (ValueError, r"\(5,\).*\(4,\)", (T, P[:4]), {}),
    (ValueError, "make them equal, or pass axis", (T, TWO), {}),
    (ValueError, "same size along sample axis 0", (T, P[:1]), {"axis": 0}),
    (ValueError, "same size along sample axis", (T, P[:, None]), {"axis": None}),
    (ValueError, "do not broadcast along axis 1", (TWO, np.c_[T, T, T]), {"axis": 0}),
    (ValueError, "need an axis of samples", (1.0, 2.0), {}),
    (ValueError, "no samples", ([], []), {}),
    (TypeError, "y_pred is None", (T, None), {}),
    (ValueError, "axis=1 must name distinct axes", (T, P), {"axis": 1}),
    (ValueError, "distinct axes", (TWO, TWO), {"axis": (0, -2)}),
    (ValueError, "distinct axes", (T, P), {"axis": ()}),
    (TypeError, "axis must be an int", (T, P), {"axis": 0.0}),
    (TypeError, "axis must be an int", (T, P), {"axis": False}),
    (ValueError, r"sample_weight has shape \(2,\)", (TWO, TWO), {"sample_weight": [1, 2]}),
    (ValueError, r"sample_weight has shape \(5,\)", (TWO, TWO), {"sample_weight": T, "axis": None}),
    (ValueError, r"where has shape \(5, 2\)", (T[:, None], T), {"where": TWO > 0}),
    (TypeError, "where has dtype int64; pass booleans", (T, P), {"where": [1, 0, 1, 1, 1]}),
    (TypeError, "groups has dtype float64; pass integer", (T, P), {"groups": T}),
    (TypeError, "groups holds text.*numpy.unique", (T, P), {"groups": list("aabbb")}),
    (ValueError, r"groups has shape \(2,\)", (T, P), {"groups": [0, 1]}),
    (ValueError, "single sample axis", (TWO, TWO), {"groups": [0] * 10, "axis": None}),
    (TypeError, "n_groups=2 needs groups", (T, P), {"n_groups": 2}),
    (ValueError, "n_groups must be a positive", (T, P), {"groups": [0] * 5, "n_groups": 0}),
    (ValueError, "nan_policy must be", (T, P), {"nan_policy": "ignore"}),
    (ValueError, "multioutput must be one of", (T, P), {"multioutput": "mean"}),
    (ValueError, "has no meaning for mean_squared", (T, P), {"multioutput": "variance_weighted"}),
    (ValueError, r"multioutput has shape \(3,\)", (TWO, TWO), {"multioutput": [1, 2, 3]}),
    (TypeError, "unexpected keyword argument 'squared'", (T, P), {"squared": False}),
    (TypeError, "positional", (T, P, T), {}),
    (ValueError, "torch on cpu.*torch on meta", (torch.ones(5), torch.ones(5, device="meta")), {}),
    (ValueError, "torch.*array_api_strict", (torch.ones(5), array_api_strict.ones(5)), {}),
]


@pytest.mark.parametrize(("error", "message", "data", "options"), MISUSES, ids=lambda _: "")
def test_misuse_is_named(error, message, data, options):
    mse(T, P, axis=0)  # an equal request, already known, must not let one through
    with pytest.raises(error, match=message):
        mse(*data, **options)


Q90 = functools.partial(xm.mean_pinball_loss, alpha=0.9)


@pytest.mark.parametrize(
    ("error", "message", "metrics", "options"),
    [
        (ValueError, "unknown metric 'rsme': did you mean 'rmse'", ["rsme"], {}),
        (ValueError, "metrics is empty", [], {}),
        (ValueError, "repeat a name", [Q90, xm.mean_pinball_loss], {}),
        (TypeError, "is not a metric", [np.mean], {}),
        (TypeError, "None is not a metric", None, {}),
        (TypeError, "is not a metric", [functools.wraps(mse)(lambda y, p: 100 * mse(y, p))], {}),
        (TypeError, "axis applies to all metrics", [functools.partial(mse, axis=0)], {}),
        (TypeError, "unexpected keyword argument 'beta'", [functools.partial(mse, beta=0)], {}),
        (TypeError, "needs the keyword argument 'n_features'", ["adjusted_r2"], {}),
        (TypeError, "unexpected keyword argument 'alpha'", ["mae"], {"alpha": 0.1}),
        (TypeError, "unexpected keyword argument 'alpha'", [Q90], {"alpha": 0.1}),
        (TypeError, r"alpha has shape \(2,\)", ["pinball"], {"alpha": np.array([0.1, 0.9])}),
        (ValueError, "separate calls", ["mae", "crps_ensemble"], {}),
        (ValueError, "y_pred needs one more axis", ["crps_ensemble"], {}),
    ],
    ids=lambda _: "",
)
def test_a_bad_list_of_metrics_is_named(error, message, metrics, options):
    with pytest.raises(error, match=message):
        xm.evaluate(T, P, metrics, **options)


def test_scores_are_keyed_as_asked():
    assert list(xm.evaluate(T, P)) == ["evs", "r2", "mae", "mse", "rmse", "bias"]
    found = xm.evaluate(T, P, ["MSE", "Mean_Absolute_Error", xm.max_error]).to_python()
    assert found == {"MSE": 1.6, "Mean_Absolute_Error": 1.2, "max_error": 2}
    found = xm.evaluate(T, T + 1, {"own": Q90, "shared": "pinball"}, alpha=np.float32(0.25))
    assert found.to_python() == pytest.approx({"own": 0.1, "shared": 0.75})


def test_a_list_of_metrics_may_change_between_calls():
    metrics = ["mse"]
    xm.evaluate(T, P, metrics)
    metrics[0] = "mae"
    assert dict(xm.evaluate(T, P, metrics)) == {"mae": 1.2}


def test_scores_are_a_mapping_that_prints_as_a_table(backend):
    data = backend.array(np.c_[T, T]), backend.array(np.c_[P, T])
    scores = xm.evaluate(*data, {"mse": "mse", "worst": "max_error"}, axis=0)
    assert (len(scores), "mse" in scores, "mae" in scores) == (2, True, False)
    assert scores.to_python()["worst"] == [2, 0]
    assert repr(scores) == "metric  score\nmse     [1.6 0]\nworst   [2 0]"
    with pytest.raises(KeyError, match="'mae' is not among the scores: mse, worst"):
        scores["mae"]


def test_tables_escape_their_labels_and_shorten_long_rows():
    scores = xm.evaluate(T, P, {"<b>&": "mse", "\x1b[2J\n": "mae"})
    assert "<td>&lt;b&gt;&amp;</td><td>1.6</td>" in scores._repr_html_()
    assert repr(scores).splitlines()[2].split() == [r"'\x1b[2J\n'", "1.2"]
    assert len(repr(xm.evaluate(np.ones((2, 999)), np.ones((2, 999)), "mse", axis=0))) < 80


def test_scores_and_metrics_pickle():
    assert pickle.loads(pickle.dumps(xm.evaluate(T, P, ["mse"]))) == {"mse": 1.6}
    assert all(pickle.loads(pickle.dumps(function)) is function for function in BUILT_IN)


def test_signatures_show_every_keyword():
    common = {"sample_weight", "where", "groups", "n_groups", "axis", "multioutput", "nan_policy"}
    for function in BUILT_IN:
        first, second, *rest = inspect.signature(function).parameters.values()
        assert (first.name, second.name) == ("y_true", "y_pred")
        assert {parameter.kind for parameter in rest} == {inspect.Parameter.KEYWORD_ONLY}
        assert common <= {parameter.name for parameter in rest}
        assert function.__doc__
        assert getattr(xm, function.__name__) is function
    assert inspect.signature(xm.mean_pinball_loss).parameters["alpha"].default == 0.5
    assert mse(y_pred=P, y_true=T) == 1.6


def test_the_engine_follows_from_the_input(backend):
    assert xm.engine_for(backend.array(T), P) == backend.engine
    with xm.use_engine("portable"):
        assert xm.engine_for(backend.array(T), P) == "portable"
    assert xm.engine_for(backend.array(T), P) == backend.engine


def test_a_forced_engine_does_not_reuse_the_launch_of_another(monkeypatch):
    sums, add_up = [], Sweep.__call__
    monkeypatch.setattr(Sweep, "__call__", lambda *call: sums.append(call) or add_up(*call))
    for engine in ("auto", "portable", "auto"):
        sums.clear()
        with xm.use_engine(engine):
            assert mse(T, P) == 1.6
        assert bool(sums) == (engine == "portable")
    with pytest.raises(ValueError, match="'auto' or 'portable', got 'fast'"), xm.use_engine("fast"):
        pass


def test_without_llvmlite_the_portable_engine_serves_after_one_warning():
    printed = python("""
        import sys, warnings
        sys.modules["llvmlite"] = None
        import xpmetrics as xm
        with warnings.catch_warnings(record=True, action="always") as caught:
            print(xm.mean_absolute_error([1, 2], [2, 4]), xm.r2_score([1, 2, 3], [1, 2, 3]))
            print(xm.median_absolute_error([1, 2], [2, 4]), xm.kendall_tau(range(99), range(99)))
            print(xm.engine_for([1], [1]), len(caught), "llvmlite" in str(caught[0].message))
    """)
    assert printed.split() == ["1.5", "1.0", "1.5", "1.0", "portable", "1", "True"]


def test_optional_libraries_are_never_imported():
    printed = python("""
        import sys
        import xpmetrics as xm
        assert "llvmlite" not in sys.modules
        xm.evaluate([1, 2, None], [2, 4, 5], ["r2", "medae", "spearman"], nan_policy="omit")
        xm.Accumulator()([1, 2], [2, 4])
        xm.RegressionMetric([1, 2], [2, 4]).MAE()
        xm.list_metrics()
        print(*{name.partition(".")[0] for name in sys.modules})
    """)
    optional = "torch cupy cuda jax dask pandas polars pyarrow xarray scipy sklearn matplotlib tqdm"
    assert "llvmlite" in printed.split()
    assert not set(printed.split()) & set(optional.split())
