"""Finds the backend of an array. A library is touched only after the user has imported it."""

import functools
import sys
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
]


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a library that may not be imported, or even installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def backend_of(value: Any) -> Backend | None:
    """The backend of an array, or None for what must be converted first."""
    if type(value) is ndarray:
        return NUMPY
    if type(value) is list:
        return None
    if is_instance(value, "torch", "Tensor"):
        from xpmetrics._inputs.backends import torch

        return torch.on_device(value.device)
    if is_instance(value, "cupy", "ndarray"):
        from xpmetrics._inputs.backends import cupy

        return cupy.on_device(value.device.id)
    if is_instance(value, "jax", "Array"):
        from xpmetrics._inputs.backends import jax

        return jax.current()
    if hasattr(type(value), "__array_namespace__") and not isinstance(value, ndarray | generic):
        return _standard(value.__array_namespace__(), value.device)
    return None


@functools.cache
def _standard(xp: Any, device: Any) -> Backend:
    floats = xp.__array_namespace_info__().dtypes(device=device, kind="real floating")
    backend = Backend(xp.__name__, xp, device, has_float64="float64" in floats)
    backend.on_host = "CPU" in str(device).upper()
    return backend
