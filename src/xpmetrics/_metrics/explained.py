"""Scores that compare a model's loss with that of the best constant prediction."""

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric("evs", best=1.0, direction="higher", variance_weighted=True)
def explained_variance_score(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, force_finite: bool = True
) -> Expr:
    """The share of the target's variance that the prediction explains, whatever its bias.

    `1 - var(y_pred - y_true) / var(y_true)`. For a constant target, `force_finite` gives 1 if the
    errors are constant too and 0 otherwise, in place of NaN and -inf.

    >>> print(xm.explained_variance_score([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.6429
    """
    return terms.skill(xp, xp.variance_of_difference(y_pred, y_true), xp.var(y_true), force_finite)


@metric("r2", "nse", best=1.0, direction="higher", variance_weighted=True)
def r2_score(xp: Namespace, y_true: Expr, y_pred: Expr, *, force_finite: bool = True) -> Expr:
    """The coefficient of determination, which hydrology calls the Nash-Sutcliffe efficiency.

    `1 - MSE / var(y_true)`. For a constant target, `force_finite` gives 1 for a perfect fit and 0
    otherwise, in place of NaN and -inf.

    >>> print(xm.r2_score([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.5714
    """
    return terms.r2(xp, y_true, y_pred, force_finite)


@metric("adjusted_r2", best=1.0, direction="higher")
def adjusted_r2_score(
    xp: Namespace, y_true: Expr, y_pred: Expr, *, n_features: int, force_finite: bool = True
) -> Expr:
    """R2 with a penalty for the number of features.

    `1 - (1 - R2) (n - 1) / (n - n_features - 1)`, where n counts the samples kept, whatever their
    weights. NaN unless `n > n_features + 1`.

    >>> print(xm.adjusted_r2_score([1, 2, 3, 6], [2, 2, 2, 8], n_features=1).round(4))
    0.3571
    """
    penalty = (xp.count() - 1) / terms.degrees_of_freedom(xp, n_features)
    return 1 - (1 - terms.r2(xp, y_true, y_pred, force_finite)) * penalty


@metric(best=1.0, direction="higher")
def d2_absolute_error_score(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The share of absolute error saved against always predicting the median.

    `1 - MAE / mean(abs(y_true - median(y_true)))`.

    >>> print(xm.d2_absolute_error_score([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3333
    """
    median = _best_constant(xp, y_true, 0.5)
    return terms.skill(xp, terms.mae(xp, y_true, y_pred), terms.mae(xp, y_true, median))


@metric(best=1.0, direction="higher")
def d2_pinball_score(xp: Namespace, y_true: Expr, y_pred: Expr, *, alpha: float = 0.5) -> Expr:
    """The share of pinball loss saved against always predicting the `alpha` quantile.

    Koenker and Machado (1999), "Goodness of fit and related inference processes for quantile
    regression".

    >>> print(xm.d2_pinball_score([1, 2, 3, 6], [2, 2, 2, 8], alpha=0.75).round(4))
    0.5
    """
    loss = terms.pinball(xp, y_true, y_pred, alpha)
    null_loss = terms.pinball(xp, y_true, _best_constant(xp, y_true, alpha), alpha)
    return terms.skill(xp, loss, null_loss)


def _best_constant(xp: Namespace, y_true: Expr, level: float) -> Expr:
    # The loss is the same anywhere between the bounds, and a bound is a sample, so not rounded.
    return xp.quantile_bounds(y_true, level)[0]
