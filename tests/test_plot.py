import io
import subprocess
import sys
import tracemalloc

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from references import make_data

import xpmetrics as xm
from xpmetrics import plot

BROKEN_MATH = r"$\nosuchcommand$"


@pytest.fixture
def ax():
    return Figure().add_subplot()


def render(ax):
    ax.figure.savefig(io.BytesIO(), dpi=30)


def assert_shows(ax, across, up, weights=None):
    (image,) = ax.images
    left, right, bottom, top = image.get_extent()
    shown = image.get_array().filled(0).T
    expected = np.histogram2d(
        across, up, len(shown), [(left, right), (bottom, top)], weights=weights
    )
    assert image.origin == "lower"
    np.testing.assert_allclose(shown, expected[0], rtol=1e-5)
    return shown.sum()


def notes(ax):
    return [text.get_text() for text in ax.texts if "not drawn" in text.get_text()]


def markers(ax):
    """The models of a Taylor diagram."""
    lines = [line for line in ax.lines if line.get_marker() not in ("None", "*")]
    return np.concatenate([line.get_xydata() for line in lines]).T


def test_density_is_the_histogram_of_the_pairs_that_count(backend, ax):
    y, p = (x.astype("float32") for x in make_data((300, 2), positive=False))
    weights, keep = np.arange(300) % 4 * 0.5, np.arange(600).reshape(300, 2) % 7 > 0
    y[0, 0], y[1, 0], p[2, 1], y[4, 1], y[7, 0] = np.nan, np.nan, np.inf, 1e9, 1e9
    y_true, y_pred, weight, mask = map(backend.array, (y, p, weights, keep))
    assert plot.predicted_vs_true(y_true, y_pred, sample_weight=weight, where=mask, ax=ax) is ax
    counts = keep & (weights[:, None] > 0) & np.isfinite(y + p)
    weights = np.repeat(weights, 2)[counts.ravel()]
    assert assert_shows(ax, y[counts], p[counts], weights) == pytest.approx(weights.sum())
    assert ax.get_xlim() == ax.get_ylim()
    assert ax.get_xlim()[1] < 20
    assert notes(ax) == ["2 not drawn: not finite"]


def test_residuals_over_many_blocks_in_bounded_memory(ax, monkeypatch):
    monkeypatch.setenv("XPMETRICS_NUM_THREADS", "2")
    y, p = make_data(4_000_001, positive=False)
    plot.residuals(y[:99], p[:99], ax=Figure().add_subplot())
    tracemalloc.start()
    try:
        plot.residuals(y, p, bins=20, ax=ax)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < y.nbytes
    assert assert_shows(ax, p, y - p) == y.size


def test_extent_crops(ax):
    y, p = make_data(500, positive=False)
    plot.predicted_vs_true(y, p, extent=(0, 2, -1, 1), bins=7, colorbar=False, ax=ax)
    assert 0 < assert_shows(ax, y, p) < 250
    assert (ax.get_xlim(), ax.get_ylim(), len(ax.figure.axes)) == ((0, 2), (-1, 1), 1)


@pytest.mark.parametrize("draw", [plot.predicted_vs_true, plot.residuals])
@pytest.mark.parametrize("values", [[0.0], [1e12] * 3, [1e12, 1e12 + 1]])
def test_degenerate_data_is_drawn(draw, values, ax):
    render(draw(values, values, ax=ax))
    assert ax.images[0].get_array().sum() == len(values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": [False, False]}, "nothing to draw"),
        ({"sample_weight": [1, -1]}, "negative"),
        ({"bins": 0}, "bins must be"),
        ({"extent": (1, 0, 0, 1)}, "extent must be"),
    ],
)
def test_bad_density_arguments(options, message, ax):
    with pytest.raises(ValueError, match=message):
        plot.residuals([1, 2], [1, 3], ax=ax, **options)


def test_taylor_diagram_places_models_by_correlation_and_spread(backend, ax):
    y, p = make_data(80)
    models, weights = np.stack([p, -2 * p, y + 5]), np.arange(80) % 3
    arrays = map(backend.array, (y, models))
    assert plot.taylor_diagram(*arrays, sample_weight=backend.array(weights), ax=ax) is ax
    covariance = np.cov([y, *models], fweights=weights)
    deviations = np.sqrt(np.diag(covariance))
    across, up = markers(ax)
    radius = np.hypot(across, up)
    np.testing.assert_allclose(radius, deviations[1:] / deviations[0], rtol=1e-4)
    correlation = covariance[0, 1:] / deviations[0] / deviations[1:]
    np.testing.assert_allclose(across / radius, correlation, rtol=1e-4)
    assert ax.get_xlim()[0] < across.min() < 0


def test_taylor_diagram_names_every_model(ax):
    y = np.arange(5.0)
    models = {BROKEN_MATH: y * 2, "_constant": y * 0, 7: y * np.nan}
    render(plot.taylor_diagram(y, models, ax=ax))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(map(str, models))
    np.testing.assert_allclose(markers(ax), [[2, 0, np.nan], [0, 0, np.nan]], atol=1e-7)
    assert notes(ax) == ["1 not drawn: undefined"]
    with pytest.raises(ValueError, match="labels has 1 names"):
        plot.taylor_diagram(y, models, labels=["one"], ax=ax)
    with pytest.raises(ValueError, match="one output"):
        plot.taylor_diagram(np.eye(3), {"wide": np.eye(3)}, ax=ax)


def test_intervals(backend, ax):
    y, p = make_data(30)
    result = xm.bootstrap(["mae", "r2"], backend.array(y), backend.array(p), n_resamples=50, rng=0)
    assert plot.intervals({BROKEN_MATH: result}, ax=ax) is ax
    render(ax)
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == [f"{BROKEN_MATH} mae", f"{BROKEN_MATH} r2"]
    assert list(ax.lines[0].get_xdata()) == list(result.estimate.to_python().values())
    bounds = [list(bound.to_python().values()) for bound in (result.low, result.high)]
    np.testing.assert_array_equal(np.array(ax.collections[0].get_segments())[..., 0].T, bounds)


def test_intervals_of_differences_mark_zero(ax):
    y, p = make_data((30, 2))
    p[0, 1] = np.nan
    result = xm.compare({BROKEN_MATH: "mae"}, y, p, y, axis=0, confidence_level=0.9, rng=0)
    render(plot.intervals(result, labels=["north", "south"], ax=ax))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["north", "south"]
    assert ax.get_xlabel() == f"difference in {BROKEN_MATH}, 90% interval"
    assert ax.get_xlim()[0] <= 0
    assert notes(ax) == ["1 not drawn: undefined"]
    with pytest.raises(TypeError, match="bootstrap or compare"):
        plot.intervals(xm.evaluate(y, p))


def test_without_axes_each_call_makes_a_figure():
    matplotlib.use("agg")
    from matplotlib import pyplot

    first, second = (plot.residuals([1, 2], [1, 3]).figure for _ in range(2))
    assert first is not second
    pyplot.close(first)
    pyplot.close(second)


def test_a_missing_matplotlib_names_the_extra():
    code = "import sys; sys.modules['matplotlib'] = None; import xpmetrics.plot"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "pip install matplotlib" in run.stderr
