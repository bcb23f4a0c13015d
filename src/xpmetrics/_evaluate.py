"""Several metrics in one read of the data."""

from sys import modules
from typing import Any

from xpmetrics._compiling import DYNAMO, graph_builder
from xpmetrics._engines import choose_engine
from xpmetrics._inputs.arguments import Arguments, gather
from xpmetrics._lending import worker_for
from xpmetrics._metric import request_of
from xpmetrics._request import DEFAULT_METRICS, Metrics
from xpmetrics._scores import Scores
from xpmetrics._scoring import score


def evaluate(
    y_true: Any,
    y_pred: Any,
    metrics: Metrics = DEFAULT_METRICS,
    *,
    sample_weight: Any = None,
    where: Any = None,
    groups: Any = None,
    **options: Any,
) -> Scores:
    """Score several metrics together, sharing their reads of the data.

    Args:
        metrics: Names, functions or partials, or a dict that gives each a key.
        options: `axis`, `multioutput`, `nan_policy` and `n_groups`, as for any metric. Another
            keyword, such as `n_features`, goes to each metric that has such a parameter.

    >>> xm.evaluate([3, -0.5, 2, 7], [2.5, 0, 2, 8], ["evs", "mae"])
    metric  score
    evs     0.957173
    mae     0.5
    """
    if DYNAMO in modules and (graph := graph_builder()):
        arguments = y_true, y_pred, sample_weight, where, groups
        return graph.score(metrics, options, arguments, single=False)  # type: ignore[no-any-return]
    request, extras = request_of(metrics, options, False)
    return score(request, y_true, y_pred, sample_weight, where, groups, extras)  # type: ignore[no-any-return]


def engine_for(y_true: Any, y_pred: Any) -> str:
    """The engine that would score these arrays: "cpu", "cuda" or "portable".

    >>> xm.engine_for([1.0, 2.0], [1.0, 3.0])
    'cpu'
    """
    backend, arguments = gather(Arguments(y_true, y_pred))
    return choose_engine(worker_for(backend, arguments[:2]), arguments[:2]).name
