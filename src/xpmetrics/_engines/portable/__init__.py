"""The engine for any array API library, and for whatever differentiates or compiles its calls."""

import functools
from collections.abc import Callable, Sequence

from xpmetrics._engines.base import Bound, Engine, Known, Output, inputs_of
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._engines.portable.sweep import Sweep
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.scan import Program, Scan


class Portable(Engine):
    name = "portable"

    def bind(self, scan: Scan, batch: Batch, operands: Known, output: Output) -> Bound:
        return _scanner(scan, batch.backend, batch.frame, output)

    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        absorb = _absorber(scan, batch.backend, batch.frame, output)
        return absorb(inputs_of(scan, batch, known), state)


PORTABLE = Portable()


@functools.lru_cache(maxsize=512)
def _scanner(scan: Scan, backend: Backend, frame: Frame, output: Output) -> Bound:
    def run(arrays: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        with backend.quietly():
            sweep = Sweep(scan, backend, frame, arrays)
            return sweep.scores(output), sweep.stores(output.dtype)

    return backend.compiled(run)


@functools.lru_cache(maxsize=512)
def _absorber(
    scan: Scan, backend: Backend, frame: Frame, output: Output
) -> Callable[[Sequence[Array], Array], tuple[Array, Array]]:
    def absorb(arrays: Sequence[Array], state: Array) -> tuple[Array, Array]:
        with backend.quietly():
            sweep = Sweep(scan, backend, frame, arrays)
            return sweep.scores(output), absorb_state(
                scan.program, backend, state, sweep.statistics()
            )

    return backend.compiled(absorb)


def absorb_state(program: Program, backend: Backend, state: Array, other: Sequence[Array]) -> Array:
    """Merge the statistics `other` into a state with carries, and return the new state."""
    ours = zip((*program.a, *program.carries), backend.unstack(state), strict=True)
    known = dict(ours) | dict(zip(program.b, other, strict=True))
    return backend.xp.stack(arithmetic(backend, False)(program.absorb, known))
