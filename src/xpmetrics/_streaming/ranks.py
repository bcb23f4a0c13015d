"""Pools accumulators over the ranks of torch.distributed."""

from typing import Any

import torch
from torch import distributed

from xpmetrics._streaming.accumulator import Accumulator


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def all_reduce(acc: Accumulator, group: Any = None) -> Accumulator:
    """Return a new accumulator that has seen the batches of all ranks. `acc` stays as it was.

    Every rank of `group` must call this, with data or without. It waits for the device. With no
    process group it returns a copy.

    >>> from xpmetrics.torch import all_reduce
    >>> acc = xm.Accumulator("mse")
    >>> acc.update([1, 2, 4], [2, 1, 5])
    >>> all_reduce(acc).compute().to_python()
    {'mse': 1.0}
    """
    if not isinstance(acc, Accumulator):
        raise TypeError(f"all_reduce needs an Accumulator, got {type(acc).__name__}")
    state = acc.state_dict()
    if not is_distributed():
        return acc._pooled([state])
    if distributed.get_rank(group) < 0:
        raise ValueError("this rank is not in group; call all_reduce only on its members")
    # A pickled tensor would come to life on the sender's GPU.
    arrays = state["arrays"].items()
    state["arrays"] = {name: a.cpu() if isinstance(a, torch.Tensor) else a for name, a in arrays}
    # Whole states travel, since a rank with no data does not know the shape of the others'.
    states = [state] * distributed.get_world_size(group)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        distributed.all_gather_object(states, state, group)
    return acc._pooled(states)
