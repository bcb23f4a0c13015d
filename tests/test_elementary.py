"""The CPU engine's own logarithms, exponentials and arctangents against mpmath."""

import math
import sys

import numpy as np
import pytest
from references import mp

import xpmetrics as xm

TINY, HUGE = 5e-324, sys.float_info.max
RNG = np.random.default_rng(0)
MAGNITUDES = np.concatenate([2.0 ** RNG.uniform(-1074, 1023, 300), [TINY, 2.0**-1022, HUGE]])
SMALL = 2.0 ** RNG.uniform(-60, 0, 200)
MODERATE = RNG.uniform(-3, 3, 400)


def neighbours(*points):
    return np.concatenate([np.nextafter(points, -math.inf), points, np.nextafter(points, math.inf)])


@xm.metric(best=None, direction=None, listed=False)
def applied(xp, y_true, y_pred, *, name):
    return xp.max(getattr(xp, name)(*(y_true, y_pred)[: 1 + (name in ("pow", "atan2"))]))


def on_the_engine(name, x, y=None):
    x, y = np.array([x], float), np.array([x if y is None else y], float)
    assert xm.engine_for(x, y) == "cpu"
    return applied(x, y, name=name, axis=0)


def exact(name, *columns):
    function = mp.power if name == "pow" else getattr(mp, name)
    return np.array([float(function(*map(mp.mpf, row))) for row in zip(*columns, strict=True)])


# Where the range reduction changes its exponent, and where the result leaves the floats.
SEAMS = neighbours(math.sqrt(0.5), 1.0, math.sqrt(2), 2.0)
HALVES = neighbours(*(np.arange(-5, 6) + 0.5) * math.log(2))
EXPONENTS = [HALVES, MODERATE, SMALL, -SMALL, RNG.uniform(-750, 712, 300), [709.78, 709.79, -745.1]]
ARGUMENTS = {
    "log": [MAGNITUDES, SEAMS, 1 + SMALL, 1 - SMALL / 2, MODERATE + 3],
    "log1p": [MAGNITUDES, SEAMS - 1, SMALL, -SMALL, SMALL + 2**-53 - 1, MODERATE + 2],
    "exp": [*EXPONENTS, [1e4, -1e4]],
    "expm1": [*EXPONENTS, [TINY, -TINY]],
    "tanh": [*EXPONENTS, HALVES / 2, [1e-300, 19, 20]],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_one_argument(name):
    x = np.concatenate(ARGUMENTS[name])
    np.testing.assert_allclose(on_the_engine(name, x), exact(name, x), 4e-15, TINY)


def test_atan2():
    slopes = neighbours(math.tan(math.pi / 8), 1.0, math.tan(3 * math.pi / 8))
    y = np.concatenate([MODERATE, MAGNITUDES, -MAGNITUDES, slopes, [HUGE, TINY]])
    x = np.concatenate(
        [MODERATE[::-1], MAGNITUDES[::-1], -MAGNITUDES, slopes * 0 + 1, [HUGE / 2, 3 * TINY]]
    )
    np.testing.assert_allclose(on_the_engine("atan2", y, x), exact("atan2", y, x), 4e-15, TINY)


@pytest.mark.parametrize(
    ("base", "exponent", "tolerance"),
    [
        (MODERATE + 3, MODERATE[::-1], 2e-14),
        (-3.5 - MODERATE, np.round(MODERATE[::-1] * 2), 2e-14),
        (1 + SMALL, 1 / SMALL, 2e-14),
        # The logarithm's rounding is multiplied by the result's own logarithm, up to 700.
        (MAGNITUDES, np.linspace(-1.1, 1.1, len(MAGNITUDES)), 1e-12),
    ],
)
def test_pow(base, exponent, tolerance):
    found = on_the_engine("pow", base, exponent)
    np.testing.assert_allclose(found, exact("pow", base, exponent), tolerance, TINY)


@pytest.mark.parametrize("name", [*ARGUMENTS, "pow", "atan2"])
def test_special_values_follow_the_c_library(name):
    sizes = np.array([0, TINY, 0.5, 1, 2, 3, 2.0**53 + 2, HUGE, math.inf])
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(x, y)[: 1 + (name not in ARGUMENTS)])
    np.testing.assert_allclose(on_the_engine(name, x, y), expected, 1e-12, TINY)
