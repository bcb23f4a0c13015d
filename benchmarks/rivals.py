"""The peers of tests/references.py in their best fair form for each kind of job.

A peer's inputs are already arrays of its own library when the clock starts.
"""

import importlib
import inspect
from functools import partial

import numpy as np
import torch

import xpmetrics as xm
from benchmarks.data import FIVE, installed
from benchmarks.handwritten import EXPRESSIONS, Columns, Groups
from benchmarks.timing import Step, agree
from tests import references


def directly(score, *arrays):
    return partial(score, *arrays)


def peer_calls(peers, tensors, form=directly, suffix=""):
    """`form(score, *arrays)` makes the call to time from a peer's function and its own arrays."""
    calls = {}
    for peer in (peer for peer in peers if installed(peer.module)):
        name, score = peer.library + suffix, peer.function
        if peer.takes_tensors:
            calls[name] = form(score, *tensors)
        elif suit_numpy(tensors):
            calls[name] = form(score, *(tensor.numpy() for tensor in tensors))
        elif tensors[0].is_cuda and peer.library in ("scikit-learn", "scipy"):
            calls[name] = partial(with_array_api, form(score, *tensors))
    return calls


def suit_numpy(tensors):
    return not any(t.is_cuda or t.requires_grad or t.dtype == torch.bfloat16 for t in tensors)


def with_array_api(call):
    with importlib.import_module("sklearn").config_context(array_api_dispatch=True):
        return call()


def host_calls(peers, tensors, form=directly):
    """The NumPy peers of data that NumPy cannot view: on a GPU, or in bfloat16."""

    def copying(score):
        readable = (t.float() if t.dtype == torch.bfloat16 else t for t in tensors)
        return form(score, *(tensor.cpu().numpy() for tensor in readable))()

    on_host = (peer for peer in peers if not peer.takes_tensors and installed(peer.module))
    calls = {f"{peer.library} on a NumPy copy": partial(copying, peer.function) for peer in on_host}
    return {} if suit_numpy(tensors) else calls


def handwritten_calls(row, tensors, form=directly, samples=Columns):
    if row.name not in EXPRESSIONS:
        return {}
    expression = partial(EXPRESSIONS[row.name], **row.parameters)

    def score(*arrays):
        return expression(samples(*arrays))

    calls = {"hand-written torch": form(score, *tensors)}
    if suit_numpy(tensors):
        calls["hand-written NumPy"] = form(score, *(tensor.numpy() for tensor in tensors))
    return calls


def weighted(score, y, p, weight):
    return partial(score, y, p, sample_weight=weight)


def by_column(score, y, p, *weight):
    form = weighted if weight else directly
    return lambda: [form(score, y[:, j], p[:, j], *weight)() for j in range(y.shape[1])]


def widen_all(*arrays):
    return [
        a.float() if isinstance(a, torch.Tensor) else a.astype("float32", copy=False)
        for a in arrays
    ]


def widening(form):
    return lambda score, *arrays: lambda: form(score, *widen_all(*arrays))()


def scoring(row, y, p, weight=None, around=lambda form: form):
    """The score of each column. `around` adds work to every form of call."""
    tensors = (y, p) if weight is None else (y, p, weight)
    peers = [peer for peer in row.peers if weight is None or peer.weighted]
    whole = [peer for peer in peers if y.ndim == 1 or peer.columns]
    forms = directly if weight is None else weighted, directly, by_column
    form, plain, looped = (around(widening(form) if is_narrow(y) else form) for form in forms)
    rivals = peer_calls(whole, tensors, around(forms[0]))
    if is_narrow(y):
        rivals |= peer_calls(whole, tensors, form, " after a cast")
    workarounds = handwritten_calls(row, tensors, plain)
    (workarounds if y.is_cuda else rivals).update(host_calls(whole, tensors, form))
    if y.ndim > 1:
        rivals |= peer_calls(told_the_outputs(whole, y.shape[1]), tensors, form, " per output")
        workarounds |= peer_calls(peers, tensors, looped, " in a loop")
    return Step(rivals, workarounds)


def told_the_outputs(peers, count):
    """Some functions of torchmetrics pool the columns, unless they are given `num_outputs`."""
    for peer in peers:
        if peer.library == "torchmetrics" and installed(peer.module):
            function = getattr(importlib.import_module(peer.module), peer.name)
            if takes_outputs(function):
                yield references.torchmetrics(peer.name, **peer.options, num_outputs=count)


def takes_outputs(function):
    return "num_outputs" in inspect.signature(function).parameters


def is_narrow(tensor):
    return tensor.dtype not in (torch.float32, torch.float64)


def grouping(row, y, p, codes, n_groups):
    def by_group(score, y, p, codes):
        def call():
            order = codes.argsort()
            counts = (torch if isinstance(codes, torch.Tensor) else np).bincount(codes)
            ends = counts.cumsum(0).tolist()
            truth, prediction = y[order], p[order]
            bounds = zip([0, *ends], ends, strict=False)
            return [score(truth[start:end], prediction[start:end]) for start, end in bounds]

        return call

    tensors, samples = (y, p, codes), partial(Groups, n_groups=n_groups)
    loops = peer_calls(row.peers, tensors, by_group, " in a loop")
    loops |= handwritten_calls(row, tensors, by_group) if not row.peers else {}
    loops |= host_calls(row.peers, tensors, by_group)
    return Step(handwritten_calls(row, tensors, samples=samples), loops)


def resamples_per_batch(y):
    """Few enough to stay in a CPU's cache, or enough to fill a GPU."""
    return max(1, (2**27 if y.is_cuda else 2**18) // len(y))


def resampling_tolerance(n_resamples):
    """Other draws give another standard error: allow five times their typical gap."""
    return 5 / n_resamples**0.5


def scipy_bootstrap(row, y, p, n_resamples):
    def statistic(y, p, axis):
        return EXPRESSIONS[row.name](Columns(y.T, p.T), **row.parameters)

    options = {"n_resamples": n_resamples, "batch": resamples_per_batch(y), "method": "percentile"}
    call = partial(importlib.import_module("scipy.stats").bootstrap, paired=True, rng=0, **options)
    return lambda: call((y.numpy(), p.numpy()), statistic, vectorized=True).standard_error


def resampling(row, y, p, n_resamples):
    """The standard error of the score."""
    batch = resamples_per_batch(y)

    def drawing(array):
        if isinstance(array, torch.Tensor):
            return partial(torch.randint, len(array), device=array.device)
        return partial(np.random.default_rng(0).integers, 0, len(array))

    def one_by_one(score, y, p):
        draw = drawing(y)
        return lambda: np.std(
            [float(score(y[i], p[i])) for i in (draw((len(y),)) for _ in range(n_resamples))]
        )

    def gathered(score, y, p):
        draw, join = drawing(y), torch.cat if isinstance(y, torch.Tensor) else np.concatenate
        sizes = [min(batch, n_resamples - done) for done in range(0, n_resamples, batch)]
        return lambda: join(
            [
                score(y[i].swapaxes(0, 1), p[i].swapaxes(0, 1))
                for i in (draw((size, len(y))) for size in sizes)
            ]
        ).std()

    loops = peer_calls(row.peers, (y, p), one_by_one, " in a loop")
    loops |= host_calls(row.peers, (y, p), one_by_one)
    return Step(handwritten_calls(row, (y, p), gathered), loops, lambda ours: ours.standard_error)


def gradient(score, y, p):
    def call():
        value = score(y, p)
        return torch.autograd.grad(value.mean() if value.ndim else value, p)[0]

    return call


def differentiating(row, y, p):
    peers = [peer for peer in row.peers if peer.takes_tensors]
    written = handwritten_calls(row, (y, p), gradient)
    return Step(peer_calls(peers, (y, p), gradient), written)


def streaming_metric(peer, y):
    """The class that accumulates what a function of torchmetrics or torcheval computes."""
    module = importlib.import_module(peer.module.replace(".functional", ""))
    classes = {name.lower(): kind for name, kind in vars(module).items() if isinstance(kind, type)}
    kind = classes.get(peer.name.replace("_", ""))
    if kind is None:
        return None
    sized = y.ndim > 1 and takes_outputs(kind)
    return kind(**peer.options, **({"num_outputs": y.shape[1]} if sized else {})).to(y.device)


def peer_of(name, library):
    return next(peer for peer in references.BY_KEY[name].peers if peer.library == library)


def five_in_a_collection(y):
    import torchmetrics

    metrics = {
        short: streaming_metric(peer_of(name, "torchmetrics"), y) for short, name in FIVE.items()
    }
    return torchmetrics.MetricCollection(metrics)


def five_updates(y, p):
    """A torchmetrics collection's `update`, if its scores are ours."""
    collection = five_in_a_collection(y)
    collection.update(p, y)
    ours, theirs = xm.evaluate(y, p, list(FIVE)), collection.compute()
    same = all(agree(ours[short], theirs[short], 1e-3) for short in FIVE)
    return Step({"torchmetrics update": partial(collection.update, p, y)} if same else {}, {}, None)


def only(row, y, p, *libraries):
    return Step(peer_calls([peer for peer in row.peers if peer.library in libraries], (y, p)))


def is_one_pass(row):
    # The catalogue describes default parameters. These others add a sort, a pass or a series.
    streams = next(info.streams for info in xm.list_metrics() if info.name == row.name)
    return streams and not any(word in row.key for word in ("iqr", "d2_tweedie", "period"))
