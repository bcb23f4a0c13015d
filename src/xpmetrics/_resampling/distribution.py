"""Scores many resamples, a block at a time, in bounded memory."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy

from xpmetrics._inputs.backends import Array
from xpmetrics._resampling.draws import Rows
from xpmetrics._resampling.sample import Sample
from xpmetrics._threads import run_together, thread_limit

WORKING_BYTES = 2**27
# Indices drawn from one seed. They fit a CPU's cache, and make a GPU's launches worth their cost.
_HOST_DRAW, _DEVICE_DRAW, _PLAIN_DEVICE_DRAW = 2**18, 2**21, 3 * 2**22
_DRAWS_PER_TURN = 32  # that a thread takes between two reports of progress


def score_resamples(
    sample: Sample, scheme: Rows, total: int, generator: "numpy.random.Generator", progress: bool
) -> Array:
    """Return (metrics, resamples, ...). Neither threads nor metrics change what is drawn."""
    backend, xp = sample.backend, sample.backend.xp
    if backend.on_host and not sample.is_traced:
        draw_size = _HOST_DRAW
    else:
        draw_size = _PLAIN_DEVICE_DRAW if scheme.is_plain else _DEVICE_DRAW
    per_draw = min(total, max(1, draw_size // scheme.places))
    cost = sample.bytes_per_resample(scheme)
    per_block = min(per_draw, max(1, WORKING_BYTES // cost))
    threads = 1
    if sample.engine.name == "cpu":
        in_flight = per_block * cost + 24 * per_draw * scheme.places
        threads = max(1, min(thread_limit(), WORKING_BYTES // in_flight))
        # glibc gives each block's pages back to the system unless it has seen a larger array
        # freed. Faulting them in again doubles the time.
        numpy.empty(min(2 * in_flight, 2**24), "uint8")

    def joined(parts: Sequence[Array]) -> Array:
        return xp.concat(parts, axis=1) if len(parts) > 1 else parts[0]

    def score_draws(draws: Sequence[tuple[int, int]]) -> Array:
        with backend.quietly():
            return joined([scores for draw in draws for scores in score_draw(*draw)])

    def score_draw(seed: int, count: int) -> Iterator[Array]:
        drawn = scheme.draw(seed, count)
        for start in range(0, count, per_block):
            yield sample.resampled(scheme, drawn[start : min(start + per_block, count), :])

    draws = (
        (int(generator.integers(2**63)), min(per_draw, total - start))
        for start in range(0, total, per_draw)
    )
    parts = []
    with _progress_bar(total) if progress else contextlib.nullcontext(None) as advance:
        while turn := list(itertools.islice(draws, threads * _DRAWS_PER_TURN)):
            share = -(-len(turn) // threads)
            jobs = [
                functools.partial(
                    contextvars.copy_context().run, score_draws, turn[at : at + share]
                )
                for at in range(0, len(turn), share)
            ]
            parts += run_together(jobs)
            if advance:
                advance(sum(count for _, count in turn))
    return joined(parts)


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], object]]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from error
    with tqdm(total=total, unit="resample") as bar:
        yield bar.update
