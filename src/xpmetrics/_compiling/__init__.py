"""Under `torch.compile` a call becomes one operator, so that the planner is never traced."""

from collections.abc import Callable
from sys import modules
from typing import Any, TypeVar

T = TypeVar("T")

# Nothing compiles until this module is loaded. Looking for it first spares most calls a call.
DYNAMO = "torch._dynamo"


def graph_builder() -> Any:
    """The module `traced` while Dynamo traces the caller, and otherwise None."""
    if not modules["torch"].compiler.is_dynamo_compiling():
        return None
    # Dynamo runs an import for real, and this one registers the operators.
    from xpmetrics._compiling import traced

    return traced


def uncompiled(function: Callable[[], T]) -> T:
    """Call `function` outside any graph.

    Dynamo skips a frame that holds no tensors but compiles those that it calls, so asking whether
    it is tracing would not be enough.
    """
    if DYNAMO not in modules:
        return function()
    import xpmetrics._compiling.traced

    return xpmetrics._compiling.traced.outside(function)  # type: ignore[no-any-return]
