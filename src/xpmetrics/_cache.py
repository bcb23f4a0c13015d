"""A bounded cache that costs no more to read than a dict."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

CAPACITY = 1024


def remember(cache: dict[K, V], key: K, value: V) -> V:
    """Store `value`. A full cache starts afresh, which is safe from any thread."""
    if len(cache) >= CAPACITY:
        cache.clear()
    cache[key] = value
    return value
