"""Regression metrics for NumPy, PyTorch, CuPy, JAX and Dask."""

from xpmetrics import _metrics
from xpmetrics._engines import use_engine
from xpmetrics._evaluate import engine_for, evaluate
from xpmetrics._listing import MetricInfo, list_metrics
from xpmetrics._metric import metric
from xpmetrics._metrics import *  # noqa: F403
from xpmetrics._permetrics import RegressionMetric
from xpmetrics._plan.graph import FormulaError
from xpmetrics._resampling.bootstrap import bootstrap, compare
from xpmetrics._resampling.results import Comparison, Interval
from xpmetrics._scorer import scorer
from xpmetrics._scores import Scores
from xpmetrics._streaming.accumulator import Accumulator

__version__ = "0.1.0"
__all__ = [
    "Accumulator",
    "Comparison",
    "FormulaError",
    "Interval",
    "MetricInfo",
    "RegressionMetric",
    "Scores",
    "bootstrap",
    "compare",
    "engine_for",
    "evaluate",
    "list_metrics",
    "metric",
    "scorer",
    "use_engine",
]
__all__ += _metrics.__all__
