"""What the tests of accumulators and their checkpoints share."""

import numpy as np
from references import POINTWISE, REFERENCES

import xpmetrics as xm
from xpmetrics._request import is_mergeable, parse


def _merges(reference):
    return is_mergeable(parse(reference.metric, {})[0].scores[0])


# One metric that needs all samples makes an accumulator keep them, so the kinds are tested apart.
FAMILIES = {
    "statistics": [row for row in POINTWISE if _merges(row)],
    "samples": [row for row in POINTWISE if not _merges(row)],
} | {row.name: [row] for row in REFERENCES if row.members}


def accumulator_for(family):
    return xm.Accumulator({row.key: row.metric for row in family})


def stored(*arrays):
    """Values that every backend holds exactly."""
    rounded = [array.astype("float32").astype("float64") for array in arrays]
    return rounded if len(rounded) > 1 else rounded[0]


def feed(acc, backend, y_true, y_pred, cuts, **keywords):
    arrays = {"y_true": y_true, "y_pred": y_pred} | keywords
    for rows in np.split(np.arange(len(y_true)), cuts):
        acc.update(**{name: backend.array(array[rows]) for name, array in arrays.items()})


def wrong(scores, family, y_true, y_pred, weights=None, tolerance=1e-10):
    """The metrics that miss their exact values."""
    found = scores.to_python()
    pairs = ((row, found[row.key], row.exact(y_true, y_pred, weights)) for row in family)
    return [(row, *values) for row, *values in pairs if not row.matches(*values, tolerance)]
