"""Measures of how the prediction varies with the truth."""

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._metrics.parameters import check_number
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric("pearson", best=1.0, direction="higher")
def pearson_correlation(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """Linear correlation: `cov(y_true, y_pred) / (std(y_true) std(y_pred))`.

    NaN if either side is constant.

    >>> print(xm.pearson_correlation([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.9258
    """
    return terms.pearson(xp, y_true, y_pred)


@metric(best=1.0, direction="higher")
def squared_pearson_correlation(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The square of Pearson's correlation: the R2 left after the best linear recalibration.

    >>> print(xm.squared_pearson_correlation([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.8571
    """
    return xp.square(terms.pearson(xp, y_true, y_pred))


@metric(best=1.0, direction="higher")
def absolute_deviation_correlation(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """Pearson's formula on the sizes of the deviations from each side's mean.

    `mean(abs(y_true - mean(y_true)) abs(y_pred - mean(y_pred))) / (std(y_true) std(y_pred))`.

    >>> print(xm.absolute_deviation_correlation([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.9258
    """
    return _cosine_of(xp, xp.abs(y_true - xp.mean(y_true)), xp.abs(y_pred - xp.mean(y_pred)))


@metric(best=None, direction=None)
def covariance(xp: Namespace, y_true: Expr, y_pred: Expr, *, correction: float = 0) -> Expr:
    """`mean((y_true - mean(y_true)) (y_pred - mean(y_pred))) * n / (n - correction)`.

    n counts the samples kept, whatever their weights. `correction=1` gives the sample covariance.

    >>> print(xm.covariance([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    4.5
    """
    correction = check_number("correction", correction, lambda c: c >= 0, "of at least 0")
    return xp.covariance(y_true, y_pred, correction=correction)


@metric("ccc", best=1.0, direction="higher")
def concordance_correlation(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """Agreement with the line `y_pred = y_true`: `2 cov / (var(y_true) + var(y_pred) + bias**2)`.

    Lin (1989), "A concordance correlation coefficient to evaluate reproducibility".

    >>> print(xm.concordance_correlation([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.8571
    """
    scatter = xp.var(y_true) + xp.var(y_pred) + xp.square(xp.mean(y_pred - y_true))
    return xp.clip(2 * xp.covariance(y_true, y_pred) / scatter, -1, 1)


@metric("cosine", best=1.0, direction="higher")
def cosine_similarity(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The cosine of the angle between the two columns: `sum(y_true y_pred)` over both norms.

    For one value per row, as for embeddings, pass `axis=-1`.

    >>> print(xm.cosine_similarity([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.9733
    """
    return _cosine_of(xp, y_true, y_pred)


def _cosine_of(xp: Namespace, x1: Expr, x2: Expr) -> Expr:
    return terms.cosine(xp, xp.sum(x1 * x2), xp.sum(x1 * x1), xp.sum(x2 * x2))
