"""The public face of streaming."""

import contextlib
import copy
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

from xpmetrics._cache import remember
from xpmetrics._ending import Ending
from xpmetrics._engines import FusedEngine, Output, choose_engine, execute
from xpmetrics._faults import has_nan, raise_if_faulty, stray_codes
from xpmetrics._inputs.arguments import Arguments, gather
from xpmetrics._inputs.backends import NUMPY, Backend, backend_of
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import SKLEARN_AXIS, Shape
from xpmetrics._request import DEFAULT_METRICS, Metrics, parse
from xpmetrics._scores import Scores
from xpmetrics._scoring import batch_of, check_frame, fingerprint, naive_scores, pick_operands
from xpmetrics._streaming import checkpoint
from xpmetrics._streaming.tallies import Moments, Tally, new_tally, streaming_scan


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
        self._request, extras = parse(metrics, options)
        self._extras = tuple(map(_own_copy, extras))
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._tally: Tally | None = None
        self._narrow = True  # every batch so far asks for float32 results
        # Until the next batch, a state that was reset may change shape, and a loaded one device.
        self._is_reset = self._is_loaded = False
        self._launches: dict[Hashable, Callable[[tuple[Any, ...]], Any]] = {}
        self._lock = threading.Lock()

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
        with self._lock:
            if self._tally is None:
                return self._scores_of(new_tally(self._request, NUMPY, ()), False, extras=False)
            return self._scores_of(self._tally, self._narrow)

    def reset(self) -> None:
        """Forget all batches. The state keeps its address, so a captured CUDA graph stays valid."""
        with self._lock:
            if self._tally is not None:
                self._tally.clear()
            self._is_reset = True
            self._launches.clear()

    def merge(self, other: "Accumulator") -> Self:
        """Take in all that `other` has seen, from any device, and return this accumulator."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"merge needs an Accumulator, got {type(other).__name__}")
        checkpoint.check_settings(
            self._request, checkpoint.settings(other._request), "the other accumulator"
        )
        theirs = other._tally
        if theirs is None:
            return self
        with self._lock:
            keeps_place = self._tally is not None and not self._is_reset
            if keeps_place and other._is_reset and self._shape != theirs.frame.output_shape:
                return self
            backend = (
                self._tally.backend if self._tally is not None and keeps_place else theirs.backend
            )
            tally, narrow = (
                self._tally_for(backend, theirs.frame.output_shape),
                self._narrow or not keeps_place,
            )
            tally.merge(theirs if theirs.backend is backend else theirs.moved_to(backend))
            self._settle(tally, narrow and other._narrow)
            self._is_reset = other._is_reset and not keeps_place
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
            if self._tally is not None and self._shape == loaded.frame.output_shape:
                self._tally.load(
                    {n: loaded.backend.to_numpy(a) for n, a in loaded.arrays().items()}
                )
                loaded = self._tally
            self._launches.clear()
            self._settle(loaded, narrow)
            self._is_loaded = True

    def __getstate__(self) -> tuple[Any, ...]:
        return self._request, self._extras, self.state_dict(), self._is_reset

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        self._request, self._extras, state, is_reset = pickled
        self._start_afresh()
        self.load_state_dict(state)
        self._is_reset = is_reset

    def __repr__(self) -> str:
        return f"Accumulator({list(self._request.keys)})"

    @property
    def _shape(self) -> Shape | None:
        return None if self._tally is None else self._tally.frame.output_shape

    def _take(self, scored: bool, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            try:
                launch = self._launches[fingerprint(scored, *arguments)]
            except LookupError:
                return self._take_unfamiliar(scored, Arguments(*arguments))
            return launch(arguments)

    def _take_unfamiliar(self, scored: bool, given: Arguments) -> Scores | None:
        request = self._request
        if given.groups is not None and request.spec.n_groups is None:
            raise TypeError("groups needs n_groups, given when the Accumulator is made")
        is_placed = self._tally is not None and not (self._is_reset or self._is_loaded)
        home = self._tally.backend if self._tally is not None and is_placed else NUMPY
        backend, arguments = gather(
            given, request.spec.axis, members=bool(request.members), beside=home
        )
        arguments = Arguments(*(None if a is None else backend.detach(a) for a in arguments))
        batch = batch_of(request, backend, arguments)
        frame, arrays = batch.frame, list(batch.columns.values())
        shape = frame.output_shape
        if request.spec.axis is SKLEARN_AXIS and shape == (1,):
            shape = ()
        narrow = backend.result_dtype(arguments.y_true, arguments.y_pred) != backend.float
        if frame.samples == 0 and frame.outputs:
            return self._scores_of(new_tally(request, backend, shape), narrow) if scored else None
        check_frame(request, frame)
        if backend.is_traced(*arrays):
            raise TypeError(
                "an Accumulator cannot take traced or transformed arrays; update it outside"
            )

        tally, engine = self._tally_for(backend, shape), choose_engine(backend, arrays)
        ending = Ending(request, backend, frame, backend.xp.float32 if narrow else backend.float)
        ending.check(self._extras)
        givens = naive_scores(request, backend, frame, self._extras)
        if request.spec.nan_policy == "raise":
            self._raise_if_faulty(batch, givens)
        scores = tally.add(batch, engine, ending.output if scored else None, givens)
        self._settle(tally, narrow and (self._narrow or self._is_reset))

        is_one_launch = not (
            request.members or givens or frame.n_groups or request.spec.nan_policy == "raise"
        )
        if is_one_launch and isinstance(tally, Moments) and isinstance(engine, FusedEngine):
            self._remember_launch(scored, given, arguments, batch, tally, engine, ending)
        return ending(scores, engine, self._extras) if scored else None

    def _remember_launch(
        self,
        scored: bool,
        given: Arguments,
        arguments: Arguments,
        batch: Batch,
        tally: Moments,
        engine: FusedEngine,
        ending: Ending,
    ) -> None:
        """Later batches that lie in memory as this one does go straight to the kernel."""
        backend, extras, state = batch.backend, self._extras, tally.state
        for before, after in zip(given, arguments, strict=True):
            if before is not after and (
                backend_of(before) is not backend
                or backend.address(before) != backend.address(after)
            ):
                return
        scan = streaming_scan(self._request, self._request.sampling(batch.columns), scored)
        output = ending.output if scored else tally.no_output
        launch, pick = (
            engine.launcher(scan, batch, batch.columns, output, absorbs=True),
            pick_operands(scan),
        )

        def update(arguments: tuple[Any, ...]) -> Scores | None:
            scores = launch((*pick(arguments), state))
            return ending(scores, engine, extras) if scored else None

        with contextlib.suppress(LookupError):
            remember(self._launches, fingerprint(scored, *given), update)

    def _tally_for(self, backend: Backend, shape: Shape) -> Tally:
        """The tally that data of this kind goes into. Nothing changes until `_settle`."""
        tally = self._tally
        if tally is not None and tally.backend is backend and self._shape == shape:
            return tally
        if backend.is_capturing():
            raise RuntimeError(
                "an Accumulator needs one update, and then reset(), before a CUDA graph captures it"
            )
        if tally is None or self._is_reset:
            return new_tally(self._request, backend, shape)
        if self._shape != shape:
            raise ValueError(
                f"the outputs have shape {shape}, but earlier ones had {self._shape}; call reset() first"
            )
        return tally.moved_to(backend)

    def _settle(self, tally: Tally, narrow: bool) -> None:
        if tally is not self._tally:
            self._launches.clear()
        self._tally, self._narrow = tally, narrow
        self._is_reset = self._is_loaded = False

    def _raise_if_faulty(self, batch: Batch, givens: Mapping[Any, Any]) -> None:
        request, backend = self._request, batch.backend
        if batch.codes is not None:
            stray_codes(request, batch, may_raise=True)
        output = Output((len(request.outputs), *batch.frame.result_shape), backend.float)
        engine = choose_engine(backend, batch.columns.values())
        if has_nan(execute(request.plan(batch.columns), batch, engine, output, givens), backend):
            raise_if_faulty(request, batch, needs_weight=False)

    def _scores_of(self, tally: Tally, narrow: bool, *, extras: bool = True) -> Scores:
        request, backend = self._request, tally.backend
        if not extras:  # without data there is no shape to check array parameters against
            request = request.replace(multioutput="uniform_average")
        ending = Ending(
            request,
            backend,
            tally.frame,
            backend.xp.float32 if narrow and backend is not NUMPY else backend.float,
        )
        givens = (
            self._naive_scores(tally)
            if extras
            else dict.fromkeys(request.naive_scores, NUMPY.xp.ones(tally.frame.result_shape))
        )
        scores = tally.scores(ending.output, givens)
        return ending(scores, choose_engine(backend, [scores]), self._extras)  # type: ignore[no-any-return]

    def _naive_scores(self, tally: Tally) -> Mapping[Any, Any]:
        """Training series line up with the batches, whose samples lie along `axis`."""
        axis, outputs = self._request.spec.axis, tally.frame.output_shape
        axis = axis[0] if isinstance(axis, tuple) else axis if isinstance(axis, int) else 0
        axis %= len(outputs) + 1
        frame = tally.frame._replace(shape=(*outputs[:axis], 1, *outputs[axis:]), axes=(axis,))
        return naive_scores(self._request, tally.backend, frame, self._extras)


def _own_copy(value: Any) -> Any:
    backend = backend_of(value)
    return (
        copy.deepcopy(value)
        if backend is None
        else backend.xp.asarray(backend.detach(value), copy=True)
    )
