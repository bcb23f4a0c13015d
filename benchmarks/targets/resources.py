"""Memory, and how it and the time grow with the data."""

from functools import partial

import xpmetrics as xm
from benchmarks.data import group_codes, held_as
from benchmarks.memory import can_measure, extra_megabytes
from benchmarks.targets.rows import Row, five, megabytes, under, verdict, within

FUSED_MEGABYTES, BOOTSTRAP_MEGABYTES = 16, 256
GROWTH = 10
SLACK = 1.5  # for a sort's logarithm, and for data that no longer fits a cache


def five_in_one_column(run, n):
    return run.call(five, *run.pair(n))


def five_in_three_columns(run, n):
    return run.call(five, *run.pair((n // 3, 3)))


def r2_of_1000_models(run, n):
    return run.call(xm.r2_score, *run.pair(max(2, n // 1000), models=1000), axis=-1)


def r2_in_1000_groups(run, n):
    codes = held_as(run.home, group_codes(n, 1000, run.device))
    return run.call(xm.r2_score, *run.pair(n), groups=codes, n_groups=1000)


def median_absolute_error(run, n):
    return run.call(xm.median_absolute_error, *run.pair(n))


def peak(run, job, n):
    job(run, run.size(n // 100))()  # the compiler's own memory is not the job's
    return extra_megabytes(job(run, run.size(n)), run.device)


def title(job):
    return job.__name__.replace("_", " ")


def memory(run):
    """Peak memory beyond the inputs. On a GPU only what torch allocates is seen."""
    if not can_measure(run.device):
        return
    for job, n in [
        (five_in_one_column, 2**28 if run.on_gpu else 20_000_000),
        (five_in_three_columns, 20_000_000),
        (r2_of_1000_models, 100_000_000),
        (r2_in_1000_groups, 2**24),
    ]:
        case = f"{title(job)}, {run.size(n):,} values"
        yield under(case, peak(run, job, n), FUSED_MEGABYTES, megabytes)
    y, p = run.pair(n := run.size(100_000))
    resample = run.call(partial(xm.bootstrap, "r2"), y, p, rng=0)
    resample(n_resamples=10)
    for count in (run.size(1000, 20), run.size(10_000, 200)):
        extra = extra_megabytes(partial(resample, n_resamples=count), run.device)
        yield under(f"{count:,} resamples of n = {n:,}", extra, BOOTSTRAP_MEGABYTES, megabytes)


def scaling(run):
    """Ten times the data. Only a median may take more memory for it."""
    for engine, job, n, memory_growth in [
        ("auto", five_in_one_column, 20_000_000, 1),
        ("portable", five_in_one_column, 20_000_000, 1),
        ("auto", r2_of_1000_models, 100_000_000, 1),
        ("auto", r2_in_1000_groups, 2**24, 1),
        ("portable", r2_in_1000_groups, 2**22, 1),
        ("auto", median_absolute_error, 10_000_000, GROWTH),
    ]:
        n = run.size(n, 2000)
        with xm.use_engine(engine):
            (seconds, extra), (more_seconds, more_extra) = (
                cost(run, job(run, size)) for size in (n, GROWTH * n)
            )
        case = f"{title(job)}, {GROWTH * n:,} values, {engine.replace('auto', 'fused')}"
        yield within(f"{case}: time", more_seconds, seconds, "a tenth", round(GROWTH * SLACK))
        if extra is not None:
            limit = extra * memory_growth + FUSED_MEGABYTES
            shown = megabytes(more_extra), f"{megabytes(extra)} (a tenth)", ""
            yield Row(
                f"{case}: memory", *shown, f"< {megabytes(limit)}", verdict(more_extra < limit)
            )


def cost(run, call):
    seconds = run.race(call).ours
    return seconds, extra_megabytes(call, run.device) if can_measure(run.device) else None
