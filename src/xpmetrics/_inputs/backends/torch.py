"""PyTorch. Imported only once a tensor has been seen."""

import functools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat.torch as xp
import numpy
import torch

from xpmetrics._inputs.backends.base import Array, Backend, Description, Storage, register

_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
_dispatch_modes = torch._C._len_torch_dispatch_stack
_transform_level = torch._C._functorch.maybe_current_level
_jit_trace = torch._C._get_tracing_state
_forward_ad = torch.autograd.forward_ad


class Torch(Backend):
    address = staticmethod(torch.Tensor.data_ptr)

    def __init__(self, device: torch.device) -> None:
        super().__init__("torch", xp, device, has_float64=device.type != "mps")
        self.on_host = device.type == "cpu"
        if self.on_host:
            self.block_size = 2**18
        if self.on_host or (device.type == "cuda" and torch.version.hip is None):
            self.engine = device.type

    def readable(self, array: Array, name: str) -> Array:
        for kind, applies in (
            ("nested", array.is_nested),
            ("sparse", array.layout is not torch.strided),
            ("quantised", array.is_quantized),
            ("masked", isinstance(array, torch.masked.MaskedTensor)),
        ):
            if applies:
                raise TypeError(f"{name} is a {kind} tensor; pass a plain dense one")
        if not self.is_traced(array) and _is_freed(array):
            raise ValueError(f"{name} is a tensor whose storage was freed; gather it first")
        if array.dtype.is_floating_point and array.dtype.itemsize == 1:
            return array.float()
        if name == "groups" and array.dtype in (torch.uint16, torch.uint32, torch.uint64):
            return array.long()  # torch cannot compare these types
        return super().readable(array.resolve_neg(), name)

    def from_numpy(self, array: Array) -> Array:
        if array.dtype == "float64" and self.float is torch.float32:
            array = array.astype("float32")
        # torch takes neither read-only memory nor negative strides.
        shareable = numpy.require(array, requirements=["C", "W", "A"])
        if min(shareable.strides, default=0) < 0:
            shareable = shareable.copy()
        shareable = shareable.view(shareable.dtype.name)  # nor ulonglong, a twin of uint64
        return torch.from_numpy(shareable).to(self.device, non_blocking=True)

    def to_numpy(self, array: Array) -> Array:
        return (array.float() if array.dtype is torch.bfloat16 else array).numpy(force=True)

    def widen(self, array: Array) -> Array:
        return array.to(self.float)

    def copy(self, array: Array) -> Array:
        return (array.detach() if array.requires_grad else array).clone()

    adopt = staticmethod(torch.from_numpy)  # type: ignore[assignment]
    unstack: Any = staticmethod(torch.unbind)  # array-api-compat's fails under vmap
    dense = staticmethod(torch.Tensor.contiguous)  # type: ignore[assignment]

    def is_traced(self, *arrays: Array) -> bool:
        return bool(
            torch.compiler.is_compiling()
            or _is_recording()
            or any(_has_no_memory(array) for array in arrays)
        )

    def is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def needs_gradient(self, *arrays: Array) -> bool:
        return torch.is_grad_enabled() and any(array.requires_grad for array in arrays)

    def detach(self, array: Array) -> Array:
        return array.detach()

    def is_same(self, array: Array, detached: Array) -> bool:
        return bool(array.data_ptr() == detached.data_ptr())

    def quietly(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def lasting(self) -> AbstractContextManager[Any]:
        return torch.inference_mode(False)

    describe = staticmethod(lambda tensor: (tensor.dtype, tensor.shape, tensor.stride()))

    def storage(self, description: Description) -> Storage:
        dtype, shape, strides = description
        return super().storage((dtype, shape, tuple(s * dtype.itemsize for s in strides)))

    def allocator(self, shape: tuple[int, ...], dtype: Any) -> Callable[[], Array]:
        if self.on_host:  # NumPy allocates in half the time, and asks for huge pages
            empty, adopt, same = numpy.empty, torch.from_numpy, numpy.dtype(self.dtype_name(dtype))
            return lambda: adopt(empty(shape, same))
        return functools.partial(torch.empty, shape, dtype=dtype, device=self.device)

    def view_in_numpy(self, array: Array) -> Array:
        if array.dtype is torch.bfloat16:  # in an order that axes of size 1 cannot change
            array = array.to(torch.float32, memory_format=torch.contiguous_format)
        return numpy.from_dlpack(_Lent(array))

    def current_stream(self) -> int:
        # torch.cuda.current_stream() builds an object, at 5 µs a call.
        return torch._C._cuda_getCurrentRawStream(self.device.index)


class _Lent:
    """`Tensor.numpy` forbids resizing the tensor for good, and its `__dlpack__` is slow."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return torch._C._to_dlpack(self._tensor)


def _is_recording() -> object:
    """A raw kernel launch would be invisible to whatever records or transforms torch calls."""
    return (
        _dispatch_modes()
        or _transform_level() is not None
        or _jit_trace()
        or _forward_ad._current_level >= 0
    )


def _has_no_memory(tensor: torch.Tensor) -> bool:
    overrides = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return overrides or _is_wrapped(tensor) or tensor._is_zerotensor()


def _is_freed(tensor: torch.Tensor) -> bool:
    """Sharded training resizes the storage of a parameter to nothing between its uses."""
    return tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def _first_fingerprint(tensor: torch.Tensor) -> Hashable:
    if _is_recording():
        raise LookupError
    return _fingerprint(tensor)


def _fingerprint(tensor: torch.Tensor) -> Hashable:
    try:
        # Sparse, nested and wrapped tensors have no address, and freed ones only their offset.
        if tensor.data_ptr() <= 8 * tensor.storage_offset():
            raise LookupError
        gradient = tensor.requires_grad and torch.is_grad_enabled()
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_neg(), gradient
    except RuntimeError as error:
        raise LookupError from error


on_device = functools.cache(Torch)
register(torch.Tensor, _first_fingerprint, _fingerprint)
register(torch.nn.Parameter, _first_fingerprint, _fingerprint)
