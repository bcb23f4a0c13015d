"""Takes in the arrays of a bootstrap and hands back its results, prepared once for each layout."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

from xpmetrics._cache import remember
from xpmetrics._calls import check_frame, fitting_of
from xpmetrics._faults import has_nan
from xpmetrics._inputs.arguments import Arguments, as_array, common_backend, gather, unwrapped
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import SKLEARN_AXIS, Frame
from xpmetrics._inputs.labels import check_labels
from xpmetrics._lending import dtype_for, given_back, worker_for
from xpmetrics._prepared import fingerprint
from xpmetrics._request import Extras, Request
from xpmetrics._resampling.distribution import Resampler
from xpmetrics._resampling.sample import Sample, Scorer
from xpmetrics._resampling.summary import Summariser
from xpmetrics._scores import Scores
from xpmetrics._scoring import score

Given = Sequence[Sequence[Array]]  # the five arguments, for each prediction

_setups: dict[Hashable, "Setup"] = {}


def set_up(
    request: Request, shared: Arguments, predictions: dict[str, Any], clusters: Any, extras: Extras
) -> tuple["Setup", Given]:
    """Convert and check the arguments, unless arrays just like them have passed before."""
    y, _, weight, mask, _ = shared
    given: Given = [(y, p, weight, mask, None) for p in predictions.values()]
    if (setup := _setups.get(_key(request, given))) and clusters is None:
        return setup, given

    named, axis, members = shared._asdict() | predictions, request.spec.axis, bool(request.members)
    home = common_backend({name: unwrapped(value) for name, value in named.items()}, NUMPY)
    given = [gather(Arguments(*each), axis, members=members, beside=home)[1] for each in given]
    if (setup := _setups.get(key := _key(request, given))) is None:
        setup = Setup(request, home, given)
        if key is not None:
            remember(_setups, key, setup)
    ndim = len(setup.scorer.frame.shape)
    check_labels(named | {"clusters": clusters}, ndim, axis, members, extras)
    return setup, given


def _key(request: Request, given: Given) -> Hashable:
    try:
        return tuple([fingerprint(request, *arguments) for arguments in given])
    except LookupError:
        return None


class Setup:
    """All that depends only on the arrays' types, shapes and strides."""

    def __init__(self, request: Request, home: Backend, given: Given) -> None:
        arrays = [array for arguments in given for array in arguments if array is not None]
        dtypes = {home.result_dtype(y_true, y_pred) for y_true, y_pred, *_ in given}
        dtype = dtypes.pop() if len(dtypes) == 1 else home.float
        backend = worker_for(home, arrays, many_calls=True)
        self._request, self._home, self._backend = request, home, backend
        self._dtype = dtype_for(backend, home, dtype)
        self._count_dtype = backend.xp.int64 if home.float == home.xp.float64 else backend.xp.int32
        self._borrow = home.detach if home is backend else home.view_in_numpy
        home.admit_mapping(Scores)

        given = self._borrowed(given)
        self._fittings = [fitting_of(request, backend, Arguments(*each)) for each in given]
        for fitting in self._fittings:
            check_frame(request, fitting.frame)
        first, last = self._fittings[0].frame, self._fittings[-1].frame
        self._flattens = first != last  # without `axis`, only (n,) and (n, 1) can differ here
        if self._flattens and request.spec.axis is not SKLEARN_AXIS:
            raise ValueError(
                f"pred_a and pred_b give data of shapes {first.shape} and {last.shape}; "
                "make them equal"
            )
        self.scorer = Scorer(request, self._batches(given))
        self.resample = Resampler(self.scorer)
        self.summarise = Summariser(backend, self.scorer.engine)

    def sample(self, given: Given, extras: Extras) -> Sample:
        if extras:
            names = map(self._request.name_of_extra, range(len(extras)))
            extras = tuple(map(self.parameter, names, extras))
        return self.scorer.sample(self._batches(self._borrowed(given)), extras)

    def parameter(self, name: str, value: Any) -> Array:
        return self._borrow(as_array(value, name, self._home))

    def raise_if_faulty(self, estimate: Array, given: Given, extras: Extras) -> None:
        """Every fault makes the estimate NaN. The metric itself then names it."""
        if self.scorer.can_read:
            is_suspect = has_nan(estimate, self._backend)
        else:
            is_suspect = self._request.spec.nan_policy == "raise"
        for y, p, weight, mask, _ in given if is_suspect else ():
            score(self._request, y, p, weight, mask, None, extras)

    def results(
        self, table: Array, distribution: Array, is_one: bool, *, tests_zero: bool
    ) -> list[Any]:
        """The fields of an `Interval` or a `Comparison`: `Scores`, or one metric's arrays."""
        backend, xp = self._backend, self._backend.xp
        if is_one:
            table, distribution = table[:, 0, ...], distribution[0, ...]
        counts = xp.astype(table[5, ...], self._count_dtype)
        if table.dtype != self._dtype:
            table = xp.astype(table, self._dtype)
            distribution = xp.astype(distribution, self._dtype)
        if self._home is NUMPY:
            rows, counts = [*table], counts[()]  # single values as scalars
        else:
            rows = [table[row, ...] for row in range(4 + tests_zero)]
        results = [*rows[:4], counts, distribution, *rows[4 : 4 + tests_zero]]
        if not is_one:
            results = [Scores(self._request.keys, value) for value in results]
        if self._home is backend:
            return results
        return [given_back(self._home, result) for result in results]

    def _batches(self, given: Given) -> list[Batch]:
        batches = [*map(operator.call, self._fittings, given)]
        return [*map(_as_vector, batches)] if self._flattens else batches

    def _borrowed(self, given: Given) -> Given:
        """The arguments with no gradients, in the library that does the work."""
        if self._home is NUMPY:
            return given
        return [[a if a is None else self._borrow(a) for a in arguments] for arguments in given]


def _as_vector(batch: Batch) -> Batch:
    xp = batch.backend.xp
    columns = {name: xp.reshape(column, (-1,)) for name, column in batch.columns.items()}
    return Batch(batch.backend, Frame((batch.frame.samples,), (0,)), columns)
