"""Views as functions: for each position in a view, the position in its source."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

from fusewright.support.records import interned, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.bounds import Domain, is_surely_nonnegative
from fusewright.symbolic.dims import Dim, Polynomial, Shape

Decide = Callable[[Dim], bool]
"""Answers whether a size expression is at least zero."""
_Runs = tuple[tuple[int, ...], tuple[int, ...]]

_MOST_NESTED_DIVISIONS = 48
_DEEPEST_NESTING = 8  # simplifying an index takes more than quadratic time in its depth


@functools.cache
def _axis_name(axis: int) -> str:
    return f"#{axis}"


@functools.cache
def _axis(axis: int) -> Dim:
    return dims.symbol(_axis_name(axis))


@memoized
def positions(shape: Shape) -> tuple[Dim, ...]:
    """The coordinate along each axis. An axis of extent 1 has only 0, which makes equal maps look alike."""
    return tuple(0 if extent == 1 else _axis(axis) for axis, extent in enumerate(shape))


@interned
class IndexMap:
    """`source` holds one expression per source axis, over the `positions` of `shape`.

    Most are affine. Merging axes, rolling and repeating bring division, and padding brings `min` and `max`. Such an
    index is always in range, so removing those later is only a matter of speed.
    """

    shape: Shape
    source: tuple[Dim, ...]

    @classmethod
    @memoized
    def identity(cls, shape: Shape) -> IndexMap:
        return cls(shape, positions(shape))

    @classmethod
    def rearrange(cls, source_shape: Shape, axes: Sequence[int | None]) -> IndexMap:
        """Source axes in a new order. None adds an axis of extent 1; an axis left out is read at 0."""
        return _rearranged(source_shape, *axes)

    @classmethod
    @memoized
    def broadcast(cls, source_shape: Shape, shape: Shape) -> IndexMap:
        return cls(shape, broadcast_index(positions(shape), source_shape))

    @classmethod
    def along(cls, source_shape: Shape, axis: int, extent: Dim, position: Callable[[Dim], Dim]) -> IndexMap:
        """A new extent for one axis, whose element `i` is the source's element `position(i)`."""
        shape = (*source_shape[:axis], extent, *source_shape[axis + 1 :])
        return cls(shape, tuple(position(at) if n == axis else at for n, at in enumerate(positions(shape))))

    @classmethod
    def reshape(cls, source_shape: Shape, shape: Shape, are_equal: Callable[[Dim, Dim], bool]) -> IndexMap:
        """The same elements in C order. Only axes that are merged cost a division."""
        return _reshaped(source_shape, shape, *_matching_runs(source_shape, shape, are_equal))

    @classmethod
    def subscript(cls, source_shape: Shape, key: object, decide: Decide) -> IndexMap:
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
                position, extent = _as_dim(entry), next(extents)
                if not decide(extent - position - 1 if decide(position) else extent + position):
                    raise IndexError(f"index {position} is out of bounds for size {extent}")
                source.append(position if decide(position) else extent + position)
        return cls(tuple(shape), tuple(source))

    def __call__(self, index: Sequence[Dim]) -> tuple[Dim, ...]:
        """Where `index` of the view lies in the source."""
        return self._applied(*index)

    @memoized
    def _applied(self, *index: Dim) -> tuple[Dim, ...]:
        coordinates = {_axis_name(axis): position for axis, position in enumerate(index)}
        return tuple([dims.substitute(position, coordinates) for position in self.source])

    def at(self, index: Sequence[Any], sizes: Mapping[str, Any]) -> list[Any]:
        """Like calling the map, but on numbers, or on anything else that has their arithmetic."""
        known = ChainMap({_axis_name(axis): position for axis, position in enumerate(index)}, sizes)  # type: ignore[arg-type]
        return [dims.evaluate(position, known) for position in self.source]

    @memoized
    def then(self, outer: IndexMap) -> IndexMap:
        """The single map for taking the view `outer` of this view."""
        return IndexMap(outer.shape, self(outer.source))._simplified()

    def composes_with(self, outer: IndexMap) -> bool:
        """Whether `then` stays small. Each division repeats its dividend, so a chain of them grows exponentially."""
        return not are_tangled(self.source, outer.source)

    def domain(self, proves: Decide = is_surely_nonnegative) -> Domain:
        return Domain({_axis_name(axis): extent for axis, extent in enumerate(self.shape)}, proves)

    def bounds(self, proves: Decide) -> Iterator[tuple[Dim, Dim] | None]:
        """The lowest and the highest position on each source axis. `proves` is asked only where a sign is in doubt."""
        for position, span in zip(self.source, self._sure_bounds, strict=True):
            yield span or self.domain(proves).bounds(position)

    @functools.cached_property
    def _sure_bounds(self) -> tuple[tuple[Dim, Dim] | None, ...]:
        return tuple(map(self.domain().bounds, self.source))

    def _simplified(self) -> IndexMap:
        return self if self.is_affine else IndexMap(self.shape, tuple(map(self.domain().simplify, self.source)))

    @functools.cached_property
    def is_affine(self) -> bool:
        return not any(name.startswith("#") for name in dims.nonlinear_symbols(*self.source))

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        """The size symbols that it uses, without its own axes."""
        return frozenset(name for name in dims.symbols(*self.shape, *self.source) if not name.startswith("#"))

    @memoized
    def inverse(self, source_shape: Shape) -> IndexMap | None:
        """From the source back to the view, where the view is a box. It holds only for positions in that box."""
        back: list[Dim] = [0] * len(self.shape)
        for axis in (axis for axis, extent in enumerate(self.shape) if extent != 1):
            moved = self.source_axes(axis)
            if not self.is_affine or len(moved) != 1:
                return None
            step = dims.coefficient(self.source[moved[0]], _axis_name(axis))
            start = self([0] * len(self.shape))[moved[0]]
            if step not in (1, -1) or self.source[moved[0]] != start + step * _axis(axis):
                return None
            back[axis] = (positions(source_shape)[moved[0]] - start) * step
        return IndexMap(source_shape, tuple(back))

    def is_identity(self, source_shape: Shape) -> bool:
        return self.shape == source_shape and self.source == positions(source_shape)

    def strides(self, source_strides: Sequence[Dim]) -> tuple[Dim, ...] | None:
        """The view's strides, if it has any. Merged axes do where the source is dense, as their divisions cancel."""
        offset = IndexMap(self.shape, (dims.dot(self.source, source_strides),))
        if not offset.is_affine:
            return None
        return tuple(dims.coefficient(offset.source[0], _axis_name(axis)) for axis in range(len(self.shape)))

    def offset(self, source_strides: Sequence[Dim]) -> Dim:
        return dims.dot(self([0] * len(self.shape)), source_strides)

    @memoized
    def leaves(self, source_shape: Shape) -> bool:
        """Whether some position surely lies outside the source."""
        if 0 in self.shape or not (self.source and self.is_affine):
            return False
        spans = zip(self._sure_bounds, source_shape, strict=True)
        return any(span and False in map(dims.is_nonnegative, (span[0], size - 1 - span[1])) for span, size in spans)

    def source_axes(self, axis: int) -> tuple[int, ...]:
        """The source axes that move when `axis` does."""
        return self._moved.get(_axis_name(axis), ())

    @functools.cached_property
    def _moved(self) -> dict[str, tuple[int, ...]]:
        moved: dict[str, tuple[int, ...]] = {}
        for axis, position in enumerate(self.source):
            for name in dims.symbols(position):
                moved[name] = (*moved.get(name, ()), axis)
        return moved

    def substitute(self, sizes: Mapping[str, Dim]) -> IndexMap:
        return self._substituted(*[(name, sizes[name]) for name in self.symbols if name in sizes])

    @memoized
    def _substituted(self, *replaced: tuple[str, Dim]) -> IndexMap:
        sizes = dict(replaced)
        shape = tuple(dims.substitute(extent, sizes) for extent in self.shape)
        if 0 in shape:  # nothing is read, and a divisor may have become zero
            return IndexMap(shape, (0,) * len(self.source))
        source = tuple(dims.substitute(position, sizes) for position in self.source)
        return IndexMap(shape, source).then(IndexMap.identity(shape))

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.source))}]"


@memoized
def _rearranged(source_shape: Shape, *axes: int | None) -> IndexMap:
    shape = tuple(1 if axis is None else source_shape[axis] for axis in axes)
    moved = dict(zip(axes, positions(shape), strict=True))
    return IndexMap(shape, tuple(moved.get(axis, 0) for axis in range(len(source_shape))))


@memoized
def _reshaped(source_shape: Shape, shape: Shape, *runs: _Runs) -> IndexMap:
    source: list[Dim] = [0] * len(source_shape)
    for old, new in runs:
        flat: Dim = 0
        for axis in new:
            flat = flat * shape[axis] + positions(shape)[axis]
        above: Dim = 0
        for place, axis in enumerate(old):
            here = flat // _elements(source_shape, old[place + 1 :])
            source[axis], above = here - above * source_shape[axis], here
    return IndexMap(shape, tuple(source))._simplified()


@memoized
def are_tangled(inner: tuple[Dim, ...], outer: tuple[Dim, ...]) -> bool:
    """Whether composing the two indices would give too many divisions and clamps, or nest them too deeply."""
    counts = [sum(len(dims.compounds(position)) for position in index) for index in (inner, outer)]
    if not all(counts):
        return False
    depth = sum(max(map(_depth, index)) for index in (inner, outer))
    return counts[0] * counts[1] > _MOST_NESTED_DIVISIONS or depth > _DEEPEST_NESTING


def _depth(position: Dim) -> int:
    outermost = position.outermost_compounds if isinstance(position, dims.Polynomial) else ()
    return max((1 + max(_depth(each.left), _depth(each.right)) for each in outermost), default=0)


@memoized
def broadcast_index(index: tuple[Dim, ...], operand_shape: Shape) -> tuple[Dim, ...]:
    """Where an operand is read for `index` of a broadcast result."""
    trailing = index[len(index) - len(operand_shape) :]
    return tuple(0 if extent == 1 else position for position, extent in zip(trailing, operand_shape, strict=True))


@memoized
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


def _matching_runs(old: Shape, new: Shape, are_equal: Callable[[Dim, Dim], bool]) -> Iterator[_Runs]:
    """The shortest runs of axes that have as many elements in one shape as in the other."""
    olds, news = (tuple(axis for axis, extent in enumerate(shape) if extent != 1) for shape in (old, new))
    while olds or news:
        for a, b in _run_lengths(len(olds), len(news)):
            if are_equal(_elements(old, olds[:a]), _elements(new, news[:b])):
                break
        else:
            raise ValueError(f"cannot reshape {old} into {new}")
        yield olds[:a], news[:b]
        olds, news = olds[a:], news[b:]


@memoized
def _run_lengths(most_old: int, most_new: int) -> tuple[tuple[int, int], ...]:
    return *sorted(itertools.product(range(1, most_old + 1), range(1, most_new + 1)), key=sum), (most_old, most_new)


def _elements(shape: Shape, axes: Sequence[int]) -> Dim:
    return dims.product(map(shape.__getitem__, axes))


def _as_dim(position: SupportsIndex | Polynomial) -> Dim:
    return position if isinstance(position, Polynomial) else operator.index(position)


def _one_entry_per_axis(key: object, rank: int) -> list[Any]:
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

    def clamp(bound: SupportsIndex | Polynomial | None, default: Dim) -> Dim:
        if bound is None:
            return default
        position = _as_dim(bound)
        if not decide(position):
            return extent + position if decide(extent + position - low) else low
        return position if decide(high - position) else high

    start = clamp(entry.start, low if step > 0 else high)
    stop = clamp(entry.stop, high if step > 0 else low)
    span = stop - start if step > 0 else start - stop
    return (start, step, dims.ceil_divide(span, abs(step))) if decide(span - 1) else (0, 1, 0)
