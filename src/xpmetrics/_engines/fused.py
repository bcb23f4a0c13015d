"""What the CPU and CUDA engines share: kernels that read raw memory, prepared once per layout."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xpmetrics._engines.base import Bound, Engine, Known, Output, inputs_of
from xpmetrics._inputs.backends import Array, Backend, Storage
from xpmetrics._inputs.backends.base import ELEMENT_SIZES, Description
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.scan import Scan

# Takes operands, stores, givens, then the codes and the state if any. Returns the scores.
Launch = Callable[[Sequence[Array]], Array]
# From the number of samples to the launch.
Launches = Callable[[int], Launch]

_SIZE_BITS = 4


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in bytes, for each operand and store
    result_stride: int  # in results; 0 along samples


class Task(NamedTuple):
    """A scan over one layout of memory. A lone sample axis may be a little longer than it says."""

    scan: Scan
    backend: Backend
    result_shape: tuple[int, int]
    dtypes: tuple[str, ...]  # of the operands and stores
    sample_axes: list[Axis]  # outermost first; empty where there is one sample
    result_axes: list[Axis]
    codes: Storage | None
    output: Output
    absorbs: bool

    @property
    def samples(self) -> int:
        """For each result, to plan with."""
        return math.prod(axis.size for axis in self.sample_axes) * self.scan.reads_samples

    @property
    def score_dtype(self) -> str:
        return self.backend.dtype_name(self.output.dtype)

    def distance(self, axis: Axis) -> float:
        """How far a step along `axis` moves in the array with most traffic: loops follow it."""
        if not self.dtypes:
            return 0
        return _distance(axis, _lead(self.dtypes, self.sample_axes + self.result_axes))


class FusedEngine(Engine):
    def __init__(self, name: str, prepare: Callable[[Task], Launches]) -> None:
        self.name, self._prepare = name, prepare
        self._launches = functools.lru_cache(maxsize=1024)(self._make_launches)

    def launcher(
        self,
        scan: Scan,
        batch: Batch,
        known: Known,
        output: Output,
        absorbs: bool = False,
        store_strides: tuple[int, ...] | None = None,
    ) -> Launch:
        """A launch for these arrays, and for any others that lie in memory as they do.

        Stores are rows, unless `store_strides` lays them over the frame as `describe` would say.
        """
        return self.launches(scan, batch, known, output, absorbs, store_strides)(
            batch.frame.samples
        )

    def launches(
        self,
        scan: Scan,
        batch: Batch,
        known: Known,
        output: Output,
        absorbs: bool = False,
        store_strides: tuple[int, ...] | None = None,
    ) -> Launches:
        """Without stores, they also serve other lengths of a lone sample axis, at equal strides."""
        backend = batch.backend
        operands = tuple([backend.describe(known[operand]) for operand in scan.operands])
        codes = None if batch.codes is None else backend.describe(batch.codes)
        if store_strides is not None:
            operands += ((output.dtype, batch.frame.shape, store_strides),) * len(scan.stores)
        return self._launches(scan, backend, batch.frame, operands, codes, output, absorbs)

    def bind(self, scan: Scan, batch: Batch, operands: Known, output: Output) -> Bound:
        launch, backend, frame = (
            self.launcher(scan, batch, operands, output),
            batch.backend,
            batch.frame,
        )
        if not scan.stores:
            return lambda arrays: (launch(arrays), ())
        allocate = backend.allocator((frame.outputs, frame.samples), output.dtype)
        first = len(scan.operands)

        def run(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
            stores = [allocate() for _ in scan.stores]
            return launch([*arrays[:first], *stores, *arrays[first:]]), stores

        return run

    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        launch = self.launcher(scan, batch, known, output, absorbs=True)
        return launch([*inputs_of(scan, batch, known), state]), state

    def _make_launches(
        self,
        scan: Scan,
        backend: Backend,
        frame: Frame,
        operands: tuple[Description, ...],
        codes: Description | None,
        output: Output,
        absorbs: bool,
    ) -> Launches:
        storages = [backend.storage(operand) for operand in operands]
        if scan.stores and len(storages) == len(scan.operands):
            dtype = backend.dtype_name(output.dtype)
            strides = _dense(frame, frame.output_axes + frame.axes, ELEMENT_SIZES[dtype])
            storages += [Storage(dtype, strides)] * len(scan.stores)
        dtypes = tuple(storage.dtype for storage in storages)
        result_strides = _dense(frame, frame.output_axes, 1)
        axes = [
            Axis(
                size, tuple([storage.strides[index] for storage in storages]), result_strides[index]
            )
            for index, size in enumerate(frame.shape)
            if size > 1
        ]
        if len(axes) > 1 and storages:
            lead = _lead(dtypes, axes)
            axes.sort(key=lambda axis: -_distance(axis, lead))
        samples = _joined([axis for axis in axes if not axis.result_stride])
        results = _joined([axis for axis in axes if axis.result_stride])
        storage = None if codes is None else backend.storage(codes)
        task = Task(
            scan, backend, frame.result_shape, dtypes, samples, results, storage, output, absorbs
        )
        if len(samples) != 1:
            return self._prepare(task)
        by_size: dict[int, Launches] = {}

        def launches(length: int) -> Launch:
            # Similar lengths share their plan, which follows from the length alone, as bits must.
            dropped = max(0, length.bit_length() - _SIZE_BITS)
            if (size := length >> dropped << dropped) not in by_size:
                axes = [samples[0]._replace(size=size)]
                by_size[size] = self._prepare(task._replace(sample_axes=axes))
            return by_size[size](length)

        return launches


def _dense(frame: Frame, order: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides of a C-ordered array over the axes in `order`, and 0 for the others."""
    strides = [0] * len(frame.shape)
    for axis in reversed(order):
        strides[axis], itemsize = itemsize, itemsize * frame.shape[axis]
    return tuple(strides)


def _lead(dtypes: Sequence[str], axes: Sequence[Axis]) -> int:
    def traffic(index: int) -> int:
        return ELEMENT_SIZES[dtypes[index]] * math.prod(a.size for a in axes if a.strides[index])

    return max(range(len(dtypes)), key=traffic)


def _distance(axis: Axis, array: int) -> float:
    return abs(axis.strides[array]) or math.inf


def _joined(axes: list[Axis]) -> list[Axis]:
    """Join neighbours that every array steps through as if they were one axis."""
    joined = axes[:1]
    for axis in axes[1:]:
        outer = joined[-1]
        spans = tuple([axis.size * stride for stride in axis.strides])
        if outer.strides == spans and outer.result_stride == axis.size * axis.result_stride:
            joined[-1] = axis._replace(size=outer.size * axis.size)
        else:
            joined.append(axis)
    return joined
