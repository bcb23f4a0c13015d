"""The steps that need all samples at once: quantiles, ranks, pairs and lags."""

from xpmetrics._engines.order.steps import run_steps

__all__ = ["run_steps"]
