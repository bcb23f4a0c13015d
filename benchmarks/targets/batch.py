"""Many models, groups, resamples and Dask."""

import importlib
from functools import partial

import xpmetrics as xm
from benchmarks import rivals
from benchmarks.data import FIVE, group_codes, held_as, installed
from benchmarks.handwritten import EXPRESSIONS, Columns
from benchmarks.targets.rows import FIVE_ROWS, faster, five, five_values
from benchmarks.timing import Step

R2 = FIVE_ROWS["r2"]


def models(run):
    """R2 of many models against one target."""
    y, p = run.pair(run.size(100_000), models=run.size(1000, 10))
    container = "cupy" if run.on_gpu and installed("cupy") else run.home
    y, p = held_as(container, y), held_as(container, p)

    def expression():
        return 1 - ((p - y) ** 2).sum(1) / ((y - y.mean()) ** 2).sum()

    if run.on_gpu:
        theirs, times = {f"hand-written {container}": expression}, 5
    else:
        score = rivals.peer_of(R2.name, "scikit-learn").function
        theirs, times = {"scikit-learn in a loop": lambda: [score(y, row) for row in p]}, 10
    outcome = run.race(partial(xm.r2_score, y, p, axis=-1), Step(theirs))
    yield faster(f"{len(p)} models x {len(y):,} samples", outcome, times)


def groups(run):
    """R2 in unsorted groups, against `bincount` or `index_add_`."""
    n, n_groups = run.size(2**24), run.size(1000, 10)
    y, p = run.pair(n)
    codes = group_codes(n, n_groups, run.device)
    ours = run.call(xm.r2_score, y, p, groups=held_as(run.home, codes), n_groups=n_groups)
    written = rivals.grouping(R2, y, p, codes, n_groups).rivals
    name = "hand-written torch" if run.on_gpu else "hand-written NumPy"
    outcome = run.race(ours, Step({name: written[name]}))
    yield faster(f"{n_groups} groups, n = {n:,}", outcome, 4 if run.on_gpu else 2)


def bootstrap(run):
    """The percentile bootstrap of R2."""
    n, n_resamples = run.size(100_000), run.size(1000)
    y, p = run.pair(n)
    ours = run.call(partial(xm.bootstrap, "r2"), y, p, n_resamples=n_resamples, rng=0)
    step = rivals.resampling(R2, y, p, n_resamples)
    if not run.on_gpu:
        step = Step({"scipy": rivals.scipy_bootstrap(R2, y, p, n_resamples)}, {}, step.expected)
    outcome = run.race(ours, step, tolerance=rivals.resampling_tolerance(n_resamples))
    yield faster(f"{n_resamples} resamples of n = {n:,}", outcome, 2)


def dask(run):
    """Five metrics of chunks in memory, on the threaded scheduler."""
    array = importlib.import_module("dask.array")
    n, container = run.size(2**26), "cupy" if run.on_gpu else "numpy"
    y, p = (
        array.from_array(held_as(container, values), chunks=n // 16, name=False, asarray=False)
        for values in run.pair(n)
    )

    def ours():
        return array.compute(*five_values(five(y, p)))

    def theirs():
        return array.compute(*(EXPRESSIONS[name](Columns(y, p)) for name in FIVE.values()))

    outcome = run.race(ours, Step({"hand-written dask.array": theirs}))
    yield faster(f"five, n = {n:,} in 16 {container} chunks", outcome, 3)
