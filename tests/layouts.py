"""Arrays of a chosen dtype and memory layout on a backend."""

import numpy as np

from xpmetrics._inputs.backends import backend_of

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]


def typed(backend, values, dtype):
    """`values` in `dtype`, or in float32 on a library that lacks that half type."""
    library = backend.name.partition("-")[0]
    if (dtype.endswith("float16") and library == "strict") or (library, dtype) == (
        "cupy",
        "bfloat16",
    ):
        dtype = "float32"
    if dtype != "bfloat16":
        return backend.array(values, dtype)
    if library == "torch":
        return backend.array(values, "float32").bfloat16()
    import ml_dtypes

    return backend.array(values, ml_dtypes.bfloat16)


def scattered(backend, values, dtype, rng):
    """A view that equals `values`: its axes in any order, with gaps, offsets and reversals.

    What the view passes over is a value that spoils any score that reads it.
    """
    order = rng.permutation(values.ndim) if rng.random() < 0.4 else np.arange(values.ndim)
    stored = values.transpose(order)
    sizes, index = [], []
    for size in stored.shape:
        step = int(rng.choice([1, 1, 1, 1, 2, -1]))
        step = abs(step) if backend.name.startswith("torch") else step
        margin = int(rng.random() < 0.25)
        sizes.append(size * abs(step) + 2 * margin)
        forward = slice(margin, margin + size * step, step)
        backward = slice(margin + size - 1, 0 if margin else None, -1)
        index.append(forward if step > 0 else backward)
    padded = np.full(sizes, np.nan if dtype in FLOATS else 99.0)
    padded[tuple(index)] = stored
    base = typed(backend, padded, dtype)
    return backend_of(base).xp.permute_dims(base[tuple(index)], tuple(np.argsort(order).tolist()))
