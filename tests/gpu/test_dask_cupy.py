import cupy
import dask.array as da
import numpy as np
import pytest
from references import make_data

import xpmetrics as xm


def on_gpu(values, chunks):
    return da.from_array(cupy.asarray(values), chunks, asarray=False)


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"groups": np.arange(9000) % 7}])
def test_cupy_chunks_are_scored_on_the_device(options):
    y, p = (x.astype("float32") for x in make_data((9000, 3)))
    metrics, w = ["r2", "mae", "willmott_index"], np.arange(9000) % 5
    lazy = xm.evaluate(on_gpu(y, (700, 2)), on_gpu(p, 4000), metrics, sample_weight=w, **options)
    scores, expected = lazy.compute(), xm.evaluate(y, p, metrics, sample_weight=w, **options)
    for name in metrics:
        assert isinstance(scores[name], cupy.ndarray)
        assert scores[name].dtype == "float32"
        np.testing.assert_allclose(scores[name].get(), expected[name], rtol=1e-6)


def test_a_bad_weight_gives_nan_unless_asked_to_raise():
    y, weights = on_gpu(np.arange(4.0), 2), [1, 1, 1, -1]
    assert cupy.isnan(xm.r2_score(y, y, sample_weight=weights).compute())
    with pytest.raises(ValueError, match="negative"):
        xm.r2_score(y, y, sample_weight=weights, nan_policy="raise").compute()
