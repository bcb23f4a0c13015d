"""Draw the cases from a seed."""

import dataclasses
import itertools
import random

import torch

import xpmetrics as xm
from benchmarks.data import installed
from benchmarks.handwritten import EXPRESSIONS
from tests.references import POINTWISE, REFERENCES, Reference

MOST_OUTPUTS, MOST_LISTED, FEWEST_ROWS = 1_000_000, 1_000_000, 6
RESAMPLES = 200
RANKABLE = {info.name for info in xm.list_metrics() if info.direction in ("higher", "lower")}


def has_peer(row, test):
    return any(map(test, row.peers))


# For each interface, the rows that it can take and that have a rival there.
INTERFACES = {
    "function": lambda row: True,
    "evaluate": lambda row: not row.members,
    "Accumulator": lambda row: True,
    "RegressionMetric": lambda row: has_peer(row, lambda peer: peer.library == "permetrics"),
    "scorer": lambda row: row.name in RANKABLE and not row.members,
    "groups": lambda row: not row.ordered and not row.counts_rows,
    "bootstrap": lambda row: not row.ordered,
    "backward": lambda row: (
        row.smooth and (row.name in EXPRESSIONS or has_peer(row, lambda peer: peer.takes_tensors))
    ),
}


@dataclasses.dataclass(frozen=True)
class Case:
    interface: str
    rows: tuple[Reference, ...]
    container: str
    device: str
    size: int  # values of y_true; for a bootstrap, over all resamples
    spread: float = 0  # the outputs or groups are `size ** spread`
    dtype: str = "float32"
    layout: str = "C"
    weighted: bool = False
    missing: str | None = None  # "where" or "omit"

    @property
    def width(self):
        widest = min(MOST_OUTPUTS, self.size // FEWEST_ROWS)
        return max(1, min(widest, round(self.size**self.spread)))

    @property
    def shape(self):
        if self.interface == "groups" or self.width == 1:
            return (self.size // (RESAMPLES if self.interface == "bootstrap" else 1),)
        return self.size // self.width, self.width

    def __str__(self):
        details = [
            " x ".join(f"{n:,}" for n in self.shape),
            f"{self.width:,} groups" if self.interface == "groups" else None,
            self.container + " on the GPU" * (self.device == "cuda"),
            self.dtype,
            None if self.layout == "C" else self.layout,
            "weights" if self.weighted else None,
            self.missing,
        ]
        names = " + ".join(row.key for row in self.rows)
        return f"{self.interface}: {names}; {', '.join(filter(None, details))}"


def homes(interface):
    """The containers and devices that an interface takes, the usual ones several times."""
    found = [("torch", "cpu")] * 3 + [("torch", "cuda")] * 4 * torch.cuda.is_available()
    if interface == "backward":
        return found
    if interface == "scorer":
        return [("numpy", "cpu")]
    found += [("numpy", "cpu")] * 5 + [("jax", "cpu")]
    found += [("cupy", "cuda")] * 3 * torch.cuda.is_available()
    if interface in ("function", "evaluate", "RegressionMetric"):
        found += [(name, "cpu") for name in ("list", "pandas", "polars")]
    return [(name, device) for name, device in found if name == "list" or installed(name)]


def draw_case(rng, interface, row, largest):
    container, device = rng.choice([home for home in homes(interface) if suits(row, *home)])
    rows = (row,)
    if interface == "evaluate":
        rows += tuple(rng.sample([r for r in POINTWISE if r is not row], rng.randint(1, 4)))
    largest = min(largest, MOST_LISTED) if container == "list" else largest
    smallest = 10 * (RESAMPLES if interface == "bootstrap" else 1)
    size = round(smallest * max(1, largest / smallest) ** rng.random())
    dtype = "float32" if container == "jax" else rng.choice(["float32", "float64"])
    case = Case(interface, rows, container, device, size, dtype=dtype)
    if interface == "groups":
        return dataclasses.replace(case, spread=rng.uniform(0.1, 0.8))
    if interface in ("bootstrap", "scorer", "backward") or row.members:
        return case
    return dataclasses.replace(case, **draw_details(rng, case))


def suits(row, container, device):
    return not (row.members and container in ("pandas", "polars"))


def draw_details(rng, case):
    details = {"spread": rng.choice([0, 0, rng.uniform(0.05, 0.3), rng.uniform(0.3, 1)])}
    if case.container in ("pandas", "polars"):
        details["spread"] = min(details["spread"], 0.3)
    if case.container in ("numpy", "torch", "cupy"):
        details["layout"] = rng.choice(["C", "C", "C", "Fortran", "strided"])
        if rng.random() < 0.25:
            half = "bfloat16" if case.container == "torch" else "float16"
            details["dtype"] = rng.choice([half, "float16", "int32", "int64"])
    if case.container == "list":
        details["dtype"] = "float64"
    if case.interface in ("function", "evaluate"):
        details["weighted"] = all(map(has_weighted_rival, case.rows)) and rng.random() < 0.35
        if not any(row.ordered for row in case.rows):  # deleting rows would join their neighbours
            omit = None if "int" in details.get("dtype", "") else "omit"
            details["missing"] = rng.choice([None, None, None, "where", omit])
    return details


def has_weighted_rival(row):
    takes_quantile = "median" in row.key or "iqr" in row.key
    by_hand = row.name in EXPRESSIONS and not takes_quantile and not row.counts_rows
    return by_hand or has_peer(row, lambda peer: peer.weighted)


def draw_cases(seed, largest):
    """An endless series. It goes through all the metrics, and the interfaces in turn."""
    rng = random.Random(seed)
    waiting = []
    for interface in itertools.cycle(INTERFACES):
        if not any(map(INTERFACES[interface], waiting)):
            waiting += rng.sample(REFERENCES, len(REFERENCES))
        row = next(filter(INTERFACES[interface], waiting))
        waiting.remove(row)
        yield draw_case(rng, interface, row, largest)
