"""How resamples are scored: by gathering rows or by weighing copies, and how many at a time."""

import math
from typing import NamedTuple

from xpmetrics._inputs.backends import Backend
from xpmetrics._inputs.backends.base import ELEMENT_SIZES
from xpmetrics._plan.graph import Expr
from xpmetrics._resampling import formulas as rewrite
from xpmetrics._resampling.draws import Rows
from xpmetrics._resampling.formulas import COPIES, Formulas
from xpmetrics._resampling.sample import Columns, Sample, Scorer

WORKING_BYTES = 2**27
# Rows drawn at a time. They fit a CPU's cache, and make a GPU's launches worth their cost.
_HOST_DRAW, _DEVICE_DRAW, _PLAIN_DEVICE_DRAW = 2**19, 2**21, 3 * 2**22
# Wider rows stay where they are, and are weighted by their copies instead of being gathered.
_WIDEST_GATHER = 64  # bytes
# What an order step holds per sample: its stored term, sorting space and result, in float64.
_STEP_BYTES = 48
# Samples in all resamples, from which a pass over the data pays, and a second thread.
_WORTH_A_PASS, _WORTH_TWO_THREADS = 2**16, 2**18
# What a column costs each resample, in operations: to read it in order, and to gather it.
_READ_COST, _GATHER_COST = 2, 16


class Method(NamedTuple):
    gathers: bool
    formulas: Formulas
    stored: dict[Expr, Expr]  # terms that are evaluated once, by the names of their columns
    columns: tuple[Expr, ...]  # that the formulas read, apart from the copies
    per_draw: int  # resamples
    per_block: int
    block_bytes: int  # roughly the working memory


def passed_checks(scorer: Scorer, sample: Sample, total: int) -> tuple[Expr, ...]:
    """What no row of the data holds, such as a NaN, no resample need look for."""
    if not (scorer.can_read and _is_worth_a_pass(scorer, total)):
        return ()
    checks = rewrite.checks_of(sample.formulas)
    return checks and scorer.zeros(sample, checks)


def choose_method(
    scorer: Scorer, sample: Sample, scheme: Rows, total: int, passed: tuple[Expr, ...]
) -> Method:
    rows, outputs = scorer.rows, scorer.frame.outputs
    formulas = rewrite.without_checks(sample.formulas, passed)
    steps, widths = rewrite.count_steps(formulas), _widths(scorer.backend, sample.columns)
    # Counting in a compiled loop beats gathering, but order steps are slower with weights.
    gathers = (
        scheme.has_equal_lengths
        and (steps > 0 or not scorer.is_compiled)
        and sum(widths.values()) <= _WIDEST_GATHER
    )
    if not gathers or scheme.used_places is not None:
        formulas = rewrite.with_copies(formulas)
    stored: dict[Expr, Expr] = {}
    # In float32 a stored square could leave the range before the engine has scaled its factors.
    if _is_worth_a_pass(scorer, total) and scorer.backend.float != scorer.backend.xp.float32:
        terms = rewrite.terms_worth_storing(formulas, _GATHER_COST if gathers else _READ_COST)
        if 8 * len(terms) * outputs * rows <= WORKING_BYTES // 2:
            formulas, names = rewrite.with_stored(formulas, terms)
            stored = dict(zip(names, terms, strict=True))
    columns = tuple(name for name in rewrite.columns_of(formulas) if name is not COPIES)

    per_row = sum(widths.get(name, 8 * outputs) for name in columns) if gathers else 32
    if scorer.is_compiled:  # its indices or counts
        per_row = per_row + 8 if gathers else 2
    cost = rows * per_row + outputs * (16 * len(formulas.outputs) + rows * steps * _STEP_BYTES)
    per_block = max(1, WORKING_BYTES // cost)
    if scorer.can_read:  # what is drawn does not depend on the parts
        per_draw = min(per_block, _host_draw(rows, total, gathers or not scorer.is_compiled))
    else:
        per_draw = max(
            1, (_PLAIN_DEVICE_DRAW if scheme.is_plain else _DEVICE_DRAW) // scheme.places
        )
    per_block = min(per_block, per_draw)
    return Method(gathers, formulas, stored, columns, per_draw, per_block, per_block * cost)


def _is_worth_a_pass(scorer: Scorer, total: int) -> bool:
    return math.prod(scorer.frame.shape) * total >= _WORTH_A_PASS


def _widths(backend: Backend, columns: Columns) -> dict[Expr, int]:
    """The bytes that each column has in a row."""
    return {
        name: ELEMENT_SIZES[backend.dtype_name(column.dtype)] * math.prod(column.shape[:-1])
        for name, column in columns.items()
    }


def _host_draw(rows: int, total: int, has_indices: bool) -> int:
    """Resamples at a time: an even number of equal parts, if that is worth a second thread."""
    if rows * total < _WORTH_TWO_THREADS:
        return total
    pairs = -(-rows * total // (_HOST_DRAW if has_indices else 2 * _HOST_DRAW))
    return -(-total // (2 * pairs))
