"""Pictures of predictions and scores. Each function takes a matplotlib Axes and returns it.

The data stays on its device: only a grid of counts or a few scores come to the host.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

try:
    from matplotlib.axes import Axes
    from matplotlib.colors import LogNorm
    from matplotlib.patches import Wedge
except ImportError as error:
    raise ImportError("xpmetrics.plot needs matplotlib: pip install matplotlib") from error

from xpmetrics._binning import Points, Span
from xpmetrics._evaluate import evaluate
from xpmetrics._inputs.arguments import Arguments
from xpmetrics._metric import metric
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.namespace import Namespace
from xpmetrics._plan.plan import Y_PRED, Y_TRUE
from xpmetrics._resampling.results import Comparison, Interval

__all__ = ["intervals", "predicted_vs_true", "residuals", "taylor_diagram"]

_GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8, "linestyle": "--"}
_GRID: dict[str, Any] = {"color": "0.85", "linewidth": 0.6, "zorder": 0}
_CORRELATIONS = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99)
_MARKERS = "osD^vPX"
_MOST_NAMED = 20  # models in a legend
_MOST_BINS = 4095  # float32 must count the cells exactly


def predicted_vs_true(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    where: Any = None,
    bins: int | None = None,
    extent: Sequence[float] | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The density of predictions against true values, with the line of a perfect fit.

    All outputs are pooled. Pairs that are not finite are left out, and the picture says how many.

    Args:
        bins: Cells along each side. By default from 30 to 200, by the number of points.
        extent: Left, right, bottom and top. By default all points fit.

    >>> from matplotlib.figure import Figure
    >>> predicted_vs_true([1, 2, 4], [1, 3, 4], ax=Figure().add_subplot()).get_ylabel()
    'predicted'
    """
    points = Points(Arguments(y_true, y_pred, sample_weight, where), Y_TRUE, Y_PRED)
    key = colorbar and ("samples" if sample_weight is None else "weight")
    ax = _density(points, bins, extent, key, ax, same_spans=True)
    corner = ax.get_xlim()[0]
    ax.axline((corner, corner), slope=1, **_GUIDE)
    ax.set(xlabel="true", ylabel="predicted")
    return ax


def residuals(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    where: Any = None,
    bins: int | None = None,
    extent: Sequence[float] | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The density of `y_true - y_pred` against predictions. Keywords as in `predicted_vs_true`.

    >>> from matplotlib.figure import Figure
    >>> residuals([1, 2, 4], [1, 3, 4], ax=Figure().add_subplot()).get_ylabel()
    'true - predicted'
    """
    points = Points(Arguments(y_true, y_pred, sample_weight, where), Y_PRED, Y_TRUE - Y_PRED)
    key = colorbar and ("samples" if sample_weight is None else "weight")
    ax = _density(points, bins, extent, key, ax, same_spans=False)
    ax.axhline(0, **_GUIDE)
    ax.set(xlabel="predicted", ylabel="true - predicted")
    return ax


def taylor_diagram(
    y_true: Any,
    predictions: Any,
    *,
    labels: Sequence[Any] | None = None,
    sample_weight: Any = None,
    where: Any = None,
    nan_policy: str = "propagate",
    ax: Axes | None = None,
) -> Axes:
    """Models by correlation (the angle) and by spread relative to the truth (the radius).

    A model's distance from the truth is its centred RMSE over the truth's standard deviation, so
    the diagram does not show bias. Taylor (2001). It draws on ordinary, not polar, axes.

    Args:
        predictions: A mapping of names to predictions, or an array of shape (models, samples).
        labels: Names for the models. Up to 20 get a legend.

    >>> from matplotlib.figure import Figure
    >>> ax = taylor_diagram([1, 2, 4], {"knn": [1, 3, 4]}, ax=Figure().add_subplot())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['knn']
    """
    options = {"sample_weight": sample_weight, "where": where, "nan_policy": nan_policy}
    is_named = isinstance(predictions, Mapping)
    places = []
    for y_pred in predictions.values() if is_named else [predictions]:
        sizes = {"multioutput": "raw_values"} if is_named else {"axis": -1}
        scores = evaluate(y_true, y_pred, [_along_truth, _off_truth], **options, **sizes)
        places.append(numpy.reshape(list(scores.to_python().values()), (2, -1)))
        if is_named and places[-1].shape[1] > 1:
            raise ValueError("each prediction must have one output; flatten it, or pick a column")
    if not places:
        raise ValueError("predictions is empty; give at least one model")
    along, off = numpy.concatenate(places, axis=1)
    names = _checked_labels(list(predictions) if is_named and labels is None else labels, len(off))
    drawn = numpy.isfinite(along) & numpy.isfinite(off)

    ax = _axes(ax)
    radius = 1.15 * numpy.hypot(along, off).max(where=drawn, initial=1.1)
    _taylor_grid(ax, radius, both_signs=bool((along[drawn] < 0).any()))
    if names is None or len(names) > _MOST_NAMED:
        ax.plot(along, off, "o", markersize=3, alpha=0.6, clip_on=False)
    else:
        markers = [
            ax.plot(x, y, _MARKERS[index % len(_MARKERS)], clip_on=False)[0]
            for index, (x, y) in enumerate(zip(along, off, strict=True))
        ]
        legend = ax.legend(
            markers, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    _note_missing(ax, int((~drawn).sum()), "undefined")
    return ax


def intervals(
    results: Interval | Mapping[Any, Interval],
    *,
    labels: Sequence[Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Scores with their intervals, a row for each.

    Args:
        results: What `bootstrap` or `compare` returned, or a mapping of names to such results.
        labels: Names for the rows, such as the models along an array's axis.

    >>> from matplotlib.figure import Figure
    >>> result = xm.bootstrap("mae", [1, 2, 4], [1, 3, 4], rng=0)
    >>> intervals({"knn": result}, ax=Figure().add_subplot()).get_xlabel()
    'mae, 95% interval'
    """
    named = dict(results) if isinstance(results, Mapping) else {"": results}
    if not named or not all(isinstance(result, Interval) for result in named.values()):
        raise TypeError("results must come from bootstrap or compare, alone or in a mapping")
    metrics = {key for result in named.values() for key in result.metrics}
    names, rows = [], []
    for name, result in named.items():
        for key in result.metrics:
            values = result[key].to_python()
            table = numpy.stack([values[part] for part in ("estimate", "low", "high")], axis=-1)
            for index in numpy.ndindex(table.shape[:-1]):
                parts = name, key if len(metrics) > 1 else "", ", ".join(map(str, index))
                names.append(" ".join(filter(None, map(str, parts))))
                rows.append(table[index])
    estimate, low, high = numpy.transpose(rows)

    ax, heights = _axes(ax), numpy.arange(len(rows))
    (points,) = ax.plot(estimate, heights, "o")
    ax.hlines(heights, low, high, color=points.get_color())
    ax.set_yticks(heights, _checked_labels(labels, len(rows)) or names, parse_math=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    title = str(metrics.pop()) if len(metrics) == 1 else "score"
    if all(isinstance(result, Comparison) for result in named.values()):
        ax.axvline(0, **_GUIDE)
        title = f"difference in {title}"
    levels = sorted({result.confidence_level for result in named.values()})
    shown = " or ".join(f"{100 * level:g}%" for level in levels)
    ax.set_xlabel(f"{title}, {shown} interval", parse_math=False)
    _note_missing(ax, int((~numpy.isfinite(rows).all(axis=1)).sum()), "undefined")
    return ax


def _density(
    points: Points,
    bins: int | None,
    extent: Sequence[float] | None,
    key: str | bool,
    ax: Axes | None,
    *,
    same_spans: bool,
) -> Axes:
    survey = points.survey()
    if not survey.finite:
        raise ValueError("there is nothing to draw: no pair of finite values is kept")
    if bins is None:
        bins = min(200, max(30, math.isqrt(survey.finite)))
    elif not (isinstance(bins, int | numpy.integer) and 1 <= bins <= _MOST_BINS):
        raise ValueError(f"bins must be an integer from 1 to {_MOST_BINS}, got {bins!r}")
    if extent is None:
        both = survey.across + survey.up
        across, up = (both, both) if same_spans else (survey.across, (*survey.up, 0))
        extent = *_padded(across), *_padded(up)
    if len(extent) != 4 or not all(0 < extent[i + 1] - extent[i] < math.inf for i in (0, 2)):
        raise ValueError(f"extent must be (left, right, bottom, top), each pair rising: {extent}")
    left, right, bottom, top = map(float, extent)
    totals = points.totals(((left, right), (bottom, top)), int(bins))

    ax, filled = _axes(ax), totals[totals > 0]
    least = filled.min() if filled.size else 1
    image = ax.imshow(
        numpy.ma.masked_equal(totals.T, 0),
        norm=LogNorm(least, filled.max(initial=10 * least)),
        extent=(left, right, bottom, top),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )
    if key:
        ax.figure.colorbar(image, ax=ax, label=key)
    _note_missing(ax, survey.not_finite, "not finite")
    return ax


def _padded(values: Sequence[float]) -> Span:
    low, high = min(values), max(values)
    margin = 0.02 * ((high - low) or abs(high) or 1)
    return low - margin, high + margin


# A model's place in Cartesian form, in which a constant prediction has one too: the origin.
@metric(best=1.0, direction="nearest", listed=False)
def _along_truth(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    return xp.covariance(y_true, y_pred) / xp.var(y_true)


@metric(best=0.0, direction="lower", listed=False)
def _off_truth(xp: Namespace, y_true: Expr, y_pred: Expr) -> Expr:
    error = y_pred - y_true
    along = xp.covariance(y_true, error) / xp.var(y_true)
    return xp.sqrt(xp.maximum(xp.var(error) / xp.var(y_true) - along**2, 0))


def _taylor_grid(ax: Axes, radius: float, *, both_signs: bool) -> None:
    degrees = 180 if both_signs else 90
    outline = Wedge((0, 0), radius, 0, degrees, fill=False, linewidth=0.8, clip_on=False)
    ax.add_patch(outline)
    ax.set(xlim=(-radius * both_signs, radius), ylim=(0, 1.12 * radius), aspect="equal", yticks=[])
    ax.set_xlabel("standard deviation / that of the truth")
    ax.xaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    ax.spines[:].set_visible(False)

    def arc(centre: float, size: float, **style: Any) -> None:
        angles = numpy.linspace(0, math.pi, 181)
        (line,) = ax.plot(centre + size * numpy.cos(angles), size * numpy.sin(angles), **style)
        line.set_clip_path(outline)

    for size in (tick for tick in ax.get_xticks() if 0 < tick < radius):
        arc(0, size, **_GRID)
        arc(1, size, **_GRID | {"color": "tan", "linestyle": ":", "linewidth": 0.8})
    arc(0, 1, **_GUIDE)
    for correlation in (0, *_CORRELATIONS, *(-c for c in _CORRELATIONS if both_signs)):
        x, y = radius * correlation, radius * math.sqrt(1 - correlation**2)
        ax.plot([0, x], [0, y], **_GRID)
        side = "left" if correlation > 0 else "right" if correlation < 0 else "center"
        ax.text(1.02 * x, 1.02 * y, f"{correlation:g}", fontsize="x-small", ha=side)
    ax.text(0.82 * radius, 0.82 * radius, "correlation", rotation=-45, ha="center", va="center")
    ax.plot(1, 0, "k*", markersize=11, clip_on=False)


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained").add_subplot()


def _checked_labels(labels: Sequence[Any] | None, count: int) -> list[str] | None:
    if labels is not None and len(labels) != count:
        raise ValueError(f"labels has {len(labels)} names, but there are {count} results")
    return None if labels is None else [str(label) for label in labels]


def _note_missing(ax: Axes, count: int, reason: str) -> None:
    if count:
        note = f"{count:,} not drawn: {reason}"
        ax.text(0.02, 0.99, note, transform=ax.transAxes, va="top", fontsize="small", color="0.3")
