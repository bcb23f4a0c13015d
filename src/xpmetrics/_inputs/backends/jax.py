"""JAX. Imported only once one of its arrays has been seen."""

import functools
import operator
from collections.abc import Hashable
from typing import Any

import jax
import numpy
from jax.extend.core import get_opaque_trace_state

from xpmetrics._inputs.backends.base import Array, Backend, Function, register
from xpmetrics._locks import fork_safe_lock


class Jax(Backend):
    """JAX moves new arrays to their operands by itself, so it needs no device."""

    mutable = False

    def __init__(self, has_float64: bool, on_host: bool) -> None:
        super().__init__("JAX", jax.numpy, None, has_float64=has_float64)
        self.on_host = on_host
        self.lends = on_host and jax.device_count() == 1  # with more, results follow a sharding

    def __str__(self) -> str:
        return "JAX"

    def dtype_name(self, dtype: Any) -> str:
        return str(numpy.dtype(dtype).name)

    def to_numpy(self, array: Array) -> Array:
        return numpy.asarray(array)

    view_in_numpy = staticmethod(functools.partial(numpy.asarray, order="C"))

    def adopt(self, array: Array) -> Array:
        return _same(array) if _jit_may_transfer() else jax.device_put(array)

    def adopt_rows(self, array: Array) -> Any:
        return _rows(array) if _jit_may_transfer() else jax.device_put(tuple(array))

    def is_traced(self, *arrays: Array) -> bool:
        # Inside jit even arrays from outside give traced results.
        return _is_tracing() or any(isinstance(array, jax.core.Tracer) for array in arrays)

    def compiled(self, function: Function) -> Function:
        return jax.jit(function)  # type: ignore[no-any-return]

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array

    def admit_mapping(self, kind: Any) -> None:
        with _registering:
            _register(kind)


# A compiled function takes in a NumPy array seven times as fast as `device_put`.
_same, _rows = jax.jit(lambda array: array), jax.jit(lambda array: tuple(array))


def _jit_may_transfer() -> bool:
    guard = jax.config.jax_transfer_guard_host_to_device
    return guard in (None, "allow") and not jax.config.jax_disable_jit


_registering = fork_safe_lock()


@functools.cache
def _register(kind: Any) -> None:
    # A leaf for each key, since vmap and scan put their axis in front of every leaf.
    jax.tree_util.register_pytree_node(kind, lambda m: (tuple(m.values()), tuple(m)), kind)


_BACKENDS = {has: Jax(has, jax.default_backend() == "cpu") for has in (False, True)}


def current() -> Jax:
    return _BACKENDS[bool(jax.config.jax_enable_x64)]


def _is_tracing() -> bool:
    return bool(get_opaque_trace_state() != _EAGER)


def _first_fingerprint(array: Array) -> Hashable:
    if _is_tracing():
        raise LookupError
    return array.dtype, array.shape, current()


with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()
    register(type(jax.device_put(0)), _first_fingerprint, operator.attrgetter("dtype", "shape"))
