"""The core metrics against their peers and the floor."""

import dataclasses
from operator import itemgetter

import xpmetrics as xm
from benchmarks import rivals
from benchmarks.data import held_as, installed, uniform
from benchmarks.floor import floor_of
from benchmarks.targets.rows import (
    FIVE_ROWS,
    faster,
    five,
    never_waits,
    within,
)

# The shape of the target, the number of models that share it, and the sample axis.
CPU_SHAPES = [((6_666_667, 3), None, 0), ((19_531, 1024), None, 0), ((1000, 20_000), None, 0),
              ((1000, 20_000), None, -1)]  # fmt: skip
GPU_SHAPES = [((2**20 + 3,), None, 0), ((2**24,), None, 0), ((2**23, 8), None, 0),
              ((2**24, 3), None, 0), ((2**16, 1024), None, 0), ((64, 2**20), None, 0),
              ((2**20, 64), None, -1), ((100_000,), 1000, -1)]  # fmt: skip


def containers(run):
    if run.on_gpu:
        return ["torch", "cupy"] if installed("cupy") else ["torch"]
    return ["numpy", "torch"]


def small(run):
    """One small call, where the overhead decides."""
    n, times = (4096, 2) if run.on_gpu else (100, 3)
    y, p = run.pair(n, "float32" if run.on_gpu else "float64")
    for container in containers(run):
        for short, row in FIVE_ROWS.items():
            outcome = run.race(run.call(row.metric, y, p, container), rivals.scoring(row, y, p))
            yield faster(f"{short}, n = {n}, {container}", outcome, times)
    if run.on_gpu:
        yield faster(
            f"five, n = {n}", run.race(run.call(five, y, p), rivals.five_updates(y, p)), 25
        )
        yield never_waits(f"five, n = {n}", run.call(five, y, p))


def large(run):
    """Large inputs. "Five" is EVS, R2, MSE, MAE and Pearson's r in one `evaluate`."""
    if run.on_gpu:
        for container in containers(run):
            yield near_floor(run, (2**28,), None, 0, 1.1, container=container)
        for layout in GPU_SHAPES:
            for container in containers(run):
                yield near_floor(run, *layout, 1.3, container=container)
            yield near_floor(run, *layout, 1.3, weighted=True)
        return
    for dtype in ("float32", "float64"):
        yield from against_peers(run, run.size(20_000_000), dtype)
        for layout in CPU_SHAPES:
            yield near_floor(run, *layout, 1.5, dtype=dtype)


def against_peers(run, n, dtype):
    y, p = run.pair(n, dtype)
    each = [
        dataclasses.replace(
            rivals.only(row, y, p, "scikit-learn", "scipy"), expected=itemgetter(key)
        )
        for key, row in FIVE_ROWS.items()
    ]
    evs = FIVE_ROWS["evs"]
    jobs = {"evs": (evs.metric, [rivals.scoring(evs, y, p)], 10), "five": (five, each, 40)}
    for name, (function, steps, times) in jobs.items():
        case = f"{name}, n = {n:,}, {dtype}"
        outcome = run.race(run.call(function, y, p), *steps, floor=floor_of(y, p))
        yield faster(case, outcome, times)
        yield within(case, outcome.ours, outcome.floor, "floor", 1.25)


def near_floor(run, shape, models, axis, times, dtype="float32", container=None, weighted=False):
    container, shape = container or run.home, tuple(run.size(n, 40) for n in shape)
    y, p = run.pair(shape, dtype, models=models)
    weight = uniform(p.shape, 0, 1, dtype, run.device) if weighted else None
    ours = run.call(five, y, p, container, axis=axis, sample_weight=held_as(container, weight))
    outcome = run.race(ours, floor=floor_of(y, p, weight))
    case = f"five, {tuple(p.shape)}, axis {axis}, {dtype}, {container}{', weighted' * weighted}"
    return within(case, outcome.ours, outcome.floor, "floor", times)


def portable(run):
    """The portable engine against torchmetrics, on the same float32 tensors."""
    for n in dict.fromkeys(map(run.size, (4096, 2**24))):
        y, p = run.pair(n)
        for short, row in FIVE_ROWS.items():
            with xm.use_engine("portable"):
                ours = run.call(row.metric, y, p, "torch")
                outcome = run.race(ours, rivals.only(row, y, p, "torchmetrics"))
            yield faster(f"{short}, n = {n:,}", outcome, 1)
