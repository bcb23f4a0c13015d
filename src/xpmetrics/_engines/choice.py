"""Which engine serves a call. It follows from the arrays, never from earlier calls."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Literal

from xpmetrics._engines.base import Engine
from xpmetrics._engines.fused import FusedEngine
from xpmetrics._engines.portable import PORTABLE
from xpmetrics._inputs.backends import Array, Backend


def _named(name: str) -> Engine | None:
    if name not in ("auto", "portable"):
        raise ValueError(f"the engine must be 'auto' or 'portable', got {name!r}")
    return PORTABLE if name == "portable" else None


_DEFAULT = _named(os.environ.get("XPMETRICS_ENGINE", "auto"))
FORCED = ContextVar("xpmetrics engine", default=_DEFAULT)
forced_engine = FORCED.get


@contextlib.contextmanager
def use_engine(name: Literal["auto", "portable"]) -> Iterator[None]:
    """Within the block, and in this thread, force the portable engine or choose freely again.

    The environment variable `XPMETRICS_ENGINE` sets the default for the process.

    >>> with xm.use_engine("portable"):
    ...     xm.engine_for([1.0, 2.0], [1.0, 3.0])
    'portable'
    """
    with forcing(_named(name)):
        yield


@contextlib.contextmanager
def forcing(engine: Engine | None) -> Iterator[None]:
    token = FORCED.set(engine)
    try:
        yield
    finally:
        FORCED.reset(token)


def choose_engine(backend: Backend, arrays: Iterable[Array]) -> Engine:
    if backend.engine == "portable" or backend.is_traced(*arrays):
        return PORTABLE
    return forced_engine() or _started(
        backend.engine, backend if backend.engine == "cuda" else None
    )


@functools.cache
def _started(name: str, device: Backend | None) -> Engine:
    try:
        if device is None:
            from xpmetrics._engines.cpu.launch import prepare

            return FusedEngine(name, prepare)
        from xpmetrics._engines.cuda.launch import start

        return FusedEngine(name, start(device))
    except (ImportError, OSError) as error:
        message = f"the {name} engine cannot start, so the slower portable one serves: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return PORTABLE
