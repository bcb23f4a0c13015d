"""Metrics in a training loop."""

from functools import partial

import numpy as np
import torch

import xpmetrics as xm
from benchmarks import rivals
from benchmarks.data import FIVE, held_as
from benchmarks.handwritten import EXPRESSIONS, Columns
from benchmarks.memory import can_measure, extra_megabytes
from benchmarks.targets.rows import (
    FIVE_ROWS,
    faster,
    five_values,
    megabytes,
    never_waits,
    under,
    within,
)
from benchmarks.timing import Step, on_host


def streaming(run):
    """An `Accumulator` of five metrics."""
    n = 4096 if run.on_gpu else 256
    y, p = run.pair(n)
    accumulator = xm.Accumulator(list(FIVE))
    update, call = partial(accumulator.update, y, p), partial(accumulator, y, p)
    outcome = run.race(update, rivals.five_updates(y, p))
    yield faster(f"update, batch of {n}", outcome, 40 if run.on_gpu else 10)
    if run.on_gpu:
        collection = rivals.five_in_a_collection(y)
        theirs = {"torchmetrics call": lambda: five_values(collection(p, y))}
        yield faster(f"call, batch of {n}", run.race(call, Step(theirs, expected=five_values)), 100)
        yield never_waits("update", update)
        yield never_waits("call", call)
        yield training_step(run, n)
    yield from many_updates(run, n)


def training_step(run, n, width=1024):
    layers = [m for _ in range(3) for m in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1)).to(run.device)
    optimizer = torch.optim.Adam(model.parameters())
    features, y = torch.randn(n, width, device=run.device), run.pair(n)[0]

    def steps(accumulator=None):
        for _ in range(run.size(20, 1)):
            with torch.autocast(run.device, torch.bfloat16):
                p = model(features)[:, 0].float()
            torch.nn.functional.mse_loss(p, y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if accumulator is not None:
                accumulator.update(y, p)

    outcome = run.race(
        partial(steps, xm.Accumulator(list(FIVE))), Step({"steps": steps}, expected=None)
    )
    case = "20 training steps, an update in each"
    return within(case, outcome.ours, outcome.rival_seconds, "no metrics", 1.03)


def many_updates(run, n, distinct=100):
    """The batches repeat, so one round of them, in long double, gives the answer."""
    y, p = (values + 1000 for values in run.pair((distinct, n), "float64"))
    batches = list(zip(held_as(run.home, y), held_as(run.home, p), strict=True))
    accumulator = xm.Accumulator(list(FIVE))

    def feed(rounds):
        for _ in range(rounds):
            for batch in batches:
                accumulator.update(*batch)

    feed(1)
    rounds = run.size(100_000) // distinct
    case = f"{rounds * distinct:,} updates"
    if can_measure(run.device):
        growth = extra_megabytes(partial(feed, rounds), run.device)
        yield under(f"{case}: memory gained", growth, 1, megabytes)
    else:
        feed(rounds)
    y, p = (on_host(values).ravel().astype(np.longdouble) for values in (y, p))
    samples = Columns(y, p)
    exact = np.array([EXPRESSIONS[name](samples) for name in FIVE.values()])
    error = abs(on_host(five_values(accumulator.compute())) / exact - 1).max()
    yield under(f"{case}: relative error", float(error), 1e-10, "{:.0e}".format)


def gradients(run):
    """Forward and backward of a metric used as a loss."""
    for n in dict.fromkeys(map(run.size, (4096 if run.on_gpu else 256, 2**24))):
        y, p = run.pair(n)
        p.requires_grad_()
        for short in ("r2", "mse"):
            row = FIVE_ROWS[short]
            ours = rivals.gradient(row.metric, y, p)
            yield faster(
                f"{short}, n = {n:,}", run.race(ours, rivals.differentiating(row, y, p)), 1
            )
