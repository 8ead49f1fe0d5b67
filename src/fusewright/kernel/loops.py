"""The loop IR: expressions and stores in the order in which they run. Back ends decide on lanes and threads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusewright.algebra.dims import Dim
from fusewright.kernel.expr import Axis, Buffer, Expr, Fold, Load, Store
from fusewright.kernel.reducer import Reducer


class Reload(NamedTuple):
    """Take `expr` from the row where an earlier loop left it."""

    expr: Expr
    source: Load


class Accumulator(NamedTuple):
    """Each turn of a loop adds `item`; after the loop, `result` holds the state."""

    result: Expr
    item: tuple[Expr, ...]

    @property
    def reducer(self) -> Reducer:
        assert isinstance(self.result.form, Fold)
        return self.result.form.reducer


@dataclass(eq=False)
class Loop:
    axis: Axis
    body: list[Statement]
    accumulators: list[Accumulator] = field(default_factory=list)


Statement: TypeAlias = Expr | Reload | Store | Loop
"""An expression as a statement is computed there, from operands that were computed before it."""


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement, those in inner loops too."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def access(statement: Statement) -> Load | Store | None:
    """The memory that a statement touches, if any."""
    if isinstance(statement, Expr):
        return statement.form if isinstance(statement.form, Load) else None
    if isinstance(statement, Reload):
        return statement.source
    return statement if isinstance(statement, Store) else None


def accesses(body: list[Statement]) -> list[Load | Store]:
    return [found for statement in statements(body) if (found := access(statement))]


def work(body: list[Statement]) -> Dim:
    """The cost of running the statements, counted in additions on one element."""
    total: Dim = 0
    for statement in body:
        if isinstance(statement, Loop):
            total = total + statement.axis.extent * (work(statement.body) + len(statement.accumulators))
        else:
            total = total + (statement.own_cost if isinstance(statement, Expr) else 1)
    return total


@dataclass(frozen=True, eq=False)
class Stage:
    """One nest of loops. All of it finishes before the next stage starts."""

    body: list[Statement]

    @property
    def grid(self) -> list[Loop]:
        """The outer loops whose turns are independent, and so can be shared among threads."""
        loops: list[Loop] = []
        body = self.body
        while len(inner := [each for each in body if isinstance(each, Loop)]) == 1 and not inner[0].accumulators:
            loops.append(inner[0])
            body = inner[0].body
        return loops

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(each.buffer for each in accesses(self.body)))
