"""The places that tests run in: an array library, a device and an engine."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import xpmetrics as xm
from xpmetrics._inputs.backends import NUMPY, backend_of

CPU_BACKENDS = [
    "numpy",
    "numpy-portable",
    "strict",
    "strict-float32",
    "torch",
    "torch-portable",
    "jax",
    "jax-portable",
]
GPU_BACKENDS = ["torch-cuda", "cupy"]
# The generated CUDA source, built for the host. Each kernel takes a C++ compiler half a second.
EMULATED = "cuda-emulated"


@dataclass
class Backend:
    name: str
    engine: str
    convert: Callable
    context: Callable = contextlib.nullcontext
    has_float64: bool = True
    # Whether a function raises ValueError for bad values, rather than returning NaN.
    on_host: bool = True

    @property
    def tolerance(self):
        """The contract's bound on the error, before rounding to the result's dtype."""
        return 1e-10 if self.has_float64 else 1e-4

    def array(self, values, dtype=None):
        """`values` on this backend, in float32 where it has no float64."""
        if values is None:
            return None
        values = np.asarray(values, dtype)
        if not self.has_float64 and values.itemsize == 8:
            values = values.astype(values.dtype.kind + "4")
        return self.convert(values)

    @staticmethod
    def numpy(result):
        return (backend_of(result) or NUMPY).to_numpy(result)


def _read_only(values):
    view = values.view()
    view.flags.writeable = False
    return view


def _portable():
    return xm.use_engine("portable")


def load(name):
    """Raises if the library or the device is missing: a backend that was asked for never skips."""
    library = name.partition("-")[0]
    if name == EMULATED:
        from cuda_host import emulated_cuda

        return Backend(name, "cuda", _read_only, emulated_cuda)
    if library == "strict":
        strict = importlib.import_module("array_api_strict")
        device = strict.Device("device1" if name == "strict" else "no_float64")
        convert = lambda values: strict.asarray(values, device=device)  # noqa: E731
        return Backend(name, "portable", convert, has_float64=name == "strict", on_host=False)
    if library == "jax":
        convert = importlib.import_module("jax.numpy").asarray
        if name == "jax":
            return Backend(name, "cpu", convert, has_float64=False)
        return Backend(name, "portable", convert, _portable, has_float64=False)
    if name == "cupy":
        cupy = importlib.import_module("cupy")
        cupy.zeros(1)
        return Backend(name, "cuda", cupy.asarray, on_host=False)

    convert = _read_only
    if library == "torch":
        torch = importlib.import_module("torch")
        device = "cuda" if name == "torch-cuda" else "cpu"
        torch.zeros(1, device=device)
        convert = lambda values: torch.from_numpy(values.copy()).to(device)  # noqa: E731
    if name == "torch-cuda":
        return Backend(name, "cuda", convert, on_host=False)
    if name.endswith("-portable"):
        return Backend(name, "portable", convert, _portable)
    return Backend(name, "cpu", convert)
