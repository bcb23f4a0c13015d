"""The way of one call: convert the arguments, find or prepare the call, run it."""

from typing import Any

from xpmetrics._calls import Call, check_frame, prepare_call
from xpmetrics._inputs.arguments import Arguments, gather, holds_dask
from xpmetrics._inputs.backends import Array, Backend
from xpmetrics._naive import naive_scores
from xpmetrics._prepared import Prepared, Shelf, fingerprint
from xpmetrics._request import Extras, Request

_calls: Shelf[Call] = Shelf()


def score(
    request: Request, y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras
) -> Any:
    try:
        call = _calls[fingerprint(request, y, p, weight, mask, codes)]
    except LookupError:
        pass
    else:
        return call(y, p, weight, mask, codes, extras)

    given = Arguments(y, p, weight, mask, codes)
    if holds_dask(given):
        return _score_lazily(request, given, extras)
    backend, arguments = gather(
        given, request.spec.axis, members=bool(request.members), extras=extras
    )
    try:
        key = fingerprint(request, *arguments)
    except LookupError:
        return _prepare(request, backend, arguments).exact(*arguments, extras)
    call = _calls.find(key) or _calls.keep(key, _prepare(request, backend, arguments))
    return call(*arguments, extras)


def _score_lazily(request: Request, given: Arguments, extras: Extras) -> Any:
    from xpmetrics._chunked.arrays import line_up
    from xpmetrics._chunked.graph import score_chunks

    data = line_up(request, given, extras)
    check_frame(request, data.frame)
    naive = naive_scores(request, data.backend, data.frame, extras)
    return score_chunks(request, data, naive, extras)


def _prepare(request: Request, backend: Backend, arguments: Arguments) -> Prepared[Call]:
    if arguments.groups is None or request.spec.n_groups is not None:
        return prepare_call(request, backend, arguments)

    def counting(y: Any, p: Any, weight: Any, mask: Any, codes: Any, extras: Extras) -> Any:
        counted = request.with_groups(_count_groups(backend, codes))
        return score(counted, y, p, weight, mask, codes, extras)

    return Prepared(counting, lambda _: counting)


def _count_groups(backend: Backend, codes: Array) -> int:
    if backend.is_traced(codes):
        raise ValueError("groups cannot be counted under a compiler or transform; pass n_groups")
    if 0 in codes.shape:
        return 1
    largest = backend.view_in_numpy(codes).max() if backend.on_host else backend.xp.max(codes)
    return max(1, int(largest) + 1)
