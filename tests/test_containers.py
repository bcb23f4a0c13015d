"""Data as people hold it scores as a clean array does, or is refused by name."""

import array
import collections
import datetime
import decimal
import fractions
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr

import xpmetrics as xm

T, P = [1, 2, 4, 7, 11], [2, 1, 5, 5, 12]
HOLED = [1, None, 4, 7, 11]
MSE, MSE_WITHOUT_THE_HOLE = 1.6, 1.75
mse = xm.mean_squared_error


def unaligned(values):
    records = np.zeros(len(values), "u1,f8")
    records["f1"] = values
    return records["f1"]


def lazily_negated(values):
    view = torch.complex(torch.zeros(5).double(), -torch.tensor(values).double()).conj().imag
    assert view.is_neg()
    return view


def quietly(make):
    """Some containers warn that they are deprecated or experimental."""

    def made(*arguments):
        with warnings.catch_warnings(action="ignore"):
            return make(*arguments)

    return made


NULLABLE = {
    "list": list,
    "tuple": tuple,
    "objects": lambda v: np.array(v, object),
    "decimals": lambda v: [x and decimal.Decimal(x) for x in v],
    "fractions": lambda v: [x and fractions.Fraction(x) for x in v],
    "pandas array": lambda v: pd.array(v, "Int64"),
    "pandas index": lambda v: pd.Index(v, "Int64"),
    **{
        f"pandas {dtype}": lambda v, dtype=dtype: pd.Series(v, dtype=dtype)
        for dtype in ("float32", "Int8", "Float64", "object", "category", "int64[pyarrow]")
    },
    "pandas sparse": lambda v: pd.Series(v, dtype=float).astype("Sparse[float]"),
    "pandas NA": lambda v: pd.Series(v, dtype="Int64").astype(object),
    **{
        f"polars {dtype}": lambda v, dtype=dtype: pl.Series(v).cast(dtype)
        for dtype in (pl.UInt8, pl.Int64, pl.Int128, pl.Float32, pl.Decimal(9, 2))
    },
    "arrow": pa.array,
    "arrow chunks": lambda v: pa.chunked_array([v[:2], v[2:]]),
    "arrow dictionary": lambda v: pa.chunked_array([pa.array(v).dictionary_encode()]),
    "xarray": lambda v: xr.DataArray(np.array(v, float), dims="time"),
}
COMPLETE = {
    "deque": collections.deque,
    "array.array": lambda v: array.array("h", v),
    "memoryview": lambda v: memoryview(array.array("d", v)),
    "matrix": quietly(lambda v: np.matrix(v).T),
    "unmasked": np.ma.array,
    "read-only": lambda v: np.frombuffer(np.array(v, float).tobytes()),
    "big-endian floats": lambda v: np.array(v, ">f8"),
    "big-endian integers": lambda v: np.array(v, ">i4"),
    "long double": lambda v: np.array(v, np.longdouble),
    "unsigned long long": lambda v: np.array(v, np.ulonglong),
    "unaligned": unaligned,
    "reversed": lambda v: np.array(v[::-1], float)[::-1],
    "list of tensors": lambda v: list(torch.tensor(v)),
    "parameter": lambda v: torch.nn.Parameter(torch.tensor(v).double()),
    "storage offset": lambda v: torch.tensor([99, 99, *v]).double()[2:],
    "lazily negated": lazily_negated,
    "tensor subclass": lambda v: torch.tensor(v).as_subclass(type("Tagged", (torch.Tensor,), {})),
    "inference tensor": torch.inference_mode()(torch.tensor),
}


def value(result):
    return result.item()


@pytest.mark.parametrize("beside", [np.array, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("kind", NULLABLE | COMPLETE)
def test_equals_a_clean_array(kind, beside):
    hold, other = (NULLABLE | COMPLETE)[kind], beside(np.array(P, float))
    accumulator = xm.Accumulator("mse")
    for _ in range(2):  # the second call may find a prepared launch
        assert value(mse(hold(T), other)) == pytest.approx(MSE)
        assert value(mse(other, hold(T))) == pytest.approx(MSE)
        assert value(mse(other * 0, other, sample_weight=hold(T))) == pytest.approx(1865 / 25)
        assert accumulator(hold(T), other).to_python()["mse"] == pytest.approx(MSE)


@pytest.mark.parametrize("kind", NULLABLE)
def test_a_missing_value_is_nan(kind):
    assert np.isnan(mse(NULLABLE[kind](HOLED), P))
    assert mse(NULLABLE[kind](HOLED), P, nan_policy="omit") == MSE_WITHOUT_THE_HOLE


FRAMES = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda c: pd.DataFrame(c).convert_dtypes(),
    "pandas arrow": lambda c: pd.DataFrame(c).convert_dtypes(dtype_backend="pyarrow"),
    "pandas objects": lambda c: pd.DataFrame(c, dtype=object),
    "pandas categories": lambda c: pd.DataFrame({"a": pd.Categorical(c["a"]), "b": c["b"]}),
    "polars": pl.DataFrame,
    "arrow table": pa.table,
    "arrow batch": pa.record_batch,
    "rows": lambda c: list(zip(*c.values(), strict=True)),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_frames(kind):
    frame = FRAMES[kind]({"a": HOLED, "b": T})
    found = mse(frame, np.c_[P, P], nan_policy="omit", multioutput="raw_values")
    assert found.tolist() == [MSE_WITHOUT_THE_HOLE, MSE]


@pytest.mark.parametrize("kind", FRAMES)
@pytest.mark.parametrize("width", [1, 20])
@pytest.mark.parametrize("column", [T, HOLED, [1.0, 2.0, 4.0, 7.0, 11.0]])
def test_frames_of_one_dtype(kind, width, column):
    columns = dict.fromkeys("abcdefghijklmnopqrst"[:width], column)
    is_categorical = kind == "pandas categories"
    frame = pd.DataFrame(columns, dtype="category") if is_categorical else FRAMES[kind](columns)
    found = mse(frame, np.outer(P, [1] * width), nan_policy="omit", multioutput="raw_values")
    assert found.tolist() == [MSE_WITHOUT_THE_HOLE if column is HOLED else MSE] * width


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("width", [1, 20])
def test_a_frame_of_dates_alone_is_refused(library, width):
    column = [datetime.datetime(2020, 1, 1)] * 5
    frame = library.DataFrame({str(index): column for index in range(width)})
    with pytest.raises(TypeError, match="y_pred holds dates"):
        mse(np.ones((5, width)), frame)


@pytest.mark.parametrize("shape", [(40,), (1, 40), (40, 1), (5, 9), (3, 4, 5)])
def test_long_lists_are_read_in_order(shape):
    values = np.random.default_rng(0).normal(size=shape)
    values.flat[:3] = np.inf, np.nan, 5e-324
    for nested in (values.tolist(), tuple(values.tolist())):
        np.testing.assert_array_equal(xm.RegressionMetric(np.zeros(shape), nested).AE().ravel(),
                                      abs(values).ravel())  # fmt: skip


ROW = [0.5] * 40


@pytest.mark.parametrize("last", [3, True, None, np.float32(3), decimal.Decimal(3)])
def test_a_long_list_may_end_in_any_number(last):
    found = xm.mean_bias_error([0] * 41, [*ROW, last])
    np.testing.assert_equal(found, (20 + (np.nan if last is None else float(last))) / 41)


def test_a_long_list_may_end_in_any_row():
    masked = np.ma.masked_equal([*ROW[1:], 9.0], 9)
    for last in (tuple(ROW), np.array(ROW), masked):
        assert xm.mean_bias_error(np.zeros((2, 40)), [ROW, last], axis=None) == 0.5


@pytest.mark.parametrize(
    ("nested", "word"),
    [
        ([*ROW, "4"], "text"),
        ([*ROW, np.complex128(1j)], "complex"),
        ([*ROW, [1.0]], "ragged"),
        ([ROW, ROW[1:]], "ragged"),
        ([ROW, [*ROW, 1.0]], "ragged"),
        ([ROW, []], "ragged"),
        ([ROW, 1.0], "ragged"),
        ([[0.5] * 10**6, *[[]] * 10**6], "ragged"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_long_list_that_ends_badly_is_refused(nested, word):
    with pytest.raises((TypeError, ValueError), match=f"^y_pred .*{word}.*; "):
        mse(ROW, nested)


def test_ranges_and_memory_maps(tmp_path):
    assert mse(range(5), range(0, 10, 2)) == 6
    np.save(tmp_path / "y.npy", np.array(T, "float32"))
    assert mse(np.load(tmp_path / "y.npy", mmap_mode="r"), P) == MSE


@pytest.mark.parametrize("xp", [np, torch])
def test_views_of_one_shape_do_not_share_a_launch(xp):
    """Each differs from the one before in one thing that a kernel relies on."""
    values = xp.arange(72, dtype=xp.float64).reshape(6, 12)
    square = values[:, :6] * 1
    views = [square, square.T, values[:, ::2], values[:, 6:], xp.broadcast_to(square[0], (6, 6))]
    views += [square.view(xp.int64), xp.asarray(square, dtype=xp.float32)]
    views += [square.astype(">f8"), square[::-1]] if xp is np else [torch._neg_view(square)]
    accumulator = xm.Accumulator("bias", axis=0)
    for view in views * 2:
        expected = np.mean(np.array(view.tolist(), float) - np.array(square.tolist()), 0)
        np.testing.assert_allclose(xm.mean_bias_error(square, view, axis=0), expected, 1e-12)
        np.testing.assert_allclose(accumulator(square, view)["bias"], expected, 1e-12)


def test_an_array_that_changes_in_place_is_read_afresh():
    y_true, y_pred = np.zeros((2, 3)), np.arange(6.0).reshape(2, 3).copy()
    assert xm.mean_bias_error(y_true, y_pred, axis=0).tolist() == [1.5, 2.5, 3.5]
    y_true.resize(3, 2, refcheck=False)
    y_pred.resize(3, 2, refcheck=False)
    assert xm.mean_bias_error(y_true, y_pred, axis=0).tolist() == [2, 3]


@pytest.mark.parametrize("offset", [0, 3])
def test_a_tensor_without_its_storage_is_refused(offset):
    tensor = torch.zeros(8)[offset : offset + 5]
    assert mse(tensor, torch.zeros(5)) == 0
    tensor.untyped_storage().resize_(0)
    try:
        mse(tensor, torch.zeros(5))
    except ValueError as error:
        message = str(error)
    del tensor  # pytest would read it to print a failure
    assert "y_true is a tensor whose storage was freed" in message


def test_any_nonzero_byte_is_true():
    flags = np.array([2, 0, 255, 1, 128], "uint8").view(bool)
    assert mse(T, P, where=flags) == MSE_WITHOUT_THE_HOLE
    assert xm.mean_bias_error([0] * 5, flags) == 0.8


def test_masks_count_wherever_they_are():
    hidden = [False, True, False, False, False]
    row = np.ma.array([1, -9999, 4, 7, 11], mask=hidden)
    for options in (
        {"sample_weight": np.ma.array([1, -5, 1, 1, 1], mask=hidden)},
        {"where": np.ma.array([True] * 5, mask=hidden)},
        {"groups": np.ma.array([0, 999999, 0, 0, 0], mask=hidden)},
    ):
        assert mse(T, P, **options).ravel().tolist() == [MSE_WITHOUT_THE_HOLE]
    assert mse(np.ma.array([1, "?", 4, 7, 11], object, mask=hidden), P) == MSE_WITHOUT_THE_HOLE
    assert mse(row, np.ma.masked_equal(P, 12), where=[False, *[True] * 4]) == 2.5
    assert mse([T, row], P, axis=-1).tolist() == [MSE, MSE_WITHOUT_THE_HOLE]
    assert mse([[row, T]], P, axis=-1).tolist() == [[MSE_WITHOUT_THE_HOLE, MSE]]
    assert xm.crps_ensemble(P, np.ma.stack([row, row], axis=1)) == 1.25


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32", "uint64"])
def test_codes_of_any_integer_type(backend, dtype):
    codes = np.array([0, 0, 1, 1, 1], dtype)
    for groups in (codes, backend.array(codes)):
        assert backend.numpy(mse(backend.array(T), P, groups=groups)).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_large_integers_do_not_wrap_on_a_32_bit_device(dtype):
    assert xm.mean_absolute_error(jnp.zeros(1), np.array([2**40], dtype)) == 2.0**40


DAY = datetime.date(2020, 1, 1)
UNREADABLE = {
    "text": [lambda: list("12471"), lambda: pd.Series(T).astype(str), lambda: [1, None, "4"]],
    "complex": [lambda: np.array(T, complex), lambda: torch.tensor(T).cfloat(), lambda: [1j, None]],
    "date": [
        lambda: np.array(T, "M8[D]"),
        lambda: [DAY] * 5,
        lambda: pd.DataFrame({"a": T, "b": pd.to_datetime(T)}),
        lambda: pl.DataFrame({"a": T, "b": [DAY] * 5}),
    ],
    "durations": [lambda: pd.to_timedelta(T), lambda: pa.table({"a": T, "b": pd.to_timedelta(T)})],
    "records": [lambda: np.ma.zeros(5, "f8,f8"), lambda: pl.Series([{"a": 1, "b": DAY}] * 5)],
    "sparse": [lambda: scipy.sparse.csr_array([T]), lambda: torch.tensor(T).to_sparse()],
    "quantised": [lambda: torch.quantize_per_tensor(torch.ones(5), 0.5, 0, torch.qint8)],
    "nested": [lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])],
    "masked": [lambda: torch.masked.masked_tensor(torch.ones(5), torch.ones(5).bool())],
    "ragged": [lambda: [[1, 2], [3]], lambda: pl.Series([[1, 2], [3]])],
    "dict": [lambda: dict(enumerate(T))],
    "generator": [lambda: (x for x in T)],
    "LazyFrame": [lambda: pl.LazyFrame({"a": T})],
    "Dataset": [lambda: xr.Dataset({"a": ("time", T)})],
    "list": [lambda: list(torch.ones(5, requires_grad=True))],
    "range": [lambda: [10**400] * 5],
}  # fmt: skip


@pytest.mark.parametrize("word", UNREADABLE)
def test_what_cannot_be_read_is_refused_by_name(word):
    mse(torch.ones(5), torch.ones(5))  # a launch that none of them deserves
    for make in UNREADABLE[word]:
        unreadable = quietly(make)()
        with pytest.raises((TypeError, ValueError), match=f"^y_pred .*{word}.*; "):
            mse(torch.ones(5), unreadable)


FRAME = pd.DataFrame({"a": T, "b": P}, index=list("vwxyz"))
SWAPPED = {"b": P, "a": T}
SQUARE = xr.DataArray(np.arange(4.0).reshape(2, 2), {"time": [5, 6]}, ("time", "site"))
MISALIGNED = {
    "rows": lambda: mse(FRAME, FRAME[::-1]),
    "columns": lambda: mse(FRAME, FRAME[["b", "a"]]),
    "polars columns": lambda: mse(FRAME, pl.DataFrame(SWAPPED)),
    "arrow columns": lambda: mse(FRAME, pa.table(SWAPPED)),
    "weights": lambda: mse(FRAME, FRAME, sample_weight=FRAME.a[::-1]),
    "weights along columns": lambda: mse(FRAME, FRAME, axis=1, sample_weight=FRAME.sum()[::-1]),
    "candidates": lambda: mse(FRAME.a, FRAME[::-1].T, axis=-1),
    "groups": lambda: mse(FRAME, FRAME, groups=FRAME.a[::-1]),
    "members": lambda: xm.crps_ensemble(FRAME.a, FRAME[::-1]),
    "multioutput": lambda: mse(FRAME, FRAME, multioutput=FRAME.sum()[::-1]),
    "y_train": lambda: xm.mean_absolute_scaled_error(FRAME, FRAME, y_train=pd.DataFrame(SWAPPED)),
    "streamed": lambda: xm.Accumulator(multioutput=FRAME.sum()[::-1]).update(FRAME, FRAME),
    "coordinates": lambda: mse(SQUARE, SQUARE[::-1]),
    "xarray and pandas": lambda: mse(FRAME.a, FRAME.a[::-1].to_xarray()),
    "dimensions": lambda: mse(SQUARE, SQUARE.T),
    "broadcast dimensions": lambda: mse(SQUARE, SQUARE.T.expand_dims("model"), axis=-1),
    "weights of another dimension": lambda: mse(SQUARE, SQUARE, sample_weight=SQUARE[1]),
}


@pytest.mark.parametrize("kind", MISALIGNED)
def test_labels_that_disagree_with_positions_are_refused(kind):
    with pytest.raises(ValueError, match="align them"):
        MISALIGNED[kind]()


HOURS = pd.date_range("2020", periods=5, freq="h", tz="UTC")
PAIRS = pd.MultiIndex.from_arrays([T, P])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([9, 3, 5, 0, 1], range(5)),
        ([0, 1, 1, 1, 1], range(5)),
        (pd.Index(T, "Int64"), T),
        (HOURS, HOURS.tz_convert(datetime.timezone(datetime.timedelta(hours=9)))),
        (PAIRS, range(5)),
        (PAIRS, pd.MultiIndex.from_arrays([T, P, P])),
    ],
)
def test_other_labels_go_by_position(first, second):
    y_true, y_pred = pd.Series(T, first), pd.Series(P, second)
    assert mse(y_true, y_pred) == mse(y_pred, y_true) == MSE


def test_aligned_labels_pass():
    assert mse(FRAME.a, FRAME.T, axis=-1).tolist() == [0, MSE]
    assert mse(FRAME, FRAME[["b"]].to_numpy() * [1, 1], multioutput=FRAME.sum()) == MSE / 2
    assert mse(SQUARE, SQUARE + 1, axis=1, sample_weight=SQUARE[1]).tolist() == [1, 1]
    assert mse(xr.DataArray(T), xr.DataArray([P, T]), axis=-1).tolist() == [MSE, 0]
