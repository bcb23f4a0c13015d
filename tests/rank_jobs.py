"""What each process of test_ranks.py does. It reports in a file, and the test judges."""

import datetime
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import xpmetrics as xm
import xpmetrics.torch

_rng = np.random.default_rng(0)
Y = 1e6 + _rng.normal(size=(13, 2))
P = Y + _rng.normal(0.2, 0.5, Y.shape)


def reduce(rank, folder):
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    y, p = torch.tensor(Y), torch.tensor(P)

    def fed(metrics="r2", y=y, p=p):
        acc = xm.Accumulator(metrics, multioutput="raw_values")
        if rows := [None, slice(0, 4), slice(4, None)][rank]:
            acc.update(y[rows], p[rows])
        return acc

    def pooled(acc, group=None):
        try:
            return xpmetrics.torch.all_reduce(acc, group).compute().to_python()
        except ValueError as error:
            return str(error)

    acc = fed()
    report = {
        "uneven": pooled(acc),
        "again": pooled(acc),
        "own": acc.compute().to_python(),
        "numpy": pooled(fed("r2", Y, P)),
        "samples": pooled(fed(["r2", "medae"])),
        "empty": pooled(xm.Accumulator("r2")),
        "subgroup": pooled(acc, distributed.new_group([0, 1])),
        "other metrics": pooled(fed("mae" if rank == 2 else "r2")),
        "other shapes": pooled(fed("r2", y[:, :rank], p[:, :rank])),
    }
    with torch.inference_mode():
        report["inference"] = pooled(fed())

    acc, seen = xm.Accumulator("r2", multioutput="raw_values"), 0
    data = TensorDataset(y, p)
    for truth, prediction in DataLoader(data, batch_size=2, sampler=DistributedSampler(data)):
        places = (seen + torch.arange(len(truth))) * distributed.get_world_size() + rank
        acc.update(truth, prediction, where=places < len(data))
        seen += len(truth)
    report["sampler"] = pooled(acc)
    report["has torchmetrics"] = "torchmetrics" in sys.modules
    distributed.destroy_process_group()
    return report


def train(rank, folder):
    import lightning

    report = {"epochs": []}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.r2, self.val_r2 = xpmetrics.torch.Metric("r2"), xpmetrics.torch.Metric("r2")
            self.running = xpmetrics.torch.Metric("minkowski_distance", p=1)
            self.running.persistent(True)

        def training_step(self, batch):
            y, p = batch
            self.r2(y_true=y, y_pred=p)
            self.running.update(y_true=y, y_pred=p)
            self.log("r2", self.r2, on_step=True, on_epoch=True)
            return xm.mean_squared_error(y, p * self.weight)

        def validation_step(self, batch):
            self.val_r2.update(y_true=batch[0], y_pred=batch[1])
            self.log("val_r2", self.val_r2)

        def on_train_epoch_end(self):
            logged = self.trainer.callback_metrics
            report["epochs"].append(logged["r2_epoch"].item())
            report["validation"] = logged["val_r2"].item()
            report["last step"] = logged["r2_step"].item()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    def fit(epochs, **resume):
        data = TensorDataset(torch.tensor(Y[:12]), torch.tensor(P[:12]))
        loader = DataLoader(data, batch_size=2, sampler=list(range(rank, 12, 2)))
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
        )
        trainer.fit(Model(), loader, loader, **resume)
        return trainer

    checkpoint = folder / "last.ckpt"
    fit(2).save_checkpoint(checkpoint)
    resumed = fit(3, ckpt_path=checkpoint, weights_only=True)
    report["running"] = resumed.lightning_module.running.compute().item()
    return report


if __name__ == "__main__":
    job, folder, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
    report = {"reduce": reduce, "train": train}[job](rank, folder)
    (folder / f"{rank}.json").write_text(json.dumps(report))
