"""The public face of resampling."""

import numbers
import operator
from typing import Any, TypeVar

import numpy

from xpmetrics._calls import batch_of, check_frame
from xpmetrics._inputs.arguments import Arguments, as_array, common_backend, gather, unwrapped
from xpmetrics._inputs.backends import NUMPY, Array, Backend
from xpmetrics._inputs.batch import Batch
from xpmetrics._inputs.frame import SKLEARN_AXIS, Frame
from xpmetrics._inputs.labels import check_labels
from xpmetrics._metric import request_of
from xpmetrics._request import Extras, Metrics, Request
from xpmetrics._resampling.distribution import score_resamples
from xpmetrics._resampling.draws import Blocks, Clusters, Rows
from xpmetrics._resampling.results import Comparison, Interval
from xpmetrics._resampling.sample import Sample
from xpmetrics._resampling.summary import summarise
from xpmetrics._scores import Scores
from xpmetrics._scoring import score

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
    if not (isinstance(confidence_level, numbers.Real) and 0 < confidence_level < 1):
        raise ValueError(f"confidence_level must lie between 0 and 1, got {confidence_level!r}")
    level, generator = float(confidence_level), numpy.random.default_rng(rng)
    request, extras = request_of(metrics, options, False)
    if request.is_ordered and block_size is None:
        raise ValueError("a metric that depends on row order needs block_size to keep that order")
    batches, dtype = _batches(request, shared, predictions, extras)
    backend, xp, frame = batches[0].backend, batches[0].backend.xp, batches[0].frame
    named = shared._asdict() | predictions | {"clusters": clusters}
    check_labels(named, len(frame.shape), request.spec.axis, bool(request.members), extras)

    with backend.quietly():
        sample = Sample(request, batches, extras)
        scheme = _scheme(sample, frame, clusters, block_size)
        estimate = sample.estimate()[:, 0, ...]
        distribution = score_resamples(sample, scheme, n_resamples, generator, progress)
        results = summarise(
            backend, estimate, distribution, scheme.can_vary, level, tests_zero=kind is Comparison
        )
        for name in results.keys() - {"n_undefined"}:
            results[name] = xp.astype(backend.detach(results[name]), dtype, copy=False)
    stacked = {name: Scores(request.keys, value) for name, value in results.items()}
    result = kind(request.keys, level, **stacked)
    return result[request.keys[0]] if isinstance(metrics, str) or callable(metrics) else result


def _batches(
    request: Request, shared: Arguments, predictions: dict[str, Any], extras: Extras
) -> tuple[list[Batch], Any]:
    """A checked batch for each prediction, all on one device, and the dtype of the results."""
    named = shared._asdict() | predictions
    backend = common_backend({name: unwrapped(value) for name, value in named.items()}, NUMPY)
    batches, dtypes = [], set()
    for prediction in predictions.values():
        given = shared._replace(y_pred=prediction)
        _, arguments = gather(
            given, request.spec.axis, members=bool(request.members), beside=backend
        )
        arguments = Arguments(*(None if a is None else backend.detach(a) for a in arguments))
        batches.append(batch_of(request, backend, arguments))
        check_frame(request, batches[-1].frame)
        dtypes.add(backend.result_dtype(arguments.y_true, arguments.y_pred))
        if backend.on_host or request.spec.nan_policy == "raise":
            score(request, *arguments, extras)  # raises for bad values as the metric itself does
    if request.spec.axis is SKLEARN_AXIS and batches[0].frame != batches[-1].frame:
        batches = [_as_vector(batch) for batch in batches]  # only (n,) and (n, 1) can differ here
    if batches[0].frame != batches[-1].frame:
        shapes = " and ".join(str(batch.frame.shape) for batch in batches)
        raise ValueError(f"pred_a and pred_b give data of shapes {shapes}; make them equal")
    return batches, dtypes.pop() if len(dtypes) == 1 else backend.float


def _as_vector(batch: Batch) -> Batch:
    xp = batch.backend.xp
    columns = {name: xp.reshape(column, (-1,)) for name, column in batch.columns.items()}
    return Batch(batch.backend, Frame((batch.frame.samples,), (0,)), columns)


def _scheme(sample: Sample, frame: Frame, clusters: Any, block_size: int | None) -> Rows:
    backend = sample.backend
    rows = backend, sample.rows, sample.rows_that_count(), backend.on_host and not sample.is_traced
    if clusters is None and block_size is None:
        return Rows(*rows)
    if clusters is not None and block_size is not None:
        raise TypeError("clusters and block_size are two ways to draw rows together; pass one")
    if len(frame.axes) != 1:
        raise ValueError(f"clusters and block_size need a single sample axis, got {frame.axes}")
    if block_size is None:
        return Clusters(*rows, _checked_clusters(clusters, backend, sample.rows))
    if (block_size := _checked_integer("block_size", block_size, 1)) >= sample.rows:
        raise ValueError(f"block_size={block_size} must be less than the {sample.rows} rows")
    return Blocks(*rows, block_size)


def _checked_clusters(clusters: Any, backend: Backend, rows: int) -> Array:
    labels = as_array(clusters, "clusters", backend)
    if not backend.dtype_name(labels.dtype).startswith(("int", "uint")):
        raise TypeError(f"clusters has dtype {labels.dtype}; pass integer labels, none missing")
    if tuple(labels.shape) != (rows,):
        raise ValueError(f"clusters has shape {tuple(labels.shape)}: give a label per row, {rows}")
    return labels


def _checked_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return operator.index(value)
