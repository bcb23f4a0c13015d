"""Under `torch.compile` a call becomes one operator, so that the planner is never traced."""

from sys import modules
from typing import Any

# Nothing compiles until this module is loaded. Looking for it first spares most calls a call.
DYNAMO = "torch._dynamo"


def graph_builder() -> Any:
    """The module `traced` while Dynamo traces the caller, and otherwise None."""
    if not modules["torch"].compiler.is_dynamo_compiling():
        return None
    # Dynamo runs an import for real, and this one registers the operators.
    from xpmetrics._compiling import traced

    return traced
