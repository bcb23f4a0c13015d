"""Inputs beyond 32-bit indices, and memory that does not grow with them."""

import subprocess
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import xpmetrics as xm

BEYOND = 2**31 + 1001


def test_one_axis_of_more_than_2_to_the_31_elements():
    y_pred = np.zeros(BEYOND, "int8")  # pages that are only read take no memory
    y_pred[[0, 2**31 + 1, -1]] = 1, 8, 64
    found = xm.evaluate(np.broadcast_to(np.int8(0), BEYOND), y_pred, ["mae", "max_error"])
    assert found.to_python() == {"mae": 73 / BEYOND, "max_error": 64}


def test_strides_and_outputs_beyond_2_to_the_31_bytes():
    memory = np.zeros((3, 2**30 + 64), "int8")
    memory[:, :2] = [1, 2], [3, 4], [8, 9]
    y_pred, y_true = memory[:, :2], memory[:, -2:]
    assert xm.mean_bias_error(y_true, y_pred, axis=0).tolist() == [4, 5]
    assert xm.mean_bias_error(y_true, y_pred, axis=1).tolist() == [1.5, 3.5, 8.5]
    assert xm.mean_bias_error(y_true, y_pred, groups=[0, 0, 1]).tolist() == [2.5, 8.5]


def test_moments_of_more_than_2_to_the_31_elements_keep_their_digits():
    side = 46_400
    rng = np.random.default_rng(0)
    y_true = rng.normal(1e9, 1, 2 * side - 1)
    y_pred = y_true + rng.normal(0, 0.5, len(y_true))
    windows = [sliding_window_view(series, side) for series in (y_true, y_pred)]
    assert windows[0].size > 2**31
    repeats = side - abs(np.arange(len(y_true)) - (side - 1))
    centred = (y_true - 1e9) - np.average(y_true - 1e9, weights=repeats)
    expected = 1 - np.sum(repeats * (y_pred - y_true) ** 2) / np.sum(repeats * centred**2)
    assert xm.r2_score(*windows, axis=None) == pytest.approx(expected, abs=1e-12)


def test_the_cpu_engine_takes_under_16_megabytes():
    """In a process of its own, whose peak also shows what the kernels allocate."""
    script = """
        import resource, sys
        import numpy as np
        import xpmetrics as xm

        def score(y):
            metrics, rows = ["evs", "r2", "mae", "pearson", "msle", "willmott_index"], len(y)
            xm.evaluate(y, y[::-1], metrics, sample_weight=y, where=mask[:rows], nan_policy="omit")
            xm.evaluate(y, y, metrics[:2], groups=codes[:rows], n_groups=3)
            for shape, axis in [((-1, 4), 0), ((-1, 4096), 0), ((-1, 4096), 1)]:
                xm.evaluate(y.reshape(shape), y.reshape(shape), metrics[:2], axis=axis)
            xm.Accumulator(metrics[:2]).update(y, y)

        def peak():
            unit = 1 if sys.platform == "darwin" else 1024
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

        y, mask, codes = (np.ones(2**25, dtype) for dtype in ("float32", "bool", "int8"))
        score(y[: 2**18])  # compiles the kernels
        before = peak()
        score(y)
        print(peak() - before)
    """
    # A process starts with the peak of the one that forked it, so a small one goes between.
    between = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], check=True)"
    command = [sys.executable, "-c", between, "-c", textwrap.dedent(script)]
    assert int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) < 16e6


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2**22,), {}),
        ((2**20, 4), {}),
        ((2**11, 2**11), {"axis": 1}),
        ((2**8, 2**7, 2**7), {"axis": (0, 2)}),
        ((2**21,), {"groups": np.zeros(2**21, "int8"), "n_groups": 3}),
    ],
)
def test_the_portable_engine_works_in_blocks(shape, options):
    """One float64 copy of the input would take 16 MB or more."""
    y = np.ones(shape, "float32")
    with xm.use_engine("portable"):
        tracemalloc.start()
        try:
            xm.evaluate(y, y, ["r2", "mae", "pearson"], sample_weight=y, **options)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 8e6


def test_kernels_link_between_large_arrays():
    """The only free pages lie gigabytes apart, further than a 32-bit offset reaches."""
    script = """
        import mmap
        import xpmetrics as xm
        from xpmetrics._engines.cpu import jit

        def reserve(pages):
            return mmap.mmap(-1, pages * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=0)

        def crowded(*arguments, kept=[], cached=jit.cached):
            code = cached(*arguments)
            kept += [reserve(1) for _ in range(20_000)]
            gap = reserve(free_pages)
            kept += [reserve(3 * 2**30 // mmap.PAGESIZE), *(reserve(1) for _ in range(2000))]
            gap.close()
            return code

        jit.cached = crowded
        for free_pages, name in enumerate(["mae", "mse", "r2", "evs", "pearson"], 1):
            print(xm.evaluate([1, 2], [2, 3], name)[name])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert list(map(float, printed.split())) == [1, 1, -3, 1, 1]
