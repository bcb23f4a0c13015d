"""The public face of resampling."""

import functools
import numbers
import operator
from typing import Any, TypeVar

import numpy

from xpmetrics._inputs.arguments import Arguments
from xpmetrics._inputs.backends import Array
from xpmetrics._metric import request_of
from xpmetrics._request import Metrics
from xpmetrics._resampling.draws import Blocks, Clusters, Rows, Source
from xpmetrics._resampling.results import Comparison, Interval
from xpmetrics._resampling.setup import Setup, set_up

Result = TypeVar("Result", bound=Interval)


def bootstrap(
    metrics: Metrics,
    y_true: Any,
    y_pred: Any,
    *,
    n_resamples: int = 2000,
    confidence_level: float = 0.95,
    rng: Any = None,
    sample_weight: Any = None,
    where: Any = None,
    clusters: Any = None,
    block_size: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Interval:
    """Percentile bootstrap intervals, computed on the input's device.

    Rows are drawn with replacement, each with its weight. Rows that no output keeps are never
    drawn. The results carry no gradients.

    Args:
        metrics: One metric, or several as for `evaluate`. They share the resamples.
        rng: A seed or a `numpy.random.Generator`.
        clusters: An integer label per row. Rows with one label are drawn together.
        block_size: For a series: draw runs of this many neighbouring rows.
        progress: Show a bar, which needs tqdm.
        options: `axis`, `multioutput`, `nan_policy` and the metrics' own parameters.

    >>> result = xm.bootstrap("mae", [1, 2, 3, 4, 5, 6], [2, 2, 5, 4, 6, 8], rng=0)
    >>> print(result.estimate, result.low < result.estimate < result.high)
    1.0 True
    """
    return _resample(
        Interval, metrics, Arguments(y_true, None, sample_weight, where), {"y_pred": y_pred},
        n_resamples, confidence_level, rng, clusters, block_size, progress, options,
    )  # fmt: skip


def compare(
    metrics: Metrics,
    y_true: Any,
    pred_a: Any,
    pred_b: Any,
    *,
    n_resamples: int = 2000,
    confidence_level: float = 0.95,
    rng: Any = None,
    sample_weight: Any = None,
    where: Any = None,
    clusters: Any = None,
    block_size: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Comparison:
    """The score of `pred_a` less that of `pred_b`, with a paired interval and a p-value.

    Both are scored on the same resamples, and a sample that either one lacks is dropped for both.
    The keywords are those of `bootstrap`.

    >>> truth = [1, 2, 3, 4, 5, 6]
    >>> result = xm.compare("mae", truth, [1, 2, 4, 4, 5, 7], [3, 4, 6, 6, 8, 8], rng=0)
    >>> print(result.estimate, result.p_value < 0.05)
    -2.0 True
    """
    predictions = {"y_pred (a)": pred_a, "y_pred (b)": pred_b}
    return _resample(
        Comparison, metrics, Arguments(y_true, None, sample_weight, where), predictions,
        n_resamples, confidence_level, rng, clusters, block_size, progress, options,
    )  # fmt: skip


def _resample(
    kind: type[Result],
    metrics: Metrics,
    shared: Arguments,
    predictions: dict[str, Any],
    n_resamples: int,
    confidence_level: float,
    rng: Any,
    clusters: Any,
    block_size: int | None,
    progress: bool,
    options: dict[str, Any],
) -> Result:
    for name in options.keys() & {"groups", "n_groups"}:
        raise TypeError(
            f"a bootstrap takes no {name}: pass clusters to draw groups of rows together, "
            "or where for the interval of one group"
        )
    n_resamples = _checked_integer("n_resamples", n_resamples, 2)
    if not (isinstance(confidence_level, (float, numbers.Real)) and 0 < confidence_level < 1):
        raise ValueError(f"confidence_level must lie between 0 and 1, got {confidence_level!r}")
    level, key = float(confidence_level), _key_of_seed(rng) if type(rng) is int else _key(rng)
    request, extras = request_of(metrics, options, False)
    if request.is_ordered and block_size is None:
        raise ValueError("a metric that depends on row order needs block_size to keep that order")
    setup, given = set_up(request, shared, predictions, clusters, extras)
    scorer = setup.scorer

    with scorer.backend.quietly():
        sample = setup.sample(given, extras)
        estimate = scorer.scores(sample, 1, scorer.rows)
        setup.raise_if_faulty(estimate, given, extras)
        scheme = _scheme(setup, scorer.source(sample), clusters, block_size)
        distribution = setup.resample(sample, scheme, n_resamples, key, progress)
        table = setup.summarise(estimate, distribution, scheme.can_vary, level)
        is_one = isinstance(metrics, str) or callable(metrics)
        results = setup.results(table, distribution, is_one, tests_zero=kind is Comparison)
    return kind(request.keys, level, *results)


def _key(rng: Any) -> int:
    """The one number from which all resamples follow."""
    return int(numpy.random.default_rng(rng).integers(2**64, dtype="uint64"))


# Seeding a generator takes as long as drawing 20,000 rows.
_key_of_seed = functools.lru_cache(maxsize=64)(_key)


def _scheme(setup: Setup, source: Source, clusters: Any, block_size: int | None) -> Rows:
    if clusters is None and block_size is None:
        return Rows(source)
    if clusters is not None and block_size is not None:
        raise TypeError("clusters and block_size are two ways to draw rows together; pass one")
    if len(axes := setup.scorer.frame.axes) != 1:
        raise ValueError(f"clusters and block_size need a single sample axis, got {axes}")
    if block_size is None:
        return Clusters(source, _checked_clusters(setup.parameter("clusters", clusters), source))
    if (block_size := _checked_integer("block_size", block_size, 1)) >= source.rows:
        raise ValueError(f"block_size={block_size} must be less than the {source.rows} rows")
    return Blocks(source, block_size)


def _checked_clusters(labels: Array, source: Source) -> Array:
    if not source.backend.dtype_name(labels.dtype).startswith(("int", "uint")):
        raise TypeError(f"clusters has dtype {labels.dtype}; pass integer labels, none missing")
    if (shape := tuple(labels.shape)) != (source.rows,):
        raise ValueError(f"clusters has shape {shape}: give a label per row, {source.rows}")
    return labels


def _checked_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return operator.index(value)
