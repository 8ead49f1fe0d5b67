"""Copies a loop nest with some of its parts changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.kernel.expr import Axis, Buffer, Expr, Load, Number, Position, ReductionExpr, ScanExpr, Store
from fusewright.kernel.loops import Accumulator, ForLoop, Microkernel, Reload, Statement
from fusewright.support.dag import postorder

_LEAVES = Axis, Buffer, Number
_RECORDS = Load, Store, Position, ReductionExpr, ScanExpr, ForLoop, Microkernel


def copied(
    body: list[Statement], changes: Callable[[Any], dict[str, Any]], leaf: Callable[[Any], Any]
) -> list[Statement]:
    """`leaf` gives what takes the place of an axis, a buffer or a number. `changes` gives new fields for any record
    that may hold those, such as a load or a loop."""
    copies: dict[Expr, Expr] = {}

    def copy(part: Any) -> Any:
        if isinstance(part, Expr):
            for each in () if part in copies else postorder([part], lambda x: () if x in copies else x.operands):
                if each not in copies:
                    copies[each] = Expr(copy(each.form), each.dtype, *map(copies.__getitem__, each.operands))
            return copies[part]
        if isinstance(part, _LEAVES):
            return leaf(part)
        if isinstance(part, _RECORDS):
            new = changes(part)
            return type(part)(*[new[x] if x in new else copy(getattr(part, x)) for x in part.__dataclass_fields__])
        if isinstance(part, Reload | Accumulator):
            return type(part)(*map(copy, part))
        return type(part)(map(copy, part)) if type(part) in (list, tuple) else part

    return list(map(copy, body))
