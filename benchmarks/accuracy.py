"""Our error beside each peer's on hard inputs, against exact arithmetic on the stored values.

Run as `python -m benchmarks.accuracy`. It fails if one of our errors is outside the guarantee.
"""

import math
import warnings
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np
import permetrics
import scipy.stats
import sklearn.metrics
import torch
import torcheval.metrics.functional as torcheval
import torchmetrics.functional as torchmetrics

import xpmetrics as xm
from benchmarks.report import print_table

GUARANTEE = 1e-10
SCORES = ("r2", "evs", "pearson")


class Case(NamedTuple):
    label: str
    metric: str
    y_true: np.ndarray
    y_pred: np.ndarray


def cases():
    rng = np.random.default_rng(0)

    def noisy(label, metric, dtype, *, mean=0, unit=1, noise=0.5, shape=1000):
        y_true = rng.normal(mean, 1, shape)
        y_pred = y_true + rng.normal(0, noise, shape)
        return listed(label, metric, dtype, y_true * unit, y_pred * unit)

    def listed(label, metric, dtype, y_true, y_pred):
        data = (np.asarray(side).astype(dtype) for side in (y_true, y_pred))
        return Case(f"{label}, {np.dtype(dtype).name}", metric, *data)

    yield noisy("ordinary", "r2", "float64")
    yield noisy("ordinary", "r2", "float32")
    yield noisy("offset 1e4", "evs", "float32", mean=1e4)
    yield noisy("offset 1e6", "r2", "float32", mean=1e6)
    yield noisy("offset 1e9", "r2", "float64", mean=1e9)
    yield noisy("offset 1e15", "pearson", "float64", mean=1e15)
    yield noisy("scale 1e-6", "r2", "float64", unit=1e-6)
    yield noisy("scale 1e-24", "pearson", "float32", unit=1e-24)
    yield noisy("scale 1e21", "pearson", "float32", unit=1e21)
    yield noisy("100,000 rows", "r2", "float16", shape=100_000)
    yield noisy("errors near 300", "mse", "float16", noise=300)
    yield noisy("offset 100", "r2", ml_dtypes.bfloat16, mean=100)
    yield noisy("2 columns of 2e6 rows", "r2", "float32", mean=100, shape=(2_000_000, 2))
    yield listed("full range", "mae", "uint8", *rng.integers(0, 256, (2, 1000)))
    yield listed("up to 100,000", "mse", "int32", *rng.integers(0, 100_000, (2, 1000)))
    yield listed("constant target", "r2", "float64", [0.1] * 3, [0.2, 0.1, 0.3])


def exact(case):
    """The metric's mean over the columns, in integers until the last division."""
    sides = np.stack([case.y_true, case.y_pred]).astype(float).reshape(2, len(case.y_true), -1)
    shift = 53 - int(np.frexp(sides)[1].min())
    whole = np.frompyfunc(int, 1, 1)(np.ldexp(sides, shift))
    values = [
        exact_column(case.metric, y, p, Fraction(2) ** -shift) for y, p in whole.transpose(2, 0, 1)
    ]
    return sum(values) / len(values)


def exact_column(metric, y, p, unit):
    def mean(x):
        return Fraction(x.sum(), len(x))

    def covariance(a, b):
        return mean(a * b) - mean(a) * mean(b)

    error = p - y
    if metric in ("mae", "mse"):
        power = 1 + (metric == "mse")
        return mean(abs(error) ** power) * unit**power
    if metric == "pearson":
        square = covariance(y, p) ** 2 / (covariance(y, y) * covariance(p, p))
        root = Fraction(math.isqrt(int(square * 4**200)), 2**200)
        return root if covariance(y, p) > 0 else -root
    loss = mean(error * error) if metric == "r2" else covariance(error, error)
    variance = covariance(y, y)
    return 1 - loss / variance if variance else Fraction(loss == 0)


def tensor(values):
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.astype("float32")).bfloat16()
    return torch.from_numpy(values)


def on_tensors(function):
    return lambda y_true, y_pred: function(tensor(y_pred), tensor(y_true))


def by_permetrics(code):
    return lambda y, p: np.mean(getattr(permetrics.RegressionMetric(y, p), code)())


PEERS = {
    "scikit-learn, SciPy": {
        "r2": sklearn.metrics.r2_score,
        "evs": sklearn.metrics.explained_variance_score,
        "pearson": lambda y, p: scipy.stats.pearsonr(y, p)[0],
        "mae": sklearn.metrics.mean_absolute_error,
        "mse": sklearn.metrics.mean_squared_error,
    },
    "torchmetrics": {
        "r2": on_tensors(torchmetrics.r2_score),
        "evs": on_tensors(torchmetrics.explained_variance),
        "pearson": on_tensors(torchmetrics.pearson_corrcoef),
        "mae": on_tensors(torchmetrics.mean_absolute_error),
        "mse": on_tensors(torchmetrics.mean_squared_error),
    },
    "torcheval": {
        "r2": on_tensors(torcheval.r2_score),
        "mse": on_tensors(torcheval.mean_squared_error),
    },
    "permetrics": {
        name: by_permetrics(code)
        for name, code in {
            "r2": "R2",
            "evs": "EVS",
            "pearson": "R",
            "mae": "MAE",
            "mse": "MSE",
        }.items()
    },
}


def error_of(value, expected, metric):
    """Relative for an error, and relative to max(1, |score|) for a score."""
    if not math.isfinite(value):
        return abs(value)
    return float(abs(Fraction(value) - expected) / max(abs(expected), metric in SCORES))


def peer_cell(function, case, expected):
    if function is None:
        return "-"
    try:
        with warnings.catch_warnings(action="ignore"):
            value = float(function(case.y_true, case.y_pred))
    except (RuntimeError, TypeError, ValueError):
        return "raises"
    return cell(error_of(value, expected, case.metric))


def cell(error):
    text = f"{error:.0e}" if error else "0"
    return text if error < 1e-4 else f"**{text}**"


def main():
    rows, errors = [], []
    for case in cases():
        expected, ours = exact(case), []
        for engine in ("auto", "portable"):
            with xm.use_engine(engine):
                value = xm.evaluate(case.y_true, case.y_pred, case.metric)[case.metric]
            ours.append(error_of(float(value), expected, case.metric))
        theirs = (peer_cell(peer.get(case.metric), case, expected) for peer in PEERS.values())
        rows.append([case.label, case.metric, *map(cell, ours), *theirs])
        errors += ours
    print_table(["Input", "Metric", "xpmetrics", "xpmetrics, portable", *PEERS], rows)
    if not all(error < GUARANTEE for error in errors):
        raise SystemExit(f"an error of xpmetrics is above {GUARANTEE}")


if __name__ == "__main__":
    main()
