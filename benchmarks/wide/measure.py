"""Measure one case, at its drawn size or as near to it as the rivals can manage."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import NamedTuple

import torch

from benchmarks import rivals, timing
from benchmarks.floor import floor_of
from benchmarks.wide.cases import RESAMPLES
from benchmarks.wide.contests import CONTESTS, make_inputs

FIRST_SIZE, GROWTH = 3000, 8
RIVAL_SECONDS = 1
OVERHEAD_SECONDS = 0.02  # a shorter call says little about a larger one
LARGE = 10_000_000


class Result(NamedTuple):
    case: str
    interface: str
    size: int
    ours: float | None = None
    rival: str | None = None
    rival_seconds: float | None = None
    ratio: float | None = None
    floor_ratio: float | None = None  # ours over the floor, for large one-pass cases
    note: str = ""


def waiting_for_jax(call):
    wait = importlib.import_module("jax").block_until_ready

    def finished():
        result = call()
        wait(list(result.values()) if isinstance(result, Mapping) else result)
        return result

    return finished


def run_case(case, effort, retired):
    """`retired` has, for each step, the rivals that a smaller size showed to be out of the race."""
    torch.manual_seed(case.size)
    y, p = make_inputs(case)
    ours, steps = CONTESTS[case.interface](case, y, p)
    for index, step in enumerate(steps):
        for name in retired.get(index, ()):
            step.rivals.pop(name, None)
            step.workarounds.pop(name, None)
    resampled = case.interface == "bootstrap"
    return timing.race(
        waiting_for_jax(ours) if case.container == "jax" else ours,
        steps,
        effort,
        floor=floor_of(y, p) if has_floor(case) else None,
        tolerance=rivals.resampling_tolerance(RESAMPLES) if resampled else 1e-3,
    )


def has_floor(case):
    reads_once = case.interface not in ("groups", "bootstrap", "backward")
    plain = not case.weighted and case.missing != "where"  # weights and masks are read too
    return case.size >= LARGE and reads_once and plain and all(map(rivals.is_one_pass, case.rows))


def affordable(case, retired):
    """Climb towards the drawn size, and stop where the best rival would take too long."""
    size = FIRST_SIZE
    while size * 2 < case.size:
        outcome = run_case(dataclasses.replace(case, size=size), timing.QUICK, retired)
        if not outcome.counts:
            return dataclasses.replace(case, size=min(case.size, size * GROWTH))
        following = min(case.size, size * GROWTH)
        for index, seconds in enumerate(outcome.steps):
            limit = max(timing.HOPELESS * min(seconds.values()), OVERHEAD_SECONDS)
            slow = {name for name in seconds if seconds[name] > limit}
            retired[index] = retired.get(index, set()) | slow
        allowed = int(size * RIVAL_SECONDS / max(outcome.rival_seconds, outcome.ours))
        if allowed < following:
            return dataclasses.replace(case, size=max(size, allowed))
        size = following
    return case


def measure(case, effort):
    retired = {}
    try:
        case = affordable(case, retired)
        outcome = run_case(case, effort, retired)
    except Exception as error:  # one broken case must not cost the rest of the run
        return Result(str(case), case.interface, case.size, note=f"failed: {error!r}")
    result = Result(str(case), case.interface, case.size, outcome.ours)
    if not outcome.counts:
        others = ", ".join(outcome.disagreed)
        return result._replace(note=f"differs from {others}" if others else "no rival can run")
    faster = [name for name, time in outcome.disagreed.items() if time < outcome.rival_seconds]
    return result._replace(
        rival=outcome.rival,
        rival_seconds=outcome.rival_seconds,
        ratio=outcome.ratio,
        floor_ratio=outcome.floor and outcome.ours / outcome.floor,
        note=f"faster, with another value: {', '.join(faster)}" if faster else "",
    )
