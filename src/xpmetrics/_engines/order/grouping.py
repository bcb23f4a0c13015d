"""Compiled loops over whole rows whose samples carry the codes of groups."""

import contextlib
import math
from collections.abc import Iterator

from xpmetrics._engines.cpu.ir import Value
from xpmetrics._engines.order.compiled import Row, Segment, SegmentLoop
from xpmetrics._engines.order.reals import Reals, constant


@contextlib.contextmanager
def _members(segment: Segment, codes: Value | None, count: Value) -> Iterator[tuple[Value, Value]]:
    """Loop over the place and the group of each sample whose code is in range."""
    f = segment.function
    with f.loop(0, segment.size) as place:
        group = Row(codes)[place] if codes else f.value(0)
        with f.when((group >= 0) & (group < count)):
            yield place, group


@SegmentLoop
def find_bounds(segment: Segment, _: Value, codes: Value, n_groups: Value, out: Value) -> None:
    """Where each group starts once the samples stand by group, and where the last one stops."""
    f, count, bounds = segment.function, n_groups.word(0), Row(out)
    with f.loop(0, count + 1) as group:
        bounds[group] = 0
    with _members(segment, codes, count) as (_, group):
        bounds[group + 1] += 1
    with f.loop(0, count) as group:
        bounds[group + 1] += bounds[group]


@SegmentLoop
def regroup(
    segment: Segment,
    room: Value,
    codes: Value,
    n_groups: Value,
    bounds: Value,
    backward: Value | None,
    rows: Value,
    out: Value,
) -> None:
    """Stand the samples by group or, `backward`, where they came from."""
    f, count, cursors = segment.function, n_groups.word(0), Row(room)
    source, target = segment.words(rows), segment.words(out)
    f.call("memcpy", "ptr", room, bounds, count * 8)
    with _members(segment, codes, count) as (place, group):
        # Codes that another thread changes meanwhile must not lead out of the row.
        grouped = cursors[group].at_most(segment.size - 1)
        cursors[group] = grouped + 1
        target[place if backward else grouped] = source[grouped if backward else place]


@SegmentLoop
def previous(
    segment: Segment,
    room: Value,
    codes: Value | None,
    n_groups: Value,
    rows: Value,
    weights: Value | None,
    out: Value,
) -> None:
    f, count, latest = segment.function, n_groups.word(0), Row(room)
    values, earlier = segment.words(rows), segment.words(out)  # a choice of doubles would branch
    with f.loop(0, count) as group:
        Reals(room)[group] = constant(f, math.nan)
    with _members(segment, codes, count) as (place, group):
        x = values[place]
        earlier[place] = last = latest[group]
        latest[group] = segment.reals(weights)[place].differs(0).choose(x, last) if weights else x
