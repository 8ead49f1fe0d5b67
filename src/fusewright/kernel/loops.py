"""The loop IR: expressions and stores in the order in which they run. Back ends decide on lanes and threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusewright.kernel.encodings import Encoding
from fusewright.kernel.expr import Axis, Buffer, Expr, Load, Reducer, ReductionExpr, ScanExpr, Store, axes_in
from fusewright.support.dag import postorder
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim


class Reload(NamedTuple):
    """Take `expr` from the row where an earlier loop left it."""

    expr: Expr
    source: Load


class Accumulator(NamedTuple):
    """A reduction that a loop carries. Each iteration adds `item`; after the loop, `result` holds the state."""

    result: Expr
    item: tuple[Expr, ...]

    @property
    def reducer(self) -> Reducer:
        assert isinstance(self.result.form, ReductionExpr)
        return self.result.form.reducer


@dataclass(eq=False)
class ForLoop:
    axis: Axis
    body: list[Statement]
    accumulators: list[Accumulator] = field(default_factory=list)

    @property
    def scans(self) -> list[Expr]:
        return [each for each in self.body if isinstance(each, Expr) and isinstance(each.form, ScanExpr)]

    @property
    def scatters(self) -> bool:
        """Whether two of its iterations might store to one place."""
        return any(isinstance(x, Store) and x.may_collide_along(self.axis.name) for x in statements(self.body))

    @property
    def accumulating_cost(self) -> int:
        return sum(each.reducer.cost for each in self.accumulators)


@immutable(eq=False)
class Microkernel:
    """Fills `sums` with a block of a product: `left` times `width` columns at `right`, summed over `depth`."""

    sums: Buffer
    depth: tuple[Axis, ...]
    """Axes that the loads name but that are not listed stay at zero."""
    left: Load
    right: Load
    rows: Axis
    most_rows: int
    columns: Axis
    width: int
    ahead: tuple[Dim, Dim] | None
    """Where to start prefetching, from `right`, and how far to move on with each row of the panel."""
    encoding: Encoding | None = None
    """How narrow factors are packed. The last axis of the depth is then whole steps of it."""

    @property
    def products(self) -> Dim:
        return dims.product(axis.extent for axis in self.depth) * self.most_rows * self.width


Statement: TypeAlias = Expr | Reload | Store | Microkernel | ForLoop
"""An expression as a statement is computed there, from operands that were computed before it."""


def statements(body: list[Statement]) -> Iterator[Statement]:
    """Every statement, those in inner loops too."""
    for statement in body:
        yield statement
        if isinstance(statement, ForLoop):
            yield from statements(statement.body)


def nested(axes: Sequence[Axis], body: list[Statement]) -> list[Statement]:
    """The statements inside a loop for each axis, the first one outermost."""
    for axis in reversed(axes):
        body = [ForLoop(axis, body)]
    return body


def loops_in(body: list[Statement]) -> list[ForLoop]:
    return [each for each in statements(body) if isinstance(each, ForLoop)]


def expressions_in(body: list[Statement]) -> list[Expr]:
    return [each for each in statements(body) if isinstance(each, Expr)]


def access(statement: Statement) -> Load | Store | None:
    """The memory that a statement touches, if any."""
    if isinstance(statement, Expr):
        return statement.form if isinstance(statement.form, Load) else None
    if isinstance(statement, Reload):
        return statement.source
    return statement if isinstance(statement, Store) else None


def offsets_of(access: Statement) -> tuple[Expr, ...]:
    """What is added to the index of a statement that touches memory."""
    return access.operands[1:] if isinstance(access, Store) else access.operands if isinstance(access, Expr) else ()


def accesses(body: list[Statement]) -> list[Load | Store]:
    factors = (load for each in microkernels_in(body) for load in (each.left, each.right))
    return [*factors, *filter(None, map(access, statements(body)))]


def microkernels_in(body: list[Statement]) -> list[Microkernel]:
    return [each for each in statements(body) if isinstance(each, Microkernel)]


def overwrites_loads(touched: Sequence[Load | Store]) -> bool:
    """Whether these accesses work in place: they store to an array that they also load from."""
    stored = {each.buffer for each in touched if isinstance(each, Store) and each.buffer.kind != "row"}
    return any(isinstance(each, Load) and each.buffer in stored for each in touched)


def work(body: list[Statement], measure: Callable[[Dim], Dim] = lambda size: size) -> Dim:
    """The cost of running the statements, counted in additions on one element. `measure` may estimate each size."""
    total: Dim = 0
    for statement in body:
        if isinstance(statement, ForLoop):
            iteration = work(statement.body, measure) + statement.accumulating_cost
            total = total + measure(statement.axis.extent) * iteration
        elif isinstance(statement, Microkernel):
            total = total + measure(statement.products) // 2
        else:
            total = total + (statement.own_cost if isinstance(statement, Expr) else 1)
    return total


@immutable(eq=False)
class Stage:
    """One loop nest, which a target compiles as one function. All of it finishes before the next stage starts."""

    body: list[Statement]

    @property
    def grid(self) -> list[ForLoop]:
        """The parallel loops: the outer ones whose iterations are independent, and so can be shared among threads."""
        loops: list[ForLoop] = []
        body = self.body
        # What lies between two such loops is done by each task, which a store must not be if it changes a load.
        is_in_place = overwrites_loads(accesses(body))
        while True:
            inner = [each for each in body if isinstance(each, ForLoop | Microkernel)]
            if len(inner) != 1:
                return loops
            (loop,) = inner
            assert isinstance(loop, ForLoop)  # a microkernel has its epilogue beside it
            is_sequential = loop.accumulators or loop.scans or loop.scatters
            is_ragged = axes_in(loop.axis.extent) and not any(isinstance(each, Microkernel) for each in loop.body)
            if is_sequential or is_ragged or (is_in_place and any(isinstance(each, Store) for each in body)):
                return loops
            loops.append(loop)
            body = loop.body

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(each.buffer for each in accesses(self.body)))


def structural_key(stage: Stage) -> tuple[Hashable, list[Buffer]]:
    """A key that stages share if they differ only in their buffers, as those of a model's repeated layers do.

    With it come the stage's buffers, in an order in which those of such stages correspond.
    """
    buffers: dict[Buffer, int] = {}
    numbers: dict[Expr, int] = {}
    definitions: list[Hashable] = []

    def number_of(root: Expr) -> int:
        for expr in postorder([root], lambda expr: [each for each in expr.operands if each not in numbers]):
            numbers[expr] = len(numbers)
            definitions.append((key_of(expr.form), expr.dtype, *map(numbers.get, expr.operands)))
        return numbers[root]

    def key_of(part: object) -> object:
        if isinstance(part, Expr):
            return Expr, numbers[part] if part in numbers else number_of(part)
        if isinstance(part, Buffer):
            return Buffer, buffers.setdefault(part, len(buffers)), part.kind, part.is_strip, part.dtype, part.length
        if isinstance(part, (list, tuple)):
            return type(part), *map(key_of, part)
        if isinstance(part, (Load, Store, ForLoop, Microkernel, Stage)):
            return type(part), *(key_of(getattr(part, name)) for name in part.__dataclass_fields__)
        return part

    return (key_of(stage), *definitions), list(buffers)
