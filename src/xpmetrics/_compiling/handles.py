"""Lets a compiled graph find an accumulator without being tied to that one.

A handle is a tensor, which Dynamo makes an input of the graph, where it would bake in a number.
"""

import weakref
from sys import modules
from typing import Any

from xpmetrics._compiling import DYNAMO

HOLDERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def enrol(holder: Any) -> None:
    """Set `holder._handle`. Before Dynamo is loaded that is left to the operators' module."""
    HOLDERS[id(holder)] = holder
    if DYNAMO in modules:
        torch = modules["torch"]
        with torch.inference_mode(False):
            holder._handle = torch.tensor([id(holder)], device="cpu")
