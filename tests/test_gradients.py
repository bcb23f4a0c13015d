"""Gradients against finite differences and torch's own arithmetic, and torch's other modes."""

import functools
import gc
import math
import weakref

import backends
import numpy as np
import pytest
import torch
from references import REFERENCES, make_data
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import xpmetrics as xm

N = 11
SMOOTH = [reference for reference in REFERENCES if reference.smooth]
STEPPED = [reference for reference in REFERENCES if not reference.smooth]
DEFINED_AT_ZERO_ERROR = [r for r in SMOOTH if not r.members and r.name != "residual_gini_index"]
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, N)
# Forward mode loads decompositions that torch still writes in TorchScript.
scripts = pytest.mark.filterwarnings("ignore:`torch.jit.script` is:DeprecationWarning")


@pytest.fixture(params=["auto", "portable"])
def engine(request):
    with xm.use_engine(request.param):
        yield


def leaves(*arrays, dtype=torch.float64):
    return tuple(torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays)


def plain_r2(y, p, dim=0):
    return 1 - ((p - y) ** 2).mean(dim) / y.var(dim, correction=0)


def assert_same_gradients(actual, expected, inputs, **tolerances):
    upstream = torch.linspace(1, 2, actual.numel(), dtype=actual.dtype).reshape(actual.shape)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, upstream),
        torch.autograd.grad(expected.to(actual.dtype), inputs, upstream),
        **tolerances,
    )


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("reference", SMOOTH, ids=repr)
def test_gradients_in_truth_prediction_and_weights(reference):
    def score(y, p, w):
        return reference.metric(y, p, sample_weight=w)

    assert gradcheck(score, leaves(*reference.data(N), WEIGHTS), atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("reference", SMOOTH, ids=repr)
def test_second_derivatives(reference):
    torch.manual_seed(0)
    assert gradgradcheck(reference.metric, leaves(*reference.data(N)), fast_mode=True)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("reference", STEPPED, ids=repr)
def test_a_score_that_moves_in_steps_has_zero_gradient(reference):
    y, p = leaves(*reference.data(N))
    reference.metric(y, p).backward()
    assert torch.equal(p.grad, torch.zeros_like(p))
    assert y.grad.isfinite().all()


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("reference", DEFINED_AT_ZERO_ERROR, ids=repr)
def test_gradients_are_finite_at_zero_error(reference):
    truth = reference.data(N)[0]
    y, p, w = leaves(truth, truth, WEIGHTS)
    reference.metric(y, p, sample_weight=w).backward()
    assert all(leaf.grad.isfinite().all() for leaf in (y, p, w))


@pytest.mark.usefixtures("engine")
def test_rmse_is_flat_at_zero_error():
    y, p = leaves([1.0, 2, 4], [1.0, 2, 4])
    xm.root_mean_squared_error(y, p).backward()
    assert p.grad.tolist() == [0, 0, 0]


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("reference", SMOOTH, ids=repr)
def test_nan_with_no_weight_is_as_good_as_deleted(reference):
    truth, prediction = reference.data(N)
    weights, kept = WEIGHTS.copy(), np.arange(N) != 3
    truth[3], prediction[3], weights[3] = math.nan, math.nan, 0
    whole, part = (leaves(truth[rows], prediction[rows], weights[rows]) for rows in (..., kept))
    for y, p, w in (whole, part):
        reference.metric(y, p, sample_weight=w).backward()
    for ours, expected in zip(whole, part, strict=True):
        torch.testing.assert_close(ours.grad[kept], expected.grad)
        assert (ours.grad[3] == 0).all()


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("how", ["where", "omit"])
def test_masked_nan_has_zero_gradient(how):
    truth, prediction = make_data((N, 2))
    truth[2, 0] = prediction[5, 1] = math.nan
    y, p = leaves(truth, prediction)
    kept = ~(y + p).isnan()
    options = {"where": kept} if how == "where" else {"nan_policy": "omit"}
    expected = [plain_r2(y[kept[:, j], j], p[kept[:, j], j]) for j in range(2)]
    assert_same_gradients(xm.r2_score(y, p, **options), sum(expected) / 2, (y, p))


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("name", ["r2", "willmott_index", "median_absolute_error"])
def test_groups_with_one_empty(name):
    codes = torch.tensor([0, 3, 1, 0, 1, 3, 3, 0, 1, 0, 3])

    def score(y, p, w):
        found = xm.evaluate(y, p, name, sample_weight=w, groups=codes, n_groups=4, axis=0)
        return found[name][[0, 1, 3]]

    assert gradcheck(score, leaves(*make_data((N, 2)), WEIGHTS))


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize(
    ("true", "pred", "options"),
    [
        ((N,), (N, 1), {}),
        ((N, 1), (N,), {}),
        ((N,), (3, N), {"axis": -1}),
        ((2, 4, 3), (2, 4, 3), {"axis": (0, 2)}),
        ((4, 3), (4, 3), {"axis": None}),
        ((N, 3), (N, 3), {"multioutput": "variance_weighted"}),
        ((N, 3), (N, 3), {"multioutput": [1, 0, 3]}),
    ],
)
def test_shapes_and_averages(true, pred, options):
    def score(y, p):
        return tuple(xm.evaluate(y, p, ["evs", "r2"], **options).values())

    assert gradcheck(score, leaves(make_data(true)[0], make_data(pred)[1]))


def test_array_parameters_have_gradients():
    def score(y, p, series, shares):
        return xm.mean_absolute_scaled_error(y, p, y_train=series, multioutput=shares)

    assert gradcheck(score, leaves(*make_data((N, 2)), make_data((7, 2), 1)[0], [1.0, 3.0]))


def test_every_operation_of_a_formula():
    @xm.metric(best=None, direction=None, listed=False)
    def ruled(xp, y, p):
        terms = xp.expm1(y) * xp.tanh(p) + xp.exp(-p) / y + y**p + xp.atan2(y, p) + xp.floor(p)
        return xp.std(terms + xp.minimum(y, p) * xp.log(p)) + xp.mean(xp.clip(p, 1, 2) - xp.var(y))

    @xm.metric(best=None, direction=None, listed=False)
    def unruled(xp, y, p):
        return xp.mean(xp.sin(y * p))

    for metric in (ruled, unruled):
        assert gradcheck(metric, leaves(*make_data(N)))


def test_an_undefined_score_that_is_not_used_spoils_no_gradient():
    y, p = leaves(np.ones(N), make_data(N)[1])
    scores = xm.evaluate(y, p, ["pearson", "mse"])
    assert scores["pearson"].isnan()
    assert_same_gradients(scores["mse"], ((p - y) ** 2).mean(), (y, p))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(300_000,), (50_000, 3)])
def test_narrow_types_with_an_offset(dtype, shape):
    y, p = leaves(*(100 + array for array in make_data(shape)), dtype=dtype)
    scale = shape[0]  # keeps float16 gradients from underflowing
    expected = plain_r2(y.double(), p.double()).mean() * scale / 10
    assert_same_gradients(xm.r2_score(y, p) * (scale / 10), expected, (y, p))


def test_forward_and_backward_are_fused(monkeypatch):
    y, p = leaves(*make_data(N))
    expected = xm.r2_score(y.detach(), p.detach())
    monkeypatch.setattr("xpmetrics._engines.portable.Portable.run", None)
    score = xm.r2_score(y, p)
    assert score == expected
    assert_same_gradients(score, plain_r2(y, p), (y, p))


@pytest.mark.parametrize("size", [N, N + 1])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_the_backward_pass_of_a_median_is_fused(size, shape, monkeypatch):
    y, p = leaves(*make_data((size, *shape)))
    monkeypatch.setattr("xpmetrics._engines.portable.Portable.bind", None)
    expected = (p - y).abs().quantile(0.5, dim=0)
    assert_same_gradients(xm.median_absolute_error(y, p, axis=0), expected, (y, p))


def test_samples_that_tie_for_the_median_share_its_gradient():
    y, p = leaves([0.0] * 5, [1.0, 2, -2, 7, 9])
    xm.median_absolute_error(y, p).backward()
    assert p.grad.tolist() == [0, 0.5, -0.5, 0, 0]


@pytest.mark.parametrize("name", ["mse", "max_error", "pearson"])
def test_a_nan_prediction_shows_in_the_gradient(name):
    y, p = leaves([1.0, 2, 4], [1.0, math.nan, 3])
    xm.evaluate(y, p, [name])[name].backward()
    assert p.grad[1].isnan()


def test_a_branch_that_is_not_taken_spoils_no_gradient():
    @xm.metric(best=None, direction=None, listed=False)
    def branching(xp, y, p):
        log = xp.log(p)  # NaN or infinite, with its slope, where no branch uses it
        chosen = xp.where(y > 1, log * log, xp.where(y > 0, 3 * log, p))
        return xp.mean(chosen + xp.maximum(xp.log(xp.abs(p)), -1) + xp.where(p > 0, p**2.3, 0))

    y, p = leaves([2.0, 1, 0, 0], [2.0, 4, 0, -3])
    branching(y, p).backward()
    slopes = [math.log(2) + 1 / 2 + 2.3 * 2**1.3, 3 / 4 + 1 / 4 + 2.3 * 4**1.3, 1, 1 - 1 / 3]
    assert p.grad.tolist() == pytest.approx([slope / 4 for slope in slopes])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["mse", "pearson", "willmott_index"])
def test_each_graph_keeps_its_own_summaries(name, dtype):
    def plain(y, p):
        with xm.use_engine("portable"):
            return xm.evaluate(y, p, [name])[name]

    first, second = (leaves(*make_data(N, seed), dtype=dtype) for seed in (0, 1))
    scores = [xm.evaluate(*inputs, [name])[name] for inputs in (first, second)]
    for score, inputs in zip(scores, (first, second), strict=True):
        torch.autograd.grad(score, inputs, retain_graph=True)
        assert_same_gradients(score, plain(*inputs), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(N,), (N, 2)])
def test_a_score_may_be_written_to_and_hooked(shape, dtype):
    y, p = leaves(*make_data(shape), dtype=dtype)
    score = xm.r2_score(y, p, axis=0)
    score.grad_fn.register_prehook(lambda gradients: (2 * gradients[0],))
    score *= 3
    assert_same_gradients(score, 6 * plain_r2(y.double(), p.double()), (y, p))


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_a_score_beyond_float32_is_infinite_without_a_warning(shape):
    y, p = leaves(np.zeros(shape), np.full(shape, 1e30), dtype=torch.float32)
    assert xm.mean_squared_error(y, p, sample_weight=[1, 2], axis=0).isposinf().all()


def test_one_tensor_in_both_roles():
    assert gradcheck(lambda x: xm.covariance(x, x), leaves(WEIGHTS))
    assert gradgradcheck(lambda x: xm.covariance(x, x), leaves(WEIGHTS))


def test_writing_to_an_input_before_backward_is_an_error():
    y, p = leaves(*make_data(N))
    output = p * 1
    score = xm.r2_score(y, output)
    output += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        score.backward()


def test_writing_to_the_codes_before_backward_is_an_error():
    codes = torch.arange(N) % 2
    score = xm.r2_score(*leaves(*make_data(N)), groups=codes, n_groups=2)
    codes.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        score.sum().backward()


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (70, 3), (3, 70), (40, 1100)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "lay_out", [torch.clone, torch.t, lambda x: x.repeat_interleave(2, 1)[:, ::2]]
)
def test_every_result_has_its_own_upstream_gradient(shape, axis, lay_out):
    inputs = leaves(*make_data(shape))
    y, p = map(lay_out, inputs)
    actual, expected = xm.r2_score(y * 1, p, axis=axis), plain_r2(*map(lay_out, inputs), axis)
    assert_same_gradients(actual, expected, inputs)


@pytest.mark.parametrize(("shape", "axis"), [((3000,), 0), ((700, 3), 0), ((3, 700), 1)])
@pytest.mark.parametrize("grouped", [False, True])
def test_backward_on_the_cuda_source(shape, axis, grouped):
    y, p = leaves(*make_data(shape))
    codes = torch.arange(shape[axis]) % 2
    options, expected = {}, plain_r2(y, p, axis)
    if grouped:
        options = {"groups": codes, "n_groups": 2}
        parts = (
            [x.index_select(axis, (codes == c).nonzero()[:, 0]) for x in (y, p)] for c in (0, 1)
        )
        expected = torch.stack([plain_r2(*part, axis) for part in parts])
    with backends.load(backends.EMULATED).context():
        assert xm.engine_for(y, p) == "cuda"
        assert_same_gradients(xm.r2_score(y, p, axis=axis, **options), expected, (y, p))


def test_saved_tensors_may_come_back_in_another_layout():
    y, p = leaves(*make_data((3, N)))
    xm.r2_score(y.T, p.T).backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        score = xm.r2_score(y.T, p.T)
    assert_same_gradients(score, plain_r2(y, p, 1).mean(), (y, p))


def test_no_cache_keeps_a_tensor_alive():
    y, p = leaves(*make_data(N + 6))
    xm.r2_score(y, p).backward()
    seen = [weakref.ref(y), weakref.ref(p)]
    del y, p
    gc.collect()
    assert [reference() for reference in seen] == [None, None]


def test_vectorised_jacobian():
    y, p = map(torch.tensor, make_data((N, 3)))
    jacobian = functools.partial(torch.autograd.functional.jacobian, inputs=p, vectorize=True)
    expected = jacobian(lambda p: plain_r2(y, p))
    torch.testing.assert_close(jacobian(lambda p: xm.r2_score(y, p, axis=0)), expected)


@pytest.mark.parametrize("reference", REFERENCES, ids=repr)
def test_vmap_equals_a_loop(reference):
    truth, prediction = reference.data((2, N))
    found = torch.vmap(reference.metric)(torch.tensor(truth), torch.tensor(prediction))
    for score, y, p in zip(found.tolist(), truth, prediction, strict=True):
        assert reference.matches(score, reference.exact(y, p))


@scripts
def test_function_transforms_and_forward_mode():
    y, p = map(torch.tensor, make_data((4, N)))
    for transform in (torch.func.grad, torch.func.jacfwd, torch.func.hessian):
        ours, plain = (torch.vmap(transform(f, argnums=1))(y, p) for f in (xm.r2_score, plain_r2))
        torch.testing.assert_close(ours, plain)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(p[0], p[1])
        ours, plain = (forward_ad.unpack_dual(f(y[0], dual)) for f in (xm.r2_score, plain_r2))
    torch.testing.assert_close(ours.tangent, plain.tangent)


def test_func_grad_of_a_stepped_score_is_zero():
    y, p = map(torch.tensor, make_data(N))
    assert not torch.func.grad(xm.spearman_correlation, argnums=1)(y, p).any()


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_modes_change_no_bits(mode):
    metrics = {row.key: row.metric for row in REFERENCES[::4] if not row.members}
    y, p = leaves(*make_data((50, 2)), dtype=torch.float32)
    with mode():
        inside = xm.evaluate(y * 1, p * 1, metrics)
    assert inside.to_python() == xm.evaluate(y, p, metrics).to_python()
    assert {score.dtype for score in inside.values()} == {torch.float32}


@pytest.mark.parametrize("reference", REFERENCES, ids=repr)
def test_no_value_is_read_on_the_meta_device(reference):
    y, p = (torch.empty(array.shape, device="meta") for array in reference.data((N, 2)))
    weights, codes = torch.empty(N, device="meta"), torch.empty(N, dtype=int, device="meta")
    score = reference.metric(y, p.requires_grad_(), sample_weight=weights, groups=codes, n_groups=3)
    score.sum().backward()
    assert (score.shape, score.device, p.grad.shape) == ((3,), y.device, p.shape)
