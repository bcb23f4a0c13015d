"""Errors over a measure of the target's size, spread or predictability."""

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._metrics.errors import mean_absolute_error, root_mean_squared_error
from xpmetrics._metrics.parameters import check_choice, check_integer
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric("nrmse", best=0.0, direction="lower")
def normalized_root_mean_squared_error(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, normalization: str = "mean"
) -> Expr:
    """The RMSE over a scale of `y_true`.

    `normalization` is "mean" (its absolute value), "range", "std", "iqr" (between quartiles of the
    averaged inverted CDF) or "l2" (the root of the sum of squares).

    >>> y_true, y_pred = [1, 2, 3, 6], [2, 2, 2, 8]
    >>> print(xm.normalized_root_mean_squared_error(y_true, y_pred, normalization="range").round(4))
    0.2449
    """
    scales = {
        "mean": xp.abs(xp.mean(y_true)),
        "range": terms.value_range(xp, y_true),
        "std": xp.std(y_true),
        "iqr": _interquartile_range(xp, y_true),
        "l2": xp.sqrt(xp.sum(y_true * y_true)),
    }
    check_choice("normalization", normalization, *scales)
    return terms.rmse(xp, y_true, y_pred) / scales[normalization]


def _interquartile_range(xp: Namespace, x: Expr) -> Expr:
    # Bounds are subtracted before they are averaged: a midpoint far from 0 would be rounded.
    first, third = xp.quantile_bounds(x, 0.25), xp.quantile_bounds(x, 0.75)
    return ((third[0] - first[0]) + (third[1] - first[1])) * 0.5


@metric(best=0.0, direction="lower")
def relative_squared_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The squared error over that of always predicting the mean: `MSE / var(y_true)`.

    >>> print(xm.relative_squared_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.4286
    """
    return terms.mse(xp, y_true, y_pred) / xp.var(y_true)


@metric("rrse", best=0.0, direction="lower")
def root_relative_squared_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The root of the relative squared error: `RMSE / std(y_true)`.

    >>> print(xm.root_relative_squared_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.6547
    """
    return terms.rmse(xp, y_true, y_pred) / xp.std(y_true)


@metric("rae", best=0.0, direction="lower")
def relative_absolute_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The absolute error over that of always predicting the mean.

    `MAE / mean(abs(y_true - mean(y_true)))`.

    >>> print(xm.relative_absolute_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.6667
    """
    return terms.mae(xp, y_true, y_pred) / xp.mean(xp.abs(y_true - xp.mean(y_true)))


@metric("mase", best=0.0, direction="lower", series=("y_train",))
def mean_absolute_scaled_error(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, y_train: object, period: int = 1
) -> Expr:
    """The MAE over that of the naive forecast, which repeats `y_train` `period` rows later.

    Hyndman and Koehler (2006), "Another look at measures of forecast accuracy".

    >>> print(xm.mean_absolute_scaled_error([1, 2, 3, 6], [2, 2, 2, 8], y_train=[0, 2, 4]).round(4))
    0.5
    """
    naive = xp.naive_score(mean_absolute_error, y_train, check_integer("period", period, 1))
    return terms.mae(xp, y_true, y_pred) / naive


@metric("rmsse", best=0.0, direction="lower", series=("y_train",))
def root_mean_squared_scaled_error(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, y_train: object, period: int = 1
) -> Expr:
    """The RMSE over that of the naive forecast, which repeats `y_train` `period` rows later.

    >>> y_true, y_pred = [1, 2, 3, 6], [2, 2, 2, 8]
    >>> print(xm.root_mean_squared_scaled_error(y_true, y_pred, y_train=[0, 2, 4]).round(4))
    0.6124
    """
    naive = xp.naive_score(root_mean_squared_error, y_train, check_integer("period", period, 1))
    return terms.rmse(xp, y_true, y_pred) / naive
