"""What an accumulator remembers of its samples."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from xpmetrics._engines import Engine, Output
from xpmetrics._engines.base import Known
from xpmetrics._faults import stray_codes
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.fitting import Fitting
from xpmetrics._inputs.frame import Frame, Shape
from xpmetrics._prepared import Prepared
from xpmetrics._request import Request

# Takes in the five arguments of an update, and returns what `Tally.add` would.
Add = Callable[[Sequence[Array]], Array]


class Tally(abc.ABC):
    """The samples so far, for results of one shape, on one device."""

    def __init__(self, request: Request, owner: Backend, backend: Backend, shape: Shape) -> None:
        """Batches and results are arrays of `owner`. Within, they are lent to `backend`."""
        self.request, self.owner, self.backend, self.shape = request, owner, backend, shape
        self.frame = Frame((*shape, 1), (len(shape),), request.spec.n_groups)

    @abc.abstractmethod
    def add(self, batch: Batch, engine: Engine, output: Output | None, givens: Known) -> Array:
        """Take in a batch. With an `output`, return the batch's own scores."""

    def prepare_add(
        self, fitting: Fitting, batch: Batch, engine: Engine, output: Output | None, givens: Known
    ) -> Prepared[Add]:
        """`add` for checked arguments that lie in memory as those of this batch do."""
        detach = self.backend.detach

        def add(arguments: Sequence[Array]) -> Array:
            detached = [a if a is None else detach(a) for a in arguments]
            return self.add(fitting(detached), engine, output, givens)

        return Prepared(add)

    @abc.abstractmethod
    def prepare_scores(self, engine: Engine, output: Output, givens: Known) -> Callable[[], Array]:
        """A function that scores whatever the tally holds when it is called."""

    @abc.abstractmethod
    def is_empty(self) -> bool:
        """This may wait for the device."""

    @abc.abstractmethod
    def clear(self) -> None: ...

    @abc.abstractmethod
    def merge(self, other: Self) -> None:
        """Take in a tally of the same request, shape and backend."""

    @abc.abstractmethod
    def arrays(self) -> dict[str, Array]:
        """The content, under lasting names. The arrays may be views of it."""

    @abc.abstractmethod
    def load(self, arrays: Mapping[str, Array]) -> None:
        """Replace the content with NumPy `arrays`, or raise ValueError and change nothing."""

    def on_host(self) -> dict[str, Array]:
        arrays = {name: self.backend.to_numpy(array) for name, array in self.arrays().items()}
        return {
            n: a.astype("float32") if a.dtype.name == "bfloat16" else a for n, a in arrays.items()
        }

    def _unmarked_strays(self, batch: Batch, engine: Engine) -> Array | None:
        if batch.codes is None or engine.marks_strays:
            return None
        return stray_codes(self.request, batch, may_raise=False)


def check_stored(arrays: Mapping[str, Array], name: str, shape: Shape) -> None:
    if name not in arrays:
        raise ValueError(f"it lacks {name!r}")
    if arrays[name].shape != shape:
        raise ValueError(f"{name!r} has shape {arrays[name].shape}, not {shape}")
