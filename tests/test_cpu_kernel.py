"""The CPU kernel at the edges of its memory, and at the vector widths of other processors."""

import ctypes
import itertools
import mmap

import numpy as np
import pytest

import xpmetrics as xm
from xpmetrics._engines import FusedEngine
from xpmetrics._engines.choice import forcing
from xpmetrics._engines.cpu import launch, layout

METRICS = ["evs", "msle", "max_error", "rae", "medae"]
SHAPES = [(3, 1), (17, 1), (70_001, 1), (5001, 3), (700, 19), (50, 1031), (5, 150)]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("register_width", [2, 8], ids=["neon", "avx512"])
def test_other_vector_widths_agree_with_the_portable_engine(monkeypatch, register_width, weighted):
    monkeypatch.setattr(layout, "REGISTER_WIDTH", register_width)
    monkeypatch.setattr(layout, "REGISTERS", 32)
    rng, engine = np.random.default_rng(0), FusedEngine("cpu", launch.prepare)
    for shape in SHAPES:
        y, p, w = rng.random((3, *shape))
        options = {"axis": 0, "sample_weight": w[:, 0] if weighted else None}
        with forcing(engine):
            found = xm.evaluate(y, p, METRICS, **options)
        with xm.use_engine("portable"):
            expected = xm.evaluate(y, p, METRICS, **options)
        np.testing.assert_allclose([*found.values()], [*expected.values()], rtol=1e-10, atol=1e-10)


@pytest.fixture
def fenced():
    """Ones between two pages that end the process if they are touched."""
    page, size = mmap.PAGESIZE, 64 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), "uint8")
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    ones = memory[page:-page].view("float32")
    ones[:] = 1
    return ones


@pytest.mark.parametrize("weighted", [False, True])
def test_no_load_leaves_its_array(fenced, weighted):
    for rows, columns in itertools.product([1, 2, 3, 5, 9, 17, 230, 1031], [1, 2, 3, 5, 9, 33]):
        first, last = (
            a.reshape(rows, columns) for a in (fenced[: rows * columns], fenced[-rows * columns :])
        )
        for (y, p), axis in itertools.product(
            [(first, last), (last[::-1], first[:, ::-1])], [0, 1, None]
        ):
            weight = last[:, -1:] if weighted else None
            scores = xm.evaluate(y, p, ["covariance", "cosine"], axis=axis, sample_weight=weight)
            assert np.all(scores["covariance"] == 0)
            assert np.all(scores["cosine"] == 1)


@pytest.mark.parametrize("stride", [2, 3, 4, 5])
def test_no_strided_load_leaves_its_array(fenced, stride):
    for rows in (8, 9, 16, 31, 1031):
        span = (rows - 1) * stride + 1
        y, p = fenced[:span:stride], fenced[-span::stride]
        assert xm.mean_squared_log_error(y, p) == xm.mean_absolute_error(y, p) == 0
        codes = p.view("int32")
        codes[:] = 0
        assert xm.mean_absolute_error(y, y * 3, groups=codes, n_groups=1) == 2
        p[:] = 1


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "float64"])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_strided_loads_pick_each_element_once(dtype, stride):
    values = np.random.default_rng(0).integers(0, 200, (37, 21 * stride))
    strided, expected = values.astype(dtype)[:, ::stride], values[:, ::stride]
    for axis in (0, 1, None):
        found = xm.mean_absolute_error(strided, np.zeros(strided.shape), axis=axis)
        np.testing.assert_allclose(found, expected.mean(axis), rtol=1e-14)


@pytest.mark.parametrize("n_groups", [1, 3, 70_000])
@pytest.mark.parametrize("rows", [3, 8, 131, 4099, 300_007])
def test_groups_through_strips_runs_and_splits(rows, n_groups):
    rng = np.random.default_rng(0)
    (y, p), codes = rng.random((2, rows)), rng.integers(n_groups, size=rows)
    for weight in (None, 2.0 ** rng.integers(-9, 9, rows) * (y < 0.9)):
        share = np.ones(rows) if weight is None else weight
        with np.errstate(invalid="ignore"):
            share = share / np.bincount(codes, share, n_groups)[codes]
        present = np.bincount(codes, share, n_groups) > 0

        def mean(values, share=share, present=present):
            return np.where(present, np.bincount(codes, share * values, n_groups), np.nan)

        options = {"groups": codes, "n_groups": n_groups, "sample_weight": weight}
        scores = xm.evaluate(y, p, ["msle", "covariance"], **options)
        np.testing.assert_allclose(scores["msle"], mean(np.log((1 + y) / (1 + p)) ** 2), 1e-9)
        covariance = mean((y - mean(y)[codes]) * (p - mean(p)[codes]))
        np.testing.assert_allclose(scores["covariance"], covariance, 1e-9, 1e-14)


@pytest.mark.parametrize("place", [0, 150_000, -1])
def test_a_stray_code_is_found_in_any_split(place):
    y, codes = np.ones(300_007), np.zeros(300_007, "int8")
    codes[place] = -1
    with pytest.raises(ValueError, match="outside 0 to 299"):
        xm.relative_absolute_error(y, y, groups=codes, n_groups=300)
