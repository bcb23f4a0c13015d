"""Shares of samples that the prediction gets right, by some standard."""

import math

from xpmetrics._metric import metric
from xpmetrics._metrics.parameters import check_number
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace


@metric(best=1.0, direction="higher")
def ratio_within_tolerance(xp: Namespace, y_true: Expr, y_pred: Expr, *, tolerance: float) -> Expr:
    """The share of samples with `y_true / y_pred` from `1 - tolerance` to `1 + tolerance`.

    Equal values count, two zeros among them. A tolerance of 0.2 gives the a20 index.

    >>> print(xm.ratio_within_tolerance([1, 2, 3, 6], [2, 2, 2, 8], tolerance=0.3).round(4))
    0.5
    """
    tolerance = check_number("tolerance", tolerance, lambda t: t >= 0, "of at least 0")
    ratio = y_true / y_pred
    return xp.mean(((ratio >= 1 - tolerance) & (ratio <= 1 + tolerance)) | (y_true == y_pred))


@metric("csi", best=1.0, direction="higher")
def critical_success_index(xp: Namespace, y_true: Expr, y_pred: Expr, *, threshold: float) -> Expr:
    """`hits / (hits + misses + false alarms)`, where an event is a value of `threshold` or more.

    NaN if no event is observed or predicted.

    >>> print(xm.critical_success_index([1, 2, 3, 6], [2, 2, 2, 8], threshold=3).round(4))
    0.5
    """
    threshold = check_number("threshold", threshold, lambda t: not math.isnan(t), "other than NaN")
    observed, predicted = y_true >= threshold, y_pred >= threshold
    return xp.sum(observed & predicted) / xp.sum(observed | predicted)


@metric(best=1.0, direction="higher")
def directional_accuracy(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    """The share of steps between rows in which both series rise, both fall or both stay level.

    A step joins neighbours among the samples kept and has the weight of the later one.

    >>> print(xm.directional_accuracy([1, 2, 3, 6], [2, 2, 2, 8]).round(4))
    0.3333
    """
    true_before, pred_before = xp.previous(y_true), xp.previous(y_pred)
    agree = xp.sign(y_true - true_before) == xp.sign(y_pred - pred_before)
    return xp.sum(agree) / xp.sum(~xp.isnan(true_before))
