"""`scorer` inside scikit-learn's model selection."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import sklearn
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import xpmetrics as xm

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
Y = X @ [1.0, -2.0, 0.5] + rng.normal(size=60) + 3
WEIGHTS = rng.uniform(0.1, 5, 60)
PINBALL = metrics.make_scorer(metrics.mean_pinball_loss, greater_is_better=False, alpha=0.9)


@pytest.mark.parametrize(
    ("metric", "options", "theirs"),
    [
        ("MAE", {}, "neg_mean_absolute_error"),
        (xm.r2_score, {}, "r2"),
        ("pinball", {"alpha": 0.9}, PINBALL),
        (functools.partial(xm.mean_pinball_loss, alpha=0.9), {}, PINBALL),
    ],
)
def test_equals_scikit_learns_scorers_sign_included(metric, options, theirs):
    ours = cross_val_score(Ridge(), X, Y, scoring=xm.scorer(metric, **options))
    np.testing.assert_allclose(ours, cross_val_score(Ridge(), X, Y, scoring=theirs), rtol=1e-10)


@pytest.mark.parametrize("metric", ["bias", "crm", "deviation_of_runoff_volume"])
def test_a_signed_metric_ranks_by_distance_from_its_best(metric):
    grid = {"constant": [-50.0, 3.0, 50.0]}
    search = GridSearchCV(DummyRegressor(strategy="constant"), grid, scoring=xm.scorer(metric))
    assert search.fit(X, Y).best_params_ == {"constant": 3.0}


def test_opposite_biases_of_two_outputs_do_not_cancel():
    y_true = np.zeros((60, 2))
    model = DummyRegressor(strategy="constant", constant=[3.0, -1.0]).fit(X, y_true)
    assert xm.scorer("bias")(model, X, y_true) == -2
    assert xm.scorer("bias", multioutput=[3, 1])(model, X, y_true) == -2.5


@pytest.mark.parametrize("routing", [False, True])
def test_weights_arrive(routing):
    scoring = xm.scorer("mae")  # made before routing is switched on
    with sklearn.config_context(enable_metadata_routing=routing):
        model = Ridge().set_fit_request(sample_weight=True) if routing else Ridge()
        search = GridSearchCV(model, {"alpha": [1.0]}, scoring=scoring, cv=KFold(3))
        search.fit(X, Y, sample_weight=WEIGHTS)
    expected = []
    for train, test in KFold(3).split(X):
        predicted = Ridge().fit(X[train], Y[train], WEIGHTS[train]).predict(X[test])
        expected.append(-np.average(abs(predicted - Y[test]), weights=WEIGHTS[test]))
    assert search.best_score_ == pytest.approx(np.mean(expected), rel=1e-10)


def test_several_scorers_share_one_prediction(monkeypatch):
    calls, predict = [], Ridge.predict
    counted = functools.wraps(predict)(lambda *call: calls.append(call) or predict(*call))
    monkeypatch.setattr(Ridge, "predict", counted)
    scoring = {"mae": xm.scorer("mae"), "bias": xm.scorer("bias"), "r2": "r2"}
    model = Ridge().fit(X, Y)
    found = metrics.check_scoring(model, scoring)(model, X, Y + 1)
    assert len(calls) == 1
    errors = predict(model, X) - Y - 1
    assert found["mae"] == pytest.approx(-abs(errors).mean(), rel=1e-10)
    assert found["bias"] == pytest.approx(-abs(errors.mean()), rel=1e-10)


def test_pickles_and_names_its_metric():
    model, scoring = Ridge().fit(X, Y), pickle.loads(pickle.dumps(xm.scorer("pinball", alpha=0.9)))
    assert scoring(model, X, Y) == pytest.approx(PINBALL(model, X, Y), rel=1e-10)
    assert "mean_pinball_loss" in repr(scoring)


SCRIPT = """
import sys
import xpmetrics as xm
assert "sklearn" not in sys.modules

from sklearn.dummy import DummyRegressor
from sklearn.model_selection import cross_val_score

@xm.metric(best=0.0, direction="lower")
def mean_cubed_error(xp, y_true, y_pred):
    return xp.mean(xp.abs(y_pred - y_true) ** 3)

for metric in ("mae", mean_cubed_error):
    options = dict(scoring=xm.scorer(metric), cv=2, n_jobs=2, error_score="raise")
    print(cross_val_score(DummyRegressor(), [[0]] * 4, [1, 1, 3, 3], **options).tolist())
"""


def test_worker_processes_get_built_in_metrics_and_a_scripts_own():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[-2.0, -2.0]", "[-8.0, -8.0]"], run.stderr


@pytest.mark.parametrize(
    ("metric", "options", "error", "message"),
    [
        ("covariance", {}, ValueError, "no better direction"),
        ("maee", {}, ValueError, "did you mean 'mae'"),
        ("mae", {"alpha": 0.5}, TypeError, "alpha"),
        ("pinball", {"alpha": 2}, ValueError, "alpha is 2"),
        ("adjusted_r2", {}, TypeError, "n_features"),
        ("mae", {"multioutput": "raw_values"}, ValueError, "one number"),
        ("mae", {"sample_weight": WEIGHTS}, TypeError, "each fold has other rows"),
    ],
)
def test_mistakes_are_reported_before_the_search(metric, options, error, message):
    with pytest.raises(error, match=message):
        xm.scorer(metric, **options)
