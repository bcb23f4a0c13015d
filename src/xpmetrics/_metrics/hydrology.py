"""Efficiencies and mass balances from hydrology."""

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._metrics.parameters import check_choice
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric("crm", best=0.0, direction="nearest")
def coefficient_of_residual_mass(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The excess of the predicted total: `sum(y_pred - y_true) / sum(y_true)`.

    It is positive where a positive total is overpredicted.

    >>> print(xm.coefficient_of_residual_mass([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.1667
    """
    return xp.sum(y_pred - y_true) / xp.sum(y_true)


@metric(best=1.0, direction="nearest")
def deviation_of_runoff_volume(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The predicted total over the observed one: `sum(y_pred) / sum(y_true)`.

    >>> print(xm.deviation_of_runoff_volume([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    1.1667
    """
    return xp.sum(y_pred) / xp.sum(y_true)


@metric("nnse", best=1.0, direction="higher")
def normalized_nash_sutcliffe_efficiency(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """R2 mapped to the range 0 to 1: `1 / (2 - R2)`. Always predicting the mean scores 0.5.

    >>> print(xm.normalized_nash_sutcliffe_efficiency([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.7
    """
    return 1 / (2 - terms.r2(xp, y_true, y_pred, force_finite=False))


@metric("kge", best=1.0, direction="higher")
def kling_gupta_efficiency(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, version: int = 2009
) -> Expr:
    """1 less the distance of (correlation, ratio of means, ratio of spreads) from (1, 1, 1).

    The spread is the standard deviation in `version` 2009 (Gupta, Kling, Yilmaz and Martinez) and
    the coefficient of variation in 2012 (Kling, Fuchs and Paulin).

    >>> print(xm.kling_gupta_efficiency([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.5706
    """
    check_choice("version", version, 2009, 2012)
    means = xp.sum(y_pred) / xp.sum(y_true)
    spreads = xp.std(y_pred) / xp.std(y_true)
    if version == 2012:
        spreads /= means
    ratios = terms.pearson(xp, y_true, y_pred), means, spreads
    unit = xp.maximum(xp.maximum(xp.abs(means), xp.abs(spreads)), 1)  # keeps the squares finite
    first, second, third = (xp.square((ratio - 1) / unit) for ratio in ratios)
    return 1 - xp.sqrt(first + second + third) * unit


@metric(best=1.0, direction="higher")
def overall_index(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The mean of R2 and `1 - RMSE / (max(y_true) - min(y_true))`.

    >>> print(xm.overall_index([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.6632
    """
    closeness = 1 - terms.rmse(xp, y_true, y_pred) / terms.value_range(xp, y_true)
    return (closeness + terms.r2(xp, y_true, y_pred, force_finite=False)) * 0.5


@metric(best=1.0, direction="higher")
def willmott_index(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The index of agreement, from 0 to 1.

    `1 - MSE / mean((abs(y_pred - m) + abs(y_true - m))**2)`, where m is the mean of `y_true`.
    Willmott (1981), "On the validation of models".

    >>> print(xm.willmott_index([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.9231
    """
    return _agreement(xp, y_true, y_pred)


@metric(best=1.0, direction="higher")
def confidence_index(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """Pearson's correlation times Willmott's index of agreement.

    >>> print(xm.confidence_index([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.8546
    """
    return terms.pearson(xp, y_true, y_pred) * _agreement(xp, y_true, y_pred)


def _agreement(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    centre = xp.mean(y_true)
    potential = xp.mean(xp.square(xp.abs(y_pred - centre) + xp.abs(y_true - centre)))
    return xp.maximum(1 - terms.mse(xp, y_true, y_pred) / potential, 0)
