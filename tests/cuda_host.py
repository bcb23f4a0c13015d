"""The CUDA engine on NumPy arrays: its real source, geometry and packing, built for the host."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

from xpmetrics._engines import FusedEngine
from xpmetrics._engines.choice import forcing
from xpmetrics._engines.cuda.geometry import BLOCK
from xpmetrics._engines.cuda.launch import prepare
from xpmetrics._engines.disk_cache import cached

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-gnu-unique", "-O0"]
if os.environ.get("XPMETRICS_TEST_SANITIZE"):
    FLAGS += ["-g", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
ENTRY = """
extern "C" const unsigned long job_size = sizeof(Job);
extern "C" void entry(const void* job) { scan(*static_cast<const Job*>(job)); }
"""


def _library(source, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "library.so")

        def build():
            command = ["g++", *FLAGS, "-x", "c++", "-", "-o", str(path)]
            subprocess.run(command, input=source.encode(), check=True)
            return path.read_bytes()

        path.write_bytes(cached(" ".join(FLAGS) + source, build))
        return ctypes.CDLL(str(path), mode)


@functools.cache
def _scheduler():
    run_grid = _library((HERE / "cuda_host.cpp").read_text(), ctypes.RTLD_GLOBAL).run_grid
    run_grid.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_char_p]
    run_grid.restype = ctypes.c_bool
    return run_grid


class HostRuntime:
    def __init__(self, processors):
        self.processors = processors

    @staticmethod
    def address(array):
        return array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data

    def load(self, source):
        return _kernel(source)

    def launch(self, kernel, blocks, splits, job):
        assert len(job) == ctypes.c_ulong.in_dll(kernel, "job_size").value
        assert 0 < blocks < 2**31
        assert 0 < splits < 2**16
        assert _scheduler()(kernel.entry, blocks, splits, BLOCK, job), "a barrier was not reached"


@functools.cache
def _kernel(source):
    _scheduler()
    return _library((HERE / "cuda_host.h").read_text() + source + ENTRY)


@functools.cache
def _engine(processors):
    return FusedEngine("cuda", functools.partial(prepare, HostRuntime(processors)))


def emulated_cuda(processors=2):
    """Few processors bring every geometry within reach of small inputs."""
    return forcing(_engine(processors))
