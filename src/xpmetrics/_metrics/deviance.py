"""Tweedie deviances, and the divergences that are Poisson deviances of shares."""

import math

from xpmetrics._metric import metric
from xpmetrics._metrics import terms
from xpmetrics._metrics.parameters import check_number
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace

# Within this relative distance of y = p the closed forms cancel too much for float32, and a
# series of this many terms is good to 1e-11.
_NEAR, _TERMS = 1 / 16, 9


def _half_deviance(xp: Namespace, y: Expr, p: Expr, excess: Expr, power: float) -> Expr:
    """Half the Tweedie unit deviance, for p > 0. `excess` is p - y, to full precision."""
    near = xp.abs(excess) < p * (_NEAR / max(1, abs(power) / 2))
    quotient = xp.where(near, excess, y) / p  # one division serves both branches
    series = _series(xp.where(near, quotient, 0), power)
    half = xp.where(near, series, _closed_form(xp, quotient, power))
    return half if power == 2 else half * p ** (2 - power)


def _series(shortfall: Expr, power: float) -> Expr:
    """The half deviance of y = 1 - shortfall from p = 1, by Taylor's series."""
    coefficients = [0.5]
    for order in range(_TERMS - 1):
        coefficients.append(coefficients[-1] * (power + order) / (order + 3))
    total = shortfall * coefficients.pop()
    for coefficient in reversed(coefficients):
        total = (total + coefficient) * shortfall
    return total * shortfall


def _closed_form(xp: Namespace, y: Expr, power: float) -> Expr:
    """The half deviance of y from p = 1."""
    positive = y > 0
    log = xp.log(xp.where(positive, y, 1))

    def box_cox(exponent: float) -> Expr:
        if exponent == 0:
            return log
        return xp.where(positive, xp.expm1(log * exponent), -1) * (1 / exponent)

    # Two spellings of one function. Each stays accurate as power nears the other's pole.
    if power < 1.5:
        return (y * box_cox(1 - power) - (y - 1)) * (1 / (2 - power))
    return (box_cox(2 - power) - (y - 1)) * (1 / (1 - power))


def _mean_deviance(xp: Namespace, y_true: Expr, y_pred: Expr, power: float) -> Expr:
    return 2 * xp.mean(_half_deviance(xp, y_true, y_pred, y_pred - y_true, power))


def _checked_deviance(xp: Namespace, y_true: Expr, y_pred: Expr, power: float) -> Expr:
    power = check_number(
        "power",
        power,
        lambda k: math.isfinite(k) and not 0 < k < 1,
        "up to 0 or from 1, and finite",
    )
    if power == 0:
        return terms.mse(xp, y_true, y_pred)
    if power < 0:
        xp.forbid(y_pred <= 0, "a deviance with power < 0 needs y_pred > 0")
    elif power < 2:
        reason = "a deviance with 1 <= power < 2, such as Poisson's, needs y_true >= 0, y_pred > 0"
        xp.forbid((y_true < 0) | (y_pred <= 0), reason)
    else:
        reason = "a deviance with power >= 2, such as the gamma one, needs y_true > 0, y_pred > 0"
        xp.forbid((y_true <= 0) | (y_pred <= 0), reason)
    return _mean_deviance(xp, y_true, y_pred, power)


@metric(best=0.0, direction="lower")
def mean_tweedie_deviance(xp: Namespace, y_true: Expr, y_pred: Expr, *, power: float = 0) -> Expr:
    """The mean deviance of a model whose variance grows as its mean to the `power`.

    0 gives the MSE, 1 the Poisson, 2 the gamma and 3 the inverse Gaussian deviance. No power lies
    between 0 and 1. Any power but 0 needs `y_pred > 0`; from 1 it needs `y_true >= 0` too, and
    from 2 `y_true > 0`.

    >>> print(xm.mean_tweedie_deviance([1, 2, 3, 6], [2, 2, 2, 8], power=1.5).round(4))
    0.2435
    """
    return _checked_deviance(xp, y_true, y_pred, power)


@metric(best=0.0, direction="lower")
def mean_poisson_deviance(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`2 mean(y_true log(y_true / y_pred) - y_true + y_pred)`, for `y_true >= 0`, `y_pred > 0`.

    >>> print(xm.mean_poisson_deviance([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3986
    """
    return _checked_deviance(xp, y_true, y_pred, 1)


@metric(best=0.0, direction="lower")
def mean_gamma_deviance(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """`2 mean(log(y_pred / y_true) + y_true / y_pred - 1)`, for positive values.

    >>> print(xm.mean_gamma_deviance([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.1627
    """
    return _checked_deviance(xp, y_true, y_pred, 2)


@metric(best=1.0, direction="higher")
def d2_tweedie_score(xp: Namespace, y_true: Expr, y_pred: Expr, *, power: float = 0) -> Expr:
    """The share of Tweedie deviance saved against always predicting the mean. Power 0 gives R2.

    The domain is that of `mean_tweedie_deviance`.

    >>> print(xm.d2_tweedie_score([1, 2, 3, 6], [2, 2, 2, 8], power=1).round(4))
    0.6456
    """
    deviance = _checked_deviance(xp, y_true, y_pred, power)
    if power == 0:
        return terms.skill(xp, deviance, xp.var(y_true))
    centre = xp.mean(y_true)
    null_deviance = xp.where(centre > 0, _mean_deviance(xp, y_true, centre, float(power)), xp.nan)
    return terms.skill(xp, deviance, xp.where(xp.var(y_true) == 0, 0, null_deviance))


def _shares(xp: Namespace, y_true: Expr, y_pred: Expr) -> tuple[Expr, Expr, Expr]:
    """Each column over its mean, and the second of those less the first, to full precision."""
    xp.forbid((y_true < 0) | (y_pred < 0), "a divergence needs y_true >= 0 and y_pred >= 0")
    true_mean, pred_mean, bias = xp.mean(y_true), xp.mean(y_pred), xp.mean(y_pred - y_true)
    true_scale, pred_scale = 1 / true_mean, 1 / pred_mean
    true_share = y_true * true_scale
    # The errors are exact where the columns are close; otherwise the deviations lose less.
    excess = xp.where(
        xp.abs(bias) < xp.std(y_true) * xp.minimum(pred_mean * true_scale, 1),
        ((y_pred - y_true) - true_share * bias) * pred_scale,
        (y_pred - pred_mean) * pred_scale - (y_true - true_mean) * true_scale,
    )
    return true_share, y_pred * pred_scale, excess


@metric(best=0.0, direction="lower")
def kl_divergence(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The Kullback-Leibler divergence `sum(y log(y / p))` in nats, each column scaled to sum 1.

    Values must not be negative. `0 log 0` is 0, and a zero predicted for a positive truth is inf.
    For columns that are nearly proportional but not nearly equal, the error is not relative: it is
    about the float's epsilon times the root of the result.

    >>> print(xm.kl_divergence([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.0539
    """
    true_share, pred_share, excess = _shares(xp, y_true, y_pred)
    # The Poisson term adds a p - y, which sums to 0 and keeps the terms from cancelling.
    empty = pred_share == 0
    term = _half_deviance(xp, true_share, xp.where(empty, 1, pred_share), excess, 1)
    return xp.mean(xp.where(empty, xp.where(true_share > 0, xp.inf, true_share), term))


@metric(best=0.0, direction="lower")
def jensen_shannon_divergence(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The mean KL divergence of the two columns from their mixture, in nats: at most `log(2)`.

    Each column is scaled to sum 1, and values must not be negative. It is as accurate as
    `kl_divergence`. Lin (1991), "Divergence measures based on the Shannon entropy".

    >>> print(xm.jensen_shannon_divergence([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.013
    """
    true_share, pred_share, excess = _shares(xp, y_true, y_pred)
    total = true_share + pred_share
    # The two shares are (1 + gap) and (1 - gap) times their mixture.
    gap = xp.minimum(xp.abs(excess) / xp.where(total == 0, 1, total), 1)
    above, below, square = 1 + gap, 1 - gap, gap * gap
    series = square * (1 + square * (1 / 6 + square * (1 / 15 + square * (1 / 28))))
    closed_form = above * xp.log(above) + below * xp.log(xp.where(below == 0, 1, below))
    return xp.mean(total * xp.where(gap < _NEAR, series, closed_form)) * 0.25
