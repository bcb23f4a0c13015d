"""Functions, `evaluate` and accumulators inside `torch.compile(fullgraph=True)`."""

import functools
import json
import math
import os
import subprocess
import sys

import pytest
import sklearn.metrics
import torch
from references import BY_KEY, POINTWISE, REFERENCES, make_data
from torch._dynamo.testing import CompileCounterWithBackend

import xpmetrics as xm


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def tensors(shape, seed=0, dtype=torch.float64, **options):
    return [torch.tensor(array, dtype=dtype) for array in make_data(shape, seed, **options)]


def test_the_catalogue_in_one_graph():
    metrics = {row.key: row.metric for row in POINTWISE}
    y, p = tensors(20)
    found = compiled(lambda y, p: xm.evaluate(y, p, metrics))(y, p)
    assert isinstance(found, xm.Scores)
    values = found.to_python()
    assert [row for row in POINTWISE if not row.matches(values[row.key], row.exact(y, p))] == []


@pytest.mark.parametrize("reference", [row for row in REFERENCES if row.members], ids=repr)
def test_ensembles(reference):
    y, p = tensors(9, members=reference.members)
    found = compiled(lambda y, p: reference.metric(y, p))(y, p)
    assert reference.matches(found.item(), reference.exact(y, p))


def test_more_metrics_compiled_directly_than_dynamo_allows_variants():
    y, p = tensors(9)
    for row in [row for row in POINTWISE if not row.parameters][:10]:
        assert row.matches(compiled(row.metric, "eager")(y, p).item(), row.exact(y, p))


@pytest.mark.parametrize("dynamic", [None, True])
def test_batch_sizes_share_a_graph_with_gradients(dynamic):
    def loss(y, p, w, kept):
        scores = xm.evaluate(y, p, ["r2", "mse"], sample_weight=w, where=kept)
        return scores["mse"] - scores["r2"] + xm.mean_pinball_loss(y, p, alpha=0.9)

    def plain(y, p, w, kept):
        w = (w * kept / (w * kept).sum())[:, None]
        mse, variance = (w * (p - y) ** 2).sum(0), (w * (y - (w * y).sum(0)) ** 2).sum(0)
        pinball = torch.maximum(0.9 * (y - p), 0.1 * (p - y))
        return (mse - 1 + mse / variance).mean() + pinball.mean()

    counter = CompileCounterWithBackend("aot_eager")
    step = compiled(loss, counter, dynamic=dynamic)
    for n in (8, 13, 21, 40):
        leaves = [x.requires_grad_() for x in (*tensors((n, 3), n), tensors(n)[0])]
        ours, expected = (f(*leaves, torch.arange(n) % 4 > 0) for f in (step, plain))
        torch.testing.assert_close(ours, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in (ours, expected)))
    assert counter.frame_count == (1 if dynamic else 2)


@pytest.mark.parametrize(
    ("true", "pred", "options"),
    [
        ((9,), (9, 1), {"multioutput": "raw_values"}),
        ((9,), (4, 9), {"axis": -1}),
        ((2, 9, 3), (2, 9, 3), {"axis": (0, 1)}),
        ((9, 3), (9, 3), {"axis": None, "nan_policy": "omit"}),
        ((9, 3), (9, 3), {"multioutput": "variance_weighted"}),
        ((9, 3), (9, 3), {"multioutput": [1.0, 0.0, 2.0]}),
        ((9, 3), (9, 3), {"multioutput": torch.tensor([1.0, 0.0, 2.0])}),
        ((9, 3), (9, 3), {"groups": torch.arange(9) % 2, "n_groups": 2, "axis": 0}),
        ((9,), (9,), {"sample_weight": [1, 2, 3] * 3}),
    ],
)
def test_options_give_the_eager_result(true, pred, options):
    def score(y, p):
        result = xm.r2_score(y, p, **options)
        return result, torch.zeros(result.shape, dtype=result.dtype)  # as the compiler sees it

    y, p = tensors(true, dtype=torch.float32)[0], tensors(pred, dtype=torch.bfloat16)[1]
    torch.testing.assert_close(compiled(score, dynamic=True)(y, p), score(y, p), rtol=0, atol=0)


def test_a_graph_follows_its_metric_and_parameters():
    y, p = tensors(12)
    step = compiled(lambda metric: xm.evaluate(y, p, {"it": metric})["it"])
    expected = [
        (xm.r2_score, sklearn.metrics.r2_score(y, p)),
        (xm.max_error, sklearn.metrics.max_error(y, p)),
        ("mae", sklearn.metrics.mean_absolute_error(y, p)),
        ("mse", sklearn.metrics.mean_squared_error(y, p)),
    ]
    for alpha in (0.1, 0.5, 0.8):
        metric = functools.partial(xm.mean_pinball_loss, alpha=alpha)
        expected.append((metric, sklearn.metrics.mean_pinball_loss(y, p, alpha=alpha)))
    for metric, value in expected:
        assert step(metric).item() == pytest.approx(value, rel=1e-12)


def test_metrics_of_one_name_stay_apart():
    def scaled(factor):
        @xm.metric(best=None, direction=None, listed=False)
        def total(xp, y_true, y_pred):
            return factor * xp.sum(y_pred)

        return total

    y, step = torch.ones(3), compiled(lambda metric, y: metric(y, y))
    assert [step(scaled(factor), y).item() for factor in (1, 2, 5)] == [3, 6, 15]


def test_gradients_of_array_parameters_and_of_steps():
    def loss(y, p, series):
        scaled = xm.mean_absolute_scaled_error(y, p, y_train=series)
        return scaled + xm.median_absolute_error(y, p) + xm.spearman_correlation(y, p)

    leaves = [x.requires_grad_() for x in (*tensors(7), tensors(5, 1)[0])]
    assert torch.autograd.gradcheck(compiled(loss), leaves, check_undefined_grad=False)


@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.vmap(torch.func.grad(f))])
def test_function_transforms(transform):
    def plain(y, p):
        return 1 - ((p - y) ** 2).mean() / y.var(correction=0)

    step = compiled(lambda y, p: transform(xm.r2_score)(y, p))
    for shape in [(3, 8), (3, 11)]:
        torch.testing.assert_close(step(*tensors(shape)), transform(plain)(*tensors(shape)))


def test_numpy_arrays():
    y, p = make_data(9)
    found = compiled(lambda y, p: xm.r2_score(y, p))(y, p)
    assert found == pytest.approx(sklearn.metrics.r2_score(y, p), rel=1e-12)


def test_bad_values_give_nan_unless_asked_to_raise():
    y, p = tensors(5)
    assert compiled(lambda w: xm.r2_score(y, p, sample_weight=w))(-y).isnan()
    with pytest.raises(ValueError, match="y_pred holds NaN"):
        compiled(lambda p: xm.r2_score(y, p, nan_policy="raise"))(p * math.nan)


def test_bad_calls_keep_their_messages():
    y, p = tensors(5)
    for call, message in [
        (lambda: xm.r2_score(y, p[:4]), "make them equal"),
        (lambda: xm.evaluate(y, p, ["r22"]), "did you mean 'r2'"),
        (lambda: xm.r2_score(y, p, groups=y.long()), "pass n_groups"),
    ]:
        with pytest.raises(Exception, match=message):
            compiled(call)()


# Inductor imports a module that torch still writes in TorchScript.
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is:DeprecationWarning")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_training_step_updates_accumulators(compiler):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    quiet, scored = xm.Accumulator(["r2", "medae"]), xm.Accumulator(["mae"])

    def step(x, y):
        p = model(x)
        quiet.update(y, p)
        return xm.mean_squared_error(y, p), scored(y, p)["mae"] * 2, p

    step, seen = compiled(step, compiler, dynamic=True), []
    for n in (8, 5, 17):
        x, y = torch.randn(n, 3), torch.randn(n)
        loss, twice, p = step(x, y)
        plain = torch.nn.functional.mse_loss(model(x)[:, 0], y)
        torch.testing.assert_close(*(torch.autograd.grad(v, model.weight) for v in (loss, plain)))
        torch.testing.assert_close(twice, 2 * (p[:, 0] - y).abs().mean())
        seen.append(torch.stack([y, p.detach()[:, 0]]))
    y, p = torch.cat(seen, 1).double()
    expected = {
        "r2": sklearn.metrics.r2_score(y, p),
        "medae": sklearn.metrics.median_absolute_error(y, p),
        "mae": sklearn.metrics.mean_absolute_error(y, p),
    }
    assert quiet.compute().to_python() | scored.compute().to_python() == pytest.approx(expected)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_new_accumulators_share_a_graph_and_keep_their_order(mode):
    def step(acc, y, p):
        acc.update(y[:6], p[:6])
        acc.update(y[6:], p[6:])

    counter, reference = CompileCounterWithBackend("aot_eager"), BY_KEY["directional_accuracy"]
    step = compiled(step, counter)
    for seed in range(4):
        acc = xm.Accumulator({"it": reference.metric})
        with mode():
            step(acc, *tensors(14, seed))
        assert acc.compute()["it"].item() == pytest.approx(reference.exact(*make_data(14, seed)))
    assert counter.frame_count == 1


def test_accumulators_of_other_metrics_get_other_graphs():
    y, p = torch.tensor([1.0, 2.0]), torch.tensor([4.0, 2.0])
    step = compiled(lambda acc: acc(y, p))
    assert step(xm.Accumulator("mae")).to_python() == {"mae": 1.5}
    assert step(xm.Accumulator(["mse", "max_error"])).to_python() == {"mse": 4.5, "max_error": 3}


def test_compute_and_reset_break_the_graph_cleanly():
    acc = xm.Accumulator("mae")

    @torch.compile(backend="aot_eager")
    def epoch(y, p):
        acc.reset()
        acc.update(y, p)
        return acc.compute()["mae"] + 1

    assert [epoch(torch.zeros(2), torch.full((2,), v)).item() for v in (1.0, 5.0)] == [2, 6]


LATE_TORCH = """
import json, sys
import xpmetrics as xm
metrics = sys.argv[1:]
acc = xm.Accumulator(metrics)
assert "torch" not in sys.modules
import torch

@torch.compile(fullgraph=True)
def step(y, p):
    acc.update(y, p)
    return xm.evaluate(y, p, metrics)

scores = step(torch.tensor([1.0, 2.0]), torch.tensor([4.0, 2.0]))
print(json.dumps([scores.to_python(), acc.compute().to_python()]))
"""


def test_torch_imported_last_and_a_cache_shared_by_processes(tmp_path):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for expected in ({"mae": 1.5}, {"mse": 4.5, "max_error": 3}):
        command = [sys.executable, "-c", LATE_TORCH, *expected]
        printed = subprocess.check_output(command, env=environment, timeout=300)
        assert json.loads(printed) == [expected, expected]
