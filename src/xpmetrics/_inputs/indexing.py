"""What the array API lacks for resampling and binning. None of it waits for a device."""

import functools
import importlib
from typing import Any

import numpy

from xpmetrics._inputs import splitmix
from xpmetrics._inputs.backends import NUMPY, Array, Backend

# Up to this size, 32 random bits give each index its share to within 0.1%.
_FEW = 2**22


def random_indices(
    backend: Backend, key: int, first: int, size: int | Array, shape: tuple[int, int]
) -> Array:
    """Uniform integers below `size`, which may be a scalar that is still on the device.

    They are the rows from `first` on of a table that `key` names. On the host, it does not matter
    in which parts that table is drawn.
    """
    is_known = isinstance(size, int)
    # In host memory all libraries share their draws, unless a compiler would store them.
    if is_known and backend.on_host and not backend.is_traced():
        return backend.from_numpy(splitmix.indices(key, first, size, shape))
    seed = int(splitmix.words(key, first, 1)[0]) >> 1
    if backend.name == "JAX":
        random = importlib.import_module("jax.random")
        return random.randint(random.fold_in(random.key(seed >> 32), seed % 2**31), shape, 0, size)
    if backend.name == "torch":
        return _torch_indices(backend.device, seed, size, shape)
    if backend.name == "CuPy":
        narrow = is_known and size < 2**31
        indices = backend.xp.empty(shape, dtype="int32" if narrow else "int64")
        return _cupy_generator()(
            numpy.uint64(seed), numpy.int64(size) if is_known else size, indices
        )
    if is_known:
        return backend.from_numpy(splitmix.indices(key, first, size, shape))
    largest = 2**31 if backend.float == backend.xp.float32 else 2**62
    return backend.from_numpy(splitmix.indices(key, first, largest, shape)) % size


def _torch_indices(device: Any, seed: int, size: int | Array, shape: tuple[int, int]) -> Array:
    torch = importlib.import_module("torch")
    generator = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)
    draw = functools.partial(torch.randint, size=shape, generator=generator, device=device)
    if isinstance(size, int) and size <= _FEW:
        return draw(size, dtype=torch.int32)
    return draw(2**62).remainder_(size)


@functools.cache
def _cupy_generator() -> Any:
    """SplitMix64 of the position. CuPy's own generators set up a state per thread when seeded."""
    return importlib.import_module("cupy").ElementwiseKernel(
        "uint64 seed, int64 bound",
        "T drawn",
        """
        unsigned long long z = seed + (i + 1) * 0x9E3779B97F4A7C15ULL;
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
        z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
        drawn = __umul64hi(z ^ (z >> 31), bound);
        """,
        "xpmetrics_random_indices",
    )


def take(backend: Backend, array: Array, indices: Array) -> Array:
    """`array[..., indices]` for valid indices of any shape, without the checks that cost a pass."""
    if backend is NUMPY:
        return array.take(indices, axis=-1, mode="wrap")
    xp, shape = backend.xp, (*array.shape[:-1], *indices.shape)
    flat = xp.reshape(indices, (-1,))
    if backend.name != "torch":
        return xp.reshape(xp.take(array, flat, axis=array.ndim - 1), shape)
    if array.numel() == array.shape[-1]:  # torch has a faster loop for one dimension
        array = array.reshape(-1)
    if (name := backend.dtype_name(array.dtype)).startswith("uint"):  # it selects only signed types
        signed = array.view(getattr(xp, name[1:]))
        return signed.index_select(-1, flat).view(array.dtype).reshape(shape)
    return array.index_select(-1, flat).reshape(shape)


def bin_totals(backend: Backend, bins: Array, size: int, weights: Array | None = None) -> Array:
    """How many of `bins`, all from 0 to `size` - 1, fall in each bin, or their total weight."""
    xp = backend.xp
    if backend.name == "JAX":
        return xp.bincount(bins, weights, length=size)
    if backend.name not in ("torch", "CuPy"):
        on_host = None if weights is None else backend.to_numpy(weights)
        return backend.from_numpy(numpy.bincount(backend.to_numpy(bins), on_host, size))
    # Their own bincount reads the largest bin back from the device.
    amounts = xp.ones((1,), dtype=xp.int32, device=backend.device) if weights is None else weights
    totals = xp.zeros(size, dtype=amounts.dtype, device=backend.device)
    if backend.name == "torch":
        return totals.index_add_(0, bins, amounts.expand(bins.shape))
    xp.add.at(totals, bins, amounts)
    return totals
