"""Race our call against its rivals, counting only those that give the same value."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

SLOW_SECONDS = 1.5  # beside a call this long, a cold start is noise
OPENMP_SPIN_SECONDS = 0.02  # torch's workers keep their cores busy after a parallel region
HOPELESS = 2.5  # a rival this many times slower than another gets no more turns


@dataclass(frozen=True)
class Effort:
    rounds: int
    turn_seconds: float
    pause_seconds: float


FULL = Effort(3, 0.03, OPENMP_SPIN_SECONDS)
QUICK = Effort(1, 0, 0)


@dataclass
class Step:
    """One part of the job and the calls that can do it. The rivals' time adds each step's best."""

    rivals: dict[str, Callable]
    workarounds: dict[str, Callable] = field(default_factory=dict)  # used if no rival serves
    expected: Callable | None = lambda ours: ours  # None for a step that only prepares data


@dataclass
class Outcome:
    ours: float
    steps: list[dict[str, float]]  # seconds for each rival that agreed
    disagreed: dict[str, float]
    floor: float | None

    @property
    def counts(self):
        return all(self.steps)

    @property
    def rival(self):
        return " + ".join(dict.fromkeys(min(step, key=step.get) for step in self.steps))

    @property
    def rival_seconds(self):
        return sum(min(step.values()) for step in self.steps)

    @property
    def ratio(self):
        return self.rival_seconds / self.ours


def finish_device_work():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # the whole device, so CuPy's work too


def timed(call, count=1):
    """The last result, and the seconds per call."""
    finish_device_work()
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    finish_device_work()
    return result, (time.perf_counter() - start) / count


def take_turn(call, best, effort):
    """The new best time. A turn has several batches, so that a call finds its own workers awake."""
    time.sleep(effort.pause_seconds)
    deadline = time.perf_counter() + effort.turn_seconds
    while True:
        best = min(best, timed(call, math.ceil(effort.turn_seconds / 8 / best) or 1)[1])
        if time.perf_counter() >= deadline:
            return best


def on_host(value):
    if isinstance(value, list | tuple):
        return np.array([on_host(item) for item in value])
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    return np.asarray(value.get() if hasattr(value, "get") else value, dtype=float)


def agree(ours, theirs, tolerance):
    """An average over outputs may stand against the raw values."""
    ours, theirs = on_host(ours), on_host(theirs)
    if ours.shape != theirs.shape:
        ours, theirs = ours.mean(), theirs.mean()
    # By norm: at a kink, rounding may flip a few of a gradient's millions of entries.
    return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours))


def qualify(step, result, tolerance, disagreed):
    """Call each rival once. Return the seconds of those that run and agree with `result`."""
    seconds = {}
    for calls in (step.rivals, step.workarounds):
        for name, call in calls.items():
            try:
                value, first = timed(call)
            except Exception:  # peers refuse shapes and dtypes with errors of every kind
                continue
            agrees = step.expected is None or agree(step.expected(result), value, tolerance)
            (seconds if agrees else disagreed)[name] = first
        if seconds:
            break
    return seconds


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@quietly()
def race(ours, steps, effort, *, floor=None, tolerance=1e-3):
    """Interleave `ours`, each step's rivals and the `floor`, and keep the minimum for each."""
    result, best = timed(ours)
    disagreed = {}
    times = [qualify(step, result, tolerance, disagreed) for step in steps]
    heats = [(step.rivals | step.workarounds, t) for step, t in zip(steps, times, strict=True)]
    floor_times = {name: timed(call)[1] for name, call in floor.reads.items()} if floor else {}
    if floor:
        heats.append((floor.reads, floor_times))
    for round_ in range(effort.rounds):
        if round_ == 0 or best < SLOW_SECONDS:  # our first call may have compiled
            best = take_turn(ours, best, effort)
        for calls, seconds in heats:
            for name in contenders(seconds, round_):
                seconds[name] = take_turn(calls[name], seconds[name], effort)
    return Outcome(
        best, times, disagreed, min(floor_times.values()) * floor.scale if floor else None
    )


def contenders(seconds, round_):
    """Who gets another turn. A short first call may be mostly warm-up, so it rules nobody out."""
    limit = HOPELESS * min(seconds.values(), default=0)
    if round_ == 0:
        limit = max(limit, SLOW_SECONDS / 6)
    return [name for name, best in seconds.items() if best <= min(limit, SLOW_SECONDS / 2**round_)]
