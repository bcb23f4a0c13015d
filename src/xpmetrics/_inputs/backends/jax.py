"""JAX. Imported only once one of its arrays has been seen."""

from typing import Any

import jax
import numpy

from xpmetrics._inputs.backends.base import Array, Backend


class Jax(Backend):
    """JAX moves new arrays to their operands by itself, so it needs no device."""

    mutable = False

    def __init__(self, has_float64: bool, on_host: bool) -> None:
        super().__init__("JAX", jax.numpy, None, has_float64=has_float64)
        self.on_host = on_host

    def __str__(self) -> str:
        return "JAX"

    def dtype_name(self, dtype: Any) -> str:
        return str(numpy.dtype(dtype).name)

    def to_numpy(self, array: Array) -> Array:
        return numpy.asarray(array)

    def is_traced(self, *arrays: Array) -> bool:
        # Inside jit even arrays from outside give traced results.
        return any(isinstance(array, jax.core.Tracer) for array in (*arrays, jax.numpy.zeros(())))

    def needs_gradient(self, *arrays: Array) -> bool:
        return self.is_traced(*arrays)

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)


_BACKENDS = {has: Jax(has, jax.default_backend() == "cpu") for has in (False, True)}


def current() -> Jax:
    return _BACKENDS[bool(jax.config.jax_enable_x64)]
