"""Names for what a checkpoint holds. They follow from the formulas, not from a plan's layout.

Stored states rely on these names: changing one needs a new format version and a migration.
"""

from xpmetrics._catalogue import definition_of
from xpmetrics._plan.graph import Expr, interpret
from xpmetrics._plan.namespace import Series
from xpmetrics._request import Ask

_LONGEST_TERM = 120


def name_of(expression: Expr) -> str:
    """Such as `sum(abs(subtract(y_pred, y_true)))`. A long term appears as its digest."""
    return interpret([expression], {}, _spelled)[0]


def _spelled(current: Expr, args: list[str]) -> str:
    import hashlib  # loading OpenSSL would add 5 ms to every import

    if current.op == "constant":
        return repr(current.detail)
    if current.op == "variable":
        if isinstance(current.detail, str):
            return current.detail
        members, index = current.detail
        return f"{members.__name__.strip('_')}[{index}]"
    terms = (
        arg if len(arg) <= _LONGEST_TERM else "#" + hashlib.sha256(arg.encode()).hexdigest()[:16]
        for arg in args
    )
    return f"{current.op}({', '.join(terms)})" if args else current.op


def signature_of(ask: Ask) -> str:
    """A metric with those of its parameters that are not defaults or arrays."""
    definition = definition_of(ask.function)
    chosen = (
        f"{name}={float(value) if isinstance(value, int | float) else value!r}"
        for name, value in ask.parameters
        if not isinstance(value, Series) and value != definition.parameters[name].default
    )
    return f"{definition.name}({', '.join(chosen)})"
