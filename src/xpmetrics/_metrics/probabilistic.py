"""Scores of ensembles and intervals, for which `y_pred` has an extra last axis."""

from typing import Any

from xpmetrics._metric import metric
from xpmetrics._metrics.parameters import check_number
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


def _crps_per_sample(xp: Any, y_true: Any, y_pred: Any) -> tuple[Any]:
    """Twice the mean pinball loss of the sorted members: no pairs, and no terms that cancel."""
    size = y_pred.shape[-1]
    if size == 0:
        raise ValueError("y_pred has a last axis of size 0; pass at least one ensemble member")
    device = getattr(y_pred, "device", None)  # JAX's tracers have none
    levels = (xp.arange(size, dtype=y_pred.dtype, device=device) + 0.5) / size
    errors = xp.sort(y_pred, axis=-1, stable=False) - y_true[..., None]
    return (xp.sum(xp.where(errors > 0, 1 - levels, -levels) * errors, axis=-1) * (2 / size),)


def _bounds(xp: Any, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    if y_pred.shape[-1] != 2:
        raise ValueError(
            f"y_pred has a last axis of size {y_pred.shape[-1]}; pass (lower, upper) along it"
        )
    return y_pred[..., 0], y_pred[..., 1]


def _ordered(xp: Namespace, bounds: tuple[Expr, ...]) -> tuple[Expr, Expr]:
    lower, upper = bounds
    xp.forbid(lower > upper, "an interval in y_pred needs lower <= upper")
    return lower, upper


@metric("crps", best=0.0, direction="lower", members=_crps_per_sample)
def crps_ensemble(xp: Namespace, y_true: Expr, y_pred: tuple[Expr, ...]) -> Expr:
    """The continuous ranked probability score of members x along the last axis of `y_pred`.

    `mean(abs(x - y_true)) - mean(abs(x - x')) / 2`, which is the MAE for one member. Gneiting and
    Raftery (2007), "Strictly proper scoring rules, prediction, and estimation".

    >>> print(xm.crps_ensemble([1, 4], [[0, 2], [5, 7]]).round(4))
    1.0
    """
    return xp.mean(y_pred[0])


@metric(best=None, direction=None, members=_bounds)
def interval_coverage(xp: Namespace, y_true: Expr, y_pred: tuple[Expr, ...]) -> Expr:
    """The share of targets within (lower, upper), the last axis of `y_pred`, bounds included.

    It should match the intervals' nominal level, so it has no best value of its own.

    >>> print(xm.interval_coverage([1, 4], [[0, 2], [5, 7]]).round(4))
    0.5
    """
    lower, upper = _ordered(xp, y_pred)
    return xp.mean((lower <= y_true) & (y_true <= upper))


@metric(best=0.0, direction="lower", members=_bounds)
def interval_score(xp: Namespace, y_true: Expr, y_pred: tuple[Expr, ...], *, alpha: float) -> Expr:
    """Winkler's score of central `1 - alpha` intervals, (lower, upper) on `y_pred`'s last axis.

    The width, plus `2 / alpha` times the distance by which the target lies outside. Winkler
    (1972), "A decision-theoretic approach to interval estimation".

    >>> print(xm.interval_score([1, 4], [[0, 2], [5, 7]], alpha=0.2).round(4))
    7.0
    """
    alpha = check_number("alpha", alpha, lambda a: 0 < a < 1, "between 0 and 1")
    lower, upper = _ordered(xp, y_pred)
    miss = xp.maximum(xp.maximum(lower - y_true, y_true - upper), 0)
    return xp.mean((upper - lower) + miss * (2 / alpha))
