"""From a score per output to the result that the caller asked for."""

import functools
import math
from collections.abc import Hashable
from typing import Any

from xpmetrics._engines import Engine, FusedEngine, Output, execute
from xpmetrics._engines.fused import Launch
from xpmetrics._inputs.arguments import as_array
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import SKLEARN_AXIS, Frame, Shape
from xpmetrics._plan.graph import variable
from xpmetrics._plan.namespace import Namespace, Series
from xpmetrics._plan.plan import Plan, make_plan
from xpmetrics._plan.scan import EVERY_SAMPLE
from xpmetrics._request import Extras, Request
from xpmetrics._scores import Scores

_SCORE, _SHARE = variable("score", per_sample=True), variable("share", per_sample=True)


@functools.cache
def _average(weighted: bool, by_variance: bool) -> Plan:
    """Averaging over outputs is one more plan, with the outputs as its samples."""
    xp = Namespace()
    average = xp.mean(_SCORE)
    if weighted:
        share = _SHARE * _SHARE if by_variance else _SHARE  # from standard deviations
        total = xp.sum(share)
        fallback = average if by_variance else math.nan
        average = xp.where(
            total == 0, fallback, xp.sum(share * _SCORE) / xp.where(total == 0, 1, total)
        )
        average = xp.where(xp.min(_SHARE) < 0, math.nan, average)
    return make_plan([average], EVERY_SAMPLE)


def result_shape(request: Request, outputs: Shape, n_groups: int | None) -> Shape:
    """Under torch.compile the sizes are symbols, which no cache can take as keys."""
    spec, shape = request.spec, outputs
    if spec.multioutput != "raw_values":
        shape = ()
    elif spec.axis is SKLEARN_AXIS:
        shape = shape or (1,)
    if n_groups is not None:
        shape = (n_groups, *shape)
    return shape if spec.single else (len(request.keys), *shape)


class Ending:
    """Knows what to ask of the engine (`output`), and turns that into the result."""

    def __init__(self, request: Request, backend: Backend, frame: Frame, dtype: Any) -> None:
        spec = request.spec
        self._request, self._backend, self._frame = request, backend, frame
        backend.admit_mapping(Scores)
        self.result = Output(result_shape(request, frame.output_shape, frame.n_groups), dtype)
        self.averages = spec.multioutput != "raw_values" and (
            spec.multioutput != "uniform_average" or frame.outputs != 1
        )
        raw = Output((len(request.outputs), *frame.result_shape), backend.float)
        self.output = raw if self.averages else self.result
        self.is_numpy_scalar = backend is NUMPY and not self.result.shape
        self._means: dict[Hashable, Launch] = {}

    def __call__(self, scores: Array, engine: Engine, extras: Extras) -> Any:
        if self.averages:
            scores = self.averaged(scores, engine, extras)
        if not self._request.spec.single:
            return Scores(self._request.keys, scores)
        return scores[()] if self.is_numpy_scalar else scores

    def check(self, extras: Extras) -> None:
        """Raise now what calling would raise."""
        if isinstance(multioutput := self._request.spec.multioutput, Series):
            self._shares(extras[multioutput.position])

    def averaged(self, scores: Array, engine: Engine, extras: Extras) -> Array:
        multioutput = self._request.spec.multioutput
        by_variance = multioutput == "variance_weighted"
        if multioutput == "uniform_average" and self._backend.needs_gradient(scores):
            # For so few values torch's own backward costs half as much as one through Python.
            return scores.mean(2).view(self.result.shape).to(self.result.dtype)
        if multioutput == "uniform_average" and isinstance(engine, FusedEngine):
            key = engine, self._backend.describe(scores)
            if key not in self._means:
                batch = Batch(self._backend, Frame(tuple(scores.shape), (2,)), {_SCORE: scores})
                scan = _average(False, False).stages[0].scan
                self._means[key] = engine.launcher(scan, batch, batch.columns, self.result)
            return self._means[key]((scores,))
        columns = {_SCORE: scores}
        if by_variance:
            columns = {_SCORE: scores[:-1, ...], _SHARE: scores[-1:, ...]}
        elif isinstance(multioutput, Series):
            columns[_SHARE] = self._shares(extras[multioutput.position])
        batch = Batch(self._backend, Frame(tuple(columns[_SCORE].shape), (2,)), columns)
        return execute(_average(_SHARE in columns, by_variance), batch, engine, self.result)

    def _shares(self, weights: Any) -> Array:
        backend, shape = self._backend, self._frame.output_shape or (1,)
        shares = as_array(weights, "multioutput", backend)
        if tuple(shares.shape) != shape:
            raise ValueError(
                f"multioutput has shape {tuple(shares.shape)}: give one weight per output, {shape}"
            )
        if backend.on_host and not backend.is_traced(shares):
            values = backend.to_numpy(shares)
            if not (values.min() >= 0 and 0 < values.max() < math.inf):
                raise ValueError(
                    f"multioutput weights must be finite, not negative and not all 0, got {values}"
                )
        return backend.xp.reshape(shares, (1, 1, -1))
