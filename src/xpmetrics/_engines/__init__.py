"""Engines run plans on data: portable for any array library, and fused for CPU and CUDA memory."""

from xpmetrics._engines.base import Engine, Output
from xpmetrics._engines.choice import choose_engine, forced_engine, use_engine
from xpmetrics._engines.execute import execute
from xpmetrics._engines.fused import FusedEngine
from xpmetrics._engines.portable import PORTABLE

__all__ = [
    "PORTABLE",
    "Engine",
    "FusedEngine",
    "Output",
    "choose_engine",
    "execute",
    "forced_engine",
    "use_engine",
]
