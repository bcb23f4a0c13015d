"""The loops of a CPU kernel. All arithmetic comes from the program; see layout.py for the terms.

The kernel takes the address of a list of words: see `CALL_WORDS`. It returns 0, or 1 when it is
out of memory. Every thread runs the same call and claims tasks from a shared counter.
"""

import itertools
from collections.abc import Iterable, Sequence

from xpmetrics._engines.cpu.cursor import Cursor
from xpmetrics._engines.cpu.ir import Function, Index, Value, module
from xpmetrics._engines.cpu.layout import Job, Tables, Variant
from xpmetrics._engines.cpu.vectors import Vectors, element_type
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.rules import RUN_LENGTH

# These, then the addresses of the scores and of the launch's arrays. `shared` is 0, or memory
# with the task counter and, from PARTIALS_AT, each split's states. `gathers` merges those.
CALL_WORDS = ("job", "tasks", "shared", "gathers")
PARTIALS_AT = 8  # words

Known = dict[Expr, Value]


def kernel_source(variant: Variant) -> str:
    return module(_merge_function(variant), _Kernel(variant).function)


def _load_rows(names: Sequence[Expr], start: Value, pitch: Index, type: str) -> Known:
    """Read a table that has a row of `pitch` lanes for each name."""
    return {name: (start + pitch * (8 * row)).load(type) for row, name in enumerate(names)}


def _store_rows(values: Iterable[Value], start: Value, pitch: Index) -> None:
    for row, value in enumerate(values):
        (start + pitch * (8 * row)).store(value)


def _merge_function(variant: Variant) -> Function:
    """merge(into, pitch, other, other's pitch, first, stop) merges the lanes from first to stop."""
    function = Function("merge", ["ptr", "i64", "ptr", "i64", "i64", "i64"])
    into, pitch, other, other_pitch, first, stop = function.parameters
    program, vectors = variant.program, Vectors(function, variant.width)
    with function.loop(0, stop, variant.width) as lane:
        ours = _load_rows(program.a, into + lane * 8, pitch, vectors.type)
        theirs = _load_rows(program.b, other + lane * 8, other_pitch, vectors.type)
        merged = vectors.evaluate(program.merge, ours | theirs)
        chosen = vectors.lanes_within(first - lane, stop - lane)
        _store_rows(map(chosen.choose, merged, ours.values()), into + lane * 8, pitch)
    return function


class _Kernel:
    def __init__(self, variant: Variant) -> None:
        self.variant, self.program, self.width = variant, variant.program, variant.width
        function = self.function = Function("kernel", ["ptr"], "i64")
        self.vectors = Vectors(function, variant.width)
        call = function.parameters[0]
        self.words = call.word(0, "ptr")
        tasks, shared, gathers = call.word(1), call.word(2, "ptr"), call.word(3).differs(0)
        self.job = Job(*(self.words.word(index) for index in range(len(Job._fields))))
        self.tables = Tables.of(self.program, len(variant.dtypes))
        self._read_addresses(call + 8 * len(CALL_WORDS))
        memory = self._allocate()

        own_counter = function.allocate("i64")
        own_counter.store(0)
        counter = shared.cast("ptrtoint", "i64").equals(0).choose(own_counter, shared)
        with function.repeat() as leave_if:
            first = function.emit("i64", f"atomicrmw add {counter}, {self.job.claim} monotonic")
            leave_if(first >= tasks)
            with function.loop(first, (first + self.job.claim).at_most(tasks)) as task:
                self._run_task(task, gathers, shared + 8 * PARTIALS_AT)
        function.call("free", "void", memory)
        function.finish(0)

    def _read_addresses(self, start: Value) -> None:
        def addresses() -> Iterable[Value]:
            for index in itertools.count():
                address, offset = start.word(index, "ptr"), self.variant.header_offset
                yield (address + offset).load("ptr") if offset else address

        following = iter(addresses())
        self.scores = next(following)
        self.arrays = [next(following) for _ in self.variant.dtypes]
        self.given_tables = [next(following) for _ in self.program.givens]
        if self.variant.code_dtype:
            self.codes = next(following)
        if self.variant.absorbs:
            self.state = next(following)

    def _allocate(self) -> Value:
        """Make room for each lane's state (`totals`), its givens and its open run."""
        function, program, row = self.function, self.program, self.job.pitch * 8
        # A run is followed by its weight limit and, among groups, by the samples it may yet take.
        self.run_bytes = 8 * self.width * (len(program.b) + 2)
        rows = 2 * len(program.a) + len(program.givens) + 2
        memory = function.call("malloc", "ptr", row * rows + 64)
        address = memory.cast("ptrtoint", "i64")
        with function.when(address.equals(0), rarely=True):
            function.finish(1)
        self.runs = memory + (0 - address & 63)
        self.totals = self.runs + row * (len(program.b) + 2)
        self.givens = self.totals + row * len(program.a)
        return memory

    def _run_task(self, task: Value, gathers: Value, partials: Value) -> None:
        function, job = self.function, self.job
        splits = gathers.choose(1, job.splits)
        place, split = task // splits, task % splits
        panel = place % job.panels
        column = job.columns * panel // job.panels
        columns = job.columns * (panel + 1) // job.panels - column
        self.lanes = columns * job.fold
        self.results = job.column_result_stride.equals(0).choose(1, columns)
        starts = [
            array + column * self.words.word(self.tables.column_strides + index)
            for index, array in enumerate(self.arrays)
        ]
        starts, result = self._locate(starts, place // job.panels, 0, job.outer_axes)
        self.first_result = result + column * job.column_result_stride
        self._clear_lanes()

        partial_bytes = job.pitch * (8 * len(self.program.a))
        partials += place * job.splits * partial_bytes
        with function.when(~gathers):
            first, stop = (job.units * (split + end) // job.splits for end in (0, 1))
            (self._scatter if self.variant.code_dtype else self._sweep)(starts, first, stop)
        with function.when(gathers), function.loop(0, job.splits) as part:
            self._merge(self.totals, partials + part * partial_bytes, job.pitch, 0, self.results)
        with function.when(splits > 1):
            function.call(
                "memcpy", "ptr", partials + split * partial_bytes, self.totals, partial_bytes
            )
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

    def _clear_lanes(self) -> None:
        function, job = self.function, self.job
        with function.loop(0, self.lanes + self.width - 1, self.width) as lane:
            identity = map(self.vectors.constant, self.program.identity)
            _store_rows(identity, self.totals + lane.at_most(job.pitch - self.width) * 8, job.pitch)
        if self.program.givens:
            with function.loop(0, self.lanes.at_least(self.width)) as lane:
                result = self._result(lane % self.results)
                values = (table.word(result, "double") for table in self.given_tables)
                _store_rows(values, self.givens + lane * 8, job.pitch)

    def _sweep(self, starts: list[Value], first: Value, stop: Value) -> None:
        """Take in the runs from `first` to `stop`, and leave each result's state in its lane."""
        function, job = self.function, self.job
        steps, ragged = job.rows // job.fold, job.rows % job.fold
        with function.loop(first, stop) as unit:
            segment, _ = self._locate(starts, unit // job.runs, job.outer_axes, job.segment_axes)
            step = unit % job.runs * RUN_LENGTH
            # A ragged last step starts early, and ignores the lanes that it reads again.
            is_ragged = step >= steps
            row = is_ragged.choose(job.rows - job.fold, step * job.fold)
            length = is_ragged.choose(1, (steps - step).at_most(RUN_LENGTH))
            repeated = is_ragged.choose((job.fold - ragged) * job.columns, 0)
            with function.loop(0, length, job.chunk) as chunk:
                count = (length - chunk).at_most(job.chunk)
                opens, closes = chunk.equals(0), (chunk + count).equals(length)
                cursor = Cursor(
                    self.variant, self.vectors, self.words, job, segment, row + chunk * job.fold
                )
                with function.loop(0, self.lanes, self.width) as lane:
                    self._advance(cursor, count, lane, repeated, opens, closes)

        copies = function.variable(self.lanes // self.results)
        with function.repeat() as leave_if:
            leave_if(copies.get() <= 1)
            kept = (copies.get() + 1) >> 1
            upper = self.totals + kept * self.results * 8
            self._merge(self.totals, upper, job.pitch, 0, (copies.get() - kept) * self.results)
            copies.set(kept)

    def _advance(
        self,
        cursor: Cursor,
        count: Value,
        lane: Value,
        repeated: Value,
        opens: Value,
        closes: Value,
    ) -> None:
        """The inner loop: one vector of lanes takes `count` steps, with its run in registers."""
        function, program, vectors = self.function, self.program, self.vectors
        # The last vector moves back to stay in bounds, and ignores the lanes that it reads again.
        start = lane.at_most(self.lanes - self.width).at_least(0)
        total, slot = self.totals + start * 8, self.runs + lane * (self.run_bytes // self.width)
        cursor.go_to(start)
        known = self._invariants(start)
        # What a fixed amount adds to, such as the count, is settled after the loop.
        fixed = {
            name: program.increments[statistic].detail
            for name, statistic in zip(program.b, program.statistics, strict=True)
            if statistic in program.increments and program.increments[statistic].op == "constant"
        }
        step, opening = function.variable(0), function.variable(opens)
        with function.repeat() as finish_if:
            entered = step.get()
            with function.when(opening.get(), rarely=True):
                self._begin_run(slot, total, known | cursor.load())
            run = {
                n: function.variable(v)
                for n, v in _load_rows(program.b, slot, self.width, vectors.type).items()
            }
            limit = (slot + 8 * self.width * len(run)).load(vectors.type)
            with function.repeat() as stop_if:
                stop_if(step.get().equals(count), rarely=True)
                sample = known | cursor.load()
                if program.watches_weights:
                    sample[program.weight] = vectors.evaluate([program.weight], sample)[0]
                    stop_if(vectors.any_greater(sample[program.weight], limit), rarely=True)
                sample |= {name: value.get() for name, value in run.items()}
                values = vectors.evaluate((*program.add, *program.stores), sample)
                for (name, variable), value in zip(run.items(), values, strict=False):
                    if name not in fixed:
                        variable.set(value)
                cursor.store(values[len(run) :])
                cursor.step()
                step.set(step.get() + 1)
            taken = vectors.splat((step.get() - entered).cast("sitofp", "double"))
            ended = {name: value.get() for name, value in run.items()}
            for name, amount in fixed.items():
                ended[name] = vectors.operate("fma", taken, vectors.constant(amount), ended[name])
            for index, (name, added) in enumerate(zip(program.b, program.add, strict=True)):
                if added is not name:
                    (slot + 8 * self.width * index).store(ended[name])
            finished = step.get().equals(count)
            with function.when(closes | ~finished, rarely=True):
                self._end_run(slot, total, lane.at_least(repeated) - start, self.lanes - start)
            finish_if(finished if program.watches_weights else Value(function, "i1", "true"))
            opening.set(~finished)

    def _scatter(self, starts: list[Value], first: Value, stop: Value) -> None:
        """Take in rows one by one, each in the lane of its group."""
        function, program, vectors, job = self.function, self.program, self.vectors, self.job
        dtype = self.variant.code_dtype
        assert dtype is not None
        with function.loop(0, self.lanes) as group:
            _store_rows(
                map(vectors.constant, (*program.identity, 0, 0)),
                self.runs + group * self.run_bytes,
                1,
            )
        with function.loop(first * RUN_LENGTH, (stop * RUN_LENGTH).at_most(job.rows)) as row:
            group = (self.codes + row * job.code_stride).load(element_type(dtype))
            if group.type != "i64":
                group = group.cast("zext" if dtype.startswith("u") else "sext", "i64")
            with function.when((group >= 0) & (group < self.lanes)):
                total, slot = self.totals + group * 8, self.runs + group * self.run_bytes
                limit, room = (slot + 8 * (len(program.b) + index) for index in (0, 1))
                cursor = Cursor(self.variant, vectors, self.words, job, starts, row)
                cursor.go_to(function.value(0))
                sample = self._invariants(group) | cursor.load()
                renews = room.load().equals(0)
                if program.watches_weights:
                    weight = vectors.evaluate([program.weight], sample)[0]
                    renews |= vectors.any_greater(weight, limit.load(vectors.type))
                with function.when(renews, rarely=True):
                    self._end_run(slot, total, 0, 1)
                    self._begin_run(slot, total, sample)
                    room.store(RUN_LENGTH)
                room.store(room.load() - 1)
                sample |= _load_rows(program.b, slot, 1, vectors.type)
                values = vectors.evaluate((*program.add, *program.stores), sample)
                _store_rows(values[: len(program.b)], slot, 1)
                cursor.store(values[len(program.b) :])
        with function.loop(0, self.lanes) as group:
            self._end_run(self.runs + group * self.run_bytes, self.totals + group * 8, 0, 1)

    def _begin_run(self, slot: Value, total: Value, sample: Known) -> None:
        state = _load_rows(self.program.a, total, self.job.pitch, self.vectors.type)
        _store_rows(self.vectors.evaluate(self.program.begin, sample | state), slot, self.width)

    def _end_run(self, slot: Value, total: Value, first: Index, stop: Index) -> None:
        run = _load_rows(self.program.b, slot, self.width, self.vectors.type)
        _store_rows(self.vectors.evaluate(self.program.close, run), slot, self.width)
        self._merge(total, slot, self.width, first, self.function.value(stop).at_most(self.width))

    def _merge(
        self, into: Value, other: Value, other_pitch: Index, first: Index, stop: Value
    ) -> None:
        self.function.call("merge", "void", into, self.job.pitch, other, other_pitch, first, stop)

    def _invariants(self, lane: Value) -> Known:
        """The constants, and the givens of the lanes from `lane` on."""
        known = _load_rows(
            self.program.givens, self.givens + lane * 8, self.job.pitch, self.vectors.type
        )
        for index, name in enumerate(self.program.constants):
            known[name] = self.vectors.splat(
                self.words.word(self.tables.constants + index, "double")
            )
        return known

    def _result(self, lane: Value) -> Value:
        return self.first_result + lane * self.job.column_result_stride

    def _write_scores(self) -> None:
        function, program, vectors, job = self.function, self.program, self.vectors, self.job
        dtype = self.variant.score_dtype
        size, type = ELEMENT_SIZES[dtype], element_type(dtype)
        finished = function.allocate(f"[{len(program.scores) * self.width} x double]")
        with function.loop(0, self.results, self.width) as start:
            state = _load_rows(program.a, self.totals + start * 8, job.pitch, vectors.type)
            scores = vectors.evaluate(program.scores, state | self._invariants(start))
            _store_rows((vectors.narrow(score, dtype) for score in scores), finished, self.width)
            with (
                function.loop(0, len(scores)) as row,
                function.loop(0, (self.results - start).at_most(self.width)) as lane,
            ):
                score = (finished + row * (8 * self.width) + lane * size).load(type)
                (self.scores + (row * job.results + self._result(start + lane)) * size).store(score)

    def _absorb(self) -> None:
        program, job, scalars = self.program, self.job, Vectors(self.function, 1)
        with self.function.loop(0, self.results) as lane:
            stored = self.state + self._result(lane) * 8
            known = _load_rows((*program.a, *program.carries), stored, job.results, scalars.type)
            known |= _load_rows(program.b, self.totals + lane * 8, job.pitch, scalars.type)
            _store_rows(scalars.evaluate(program.absorb, known), stored, job.results)
