"""The engine for any array API library, and for whatever differentiates or compiles its calls."""

from collections.abc import Sequence

from xpmetrics._engines.base import Bound, Engine, Known, Output
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._engines.portable.sweep import Sweep
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.scan import Program, Scan


class Portable(Engine):
    name = "portable"

    def bind(self, scan: Scan, batch: Batch, operands: Known, output: Output) -> Bound:
        backend, frame, grouped = batch.backend, batch.frame, batch.codes is not None

        def run(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
            batch = Batch(backend, frame, {}, arrays[-1] if grouped else None)
            known = dict(zip((*scan.operands, *scan.givens), arrays, strict=False))
            with backend.quietly():
                sweep = Sweep(scan, batch, known)
                return sweep.scores(output), sweep.stores(output.dtype)

        return run

    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        with batch.backend.quietly():
            sweep = Sweep(scan, batch, known)
            merged = absorb_state(scan.program, batch.backend, state, sweep.statistics())
            return sweep.scores(output), merged


PORTABLE = Portable()


def absorb_state(program: Program, backend: Backend, state: Array, other: Sequence[Array]) -> Array:
    """Merge the statistics `other` into a state with carries, and return the new state."""
    ours = zip((*program.a, *program.carries), backend.unstack(state), strict=True)
    known = dict(ours) | dict(zip(program.b, other, strict=True))
    return backend.xp.stack(arithmetic(backend, False)(program.absorb, known))
