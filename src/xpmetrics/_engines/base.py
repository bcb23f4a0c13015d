"""What an engine does: run one scan over one batch."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.scan import Scan

# Columns, as in a batch, and summaries of shape (groups, outputs).
Known = Mapping[Expr, Array]
# A scan as a function of its operands, its givens and the codes if any. It returns the scores, as
# (score, group, output) in C order, and the stores as rows.
Bound = Callable[[Sequence[Array]], tuple[Array, Sequence[Array]]]


class Output(NamedTuple):
    """The array to fill with a scan's scores. Any shape of the right size will do."""

    shape: tuple[int, ...]
    dtype: Any


class Engine(abc.ABC):
    name: str

    @property
    def marks_strays(self) -> bool:
        """Whether a sample that counts, with a code outside the groups, makes their weight NaN."""
        return self.name == "cpu"

    @abc.abstractmethod
    def bind(self, scan: Scan, batch: Batch, operands: Known, output: Output) -> Bound:
        """Prepare for arrays that lie in memory as these do. The result keeps none of them."""

    def run(
        self, scan: Scan, batch: Batch, known: Known, output: Output
    ) -> tuple[Array, Sequence[Array]]:
        return self.bind(scan, batch, known, output)(inputs_of(scan, batch, known))

    @abc.abstractmethod
    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        """Return the batch's scores, and `state` with the batch merged in, perhaps in place.

        A state has the shape (statistics + carries, groups, outputs).
        """


def inputs_of(scan: Scan, batch: Batch, known: Known) -> list[Array]:
    arrays = [known[name] for name in (*scan.operands, *scan.givens)]
    return arrays if batch.codes is None else [*arrays, batch.codes]
