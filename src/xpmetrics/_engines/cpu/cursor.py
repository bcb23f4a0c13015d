"""Where a vector of lanes stands in the arrays, and the loads and stores there."""

from collections.abc import Sequence
from typing import NamedTuple

from xpmetrics._engines.cpu.ir import Index, Value, Variable
from xpmetrics._engines.cpu.layout import SCATTERED, Job, Tables, Variant
from xpmetrics._engines.cpu.vectors import Known, Vectors, element_type
from xpmetrics._inputs.backends.base import ELEMENT_SIZES


class _Place(NamedTuple):
    row_start: Value
    address: Variable
    step_bytes: Value
    dtype: str
    spacing: int
    offsets: list[Index]  # of scattered lanes

    @property
    def lane_bytes(self) -> int:
        """From one lane to the next: for scattered ones, the least there can be."""
        return ELEMENT_SIZES[self.dtype] * abs(self.spacing)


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
        program = variant.program
        self._operands, self._vectors, self._job = program.operands, vectors, job
        function = self._function = words.function
        self._lane_table = words + job.lane_table * 8
        self._places: list[_Place] = []
        strides = Tables.of(program, len(starts)).row_strides
        for index, start in enumerate(starts):
            stride = words.word(strides + index)
            start += row * stride
            kind = variant.dtypes[index], variant.spacings[index]
            self._places.append(
                _Place(start, function.variable(start), stride * job.fold, *kind, [])
            )
        first, stop = len(program.operands), len(program.operands) + len(program.stores)
        self._written = self._places[first:stop]
        self._read = self._places[:first] + self._places[stop:]
        self._ahead = [function.variable(place.row_start) for place in self._read]
        self._steps_ahead = function.variable(job.steps_ahead)
        self._lanes_ahead = function.variable(job.lanes_ahead)

    def go_to(self, lane: Value) -> None:
        """Move to the chunk's first row, for the vector that starts at `lane`."""
        table = self._lane_table + lane * 8
        for place in self._places:
            if place.spacing == SCATTERED:
                place.address.set(place.row_start)
                place.offsets[:] = map(table.word, range(self._vectors.width))
                table += self._job.lane_table_pitch * 8
            else:
                place.address.set(place.row_start + lane * place.lane_bytes)
        steps, lanes = self._steps_ahead.get(), self._lanes_ahead.get()
        for place, ahead in zip(self._read, self._ahead, strict=True):
            ahead.set(place.row_start + (steps * place.step_bytes + lanes * place.lane_bytes))
        lanes += self._job.lanes_per_turn
        wraps = lanes >= self._job.lanes_per_row
        self._steps_ahead.set(steps + wraps.choose(1, 0))
        self._lanes_ahead.set(wraps.choose(lanes - self._job.lanes_per_row, lanes))

    def load(self) -> Known:
        return {
            name: self._vectors.widen(self._elements(place), place.dtype, name.boolean)
            for name, place in zip(self._operands, self._places, strict=False)
        }

    def codes(self) -> Value:
        place = self._places[-1]
        codes, words = self._elements(place), self._vectors.of("i64")
        if codes.type == words:
            return codes
        return codes.cast("zext" if place.dtype.startswith("u") else "sext", words)

    def read_on(self) -> Known:
        """`load`, and move the reading to the next step."""
        loaded = self.load()
        for place, ahead in zip(self._read, self._ahead, strict=True):
            place.address.set(place.address.get() + place.step_bytes)
            span = self._vectors.width * place.lane_bytes
            for offset in range(0, span, 64):
                (ahead.get() + offset).prefetch(2)
            ahead.set(ahead.get() + span)
        return loaded

    def write_on(self, values: Sequence[Value]) -> None:
        """Write the stores, and move the writing to the next step."""
        vectors = self._vectors
        for value, place in zip(values, self._written, strict=True):
            address, narrow = place.address.get(), vectors.narrow(value, place.dtype)
            if place.spacing == 1:
                address.store(narrow)
            else:
                evenly: list[Index] = [lane * place.lane_bytes for lane in range(vectors.width)]
                for lane, offset in enumerate(place.offsets or evenly):
                    element = vectors.lane(narrow, lane, element_type(place.dtype))
                    (address + offset).store(element)
            place.address.set(address + place.step_bytes)

    def _elements(self, place: _Place) -> Value:
        vectors, address, type = self._vectors, place.address.get(), element_type(place.dtype)
        if place.spacing == SCATTERED:
            return vectors.assemble([(address + offset).load(type) for offset in place.offsets])
        if not place.spacing:
            return vectors.splat(address.load(type))
        return vectors.load_spaced(address, type, ELEMENT_SIZES[place.dtype], place.spacing)


class Chunk(NamedTuple):
    """Some steps of a run."""

    cursor: Cursor
    steps: Value
    repeated: Value  # lanes that an earlier step has taken in
    opens: Value
    closes: Value
