"""The lazy result of `evaluate`."""

from collections.abc import Callable
from typing import Any

from dask.base import DaskMethodsMixin

from xpmetrics._inputs.backends import Array
from xpmetrics._scores import Scores


class LazyScores(Scores, DaskMethodsMixin):  # type: ignore[misc]
    """Scores that are Dask arrays. `.compute()` gives them all from one read of the data."""

    __slots__ = ()

    def _on_host(self) -> Array:
        return self.compute()._on_host()

    def _rows(self) -> list[tuple[str, ...]]:
        """Showing the result must not set a cluster to work."""
        return [("metric", "score"), *((str(key), "lazy: call .compute()") for key in self)]

    # Dask's protocol for collections.
    def __dask_graph__(self) -> Any:
        return self._stacked.__dask_graph__()

    def __dask_keys__(self) -> Any:
        return self._stacked.__dask_keys__()

    def __dask_layers__(self) -> Any:
        return self._stacked.__dask_layers__()

    def __dask_tokenize__(self) -> Any:
        return self._keys, self._stacked.name

    @property
    def __dask_optimize__(self) -> Any:
        return self._stacked.__dask_optimize__

    @property
    def __dask_scheduler__(self) -> Any:
        return self._stacked.__dask_scheduler__

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        return _wrapped, (Scores, self._keys, *self._stacked.__dask_postcompute__())

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _wrapped, (LazyScores, self._keys, *self._stacked.__dask_postpersist__())


def _wrapped(
    parts: Any,
    kind: type[Scores],
    keys: tuple[str, ...],
    assemble: Callable[..., Array],
    arguments: tuple[Any, ...],
    **options: Any,
) -> Scores:
    return kind(keys, assemble(parts, *arguments, **options))
