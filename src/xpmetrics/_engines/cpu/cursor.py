"""Where a vector of lanes stands in the arrays, and the loads and stores there."""

from collections.abc import Sequence
from typing import NamedTuple

from xpmetrics._engines.cpu.ir import Value, Variable
from xpmetrics._engines.cpu.layout import Access, Job, Tables, Variant
from xpmetrics._engines.cpu.vectors import Vectors, element_type
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.graph import Expr


class _Place(NamedTuple):
    row_start: Value
    address: Variable
    step_bytes: Value
    dtype: str
    access: Access
    offsets: list[Value]  # of scattered lanes


class Cursor:
    """Vectors take turns down a chunk's columns, while later data is fetched in memory order."""

    def __init__(
        self,
        variant: Variant,
        vectors: Vectors,
        words: Value,
        job: Job[Value],
        starts: Sequence[Value],
        row: Value,
    ) -> None:
        """`starts` are the addresses of a panel's first row, and `words` that of the job."""
        self._operands, self._vectors, self._job = variant.program.operands, vectors, job
        function = self._function = words.function
        self._lane_table = words + job.lane_table * 8
        self._places: list[_Place] = []
        strides = Tables.of(variant.program, len(starts)).row_strides
        for index, start in enumerate(starts):
            stride = words.word(strides + index)
            start += row * stride
            kind = variant.dtypes[index], variant.accesses[index]
            self._places.append(
                _Place(start, function.variable(start), stride * job.fold, *kind, [])
            )
        self._fetched = [p for p in self._places[: len(self._operands)] if p.access != "same"]
        self._ahead = [function.variable(place.row_start) for place in self._fetched]
        self._steps_ahead, self._lanes_ahead = (
            function.variable(job.steps_ahead),
            function.variable(job.lanes_ahead),
        )

    def go_to(self, lane: Value) -> None:
        """Move to the chunk's first row, for the vector that starts at `lane`."""
        table = self._lane_table + lane * 8
        for place in self._places:
            moved = lane * ELEMENT_SIZES[place.dtype] if place.access == "dense" else 0
            place.address.set(place.row_start + moved)
            if place.access == "scattered":
                place.offsets[:] = map(table.word, range(self._vectors.width))
                table += self._job.pitch * 8
        steps, lanes = self._steps_ahead.get(), self._lanes_ahead.get()
        for place, ahead in zip(self._fetched, self._ahead, strict=True):
            ahead.set(
                place.row_start + (steps * place.step_bytes + lanes * ELEMENT_SIZES[place.dtype])
            )
        lanes += self._job.lanes_per_turn
        wraps = lanes >= self._job.lanes_per_row
        self._steps_ahead.set(steps + wraps.choose(1, 0))
        self._lanes_ahead.set(wraps.choose(lanes - self._job.lanes_per_row, lanes))

    def step(self) -> None:
        for place in self._places:
            place.address.set(place.address.get() + place.step_bytes)
        hints = [Value(self._function, "i32", text) for text in "021"]  # to read, into L2, data
        for place, ahead in zip(self._fetched, self._ahead, strict=True):
            self._function.call("llvm.prefetch.p0", "void", ahead.get(), *hints)
            ahead.set(ahead.get() + self._vectors.width * ELEMENT_SIZES[place.dtype])

    def load(self) -> dict[Expr, Value]:
        vectors, known = self._vectors, {}
        for name, place in zip(self._operands, self._places, strict=False):
            address, type = place.address.get(), element_type(place.dtype)
            if place.access == "dense":
                raw = address.load(vectors.of(type))
            elif place.access == "same":
                raw = vectors.splat(address.load(type))
            else:
                raw = vectors.assemble([(address + offset).load(type) for offset in place.offsets])
            known[name] = vectors.widen(raw, place.dtype, name.boolean)
        return known

    def store(self, values: Sequence[Value]) -> None:
        vectors = self._vectors
        for value, place in zip(values, self._places[len(self._operands) :], strict=True):
            address, narrow = place.address.get(), vectors.narrow(value, place.dtype)
            if place.access == "dense":
                address.store(narrow)
                continue
            for lane, offset in enumerate(place.offsets or [self._function.value(0)]):
                (address + offset).store(vectors.lane(narrow, lane, element_type(place.dtype)))
