"""What an engine does: run one scan over one batch."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xpmetrics._inputs.backends import Array
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.scan import Scan

# Columns, as in a batch, and summaries of shape (groups, outputs).
Known = Mapping[Expr, Array]


class Output(NamedTuple):
    """The array to fill with a scan's scores. Any shape of the right size will do."""

    shape: tuple[int, ...]
    dtype: Any


class Engine(abc.ABC):
    name: str

    @abc.abstractmethod
    def run(
        self, scan: Scan, batch: Batch, known: Known, output: Output
    ) -> tuple[Array, Sequence[Array]]:
        """Return the scores, as (score, group, output) in C order, and the stores as rows."""

    @abc.abstractmethod
    def absorb(
        self, scan: Scan, batch: Batch, known: Known, output: Output, state: Array
    ) -> tuple[Array, Array]:
        """Return the batch's scores, and `state` with the batch merged in, perhaps in place.

        A state has the shape (statistics + carries, groups, outputs).
        """
