"""The fewest reshapes, transposes, trims and pads that take an array from one layout to another.

Cut into the digits that they have in common, two layouts differ by one transpose. Where they have no such digits, as
with blocks of 4 and 6, or where the size ends inside a block of each, the array goes by way of a layout in which that
axis is whole.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from fusewright.layouts.layout import Digit, Layout, blocks_of, layout_of, require_same_axes, shape_in, sizes_of
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.factoring import Factored, Steps


@immutable
class ReshapeStep:
    shape: Shape


@immutable
class TransposeStep:
    order: tuple[int, ...]


@immutable
class TrimStep:
    """Keep the first `extent` elements along the axis."""

    axis: int
    extent: Dim


@immutable
class PadStep:
    """Append `count` zeros along the axis."""

    axis: int
    count: Dim


ConversionStep: TypeAlias = ReshapeStep | TransposeStep | TrimStep | PadStep


def conversion(
    source: Layout, target: Layout, shape: Shape, given: Mapping[str, Dim] | None = None
) -> list[ConversionStep]:
    """The steps, for every value of the symbols in `shape`. Whatever lies past a size `given` ends up zero."""
    require_same_axes(source, target)
    stored, sizes = sizes_of(source, shape), sizes_of(source, shape, given)
    old, new = blocks_of(source), blocks_of(target)
    padded = {name: dims.ceil_divide(size, new[name]) * new[name] for name, size in sizes.items()}

    # An axis is resized at a point where that means adding or dropping whole blocks.
    early = [name for name in sizes if _divides(old[name], sizes[name], padded[name])]
    late = [name for name in sizes if name not in early and _divides(new[name], sizes[name], stored[name])]
    whole = [name for name in sizes if name not in early + late or not _have_common_digits(source, target, name)]
    early, late = ([name for name in names if name not in whole] for names in (early, late))

    def resized(layout: Layout, names: Collection[str]) -> Iterator[ConversionStep]:
        for axis, digit in enumerate(layout.digits):
            if digit.extent is None and digit.name in names:
                yield TrimStep(axis, sizes[digit.name] // digit.stride)
                yield PadStep(axis, (padded[digit.name] - sizes[digit.name]) // digit.stride)

    before = stored | {name: padded[name] for name in early}
    after = before | {name: padded[name] for name in whole}

    def by_way_of(middle: Layout) -> list[ConversionStep]:
        there, on = _rearrangement(source, middle, before), _rearrangement(middle, target, after)
        steps = [*resized(source, early), *there, *resized(middle, whole), *on, *resized(target, late)]
        return _without_identities(steps, shape)

    return min(map(by_way_of, _middles(source, target, whole) if whole else [source]), key=len)


def _divides(block: int, *sizes: Dim) -> bool:
    return all(dims.remainder(size, block) == 0 for size in sizes)


def _middles(source: Layout, target: Layout, whole: Sequence[str]) -> Iterator[Layout]:
    """Either layout, with each of these axes in one piece where its outermost digit was, or its innermost."""
    for layout, is_outermost in itertools.product((source, target), (True, False)):
        yield layout_of(
            Digit(digit.name) if digit.name in whole else digit
            for digit in layout.digits
            if digit.name not in whole
            or (digit.extent is None if is_outermost else digit.stride == 1 and not digit.is_unit)
        )


def _joined(layout: Layout) -> list[Digit]:
    """The same order in memory, in the fewest digits."""
    joined: list[Digit] = []
    for digit in (digit for digit in layout.digits if not digit.is_unit):
        joined.append(joined.pop() * digit if joined and joined[-1].is_directly_above(digit) else digit)
    return joined


def _cuts(source: Layout, target: Layout, name: str) -> list[int]:
    """The strides at which either layout cuts a named axis."""
    return sorted({digit.stride for layout in (source, target) for digit in _joined(layout) if digit.name == name})


def _have_common_digits(source: Layout, target: Layout, name: str) -> bool:
    return all(upper % lower == 0 for lower, upper in itertools.pairwise(_cuts(source, target, name)))


def _common_digits(layout: Layout, other: Layout) -> list[Digit]:
    """The digits of `layout`, cut wherever `other` cuts the same axis."""
    common = []
    for digit in _joined(layout):
        for cut in reversed(_cuts(layout, other, digit.name)):
            if digit.stride < cut < (digit.end or math.inf):
                common.append(Digit.between(digit.name, cut, digit.end))
                digit /= common[-1]
        common.append(digit)
    return common


def _rearrangement(source: Layout, target: Layout, sizes: Mapping[str, Dim]) -> list[ConversionStep]:
    """The steps for sizes that fill the blocks of both. They are found on symbols, so they suit any extents."""
    old, new = blocks_of(source), blocks_of(target)
    periods = {name: math.lcm(old[name], new[name]) for name in sizes}
    general = {name: dims.symbol(name) * period for name, period in periods.items()}
    start, end = shape_in(source, general), shape_in(target, general)
    common = _common_digits(source, target)
    split = tuple(digit.extent_in(general[digit.name]) for digit in common)
    by_digits = Steps(split, tuple(map(common.index, _common_digits(target, source))))

    factorings = [by_digits]  # first, so that axes are coalesced only where that saves a step
    for shape in (start, split):
        if factored := Factored.of(shape).reshaped(split).transposed(by_digits.order):
            factorings += factored.reshaped(end).candidates()
    candidates = ([ReshapeStep(each.split), TransposeStep(each.order), ReshapeStep(end)] for each in factorings)
    shortest = min((_without_identities(steps, start) for steps in candidates), key=len)  # type: ignore[arg-type]

    counts = {name: sizes[name] // period for name, period in periods.items()}

    def at_sizes(step: ReshapeStep) -> ReshapeStep:
        return ReshapeStep(tuple(dims.substitute(extent, counts) for extent in step.shape))

    return [at_sizes(step) if isinstance(step, ReshapeStep) else step for step in shortest]


def _without_identities(steps: Iterable[ConversionStep], shape: Shape) -> list[ConversionStep]:
    kept: list[ConversionStep] = []
    shapes = [shape]
    for step in steps:
        if isinstance(step, ReshapeStep) and kept and isinstance(kept[-1], ReshapeStep):
            del kept[-1], shapes[-1]
        result = shape_after(step, shapes[-1])
        if list(step.order) != sorted(step.order) if isinstance(step, TransposeStep) else result != shapes[-1]:
            kept.append(step)
            shapes.append(result)
    return kept


def shape_after(step: ConversionStep, shape: Shape) -> Shape:
    if isinstance(step, ReshapeStep):
        return step.shape
    if isinstance(step, TransposeStep):
        return tuple(shape[axis] for axis in step.order)
    extent = step.extent if isinstance(step, TrimStep) else shape[step.axis] + step.count
    return (*shape[: step.axis], extent, *shape[step.axis + 1 :])
