"""The whole catalogue."""

from functools import partial

import xpmetrics as xm
from benchmarks import rivals
from benchmarks.report import duration
from benchmarks.targets.rows import Row, faster, verdict, within
from benchmarks.timing import Step, timed
from tests.references import BY_KEY, POINTWISE, REFERENCES

TIMES = 2
TRANSCENDENTAL = "log", "arctangent", "deviance", "minkowski"


def sizes(run):
    return [run.size(n) for n in ((4096, 2**24) if run.on_gpu else (1000, 10_000_000))]


def header(run):
    columns = ((f"ours, n = {n:,}", "fastest peer", "ratio") for n in sizes(run))
    return ["metric", *(title for titles in columns for title in titles), f"≥ {TIMES}x"]


def metrics(run):
    """Every metric against its fastest peer, in float64 on a CPU and float32 on a GPU."""
    dtype = "float32" if run.on_gpu else "float64"
    plain = [run.pair(n, dtype) for n in sizes(run)]
    for row in REFERENCES[:: 8 if run.quick else 1]:
        data = (run.pair(n, dtype, members=row.members) for n in sizes(run))
        yield compact_row(run, row.key, row, data if row.members else plain)
    tied = ([(values * 10).round() for values in pair] for pair in plain)
    yield compact_row(run, "spearman_correlation, heavy ties", BY_KEY["spearman_correlation"], tied)


def compact_row(run, case, row, data):
    outcomes = [run.race(run.call(row.metric, y, p), rivals.scoring(row, y, p)) for y, p in data]
    results = [faster(case, outcome, TIMES) for outcome in outcomes]
    cells = (cell for result in results for cell in (result.ours, result.reference, result.ratio))
    return [case, *cells, min(result.verdict for result in results)]  # "met" sorts last


def together(run):
    """Many metrics in one `evaluate`."""
    y, p = run.pair(n := sizes(run)[1])
    simple = {
        row.key: row.metric
        for row in POINTWISE
        if rivals.is_one_pass(row) and not any(word in row.name for word in TRANSCENDENTAL)
    }
    alone = Step({"R2": run.call(xm.r2_score, y, p)}, expected=None)
    outcome = run.race(run.call(partial(xm.evaluate, metrics=simple), y, p), alone)
    case = f"{len(simple)} one-pass metrics, n = {n:,}, float32"
    yield within(case, outcome.ours, outcome.rival_seconds, "R2 alone", 4)

    everything = {row.key: row.metric for row in POINTWISE[:: 8 if run.quick else 1]}
    y, p = run.pair(sizes(run)[0])
    _, seconds = timed(run.call(partial(xm.evaluate, metrics=everything), y, p))
    engine = xm.engine_for(y, p)
    case = f"{len(everything)} metrics in one plan, first call"
    yield Row(
        case, f"{duration(seconds)}, {engine}", "", "", "fused", verdict(engine == run.device)
    )
