"""What a kernel computes: scalar expressions over loop axes, and the stores that write them.

Expressions say nothing of order. They are interned, so two that read the same elements in the same way are one,
which is all the CSE that a kernel needs.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, Literal, Protocol, TypeAlias, TypeGuard

from fusewright.ir.types import Array, DType
from fusewright.kernel.builder import State, Value
from fusewright.support.dag import InternTable, postorder
from fusewright.support.records import immutable, interned, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import SMALL_EXTENT, Dim

REDUCTION_COST = 100  # costs are counted in additions on one element
AXIS_MARK = "$"  # begins the name of an axis, which tells it from a size in an index expression
NOWHERE = -(1 << 63)

_OPERANDS = operator.attrgetter("operands")


BufferKind: TypeAlias = Literal["input", "output", "constant", "temporary", "row"]


def is_small(extent: Dim) -> TypeGuard[int]:
    return isinstance(extent, int) and extent <= SMALL_EXTENT


@interned
class Axis:
    """A loop's induction variable, which runs from 0 to `extent`."""

    name: str
    extent: Dim

    @classmethod
    def named(cls, label: str, extent: Dim) -> Axis:
        return cls(AXIS_MARK + label, extent)

    @functools.cached_property
    def index(self) -> Dim:
        return dims.symbol(self.name)

    @functools.cached_property
    def is_small(self) -> bool:
        return is_small(self.extent)


@memoized
def axes_in(*expressions: Dim) -> frozenset[str]:
    """The names of the axes, as opposed to sizes, in index expressions."""
    return frozenset(name for name in dims.symbols(*expressions) if name.startswith(AXIS_MARK))


@memoized
def nonlinear_axes(*expressions: Dim) -> frozenset[str]:
    """The axes along which index expressions do not move by a fixed step."""
    return frozenset(name for name in dims.nonlinear_symbols(*expressions) if name.startswith(AXIS_MARK))


def at_first_iteration(size: Dim) -> Dim:
    """A size that varies with a loop, at its largest: only the last chunk of a split axis is short."""
    return dims.substitute(size, dict.fromkeys(axes_in(size), 0))


@immutable(eq=False)
class Buffer:
    """Memory. A temporary lives in the arena. A *row* is one thread's scratch there, for values that it needs again."""

    kind: BufferKind
    name: str
    dtype: DType
    length: Dim
    is_strip: bool = False
    """Of a row: whether it is really several, laid out as any array is. A back end arranges the others as it likes."""

    @property
    def is_loose_row(self) -> bool:
        return self.kind == "row" and not self.is_strip

    @property
    def nbytes(self) -> Dim:
        return self.length * self.dtype.itemsize


class ScalarOp(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def cost(self) -> int: ...

    def emit(self, *operands: Value) -> Value: ...


class ChasingOp(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def cost(self) -> int: ...

    def step(self, position: Value, *tables: Any) -> Value: ...


@immutable
class Reducer:
    """The operator of a reduction or a scan. Its state is one or more values, and an item has the same form."""

    name: str
    identity: tuple[float, ...]
    merge: Callable[[State, State], State] = field(compare=False)
    """Joins the states of two parts of the sequence, taken in any order."""
    append: Callable[[State, State], State] | None = field(default=None, compare=False)
    """A cheaper `merge`, for an item that comes after all those in the state."""
    in_order: bool = True
    """Whether items arrive in order, so that `append` may be used."""
    may_reorder: bool = True
    may_regroup: bool = False
    """For a scan: it is associative, so neighbouring items may be merged early, so long as their order is kept."""
    is_float_sum: bool = False
    """Rounding errors pile up in a long float sum, so it is taken in blocks."""
    stops_early: bool = False
    """The state's first value is a bool. Once that is not the identity's, no later item changes the result."""
    is_given_start: bool = False
    """The state starts as the item's first values, which are the same in every iteration, and not as the identity."""
    cost: int = 1
    key: Hashable = None
    """What tells it from other reducers of its name."""

    def start(self, like: State) -> State:
        return tuple(value.like(number) for value, number in zip(like, self.identity, strict=True))

    def step(self, state: State, item: State) -> State:
        return self.append(state, item) if self.append and self.in_order else self.merge(state, item)

    def of_parts(self) -> Reducer:
        """The reducer for the results of parts of the sequence."""
        return replace(self, in_order=False)


def lift(combine: Callable[[Value, Value], Value]) -> Callable[[State, State], State]:
    """A `merge` for states of one value."""
    return lambda a, b: (combine(a[0], b[0]),)


@immutable
class Number:
    value: float = field(compare=False)
    bits: bytes


@immutable
class SymbolicNumber:
    """A number that is a parameter of the code. Its bits are those of a size."""

    bits: Dim


@immutable
class Position:
    """The value of an index expression, or as a bool whether that is at least zero."""

    index: Dim


@immutable
class Load:
    """An element of a buffer. A gather has an operand, which is a further offset in bytes."""

    buffer: Buffer
    index: Dim  # in bytes, so that any stride can be followed


@immutable
class TableRef(Load):
    """The elements from this one on, for a `ChaseExpr` to index. It has an offset, so passes take it for a gather."""

    stride: Dim


@immutable
class Apply:
    op: ScalarOp


@immutable
class ChaseExpr:
    """Follows a chain of loads. The operands are tables, the first position, and the fewest and the most steps."""

    op: ChasingOp


@immutable
class ReductionExpr:
    """The reducer's state after all values of its axes. The operands are one item."""

    reducer: Reducer
    axes: tuple[Axis, ...]


@immutable
class ScanExpr:
    """The reducer's state after this iteration of its axis, and all before it."""

    reducer: Reducer
    axis: Axis


@immutable
class Combine:
    """An unrolled reduction: the operands are all the items, one after another."""

    reducer: Reducer


@immutable
class StateField:
    """One value of a reducer's state."""

    place: int


Form: TypeAlias = (
    Number | SymbolicNumber | Position | Load | Apply | ChaseExpr | ReductionExpr | ScanExpr | Combine | StateField
)


class Expr:
    """A scalar value: `form` says what is done to the operands."""

    __slots__ = ("__weakref__", "cost", "dtype", "form", "free", "operands")
    _table: ClassVar[InternTable[Expr]] = InternTable()

    form: Form
    dtype: DType
    operands: tuple[Expr, ...]
    free: frozenset[str]
    """The axes that the value depends on."""
    cost: int
    """The longest chain of work that cannot be hoisted above it."""

    def __new__(cls, form: Form, dtype: DType, *operands: Expr) -> Expr:
        return cls._table.get((form, dtype, *map(id, operands)), _new_expr, form, dtype, operands)

    @property
    def own_cost(self) -> int:
        match self.form:
            case Apply(op) | ChaseExpr(op):
                return op.cost
            case ReductionExpr():
                return REDUCTION_COST
            case Combine():
                return len(self.operands)
            case Load() | ScanExpr():
                return 1 + 4 * len(self.operands)
        return 0

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        return self if operands == self.operands else Expr(self.form, self.dtype, *operands)

    def parts(self) -> tuple[Expr, ...]:
        """The values of a reduction's state."""
        assert isinstance(self.form, ReductionExpr | Combine)
        item = self.operands[: len(self.form.reducer.identity)]
        return tuple(Expr(StateField(place), value.dtype, self) for place, value in enumerate(item))


def _new_expr(form: Form, dtype: DType, operands: tuple[Expr, ...]) -> Expr:
    expr = object.__new__(Expr)
    expr.form, expr.dtype, expr.operands = form, dtype, operands
    free = expr.free = _free_axes(form, operands)
    expr.cost = expr.own_cost + max([0, *[each.cost for each in operands if each.free == free]])
    return expr


@immutable
class Store:
    """Write `value` for all values of `axes`, which are listed from the outermost loop inward."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    index: Dim
    value: Expr
    offset: Expr | None = None
    """What is added to the index. Stores that have one may collide, so they are done in order."""
    streams: bool = False
    """Whether it should be non-temporal, and so go past the caches."""

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value,) if self.offset is None else (self.value, self.offset)

    def may_collide_along(self, axis_name: str) -> bool:
        return self.offset is not None and (axis_name in self.offset.free or axis_name not in axes_in(self.index))


@immutable
class ConcurrentStore(Store):
    """A store with an offset, whose iterations may all run at once. An offset of `NOWHERE` stores nothing."""

    keeps_greatest: bool = False
    """Whether it is an atomic maximum. If not, iterations that collide must store the same value."""

    def may_collide_along(self, axis_name: str) -> bool:
        return False


def number(value: Array) -> Expr:
    return Expr(Number(value.item(), value.tobytes()), value.dtype)


def load(buffer: Buffer, index: Dim, *offset: Expr) -> Expr:
    return Expr(Load(buffer, index), buffer.dtype, *offset)


def reduction(reducer: Reducer, axes: Sequence[Axis], item: Sequence[Expr]) -> Expr:
    return Expr(ReductionExpr(reducer, tuple(axes)) if axes else Combine(reducer), item[0].dtype, *item)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    return postorder(roots, _OPERANDS)


def transform(roots: Sequence[Expr], visit: Callable[[Expr], Expr]) -> list[Expr]:
    """Rebuild from the leaves up. `visit` sees each expression with its operands already replaced."""
    rebuilt: dict[Expr, Expr] = {}
    for expr in walk(roots):
        rebuilt[expr] = visit(expr.with_operands(tuple(map(rebuilt.__getitem__, expr.operands))))
    return [rebuilt[root] for root in roots]


def with_values(stores: Sequence[Store], visit: Callable[[Expr], Expr]) -> list[Store]:
    return _with_operands(stores, lambda operands: transform(operands, visit))


def _with_operands(stores: Sequence[Store], change: Callable[[list[Expr]], list[Expr]]) -> list[Store]:
    old = [operand for store in stores for operand in store.operands]
    if (new := change(old)) == old:
        return list(stores)
    operands = iter(new)
    return [replace(store, value=next(operands), offset=store.offset and next(operands)) for store in stores]


def shifted(stores: Sequence[Store], axis: Axis, index: Dim, axes: Sequence[Axis]) -> list[Store]:
    """The stores with loops over `axes` in place of the one over `axis`, which takes the value `index`."""
    return [
        replace(store, axes=spliced(store.axes, axis, axes), index=dims.substitute(store.index, {axis.name: index}))
        for store in _with_operands(stores, lambda operands: substitute(operands, axis, index))
    ]


def spliced(nest: Sequence[Axis], old: Axis, new: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(each for axis in nest for each in (new if axis == old else [axis]))


def reindex(form: Form, indices: Mapping[str, Dim]) -> Form:
    return replace(form, index=dims.substitute(form.index, indices)) if isinstance(form, (Load, Position)) else form


def substitute(roots: Sequence[Expr], axis: Axis, index: Dim) -> list[Expr]:
    """The expressions with `index` wherever `axis` is free."""
    rebuilt: dict[Expr, Expr] = {}
    for expr in postorder(roots, lambda expr: expr.operands if axis.name in expr.free else ()):
        if axis.name in expr.free:
            operands = map(rebuilt.get, expr.operands, expr.operands)
            rebuilt[expr] = Expr(reindex(expr.form, {axis.name: index}), expr.dtype, *operands)
    return [rebuilt.get(root, root) for root in roots]


def _free_axes(form: Form, operands: tuple[Expr, ...]) -> frozenset[str]:
    free: frozenset[str] = frozenset().union(*[operand.free for operand in operands])
    if isinstance(form, (Load, Position)):
        return free | axes_in(form.index)
    if isinstance(form, ScanExpr):
        return free | {form.axis.name}
    if isinstance(form, ReductionExpr):
        return (free - {axis.name for axis in form.axes}) | axes_in(*(axis.extent for axis in form.axes))
    return free
