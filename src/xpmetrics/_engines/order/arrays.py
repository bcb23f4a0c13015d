"""Moving values along the last axis, in any array API library."""

from xpmetrics._inputs.backends import Array, Backend


def as_float(backend: Backend, values: Array) -> Array:
    """`values` in the narrowest float that holds them, because narrow keys sort faster."""
    if values.dtype == backend.float:
        return values
    wide = backend.dtype_name(values.dtype).endswith(("float64", "int32", "int64"))
    return backend.xp.astype(values, backend.float if wide else backend.xp.float32, copy=False)


def filled(backend: Backend, like: Array, count: int, value: float) -> Array:
    shape = (*like.shape[:-1], count)
    return backend.xp.full(shape, value, dtype=like.dtype, device=backend.device)


def shifted(backend: Backend, values: Array, first: float) -> Array:
    """Every value moved one place on, with `first` in front."""
    return backend.xp.concat([filled(backend, values, 1, first), values[..., :-1]], axis=-1)


def padded(backend: Backend, values: Array, multiple: int, value: float) -> Array:
    """`values` with `value` appended until `multiple` divides their number."""
    if missing := -values.shape[-1] % multiple:
        return backend.xp.concat([values, filled(backend, values, missing, value)], axis=-1)
    return values


def changes(backend: Backend, values: Array) -> Array:
    """Where a value differs from the one before it. The first does."""
    differs = values[..., 1:] != values[..., :-1]
    return backend.xp.concat([filled(backend, differs, 1, True), differs], axis=-1)


def argsort(backend: Backend, keys: Array, *, stable: bool = True) -> Array:
    """NaN comes last."""
    return backend.xp.argsort(backend.detach(keys), axis=-1, stable=stable)


def take(backend: Backend, values: Array, places: Array) -> Array:
    if backend.name == "NumPy":  # whose take is several times faster than take_along_axis
        if len(places) == 1:
            return values.take(places[0], axis=-1)
        if values.flags.c_contiguous and len(values) > 1:
            return values.take(places + backend.xp.arange(0, values.size, values.shape[1])[:, None])
    if backend.name == "torch":  # compat spends three more kernels on negative indices
        rows = max(len(values), len(places))
        return values.expand(rows, -1).gather(-1, places.expand(rows, -1))
    return backend.xp.take_along_axis(values, places, axis=-1)


def unsort(backend: Backend, values: Array, order: Array) -> Array:
    """Undo `take(..., order)`. The standard has no scatter, so it costs a second sort there."""
    if backend.name == "torch":
        return values.scatter(-1, order, values)
    if backend.name in ("NumPy", "CuPy"):
        restored = backend.xp.empty_like(values)
        restored[backend.xp.arange(len(order))[:, None], order] = values
        return restored
    return take(backend, values, argsort(backend, order))
