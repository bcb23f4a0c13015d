"""From the scores of resamples to bounds, a standard error and a p-value."""

import math

from xpmetrics._inputs.backends import Array, Backend


def summarise(
    backend: Backend,
    estimate: Array,
    distribution: Array,
    can_vary: bool | Array,
    confidence_level: float,
    *,
    tests_zero: bool,
) -> dict[str, Array]:
    """`distribution` is (metrics, resamples, ...), and every result (metrics, ...)."""
    xp, total = backend.xp, distribution.shape[1]

    def count(condition: Array) -> Array:
        return backend.widen(xp.count_nonzero(condition, axis=1))

    ordered, tail = xp.sort(distribution, axis=1), (1 - confidence_level) / 2
    results = {
        "low": _quantile(backend, ordered, tail),
        "high": _quantile(backend, ordered, 1 - tail),
        # Measured from one of them, equal scores have a spread of exactly 0.
        "standard_error": xp.std(distribution - distribution[:, :1, ...], axis=1, correction=1),
    }
    if tests_zero:
        beyond_zero = xp.minimum(count(distribution <= 0), count(distribution >= 0))
        doubled = 2 * (beyond_zero + 1) / (total + 1)
        results["p_value"] = xp.where(doubled < 1, doubled, 1.0)
    undefined = xp.count_nonzero(xp.isnan(distribution), axis=1)
    is_defined = (undefined == 0) & ~xp.isnan(estimate) & can_vary
    results = {name: xp.where(is_defined, value, math.nan) for name, value in results.items()}
    return results | {"estimate": estimate, "distribution": distribution, "n_undefined": undefined}


def _quantile(backend: Backend, ordered: Array, level: float) -> Array:
    position = level * (ordered.shape[1] - 1)
    below, above = ordered[:, math.floor(position), ...], ordered[:, math.ceil(position), ...]
    xp = backend.xp
    between = below + (position % 1) * (above - below)
    return xp.where(xp.isinf(below), below, xp.where(xp.isinf(above), above, between))
