"""The lanes' states in memory: a table with a row for each statistic, and the rules on it."""

from collections.abc import Iterable, Sequence

from xpmetrics._engines.cpu.ir import Function, Index, Value
from xpmetrics._engines.cpu.vectors import Known, Vectors
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.scan import Program


def load_rows(names: Sequence[Expr], start: Value, pitch: Index, type: str) -> Known:
    """Read a table that has a row of `pitch` lanes for each name."""
    return {name: (start + pitch * (8 * row)).load(type) for row, name in enumerate(names)}


def store_rows(values: Iterable[Value], start: Value, pitch: Index) -> None:
    for row, value in enumerate(values):
        (start + pitch * (8 * row)).store(value)


def merge_function(program: Program, width: int) -> Function:
    """merge(into, pitch, other, other's pitch, first, stop) merges the lanes from first to stop."""
    function = Function("merge", ["ptr", "i64", "ptr", "i64", "i64", "i64"])
    into, pitch, other, other_pitch, first, stop = function.parameters
    vectors = Vectors(function, width)
    with function.loop(0, stop, width) as lane:
        ours = load_rows(program.a, into + lane * 8, pitch, vectors.type)
        theirs = load_rows(program.b, other + lane * 8, other_pitch, vectors.type)
        merged = [function.variable(value) for value in theirs.values()]
        has_weight = vectors.operate("not_equal", ours[program.a[0]], vectors.constant(0))
        with function.when(vectors.any(has_weight)):
            values = vectors.evaluate(program.merge, ours | theirs)
            for variable, value in zip(merged, values, strict=True):
                variable.set(value)
        chosen = vectors.lanes_within(first - lane, stop - lane)
        both = zip(merged, ours.values(), strict=True)
        values = [vectors.choose(chosen, new.get(), old) for new, old in both]
        store_rows(values, into + lane * 8, pitch)
    return function


def fixed_amounts(program: Program) -> dict[Expr, float]:
    """The parts of a run that every sample adds the same to, such as the count."""
    return {
        name: program.increments[statistic].detail
        for name, statistic in zip(program.b, program.statistics, strict=True)
        if statistic in program.increments and program.increments[statistic].op == "constant"
    }


class States:
    """The states of a task's lanes, and beside them each lane's givens."""

    def __init__(
        self, program: Program, totals: Value, givens: Value, pitch: Value, constants: Value
    ) -> None:
        self._program, self._constants = program, constants
        self.totals, self.givens, self.pitch = totals, givens, pitch

    def load(self, vectors: Vectors, lane: Value) -> Known:
        return load_rows(self._program.a, self.totals + lane * 8, self.pitch, vectors.type)

    def store(self, values: Iterable[Value], lane: Value) -> None:
        store_rows(values, self.totals + lane * 8, self.pitch)

    def merge(self, lane: Index, other: Value, pitch: Index, first: Index, stop: Index) -> None:
        """Merge in the table `other`, whose first lane goes with `lane`, from `first` to `stop`."""
        into = self.totals + lane * 8
        into.function.call("merge", "void", into, self.pitch, other, pitch, first, stop)

    def constants(self, vectors: Vectors) -> Known:
        return {
            name: vectors.splat(self._constants.word(index, "double"))
            for index, name in enumerate(self._program.constants)
        }

    def invariants(self, vectors: Vectors, lane: Value) -> Known:
        """The constants, and the givens of the lanes from `lane` on."""
        givens = load_rows(self._program.givens, self.givens + lane * 8, self.pitch, vectors.type)
        return givens | self.constants(vectors)
