"""Finds work that the data may make needless: the side of a `where` that no lane takes, and the rest of a search.

The first is what makes `x[mask] = f(x[mask])` cheap for a sparse mask, though it is compiled at the array's full shape.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from fusewright.kernel.builder import BOOL, INT, Value
from fusewright.kernel.expr import Apply, Expr, Load, Store, walk
from fusewright.kernel.loops import Accumulator, ForLoop, Statement, statements
from fusewright.ops.comparison import WHERE
from fusewright.ops.elementwise import Cast
from fusewright.targets.common.lanes import element_stride

_WORTH_SKIPPING = 30  # additions; about what a mispredicted branch costs

Arms: TypeAlias = dict[int, list[Statement]]
"""By the place of a `where`'s operand: what is computed only for that operand."""


def is_search(loop: ForLoop) -> bool:
    """Whether it does nothing but reductions that are settled by their first hit."""
    if not loop.accumulators or not all(each.reducer.stops_early for each in loop.accumulators):
        return False
    may_find_earlier = any(len(each.item) > 1 and not each.reducer.in_order for each in loop.accumulators)
    return not (may_find_earlier or loop.scans or any(isinstance(each, Store) for each in statements(loop.body)))


def is_hit(search: Accumulator, found: Value) -> Value:
    return ~found if search.reducer.identity[0] else found


def reduced_mask(loop: ForLoop) -> list[Expr]:
    """What computes a mask from narrow numbers, if all that a long loop does is to count it or find its first hit."""
    if len(loop.accumulators) != 1 or loop.axis.is_small or not all(isinstance(each, Expr) for each in loop.body):
        return []
    reducer, (mask, *position) = loop.accumulators[0].reducer, loop.accumulators[0].item
    if reducer.name == "sum" and mask.dtype == INT and isinstance(mask.form, Apply) and isinstance(mask.form.op, Cast):
        (mask,) = mask.operands
    elif not (position and is_search(loop)):
        return []
    steps = [each for each in walk([mask]) if each in loop.body]
    is_plain = all(each.dtype.itemsize <= 2 and _is_contiguous_work(each, loop) for each in steps)
    return steps if mask.dtype == BOOL and is_plain else []


def _is_contiguous_work(step: Expr, loop: ForLoop) -> bool:
    if isinstance(step.form, Load):
        return not step.operands and element_stride(step.form, loop.axis.name) == 1
    return isinstance(step.form, Apply)


def skippable_arms(body: list[Statement], accumulated: Collection[Expr]) -> dict[Statement, Arms | None]:
    """The costly arms of each outermost `where` that has any. The statements in those arms map to None."""
    found: dict[Statement, Arms | None] = {}
    for end, each in reversed(list(enumerate(body))):
        if isinstance(each, Expr) and isinstance(each.form, Apply) and each.form.op is WHERE and each not in found:
            costly = (place for place in (1, 2) if each.operands[place].cost >= _WORTH_SKIPPING)
            for place in costly:
                others = {*each.operands[:place], *each.operands[place + 1 :], *_read_by(body[end + 1 :]), *accumulated}
                if arm := _only_for(each.operands[place], body[:end], others):
                    found |= {**dict.fromkeys(arm), each: {**(found.get(each) or {}), place: arm}}
    return found


def _only_for(value: Expr, before: Sequence[Statement], needed: set[Expr]) -> list[Statement]:
    """The arithmetic behind a value that nothing else reads, if there is enough. `needed` is what is read later."""
    wanted, arm = {value}, list[Expr]()
    for each in reversed(before):
        if isinstance(each, Expr) and isinstance(each.form, Apply) and each in wanted and each not in needed:
            arm.append(each)
            wanted.update(each.operands)
        else:
            needed.update(_read_by([each]))
    return [*reversed(arm)] if sum(each.own_cost for each in arm) >= _WORTH_SKIPPING else []


def _read_by(body: list[Statement]) -> Iterator[Expr]:
    return (operand for each in statements(body) if isinstance(each, Expr | Store) for operand in each.operands)
