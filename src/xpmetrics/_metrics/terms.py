"""Pieces that several formulas are made of. Spelled alike, they are computed once per plan."""

from xpmetrics._metrics.parameters import check_choice, check_integer, check_number
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


def mae(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    return xp.mean(xp.abs(y_pred - y_true))


def mse(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    return xp.mean(xp.square(y_pred - y_true))


def rmse(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    return xp.sqrt(mse(xp, y_true, y_pred))


def pinball(xp: Namespace, y_true: Expr, y_pred: Expr, alpha: float) -> Expr:
    alpha = check_number("alpha", alpha, lambda a: 0 <= a <= 1, "from 0 to 1")
    error = y_pred - y_true
    return xp.mean(xp.maximum(error * -alpha, error * (1 - alpha)))


def value_range(xp: Namespace, x: Expr) -> Expr:
    return xp.max(x) - xp.min(x)


def skill(xp: Namespace, loss: Expr, null_loss: Expr, force_finite: bool = True) -> Expr:
    """`1 - loss / null_loss`, with scikit-learn's rule for a constant target."""
    check_choice("force_finite", force_finite, True, False)
    if force_finite:
        constant = null_loss == 0
        ratio = xp.where(constant, xp.sign(loss), loss / xp.where(constant, 1, null_loss))
    else:
        ratio = loss / null_loss
    # Added rather than selected, so that the planner can see that a NaN loss comes through.
    return xp.where(xp.count() < 2, xp.nan, 1) - ratio


def r2(xp: Namespace, y_true: Expr, y_pred: Expr, force_finite: bool) -> Expr:
    return skill(xp, mse(xp, y_true, y_pred), xp.var(y_true), force_finite)


def degrees_of_freedom(xp: Namespace, n_features: int) -> Expr:
    """What a linear fit with an intercept leaves; NaN if it leaves none."""
    left = xp.count() - (check_integer("n_features", n_features, 0) + 1)
    return xp.where(left > 0, left, xp.nan)


def cosine(xp: Namespace, product: Expr, first_square: Expr, second_square: Expr) -> Expr:
    """`product / sqrt(first_square * second_square)`, without overflow and 1 if all are equal."""
    ratio = (product / first_square) * (xp.sqrt(first_square) / xp.sqrt(second_square))
    return xp.clip(ratio, -1, 1)


def pearson(xp: Namespace, x1: Expr, x2: Expr) -> Expr:
    return cosine(xp, xp.covariance(x1, x2), xp.var(x1), xp.var(x2))
