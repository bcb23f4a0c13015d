"""Formulas that only `RegressionMetric` uses, where permetrics defines a metric its own way."""

import math

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric(best=1.0, direction="higher", listed=False)
def penalized_r2(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, penalty: float, force_finite: bool = True
) -> Expr:
    """Adjusted R2, where the penalty comes from the shape of the training set."""
    return 1 - (1 - terms.r2(xp, y_true, y_pred, force_finite)) * penalty


@metric(best=0.0, direction="lower", listed=False)
def standard_error(xp: Namespace, y_true: Expr, y_pred: Expr, *, freedom: int) -> Expr:
    """The residual standard error, with the degrees of freedom of the training set."""
    return xp.sqrt(terms.mse(xp, y_true, y_pred) * (xp.count() / freedom))


@metric(best=0.0, direction="lower", listed=False)
def rmse_over_interpolated_iqr(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The RMSE over the distance between quartiles that are interpolated as in NumPy."""
    count = xp.count()

    def ranked(position: Expr) -> Expr:
        return xp.quantile_bounds(y_true, xp.minimum((position + 0.5) / count, 1))[0]

    def quartile(level: float) -> tuple[Expr, Expr]:
        position = (count - 1) * level
        below = xp.floor(position)
        return ranked(below), (ranked(below + 1) - ranked(below)) * (position - below)

    first, third = quartile(0.25), quartile(0.75)
    return terms.rmse(xp, y_true, y_pred) / ((third[0] - first[0]) + (third[1] - first[1]))


@metric(best=0.0, direction="lower", listed=False)
def cross_entropy(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`-sum(y_true log2(y_pred))` of the values as given, with `0 log 0 = 0`."""
    return xp.sum(y_true * xp.log(xp.where(y_true == 0, 1, y_pred))) * (-1 / math.log(2))
