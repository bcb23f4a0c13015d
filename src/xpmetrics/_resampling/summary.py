"""From the scores of resamples to bounds, a standard error and a p-value.

It is one more plan, with the sorted scores as its samples.
"""

import functools
import math
from collections.abc import Hashable

from xpmetrics._cache import remember
from xpmetrics._engines import Engine, Output
from xpmetrics._engines.runner import Runner, make_runner
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import Expr, variable
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import Plan, make_plan
from xpmetrics._plan.scan import EVERY_SAMPLE

_SCORE, _PLACE, _ESTIMATE = (variable(n, per_sample=True) for n in ("score", "place", "estimate"))
_VARIES = variable("varies", per_sample=True, boolean=True)


class Summariser:
    """Serves the distributions of one scorer."""

    def __init__(self, backend: Backend, engine: Engine) -> None:
        self._backend, self._engine = backend, engine
        self._runners: dict[Hashable, Runner] = {}

    def __call__(
        self, estimate: Array, distribution: Array, can_vary: bool | Array, level: float
    ) -> Array:
        """From arrays of (metrics, resamples, ...) to a table of (6, metrics, ...).

        Its rows are the estimate, low, high, the standard error, the p-value and the count of NaN.
        """
        backend, xp, shape = self._backend, self._backend.xp, tuple(distribution.shape)
        places = xp.arange(shape[1], dtype=backend.float, device=backend.device)
        arrays = [
            backend.dense(xp.sort(distribution, axis=1, stable=False)),
            places[None, :, *[None] * (len(shape) - 2)],
            estimate,
        ]
        if type(can_vary) is not bool:
            arrays.append(xp.reshape(can_vary, (1,) * len(shape)))
            can_vary = None
        if (run := self._runners.get(key := (shape, level, can_vary))) is None:
            columns = dict(zip((_SCORE, _PLACE, _ESTIMATE, _VARIES), arrays, strict=False))
            batch = Batch(backend, Frame(shape, (1,)), columns)
            output = Output((6, shape[0], *shape[2:]), backend.float)
            run = make_runner(
                _plan(shape[1], level, can_vary), batch, self._engine, output, columns
            )
            remember(self._runners, key, run)
        return run(arrays)[0]


@functools.lru_cache(maxsize=64)
def _plan(total: int, confidence_level: float, can_vary: bool | None) -> Plan:
    xp, tail = Namespace(), (1 - confidence_level) / 2

    def ranked(place: int) -> Expr:
        return xp.max(xp.where(_PLACE <= place, _SCORE, -math.inf))  # noqa: SIM300

    def quantile(level: float) -> Expr:
        position = level * (total - 1)
        below, above = ranked(math.floor(position)), ranked(math.ceil(position))
        between = below + (position % 1) * (above - below)
        return xp.where(xp.isinf(below), below, xp.where(xp.isinf(above), above, between))

    beyond_zero = xp.minimum(xp.count_nonzero(_SCORE <= 0), xp.count_nonzero(_SCORE >= 0))
    p_value = xp.minimum(2 * (beyond_zero + 1) / (total + 1), 1)
    undefined = xp.count_nonzero(xp.isnan(_SCORE))
    estimate = xp.max(_ESTIMATE)
    is_defined = (undefined == 0) & ~xp.isnan(estimate)
    is_defined &= xp.any(_VARIES) if can_vary is None else can_vary
    results = quantile(tail), quantile(1 - tail), xp.std(_SCORE, correction=1), p_value
    defined = (xp.where(is_defined, result, math.nan) for result in results)
    return make_plan([estimate, *defined, undefined], EVERY_SAMPLE)
