"""Launches kernels for torch through cuda.bindings, which its CUDA wheels depend on."""

import ctypes
from typing import Any

from cuda.bindings import driver

from xpmetrics._engines.cuda.geometry import BLOCK
from xpmetrics._engines.cuda.nvrtc import checked, cubin, supported_architectures


class DriverRuntime:
    """Makes the device's context current around each call: a new thread has none."""

    def __init__(self, backend: Any) -> None:
        self.address, self._current_stream = backend.address, backend.current_stream
        names = driver.CUdevice_attribute
        try:
            checked(driver.cuInit(0))
            device = checked(driver.cuDeviceGet(backend.device.index))
            self._context = checked(driver.cuDevicePrimaryCtxRetain(device))
            major, minor, self.processors = (
                checked(driver.cuDeviceGetAttribute(name, device))
                for name in (
                    names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                    names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                    names.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                )
            )
            supported = supported_architectures()
        except RuntimeError as error:  # also what a missing shared library raises
            raise OSError(str(error)) from error
        self._architecture = 10 * major + minor
        if self._architecture not in supported:
            raise OSError(f"this NVRTC cannot compile for sm_{self._architecture}")

    def load(self, source: str) -> Any:
        """The module is never unloaded, since a captured graph may still name its kernel."""
        code = cubin(source, self._architecture)
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            module = checked(driver.cuModuleLoadData(code))
            return checked(driver.cuModuleGetFunction(module, b"scan"))
        finally:
            driver.cuCtxPopCurrent()

    def launch(self, kernel: Any, blocks: int, splits: int, job: bytes) -> None:
        parameters = ctypes.c_char_p(job)  # an array of one pointer, to the one parameter
        stream = self._current_stream()
        checked(driver.cuCtxPushCurrent(self._context))
        try:
            checked(
                driver.cuLaunchKernel(
                    kernel,
                    blocks,
                    splits,
                    1,
                    BLOCK,
                    1,
                    1,
                    0,
                    stream,
                    ctypes.addressof(parameters),
                    0,
                )
            )
        finally:
            driver.cuCtxPopCurrent()
