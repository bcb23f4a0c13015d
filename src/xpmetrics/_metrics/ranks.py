"""Measures built on the order of the values."""

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._metrics.parameters import check_choice
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


def _rank_share(xp: Namespace, x: Expr) -> Expr:
    # Ranks grow with the weights, and their weighted squares could overflow.
    return xp.rank(x) * (1 / x.size)


@metric("spearman", best=1.0, direction="higher")
def spearman_correlation(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """Pearson's correlation of the ranks. Ties share their mean rank.

    >>> print(xm.spearman_correlation([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.7746
    """
    return terms.pearson(xp, _rank_share(xp, y_true), _rank_share(xp, y_pred))


@metric("kendall", best=1.0, direction="higher")
def kendall_tau(xp: Namespace, y_true: Expr, y_pred: Expr, *, variant: str = "b") -> Expr:
    """Concordant less discordant pairs of samples, scaled to the range -1 to 1.

    `variant` "b" divides by the geometric mean of each side's untied pairs. "c", Stuart's, divides
    by `n**2 (m - 1) / (2 m)`, where m is the smaller number of distinct values.

    >>> print(xm.kendall_tau([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.7071
    """
    check_choice("variant", variant, "b", "c")
    pairs = xp.pairs(y_true, y_pred)
    if variant == "b":
        return terms.cosine(xp, pairs.surplus, pairs.untied_first, pairs.untied_second)
    classes = xp.minimum(pairs.distinct_first, pairs.distinct_second)
    return xp.clip(pairs.surplus / y_true.size / y_true.size * (2 * classes / (classes - 1)), -1, 1)


@metric(best=1.0, direction="higher")
def normalized_gini_score(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """How well the prediction orders the targets, against their own order.

    `cov(y_true, rank(y_pred)) / cov(y_true, rank(y_true))`. Ties share their mean rank.

    >>> print(xm.normalized_gini_score([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.75
    """
    achieved = xp.covariance(y_true, _rank_share(xp, y_pred))
    return xp.clip(achieved / xp.covariance(y_true, _rank_share(xp, y_true)), -1, 1)


@metric(best=0.0, direction="lower")
def residual_gini_index(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """How unevenly the error is spread: the Gini coefficient of `abs(y_pred - y_true)`.

    0 if all errors have one size, near 1 if one sample has them all, and NaN for a perfect fit.

    >>> print(xm.residual_gini_index([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.375
    """
    return xp.mean_difference(xp.abs(y_pred - y_true)) * 0.5 / terms.mae(xp, y_true, y_pred)
