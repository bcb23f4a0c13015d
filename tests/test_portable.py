"""The portable engine's recorded calls, and its tree of groups."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import xpmetrics as xm


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.names.append(function.__name__)
        return result


def test_a_mean_makes_only_the_calls_of_its_formula():
    y_true, y_pred = torch.tensor([[1.0, 2, 4, 7], [2, 1, 5, 5]])
    with xm.use_engine("portable"):
        xm.mean_squared_error(y_true, y_pred)
        with Calls() as calls:
            found = xm.mean_squared_error(y_true, y_pred)
    assert found == 1.75
    assert calls.names == ["double", "double", "sub", "mul", "sum", "div", "float"]


def test_a_recording_without_gradients_does_not_serve_a_call_with_them():
    y_true = torch.tensor([1.0, 2, 4])
    y_pred = y_true.clone().requires_grad_()
    with xm.use_engine("portable"):
        assert xm.root_mean_squared_error(y_true, y_true) == 0
        xm.root_mean_squared_error(y_true, y_pred).backward()
    assert y_pred.grad.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("samples", "count"), [(1, 1), (2, 3), (7, 2), (64, 1), (65, 9), (255, 40), (300, 2**15 + 1)]
)
def test_groups_of_any_length_and_place_in_the_tree(samples, count):
    rng = np.random.default_rng(samples)
    errors, codes = rng.normal(size=samples), count - 1 - rng.integers(count, size=samples)
    errors[codes == codes[0]] *= 1e30  # its neighbours must lose no digits
    codes[-1], sums, peaks = count - 1, np.zeros(count), np.zeros(count)
    np.add.at(sums, codes, errors**2)
    np.maximum.at(peaks, codes, abs(errors))
    sizes = np.bincount(codes, minlength=count).astype(float)
    sizes[sizes == 0] = np.nan
    with xm.use_engine("portable"):
        found = xm.evaluate(0 * errors, errors, ["mse", "max_error"], groups=codes, n_groups=count)
    np.testing.assert_allclose(found["mse"], sums / sizes, 1e-13)
    present = np.isfinite(sizes)
    np.testing.assert_array_equal(found["max_error"][present], peaks[present])


@pytest.mark.parametrize("n_groups", [None, 20_000])
def test_a_nan_among_many_samples_reaches_the_maximum(backend, n_groups):
    errors = np.ones(100_000)
    errors[54_321] = np.nan
    codes = backend.array(np.arange(100_000) % n_groups) if n_groups else None
    data = backend.array(np.zeros(100_000)), backend.array(errors)
    found = backend.numpy(xm.max_error(*data, groups=codes, n_groups=n_groups))
    assert np.flatnonzero(np.isnan(found)).tolist() == [54_321 % (n_groups or 1)]
