"""Checks of the metrics' own parameters."""

import numbers
from collections.abc import Callable

import numpy


def check_number(name: str, value: object, allowed: Callable[[float], bool], wanted: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a number {wanted}")
    if not allowed(float(value)):
        raise ValueError(f"{name} is {value!r}; pass a number {wanted}")
    return float(value)


def check_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; pass an integer of at least {least}")
    if int(value) < least:
        raise ValueError(f"{name} is {value!r}; pass an integer of at least {least}")
    return int(value)


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | numpy.bool_):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)
