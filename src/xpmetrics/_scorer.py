"""Metrics as scorers for scikit-learn's model selection."""

from collections.abc import Callable
from typing import Any

import numpy

from xpmetrics._catalogue import definition_of, resolve
from xpmetrics._inputs.backends import NUMPY, backend_of
from xpmetrics._request import MetricLike, parse


class _ScoreFunction:
    """One float from a metric. A class, so that it pickles for worker processes."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self.__name__ = function.__name__
        definition = definition_of(function)
        self._function, self._options = function, options
        self._best = definition.best if definition.direction == "nearest" else None
        self._multioutput = options.get("multioutput")
        if self._best is not None:  # per output, or opposite biases would cancel
            self._options = options | {"multioutput": "raw_values"}

    # scikit-learn passes weights only to a signature that names them.
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> float:
        scores = self._function(y_true, y_pred, sample_weight=sample_weight, **self._options)
        if self._best is None and not scores.ndim:
            return float(scores)
        scores = (backend_of(scores) or NUMPY).to_numpy(scores)
        if self._best is None:
            return float(scores.mean())
        weights = self._multioutput
        if scores.size == 1 and weights is None:
            return abs(float(scores.item()) - self._best)
        distances = numpy.abs(scores - self._best)
        if weights is None or isinstance(weights, str):
            return float(distances.mean())
        return float(numpy.average(distances, weights=weights))


def scorer(metric: MetricLike, **options: Any) -> Any:
    """A scikit-learn scorer for `metric`, for which greater is always better.

    An error is negated. A metric that should be near its best value, such as the bias, scores the
    negated distance from it. `sample_weight` arrives with and without metadata routing.

    Args:
        metric: A name, a metric function or a partial of one.
        options: The metric's own parameters, `multioutput`, `axis` and `nan_policy`.

    >>> from sklearn.dummy import DummyRegressor
    >>> model = DummyRegressor().fit([[0], [0]], [1, 3])
    >>> xm.scorer("mae")(model, [[0], [0]], [1, 5])
    -2.0
    """
    function, keywords = resolve(metric)
    options = keywords | options
    _check(function, options)

    import sklearn
    from sklearn.metrics import make_scorer

    higher = definition_of(function).direction == "higher"
    made = make_scorer(_ScoreFunction(function, options), greater_is_better=higher)
    with sklearn.config_context(enable_metadata_routing=True):
        return made.set_score_request(sample_weight=True)


def _check(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Fail here: inside a search, scikit-learn turns an error into a warning and NaN scores."""
    if definition_of(function).direction is None:
        raise ValueError(
            f"{function.__name__} has no better direction, so it cannot rank models; "
            "choose a metric that has one in xpmetrics.list_metrics()"
        )
    for name in options.keys() & {"sample_weight", "where", "groups", "n_groups"}:
        raise TypeError(
            f"{name} cannot be an option of a scorer, since each fold has other rows; "
            "pass sample_weight to the search's fit"
        )
    multioutput = options.get("multioutput")
    if isinstance(multioutput, str) and multioutput == "raw_values":
        raise ValueError(
            "multioutput is 'raw_values' but a scorer gives one number; pass an average"
        )
    parse(function, options, single=True)
