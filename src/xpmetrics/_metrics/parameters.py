"""Checks of the metrics' own parameters.

Values that compare equal, such as 3 and 3.0, share a cached plan, so they must fare alike here.
"""

import numbers
from collections.abc import Callable


def check_number(name: str, value: object, allowed: Callable[[float], bool], wanted: str) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a number {wanted}")
    if not allowed(float(value)):
        raise ValueError(f"{name} is {value!r}; pass a number {wanted}")
    return float(value)


def check_integer(name: str, value: object, least: int) -> int:
    wanted = f"that is whole and at least {least}"
    return int(check_number(name, value, lambda v: v.is_integer() and v >= least, wanted))


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")
