"""The engine for any array API library, and for whatever differentiates or compiles its calls."""

import functools
from collections.abc import Sequence

from xpmetrics._engines.base import Bound, Engine, Known, Output, inputs_of
from xpmetrics._engines.portable.arithmetic import arithmetic
from xpmetrics._engines.portable.sweep import Sweep, absorbed
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.scan import Program, Scan


class Portable(Engine):
    name = "portable"

    def bind(self, scan: Scan, batch: Batch, operands: Known, output: Output) -> Bound:
        return _bound(scan, batch.backend, batch.frame, output, False)

    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        absorb = _bound(scan, batch.backend, batch.frame, output, True)
        return absorb([*inputs_of(scan, batch, known), state])


PORTABLE = Portable()


@functools.lru_cache(maxsize=512)
def _bound(scan: Scan, backend: Backend, frame: Frame, output: Output, absorbs: bool) -> Bound:
    return backend.compiled(Sweep(scan, backend, frame, output, absorbs))


def absorb_state(program: Program, backend: Backend, state: Array, other: Sequence[Array]) -> Array:
    """Merge the statistics `other` into a state with carries, and return the new state."""
    return absorbed(arithmetic(backend, False), program, state, other)
