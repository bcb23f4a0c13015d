"""The CUDA engine, as far as it can be tested without a device."""

import ctypes
import functools
import re
import sys
import threading
import types

import numpy as np
import pytest
import torch
from cuda_host import HostRuntime, emulated_cuda
from references import POINTWISE

import xpmetrics as xm
from xpmetrics._engines import FusedEngine, choice
from xpmetrics._engines.cuda import driver, nvrtc
from xpmetrics._engines.cuda.launch import prepare
from xpmetrics._engines.cuda.source import OPTIONS
from xpmetrics._inputs.backends import backend_of
from xpmetrics._inputs.backends.base import ELEMENT_SIZES

FIVE = ["evs", "r2", "mse", "mae", "pearson"]
H100_PROCESSORS = 132


def five_in_numpy(y, p, w, axis):
    y, p = np.broadcast_arrays(y.astype("f8"), p.astype("f8"))
    w = np.broadcast_to(1.0 if w is None else w.astype("f8"), p.shape)

    def mean(x):
        return (w * x).sum(axis, keepdims=True) / w.sum(axis, keepdims=True)

    def cov(a, b):
        return mean((a - mean(a)) * (b - mean(b)))

    e = p - y
    scores = [1 - cov(e, e) / cov(y, y), 1 - mean(e * e) / cov(y, y), mean(e * e), mean(abs(e))]
    return [np.squeeze(s, axis) for s in (*scores, cov(y, p) / np.sqrt(cov(y, y) * cov(p, p)))]


def run_with(runtime, call):
    with choice.forcing(FusedEngine("cuda", functools.partial(prepare, runtime))):
        return call()


@pytest.mark.parametrize("processors", [1, H100_PROCESSORS])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, n, 1) for n in (2, 255, 257, 2047, 2049, 16385, 1_000_003)],
        *[(1, 256, 8), (1, 70_001, 3), (1, 3001, 31), (1, 700, 1030), (1, 9, 5000)],
        *[(3000, 64, 1), (3000, 3, 1), (40, 5001, 1), (5, 301, 7)],
    ],
    ids=str,
)
def test_every_geometry_gives_the_right_scores(shape, weighted, processors):
    rng = np.random.default_rng(0)
    y = rng.normal(100, 1, (1, *shape[1:])).astype("f4")
    p = (y + rng.normal(0, 0.3, shape)).astype("f4")
    w = rng.lognormal(0, 2, shape).astype("f4") if weighted else None
    with emulated_cuda(processors):
        scores = xm.evaluate(y, p, FIVE, axis=1, sample_weight=w)
    for score, expected in zip(scores.values(), five_in_numpy(y, p, w, 1), strict=True):
        np.testing.assert_allclose(score, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("convert", [np.asarray, torch.asarray], ids=["numpy", "torch"])
@pytest.mark.parametrize("count", [1, 3, 700])
def test_groups_and_running_states(count, convert):
    rng = np.random.default_rng(1)
    y, p, w = rng.random((3, 40_000, 2))
    codes = rng.integers(0, count, len(y))
    running = xm.Accumulator(FIVE, n_groups=count, multioutput="raw_values")
    with emulated_cuda():
        for part in np.array_split(np.arange(len(y)), 2):
            running.update(convert(y[part]), p[part], sample_weight=w[part], groups=codes[part])
        scores = running.compute()
    for group in {0, count // 2, count - 1}:
        rows = codes == group
        expected = five_in_numpy(y[rows], p[rows], w[rows], 0)
        np.testing.assert_allclose([s[group] for s in scores.values()], expected, rtol=1e-10)


def test_more_than_2_to_the_31_elements_are_addressed():
    """Zero pages cost nothing until they are read, and a stride skips most of them."""
    memory = np.zeros(2**32 + 2**20, "int8")
    y = memory[:: 2**20]
    y[-1] = 100
    with emulated_cuda():
        assert xm.mean_absolute_error(y, np.zeros(len(y), "int8")) == 100 / len(y)


class Compiling(HostRuntime):
    """Compiles each kernel for an H100, and launches nothing."""

    def __init__(self):
        super().__init__(H100_PROCESSORS)
        self.logs, self.jobs = [], []

    def load(self, source):
        options = [*OPTIONS, "--gpu-architecture=sm_90", "--ptxas-options=-v"]
        code, log = nvrtc.compile_source(source, options)
        assert code.startswith(b"\x7fELF")
        assert "warning" not in log
        self.logs.append(log)

    def launch(self, kernel, blocks, splits, job):
        self.jobs.append(job)


def test_nvrtc_compiles_the_whole_catalogue_in_one_plan():
    runtime, y = Compiling(), torch.ones(100)
    catalogue = {row.key: row.metric for row in POINTWISE}
    run_with(runtime, lambda: xm.Accumulator(FIVE)(y, y, where=y > 0))
    run_with(runtime, lambda: xm.evaluate(y, y, catalogue, nan_policy="omit"))
    assert len(runtime.logs) >= 3
    assert max(map(len, runtime.jobs)) <= 4096  # the room for parameters on any device


def test_nvrtc_compiles_every_element_type():
    runtime, names = Compiling(), list(ELEMENT_SIZES)
    for pair in zip(names[::2], names[1::2] + names[:1], strict=True):
        y, p = (torch.ones(4, 5, 6).to(getattr(torch, name))[:, :3, :4] for name in pair)
        run_with(runtime, functools.partial(xm.mean_absolute_error, y, p, axis=(0, 2)))
    assert len(runtime.logs) == 7


@pytest.mark.parametrize("weighted", [False, True])
def test_five_metrics_stay_in_registers(weighted):
    runtime, y = Compiling(), np.ones(100, "f4")
    run_with(runtime, lambda: xm.Accumulator(FIVE)(y, y, sample_weight=y if weighted else None))
    assert re.findall(r"(\d+) bytes spill stores", runtime.logs[0]) == ["0"]


class FakeDriver:
    """The driver's calls, as cuda.bindings shapes them, with the kernel run on the host."""

    CUdevice_attribute = driver.driver.CUdevice_attribute

    def __init__(self):
        self._local, self.launches = threading.local(), []

    @property
    def contexts(self):
        return vars(self._local).setdefault("stack", [])

    def cuInit(self, flags):
        return (0,)

    def cuDeviceGet(self, index):
        return 0, index

    def cuDevicePrimaryCtxRetain(self, device):
        return 0, f"context {device}"

    def cuDeviceGetAttribute(self, name, device):
        return 0, {"MAJOR": 9, "MINOR": 0, "COUNT": 2}[name.name.rpartition("_")[2]]

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuModuleLoadData(self, source):
        return 0, (self.contexts[-1], HostRuntime(2).load(source))

    def cuModuleGetFunction(self, module, name):
        return (0, module) if name == b"scan" else (500, None)

    def cuLaunchKernel(self, kernel, x, y, z, *rest):
        block, (_, stream, parameters, _) = rest[:3], rest[3:]
        context, library = kernel
        assert (z, block, self.contexts[-1]) == (1, (256, 1, 1), context)
        size = ctypes.c_ulong.in_dll(library, "job_size").value
        job = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size)
        HostRuntime(2).launch(library, x, y, job)
        self.launches.append((context, stream))
        return (0,)


def test_the_driver_runtime_follows_device_and_stream_from_any_thread(monkeypatch):
    fake, streams = FakeDriver(), iter([7, 8])
    monkeypatch.setattr(driver, "driver", fake)
    monkeypatch.setattr(driver, "cubin", lambda source, architecture: source)
    on_second_gpu = types.SimpleNamespace(
        address=torch.Tensor.data_ptr,
        current_stream=streams.__next__,
        device=torch.device("cuda:1"),
    )
    runtime, results = driver.DriverRuntime(on_second_gpu), []
    y, p = torch.tensor([1.0, 2, 4, 7, 11]), torch.tensor([2.0, 1, 5, 5, 12])

    def score():
        results.append((float(run_with(runtime, lambda: xm.r2_score(y, p))), list(fake.contexts)))

    score()
    thread = threading.Thread(target=score)
    thread.start()
    thread.join()
    assert results == [(pytest.approx(29 / 33), [])] * 2
    assert fake.launches == [("context 1", 7), ("context 1", 8)]


@pytest.mark.parametrize("missing", ["module", "library"])
def test_a_cuda_engine_that_cannot_start_warns_once(monkeypatch, missing):
    def unavailable(flags):
        raise RuntimeError("libcuda.so.1 was not found")

    if missing == "module":
        monkeypatch.setitem(sys.modules, driver.__name__, None)
    else:
        monkeypatch.setattr(FakeDriver, "cuInit", staticmethod(unavailable))
        monkeypatch.setattr(driver, "driver", FakeDriver())
    backend = type(backend_of(torch.ones(1)))(torch.device("cuda:0"))
    with pytest.warns(RuntimeWarning, match="cuda engine cannot start.*(libcuda|driver)"):
        assert choice.choose_engine(backend, []).name == "portable"
    assert choice.choose_engine(backend, []).name == "portable"
