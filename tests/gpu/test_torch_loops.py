"""Training loops on a real GPU: waits, graphs, streams, gradients, compilation and NCCL."""

import contextlib
import datetime
import io
import json

import numpy as np
import pytest
import sklearn.metrics
import torch
from references import REFERENCES, make_data
from torch import distributed

import xpmetrics as xm
from xpmetrics.torch import all_reduce

FIVE = ["evs", "r2", "mse", "mae", "pearson"]
Y, P = make_data((4, 4096))  # four batches


@pytest.fixture
def batches():
    return torch.tensor(Y, device="cuda"), torch.tensor(P, device="cuda")


def r2(rows=np.s_[:]):
    return pytest.approx(sklearn.metrics.r2_score(Y[rows].ravel(), P[rows].ravel()), abs=1e-10)


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("metrics", [FIVE, ["r2", "medae"]], ids=["statistics", "samples"])
def test_nothing_in_a_loop_waits(batches, metrics):
    acc, weights = xm.Accumulator(metrics), torch.ones(4096, device="cuda")
    with no_waits():
        for _ in range(2):
            acc.reset()
            for index, (y, p) in enumerate(zip(*batches, strict=True)):
                p = p.clone().requires_grad_()
                xm.r2_score(y, p, sample_weight=weights).backward()
                (acc if index % 2 else acc.update)(y, p, where=weights > 0)
            scores = acc.compute()
        acc.state_dict()
        with pytest.raises(RuntimeError, match="synchronizing"):  # the watch is on
            scores["r2"].item()
    assert scores["r2"].item() == r2()


def test_updates_are_captured_and_replayed(batches):
    y, p = (array[0].clone() for array in batches)
    acc, graph = xm.Accumulator(FIVE), torch.cuda.CUDAGraph()
    acc(y, p)
    acc.reset()
    with torch.cuda.graph(graph):
        batch_scores = acc(y, p)

    def replay(indices):
        for index in indices:
            y.copy_(batches[0][index])
            p.copy_(batches[1][index])
            graph.replay()
            assert batch_scores["r2"].item() == r2(index)
        return acc.compute()["r2"].item()

    assert replay([0, 1]) == r2(np.s_[:2])
    halfway = acc.state_dict()
    acc.reset()
    assert replay([3]) == r2(3)
    assert xm.Accumulator(FIVE).merge(acc).compute()["r2"].item() == r2(3)
    acc.load_state_dict(halfway)
    assert replay([2, 3]) == r2()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_the_first_update_is_refused(batches):
    acc = xm.Accumulator(FIVE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="one update"):
        acc.update(*batches)


def test_a_loss_and_its_backward_are_captured(batches):
    y, p = batches[0][0].clone(), batches[1][0].clone().requires_grad_()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.autograd.grad(xm.mean_squared_error(y, p), p)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        (gradient,) = torch.autograd.grad(xm.mean_squared_error(y, p), p)
    y.copy_(batches[0][1])
    graph.replay()
    torch.testing.assert_close(gradient, 2 * (p.detach() - y) / len(y))


def test_updates_queue_behind_a_side_stream(batches):
    acc, y, p = xm.Accumulator(FIVE), batches[0][0], torch.zeros_like(batches[1][0])
    acc.update(y, p)
    acc.compute()
    acc.reset()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        p.copy_(batches[1][0])
        acc.update(y, p)
        assert acc.compute()["r2"].item() == r2(0)


@pytest.mark.parametrize("reference", REFERENCES, ids=repr)
def test_gradients_equal_those_on_the_host(reference):
    def gradients(device):
        arrays = *reference.data((300, 2)), make_data(300, 1)[0]
        y, p, w = (torch.tensor(a, device=device, requires_grad=True) for a in arrays)
        return torch.autograd.grad(reference.metric(y, p, sample_weight=w), (y, p, w))

    torch.testing.assert_close(gradients("cuda"), gradients("cpu"), check_device=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_compiled_step_under_autocast(batches):
    acc, scale = xm.Accumulator(FIVE), torch.ones((), device="cuda", requires_grad=True)

    @torch.compile(fullgraph=True)
    def step(y, p):
        with torch.autocast("cuda"):
            acc.update(y, p * scale)
            return xm.mean_squared_error(y, p * scale)

    for y, p in zip(*batches, strict=True):
        step(y, p).backward()
    assert acc.compute()["r2"].item() == r2()
    assert scale.grad.item() == pytest.approx(2 * ((P - Y) * P).mean(axis=1).sum(), rel=1e-5)


def test_a_checkpoint_moves_between_host_and_device(batches):
    acc = xm.Accumulator(FIVE)
    for index, device in enumerate(["cuda", "cpu", "cuda", "cuda"]):
        file = io.BytesIO()
        torch.save(acc.state_dict(), file)
        file.seek(0)
        acc = xm.Accumulator(FIVE)
        acc.load_state_dict(torch.load(file, weights_only=True))
        acc.update(*(array[index].to(device) for array in batches))
        assert acc.compute()["r2"].device.type == device
    assert acc.compute()["r2"].item() == r2()


def reduce_with_nccl(rank, count, folder):
    torch.cuda.set_device(rank)
    distributed.init_process_group(
        "nccl", (folder / "store").as_uri(), datetime.timedelta(seconds=120), count, rank
    )
    acc = xm.Accumulator(FIVE)
    for y, p in zip(Y[rank::count], P[rank::count], strict=True):
        acc.update(torch.tensor(y, device="cuda"), torch.tensor(p, device="cuda"))
    scores = [all_reduce(acc).compute()["r2"] for _ in range(2)]
    report = [[score.item(), score.device.index] for score in scores]
    (folder / f"{rank}.json").write_text(json.dumps(report))
    distributed.destroy_process_group()


def test_all_reduce_with_nccl_on_up_to_three_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    count = min(torch.cuda.device_count(), 3)
    torch.multiprocessing.spawn(reduce_with_nccl, (count, tmp_path), count)
    for rank in range(count):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == [[r2(), rank]] * 2
