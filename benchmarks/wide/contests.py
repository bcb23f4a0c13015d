"""For each interface, our call and the steps in which the rivals do the same job."""

import dataclasses
import importlib
import math
from functools import partial
from operator import itemgetter

import numpy as np
import torch

import xpmetrics as xm
from benchmarks import rivals
from benchmarks.data import group_codes, held_as, installed, pair, uniform
from benchmarks.timing import Step
from benchmarks.wide.cases import RESAMPLES

BATCHES = 8


def make_inputs(case):
    wide = "float64" if case.dtype == "float64" else "float32"
    y, p = pair(case.shape, wide, case.device, members=case.rows[0].members)
    if len(case.shape) > 1:  # unlike columns, so that a pooled score does not pass for their mean
        scale = uniform(case.shape[1], 0.5, 2, wide, case.device)
        y, p = y.mul_(scale), p.mul_(scale)
    if "int" in case.dtype:
        y, p = y.mul_(100), p.mul_(100)
    return [laid_out(values.to(getattr(torch, case.dtype)), case.layout) for values in (y, p)]


def laid_out(tensor, layout):
    if layout == "strided":
        return tensor.repeat_interleave(2, dim=-1)[..., ::2]
    return tensor.t().contiguous().t() if layout == "Fortran" else tensor


def preparation(name, form, *tensors):
    """Work that comes before any rival's call. It is counted once, in its faster library."""
    calls = {name: partial(form, *tensors)}
    if rivals.suit_numpy(tensors):
        calls[f"{name} in NumPy"] = partial(form, *(tensor.numpy() for tensor in tensors))
    return Step(calls, expected=None)


def index_rows(keep, *arrays):
    return [array[keep] for array in arrays]


def drop_missing(y, p, *others):
    missing = (y != y) | (p != p)
    return index_rows(~(missing.any(1) if y.ndim > 1 else missing), y, p, *others)


def columns(case, y, p, function):
    """Our call with its weights and masks, and the rivals' steps on the rows that count."""
    steps, options, tensors = [], {}, [y, p]
    if case.weighted:
        wide = "float64" if case.dtype == "float64" else "float32"
        tensors.append(uniform(len(y), 0.1, 2, wide, case.device))
        options["sample_weight"] = held_as(case.container, tensors[2])
    if case.missing:
        keep = torch.rand(len(y), device=case.device) < 0.9
        keep[:6] = True
        if case.missing == "where":
            options["where"] = held_as(case.container, keep)
            steps.append(preparation("indexing", index_rows, keep, *tensors))
        else:
            y[~keep], options["nan_policy"] = math.nan, "omit"
            steps.append(preparation("indexing", drop_missing, *tensors))
        tensors = index_rows(keep, *tensors)
    held = [held_as(case.container, values) for values in (y, p)]
    if case.container in ("list", "pandas", "polars"):
        given = [*held, *(options[key] for key in options.keys() - {"nan_policy"})]
        steps.append(Step({"asarray": lambda: [np.asarray(x) for x in given]}, expected=None))
    return partial(function, *held, **options), steps, tensors


def function(case, y, p):
    (row,) = case.rows
    ours, steps, tensors = columns(case, y, p, row.metric)
    return ours, [*steps, rivals.scoring(row, *tensors)]


def evaluate(case, y, p):
    metrics = {row.key: row.metric for row in case.rows}
    ours, steps, tensors = columns(case, y, p, partial(xm.evaluate, metrics=metrics))
    if rivals.is_narrow(y):
        steps.append(preparation("a cast", rivals.widen_all, *tensors))
        tensors = rivals.widen_all(*tensors)
    for row in case.rows:
        step = rivals.scoring(row, *tensors)
        steps.append(dataclasses.replace(step, expected=itemgetter(row.key)))
    return ours, steps


def regression_metric(case, y, p):
    (row,) = case.rows
    method = rivals.peer_of(row.key, "permetrics").bind(xm)
    ours, steps, tensors = columns(case, y, p, method)
    return ours, [*steps, rivals.scoring(row, *tensors)]


def in_batches(*arrays):
    step = -(-len(arrays[0]) // BATCHES)
    return [[array[at : at + step] for array in arrays] for at in range(0, len(arrays[0]), step)]


def stream(metric, batches):
    metric.reset()
    for batch in batches:
        metric.update(*batch)
    return metric.compute()


def joining(form):
    """Keep the batches, and score them all at the end."""

    def joined(score, y, p):
        join = torch.cat if isinstance(y, torch.Tensor) else np.concatenate
        parts = list(zip(*in_batches(y, p), strict=True))
        return lambda: form(score, *map(join, parts))()

    return joined


def accumulator(case, y, p):
    (row,) = case.rows
    batches = in_batches(held_as(case.container, y), held_as(case.container, p))
    ours = partial(stream, xm.Accumulator({"score": row.metric}), batches)
    joined = rivals.scoring(row, y, p, around=joining)
    step = Step(
        {f"{name} on joined batches": call for name, call in joined.rivals.items()},
        {f"{name} on joined batches": call for name, call in joined.workarounds.items()},
        itemgetter("score"),
    )
    for peer in row.peers:
        if peer.library in ("torchmetrics", "torcheval") and installed(peer.module):
            metric = rivals.streaming_metric(peer, y)
            if metric is not None:
                step.rivals[f"{peer.library} class"] = partial(stream, metric, in_batches(p, y))
    return ours, [step]


def scorer(case, y, p):
    (row,) = case.rows
    base, metrics = (importlib.import_module(f"sklearn.{name}") for name in ("base", "metrics"))

    class Echo(base.RegressorMixin, base.BaseEstimator):
        def predict(self, features):
            return features

    def scoring(score, y, p):
        return partial(metrics.make_scorer(lambda y, p: score(y, p)), Echo(), p, y)

    higher = next(info.direction == "higher" for info in xm.list_metrics() if info.name == row.name)
    step = Step(
        rivals.peer_calls(row.peers, (y, p), scoring),
        rivals.handwritten_calls(row, (y, p), scoring),
        lambda ours: ours if higher else -ours,
    )
    return partial(xm.scorer(row.metric), Echo(), p.numpy(), y.numpy()), [step]


def groups(case, y, p):
    (row,) = case.rows
    codes = group_codes(len(y), case.width, case.device)
    truth, prediction, held = (held_as(case.container, values) for values in (y, p, codes))
    ours = partial(row.metric, truth, prediction, groups=held, n_groups=case.width)
    return ours, [rivals.grouping(row, y, p, codes, case.width)]


def bootstrap(case, y, p):
    (row,) = case.rows
    held = (held_as(case.container, values) for values in (y, p))
    ours = partial(xm.bootstrap, row.metric, *held, n_resamples=RESAMPLES, rng=0)
    return ours, [rivals.resampling(row, y, p, RESAMPLES)]


def backward(case, y, p):
    (row,) = case.rows
    p.requires_grad_()
    return rivals.gradient(row.metric, y, p), [rivals.differentiating(row, y, p)]


CONTESTS = {
    "function": function,
    "evaluate": evaluate,
    "Accumulator": accumulator,
    "RegressionMetric": regression_metric,
    "scorer": scorer,
    "groups": groups,
    "bootstrap": bootstrap,
    "backward": backward,
}
