"""Takes in samples by group: their terms in vectors, then one by one into the run of their lane.

Codes outside the groups go to one more lane. If a sample there counts, every group is in doubt.
"""

import math

from xpmetrics._engines.cpu.cursor import Chunk
from xpmetrics._engines.cpu.ir import Value
from xpmetrics._engines.cpu.layout import Job, Variant
from xpmetrics._engines.cpu.states import States, fixed_amounts, load_rows, store_rows
from xpmetrics._engines.cpu.strips import STRIP, Strip, hoisted
from xpmetrics._engines.cpu.vectors import Known, Vectors
from xpmetrics._plan.rules import RUN_LENGTH

_AHEAD = 24  # samples, whose slots are on their way from memory
_UNUSED = -1  # the room of a lane that has no pivots yet, and so no state either


class Scatter:
    """A lane's slot holds how many samples its run may yet take, the run and its weight limit."""

    def __init__(
        self, variant: Variant, vectors: Vectors, states: States, runs: Value, job: Job[Value]
    ) -> None:
        program, self._looks_ahead = variant.program, variant.has_many_groups
        self._program, self._states, self._runs, self._job = program, states, runs, job
        function = self._function = vectors.function
        self._vectors, self._scalars = vectors, Vectors(function, 1)
        self.lanes = job.groups + 1
        self._fixed = fixed_amounts(program)  # these follow from the room
        self._parts = [name for name in program.b if name not in self._fixed]
        self._slot_bytes = 8 * (1 + len(self._parts) + program.watches_weights)
        self._identity = dict(zip(program.b, program.identity, strict=True))
        self._strip, self._strip_lanes = Strip(program, vectors), function.buffer(STRIP)

    def open(self) -> None:
        blank = [self._identity[name] for name in self._parts] + [
            0.0
        ] * self._program.watches_weights
        with self._function.loop(0, self._states.pitch) as lane:
            self._slot(lane).store(_UNUSED if self._program.has_pivots else RUN_LENGTH)
            store_rows(map(self._scalars.constant, blank), self._slot(lane) + 8, 1)

    def take(self, chunk: Chunk) -> None:
        function, program, vectors = self._function, self._program, self._vectors
        cursor, states, width = chunk.cursor, self._states, vectors.width
        constants = states.constants(vectors)

        def read(step: Value) -> Known:
            lanes = vectors.unsigned_at_most(cursor.codes(), self._job.groups)
            (self._strip_lanes + step * (8 * width)).store(lanes)
            return cursor.read_on()

        def invariants(step: Value) -> Known:
            lanes = [self._strip_lanes.word(step * width + index) for index in range(width)]
            rows = [load_rows(program.givens, states.givens + i * 8, states.pitch, "double")
                    for i in lanes]  # fmt: skip
            givens = {name: vectors.assemble([row[name] for row in rows]) for name in rows[0]}
            return hoisted(program, vectors, givens | constants)

        cursor.go_to(function.value(0))
        self._strip.fill(chunk.steps, read, invariants)
        if program.stores:
            with function.loop(0, chunk.steps) as step:
                terms = self._strip.terms(vectors, step * width)
                cursor.write_on([terms[store] for store in program.stores])
        with function.loop(chunk.repeated, chunk.steps * self._job.fold) as sample:
            if self._looks_ahead:
                self._slot(self._strip_lanes.word(sample + _AHEAD & STRIP - 1)).prefetch(1)
            self._add(self._strip_lanes.word(sample), self._strip.terms(self._scalars, sample))

    def close(self) -> None:
        function, vectors, states = self._function, self._vectors, self._states
        closed = function.buffer(len(self._program.b) * vectors.width)
        with function.loop(0, self.lanes, vectors.width) as lane:
            slots = [self._slot(lane + index) for index in range(vectors.width)]
            store_rows(self._closed(vectors, slots).values(), closed, vectors.width)
            states.merge(lane, closed, vectors.width, 0, vectors.width)
        stray_weight = states.totals.word(self._job.groups)  # as bits; the weight is the first row
        with function.when(stray_weight.differs(0), rarely=True), function.loop(0, self.lanes) as i:
            states.store([self._scalars.constant(math.nan)], i)

    def _slot(self, lane: Value) -> Value:
        return self._runs + lane * self._slot_bytes

    def _add(self, lane: Value, sample: Known) -> None:
        program, scalars, slot = self._program, self._scalars, self._slot(lane)
        room = self._function.variable(slot.load())
        renews = room.get() <= 0
        if program.watches_weights:
            limit = slot.word(1 + len(self._parts), scalars.type)
            renews |= scalars.any_greater(sample[program.weight], limit)
        with self._function.when(renews, rarely=True):
            self._renew(lane, sample)
            room.set(RUN_LENGTH)
        slot.store(room.get() - 1)
        run = load_rows(self._parts, slot + 8, 1, scalars.type)
        added = dict(zip(program.b, program.add, strict=True))
        values = scalars.evaluate([added[name] for name in run], sample | run)
        for index, (name, value) in enumerate(zip(run, values, strict=True)):
            if added[name] is not name:
                (slot + 8 * (1 + index)).store(value)

    def _renew(self, lane: Value, sample: Known) -> None:
        """End the lane's run, and begin another at `sample`."""
        function, program, scalars = self._function, self._program, self._scalars
        slot = self._slot(lane)
        state = [function.variable(scalars.constant(value)) for value in program.identity]
        with function.when(slot.load() >= 0):
            both = self._states.load(scalars, lane) | self._closed(scalars, [slot])
            merged = scalars.evaluate(program.merge, both)
            self._states.store(merged, lane)
            for variable, value in zip(state, merged, strict=True):
                variable.set(value)
        known = sample | {name: v.get() for name, v in zip(program.a, state, strict=True)}
        *run, limit = scalars.evaluate(program.begin, known)
        parts = map(dict(zip(program.b, run, strict=True)).__getitem__, self._parts)
        store_rows([*parts, *[limit] * program.watches_weights], slot + 8, 1)

    def _closed(self, vectors: Vectors, slots: list[Value]) -> Known:
        """The runs in `slots` as states."""
        rooms = [slot.load() for slot in slots]
        counts = ((room < 0).choose(0, RUN_LENGTH - room) for room in rooms)
        taken = vectors.assemble([count.cast("sitofp", "double") for count in counts])
        run = {
            name: vectors.assemble([slot.word(1 + index, "double") for slot in slots])
            for index, name in enumerate(self._parts)
        }
        for name, amount in self._fixed.items():
            run[name] = vectors.operate("multiply", taken, vectors.constant(amount))
        return dict(zip(self._program.b, vectors.evaluate(self._program.close, run), strict=True))
