"""For PyTorch training loops: `all_reduce` over ranks, and `Metric` for Lightning."""

from typing import TYPE_CHECKING

from xpmetrics._streaming.ranks import all_reduce

__all__ = ["Metric", "all_reduce"]

if TYPE_CHECKING:
    from xpmetrics._streaming.module import Metric
else:

    def __getattr__(name: str) -> type:
        if name != "Metric":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from xpmetrics._streaming.module import Metric  # needs torchmetrics

        return Metric
