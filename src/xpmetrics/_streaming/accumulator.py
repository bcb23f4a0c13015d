"""The public face of streaming."""

import contextlib
import copy
import enum
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from sys import modules
from typing import Any, Self

from xpmetrics._calls import check_frame, fitting_of
from xpmetrics._compiling import DYNAMO, graph_builder, uncompiled
from xpmetrics._compiling.handles import enrol
from xpmetrics._ending import Ending
from xpmetrics._engines import Engine, Output, choose_engine, execute, forced_engine
from xpmetrics._engines.base import Known
from xpmetrics._faults import has_nan, raise_if_faulty, stray_codes
from xpmetrics._inputs.arguments import Arguments, gather
from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import SKLEARN_AXIS, Frame, Shape
from xpmetrics._lending import dtype_for, given_back, lent, views_of
from xpmetrics._naive import naive_scores
from xpmetrics._prepared import Shelf, fingerprint
from xpmetrics._request import DEFAULT_METRICS, Extras, Metrics, Request, parse
from xpmetrics._scores import Scores
from xpmetrics._streaming import checkpoint
from xpmetrics._streaming.tallies import moved, new_tally
from xpmetrics._streaming.tally import Add, Tally


class _Bond(enum.Enum):
    """What the next batch must have in common with the state."""

    NOTHING = enum.auto()  # new or reset
    SHAPE = enum.auto()  # loaded, so it follows the batch to its device
    SHAPE_AND_DEVICE = enum.auto()


_HELD = _Bond.SHAPE_AND_DEVICE  # an enum member takes long to look up


class Accumulator:
    """Scores a stream of batches as if they had come in one call.

    The state appears on the device of the first batch. It has constant size, unless a metric needs
    all samples at once (see `list_metrics`): then a copy of each batch is kept.

    Args:
        metrics: As for `evaluate`.
        options: `axis`, `multioutput`, `nan_policy`, `n_groups` and the metrics' own parameters.

    >>> acc = xm.Accumulator(["r2", "mse"])
    >>> acc.update([1, 2, 4], [2, 1, 5])
    >>> acc.update([7, 11], [5, 12])
    >>> acc.compute()
    metric  score
    r2      0.878788
    mse     1.6
    """

    def __init__(self, metrics: Metrics = DEFAULT_METRICS, **options: Any) -> None:
        request, extras = parse(metrics, options)
        self._begin(request, tuple(map(_own_copy, extras)))

    def _begin(self, request: Request, extras: Extras) -> Self:
        self._request, self._extras = request, extras
        self._tally: Tally | None = None
        self._bond = _Bond.NOTHING
        self._narrow = True  # every batch so far asks for float32 results
        # Prepared calls on the present tally. An update comes with its tally and its narrowness.
        self._updates: Shelf[tuple[Add, Tally, bool]] = Shelf()
        self._computes: dict[Hashable, Callable[[], Scores]] = {}
        self._lock = threading.Lock()
        self._handle: Array = None
        enrol(self)
        return self

    def update(
        self,
        y_true: Any,
        y_pred: Any,
        *,
        sample_weight: Any = None,
        where: Any = None,
        groups: Any = None,
    ) -> None:
        """Take in a batch, without waiting for its device."""
        self._take(False, (y_true, y_pred, sample_weight, where, groups))

    def __call__(
        self,
        y_true: Any,
        y_pred: Any,
        *,
        sample_weight: Any = None,
        where: Any = None,
        groups: Any = None,
    ) -> Scores:
        """Take in a batch, and return the scores of that batch alone."""
        return self._take(True, (y_true, y_pred, sample_weight, where, groups))  # type: ignore[no-any-return]

    def compute(self) -> Scores:
        """The scores of all batches since the last reset: NaN if there were none."""
        return uncompiled(self._compute)

    def _compute(self) -> Scores:
        with self._lock:
            if self._tally is None:
                frame = Frame((1,), (0,), self._request.spec.n_groups)
                return self._no_scores(NUMPY, frame, narrow=False)
            if (key := (forced_engine(), self._narrow)) not in self._computes:
                self._computes[key] = self._prepare_compute(self._tally)
            return self._computes[key]()

    def reset(self) -> None:
        """Forget all batches. The state keeps its address, so a captured CUDA graph stays valid."""
        uncompiled(self._reset)

    def _reset(self) -> None:
        with self._lock:
            if self._tally is not None:
                self._tally.clear()
            self._settle(self._tally, _Bond.NOTHING, self._narrow)

    def merge(self, other: "Accumulator") -> Self:
        """Take in all that `other` has seen, from any device, and return this accumulator."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"merge needs an Accumulator, got {type(other).__name__}")
        settings = checkpoint.settings(other._request)
        checkpoint.check_settings(self._request, settings, "the other accumulator")
        theirs = other._tally
        # The replays of a CUDA graph can fill a state that counts as reset.
        if theirs is not None and not (other._bond is _Bond.NOTHING and theirs.is_empty()):
            with self._lock:
                self._absorb(theirs, other._narrow)
        return self

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of plain values and tensors, which every later release can load."""
        with self._lock:
            return checkpoint.write(self._request, self._tally, self._narrow)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a snapshot. It moves to the device of the next batch."""
        loaded, narrow = checkpoint.read(self._request, state)
        if loaded is None:
            self.reset()
            return
        with self._lock:
            ours = self._tally
            if ours is not None and ours.shape == loaded.shape:
                ours.load(loaded.on_host())  # in place, for the sake of CUDA graphs
                loaded = ours
            self._settle(loaded, _Bond.SHAPE, narrow)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._request, self._extras, self.state_dict()

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        request, extras, state = pickled
        self._begin(request, extras).load_state_dict(state)

    def __repr__(self) -> str:
        return f"Accumulator({list(self._request.keys)})"

    def _take(self, scored: bool, arguments: tuple[Any, ...]) -> Any:
        if DYNAMO in modules and (graph := graph_builder()):
            return graph.update(self._handle, self._request, arguments, scored)
        with self._lock:
            try:
                shortcut, tally, narrow = self._updates[fingerprint(scored, *arguments)]
            except LookupError:
                pass
            else:
                scores = shortcut(arguments)
                if self._bond is not _HELD or narrow < self._narrow:
                    self._hold(tally, narrow)
                return scores
            return self._take_unfamiliar(scored, Arguments(*arguments))

    def _take_unfamiliar(self, scored: bool, given: Arguments) -> Scores | None:
        """All that can refuse a batch comes before the first change."""
        request = self._request
        owner, gathered = self._gather(given)
        fitting = fitting_of(request, owner, gathered)
        frame = fitting.frame
        narrow = owner.result_dtype(gathered.y_true, gathered.y_pred) != owner.float
        if frame.samples == 0 and frame.outputs:
            return self._no_scores(owner, frame, narrow) if scored else None
        check_frame(request, frame)
        if owner.is_traced(*(array for array in gathered if array is not None)):
            raise TypeError(
                "an Accumulator cannot take traced or transformed arrays; update it outside"
            )
        is_column = request.spec.axis is SKLEARN_AXIS and frame.output_shape == (1,)
        tally = self._tally_for(owner, () if is_column else frame.output_shape)
        backend, arguments, extras = tally.backend, gathered, self._extras_for(tally)
        if backend is not owner:
            arguments = Arguments(*views_of(owner, gathered))
            fitting = fitting_of(request, backend, arguments)
        batch = fitting(arguments)
        engine = choose_engine(backend, batch.columns.values())
        output, finish = self._ending(tally, frame, engine, narrow)
        givens = naive_scores(request, backend, frame, extras)
        inspects = request.spec.nan_policy == "raise"
        if inspects:
            _raise_if_faulty(request, batch, engine, givens)

        scores = tally.add(batch, engine, output if scored else None, givens)
        self._hold(tally, narrow)

        if not inspects and _are_used_in_place(given, gathered, owner):

            def as_update(add: Add) -> tuple[Add, Tally, bool]:
                take = add if backend is owner else lambda arrays: add(views_of(owner, arrays))
                return (lambda arrays: finish(take(arrays))) if scored else take, tally, narrow

            add = tally.prepare_add(fitting, batch, engine, output if scored else None, givens)
            with contextlib.suppress(LookupError):
                self._updates.keep(fingerprint(scored, *given), add.wrapped(as_update))
        return finish(scores) if scored else None

    def _gather(self, given: Arguments) -> tuple[Backend, Arguments]:
        request, tally = self._request, self._tally
        if given.groups is not None and request.spec.n_groups is None:
            raise TypeError("groups needs n_groups, given when the Accumulator is made")
        home = tally.owner if tally and self._bond is _Bond.SHAPE_AND_DEVICE else NUMPY
        backend, found = gather(
            given,
            request.spec.axis,
            members=bool(request.members),
            beside=home,
            extras=self._extras,
        )
        return backend, Arguments(*(None if a is None else backend.detach(a) for a in found))

    def _absorb(self, theirs: Tally, narrow: bool) -> None:
        ours = self._tally
        owner = ours.owner if ours and self._bond is not _Bond.NOTHING else theirs.owner
        tally = self._tally_for(owner, theirs.shape)
        tally.merge(
            theirs if theirs.backend is tally.backend else moved(theirs, tally.backend, lends=False)
        )
        self._hold(tally, narrow)

    def _pooled(self, states: Iterable[Mapping[str, Any]]) -> "Accumulator":
        """A new accumulator that has seen all `states`, on the device of this one if it has any."""
        pooled = Accumulator.__new__(Accumulator)._begin(self._request, self._extras)
        for state in states:
            tally, narrow = checkpoint.read(self._request, state)
            if tally is not None:
                pooled._absorb(tally, narrow)
        if pooled._tally and self._tally:
            pooled._tally = moved(pooled._tally, self._tally.owner)
        return pooled

    def _tally_for(self, owner: Backend, shape: Shape) -> Tally:
        """The tally that data of this kind goes into. Nothing changes until `_hold`."""
        tally = self._tally
        if tally is not None and tally.owner is owner and tally.shape == shape:
            return tally
        if owner.is_capturing():
            raise RuntimeError(
                "an Accumulator needs one update, and then reset(), before a CUDA graph captures it"
            )
        if tally is None or self._bond is _Bond.NOTHING:
            return new_tally(self._request, owner, shape)
        if tally.shape != shape:
            raise ValueError(
                f"the outputs have shape {shape}, but earlier ones had {tally.shape}; "
                "call reset() first"
            )
        return moved(tally, owner)

    def _hold(self, tally: Tally, narrow: bool) -> None:
        """`tally` has taken in more samples."""
        narrow &= self._narrow or self._bond is _Bond.NOTHING
        self._settle(tally, _Bond.SHAPE_AND_DEVICE, narrow)

    def _settle(self, tally: Tally | None, bond: _Bond, narrow: bool) -> None:
        if tally is not self._tally:
            self._updates = Shelf()
            self._computes.clear()
        self._tally, self._bond, self._narrow = tally, bond, narrow

    def _extras_for(self, tally: Tally) -> Extras:
        if tally.backend is tally.owner:
            return self._extras
        return lent(self._request, tally.owner, self._extras)

    def _ending(
        self, tally: Tally, frame: Frame, engine: Engine, narrow: bool
    ) -> tuple[Output, Callable[[Array], Scores]]:
        """What to ask of the engine, and the way from that to the result."""
        owner, backend, extras = tally.owner, tally.backend, self._extras_for(tally)
        dtype = dtype_for(backend, owner, _result_dtype(owner, narrow))
        ending = Ending(self._request, backend, frame, dtype)
        ending.check(extras)
        if backend is owner:
            return ending.output, lambda scores: ending(scores, engine, extras)
        return ending.output, lambda scores: given_back(owner, ending(scores, engine, extras))

    def _no_scores(self, backend: Backend, frame: Frame, narrow: bool) -> Scores:
        shape, dtype = Ending(self._request, backend, frame, _result_dtype(backend, narrow)).result
        nans = backend.xp.full(shape, math.nan, dtype=dtype, device=backend.device)
        return Scores(self._request.keys, nans)

    def _prepare_compute(self, tally: Tally) -> Callable[[], Scores]:
        request, engine = self._request, choose_engine(tally.backend, ())
        output, finish = self._ending(tally, tally.frame, engine, self._narrow)
        frame = _batch_frame(request, tally)
        givens = naive_scores(request, tally.backend, frame, self._extras_for(tally))
        scores = tally.prepare_scores(engine, output, givens)
        return lambda: finish(scores())


def _result_dtype(owner: Backend, narrow: bool) -> Any:
    return owner.xp.float32 if narrow and owner is not NUMPY else owner.float


def _batch_frame(request: Request, tally: Tally) -> Frame:
    """Training series line up with the batches, whose samples lie along `axis`."""
    axis, outputs = request.spec.axis, tally.shape
    axis = axis[0] if isinstance(axis, tuple) else axis if isinstance(axis, int) else 0
    axis %= len(outputs) + 1
    return tally.frame._replace(shape=(*outputs[:axis], 1, *outputs[axis:]), axes=(axis,))


def _raise_if_faulty(request: Request, batch: Batch, engine: Engine, givens: Known) -> None:
    backend = batch.backend
    if batch.codes is not None:
        stray_codes(request, batch, may_raise=True)
    output = Output((len(request.outputs), *batch.frame.result_shape), backend.float)
    if has_nan(execute(request.plan(batch.columns), batch, engine, output, givens), backend):
        raise_if_faulty(request, batch, givens, needs_weight=False)


def _are_used_in_place(given: Arguments, gathered: Arguments, backend: Backend) -> bool:
    """Whether a kernel may read the caller's own arrays, as none had to be converted."""
    return all(
        before is after or (backend_of(before) is backend and backend.is_same(before, after))
        for before, after in zip(given, gathered, strict=True)
    )


def _own_copy(value: Any) -> Array:
    backend = backend_of(value)
    return copy.deepcopy(value) if backend is None else backend.copy(value)
