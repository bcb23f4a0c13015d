import functools
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from backends import load
from references import REFERENCES, make_data
from sklearn.metrics import r2_score

import xpmetrics as xm
from xpmetrics._inputs.backends import backend_of

BOUNDS = ("low", "high", "standard_error")


@xm.metric(best=None, direction=None, listed=False)
def total(xp, y_true, y_pred):
    return xp.sum(y_pred)


@xm.metric(best=None, direction=None, listed=False)
def row_count(xp, y_true, y_pred):
    return xp.count()


def copies_drawn(rows, backend=None, **options):
    """How often each row occurs in each resample, read off the sums of indicator columns."""
    convert = np.asarray if backend is None else backend.array
    options = {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    indicators = convert(np.eye(rows))
    result = xm.bootstrap(total, indicators, indicators, axis=0, **options).distribution
    return np.rint(result if backend is None else backend.numpy(result)).astype(int)


def r2(y, p, axis=-1):
    return 1 - np.mean((y - p) ** 2, axis) / np.var(y, axis)


def mae(y, p, axis=-1):
    return np.mean(abs(y - p), axis)


@pytest.fixture
def unreadable(monkeypatch):
    """Tensors in host memory take the paths meant for a device."""
    monkeypatch.setattr(backend_of(torch.zeros(1)), "on_host", False)
    monkeypatch.setattr("xpmetrics._resampling.setup._setups", {})


def assert_like_scipy(result, statistic, data, to_numpy=np.asarray):
    expected = scipy.stats.bootstrap(
        data, statistic, paired=True, method="percentile", n_resamples=10_000, rng=1,
        confidence_level=result.confidence_level,
    )  # fmt: skip
    spread = expected.standard_error
    assert to_numpy(result.estimate) == pytest.approx(statistic(*data), rel=1e-4)
    assert to_numpy(result.standard_error) == pytest.approx(spread, rel=0.04)
    bounds = [to_numpy(result.low), to_numpy(result.high)]
    assert bounds == pytest.approx(list(expected.confidence_interval), abs=0.15 * spread)


def test_intervals_agree_with_scipy(backend):
    y, p = make_data(200)
    arrays = backend.array(y), backend.array(p)
    result = xm.bootstrap(["r2", "mae"], *arrays, n_resamples=8000, confidence_level=0.9, rng=0)
    assert_like_scipy(result["r2"], r2, (y, p), backend.numpy)
    assert_like_scipy(result["mae"], mae, (y, p), backend.numpy)
    assert backend_of(result.low["r2"]) is backend_of(xm.r2_score(*arrays))


def test_weighted_paired_difference_agrees_with_scipy(backend):
    y, a = make_data(150)
    rng = np.random.default_rng(3)
    b, w = a + rng.normal(0, 0.3, 150), rng.uniform(0.1, 3, 150)

    def difference(y, a, b, w, axis=-1):
        return np.average(abs(y - a) - abs(y - b), axis, w)

    *arrays, weights = map(backend.array, (y, a, b, w))
    result = xm.compare("mae", *arrays, sample_weight=weights, n_resamples=8000, rng=0)
    assert_like_scipy(result, difference, (y, a, b, w), backend.numpy)


def test_summaries_are_those_of_the_distribution():
    y, a = make_data(40)
    result = xm.compare("mse", y, a, a[::-1] * 0.2 + 0.8 * a, n_resamples=777, rng=0)
    scores = result.distribution
    assert scores.shape == (777,)
    assert [result.low, result.high] == pytest.approx(np.quantile(scores, [0.025, 0.975]))
    assert result.standard_error == pytest.approx(scores.std(ddof=1))
    assert result.p_value == pytest.approx(2 * (min(sum(scores < 0), sum(scores > 0)) + 1) / 778)
    assert xm.compare("r2", y, a, a, rng=0).p_value == 1


@pytest.mark.parametrize("clustered", [False, True], ids=["rows", "clusters"])
def test_every_metric_scores_a_resample_as_its_repeated_rows(clustered):
    options = {"n_resamples": 3, "rng": 5}
    if clustered:
        options["clusters"] = np.random.default_rng(0).integers(-4, 5, 18) * 1000
    copies, w = copies_drawn(18, **options), np.random.default_rng(1).uniform(0.5, 2, 18)
    with xm.use_engine("portable"):  # spares a hundred kernels
        for reference in (r for r in REFERENCES if not r.ordered):
            y, p = reference.data(18)
            result = xm.bootstrap(reference.metric, y, p, sample_weight=w, **options)
            for actual, counts in zip(result.distribution, copies, strict=True):
                expected = reference.exact(*(np.repeat(x, counts, axis=0) for x in (y, p, w)))
                assert reference.matches(actual, expected), reference


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_terms_evaluated_once_give_the_same_scores(engine, weighted):
    # So many resamples are worth a pass that stores terms. The first are the same for any number.
    copies, w = copies_drawn(18, n_resamples=3, rng=5), np.random.default_rng(1).uniform(0.5, 2, 18)
    weights = [w] * weighted
    references = [r for r in REFERENCES if not r.ordered]
    with xm.use_engine(engine):
        for reference in references[weighted :: 5 if engine == "auto" else 2]:
            y, p = reference.data(18)
            options = {"sample_weight": w if weighted else None, "n_resamples": 4000, "rng": 5}
            result = xm.bootstrap(reference.metric, y, p, **options)
            for actual, counts in zip(result.distribution, copies, strict=False):
                expected = reference.exact(*(np.repeat(x, counts, 0) for x in (y, p, *weights)))
                assert reference.matches(actual, expected), reference


@pytest.mark.parametrize("name", ["mae", "medae", "max_error", "mean_poisson_deviance"])
def test_a_nan_spoils_only_the_resamples_that_hold_it(backend, name):
    y, p = make_data((20, 2))
    options = {"n_resamples": 4000, "rng": 1}
    clean = xm.bootstrap(name, backend.array(y), backend.array(p), axis=0, **options)
    p[7, 1] = np.nan
    result = xm.bootstrap(name, backend.array(y), backend.array(p), axis=0, **options)
    expected = backend.numpy(clean.distribution).copy()
    assert np.isfinite(expected).all()
    expected[copies_drawn(20, backend, **options)[:, 7] > 0, 1] = np.nan
    np.testing.assert_allclose(backend.numpy(result.distribution), expected, rtol=1e-4)


def test_a_far_outlier_costs_the_resamples_without_it_no_digits():
    y, p = make_data(40)
    y[0] = p[0] = 1e12
    options = {"n_resamples": 2000, "rng": 0}
    copies, scores = copies_drawn(40, **options), xm.bootstrap("r2", y, p, **options).distribution
    expected = [r2(np.repeat(y, counts), np.repeat(p, counts)) for counts in copies]
    np.testing.assert_allclose(scores, expected, atol=1e-10)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_a_prepared_call_sees_new_data_and_keeps_none(convert):
    def run(y, p, **options):
        arrays = convert(y), convert(p)
        result = xm.bootstrap("msle", *arrays, n_resamples=4000, rng=0, **options)
        return result, [weakref.ref(array) for array in arrays]

    y, p = make_data(23)
    _, seen = run(y, p, where=y > y.min())
    keep = y > np.median(y)
    result, _ = run(y, 2 * p, where=keep)
    np.testing.assert_allclose(result.distribution, run(y[keep], 2 * p[keep])[0].distribution)
    assert float(result.estimate) == pytest.approx(
        np.mean(np.log((1 + y) / (1 + 2 * p))[keep] ** 2)
    )
    with pytest.raises(ValueError, match="above -1"):
        run(y, p - 100, where=keep)
    gc.collect()
    assert [reference() for reference in seen] == [None, None]


def test_results_have_the_library_and_dtype_of_the_metric(backend):
    y, p = (backend.array(x, "float32") for x in make_data(30))
    score, result = xm.mean_absolute_error(y, p), xm.compare("mae", y, p, y, n_resamples=9, rng=0)
    for name in ("estimate", *BOUNDS, "p_value"):
        value = getattr(result, name)
        assert (type(value), value.dtype, value.shape) == (type(score), score.dtype, ())
    assert (result.distribution.dtype, result.distribution.shape) == (score.dtype, (9,))
    assert backend.numpy(result.n_undefined).dtype.kind == "i"


@pytest.mark.parametrize("outputs", [2, 12], ids=["gathered", "weighted by copies"])
@pytest.mark.parametrize("multioutput", ["raw_values", "variance_weighted", "weights"])
def test_outputs_share_their_resamples(backend, outputs, multioutput):
    y, p = make_data((25, outputs))
    multioutput = np.arange(1.0, outputs + 1) if multioutput == "weights" else multioutput
    draw = {"n_resamples": 4, "rng": 2}
    result = xm.bootstrap("r2", backend.array(y), backend.array(p), multioutput=multioutput, **draw)
    expected = [
        r2_score(y, p, sample_weight=counts, multioutput=multioutput)
        for counts in copies_drawn(25, backend, **draw)
    ]
    np.testing.assert_allclose(backend.numpy(result.distribution), expected, atol=backend.tolerance)


def test_many_models_and_pooled_axes():
    y, p = make_data(60)
    models = p + np.arange(30)[:, None] / 50
    run = functools.partial(xm.bootstrap, ["medae", "r2"], n_resamples=50, rng=0)
    together, alone = run(y, models, axis=-1), run(y, models[7])
    pooled = run(y.reshape(6, 10), models[7].reshape(6, 10), axis=None)
    for name in ("medae", "r2"):
        assert together.low[name].shape == (30,)
        np.testing.assert_allclose(together.distribution[name][:, 7], alone.distribution[name])
        np.testing.assert_array_equal(pooled.distribution[name], alone.distribution[name])


@pytest.mark.parametrize("scheme", ["rows", "clusters", "blocks"])
def test_dropped_rows_are_as_good_as_deleted(scheme):
    y, p = make_data(90)
    keep, clusters = np.random.default_rng(0).random(90) < 0.6, np.arange(90) // 2
    holed = np.where(keep, y, np.nan)

    def run(y, p, rows=slice(None), **options):
        options |= {"clusters": {"clusters": clusters[rows]}, "blocks": {"block_size": 4}}.get(
            scheme, {}
        )
        metrics = ["adjusted_r2", "medae"] + ["directional_accuracy"] * (scheme == "blocks")
        result = xm.bootstrap(metrics, y, p, n_features=3, n_resamples=40, rng=0, **options)
        return list(result.distribution.values())

    expected = run(y[keep], p[keep], keep)
    for actual in (
        run(holed, p, where=keep),
        run(holed, p, sample_weight=keep * 1.0),
        run(holed, p, nan_policy="omit"),
        run(np.ma.masked_invalid(holed), p),
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, equal_nan=False)


def check_draws(draw):
    """`draw` gives the copies of 12 rows, of which every third is masked."""
    keep, clusters = np.arange(12) % 3 != 0, np.array([9, 5, 5, 7, 7, 7, 2, 5, 5, 2, -1, -1])
    rows, blocks, clustered = (
        draw(where=keep, n_resamples=3000, rng=0, **options)
        for options in ({}, {"block_size": 4}, {"clusters": clusters})
    )
    for copies in (rows, blocks, clustered):
        assert not copies[:, ~keep].any()
        np.testing.assert_allclose(copies[:, keep].mean(axis=0), 1, atol=0.08)
    assert set(rows.sum(axis=1)) == set(blocks.sum(axis=1)) == {8}
    np.testing.assert_allclose(rows[:, keep].var(axis=0), 7 / 8, atol=0.12)
    # Each block covers half of the circle, so just one of any two opposite rows.
    assert (blocks[:, keep][:, :4] + blocks[:, keep][:, 4:] == 2).all()
    assert (clustered[:, [1, 4, 10]].sum(axis=1) == 3).all()
    assert (clustered[:, [1, 1, 1, 4, 10]] == clustered[:, [2, 7, 8, 5, 11]]).all()


def test_what_is_drawn(backend):
    check_draws(functools.partial(copies_drawn, 12, backend))


@pytest.mark.usefixtures("unreadable")
def test_what_is_drawn_without_reading_the_device():
    check_draws(functools.partial(copies_drawn, 12, load("torch")))
    y, p = make_data(300)
    keep = np.arange(300) % 3 == 0
    arrays, mask = map(torch.from_numpy, (y, p)), torch.from_numpy(keep)
    result = xm.bootstrap(
        {"r2": "r2", "n": row_count}, *arrays, where=mask, n_resamples=8000, rng=0
    )
    assert_like_scipy(result["r2"], r2, (y[keep], p[keep]))
    assert set(result.distribution["n"].tolist()) == {100}


@pytest.mark.parametrize(
    "options", [{}, {"block_size": 5}, {"clusters": np.arange(50, dtype="uint32") // 5}]
)
def test_no_value_is_read_from_a_device(options):
    y, keep = torch.empty(50, 2, device="meta"), torch.empty(50, dtype=torch.bool, device="meta")
    result = xm.compare(["r2", "mae"], y, y, y, where=keep, n_resamples=20, rng=0, **options)
    assert (result.p_value["r2"].device.type, result.low["mae"].dtype) == ("meta", torch.float32)


def test_a_sample_that_one_prediction_lacks_is_dropped_for_both():
    y, a = make_data(50)
    b = a * 1.1
    a[3], b[8] = np.nan, np.nan
    run = functools.partial(xm.compare, "mae", n_resamples=30, rng=0)
    expected = run(*(np.delete(x, [3, 8]) for x in (y, a, b))).distribution
    np.testing.assert_allclose(run(y, a, b, nan_policy="omit").distribution, expected)
    np.testing.assert_allclose(run(y, *map(np.ma.masked_invalid, (a, b))).distribution, expected)
    assert isinstance(run(y, a, torch.from_numpy(b)).low, torch.Tensor)


def test_the_seams_of_blocks_add_no_steps():
    # Every real step is predicted wrongly, and nearly every jump between blocks rightly.
    t = np.arange(200.0)
    zigzag = 3 * (-1) ** t
    result = xm.bootstrap("directional_accuracy", t + zigzag, t - zigzag, block_size=5, rng=0)
    assert result.distribution.max() == 0


def test_coverage():
    rng, hits = np.random.default_rng(0), []
    for _ in range(400):
        y = rng.normal(0, 2, 300)
        result = xm.bootstrap(["r2", "mae"], y, y + rng.normal(size=300), n_resamples=300, rng=rng)
        truth = {"r2": 0.75, "mae": np.sqrt(2 / np.pi)}
        hits.append([result.low[name] < value < result.high[name] for name, value in truth.items()])
    np.testing.assert_allclose(np.mean(hits, axis=0), 0.95, atol=0.035)


@pytest.mark.parametrize("options", [{"clusters": np.arange(600) // 8}, {"block_size": 30}])
def test_dependent_rows_need_their_option_for_coverage(options):
    rng, hits = np.random.default_rng(0), []
    for _ in range(200):
        errors = np.repeat(rng.normal(size=75), 8) + rng.normal(0, 0.5, 600)
        run = functools.partial(xm.bootstrap, "bias", errors * 0, errors, n_resamples=200, rng=rng)
        hits.append([result.low < 0 < result.high for result in (run(), run(**options))])
    ignored, respected = np.mean(hits, axis=0)
    assert ignored < 0.7
    assert 0.87 < respected < 0.99


def test_false_positive_rate_and_power():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(500):
        y, shared, a, b = rng.normal(size=(4, 200))
        rivals = np.stack([y + shared + b, y + shared + 1.6 * b])
        first = np.stack([y + shared + a] * 2)
        p_values.append(
            xm.compare("mae", y, first, rivals, axis=1, n_resamples=299, rng=rng).p_value
        )
    false_positives, power = np.mean(np.array(p_values) <= 0.05, axis=0)
    assert 0.025 < false_positives < 0.08
    assert power > 0.95


def test_the_seed_alone_decides_the_bits(monkeypatch):
    y, p = make_data(30_000)
    runs = []
    for threads, rng in (("1", 7), ("3", 7), ("8", np.random.default_rng(7)), ("1", 8)):
        monkeypatch.setenv("XPMETRICS_NUM_THREADS", threads)
        runs.append(xm.bootstrap("r2", y, p, n_resamples=300, rng=rng).distribution.tobytes())
    assert runs[0] == runs[1] == runs[2] != runs[3]
    assert len(set(np.frombuffer(runs[0]))) == 300


@pytest.mark.parametrize(
    ("metric", "shape", "n_resamples"),
    [("r2", (100_000,), 500), ("r2", (300, 20_000), 30), ("medae", (40, 5000), 200)],
)
def test_memory_is_bounded(metric, shape, n_resamples, monkeypatch):
    monkeypatch.setenv("XPMETRICS_NUM_THREADS", "64")
    y, p = make_data(shape)
    tracemalloc.start()
    try:
        xm.bootstrap(metric, y, p, axis=-1, n_resamples=n_resamples, rng=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 256e6 < p.nbytes * n_resamples


def test_undefined_resamples_are_counted_and_spoil_the_interval():
    y, p = np.array([1.0, 1, 1, 2]), np.array([1.0, 2, 3, 4])
    result = xm.bootstrap(["pearson", "mae"], y, p, n_resamples=200, rng=0)
    copies = copies_drawn(4, n_resamples=200, rng=0)
    assert result.n_undefined["pearson"] == np.isin(copies[:, 3], (0, 4)).sum() > 0
    assert np.isfinite([result.estimate["pearson"], result.low["mae"]]).all()
    assert np.isnan([getattr(result, name)["pearson"] for name in BOUNDS]).all()
    assert "NaN resamples" in repr(result)


@pytest.mark.parametrize(
    "options",
    [{"clusters": [4, 4, 4]}, {"where": [True, False, False]}, {"where": [False] * 3},
     {"where": [True, True, False], "block_size": 2}],
)  # fmt: skip
def test_nothing_to_resample_gives_no_interval(options):
    result = xm.compare("mae", [1, 2, 3], [2, 4, 7], [1, 2, 3], rng=0, **options)
    assert np.isnan([getattr(result, name) for name in (*BOUNDS, "p_value")]).all()


def test_results_keep_no_graph_and_the_dtype_of_the_metric():
    y, p = (torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in make_data(30))
    result = xm.bootstrap("mase", y, p, y_train=y, n_resamples=10, rng=0)
    assert (result.low.dtype, result.low.requires_grad) == (torch.float32, False)


def test_tables_escape_labels():
    y, p = make_data((20, 2))
    result = xm.compare({"<b>\x1b": "mae"}, y, p, y, axis=0, confidence_level=0.8, rng=0)
    header, *rows = repr(result).splitlines()
    assert header.split()[:4] == ["metric", "difference", "10%", "90%"]
    assert float(rows[1].split()[1]) == pytest.approx(mae(y, p, 0)[1], rel=1e-5)
    assert repr(xm.bootstrap("mae", *make_data((5, 23)), axis=0, rng=0)).endswith("and 3 more")
    assert "\x1b" not in repr(result)
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()


def test_progress(capsys, monkeypatch):
    run = functools.partial(xm.bootstrap, "mae", *make_data(20), n_resamples=123)
    run()
    assert not capsys.readouterr().err
    run(progress=True)
    assert "123/123" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        run(progress=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"groups": [0, 0, 1, 1]}, TypeError, "takes no groups"),
        ({"method": "BCa"}, TypeError, "unexpected keyword argument 'method'"),
        ({"n_resamples": 1}, ValueError, "n_resamples"),
        ({"n_resamples": 10.5}, ValueError, "n_resamples"),
        ({"confidence_level": 95}, ValueError, "between 0 and 1"),
        ({"block_size": 0}, ValueError, "block_size"),
        ({"block_size": 4}, ValueError, "less than the 4 rows"),
        ({"block_size": 2, "clusters": [0, 0, 1, 1]}, TypeError, "pass one"),
        ({"clusters": [0, 1]}, ValueError, "a label per row"),
        ({"clusters": [0, 0.5, 1, 1]}, TypeError, "integer labels"),
        ({"clusters": list("aabb")}, TypeError, "numpy.unique"),
        ({"sample_weight": [1, -1, 1, 1]}, ValueError, "negative"),
        ({"metrics": "directional_accuracy"}, ValueError, "needs block_size"),
        ({"y_pred": [1, 2, 3, np.nan], "nan_policy": "raise"}, ValueError, "y_pred holds NaN"),
        ({"y_true": [], "y_pred": []}, ValueError, "no samples"),
        ({"y_true": np.eye(4), "y_pred": np.eye(4), "axis": None, "block_size": 2},
         ValueError, "single sample axis"),
    ],
)  # fmt: skip
def test_bad_arguments(options, error, message):
    given = {"metrics": "mae", "y_true": [1, 2, 3, 4], "y_pred": [2, 2, 4, 4]}
    with pytest.raises(error, match=message):
        xm.bootstrap(**given | options)


def test_predictions_must_line_up():
    a = pd.Series([1.0, 2, 3])
    with pytest.raises(ValueError, match=r"\(a\) and y_pred \(b\) have the same labels"):
        xm.compare("mae", [1, 2, 3], a, a[::-1])
    assert xm.compare("mae", a, a.to_frame() + 3, a + 1, where=a > 1).high == 2
    with pytest.raises(ValueError, match="make them equal"):
        xm.compare("mae", a, np.eye(3), a, axis=-1)
