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
