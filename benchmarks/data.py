"""Inputs. They are made as tensors, and each library gets its own view of the same memory."""

import importlib.util
import os

import numpy as np
import torch

FIVE = {
    "evs": "explained_variance_score",
    "r2": "r2_score",
    "mse": "mean_squared_error",
    "mae": "mean_absolute_error",
    "pearson": "pearson_correlation",
}


def installed(module):
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def allow_peers_on_gpu():
    """scikit-learn and SciPy take CUDA tensors only if this is set before SciPy is imported."""
    os.environ["SCIPY_ARRAY_API"] = "1"


def uniform(shape, low, high, dtype="float32", device="cpu"):
    if device == "cpu":  # NumPy asks for huge pages, as a NumPy user's arrays would have
        return torch.from_numpy(np.empty(shape, dtype)).uniform_(low, high)
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device).uniform_(low, high)


def pair(shape, dtype="float32", device="cpu", *, members=None, models=None):
    """A truth and a biased prediction. They are positive, which suits every metric."""
    y = uniform(shape, 0.5, 2.5, dtype, device)
    if members:
        spread = uniform((*y.shape, members), 0.1, 1.2 / members, dtype, device)
        return y, spread.cumsum_(-1).add_(0.6).mul_(y[..., None])
    return y, uniform((models, *y.shape) if models else shape, 0.8, 1.3, dtype, device).mul_(y)


def group_codes(rows, n_groups, device="cpu"):
    """Unsorted, and every group is as large as the rows allow."""
    return torch.arange(rows, device=device).remainder_(n_groups)[
        torch.randperm(rows, device=device)
    ]


def held_as(container, tensor):
    if tensor is None or container.startswith("torch"):
        return tensor
    if container == "list":
        return tensor.tolist()
    library = importlib.import_module("jax.numpy" if container == "jax" else container)
    if container == "cupy":
        return library.from_dlpack(tensor)
    if container in ("pandas", "polars"):
        return (library.Series if tensor.ndim == 1 else library.DataFrame)(tensor.numpy())
    return library.asarray(tensor.numpy())
