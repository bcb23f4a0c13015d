"""The host's resamples: what they are, how evenly they fall, and that every path agrees on them."""

import math

import numpy as np
import pytest
import scipy.stats
import torch
from references import make_data

import xpmetrics as xm
from xpmetrics._inputs import splitmix
from xpmetrics._resampling import multinomial
from xpmetrics._resampling.loop import draw

KEY = 2**63 + 12345


def splitmix64(key, index):
    z = (key + index * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def expected_index(size, digits, length, row, place):
    word = splitmix64(KEY, row * -(-length // digits) + place // digits)
    return (word * size ** (place % digits + 1) >> 64) % size


def is_even(counts):
    return 1e-4 < scipy.stats.chisquare(counts).pvalue < 1 - 1e-4


def test_the_words_are_those_of_the_published_generator():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert splitmix.words(1234567, 1, 3).tolist() == published
    assert [splitmix64(1234567, index) for index in (1, 2, 3)] == published


@pytest.mark.parametrize(
    ("size", "digits"), [(1, 4), (7, 4), (2**14, 3), (600_001, 2), (2**32 - 1, 1), (3**39, 1)]
)
def test_indices_are_digits_of_the_words(size, digits):
    expected = [[expected_index(size, digits, 7, row, at) for at in range(7)] for row in (5, 6)]
    assert splitmix.indices(KEY, 5, size, (2, 7)).tolist() == expected


@pytest.mark.parametrize("size", [10, 64, 16_383, 524_287, 600_000])
def test_indices_are_uniform_and_independent(size):
    count = max(8, 2_000_000 // size)
    drawn, rekeyed = (splitmix.indices(key, 0, size, (count, size)) for key in (KEY, KEY + 1))
    assert is_even(np.bincount(drawn.ravel(), minlength=size))
    # A digit is made of what the one before it left over, so the lowest bits matter as well.
    cells = min(size, 16)
    fits = np.bincount(np.arange(size) % cells), np.bincount(np.arange(size) * cells // size)
    for cell, shares in zip((lambda i: i % cells, lambda i: i * cells // size), fits, strict=True):
        pairs = [(drawn[:, :-lag], drawn[:, lag:]) for lag in (1, 2, 3, 4)]
        for a, b in [*pairs, (drawn[:-1], drawn[1:]), (drawn, rekeyed)]:
            counts = np.bincount((cell(a) * cells + cell(b)).ravel())
            expected = np.outer(shares, shares).ravel() * (a.size / size**2)
            assert scipy.stats.chisquare(counts, expected).pvalue > 1e-5


# With thousands of resamples, some Poisson totals are too large.
@pytest.mark.parametrize(
    ("size", "count"), [(1, 3), (7, 3), (64, 3), (1001, 4000), (2**14 + 1, 3), (600_001, 2)]
)
def test_the_compiled_loop_lists_and_counts_what_numpy_draws(size, count):
    expected = multinomial.resamples(KEY, 5, count, size)
    np.testing.assert_array_equal(draw(KEY, 5, count, size, 1, None, None), expected)
    counts = [np.bincount(row, minlength=size) for row in expected]
    np.testing.assert_array_equal(draw(KEY, 5, count, size, 1, None, size), counts)
    np.testing.assert_array_equal(draw(KEY, 6, 1, size, 1, None, size), counts[1:2])


def test_rounded_thresholds_keep_the_poisson_variance():
    for size in np.geomspace(64, 1e10, 500).astype(int).tolist():
        chances = np.diff([-1, *multinomial.thresholds(size), 2**16 - 1]) / 2**16
        law = scipy.stats.rv_discrete(values=(range(len(chances)), chances))
        assert law.var() == pytest.approx(law.mean(), rel=1e-3)


@pytest.mark.parametrize("size", [30, 64, 333, 5000, 100_000])
def test_copies_are_multinomial(size):
    count = 10_000_000 // size
    copies, rekeyed = (draw(key, 0, count, size, 1, None, size) for key in (KEY, KEY + 1))
    assert (copies.sum(axis=1) == size).all()
    assert is_even(copies.sum(axis=0, dtype=int))

    law = scipy.stats.binom(size, 1 / size)
    expected = np.append(law.pmf(range(7)), law.sf(6)) * copies.size
    assert scipy.stats.chisquare(np.bincount(copies.clip(0, 7).ravel()), expected).pvalue > 1e-4

    def covariance(a, b):
        return pytest.approx(np.mean((a - 1.0) * (b - 1.0)), abs=4.5 / math.sqrt(a.size))

    for lag in (1, 2, 3, 4, 29):
        assert covariance(copies[:, lag:], copies[:, :-lag]) == -1 / size
    assert covariance(copies[1:], copies[:-1]) == 0
    assert covariance(copies, rekeyed) == 0
    # Faint dependence between many units would show in the spread of their total.
    half = size // 2
    spread = copies[:, :half].sum(axis=1).var() / scipy.stats.binom(size, half / size).var()
    assert spread == pytest.approx(1, abs=4.5 * math.sqrt(2 / count))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [{}, {"block_size": 7}, {"clusters": np.arange(3001) // 3}])
def test_engines_libraries_and_metrics_share_their_resamples(options, masked):
    y, p = make_data(3001)
    options = options | ({"where": np.arange(3001) % 5 > 0} if masked else {})

    def scores(metrics, y, p):
        result = xm.bootstrap(metrics, y, p, n_resamples=200, rng=3, **options)
        return np.asarray(result.distribution["mae"])

    counted = scores(["mae"], y, p)
    others = [scores(["medae", "mae"], y, p), scores(["mae"], torch.tensor(y), torch.tensor(p))]
    with xm.use_engine("portable"):
        others += [scores(["mae"], y, p), scores(["mae"], torch.tensor(y), torch.tensor(p))]
    for other in others:
        np.testing.assert_allclose(other, counted, rtol=1e-12)
