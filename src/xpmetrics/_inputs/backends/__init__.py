"""Finds the backend of an array. A library is touched only after the user has imported it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from numpy import generic, ndarray  # the name `numpy` is taken here by the submodule

from xpmetrics._inputs.backends.base import (
    FINGERPRINTS,
    LATER_FINGERPRINTS,
    Array,
    Backend,
    Storage,
)
from xpmetrics._inputs.backends.numpy import NUMPY

__all__ = [
    "FINGERPRINTS",
    "LATER_FINGERPRINTS",
    "NUMPY",
    "Array",
    "Backend",
    "Storage",
    "backend_of",
    "is_instance",
    "is_subclass",
]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be imported, or even installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def backend_of(value: Any) -> Backend | None:
    """The backend of an array, or None for what must be converted first."""
    kind: type = type(value)
    return _finder(kind)(value)


@functools.lru_cache(maxsize=256)
def _finder(kind: type) -> Callable[[Any], Backend | None]:
    if kind is ndarray:
        return lambda _: NUMPY
    if is_subclass(kind, "torch", "Tensor"):
        from xpmetrics._inputs.backends import torch

        return lambda tensor: torch.on_device(tensor.device)
    if is_subclass(kind, "cupy", "ndarray"):
        from xpmetrics._inputs.backends import cupy

        return lambda array: cupy.on_device(array.device.id)
    if is_subclass(kind, "jax", "Array") or is_subclass(kind, "jax.core", "Tracer"):
        from xpmetrics._inputs.backends import jax

        return lambda _: jax.current()
    if hasattr(kind, "__array_namespace__") and not issubclass(kind, ndarray | generic):
        return lambda array: _standard(array.__array_namespace__(), array.device)
    return lambda _: None


def is_subclass(kind: type, module: str, name: str) -> bool:
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@functools.cache
def _standard(xp: Any, device: Any) -> Backend:
    floats = xp.__array_namespace_info__().dtypes(device=device, kind="real floating")
    backend = Backend(xp.__name__, xp, device, has_float64="float64" in floats)
    backend.on_host = "CPU" in str(device).upper()
    return backend
