"""Stages that differ only in their buffers, sizes and numbers are instances of one template, whose code they share.

A network's layers have many sizes and scales, but few forms. In a template, a symbol stands for each size or number in
which its instances differ. What shapes the code never becomes one: short extents and strides, and nearby addresses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from fusewright.kernel.copying import copied
from fusewright.kernel.expr import (
    AXIS_MARK,
    Apply,
    Axis,
    Buffer,
    Expr,
    Load,
    Number,
    Position,
    Store,
    SymbolicNumber,
    axes_in,
)
from fusewright.kernel.loops import (
    Microkernel,
    Stage,
    Statement,
    accesses,
    expressions_in,
    loops_in,
    microkernels_in,
    statements,
    structural_key,
)
from fusewright.support.records import memoized
from fusewright.symbolic import dims
from fusewright.symbolic.bounds import by_moving_factors
from fusewright.symbolic.dims import SMALL_EXTENT, Compound, Dim, Factor, Polynomial
from fusewright.targets.common.lanes import LONGEST_INTERLEAVE
from fusewright.targets.common.parameters import LARGEST_BUILT_IN, fixed_and_moving

T = TypeVar("T")

LONGEST_SHALLOW = 512
"""A microkernel sums a greater depth in blocks."""

_STATIC, _DYNAMIC = "#", "?"  # begin the names of symbols, by whether they stand for numbers
_ZERO = _DYNAMIC + "zero"
_ENOUGH_LANES = 8
_DEPTH_MULTIPLE = 4  # by which a microkernel may unroll


class Instance(NamedTuple):
    template: Stage
    parts: Mapping[Any, Any]
    """Its own buffers and axes, by those of the template, where they differ."""
    sizes: Mapping[str, Dim]

    def own(self, part: Any) -> Any:
        """What a buffer, an axis or a size of the template is in this instance, or a record of those."""
        if isinstance(part, tuple):
            return type(part)(*map(self.own, part))
        return dims.substitute(part, self.sizes) if type(part) is Polynomial else self.parts.get(part, part)


def is_static(size: Dim) -> bool:
    """Whether it is a number, or stands for one."""
    return all(name.startswith(_STATIC) for name in dims.symbols(size))


def as_instances(stages: Iterable[Stage]) -> Iterator[tuple[Stage, Instance]]:
    """A stage that has no like is its own template."""
    for similar in _grouped(stages, lambda stage: tuple(map(_kind_of, statements(stage.body)))):
        generalized = map(_Generalizer, similar) if len(similar) > 1 else ()
        alone = dict.fromkeys(similar)
        for first, *others in _grouped(generalized, lambda each: structural_key(each.template)[0]):
            if others:
                agreed = {name for name, size in first.sizes.items() if all(x.sizes[name] == size for x in others)}
                shared = _Generalizer(first.stage, agreed)
                for each in first, *others:
                    parts = dict(zip(shared.parts.values(), each.parts, strict=True))
                    yield each.stage, Instance(shared.template, parts, each.sizes)
                    del alone[each.stage]
        yield from ((stage, Instance(stage, {}, {})) for stage in alone)


def _kind_of(statement: Statement) -> type:
    return type(statement.form if isinstance(statement, Expr) else statement)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for each in items:
        groups[key(each)].append(each)
    return groups.values()


class _Generalizer:
    """Names all that it meets by the order in which it does, so like stages come to equal templates."""

    def __init__(self, stage: Stage, kept: Container[str] = ()) -> None:
        """The sizes that the symbols in `kept` would stand for stay as they are."""
        self.sizes: dict[str, Dim] = {_ZERO: 0}
        self.parts: dict[Buffer | Axis, Any] = {}
        self.stage, self._kept = stage, kept
        self._names, self._axis_names, self._indices = dict[Hashable, str](), dict[Factor, str](), dict[Dim, Dim]()
        touched, tiles = accesses(stage.body), microkernels_in(stage.body)
        self._outer, self._displacements = _outer_axes(stage, touched), _displacements(touched)
        self._depths, self._columns = {x.depth[-1] for x in tiles if x.depth}, {x.columns for x in tiles}
        self._scalar = self._outer | {x.rows.name for x in tiles}
        """Axes that are surely not those of lanes, so no stride or divisor of theirs need be built in."""
        dear = (x for x in expressions_in(stage.body) if not isinstance(x.form, Apply) or x.form.op.cost > 1)
        self._literals = {x.form for each in dear for x in each.operands if x.dtype.kind != "f"}
        """Integers that are worth knowing, as a divisor is."""
        self.template = Stage(copied(stage.body, self._changes, self._leaf))

    def _changes(self, part: Any) -> dict[str, Any]:
        if isinstance(part, Load | Store):
            return {"index": self._address(part)}
        if isinstance(part, Microkernel) and part.ahead:
            return {"ahead": tuple(self._index(each, ("ahead", place), 0) for place, each in enumerate(part.ahead))}
        return {"index": self._index(part.index, part)} if isinstance(part, Position) else {}

    def _leaf(self, part: Axis | Buffer | Number) -> Any:
        if isinstance(part, Number):
            if part in self._literals or isinstance(part.value, bool):
                return part
            bits = self._symbol(int.from_bytes(part.bits, "little", signed=True), part)
            return part if isinstance(bits, int) else SymbolicNumber(bits)
        if part not in self.parts:
            if isinstance(part, Axis):
                self.parts[part] = Axis(self._axis_name(part.name), self._extent(part))
            else:  # only a row's length concerns the code
                self.parts[part] = replace(part, length=self._index(part.length, part) if part.kind == "row" else 0)
        return self.parts[part]

    def _extent(self, axis: Axis) -> Dim:
        extent = axis.extent
        if axis.name in self._outer and isinstance(extent, int):
            return self._symbol(extent, axis)
        if axis in self._depths and isinstance(extent, int) and not axis.is_small:  # its remainder and its class stay
            least = LONGEST_SHALLOW + 1 if extent > LONGEST_SHALLOW else 0
            steps, remainder = divmod(extent - least, _DEPTH_MULTIPLE)
            return least + _DEPTH_MULTIPLE * self._symbol(steps, axis) + remainder
        return extent if axis in self._columns and isinstance(extent, int) else self._index(extent, axis)

    def _address(self, memory: Load | Store) -> Dim:
        fixed, moving = fixed_and_moving(memory.index)
        displacement = self._displacements[memory.buffer, memory.index]
        base = self._symbol(fixed - displacement, (memory.buffer, moving))  # of any sign, which nothing asks
        return _sum(self._moving(moving), base, displacement)

    def _index(self, index: Dim, role: Hashable, longest_kept: int = SMALL_EXTENT) -> Dim:
        fixed, moving = fixed_and_moving(index)
        return _sum(self._size(fixed, role, longest_kept), self._moving(moving))

    def _moving(self, index: Dim) -> Dim:
        """Every term has an axis in it. Equal terms share their symbol, and so their arithmetic."""
        if index not in self._indices:
            scales, terms = by_moving_factors(index, axes_in(index)), []
            for factors in sorted(scales, key=lambda factors: [self._axis_names.get(x, "") for x in factors]):
                is_scalar = axes_in(*map(dims.from_factor, factors)) <= self._scalar
                size = self._size(scales[factors], factors, 0 if is_scalar else LARGEST_BUILT_IN)
                terms.append(size * dims.product(self._factor(x, 0 if is_scalar else SMALL_EXTENT) for x in factors))
            self._indices[index] = _sum(*terms)
        return self._indices[index]

    def _factor(self, factor: Factor, longest_kept: int) -> Dim:
        if isinstance(factor, str):
            return dims.symbol(self._axis_name(factor))
        sides = (self._index(side, (factor.kind, side), longest_kept) for side in factor[1:])
        return dims.from_factor(Compound(factor.kind, *sides))

    def _size(self, size: Dim, role: Hashable, longest_kept: int) -> Dim:
        """Symbols are taken not to be negative, so a size of unknown sign becomes a difference."""
        if isinstance(size, int) and abs(size) <= longest_kept:
            return size
        if (is_nonnegative := dims.is_nonnegative(size)) is None:
            return size if (symbol := self._symbol(size, role)) is size else symbol - dims.symbol(_ZERO)
        return self._symbol(size, role) if is_nonnegative else -self._symbol(-size, role)

    def _symbol(self, size: Dim, role: Hashable) -> Dim:
        """Sizes that are equal only by chance have different roles, and different symbols."""
        mark = _STATIC if isinstance(size, int) else _DYNAMIC
        name = self._names.setdefault((role, size), f"{mark}{len(self._names)}")
        self.sizes[name] = size
        return size if name in self._kept else dims.symbol(name)

    def _axis_name(self, name: str) -> str:
        return self._axis_names.get(name) or self._axis_names.setdefault(name, f"{AXIS_MARK}{len(self._axis_names):03}")


@memoized
def _sum(*terms: Dim) -> Dim:
    return dims.from_terms([each for term in terms for each in dims.terms(term)])


def _outer_axes(stage: Stage, touched: list[Load | Store]) -> set[str]:
    """The parallel loops that would not become lanes, however long they were."""
    contiguous = {
        factors[0]
        for itemsize, moving in {(x.buffer.dtype.itemsize, fixed_and_moving(x.index)[1]) for x in touched}
        for factors, stride in by_moving_factors(moving, axes_in(moving)).items()
        if isinstance(stride, int) and abs(stride) <= LONGEST_INTERLEAVE * itemsize
    }
    extents = (loop.axis.extent for loop in loops_in(stage.body) if loop.axis.name in contiguous)
    if all(isinstance(each, int) and each < _ENOUGH_LANES for each in extents):
        return set()
    return {loop.axis.name for loop in stage.grid if loop.axis.extent != 1 and loop.axis.name not in contiguous}


def _displacements(touched: list[Load | Store]) -> dict[tuple[Buffer, Dim], int]:
    """Each access's distance from the first of those that follow one another at short, constant distances."""
    found: dict[tuple[Buffer, Dim], int] = {}
    for family in _grouped(touched, lambda x: (x.buffer, x.index - dims.constant_term(x.index))):
        family.sort(key=lambda x: dims.constant_term(x.index))
        first = previous = dims.constant_term(family[0].index)
        for memory in family:
            constant = dims.constant_term(memory.index)
            first, previous = (constant if constant - previous > LARGEST_BUILT_IN else first), constant
            found[memory.buffer, memory.index] = constant - first
    return found
