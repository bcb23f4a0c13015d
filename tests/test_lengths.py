"""A call that was prepared for one length serves others, and changes nothing about them."""

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, r2_score

import xpmetrics as xm
from xpmetrics import _engines, _prepared, _scoring

LENGTHS = [1000, 16, 15, 1, 17, 1001, 999, 4096, 4099, 70_001, 70_002, 2, 31]
pytestmark = pytest.mark.emulated


def lengths_for(backend):
    return LENGTHS[:5] if backend.engine == "portable" else LENGTHS


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_every_length_is_scored_in_full(backend, outputs):
    rng, accumulator, seen = np.random.default_rng(0), xm.Accumulator("mae"), []
    for length in lengths_for(backend):
        (y, p), w = rng.random((2, length, *outputs), "float32"), rng.random(length, "float32")
        held = [backend.array(array) for array in (y, p, w)]
        seen.append([array.astype(float) for array in (y, p, w)])
        accumulator.update(*held[:2], sample_weight=held[2])
        found = xm.mean_absolute_error(*held[:2], sample_weight=held[2])
        expected = mean_absolute_error(*seen[-1][:2], sample_weight=seen[-1][2])
        assert backend.numpy(found) == pytest.approx(expected, rel=1e-5)
    y, p, w = map(np.concatenate, zip(*seen, strict=True))
    expected = mean_absolute_error(y, p, sample_weight=w)
    assert accumulator.compute().to_python()["mae"] == pytest.approx(expected, rel=1e-5)


def test_faults_are_found_at_any_length(backend):
    ones = [backend.array(np.ones(length)) for length in (40, 41, 42)]
    options = {"nan_policy": "raise"}
    xm.max_error(ones[0], ones[0], sample_weight=ones[0], **options)
    with pytest.raises(ValueError, match="shape"):
        xm.max_error(ones[1], ones[0], sample_weight=ones[1], **options)
    with pytest.raises(ValueError, match="shape"):
        xm.max_error(ones[1], ones[1], sample_weight=ones[2], **options)
    last_is_negative = backend.array([1.0] * 41 + [-1.0])
    with pytest.raises(ValueError, match="negative"):
        xm.max_error(ones[2], ones[2], sample_weight=last_is_negative, **options)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, None])
def test_leading_parts_of_one_array_share_its_strides(axis, order):
    y, p = (np.asarray(a, order=order) for a in np.random.default_rng(0).random((2, 50, 50)))
    for length in (50, 40, 20):
        truth, prediction = (
            {0: a[:length], 1: a[:length].T, None: a[:length].ravel()}[axis] for a in (y, p)
        )
        expected = r2_score(truth, prediction, multioutput="raw_values")
        np.testing.assert_allclose(xm.r2_score(y[:length], p[:length], axis=axis), expected)


def test_bits_do_not_depend_on_the_lengths_before(monkeypatch):
    y, p = np.random.default_rng(0).random((2, 700_001))
    runs = []
    for first in (20, 650_000, len(y)):
        monkeypatch.setattr(_scoring, "_calls", _prepared.Shelf())
        _engines.choice._started.cache_clear()
        xm.evaluate(y[:first], p[:first])
        runs.append(xm.evaluate(y, p).to_python())
    assert runs[0] == runs[1] == runs[2]


def test_members_that_are_copied_follow_the_length():
    def ends(xp, y_true, y_pred):
        wide = xp.asarray(y_pred, dtype=xp.float64)
        return wide[..., 0], wide[..., -1]

    @xm.metric(best=None, direction=None, members=ends, listed=False)
    def width(xp, y_true, y_pred):
        return xp.mean(y_pred[1] - y_pred[0])

    p = np.random.default_rng(0).random((2, 3, 100), "float32").T
    for part in (p, p[:50]):
        expected = np.diff(part.astype(float)).mean()
        assert width(part[..., 0], part) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {"groups": [0, 1], "sample_weight": 1.0},
        {"groups": [0, 1], "where": True},
        {"groups": 1},
        {"multioutput": 1.0},
    ],
)
def test_a_number_in_place_of_an_array_is_refused_every_time(options):
    for _ in range(2):
        with pytest.raises(ValueError, match=r"has shape \(\)"):
            xm.mean_absolute_error([1.0, 2], [2.0, 2], **options)
