"""Names the cause of a NaN score, where the contract asks for an error.

Every fault makes a score NaN in the engine, so sound data is never searched for one.
"""

import functools
import math

import numpy

from xpmetrics._engines import Output, choose_engine, execute
from xpmetrics._engines.base import Known
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._inputs.batch import GROUPS, Batch
from xpmetrics._inputs.frame import Frame
from xpmetrics._plan.graph import Expr, as_number
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import MASK, SAMPLE_WEIGHT, Y_TRUE, Plan, make_plan, make_sampling
from xpmetrics._plan.scan import EVERY_SAMPLE, Sampling
from xpmetrics._request import Request, any_nan

NO_WEIGHT = "sample_weight is 0 for every sample; give some a positive weight"
_FEW = 100  # values, which Python reads sooner than a library starts two loops


def has_nan(scores: Array, backend: Backend) -> bool:
    if backend.engine == "cpu":
        if not scores.ndim:
            return math.isnan(scores.item())
        if math.prod(scores.shape) <= _FEW:
            return any(map(math.isnan, scores.ravel().tolist()))
    return bool(backend.xp.any(scores != scores))


def raise_if_faulty(
    request: Request, batch: Batch, givens: Known | None = None, *, needs_weight: bool = True
) -> None:
    if batch.codes is not None:
        stray_codes(request, batch, may_raise=True)
    raise_if_bad_samples(request, batch, needs_weight=needs_weight)
    for fault, reason in request.forbidden:
        if _anywhere(fault, batch, request.sampling(batch.columns), givens):
            raise ValueError(reason)


def raise_if_bad_samples(request: Request, batch: Batch, *, needs_weight: bool) -> None:
    """The faults of weights and missing values, which are the same for every metric."""
    xp = Namespace()
    batch = Batch(batch.backend, batch.frame._replace(n_groups=None), batch.columns)
    if SAMPLE_WEIGHT in batch.columns:
        unweighted = make_sampling([], weighted=False, masked=MASK in batch.columns, omit=False)
        if _anywhere(xp.any(~(SAMPLE_WEIGHT >= 0) | xp.isinf(SAMPLE_WEIGHT)), batch, unweighted):
            raise ValueError(
                "sample_weight holds a negative, NaN or infinite value; use 0 to drop a sample"
            )
        if needs_weight and not _anywhere(xp.any(SAMPLE_WEIGHT != 0), batch, EVERY_SAMPLE):
            raise ValueError(NO_WEIGHT)
    sampling = request.sampling(batch.columns)
    if request.spec.nan_policy == "raise":
        for column in request.data:
            if _anywhere(any_nan([column]), batch, sampling):
                name = "y_true" if column is Y_TRUE else "y_pred"
                raise ValueError(
                    f"{name} holds NaN; fix it, or drop such pairs with nan_policy='omit'"
                )


def _are_in_range(codes: Array, count: int, backend: Backend) -> bool:
    values = backend.view_in_numpy(codes)
    return bool(numpy.minimum.reduce(values) >= 0 and numpy.maximum.reduce(values) < count)


def stray_codes(request: Request, batch: Batch, *, may_raise: bool) -> Array | None:
    """Whether a sample that counts has a code outside the groups. None if known not to."""
    backend, xp, count = batch.backend, batch.backend.xp, batch.frame.n_groups
    codes = batch.codes
    assert count is not None
    if backend.on_host and not backend.is_traced(codes) and _are_in_range(codes, count, backend):
        return None
    shape = tuple(
        size if axis in batch.frame.axes else 1 for axis, size in enumerate(batch.frame.shape)
    )
    columns = batch.columns | {GROUPS: xp.reshape(codes, shape)}
    pooled = Batch(backend, Frame(batch.frame.shape, tuple(range(len(shape)))), columns)
    fault = Namespace().any((GROUPS < 0) | (count <= GROUPS))
    stray = _evaluate(fault, pooled, request.sampling(columns))[0, 0, 0] > 0
    if may_raise and bool(stray):
        raise ValueError(
            f"groups holds a code outside 0 to {count - 1}; fix it or mask it with where"
        )
    return stray


def _anywhere(
    condition: Expr, batch: Batch, sampling: Sampling, givens: Known | None = None
) -> bool:
    return bool(batch.backend.xp.any(_evaluate(condition, batch, sampling, givens) > 0))


def _evaluate(
    condition: Expr, batch: Batch, sampling: Sampling, givens: Known | None = None
) -> Array:
    backend = batch.backend
    batch = batch._replace(columns={c: backend.detach(a) for c, a in batch.columns.items()})
    engine = choose_engine(backend, batch.columns.values())
    output = Output((1, *batch.frame.result_shape), backend.float)
    return execute(_plan(condition, sampling), batch, engine, output, givens)


@functools.lru_cache(maxsize=256)
def _plan(condition: Expr, sampling: Sampling) -> Plan:
    return make_plan([as_number(condition)], sampling)
