"""Errors as fractions of each sample's own size. 0.25 means 25%."""

from xpmetrics._metric import metric
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace

_EPSILON = 2.0**-52  # scikit-learn's floor, the same for every dtype so that results agree


def _relative_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    return (y_pred - y_true) / xp.maximum(xp.abs(y_true), _EPSILON)


@metric("mape", best=0.0, direction="lower")
def mean_absolute_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`mean(abs(y_pred - y_true) / abs(y_true))`, with `abs(y_true)` floored at 2**-52.

    >>> print(xm.mean_absolute_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.4167
    """
    return xp.mean(xp.abs(_relative_error(xp, y_true, y_pred)))


@metric("mpe", best=0.0, direction="nearest")
def mean_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`mean((y_true - y_pred) / y_true)`, with `abs(y_true)` floored at 2**-52.

    It is negative where a positive target is overpredicted.

    >>> print(xm.mean_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    -0.25
    """
    relative = _relative_error(xp, y_true, y_pred)
    return xp.mean(xp.where(y_true < 0, relative, -relative))


@metric("rmspe", best=0.0, direction="lower")
def root_mean_squared_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`sqrt(mean(((y_pred - y_true) / y_true)**2))`, with `abs(y_true)` floored at 2**-52.

    >>> print(xm.root_mean_squared_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.5528
    """
    return xp.sqrt(xp.mean(xp.square(_relative_error(xp, y_true, y_pred))))


@metric("mdape", best=0.0, direction="lower")
def median_absolute_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`median(abs(y_pred - y_true) / abs(y_true))`, with `abs(y_true)` floored at 2**-52.

    >>> print(xm.median_absolute_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3333
    """
    return xp.median(xp.abs(_relative_error(xp, y_true, y_pred)))


@metric("smape", best=0.0, direction="lower")
def symmetric_mean_absolute_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`mean(2 abs(y_pred - y_true) / (abs(y_true) + abs(y_pred)))`, from 0 to 2. 0/0 counts as 0.

    >>> print(xm.symmetric_mean_absolute_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3381
    """
    total = xp.abs(y_true) + xp.abs(y_pred)
    return 2 * xp.mean(xp.abs(y_pred - y_true) / xp.where(total == 0, 1, total))


@metric("wmape", best=0.0, direction="lower")
def weighted_mean_absolute_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The total error over the total target: `sum(abs(y_pred - y_true)) / sum(abs(y_true))`.

    >>> print(xm.weighted_mean_absolute_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3333
    """
    return xp.sum(xp.abs(y_pred - y_true)) / xp.sum(xp.abs(y_true))


@metric("maape", best=0.0, direction="lower")
def mean_arctangent_absolute_percentage_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`mean(atan2(abs(y_pred - y_true), abs(y_true)))`: at most pi / 2, even for a zero target.

    Kim and Kim (2016), "A new metric of absolute percentage error for intermittent demand
    forecasts".

    >>> print(xm.mean_arctangent_absolute_percentage_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3572
    """
    size = xp.abs(y_pred - y_true)
    return xp.mean(xp.atan2(size, xp.where(size == 0, 1, xp.abs(y_true))))  # no slope at (0, 0)
