"""What is known about each metric, and how a name finds it."""

import difflib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from xpmetrics._cache import cached_property
from xpmetrics._inputs.fitting import Members
from xpmetrics._plan.graph import Expr

Direction = Literal["lower", "higher", "nearest"]


@dataclass(frozen=True, eq=False)
class Definition:
    formula: Callable[..., Expr]
    short_names: tuple[str, ...]
    best: float | None
    direction: Direction | None
    variance_weighted: bool
    series: tuple[str, ...]  # parameters that are arrays
    members: Members | None

    @property
    def name(self) -> str:
        return self.formula.__name__

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The formula's own parameters, after `xp`, `y_true` and `y_pred`."""
        return dict(list(inspect.signature(self.formula).parameters.items())[3:])


# Weak, so that a user's metric goes when its function does.
_by_name: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


def definition_of(function: Callable[..., Any]) -> Definition:
    return function.definition  # type: ignore[attr-defined, no-any-return]


def is_built_in(function: Callable[..., Any]) -> bool:
    return str(function.__module__).startswith("xpmetrics.")


def register(function: Callable[..., Any]) -> None:
    """A later metric takes over a user's name, as in a notebook, but never a built-in one."""
    definition = definition_of(function)
    for name in (definition.name, *definition.short_names):
        holder = _by_name.get(name.lower())
        if holder is None or not is_built_in(holder):
            _by_name[name.lower()] = function


def listed() -> list[Callable[..., Any]]:
    return list(dict.fromkeys(_by_name.values()))


def resolve(metric: object) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function that a name, a function or a partial stands for, and its keywords."""
    if isinstance(metric, functools.partial) and not metric.args:
        function, keywords = resolve(metric.func)
        return function, keywords | metric.keywords
    if isinstance(metric, str):
        if (found := _by_name.get(metric.lower())) is not None:
            return found, {}
        nearest = difflib.get_close_matches(metric.lower(), list(_by_name), n=5, cutoff=0.4)
        nearest.sort(key=lambda name: sorted(name) != sorted(metric.lower()))  # swapped letters
        hint = f"did you mean {nearest[0]!r}? " if nearest else ""
        raise ValueError(
            f"unknown metric {metric!r}: {hint}xpmetrics.list_metrics() names them all"
        )
    definition = getattr(metric, "definition", None)
    # functools.wraps copies the definition to a wrapper, whose own code would then be ignored.
    wrapped = getattr(metric, "__wrapped__", None)
    if callable(metric) and isinstance(definition, Definition) and wrapped is definition.formula:
        return metric, {}
    raise TypeError(
        f"{metric!r} is not a metric: pass a name, a function of xpmetrics, one made with "
        "@xpmetrics.metric, or a functools.partial that sets its keywords"
    )
