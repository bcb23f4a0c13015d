"""What `bootstrap` and `compare` return."""

import itertools
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy

from xpmetrics._inputs.backends import NUMPY, backend_of
from xpmetrics._scores import Scores, format_values, html_table, text_table

_MOST_ROWS = 20  # for one metric; the rest are counted in a last row


@dataclass(frozen=True, eq=False, repr=False)
class Interval:
    """Scores with their percentile bootstrap intervals.

    For one metric each result is an array shaped like the metric's own, on the input's device.
    For several it is a `Scores` mapping, and `interval["r2"]` picks one metric.

    Attributes:
        estimate: The score of the data itself.
        low, high: The bounds of the interval.
        standard_error: The standard deviation of the resamples' scores.
        n_undefined: How many resamples scored NaN. Any makes the interval NaN.
        distribution: The score of every resample, along a new first axis.

    >>> result = xm.bootstrap(["mae", "mse"], [1, 2, 3, 4], [2, 3, 4, 5], rng=0)
    >>> result
    metric  estimate  2.5%  97.5%  standard error
    mae     1         1     1      0
    mse     1         1     1      0
    >>> float(result["mae"].high)
    1.0
    """

    metrics: tuple[str, ...]
    confidence_level: float
    estimate: Any
    low: Any
    high: Any
    standard_error: Any
    n_undefined: Any
    distribution: Any

    __iter__ = None  # or Python would try `interval[0]`

    def __getitem__(self, metric: str) -> Self:
        if metric not in self.metrics:
            raise KeyError(f"{metric!r} is not among the metrics {self.metrics}")
        results = ((field.name, getattr(self, field.name)) for field in fields(self))
        picked = {name: value[metric] for name, value in results if isinstance(value, Scores)}
        return replace(self, metrics=(metric,), **picked)

    def to_python(self) -> dict[str, Any]:
        """Floats and lists for all but the distribution; for several metrics, a dict of each."""
        results = {name: getattr(self, name) for name in (*self._headings(), "n_undefined")}
        return {
            name: value.to_python()
            if isinstance(value, Scores)
            else (backend_of(value) or NUMPY).to_numpy(value).tolist()
            for name, value in results.items()
        }

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())

    def _headings(self) -> dict[str, str]:
        tail = 50 * (1 - self.confidence_level)
        bounds = {"low": f"{tail:g}%", "high": f"{100 - tail:g}%"}
        return {"estimate": "estimate", **bounds, "standard_error": "standard error"}

    def _rows(self) -> list[tuple[str, ...]]:
        results = {metric: self[metric].to_python() for metric in self.metrics}
        headings = self._headings()
        if any(numpy.any(result["n_undefined"]) for result in results.values()):
            headings["n_undefined"] = "NaN resamples"
        rows = [("metric", *headings.values())]
        for metric, result in results.items():
            columns = [numpy.asarray(result[name]) for name in headings]
            for index in itertools.islice(numpy.ndindex(columns[0].shape), _MOST_ROWS):
                label = f"{metric}{list(index) or ''}"
                rows.append((label, *(format_values(column[index]) for column in columns)))
            if columns[0].size > _MOST_ROWS:
                rows.append((f"and {columns[0].size - _MOST_ROWS} more", *[""] * len(columns)))
        return rows


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Interval):
    """An `Interval` for the first prediction's score less the second's.

    Attributes:
        p_value: Two-sided, for no difference. It is at least `2 / (n_resamples + 1)`.

    >>> xm.compare("mae", [1, 2, 3], [3, 4, 5], [2, 3, 4], n_resamples=199, rng=0)
    metric  difference  2.5%  97.5%  standard error  p-value
    mae     1           1     1      0               0.01
    """

    p_value: Any

    def _headings(self) -> dict[str, str]:
        return super()._headings() | {"estimate": "difference", "p_value": "p-value"}
