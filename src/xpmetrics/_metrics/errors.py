"""Errors in the target's own units, or powers of them."""

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._metrics.parameters import check_number
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric("mae", best=0.0, direction="lower")
def mean_absolute_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The mean size of the errors: `mean(abs(y_pred - y_true))`.

    >>> print(xm.mean_absolute_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    1.0
    """
    return terms.mae(xp, y_true, y_pred)


@metric("mse", best=0.0, direction="lower")
def mean_squared_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The mean of the squared errors: `mean((y_pred - y_true)**2)`.

    >>> print(xm.mean_squared_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    1.5
    """
    return terms.mse(xp, y_true, y_pred)


@metric("rmse", best=0.0, direction="lower")
def root_mean_squared_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The square root of the MSE, taken per output before outputs are averaged.

    >>> print(xm.root_mean_squared_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    1.2247
    """
    return terms.rmse(xp, y_true, y_pred)


@metric("bias", best=0.0, direction="nearest")
def mean_bias_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The mean error, positive for overprediction: `mean(y_pred - y_true)`.

    >>> print(xm.mean_bias_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.5
    """
    return xp.mean(y_pred - y_true)


@metric(best=0.0, direction="lower")
def max_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The worst error: `max(abs(y_pred - y_true))`. A weight matters only if it is zero.

    >>> print(xm.max_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    2.0
    """
    return xp.max(xp.abs(y_pred - y_true))


@metric("medae", best=0.0, direction="lower")
def median_absolute_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The typical error, unmoved by outliers: `median(abs(y_pred - y_true))`.

    >>> print(xm.median_absolute_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    1.0
    """
    return xp.median(xp.abs(y_pred - y_true))


@metric("msle", best=0.0, direction="lower")
def mean_squared_log_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The MSE on a log scale: `mean((log1p(y_pred) - log1p(y_true))**2)`, for values above -1.

    >>> print(xm.mean_squared_log_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.0776
    """
    return _msle(xp, y_true, y_pred)


@metric("rmsle", best=0.0, direction="lower")
def root_mean_squared_log_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The square root of the mean squared log error, for values above -1.

    >>> print(xm.root_mean_squared_log_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.2785
    """
    return xp.sqrt(_msle(xp, y_true, y_pred))


def _msle(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    smaller = xp.minimum(y_true, y_pred)
    xp.forbid(smaller <= -1, "logarithmic errors need y_true and y_pred above -1")
    # Over the smaller value the ratio is never near -1, where log1p would lose digits.
    return xp.mean(xp.square(xp.log1p(xp.abs(y_pred - y_true) / (smaller + 1))))


@metric("log_cosh", best=0.0, direction="lower")
def log_cosh_error(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """A smooth loss, quadratic for small errors and linear for large: `mean(log(cosh(error)))`.

    >>> print(xm.log_cosh_error([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.5481
    """
    size = xp.abs(y_pred - y_true)
    curved = xp.minimum(size, 20)  # from here on the slope is 1 to the last bit
    grown = xp.expm1(curved)
    cosh_less_one = grown * grown * 0.5 / (grown + 1)
    return xp.mean(xp.log1p(cosh_less_one) + (size - curved))


@metric("huber", best=0.0, direction="lower")
def mean_huber_loss(xp: Namespace, y_true: Expr, y_pred: Expr, *, delta: float = 1.0) -> Expr:
    """Half the squared error up to `delta`, and `delta * (abs(error) - delta / 2)` beyond.

    Huber (1964), "Robust estimation of a location parameter".

    >>> print(xm.mean_huber_loss([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.625
    """
    size = xp.abs(y_pred - y_true)
    curved = xp.minimum(size, check_number("delta", delta, lambda d: d > 0, "above 0"))
    return xp.mean(curved * (size - curved * 0.5))


@metric("pinball", best=0.0, direction="lower")
def mean_pinball_loss(xp: Namespace, y_true: Expr, y_pred: Expr, *, alpha: float = 0.5) -> Expr:
    """The loss that the `alpha` quantile minimises.

    An underprediction costs `alpha` times its size and an overprediction `1 - alpha` times.
    Koenker and Bassett (1978), "Regression quantiles".

    >>> print(xm.mean_pinball_loss([1, 2, 3, 6], [2, 2, 2, 8], alpha=0.9).round(4))
    0.3
    """
    return terms.pinball(xp, y_true, y_pred, alpha)


@metric(best=0.0, direction="lower")
def minkowski_distance(xp: Namespace, y_true: Expr, y_pred: Expr, *, p: float) -> Expr:
    """The p-norm of the errors: `sum(abs(y_pred - y_true)**p)**(1 / p)`, for `p` from 1 to inf.

    It is a sum, so it grows with the weights. A finite `p` above 2 takes a second pass, because
    the powers are taken relative to the largest error so that they stay within a float's range.

    >>> print(xm.minkowski_distance([1, 2, 3, 6], [2, 2, 2, 8], p=3).round(4))
    2.1544
    """
    p = check_number("p", p, lambda p: p >= 1, "of at least 1")
    size = xp.abs(y_pred - y_true)
    if p <= 2:
        return xp.sum(size**p) ** (1 / p)
    largest = xp.max(size)
    if p == xp.inf:
        return largest
    unit = xp.where((largest > 0) & xp.isfinite(largest), largest, 1)
    return xp.sum((size / unit) ** p) ** (1 / p) * unit


@metric(best=0.0, direction="lower")
def residual_standard_error(xp: Namespace, y_true: Expr, y_pred: Expr, *, n_features: int) -> Expr:
    """The noise level that a linear fit implies: `sqrt(MSE * n / (n - n_features - 1))`.

    n counts the samples kept, whatever their weights. NaN unless `n > n_features + 1`.

    >>> print(xm.residual_standard_error([1, 2, 3, 6], [2, 2, 2, 8], n_features=1).round(4))
    1.7321
    """
    inflation = xp.count() / terms.degrees_of_freedom(xp, n_features)
    return xp.sqrt(terms.mse(xp, y_true, y_pred) * inflation)
