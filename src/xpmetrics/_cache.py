"""Caches that cost no more to read than a dict, and take no lock."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

CAPACITY = 1024


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Store `value`. A full cache starts afresh, which is safe from any thread."""
    if len(cache) >= CAPACITY:
        cache.clear()
    cache[key] = value
    return value


class cached_property(Generic[V]):
    """Python 3.11's own takes a lock, which a forked child can inherit held and wait on forever."""

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> V:
        if instance is None:
            return self  # type: ignore[return-value]
        value: V = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
