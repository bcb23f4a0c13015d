"""What the rest of the package needs to know about an array library on one device."""

import operator
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy

Array: TypeAlias = Any
Fingerprint: TypeAlias = Callable[[Array], Hashable]
Function = TypeVar("Function", bound=Callable[..., Any])
Description: TypeAlias = tuple[Any, tuple[int, ...], tuple[int, ...]]  # dtype, shape and strides

# Element types that the fused engines read in place, with their sizes in bytes.
ELEMENT_SIZES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "uint16": 2, "int32": 4, "uint32": 4,
    "int64": 8, "uint64": 8, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
}  # fmt: skip


class Storage(NamedTuple):
    """How an array lies in memory."""

    dtype: str
    strides: tuple[int, ...]  # in bytes; 0 along every axis of size 1


class Backend:
    """Any array API library. Subclasses add what the standard does not say."""

    engine = "portable"  # the fastest engine that can read this memory
    mutable = True
    lends = False  # whether NumPy does the work, on views of the arrays
    block_size = 2**22  # elements that the portable engine takes at a time

    def __init__(self, name: str, xp: Any, device: Any, *, has_float64: bool = True) -> None:
        self.name, self.xp, self.device = name, xp, device
        self.float = xp.float64 if has_float64 else xp.float32  # the widest there is
        self.on_host = True  # reading a value waits for nothing

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).rpartition(".")[2]

    def result_dtype(self, y_true: Array, y_pred: Array) -> Any:
        names = {self.dtype_name(y_true.dtype), self.dtype_name(y_pred.dtype)}
        return self.xp.float32 if names <= {"float16", "bfloat16", "float32"} else self.float

    def readable(self, array: Array, name: str) -> Array:
        """Return `array` in a form that every engine reads, or raise an error that names it."""
        if self.dtype_name(array.dtype) not in ELEMENT_SIZES:
            raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers")
        return array

    def from_numpy(self, array: Array) -> Array:
        if array.dtype.kind == "f" and (array.itemsize < 4 or self.float == self.xp.float32):
            array = array.astype("float32")
        elif array.itemsize == 8 and self.float == self.xp.float32:
            fits = numpy.array_equal(array, narrow := array.astype("int32"))
            array = narrow if fits else array.astype("float32")
        return self.xp.asarray(array, device=self.device)

    def to_numpy(self, array: Array) -> Array:
        return numpy.from_dlpack(array, device="cpu")

    def widen(self, array: Array) -> Array:
        return self.xp.astype(array, self.float, copy=False)

    def copy(self, array: Array) -> Array:
        """A copy that carries no gradient."""
        with self.quietly():
            return self.xp.asarray(self.detach(array), copy=True)

    def dense(self, array: Array) -> Array:
        """`array` in C order with no gaps, as the fused engines need summaries to be."""
        return array

    def unstack(self, array: Array) -> Iterable[Array]:
        return self.xp.unstack(array)  # type: ignore[no-any-return]

    def compiled(self, function: Function) -> Function:
        """A function of arrays in the form that the library runs fastest."""
        return function

    def is_traced(self, *arrays: Array) -> bool:
        """Whether a compiler or transform is recording, so that values cannot be read."""
        return False

    def is_capturing(self) -> bool:
        """Whether work goes into a CUDA graph rather than to the device."""
        return False

    def needs_gradient(self, *arrays: Array) -> bool:
        return False

    def detach(self, array: Array) -> Array:
        return array

    def is_same(self, array: Array, detached: Array) -> bool:
        """Whether checking and detaching `array` has left its memory where it was."""
        return array is detached

    def quietly(self) -> AbstractContextManager[Any]:
        """A context in which NaN and inf arise without warnings."""
        return numpy.errstate(all="ignore")

    def lasting(self) -> AbstractContextManager[Any]:
        """A context for making arrays that outlive the call and are written to later."""
        return nullcontext()

    def admit_mapping(self, kind: Callable[[tuple[str, ...], tuple[Array, ...]], Any]) -> None:
        """Let the library's transforms take and return mappings made by `kind(keys, values)`."""

    # The rest serves the fused engines.
    describe: Callable[[Array], Description] = operator.attrgetter("dtype", "shape", "strides")

    def storage(self, description: Description) -> Storage:
        dtype, shape, strides = description
        moving = (stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
        return Storage(self.dtype_name(dtype), tuple(moving))

    def allocator(self, shape: tuple[int, ...], dtype: Any) -> Callable[[], Array]:
        """A function that makes uninitialised C-ordered arrays."""
        return lambda: self.xp.empty(shape, dtype=dtype, device=self.device)

    def is_viewable(self, array: Array) -> bool:
        """Whether `view_in_numpy` needs no copy."""
        return self.dtype_name(array.dtype) != "bfloat16"

    def view_in_numpy(self, array: Array) -> Array:
        """An array in host memory, for reading only."""
        return self.to_numpy(array)

    def adopt(self, array: Array) -> Array:
        """Take over a fresh array of NumPy's, with a dtype that the library has."""
        return self.from_numpy(array)

    def adopt_rows(self, array: Array) -> Any:
        """The same for one that will be read row by row."""
        return self.adopt(array)

    address: Callable[[Array], int]
    # If not 0, `address` points at a header that holds the data's address at this offset.
    header_offset = 0


# For each array type met so far, a function that captures all that a prepared call relies on:
# a tuple that starts with the dtype and the shape.
FINGERPRINTS: dict[type, Fingerprint] = {type(None): lambda _: None}
# The same for a call's other arrays, which need not check again what holds for the whole call.
LATER_FINGERPRINTS = dict(FINGERPRINTS)


def register(kind: type, first: Fingerprint, later: Fingerprint | None = None) -> None:
    FINGERPRINTS[kind], LATER_FINGERPRINTS[kind] = first, later or first
