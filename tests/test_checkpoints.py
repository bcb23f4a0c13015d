"""`state_dict`: what it holds, where it loads and what it refuses."""

import functools
import io
import json
from pathlib import Path

import backends
import numpy as np
import pytest
import torch
from references import BY_KEY, make_data
from streams import FAMILIES, accumulator_for, feed, stored, wrong

import xpmetrics as xm

KINDS = {
    "statistics": [BY_KEY[key] for key in ("r2_score", "pearson_correlation", "max_error")],
    "samples": [BY_KEY[key] for key in ("r2_score", "median_absolute_error")],
}
Y, P, WEIGHTS = stored(*(1000 + array for array in make_data(12)), make_data(12, 1)[0])
VERSION_1 = sorted((Path(__file__).parent / "data").glob("accumulator_v1_*.json"))


@pytest.fixture(params=KINDS)
def family(request):
    return KINDS[request.param]


def begun(family, backend):
    acc = accumulator_for(family)
    feed(acc, backend, Y[:8], P[:8], [4], sample_weight=WEIGHTS[:8])
    return acc


def finished(acc, backend):
    feed(acc, backend, Y[8:], P[8:], [], sample_weight=WEIGHTS[8:])
    return acc.compute()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_resumed_stream_has_the_bits_of_an_unbroken_one(backend, family):
    unbroken, resumed = begun(family, backend), accumulator_for(family)
    state = unbroken.state_dict()
    expected = finished(unbroken, backend).to_python()
    for _ in range(2):  # neither accumulator may write to the snapshot
        resumed.load_state_dict(state)
        assert finished(resumed, backend).to_python() == expected
    resumed = accumulator_for(family)
    resumed.load_state_dict(through_a_file(state))
    assert finished(resumed, backend).to_python() == expected


@pytest.mark.parametrize("other", ["numpy", "torch", "strict-float32"])
def test_a_state_moves_between_backends(backend, family, other):
    other = backends.load(other)
    tolerance = max(backend.tolerance, other.tolerance)
    for source, target in [(backend, other), (other, backend)]:
        acc = accumulator_for(family[::-1])
        acc.load_state_dict(through_a_file(begun(family, source).state_dict()))
        assert not wrong(acc.compute(), family, Y[:8], P[:8], WEIGHTS[:8], max(tolerance, 1e-7))
        assert not wrong(finished(acc, target), family, Y, P, WEIGHTS, max(tolerance, 1e-7))


def test_a_mean_keeps_its_low_digits_on_a_float32_device():
    acc, y = xm.Accumulator("r2"), 1e6 + np.array([0.01, 0.02, 0.25, 0.5])
    acc.update(y[:2], y[:2] + 0.125)
    feed(acc, backends.load("strict-float32"), y[2:], y[2:] + 0.125, [])
    assert acc.compute().to_python()["r2"] == pytest.approx(1 - 0.125**2 / y.var(), abs=1e-5)


def test_the_state_of_no_samples_empties_its_reader_and_binds_it_to_no_shape(family):
    numpy, empty = backends.load("numpy"), accumulator_for(family)
    empty.update(np.ones((2, 3)), np.ones((2, 3)))
    empty.reset()
    acc = begun(family, numpy)
    acc.load_state_dict(empty.state_dict())
    assert not wrong(finished(acc, numpy), family, Y[8:], P[8:], WEIGHTS[8:])


def with_array(state, change):
    name = next(iter(state["arrays"]))
    return state | {"arrays": state["arrays"] | {name: change(state["arrays"][name])}}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "damaged"),
        (lambda state: {"weight": torch.ones(1)}, "did not come from"),
        (lambda state: state | {"version": 2}, "version 2, newer than 1; upgrade"),
        (lambda state: state | {"version": "1"}, "damaged: its version"),
        (lambda state: state | {"metrics": ["mean_squared_error()"]}, "mean_squared_error"),
        (lambda state: state | {"n_groups": 3}, "n_groups=3"),
        (lambda state: state | {"output_shape": [2]}, "damaged.*has shape"),
        (lambda state: state | {"output_shape": [-1]}, "damaged.*output_shape"),
        (lambda state: state | {"output_shape": None}, "damaged"),
        (lambda state: state | {"arrays": {}}, "damaged: it lacks"),
        (lambda state: state | {"arrays": [1]}, "damaged"),
        (lambda state: with_array(state, lambda array: array * 2), "damaged.*has shape"),
        (lambda state: with_array(state, lambda array: [["1"]]), "damaged.*text"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(family, damage, message):
    acc = begun(family, backends.load("numpy"))
    state = acc.state_dict()
    with pytest.raises(ValueError, match=message):
        acc.load_state_dict(damage(state))
    assert acc.state_dict() == state


def test_every_entry_is_needed(family):
    acc = accumulator_for(family)
    acc.update(Y, P)
    state = acc.state_dict()
    for key in state:
        with pytest.raises(ValueError, match="damaged"):
            acc.load_state_dict({name: state[name] for name in state if name != key})
    for key in state["arrays"]:
        arrays = {name: array for name, array in state["arrays"].items() if name != key}
        with pytest.raises(ValueError, match="damaged: it lacks"):
            acc.load_state_dict(state | {"arrays": arrays})


def test_parameters_are_part_of_a_metric_and_names_are_not():
    def pinball(key, **parameters):
        return xm.Accumulator({key: functools.partial(xm.mean_pinball_loss, **parameters)})

    acc, renamed = pinball("a"), pinball("b", alpha=0.5)
    acc.update([0, 0], [1, 3])
    renamed.load_state_dict(acc.state_dict())
    assert renamed.compute().to_python() == {"b": 1}
    with pytest.raises(ValueError, match=r"alpha=0\.9"):
        pinball("a", alpha=0.9).load_state_dict(acc.state_dict())


@pytest.mark.parametrize("path", VERSION_1, ids=lambda path: path.stem)
def test_stored_version_1_states_resume(path):
    """These files stand for users' checkpoints. If one fails, add a migration: never rewrite it."""
    record = json.loads(path.read_text())
    family = [BY_KEY[key] for key in record["references"]]
    y, p, weights = (np.array(record[name]) for name in ("y_true", "y_pred", "sample_weight"))
    acc, seen = accumulator_for(family), record["rows_seen"]
    acc.load_state_dict(record["state"])
    acc.update(y[seen:], p[seen:], sample_weight=weights[seen:])
    assert not wrong(acc.compute(), family, y, p, weights)


def test_every_metric_with_statistics_has_a_stored_state():
    covered = {key for path in VERSION_1 for key in json.loads(path.read_text())["references"]}
    merging = [row for name, family in FAMILIES.items() if name != "samples" for row in family]
    assert [row for row in merging if row.key not in covered] == []
