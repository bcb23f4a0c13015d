"""Chooses the kind of tally, and the library that keeps it."""

from xpmetrics._inputs.backends import Backend
from xpmetrics._inputs.frame import Shape
from xpmetrics._lending import worker_for
from xpmetrics._request import Request, is_mergeable
from xpmetrics._streaming.moments import Moments
from xpmetrics._streaming.samples import Samples
from xpmetrics._streaming.tally import Tally


def new_tally(request: Request, owner: Backend, shape: Shape, *, lends: bool = True) -> Tally:
    kind = Moments if all(map(is_mergeable, request.outputs)) else Samples
    worker = worker_for(owner, many_calls=kind is Samples) if lends else owner
    return kind(request, owner, worker, shape)


def moved(tally: Tally, owner: Backend, *, lends: bool = True) -> Tally:
    copy = new_tally(tally.request, owner, tally.shape, lends=lends)
    copy.load(tally.on_host())
    return copy
