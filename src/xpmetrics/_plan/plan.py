"""Arranges expressions into the fewest passes over the data, with order steps between them."""

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from xpmetrics._plan.graph import (
    STATISTICS,
    STEPS,
    Expr,
    apply,
    interpret,
    variable,
    walk,
    where,
)
from xpmetrics._plan.scan import EVERY_SAMPLE, Sampling, Scan, make_scan

Y_TRUE = variable("y_true", per_sample=True)
Y_PRED = variable("y_pred", per_sample=True)
SAMPLE_WEIGHT = variable("sample_weight", per_sample=True)
MASK = variable("where", per_sample=True, boolean=True)


class Stage(NamedTuple):
    scan: Scan
    steps: tuple[Expr, ...]  # run after the scan, on what it stored


class Plan(NamedTuple):
    """The last scan yields the outputs: summaries as its scores, the rest as its stores."""

    stages: tuple[Stage, ...]
    sampling: Sampling

    @property
    def outputs(self) -> tuple[Expr, ...]:
        last = self.stages[-1].scan
        return *last.scores, *last.stores


def make_sampling(data: Sequence[Expr], *, weighted: bool, masked: bool, omit: bool) -> Sampling:
    """A negative weight becomes NaN, which spoils the total weight and with it every score."""
    conditions = [MASK] * masked + [~apply("isnan", column) for column in data if omit]
    if weighted:
        conditions.append(SAMPLE_WEIGHT != 0)
    if not conditions:
        return EVERY_SAMPLE
    keep = conditions[0]
    for condition in conditions[1:]:
        keep &= condition
    if not weighted:
        return Sampling(keep, where(keep, 1, 0))
    weight = where(SAMPLE_WEIGHT < 0, math.nan, SAMPLE_WEIGHT)
    return Sampling(keep, weight if len(conditions) == 1 else where(keep, weight, 0))


def passes_before(outputs: Sequence[Expr]) -> dict[Expr, int]:
    """For every expression, how many stages must finish before it can be evaluated."""
    depth: dict[Expr, int] = {}
    for current in walk(outputs):
        below = max((depth[arg] for arg in current.args), default=0)
        depth[current] = below + (current.op in STATISTICS or current.op in STEPS)
    return depth


def step_inputs(step: Expr, sampling: Sampling) -> list[Expr]:
    return [*step.args, sampling.weight]


def make_plan(
    outputs: Sequence[Expr],
    sampling: Sampling,
    inputs_of: Callable[[Expr, Sampling], list[Expr]] = step_inputs,
    copied: Container[Expr] = (),
) -> Plan:
    """A scan stores what its steps read and lack, and the columns that they want `copied`."""
    depth = passes_before(outputs)
    statistics = [e for e in depth if e.op in STATISTICS]
    steps = [e for e in depth if e.op in STEPS]
    # A scan can finish its own statistics, but steps and samples see them one stage later.
    late = [*steps, *(output for output in outputs if output.per_sample)]
    last = max([1, *(depth[e] for e in statistics), *(depth[e] + 1 for e in late)])

    stages = []
    for level in range(1, last + 1):

        def is_known(e: Expr, level: int = level) -> bool:
            gathered = e.op in STATISTICS or e.op in STEPS
            return e.op == "variable" or (gathered and depth.get(e, level) < level)

        gather = [e for e in statistics if depth[e] == level]
        follow = tuple(e for e in steps if depth[e] == level)
        if level == last:
            writes = list(outputs)
        else:
            inputs = [e for step in follow for e in inputs_of(step, sampling) if e.op != "constant"]
            unknown = (e for e in inputs if e in copied or not is_known(e))
            writes = list(dict.fromkeys([*gather, *unknown]))
        stores = [e for e in writes if e.per_sample]
        scores = [e for e in writes if not e.per_sample]
        stages.append(Stage(make_scan(sampling, gather, stores, scores, is_known), follow))
    return Plan(tuple(stages), sampling)


def passes_on_nan(score: Expr, column: Expr) -> bool:
    """Whether one kept NaN in `column` is certain to make `score` NaN."""

    def fate(current: Expr, args: list[object]) -> object:
        spoiled = "nan" in args
        match current.op:
            case "less" | "less_equal" | "equal":
                return False if spoiled else None
            case "not_equal" | "isnan":
                return True if spoiled else None
            case "where" if args[0] is not None:
                return args[1] if args[0] else args[2]
            case "where":
                return "nan" if args[1] == args[2] == "nan" else None
            case op if op in STEPS or op in ("pivot", "pow", "copysign") or current.boolean:
                return None
        return "nan" if spoiled else None

    known: dict[Expr, object] = {column: "nan"}
    return interpret([score], known, fate)[0] == "nan"
