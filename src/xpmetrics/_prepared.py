"""Finds what was prepared for arrays like these, or for ones that differ only in length."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from xpmetrics._cache import remember
from xpmetrics._engines import forced_engine
from xpmetrics._inputs.backends import FINGERPRINTS, LATER_FINGERPRINTS
from xpmetrics._inputs.batch import Batch
from xpmetrics._plan.plan import Y_PRED, Y_TRUE

T = TypeVar("T")
U = TypeVar("U")
Key = tuple[Any, ...]

_SHORTEST = 16  # below it, an array without samples could be the one that decides the loops' order


def fingerprint(owner: object, y: Any, p: Any, weight: Any, mask: Any, codes: Any) -> Key:
    """Raises LookupError for arguments that must be converted or traced."""
    key = owner, forced_engine(), FINGERPRINTS[type(y)](y), LATER_FINGERPRINTS[type(p)](p)
    if weight is None and mask is None and codes is None:
        return key
    return *key, *[LATER_FINGERPRINTS[type(array)](array) for array in (weight, mask, codes)]


def can_be_resized(batch: Batch) -> bool:
    """Whether the arrays' first axis holds all the samples, and so nothing else depends on it."""
    frame = batch.frame
    if Y_PRED not in batch.columns:  # members may be copied, with strides that follow the length
        return False
    is_long = frame.axes == (0,) and frame.samples >= _SHORTEST
    return is_long and batch.columns[Y_TRUE].shape == frame.shape


class Prepared(NamedTuple, Generic[T]):
    exact: T
    resized: Callable[[int], T] | None = None  # the same for another number of samples

    def wrapped(self, wrap: Callable[[T], U]) -> "Prepared[U]":
        resized = self.resized
        return Prepared(wrap(self.exact), resized and (lambda length: wrap(resized(length))))


class Shelf(dict[Key, T]):
    """By fingerprint. Batches cut by a mask seldom have one length, and preparing takes 150 µs."""

    def __init__(self) -> None:
        self._families: dict[Hashable, Callable[[int], T]] = {}

    def __missing__(self, key: Key) -> T:
        family, length = _family_of(key)
        if length < _SHORTEST:
            raise KeyError(key)
        return remember(self, key, self._families[family](length))

    def find(self, key: Key) -> T | None:
        try:
            return self[key]
        except LookupError:
            return None

    def keep(self, key: Key, prepared: Prepared[T]) -> T:
        if prepared.resized:
            remember(self._families, _family_of(key)[0], prepared.resized)
        return remember(self, key, prepared.exact)


def _family_of(key: Key) -> tuple[Hashable, int]:
    """The key without the length of `y_true`, wherever that leads a shape, and that length."""
    leading, family = key[2][1][:1], [*key[:2]]
    for array in key[2:]:
        if array and array[1][:1] == leading:
            array = array[0], (None, *array[1][1:]), *array[2:]
        family.append(array)
    return tuple(family), leading[0] if leading else 0
