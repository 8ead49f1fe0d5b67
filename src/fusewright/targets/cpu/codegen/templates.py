"""Stages that differ only in their buffers, sizes and numbers are instances of one template, whose code they share.

A network's layers have many sizes and scales, but few forms. In a template, a symbol stands for each size or number in
which its instances differ. What shapes the code never becomes one: short extents and strides, and nearby addresses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.kernel.copying import copied
from fusewright.kernel.expr import Apply, Axis, Buffer, Load, Number, Position, Store, SymbolicNumber, axes_in
from fusewright.kernel.loops import (
    Microkernel,
    Stage,
    accesses,
    expressions_in,
    loops_in,
    microkernels_in,
    structural_key,
)
from fusewright.support.records import memoized
from fusewright.symbolic import dims
from fusewright.symbolic.bounds import by_moving_factors
from fusewright.symbolic.dims import SMALL_EXTENT, Compound, Dim, Factor
from fusewright.targets.common.lanes import LONGEST_INTERLEAVE, element_stride

LONGEST_SHALLOW = 512
"""A microkernel sums a greater depth in blocks."""

_STATIC, _DYNAMIC = "#", "?"  # begin the names of symbols, by whether they stand for numbers
_ZERO = _DYNAMIC + "zero"
_SHORT_STRIDE = 8 * SMALL_EXTENT
_ENOUGH_LANES = 8
_DEPTH_MULTIPLE = 4  # by which a microkernel may unroll


class Instance(NamedTuple):
    template: Stage
    parts: Mapping[Any, Any]
    """Its own buffers and axes, by those of the template, where they differ."""
    sizes: Mapping[str, Dim]

    def own(self, part: Any) -> Any:
        """What a buffer, an axis or a size of the template is in this instance, or a record of those."""
        if isinstance(part, Buffer | Axis):
            return self.parts.get(part, part)
        return type(part)(*map(self.own, part)) if isinstance(part, tuple) else dims.substitute(part, self.sizes)


def is_static(size: Dim) -> bool:
    """Whether it is a number, or stands for one."""
    return all(name.startswith(_STATIC) for name in dims.symbols(size))


def as_instances(stages: Iterable[Stage]) -> Iterator[tuple[Stage, Instance]]:
    """A stage that has no like is its own template."""
    likes: dict[Hashable, list[tuple[Stage, _Generalizer]]] = defaultdict(list)
    for stage in stages:
        general = _Generalizer(stage)
        likes[structural_key(general.template)[0]].append((stage, general))
    for (stage, first), *others in likes.values():
        if not others:
            yield stage, Instance(stage, {}, {})
            continue
        agreed = {name for name, size in first.sizes.items() if all(x.sizes[name] == size for _, x in others)}
        shared = _Generalizer(stage, agreed)
        for each, general in (stage, first), *others:
            yield (
                each,
                Instance(shared.template, dict(zip(shared.parts.values(), general.parts, strict=True)), general.sizes),
            )


class _Generalizer:
    """Names all that it meets by the order in which it does, so like stages come to equal templates."""

    def __init__(self, stage: Stage, kept: Container[str] = ()) -> None:
        """The sizes that the symbols in `kept` would stand for stay as they are."""
        self.sizes: dict[str, Dim] = {_ZERO: 0}
        self.parts: dict[Buffer | Axis, Any] = {}
        self._kept, self._names, self._axis_names = kept, dict[Hashable, str](), dict[str, str]()
        touched, tiles = accesses(stage.body), microkernels_in(stage.body)
        self._outer, self._starts = _outer_axes(stage, touched), _starts_of_runs(touched)
        self._depths, self._columns = {x.depth[-1] for x in tiles if x.depth}, {x.columns for x in tiles}
        self._scalar = self._outer | {x.rows.name for x in tiles}
        """Axes that are surely not those of lanes, so no stride or divisor of theirs need be built in."""
        dear = (x for x in expressions_in(stage.body) if not isinstance(x.form, Apply) or x.form.op.cost > 1)
        self._literals = {x.form for each in dear for x in each.operands if isinstance(x.form, Number)}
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
        start = self._starts[memory.buffer, memory.index]
        terms = dict(by_moving_factors(start, axes_in(start)))
        base = self._symbol(terms.pop((), 0), (memory.buffer, start))  # of any sign, which nothing asks
        return self._moving(terms.items()) + base + (memory.index - start)

    def _index(self, index: Dim, role: Hashable, longest_kept: int = SMALL_EXTENT) -> Dim:
        terms = dict(by_moving_factors(index, axes_in(index)))
        return self._size(terms.pop((), 0), role, longest_kept) + self._moving(terms.items())

    def _moving(self, terms: Iterable[tuple[tuple[Factor, ...], Dim]]) -> Dim:
        """Terms with axes in them. Equal ones share their symbol, and so their arithmetic."""
        ordered = sorted(
            terms, key=lambda term: [self._axis_names.get(x, "") if isinstance(x, str) else "~" for x in term[0]]
        )
        parts = []
        for factors, scale in ordered:
            is_scalar = axes_in(*map(dims.from_factor, factors)) <= self._scalar
            size = self._size(scale, factors, 0 if is_scalar else _SHORT_STRIDE)
            parts.append((size, *(self._factor(each, 0 if is_scalar else SMALL_EXTENT) for each in factors)))
        return _sum_of_products(tuple(parts))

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
        return self._axis_names.setdefault(name, Axis.named(f"a{len(self._axis_names):02}", 0).name)


@memoized
def _sum_of_products(terms: tuple[tuple[Dim, ...], ...]) -> Dim:
    return dims.from_terms([term for factors in terms for term in dims.terms(dims.product(factors))])


def _outer_axes(stage: Stage, touched: list[Load | Store]) -> set[str]:
    """The parallel loops that would not become lanes, however long they were."""

    def is_contiguous(axis: Axis) -> bool:
        return any(0 < abs(element_stride(each, axis.name) or 0) <= LONGEST_INTERLEAVE for each in touched)

    axes = [loop.axis for loop in loops_in(stage.body)]
    if not any(is_contiguous(x) for x in axes if not isinstance(x.extent, int) or x.extent >= _ENOUGH_LANES):
        return set()
    return {loop.axis.name for loop in stage.grid if loop.axis.extent != 1 and not is_contiguous(loop.axis)}


def _starts_of_runs(touched: list[Load | Store]) -> dict[tuple[Buffer, Dim], Dim]:
    """For each access, the index of the first of those that follow one another at short, constant distances."""
    constants: dict[tuple[Buffer, Dim], set[int]] = defaultdict(set)
    for memory in touched:
        constant = dims.constant_term(memory.index)
        constants[memory.buffer, memory.index - constant].add(constant)
    starts: dict[tuple[Buffer, Dim], Dim] = {}
    for (buffer, rest), found in constants.items():
        first = previous = min(found)
        for constant in sorted(found):
            first, previous = (constant if constant - previous > _SHORT_STRIDE else first), constant
            starts[buffer, rest + constant] = rest + first
    return starts
