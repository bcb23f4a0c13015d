"""Takes in samples that keep to their lanes: a vector goes down the rows, its run in registers."""

from xpmetrics._engines.cpu.cursor import Chunk
from xpmetrics._engines.cpu.ir import Index, Value
from xpmetrics._engines.cpu.states import States, fixed_amounts, load_rows, store_rows
from xpmetrics._engines.cpu.strips import Strip, has_long_chains, hoisted
from xpmetrics._engines.cpu.vectors import Known, Vectors
from xpmetrics._plan.scan import Program


class Sweep:
    def __init__(
        self,
        program: Program,
        vectors: Vectors,
        states: States,
        runs: Value,
        lanes: Value,
        results: Value,
    ) -> None:
        """`runs` has room for each vector's open run and, after it, the run's weight limit."""
        self._program, self._vectors, self._function = program, vectors, vectors.function
        self._states, self._runs, self.lanes, self._results = states, runs, lanes, results
        self._strip = Strip(program, vectors) if has_long_chains(program) else None

    def open(self) -> None:
        """Nothing to prepare: the first chunk of a run begins it."""

    def take(self, chunk: Chunk) -> None:
        with self._function.loop(0, self.lanes, self._vectors.width) as lane:
            self._advance(chunk, lane)

    def close(self) -> None:
        """Merge the folded rows, which leaves each result's state in its lane."""
        states, results = self._states, self._results
        copies = self._function.variable(self.lanes // results)
        with self._function.repeat() as leave_if:
            leave_if(copies.get() <= 1)
            kept = (copies.get() + 1) >> 1
            upper = states.totals + kept * results * 8
            states.merge(0, upper, states.pitch, 0, (copies.get() - kept) * results)
            copies.set(kept)

    def _advance(self, chunk: Chunk, lane: Value) -> None:
        function, program, vectors = self._function, self._program, self._vectors
        cursor, width, strip = chunk.cursor, vectors.width, self._strip
        # The last vector moves back to stay in bounds, and ignores the lanes that it reads again.
        start = lane.at_most(self.lanes - width).at_least(0)
        slot = self._runs + lane * (8 * (len(program.b) + 1))
        cursor.go_to(start)
        known = hoisted(program, vectors, self._states.invariants(vectors, start))
        if strip:
            strip.fill(chunk.steps, lambda _: cursor.read_on(), lambda _: known)

        def sample_at(step: Value) -> Known:
            return known | (strip.terms(vectors, step * width) if strip else cursor.load())

        fixed = fixed_amounts(program)  # settled after the loop
        step, opening = function.variable(0), function.variable(chunk.opens)
        with function.repeat() as finish_if:
            entered = step.get()
            with function.when(opening.get(), rarely=True):
                state = self._states.load(vectors, start)
                store_rows(vectors.evaluate(program.begin, sample_at(entered) | state), slot, width)
            begun = load_rows(program.b, slot, width, vectors.type)
            run = {name: function.variable(value) for name, value in begun.items()}
            limit = (slot + 8 * width * len(run)).load(vectors.type)
            with function.repeat() as stop_if:
                stop_if(step.get().equals(chunk.steps), rarely=True)
                sample = sample_at(step.get())
                if program.watches_weights:
                    sample[program.weight] = vectors.evaluate([program.weight], sample)[0]
                    stop_if(vectors.any_greater(sample[program.weight], limit), rarely=True)
                sample |= {name: value.get() for name, value in run.items()}
                values = vectors.evaluate((*program.add, *program.stores), sample)
                for (name, variable), value in zip(run.items(), values, strict=False):
                    if name not in fixed:
                        variable.set(value)
                cursor.write_on(values[len(run) :])
                if not strip:
                    cursor.read_on()
                step.set(step.get() + 1)
            taken = vectors.splat((step.get() - entered).cast("sitofp", "double"))
            ended = {name: value.get() for name, value in run.items()}
            for name, amount in fixed.items():
                ended[name] = vectors.operate("fma", taken, vectors.constant(amount), ended[name])
            for index, (name, added) in enumerate(zip(program.b, program.add, strict=True)):
                if added is not name:
                    (slot + 8 * width * index).store(ended[name])
            finished = step.get().equals(chunk.steps)
            with function.when(chunk.closes | ~finished, rarely=True):
                self._end_run(slot, start, lane.at_least(chunk.repeated) - start)
            finish_if(finished if program.watches_weights else Value(function, "i1", "true"))
            opening.set(~finished)

    def _end_run(self, slot: Value, lane: Value, first: Index) -> None:
        program, vectors, width = self._program, self._vectors, self._vectors.width
        run = load_rows(program.b, slot, width, vectors.type)
        store_rows(vectors.evaluate(program.close, run), slot, width)
        self._states.merge(lane, slot, width, first, (self.lanes - lane).at_most(width))
