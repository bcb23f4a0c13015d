"""The settings of a run, and the kinds of row in its tables."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

import xpmetrics as xm
from benchmarks import timing
from benchmarks.data import FIVE, held_as, pair
from benchmarks.report import digits, duration
from tests.references import BY_KEY

QUICK_SIZE = 600


@dataclass(frozen=True)
class Run:
    device: str
    quick: bool

    @property
    def on_gpu(self):
        return self.device == "cuda"

    @property
    def home(self):
        """The library of our inputs, where a target names none."""
        return "torch" if self.on_gpu else "numpy"

    def size(self, full, quick=QUICK_SIZE):
        return min(full, quick) if self.quick else full

    def pair(self, shape, dtype="float32", **options):
        return pair(shape, dtype, self.device, **options)

    def call(self, function, y, p, container=None, **options):
        return partial(function, *(held_as(container or self.home, a) for a in (y, p)), **options)

    def race(self, ours, *steps, **options):
        return timing.race(ours, steps, timing.QUICK if self.quick else timing.FULL, **options)


class Row(NamedTuple):
    case: str
    ours: str
    reference: str
    ratio: str
    target: str
    verdict: str


HEADER = Row._fields
five = partial(xm.evaluate, metrics=list(FIVE))
FIVE_ROWS = {short: BY_KEY[name] for short, name in FIVE.items()}


def five_values(scores):
    return [scores[short] for short in FIVE]


def verdict(met):
    return "met" if met else "**missed**"


def faster(case, outcome, times):
    target = f"≥ {times}x"
    if not outcome.counts:
        return Row(case, duration(outcome.ours), "no peer agrees", "", target, "**not compared**")
    reference = f"{duration(outcome.rival_seconds)} ({outcome.rival})"
    ratio = f"{digits(outcome.ratio)}x"
    met = verdict(outcome.ratio >= times)
    return Row(case, duration(outcome.ours), reference, ratio, target, met)


def within(case, ours, reference, name, times):
    ratio = ours / reference
    shown = duration(ours), f"{duration(reference)} ({name})", f"{digits(ratio)}x as long"
    return Row(case, *shown, f"≤ {times}x", verdict(ratio <= times))


def under(case, value, limit, show=duration):
    return Row(case, show(value), "", "", f"< {show(limit)}", verdict(value < limit))


def megabytes(value):
    return f"{value:,.1f} MB"


def never_waits(case, call):
    call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
        waits = False
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        waits = True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return Row(case, "waits" if waits else "no wait", "", "", "no wait", verdict(not waits))
