"""The catalogue as users see it."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from xpmetrics._catalogue import Direction, definition_of, listed
from xpmetrics._request import is_mergeable, parse
from xpmetrics._scores import html_table, text_table


class MetricInfo(NamedTuple):
    name: str
    short_names: tuple[str, ...]
    best: float | None
    direction: Direction | None
    # In constant memory, with its default parameters. None if a required one decides.
    streams: bool | None
    function: Callable[..., Any]


class MetricList(list[MetricInfo]):
    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("name", "short", "best", "direction", "streams")]
        for name, short_names, best, direction, streams, _ in self:
            best_text = "" if best is None else f"{best:g}"
            streams_text = {True: "yes", False: "no", None: "depends"}[streams]
            rows.append((name, ", ".join(short_names), best_text, direction or "", streams_text))
        return rows


def list_metrics() -> MetricList:
    """Every metric, yours included: names, best value, direction and whether it streams.

    >>> next(info.short_names for info in xm.list_metrics() if info.name == "r2_score")
    ('r2', 'nse')
    """
    return MetricList(map(_describe, listed()))


def _describe(function: Callable[..., Any]) -> MetricInfo:
    definition = definition_of(function)
    return MetricInfo(
        definition.name,
        definition.short_names,
        definition.best,
        definition.direction,
        _streams(function),
        function,
    )


def _streams(function: Callable[..., Any]) -> bool | None:
    """Trace the formula, with stand-ins for the parameters that have no default."""
    parameters = definition_of(function).parameters
    required = [name for name, own in parameters.items() if own.default is own.empty]
    answers = set()
    for stand_in in (0.5, 1, 3, "mean") if required else (None,):
        with contextlib.suppress(Exception):  # a user's formula may object in any way
            request, _ = parse(function, dict.fromkeys(required, stand_in))
            answers.add(is_mergeable(request.scores[0]))
    return answers.pop() if len(answers) == 1 else None
