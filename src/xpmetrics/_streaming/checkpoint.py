"""The stored form of an accumulator. Every release must open what an earlier one wrote."""

from collections.abc import Mapping
from typing import Any

from xpmetrics._inputs.arguments import as_array
from xpmetrics._inputs.backends import NUMPY, Array, Backend, backend_of
from xpmetrics._inputs.frame import SKLEARN_AXIS
from xpmetrics._request import Request
from xpmetrics._streaming.names import signature_of
from xpmetrics._streaming.tallies import new_tally
from xpmetrics._streaming.tally import Tally

FORMAT = "xpmetrics.Accumulator"
VERSION = 1


def settings(request: Request) -> dict[str, Any]:
    """What two accumulators must agree on for one to continue the other."""
    spec = request.spec
    axis = 0 if spec.axis is SKLEARN_AXIS else spec.axis
    return {
        "metrics": sorted(set(map(signature_of, spec.asks))),
        "axis": None if axis is None else sorted(axis if isinstance(axis, tuple) else [axis]),
        "omits_nan": spec.nan_policy == "omit",
        "n_groups": spec.n_groups,
    }


def check_settings(request: Request, theirs: Mapping[str, Any], subject: str) -> None:
    for name, ours in settings(request).items():
        if name not in theirs:
            raise ValueError(f"{subject} is damaged: it lacks {name!r}")
        if theirs[name] != ours:
            raise ValueError(f"{subject} has {name}={theirs[name]!r}, but this one has {ours!r}")


def write(request: Request, tally: Tally | None, narrow: bool) -> dict[str, Any]:
    arrays = {} if tally is None else _storable(tally)
    return {
        "format": FORMAT,
        "version": VERSION,
        **settings(request),
        "output_shape": list(tally.shape) if tally and arrays else None,
        "float32_results": narrow,
        "arrays": arrays,
    }


def _storable(tally: Tally) -> dict[str, Array]:
    """`torch.load(weights_only=True)` accepts tensors and lists, but no other library's arrays."""
    if tally.owner.name == "torch":
        copies = {name: tally.backend.copy(array) for name, array in tally.arrays().items()}
        if tally.backend is tally.owner:
            return copies
        return {name: tally.owner.from_numpy(array) for name, array in copies.items()}
    return {name: array.tolist() for name, array in tally.on_host().items()}


def read(request: Request, state: Any) -> tuple[Tally | None, bool]:
    """Return a new tally on the stored arrays' device, and whether results are float32."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise ValueError("the state is damaged, or did not come from Accumulator.state_dict()")
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"the state has version {version}, newer than {VERSION}; upgrade xpmetrics"
        )
    if version != VERSION:
        raise ValueError(f"the state is damaged: its version is {version!r}")
    check_settings(request, state, "the state's accumulator")
    try:
        tally = _tally(request, state["output_shape"], state["arrays"])
        return tally, bool(state["float32_results"])
    except KeyError as error:
        raise ValueError(f"the state is damaged: it lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged: {error}") from error


def _tally(request: Request, shape: Any, stored: Mapping[str, Any]) -> Tally | None:
    if shape is None and not stored:
        return None
    if not all(type(size) is int and size > 0 for size in shape):
        raise ValueError(f"its output_shape is {shape!r}")
    backend: Backend = NUMPY
    arrays = {}
    for name, value in stored.items():
        backend = backend_of(value) or NUMPY
        arrays[name] = backend.to_numpy(as_array(value, repr(name), backend))
    tally = new_tally(request, backend, tuple(shape))
    tally.load(arrays)
    return None if tally.is_empty() else tally  # no samples bind their reader to no shape
