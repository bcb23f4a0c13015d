"""`RegressionMetric` against permetrics' outputs, and where the two are meant to differ."""

import inspect
import math
import pickle

import numpy as np
import permetrics
import pytest
from references import make_data

import xpmetrics as xm
from xpmetrics import RegressionMetric, _permetrics

Theirs = permetrics.RegressionMetric
CODES = list(Theirs.SUPPORT)
ELEMENTWISE = ["AE", "SE", "RE", "RB", "SLE"]
METHODS = [
    name
    for name in dir(Theirs)
    if not name.startswith(("_", "get_", "set_")) and callable(getattr(Theirs, name))
]
SHAPED = {"X_shape": (60, 3)}
REQUIRED = {"AR2": SHAPED, "ACOD": SHAPED, "RSE": SHAPED}
T, P = [1, 2, 4, 7, 11], [2, 1, 5, 5, 12]


def shares(shape):
    """Columns that sum to 1, which is what permetrics' divergences expect."""
    return [side / side.sum(axis=0) for side in make_data(shape)]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-14, strict=True)


def test_has_every_name_with_its_arguments_in_order():
    assert len(CODES) == 58
    for name in METHODS:
        theirs = [p for p in inspect.signature(getattr(Theirs, name)).parameters if p != "kwargs"]
        ours = list(inspect.signature(getattr(RegressionMetric, name)).parameters)
        assert ours[: len(theirs)] == theirs, name
        code = next(code for code in CODES if getattr(Theirs, code) is getattr(Theirs, name))
        assert getattr(RegressionMetric, name) is getattr(RegressionMetric, code), name


@pytest.mark.parametrize("code", [code for code in CODES if code != "AE"])
def test_equals_permetrics(code):
    for shape in (30, (30, 1), (30, 3)):
        data = shares(shape) if code in ("KLD", "JSD") else make_data(shape)
        ours, theirs = (getattr(cls(*data), code) for cls in (RegressionMetric, Theirs))
        averages = [] if code in ELEMENTWISE else ["mean", None, [0.5, -1, 2]]
        for options in [{}, *({"multi_output": average} for average in averages)]:
            options |= REQUIRED.get(code, {})
            with xm.use_engine("portable"):  # spares a kernel per code
                assert_same(ours(**options), theirs(**options))


@pytest.mark.parametrize("rows", [2, 6, 9, 31])
@pytest.mark.parametrize(
    ("code", "value"),
    [("MASE", 1), ("COV", True), *(("NRMSE", scale) for scale in ("range", "std", "iqr"))],
)
def test_own_parameters_by_position(code, value, rows):
    data = make_data((rows, 2))
    ours, theirs = (getattr(cls(), code) for cls in (RegressionMetric, Theirs))
    assert_same(ours(*data, value, "mean"), theirs(*data, value, "mean"))


def test_published_values():
    scorer = RegressionMetric([[0.5, 1], [-1, 1], [7, -6]], [[0, 2], [-1, 2], [8, -5]])
    np.testing.assert_allclose(scorer.EVS(multi_output="raw_values"), [0.96774194, 1], atol=5e-9)


def test_many_metrics_share_one_plan(monkeypatch):
    calls = []

    def counted(*args, **options):
        calls.append(args)
        return xm.evaluate(*args, **options)

    monkeypatch.setattr(_permetrics, "evaluate", counted)
    data = shares((30, 2))
    asked = {code: REQUIRED.get(code) for code in CODES if code != "AE"}
    asked |= {"MASE": {"m": 3}, "RMSE": {"multi_output": [1, 2]}}
    with xm.use_engine("portable"):
        ours = RegressionMetric(*data).get_metrics_by_dict(asked)
    theirs = Theirs(*data).get_metrics_by_dict(asked)
    assert len(calls) == 1
    assert list(ours) == list(theirs)
    for code in asked:
        assert_same(ours[code], theirs[code])
    assert asked["MASE"] == {"m": 3}


def test_lookups_by_name():
    scorer = RegressionMetric(T, P)
    assert scorer.get_metric_by_name("MSE") == {"MSE": pytest.approx(1.6)}
    paras = [None, {"sample_weight": [1, 0, 2, 1, 4]}, {"y_true": [1, 2], "y_pred": [1, 7]}]
    found = scorer.get_metrics_by_list_names(["MAE", "mean_squared_error", "ME"], paras)
    assert found == pytest.approx({"MAE": 1.2, "mean_squared_error": 1.375, "ME": 5})
    with pytest.raises(ValueError, match="list_paras has 1 entries for 2 names"):
        scorer.get_metrics_by_list_names(["MAE", "MSE"], [None])


def test_support(capsys):
    assert RegressionMetric.get_support("all", verbose=False) == Theirs.SUPPORT
    assert capsys.readouterr().out == ""
    assert RegressionMetric.get_support("KGE") == Theirs.get_support("KGE")
    ours, theirs = capsys.readouterr().out.splitlines()
    assert ours == theirs
    with pytest.raises(ValueError, match="name is 'kge'"):
        RegressionMetric.get_support("kge")


def test_any_backend(backend):
    y_true, y_pred = (side.astype("float32") for side in make_data((30, 2)))
    scorer = RegressionMetric(backend.array(y_true), backend.array(y_pred))
    theirs = Theirs(y_true.astype(float), y_pred.astype(float))
    for name, options in [("VAF", {"finite_value": 0.0}), ("SE", {}), ("SLE", {})]:
        found = getattr(scorer, name)(**options)
        assert type(found) is type(scorer.y_true)
        np.testing.assert_allclose(backend.numpy(found), getattr(theirs, name)(), rtol=1e-4)
    for average in ("mean", [1, 2]):
        assert scorer.VAF(multi_output=average) == pytest.approx(theirs.VAF(None, None, average))


@pytest.mark.parametrize(
    ("code", "y_true", "y_pred", "options", "expected"),
    [
        ("MAPE", [0, 1], [0, 1], {}, 0),
        ("RRSE", [1, 1], [1, 5], {}, math.inf),
        ("RRSE", [1, 1], [1, 5], {"finite_value": 9.0}, 9),
        ("RRSE", [1, 1], [1, 5], {"finite_value": 9.0, "force_finite": False}, math.inf),
        ("R2", [1, 1], [1, 1], {}, 1),
        ("R2", [1, 1], [1, 5], {"finite_value": 7.0}, 7),
        ("R2", [1, 1], [1, 5], {"force_finite": False}, -math.inf),
        ("R", [1, 1], [1, 5], {}, math.nan),
        ("MAE", [1, None], [1, 5], {}, math.nan),
        ("AE", [1, -2], [3, 1], {}, [2, 3]),
        ("AE", np.ma.array([1, 2], mask=[0, 1]), [3, 1], {}, [2, math.nan]),
        ("SE", np.uint8([1]), np.uint8([201]), {}, [40000]),
        ("COR", [1, 2, 3, 4], [1, 2, 3, 4], {"sample": True}, 1),
        ("NRMSE", [-1, -3], [-2, -4], {}, 0.5),
        ("NGINI", [1, 2, 3], [5, 5, 5], {}, 0),
        ("PCD", [1, 1, 2], [3, 3, 4], {}, 1),
        ("A10", [0, 1], [0, 1], {}, 1),
        ("KLD", [2, 0], [3, 3], {}, 1),
        ("JSD", [2, 0], [0, 3], {}, 1),
        ("CE", [1, 0], [0.25, 0], {}, 2),
        ("MSE", T, P, {"sample_weight": [1, 0, 2, 1, 4]}, 1.375),
    ],
)
def test_deliberate_differences(code, y_true, y_pred, options, expected):
    with xm.use_engine("portable"):
        found = getattr(RegressionMetric(y_true, y_pred), code)(**options)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda scorer: scorer.MAE(decimal=3), TypeError, "decimal"),
        (lambda scorer: scorer.MAE(m=3), TypeError, "'m'"),
        (lambda scorer: scorer.SE(sample_weight=T), TypeError, "sample_weight"),
        (lambda scorer: scorer.MAE(multi_output="median"), ValueError, "multi_output is 'median'"),
        (lambda scorer: scorer.MAE([[1, 2]], [[1, 2]], [1]), ValueError, "multi_output has shape"),
        (lambda scorer: scorer.MAE(y_pred=P), ValueError, "y_true is missing"),
        (lambda scorer: scorer.SE(T, P[1:]), ValueError, "shape"),
        (lambda scorer: scorer.AR2(), ValueError, "X_shape is None"),
        (lambda scorer: scorer.RSE(X_shape=(3, 2)), ValueError, r"X_shape\[0\] is 3"),
        (lambda scorer: RegressionMetric().MAE(), ValueError, "y_true is missing"),
    ],
)
def test_mistakes_are_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(RegressionMetric(T, P))


def test_pickles_with_its_methods():
    assert pickle.loads(pickle.dumps(RegressionMetric(T, P).mean_squared_error))() == 1.6
