"""Shares a task among threads and blocks. See kernel.cu for the terms."""

import struct
from typing import NamedTuple

from xpmetrics._engines.fused import Axis, Task
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.scan import Program

BLOCK = 256
WARP = 32
BLOCKS_PER_PROCESSOR = 6  # whole waves, whether 1, 2 or 3 blocks are resident
SAMPLES_PER_THREAD = 32  # with fewer, merging costs more than reading
PARTIAL_BYTES = 2**23


class Variant(NamedTuple):
    """All that a kernel's source depends on."""

    program: Program
    dtypes: tuple[str, ...]
    score_dtype: str
    result_axes: int
    sample_axes: int
    grouped: bool
    absorbs: bool

    @property
    def tile(self) -> int:
        """Samples loaded ahead. Long programs hide the latency anyway, and compile slowly."""
        if self.program.operations > 400:
            return 2
        sample_bytes = sum(ELEMENT_SIZES[dtype] for dtype in self.dtypes)
        return 16 if sample_bytes <= 4 else 4 if sample_bytes > 16 else 8

    @property
    def resident_blocks(self) -> int:
        """Caps the registers at 80, 128 or 255 a thread, so that the state does not spill."""
        fields = len(self.program.statistics)
        return 3 if fields <= 4 else 2 if fields <= 14 else 1


class Pass(NamedTuple):
    """One launch: its grid, and the part of its job that no call changes."""

    blocks: int
    splits: int
    settings: bytes


class Geometry(NamedTuple):
    variant: Variant
    passes: list[Pass]
    partial_doubles: int


def plan_geometry(task: Task, processors: int) -> Geometry:
    program, (groups, outputs) = task.scan.program, task.result_shape
    nothing = Axis(1, (0,) * len(task.dtypes), 0)
    result_axes, sample_axes = task.result_axes or [nothing], task.sample_axes or [nothing]
    results = groups * outputs
    length = -(-task.samples // groups)  # of an average group
    enough_blocks = BLOCKS_PER_PROCESSOR * processors

    lanes_first = bool(task.codes) or task.distance(sample_axes[-1]) <= task.distance(
        result_axes[-1]
    )
    wanted = min(enough_blocks * BLOCK // results, length // 4)  # lanes that would fill the device
    if lanes_first:
        # At least 4, or a warp's load touches too many cache lines.
        lanes = _power_of_two(min(BLOCK, length, max(4, wanted, length // SAMPLES_PER_THREAD)))
    else:
        lanes = min(BLOCK // min(WARP, result_axes[-1].size), max(1, wanted))
        lanes = lanes if result_axes[-1].size < WARP and wanted >= lanes else _power_of_two(lanes)
    blocks = -(-results // (BLOCK // lanes))
    state_bytes = 8 * len(program.statistics) * results
    splits = min(
        enough_blocks // blocks,
        length // (lanes * SAMPLES_PER_THREAD // 2),
        PARTIAL_BYTES // state_bytes,
    )
    if splits < 4 and length <= lanes * 2 * SAMPLES_PER_THREAD:
        splits = 1  # a second launch would cost more than it saves
    splits = max(1, splits)

    words = [results, outputs]
    for axis in result_axes[::-1] + sample_axes[::-1]:
        words += [axis.size, axis.result_stride, *(axis.strides or (0,))]
    constants = task.scan.constants or (0.0,)
    pack = struct.Struct(f"{4 + len(words)}q{len(constants)}d").pack
    passes = [Pass(blocks, splits, pack(lanes, lanes_first, splits, False, *words, *constants))]
    if splits > 1:
        lanes = _power_of_two(min(BLOCK, splits))
        blocks = -(-results // (BLOCK // lanes))
        passes.append(Pass(blocks, 1, pack(lanes, True, splits, True, *words, *constants)))
    variant = Variant(
        program,
        task.dtypes,
        task.score_dtype,
        len(result_axes),
        len(sample_axes),
        bool(task.codes),
        task.absorbs,
    )
    return Geometry(variant, passes, state_bytes // 8 * splits * (splits > 1))


def _power_of_two(at_most: int) -> int:
    return 1 << (max(1, at_most).bit_length() - 1)
