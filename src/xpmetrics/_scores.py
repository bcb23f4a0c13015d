"""The mapping that `evaluate` and `Accumulator` return."""

import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy

from xpmetrics._inputs.backends import NUMPY, Array, backend_of


class Scores(Mapping[str, Any]):
    """Scores by name. Each is an array of the input's library, on the input's device."""

    __slots__ = ("_keys", "_stacked")

    def __init__(self, keys: tuple[str, ...], stacked: Array) -> None:
        self._keys, self._stacked = keys, stacked

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(f"{key!r} is not among the scores: {', '.join(map(str, self._keys))}")
        if type(self._stacked) is tuple:  # JAX is slow to index, and its transforms need leaves
            return self._stacked[self._keys.index(key)]
        row = self._stacked[self._keys.index(key), ...]
        return row[()] if isinstance(row, numpy.ndarray) else row

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def to_python(self) -> dict[str, Any]:
        """Floats and lists, fetched from the device in one transfer."""
        return dict(zip(self._keys, self._on_host().tolist(), strict=True))

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())

    def _with_values(self, convert: Callable[[Array], Any]) -> "Scores":
        return Scores(self._keys, convert(self._stacked))

    def _on_host(self) -> Array:
        return (backend_of(self._stacked) or NUMPY).to_numpy(self._stacked)

    def _rows(self) -> list[tuple[str, ...]]:
        cells = map(format_values, self._on_host())
        return [("metric", "score"), *zip(map(str, self._keys), cells, strict=True)]


def format_values(values: Array) -> str:
    formatter: Any = {"all": "{:.6g}".format}
    text = numpy.array2string(numpy.asarray(values), formatter=formatter, threshold=8, edgeitems=3)
    return " ".join(text.split())


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Align the columns. Control characters in labels are shown, not sent to the terminal."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
