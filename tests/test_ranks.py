"""`all_reduce` and `Metric`, in real processes that talk through gloo on loopback."""

import copy
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rank_jobs
import sklearn.metrics
import torch
import torchmetrics
from rank_jobs import P, Y

import xpmetrics as xm
from xpmetrics.torch import Metric, all_reduce

T5, P5 = torch.tensor([1.0, 2, 4, 7, 11]), torch.tensor([2.0, 1, 5, 5, 12])


def run_ranks(job, count, folder):
    """Start the ranks as torchrun does, and return what each reports."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "WORLD_SIZE": str(count),
    }
    command = [sys.executable, rank_jobs.__file__, job, folder]
    ranks = [
        subprocess.Popen(command, env=shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        for rank in range(count)
    ]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(count)]


@pytest.fixture(scope="module")
def reduced(tmp_path_factory):
    return run_ranks("reduce", 3, tmp_path_factory.mktemp("reduce"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run_ranks("train", 2, tmp_path_factory.mktemp("train"))


def r2(rows):
    scores = sklearn.metrics.r2_score(Y[rows], P[rows], multioutput="raw_values")
    return pytest.approx(scores, abs=1e-10)


@pytest.mark.parametrize("case", ["uneven", "again", "inference", "numpy", "samples", "sampler"])
def test_every_rank_gets_the_same_bits_of_the_whole_score(reduced, case):
    assert reduced[0][case]["r2"] == r2(np.s_[:])
    assert reduced[0][case] == reduced[1][case] == reduced[2][case]


def test_a_median_is_taken_over_all_ranks(reduced):
    assert reduced[0]["samples"]["medae"] == pytest.approx(np.median(abs(P - Y), axis=0))


def test_each_rank_keeps_its_own_state(reduced):
    assert np.isnan(reduced[0]["own"]["r2"]).all()
    assert [rank["own"]["r2"] for rank in reduced[1:]] == [r2(np.s_[:4]), r2(np.s_[4:])]


def test_no_rank_has_data(reduced):
    assert all(np.isnan(rank["empty"]["r2"]) for rank in reduced)


def test_all_reduce_does_not_import_torchmetrics(reduced):
    assert not any(rank["has torchmetrics"] for rank in reduced)


def test_a_subgroup(reduced):
    assert [rank["subgroup"]["r2"] for rank in reduced[:2]] == [r2(np.s_[:4])] * 2
    assert "not in group" in reduced[2]["subgroup"]


def test_ranks_that_disagree_all_raise(reduced):
    assert all("mean_absolute_error" in rank["other metrics"] for rank in reduced)
    assert all("outputs have shape" in rank["other shapes"] for rank in reduced)


def test_lightning_logs_the_score_of_the_epoch(trained):
    expected = sklearn.metrics.r2_score(Y[:12], P[:12])
    for rank in trained:
        assert rank["epochs"] == pytest.approx([expected] * 3, abs=1e-10)
        assert rank["validation"] == pytest.approx(expected, abs=1e-10)
    assert trained[0]["last step"] == pytest.approx(sklearn.metrics.r2_score(Y[8:12:2], P[8:12:2]))


def test_a_resumed_run_counts_each_earlier_sample_once(trained):
    """The running sum covers two epochs before the checkpoint and one after it."""
    expected = 3 * abs(P - Y)[:12].sum() / 2
    assert [rank["running"] for rank in trained] == pytest.approx([expected] * 2)


def test_without_a_process_group_all_reduce_copies():
    acc = xm.Accumulator("mse")
    acc.update(T5[:3], P5[:3])
    whole = all_reduce(acc)
    whole.update(T5[3:], P5[3:])
    assert (acc.compute()["mse"], whole.compute()["mse"]) == (1, torch.tensor(1.6))
    with pytest.raises(TypeError, match="needs an Accumulator"):
        all_reduce(Metric("mse"))


def test_inputs_are_keyword_only():
    metric = Metric("r2")
    for take in (metric, metric.update):
        with pytest.raises(TypeError, match="positional"):
            take(P5, T5)


@pytest.mark.parametrize("cast", ["half", "bfloat16", "float"])
def test_casting_the_model_leaves_the_state_alone(cast):
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(1, 1), "r2": Metric("r2")})
    y, p = T5.double() + 1e9, P5.double() + 1e9
    model.r2.update(y_true=y[:3], y_pred=p[:3])
    getattr(model, cast)().r2.update(y_true=y[3:], y_pred=p[3:])
    assert model.r2.compute().item() == pytest.approx(29 / 33, abs=1e-12)


def test_a_collection_with_torchmetrics_own_habits():
    metrics = {"r2": Metric("r2"), "mse": Metric("mse"), "many": Metric(["mae", "max_error"])}
    collection = torchmetrics.MetricCollection(metrics).clone(prefix="val_")
    collection.update(y_true=T5 * 9, y_pred=P5)
    collection.reset()
    assert collection(y_true=T5[:3], y_pred=P5[:3])["val_mse"] == 1
    collection.update(y_true=T5[3:], y_pred=P5[3:])
    found = {name: score.item() for name, score in collection.compute().items()}
    expected = {"val_r2": 29 / 33, "val_mse": 1.6, "val_mae": 1.2, "val_max_error": 2}
    assert found == pytest.approx(expected)
    assert [metric.higher_is_better for metric in metrics.values()] == [True, False, None]


def test_state_is_saved_on_request_and_merges():
    first, second = Metric("mse"), Metric("mse")
    rest = copy.deepcopy(first)
    first.update(y_true=T5[:3], y_pred=P5[:3])
    rest.update(y_true=T5[3:], y_pred=P5[3:])
    assert not first.state_dict()
    first.persistent(True)
    second.load_state_dict(first.state_dict())
    second.merge_state(rest)
    assert second.compute().item() == pytest.approx(1.6)
