"""What only a real device can show: streams, threads, graphs, waits and very large inputs."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
import torch
from references import POINTWISE

import xpmetrics as xm

T, P = [1.0, 2, 4, 7, 11], [2.0, 1, 5, 5, 12]
R2 = pytest.approx(29 / 33)


def on_gpu(values, device="cuda"):
    return torch.tensor(values, device=device)


@pytest.mark.parametrize("convert", [on_gpu, cupy.asarray])
def test_the_fused_engine_serves_from_a_new_thread(convert):
    y, p = convert(T), convert(P)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(xm.engine_for, y, p).result() == "cuda"
        assert float(pool.submit(xm.r2_score, y, p).result()) == R2


@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_results_stay_on_the_inputs_device(index):
    score = xm.r2_score(on_gpu(T, f"cuda:{index}"), P)
    assert (score.device.index, float(score), torch.cuda.current_device()) == (index, R2, 0)
    with cupy.cuda.Device(index):
        y = cupy.asarray(T)
    score = xm.r2_score(y, P)
    assert (score.device.id, float(score)) == (index, R2)


def test_torch_kernels_queue_behind_the_current_stream():
    y, p, late = on_gpu(T), on_gpu([0.0] * 5), on_gpu(P)
    xm.r2_score(y, p)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        p.copy_(late)
        assert float(xm.r2_score(y, p)) == R2


def test_cupy_updates_can_be_captured_and_replayed():
    y, p, running = cupy.asarray(T), cupy.asarray(P), xm.Accumulator(["mse"])
    running.update(y, p)
    running.reset()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        running.update(y, p)
        graph = stream.end_capture()
        graph.launch()
        p[...] = y
        graph.launch()
        assert float(running.compute()["mse"]) == pytest.approx(0.8)


@pytest.mark.parametrize("grouped", [False, True])
def test_no_metric_waits_for_the_device(grouped):
    y, p, w = torch.rand(3, 4096, device="cuda") + 0.5
    options = {"groups": (y * 4).long(), "n_groups": 7} if grouped else {}
    catalogue = {row.key: row.metric for row in POINTWISE if "y_train" not in row.parameters}
    expected = xm.evaluate(y, p, catalogue, sample_weight=w, **options).to_python()
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = xm.evaluate(y, p, catalogue, sample_weight=w, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_equal(scores.to_python(), expected)


def test_more_than_2_to_the_31_elements():
    y = torch.zeros(2**31 + 5, dtype=torch.int8, device="cuda")
    y[-1] = 100
    zeros = y[:1].expand(y.shape)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert float(xm.mean_absolute_error(y, zeros)) == 100 / len(y)
    assert torch.cuda.max_memory_allocated() - before < 16 * 2**20


def test_subnormal_float32_values_count_in_cupy():
    y = cupy.asarray(np.array(T, "f4") * np.float32(2.0**-140))
    p = cupy.asarray(np.array(P, "f4") * np.float32(2.0**-140))
    assert float(xm.r2_score(y, p)) == R2


def test_two_libraries_or_devices_are_refused_by_name():
    with pytest.raises(ValueError, match=r"torch on cuda:0.*CuPy"):
        xm.r2_score(on_gpu(T), cupy.asarray(P))
    with pytest.raises(ValueError, match=r"cuda:0.*cpu"):
        xm.r2_score(on_gpu(T), torch.tensor(P))
