"""Maps a task's axes onto the kernel's loops.

The kernel walks down *rows* of samples, in a *panel* of neighbouring *columns* at a time. Where
there are too few columns to fill the vectors, `fold` rows count as one wider row, and their lanes
are merged at the end. Other result axes multiply the panels; other sample axes are *segments*.
With groups there is one column, and the lanes of the states are the groups.
"""

import math
import struct
from typing import Generic, NamedTuple, TypeVar

from xpmetrics._engines.cpu.jit import REGISTER_WIDTH, REGISTERS
from xpmetrics._engines.cpu.strips import STRIP, has_long_chains
from xpmetrics._engines.fused import Axis, Task
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.rules import RUN_LENGTH
from xpmetrics._plan.scan import Program

T = TypeVar("T")

# The lanes of a vector lie this many elements apart, from 0 up, or else where a table says.
WIDEST_SPACING, SCATTERED = 4, -1
LONG_AXIS = 224  # a shorter row of samples is not worth merging lanes for
PANEL = 1024  # columns
TASK_WORK = 2**18  # operations that a thread takes at a time
FEW_TASKS, MOST_SPLITS = 8, 128
MANY_GROUPS = 2**15  # whose runs overflow the cache
PARTIAL_BYTES = 2**22
PREFETCH_ELEMENTS = 512


class Variant(NamedTuple):
    """All that a kernel's code depends on."""

    program: Program
    width: int
    dtypes: tuple[str, ...]  # of the operands, the stores and the codes if any
    spacings: tuple[int, ...]
    score_dtype: str
    has_more_axes: bool  # than rows and columns
    grouped: bool
    has_many_groups: bool
    absorbs: bool
    header_offset: int


class Job(NamedTuple, Generic[T]):
    """The words that lead a job's description. The tables follow, as `Tables` lists them."""

    columns: T
    fold: T
    panels: T  # across the columns
    groups: T
    result_stride: T  # from one lane's result to the next: 0 where the columns are samples too
    results: T
    segments: T
    samples_per_row: T  # in all segments
    splits: T  # of the runs among tasks
    chunk: T  # steps that a vector takes before the next vector has its turn
    steps_ahead: T  # with `lanes_ahead`, where prefetching starts
    lanes_ahead: T
    lanes_per_turn: T  # how far it moves while a vector takes a chunk
    lanes_per_row: T  # where it wraps to the next step
    tasks: T
    claim: T  # tasks that a thread takes at a time
    pitch: T  # lanes allotted to each statistic
    outer_axes: T
    segment_axes: T
    lane_table: T  # the word at which the scattered arrays' lane offsets start
    lane_table_pitch: T


class Tables(NamedTuple):
    """The word at which each table of a job starts."""

    constants: int
    row_strides: int
    column_strides: int
    axes: int  # outer axes, then segment axes, innermost first: size, result stride, strides

    @classmethod
    def of(cls, program: Program, arrays: int) -> "Tables":
        strides = len(Job._fields) + len(program.constants)
        return cls(len(Job._fields), strides, strides + arrays, strides + 2 * arrays)


class Layout(NamedTuple):
    variant: Variant
    job: bytes
    tasks: int
    partial_words: int  # 0 if no panel is split
    work: int  # in operations


def lay_out(task: Task) -> Layout:
    program, (groups, outputs) = task.scan.program, task.result_shape
    rows, columns, outer, segments = _assign_axes(task)
    dtypes = (*task.dtypes, task.codes.dtype) if task.codes else task.dtypes
    width = _width(program)
    fold = _fold(rows.size, columns.size, width)
    panels = -(-columns.size // PANEL)
    lanes = -(-columns.size // panels) * fold
    spacings = tuple(
        _spacing(ELEMENT_SIZES[dtype], row, column, columns.size, fold, width)
        for dtype, row, column in zip(dtypes, rows.strides, columns.strides, strict=True)
    )

    steps = rows.size // fold
    segment_count = math.prod(axis.size for axis in segments)
    units = -(-steps // RUN_LENGTH) * segment_count
    all_panels = panels * math.prod(axis.size for axis in outer)
    elements = task.samples * outputs
    pitch = _pitch(groups + 1 if task.codes else lanes, width)
    partial_words = all_panels * len(program.statistics) * pitch
    # The split follows from the shape alone, so the bits do not depend on the thread count.
    most = min(units, MOST_SPLITS, max(PARTIAL_BYTES // (8 * partial_words), 2 * (all_panels == 1)))
    sample_work = program.operations + sum(map(ELEMENT_SIZES.__getitem__, dtypes)) // 4
    task_size = TASK_WORK // max(8, sample_work)
    if not task.codes:  # beyond a few tasks, short ones only add partial states to merge
        most = min(
            most,
            max(-(-FEW_TASKS // all_panels), elements // (all_panels * lanes * 2 * RUN_LENGTH)),
        )
    splits = max(1, min(most, elements // (all_panels * max(task_size, 16 * pitch))))
    chunk = RUN_LENGTH
    is_along_rows = lanes <= width or task.distance(columns) >= task.distance(rows)
    if not is_along_rows:
        # Rows a multiple of a page apart compete for the same 8 places in the cache.
        chunk = max(4 if task.distance(rows) % 2048 == 0 else 12, 1024 // lanes)
    if task.codes or has_long_chains(program):
        chunk = min(chunk, STRIP // width)
    is_one_stream = is_along_rows or chunk * width > lanes

    words = [*rows.strides, *columns.strides]
    for axis in outer[::-1] + segments[::-1]:
        words += [axis.size, axis.result_stride, *axis.strides]
    lane_table = len(Job._fields) + len(program.constants) + len(words)
    for spacing, row, column in zip(spacings, rows.strides, columns.strides, strict=True):
        if spacing == SCATTERED:
            offsets = [f * row + c * column for f in range(fold) for c in range(lanes // fold)]
            # Spare lanes repeat the real ones, as their givens do, so they store the same values.
            words += [offsets[lane % lanes] for lane in range(_pitch(lanes, width))]
    job = Job(
        columns=columns.size,
        fold=fold,
        panels=panels,
        groups=groups,
        result_stride=outputs if task.codes else columns.result_stride,
        results=groups * outputs,
        segments=segment_count,
        samples_per_row=max(1, task.samples // rows.size),
        splits=splits,
        chunk=chunk,
        steps_ahead=0 if is_one_stream else chunk,
        lanes_ahead=max(PREFETCH_ELEMENTS, 0 if is_along_rows else chunk * lanes) * is_one_stream,
        lanes_per_turn=width * min(chunk, steps),
        lanes_per_row=2**62 if is_one_stream else lanes,
        tasks=all_panels * splits,
        claim=max(1, task_size * all_panels * splits // max(1, elements)),
        pitch=pitch,
        outer_axes=len(outer),
        segment_axes=len(segments),
        lane_table=lane_table,
        lane_table_pitch=_pitch(lanes, width),
    )
    constants = task.scan.constants
    packed = struct.pack(f"{len(job)}q{len(constants)}d{len(words)}q", *job, *constants, *words)
    variant = Variant(
        program,
        width,
        dtypes,
        spacings,
        task.score_dtype,
        bool(outer or segments),
        bool(task.codes),
        groups >= MANY_GROUPS,
        task.absorbs,
        task.backend.header_offset,
    )
    partial_words *= splits * (splits > 1)
    return Layout(variant, packed, job.tasks, partial_words, elements * sample_work)


def _assign_axes(task: Task) -> tuple[Axis, Axis, list[Axis], list[Axis]]:
    """Return the rows, the columns, the outer axes and the segment axes."""
    nothing = Axis(1, (0,) * len(task.dtypes), 0)
    samples, results = list(task.sample_axes) or [nothing], list(task.result_axes)
    if task.codes:
        rows = samples[0]._replace(strides=(*samples[0].strides, *task.codes.strides))
        column, *outer = (a._replace(strides=(*a.strides, 0)) for a in (nothing, *results))
        return rows, column, outer, []
    if len(samples) == 1 and not results:
        return samples[0], nothing, [], []
    distance = task.distance
    nearest = min(map(distance, samples + results))
    if samples[-1].size >= LONG_AXIS and distance(samples[-1]) == nearest:
        return samples.pop(), nothing, results, samples
    rows = samples.pop(max(range(len(samples)), key=lambda index: samples[index].size))
    columns = min(
        [*results, *(s for s in samples if s.size <= PANEL)], key=distance, default=nothing
    )
    if columns is not nothing:
        (results if columns.result_stride else samples).remove(columns)
    return rows, columns, results, samples


def _width(program: Program) -> int:
    """Two registers to a statistic hide the latency of its additions, if there are enough."""
    return REGISTER_WIDTH * (2 if 2 * len(program.statistics) + 2 <= REGISTERS else 1)


def _fold(rows: int, columns: int, width: int) -> int:
    whole_vectors = width // math.gcd(columns, width)
    if columns >= width and (columns >= 8 * width or rows < 16 * whole_vectors):
        return 1
    return min(whole_vectors, rows)


def _pitch(lanes: int, width: int) -> int:
    return -(-lanes // 8) * 8 + width + 8 * (lanes >= 256)  # not a power of two: sets would clash


def _spacing(itemsize: int, row: int, column: int, columns: int, fold: int, width: int) -> int:
    step = column if columns > 1 else row * (fold > 1)
    if fold > 1 and row != columns * step:
        return SCATTERED
    spacing, rest = divmod(step, itemsize)
    is_even = not rest and 0 <= spacing <= WIDEST_SPACING
    return spacing if is_even and (columns * fold >= width or not spacing) else SCATTERED
