"""Moves stored statistics between devices with float64 and those that keep scaled copies."""

from collections.abc import Callable, Mapping

import numpy

from xpmetrics._inputs.backends import Array
from xpmetrics._plan.graph import Expr
from xpmetrics._plan.ranges import FAINT, stream_in_range


@numpy.errstate(all="ignore")
def at_every_scale(
    outputs: tuple[Expr, ...], stored: Mapping[str, Array], name_of: Callable[[Expr], str]
) -> dict[str, Array]:
    """Restore in float64 what float32 could hold only in a copy, and add the copies it lacks."""
    arrays, lacking = dict(stored), []
    for statistic, (original, exponent) in stream_in_range(outputs)[1].items():
        is_sum = statistic.op in ("sum", "comoment")
        for prefix in ("", "carry of ") if is_sum else ("",):
            name, source = prefix + name_of(statistic), prefix + name_of(original)
            if not _are_floats(stored, source):
                continue  # the caller reports the damage
            if name not in stored:
                lacking.append((name, source, exponent))
            elif is_sum and _are_floats(
                stored, source, name, name_of(original), name_of(statistic)
            ):
                total, copy = stored[name_of(original)], stored[name_of(statistic)]
                is_lost = abs(total) < FAINT if exponent < 0 else ~numpy.isfinite(total)
                restored = stored[name].astype("float64") * 2.0**exponent
                arrays[source] = numpy.where(
                    is_lost & numpy.isfinite(copy), restored, arrays[source]
                )
    return arrays | {
        name: arrays[source].astype("float64") / 2.0**exponent for name, source, exponent in lacking
    }


def _are_floats(stored: Mapping[str, Array], *names: str) -> bool:
    return all(
        name in stored
        and stored[name].dtype.kind == "f"
        and stored[name].shape == stored[names[0]].shape
        for name in names
    )
