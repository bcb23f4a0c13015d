"""A CPU kernel: its tasks, and what becomes of their states. See layout.py for the terms.

The kernel takes the address of a list of words: see `CALL_WORDS`. It returns 0, or 1 when it is
out of memory. Threads claim tasks from a shared counter. The one that *leads* opens that counter,
waits for the others' tasks and merges the splits. So no task outlives its call, and the others may
come late, or never.
"""

import itertools
import mmap
import os
from collections.abc import Iterator

from xpmetrics._engines.cpu.cursor import Chunk, Cursor
from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.layout import Job, Tables, Variant
from xpmetrics._engines.cpu.scatter import Scatter
from xpmetrics._engines.cpu.states import States, load_rows, merge_function, store_rows
from xpmetrics._engines.cpu.sweep import Sweep
from xpmetrics._engines.cpu.vectors import Vectors, element_type
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.rules import RUN_LENGTH

# These, then the addresses of the scores and of the launch's arrays. `shared` is 0, or memory with
# the counts of the tasks claimed and done and, from PARTIALS_AT, each split's states.
CALL_WORDS = ("job", "samples", "shared", "leads")
PARTIALS_AT = 8  # words
_HUGE_PAGE = 2**21


def kernel_source(variant: Variant) -> str:
    return module(merge_function(variant.program, variant.width), _Kernel(variant).function)


class _Kernel:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.program, self.width = variant, variant.program, variant.width
        function = self.function = Function("kernel", ["ptr"], "i64")
        self.vectors = Vectors(function, variant.width)
        call = function.parameters[0]
        self.words, shared, leads = call.word(0, "ptr"), call.word(2, "ptr"), call.word(3)
        job = self.job = Job(*(self.words.word(index) for index in range(len(Job._fields))))
        self.tables = Tables.of(self.program, len(variant.dtypes))
        self.rows = call.word(1) // job.samples_per_row
        self.steps, self.ragged = self.rows // job.fold, self.rows % job.fold
        # In a segment, with a ragged last step as one more.
        self.run_count = (self.steps + RUN_LENGTH - 1) // RUN_LENGTH + self.ragged.at_most(1)
        memory = self._allocate()

        counts = shared.cast("ptrtoint", "i64").equals(0).choose(function.buffer(2), shared)
        with function.when(leads.differs(0)):
            (counts + 8).store(0)
            function.do(f"store atomic i64 0, {counts} release, align 8")
        merged = function.variable(0)
        with function.repeat() as leave_if:
            first = function.emit("i64", f"atomicrmw add {counts}, {job.claim} acquire")
            gathers = first >= job.tasks
            with function.when(gathers & leads.differs(0)):
                self._wait_until(counts + 8, job.tasks)
            leave_if(gathers & (leads.equals(0) | job.splits.equals(1) | merged.get().differs(0)))
            merged.set(gathers.choose(1, 0))
            start = gathers.choose(0, first)
            stop = gathers.choose(job.tasks // job.splits, (first + job.claim).at_most(job.tasks))
            # Only now, since a thread that comes too late for a task may find the arrays gone.
            self._read_addresses(call + 8 * len(CALL_WORDS))
            with function.loop(start, stop) as task:
                self._run_task(task, gathers, shared + 8 * PARTIALS_AT)
            function.emit("i64", f"atomicrmw add {counts + 8}, {stop - start} release")
        function.call("free", "void", memory)
        function.finish(0)

    def _wait_until(self, counter: Value, count: Value) -> None:
        """It takes one task at most, and waking a thread that slept would take as long."""
        with self.function.repeat() as leave_if:
            leave_if(
                self.function.emit("i64", f"load atomic i64, {counter} acquire, align 8") >= count
            )
            if hasattr(os, "sched_yield"):
                self.function.call("sched_yield", "i32")

    def _read_addresses(self, start: Value) -> None:
        def addresses() -> Iterator[Value]:
            for index in itertools.count():
                address, offset = start.word(index, "ptr"), self.variant.header_offset
                yield (address + offset).load("ptr") if offset else address

        following, program = addresses(), self.program
        self.scores = next(following)
        self.arrays = [next(following) for _ in (*program.operands, *program.stores)]
        self.given_tables = [next(following) for _ in program.givens]
        if self.variant.grouped:
            self.arrays.append(next(following))
        if self.variant.absorbs:
            self.state = next(following)

    def _allocate(self) -> Value:
        """Make room for each lane's state, its givens and its open run."""
        function, program, row = self.function, self.program, self.job.pitch * 8
        size = row * (2 * len(program.a) + len(program.givens) + 2) + 64
        memory = function.call("malloc", "ptr", size)
        address = memory.cast("ptrtoint", "i64")
        with function.when(address.equals(0), rarely=True):
            function.finish(1)
        if self.variant.has_many_groups and hasattr(mmap, "MADV_HUGEPAGE"):
            # In small pages, a million groups spend most of their time on faults and on the TLB.
            with function.when(size > 2 * _HUGE_PAGE, rarely=True):
                advice = Value(function, "i32", str(mmap.MADV_HUGEPAGE))
                skipped = 0 - address & _HUGE_PAGE - 1
                length = size - skipped & -_HUGE_PAGE
                function.call("madvise", "i32", memory + skipped, length, advice)
        totals = memory + (0 - address & 63)
        givens = totals + row * len(program.a)
        constants = self.words + 8 * self.tables.constants
        self.states = States(program, totals, givens, self.job.pitch, constants)
        self.runs = givens + row * len(program.givens)
        return memory

    def _run_task(self, task: Value, gathers: Value, partials: Value) -> None:
        function, job, states = self.function, self.job, self.states
        splits = gathers.choose(1, job.splits)
        place, split = task // splits, task % splits
        panel = place % job.panels
        column = job.columns * panel // job.panels
        columns = job.columns * (panel + 1) // job.panels - column
        starts = [
            array + column * self.words.word(self.tables.column_strides + index)
            for index, array in enumerate(self.arrays)
        ]
        starts, result = self._locate(starts, place // job.panels, 0, job.outer_axes)
        self.first_result = result + column * job.result_stride
        reader: Scatter | Sweep
        if self.variant.grouped:
            self.results = job.groups
            reader = Scatter(self.variant, self.vectors, states, self.runs, job)
        else:
            self.results = job.result_stride.equals(0).choose(1, columns)
            lanes = columns * job.fold
            reader = Sweep(self.program, self.vectors, states, self.runs, lanes, self.results)
        self._clear(reader.lanes)

        partial_bytes = job.pitch * (8 * len(self.program.a))
        partials += place * job.splits * partial_bytes
        with function.when(~gathers):
            units = self.run_count * job.segments
            first, stop = (units * (split + end) // job.splits for end in (0, 1))
            reader.open()
            with function.loop(first, stop) as unit:
                self._read_unit(reader, starts, unit)
            reader.close()
        with function.when(gathers), function.loop(0, job.splits) as part:
            states.merge(0, partials + part * partial_bytes, job.pitch, 0, self.results)
        with function.when(splits > 1):
            partial = partials + split * partial_bytes
            function.call("memcpy", "ptr", partial, states.totals, partial_bytes)
        with function.when(splits.equals(1)):
            if self.program.scores:
                self._write_scores()
            if self.variant.absorbs:
                self._absorb()

    def _locate(
        self, starts: list[Value], index: Value, first: Index, count: Value
    ) -> tuple[list[Value], Value]:
        """Move to the element `index` of some axes. Return the addresses and the result."""
        function = self.function
        if not self.variant.has_more_axes:  # the loop would add a tenth to the compile time
            return starts, function.value(0)
        rest, result = function.variable(index), function.variable(0)
        moved = [function.variable(start) for start in starts]
        with function.loop(first, count + first) as axis:
            record = self.words + (axis * (len(starts) + 2) + self.tables.axes) * 8
            position = rest.get() % record.word(0)
            rest.set(rest.get() // record.word(0))
            result.set(result.get() + position * record.word(1))
            for array, address in enumerate(moved):
                address.set(address.get() + position * record.word(2 + array))
        return [address.get() for address in moved], result.get()

    def _clear(self, lanes: Value) -> None:
        function, job = self.function, self.job
        with function.loop(0, lanes + self.width - 1, self.width) as lane:
            identity = map(self.vectors.constant, self.program.identity)
            self.states.store(identity, lane.at_most(job.pitch - self.width))
        if self.program.givens:
            own = function.variable(0)
            with function.loop(0, lanes.at_least(self.width)) as lane:
                values = (t.word(self._result(own.get()), "double") for t in self.given_tables)
                store_rows(values, self.states.givens + lane * 8, job.pitch)
                following = own.get() + 1
                own.set(following.equals(self.results).choose(0, following))

    def _read_unit(self, reader: Scatter | Sweep, starts: list[Value], unit: Value) -> None:
        function, job, steps, runs = self.function, self.job, self.steps, self.run_count
        segment, _ = self._locate(starts, unit // runs, job.outer_axes, job.segment_axes)
        step = unit % runs * RUN_LENGTH
        # A ragged last step starts early, and ignores the lanes that it reads again.
        is_ragged = step >= steps
        row = is_ragged.choose(self.rows - job.fold, step * job.fold)
        length = is_ragged.choose(1, (steps - step).at_most(RUN_LENGTH))
        repeated = is_ragged.choose((job.fold - self.ragged) * job.columns, 0)
        with function.loop(0, length, job.chunk) as taken:
            count = (length - taken).at_most(job.chunk)
            start = row + taken * job.fold
            cursor = Cursor(self.variant, self.vectors, self.words, job, segment, start)
            closes = (taken + count).equals(length)
            reader.take(Chunk(cursor, count, repeated, taken.equals(0), closes))

    def _result(self, lane: Value) -> Value:
        return self.first_result + lane * self.job.result_stride

    def _write_scores(self) -> None:
        function, program, vectors, job = self.function, self.program, self.vectors, self.job
        dtype = self.variant.score_dtype
        size, type = ELEMENT_SIZES[dtype], element_type(dtype)
        finished = function.buffer(len(program.scores) * self.width)
        with function.loop(0, self.results, self.width) as start:
            known = self.states.load(vectors, start) | self.states.invariants(vectors, start)
            scores = vectors.evaluate(program.scores, known)
            store_rows((vectors.narrow(score, dtype) for score in scores), finished, self.width)
            count = (self.results - start).at_most(self.width)
            is_whole = count.equals(self.width) & job.result_stride.equals(1)
            with function.loop(0, len(scores)) as row:
                source = finished + row * (8 * self.width)
                target = self.scores + (row * job.results + self._result(start)) * size
                with function.when(is_whole):
                    target.store(source.load(vectors.of(type)))
                with function.loop(0, is_whole.choose(0, count)) as lane:
                    score = (source + lane * size).load(type)
                    (target + lane * job.result_stride * size).store(score)

    def _absorb(self) -> None:
        program, job, scalars = self.program, self.job, Vectors(self.function, 1)
        with self.function.loop(0, self.results) as lane:
            stored = self.state + self._result(lane) * 8
            known = load_rows((*program.a, *program.carries), stored, job.results, scalars.type)
            known |= load_rows(program.b, self.states.totals + lane * 8, job.pitch, scalars.type)
            store_rows(scalars.evaluate(program.absorb, known), stored, job.results)
