"""Views as functions: for each position in a view, the position in its source."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape

Decide = Callable[[Dim], bool]
"""Answers whether a size expression is at least zero."""


def _axis_name(axis: int) -> str:
    return f"#{axis}"


@functools.cache
def _axis(axis: int) -> Dim:
    return dims.symbol(_axis_name(axis))


def positions(shape: Shape) -> tuple[Dim, ...]:
    """The coordinate along each axis. An axis of extent 1 has only 0, which makes equal maps look alike."""
    return tuple(0 if extent == 1 else _axis(axis) for axis, extent in enumerate(shape))


@dataclass(frozen=True)
class IndexMap:
    """An affine map: `source` holds one expression per source axis, over the `positions` of `shape`."""

    shape: Shape
    source: tuple[Dim, ...]

    @classmethod
    def identity(cls, shape: Shape) -> IndexMap:
        return cls(shape, positions(shape))

    @classmethod
    def rearrange(cls, source_shape: Shape, axes: Sequence[int | None]) -> IndexMap:
        """Source axes in a new order. None adds an axis of extent 1; an axis left out is read at 0."""
        shape = tuple(1 if axis is None else source_shape[axis] for axis in axes)
        moved = dict(zip(axes, positions(shape), strict=True))
        return cls(shape, tuple(moved.get(axis, 0) for axis in range(len(source_shape))))

    @classmethod
    def broadcast(cls, source_shape: Shape, shape: Shape) -> IndexMap:
        return cls(shape, broadcast_index(positions(shape), source_shape))

    @classmethod
    def subscript(cls, source_shape: Shape, key: Any, decide: Decide) -> IndexMap:
        """NumPy's basic indexing. The key must be valid for the shape."""
        entries = _one_entry_per_axis(key, len(source_shape))
        extents = iter(source_shape)
        shape: list[Dim] = []
        source: list[Dim] = []
        for entry in entries:
            if entry is None:
                shape.append(1)
            elif isinstance(entry, slice):
                start, step, length = _resolve_slice(entry, next(extents), decide)
                source.append(start if length == 1 else start + step * _axis(len(shape)))
                shape.append(length)
            else:
                position, extent = operator.index(entry), next(extents)
                if not decide(extent + position if position < 0 else extent - position - 1):
                    raise IndexError(f"index {position} is out of bounds for size {extent}")
                source.append(extent + position if position < 0 else position)
        return cls(tuple(shape), tuple(source))

    def __call__(self, index: Sequence[Dim]) -> tuple[Dim, ...]:
        """Where `index` of the view lies in the source."""
        coordinates = {_axis_name(axis): position for axis, position in enumerate(index)}
        return tuple(dims.substitute(position, coordinates) for position in self.source)

    def then(self, outer: IndexMap) -> IndexMap:
        """The single map for taking the view `outer` of this view."""
        return IndexMap(outer.shape, self(outer.source))

    def is_identity(self, source_shape: Shape) -> bool:
        return self.shape == source_shape and self.source == positions(source_shape)

    def strides(self, source_strides: Sequence[Dim]) -> tuple[Dim, ...]:
        offset = dims.dot(self.source, source_strides)
        return tuple(dims.coefficient(offset, _axis_name(axis)) for axis in range(len(self.shape)))

    def leaves(self, source_shape: Shape) -> bool:
        """Whether some position surely lies outside the source."""
        for position, extent in zip(self.source, source_shape, strict=True):
            steps = [(dims.coefficient(position, _axis_name(axis)), length) for axis, length in enumerate(self.shape)]
            first = position - dims.dot((step for step, _ in steps), map(_axis, range(len(steps))))
            lowest = first + sum(step * (length - 1) for step, length in steps if not dims.is_nonnegative(step))
            highest = first + sum(step * (length - 1) for step, length in steps if dims.is_nonnegative(step))
            if False in (dims.is_nonnegative(lowest), dims.is_nonnegative(extent - 1 - highest)):
                return 0 not in self.shape
        return False

    def source_axes(self, axis: int) -> list[int]:
        """The source axes that move when `axis` does."""
        return [moved for moved, position in enumerate(self.source) if _axis_name(axis) in dims.symbols(position)]

    def substitute(self, sizes: Mapping[str, Dim]) -> IndexMap:
        shape = tuple(dims.substitute(extent, sizes) for extent in self.shape)
        source = tuple(dims.substitute(position, sizes) for position in self.source)
        return IndexMap(shape, IndexMap(shape, source)(positions(shape)))

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.source))}]"


def broadcast_index(index: Sequence[Dim], operand_shape: Shape) -> tuple[Dim, ...]:
    """Where an operand is read for `index` of a broadcast result."""
    trailing = index[len(index) - len(operand_shape) :]
    return tuple(0 if extent == 1 else position for position, extent in zip(trailing, operand_shape, strict=True))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting, for extents that are visibly equal or visibly 1."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = extent
            elif extent not in (1, result[axis]):
                raise ValueError(f"operands could not be broadcast together with shapes {' '.join(map(str, shapes))}")
    return tuple(result)


def _one_entry_per_axis(key: Any, rank: int) -> list[Any]:
    entries = list(key) if isinstance(key, tuple) else [key]
    missing = rank - sum(entry is not None and entry is not Ellipsis for entry in entries)
    if missing < 0:
        raise IndexError(f"too many indices for {rank} axes")
    gap = next((place for place, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries[gap : gap + 1] = [slice(None)] * missing
    return entries


def _resolve_slice(entry: slice, extent: Dim, decide: Decide) -> tuple[Dim, int, Dim]:
    """Start, step and length, as `slice.indices` clamps them."""
    step = 1 if entry.step is None else operator.index(entry.step)
    if entry.start is None and entry.stop is None and step == 1:
        return 0, 1, extent
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamp(bound: Any, default: Dim) -> Dim:
        if bound is None:
            return default
        position = operator.index(bound)
        if position < 0:
            return extent + position if decide(extent + position - low) else low
        return position if decide(high - position) else high

    start = clamp(entry.start, low if step > 0 else high)
    stop = clamp(entry.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    return (start, step, dims.ceil_divide(span, abs(step))) if decide(span - 1) else (0, 1, 0)
