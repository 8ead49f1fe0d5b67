"""The strides that NumPy would give each array. They depend on the call's own, so they are worked out then."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fusewright.layouts.strides import Order, common_order, dense_strides, order_by_stride
from fusewright.support.dag import postorder
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape, Values
from fusewright.symbolic.index_map import IndexMap

Ints: TypeAlias = tuple[int, ...]
PlacementRule: TypeAlias = Literal[
    "argument", "known", "view", "operands", "reduction", "nested", "joined", "C", "F", "A", "K"
]


@immutable(eq=False)
class Placement:
    """An expression for an array's strides: a rule, applied to the placements of the arrays that it was made from."""

    shape: Shape
    rule: PlacementRule
    """A letter is NumPy's `order=`. "operands" is a ufunc's rule, and "joined" that of `np.concatenate`."""
    sources: tuple[Placement, ...] = ()
    itemsize: int = 1
    argument: int = 0
    strides: Ints = ()
    index_map: IndexMap | None = None
    axes: Ints = ()
    """Of a reduction, the source's axes that it keeps. Of two nested sources, where the outer one's axes go."""

    @property
    def keeps_c_order(self) -> bool:
        """Whether sources with falling, non-zero strides are sure to give such strides."""
        if self.rule == "known":
            return is_row_major(self.strides)
        if self.index_map:
            moved = [self.index_map.source_axes(axis) for axis, extent in enumerate(self.shape) if extent != 1]
            return all(len(axes) == 1 for axes in moved) and all(a < b for a, b in itertools.pairwise(moved))
        return self.rule not in ("F", "nested")


def is_row_major(strides: Sequence[int]) -> bool:
    return list(strides) == sorted(strides, reverse=True) and all(stride > 0 for stride in strides)


def is_dense(shape: Ints, strides: Ints, itemsize: int, order: Order) -> bool:
    dense = dense_strides(shape, order, itemsize)
    return 0 in shape or all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense, strict=True))


def contiguity(shape: Ints, strides: Ints, itemsize: int) -> str:
    """Those of "C" and "F" that hold."""
    axes = tuple(range(len(shape)))
    return "C" * is_dense(shape, strides, itemsize, axes) + "F" * is_dense(shape, strides, itemsize, axes[::-1])


def own_order(shape: Ints, strides: Ints, itemsize: int) -> Order:
    return order_by_stride(strides, shape)


class Strides:
    """Evaluates placements for one call, in the first iteration of any loop. An axis of extent 1 has the stride 0."""

    def __init__(self, arguments: Sequence[Ints], sizes: Values) -> None:
        self._arguments, self._sizes = arguments, sizes
        self._found: dict[Placement, Ints] = {}

    def of(self, placement: Placement) -> Ints:
        for each in postorder([placement], lambda each: () if each in self._found else each.sources):
            if each not in self._found:
                shape = self.shape(each.shape)
                self._found[each] = tuple(s * (n != 1) for s, n in zip(self._evaluate(each, shape), shape, strict=True))
        return self._found[placement]

    def shape(self, shape: Shape) -> Ints:
        return tuple(_first(dims.evaluate(extent, self._sizes)) for extent in shape)

    def answer(self, question: Callable[..., Any], placement: Placement, shapes: Sequence[Shape]) -> Any:
        return question(self.shape(placement.shape), self.of(placement), placement.itemsize, *map(self.shape, shapes))

    def _evaluate(self, placement: Placement, shape: Ints) -> Ints:
        if placement.rule in ("argument", "known"):
            return self._arguments[placement.argument] if placement.rule == "argument" else placement.strides
        if 0 in shape:  # as NumPy makes empty arrays
            return (0,) * len(shape)
        if placement.index_map is None:
            return dense_strides(shape, self._order(placement, shape), placement.itemsize)
        source, index_map, axes = self._found[placement.sources[0]], placement.index_map, range(len(shape))

        def offset(index: list[int]) -> int:
            return sum(_first(at) * stride for at, stride in zip(index_map.at(index, self._sizes), source, strict=True))

        start = offset([0] * len(shape))
        return tuple(offset([int(axis == moved) for axis in axes]) - start for moved in axes)

    def _order(self, placement: Placement, shape: Ints) -> Order:
        sources, axes = [self._found[each] for each in placement.sources], placement.axes
        c_order = tuple(range(len(shape)))
        match placement.rule:
            case "operands":
                return common_order(len(shape), [(0,) * (len(shape) - len(each)) + each for each in sources])
            case "joined":
                return _joined_order([self.shape(each.shape) for each in placement.sources], sources)
            case "reduction":
                return tuple(axes.index(axis) for axis in common_order(len(sources[0]), sources) if axis in axes)
            case "nested":
                places = axes, [axis for axis in c_order if axis not in axes]
                orders = (self.answer(own_order, each, ()) for each in placement.sources)
                return tuple(own[axis] for own, order in zip(places, orders, strict=True) for axis in order)
            case "K":
                return self.answer(own_order, placement.sources[0], ())  # type: ignore[no-any-return]
            case "A" if self.answer(contiguity, placement.sources[0], ()) == "F":
                return c_order[::-1]
        return c_order[::-1] if placement.rule == "F" else c_order


def _joined_order(shapes: Sequence[Ints], strides: Sequence[Ints]) -> Order:
    """`np.concatenate` sorts from the slowest axis, where ufuncs sort from the fastest, and a zero stride has a say."""
    parts = {tuple(zip(*part, strict=True)) for part in zip(shapes, strides, strict=True)}
    mirrored: Any = [[(extent != 1) / (abs(stride) + 1) for extent, stride in reversed(part)] for part in parts]
    return tuple(len(shapes[0]) - 1 - axis for axis in reversed(common_order(len(shapes[0]), mirrored)))


def _first(value: Any) -> int:
    """A size that varies in a loop has an array of values."""
    return int(value.flat[0]) if isinstance(value, np.ndarray) else value


class StrideGuard(NamedTuple):
    """A question about strides, and the answer on which a graph was built."""

    ask: Callable[..., Any]
    placement: Placement
    shapes: tuple[Shape, ...]
    answer: Any


class MemoryOrders:
    """The memory orders of a graph's results, and its guards on strides."""

    def __init__(self, results: Sequence[Placement], questions: Sequence[StrideGuard]) -> None:
        self._results, self._questions = results, questions
        self._keeps_c_order = not questions and all(x.keeps_c_order for x in postorder(results, lambda x: x.sources))

    def for_call(self, arguments: Sequence[Ints], sizes: Values) -> tuple[Order, ...] | None:
        """The order of each result, or None if these strides make the function do something else."""
        if self._keeps_c_order and all(map(is_row_major, arguments)):
            return tuple(tuple(range(len(result.shape))) for result in self._results)
        strides = Strides(arguments, sizes)
        if any(strides.answer(each.ask, each.placement, each.shapes) != each.answer for each in self._questions):
            return None
        return tuple(strides.answer(own_order, result, ()) for result in self._results)
