"""An accumulator as a torchmetrics module, which is what Lightning logs."""

from typing import Any

import torch
import torchmetrics

from xpmetrics._catalogue import definition_of
from xpmetrics._request import Metrics
from xpmetrics._scores import Scores
from xpmetrics._streaming.accumulator import Accumulator
from xpmetrics._streaming.ranks import all_reduce, is_distributed

_KEY = "accumulator"


class Metric(torchmetrics.Metric):
    """Makes Lightning's `self.log` report the score of the whole epoch, over all ranks.

    Inputs are keyword-only: torchmetrics puts the prediction first, and a swap would be silent.

    Args:
        metrics: One metric gives a tensor, and a list or dict of them a dict of tensors.
        process_group: The ranks to pool. By default all.
        sync_on_compute: Whether `compute` pools the ranks.
        options: As for `Accumulator`.

    >>> import torch
    >>> from xpmetrics.torch import Metric
    >>> mae = Metric("mae")
    >>> mae.update(y_true=torch.tensor([1.0, 2.0]), y_pred=torch.tensor([1.0, 5.0]))
    >>> mae.compute()
    tensor(1.5000)
    """

    is_differentiable = False
    full_state_update = False

    def __init__(
        self,
        metrics: Metrics,
        *,
        process_group: Any = None,
        sync_on_compute: bool = True,
        **options: Any,
    ) -> None:
        # A rank that answered from its cache would leave the others waiting.
        super().__init__(
            process_group=process_group, sync_on_compute=sync_on_compute, compute_with_cache=False
        )
        # No state is registered with torch, so casting the model cannot reach it.
        self.accumulator = Accumulator(metrics, **options)
        self._is_single = isinstance(metrics, str) or callable(metrics)
        self._is_saved = False
        if self._is_single:
            direction = definition_of(self.accumulator._request.spec.asks[0].function).direction
            # torchmetrics refuses plain assignment to this.
            vars(self)["higher_is_better"] = {"higher": True, "lower": False, None: None}.get(
                direction
            )

    def update(
        self,
        *,
        y_true: Any,
        y_pred: Any,
        sample_weight: Any = None,
        where: Any = None,
        groups: Any = None,
    ) -> None:
        self.accumulator.update(
            y_true, y_pred, sample_weight=sample_weight, where=where, groups=groups
        )

    def forward(self, *, y_true: Any, y_pred: Any, **keywords: Any) -> Any:
        """Take in a batch as `update` does, and return the score of that batch alone."""
        self._forward_cache = self._tensors(self.accumulator(y_true, y_pred, **keywords))
        self._update_count += 1
        return self._forward_cache

    def compute(self) -> Any:
        return self._tensors(self._whole().compute())

    def reset(self) -> None:
        super().reset()
        self.accumulator.reset()

    def merge_state(self, incoming_state: Any) -> None:
        if not isinstance(incoming_state, Metric):
            raise TypeError(f"merge_state needs a Metric, got {type(incoming_state).__name__}")
        self.accumulator.merge(incoming_state.accumulator)
        self._update_count += incoming_state.update_count

    def persistent(self, mode: bool = False) -> None:
        """Whether `state_dict` holds the batches so far. If so, every rank must call it."""
        self._is_saved = mode

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._is_saved:
            destination[prefix + _KEY] = self._whole().state_dict()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if prefix + _KEY in state_dict:
            self.accumulator.load_state_dict(state_dict.pop(prefix + _KEY))
            self._update_count = 1
            # The state holds the samples of all ranks, so only one may resume from it.
            pools = self.sync_on_compute and is_distributed()
            if pools and torch.distributed.get_rank(self.process_group) > 0:
                self.accumulator.reset()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _whole(self) -> Accumulator:
        if self.sync_on_compute and is_distributed():
            return all_reduce(self.accumulator, self.process_group)
        return self.accumulator

    def _tensors(self, scores: Scores) -> Any:
        found = {
            key: score if isinstance(score, torch.Tensor) else torch.as_tensor(score)
            for key, score in scores.items()
        }
        return found.popitem()[1] if self._is_single else found
