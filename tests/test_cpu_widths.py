"""The CPU kernel at the vector widths of other processors, which LLVM lowers to this one's."""

import numpy as np
import pytest

import xpmetrics as xm
from xpmetrics._engines import FusedEngine
from xpmetrics._engines.choice import FORCED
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
        token = FORCED.set(engine)
        try:
            found = xm.evaluate(y, p, METRICS, **options)
        finally:
            FORCED.reset(token)
        with xm.use_engine("portable"):
            expected = xm.evaluate(y, p, METRICS, **options)
        np.testing.assert_allclose([*found.values()], [*expected.values()], rtol=1e-10, atol=1e-10)
