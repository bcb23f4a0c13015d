"""Lets a compiled graph find an accumulator without being tied to that one."""

import weakref
from typing import Any

import numpy

HOLDERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(holder: object) -> Any:
    """Dynamo makes an array an input of the graph, where it would bake in a number."""
    HOLDERS[id(holder)] = holder
    return numpy.array([id(holder)], "int64")
