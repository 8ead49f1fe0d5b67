"""The memory order that NumPy would give each result. It depends on the call's strides, so it is worked out then."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fusewright.algebra import dims
from fusewright.algebra.dims import Shape
from fusewright.algebra.index_map import IndexMap
from fusewright.algebra.strides import Order, common_order, dense_strides, order_by_stride
from fusewright.ir.types import Array
from fusewright.support.dag import postorder


@dataclass(frozen=True, eq=False)
class Placement:
    """How an array's strides, in elements, come about."""

    shape: Shape
    rule: Literal["argument", "known", "view", "operands", "reduction", "C", "F", "A", "K"]
    sources: tuple[Placement, ...] = ()
    argument: int = 0
    strides: tuple[int, ...] = ()
    index_map: IndexMap | None = None
    kept_axes: tuple[int, ...] = ()  # the source's axes that a reduction's result has

    @property
    def keeps_c_order(self) -> bool:
        """Whether sources with falling, non-zero strides are sure to give such strides."""
        if self.rule == "known":
            return is_row_major(self.strides)
        if self.index_map:
            moved = [self.index_map.source_axes(axis) for axis, extent in enumerate(self.shape) if extent != 1]
            return all(moved) and moved == sorted(moved)
        return self.rule != "F"


def element_strides(array: Array) -> tuple[int, ...]:
    return tuple(stride // array.itemsize for stride in array.strides)


def is_row_major(strides: Sequence[int]) -> bool:
    return list(strides) == sorted(strides, reverse=True) and all(stride > 0 for stride in strides)


class MemoryOrders:
    def __init__(self, results: Sequence[Placement]) -> None:
        self._results = results
        self._placements = postorder(results, lambda each: each.sources)
        self._keeps_c_order = all(each.keeps_c_order for each in self._placements)

    def for_call(self, arguments: Sequence[Array], sizes: Mapping[str, int]) -> tuple[Order, ...]:
        if self._keeps_c_order and all(is_row_major(array.strides) for array in arguments):
            return tuple(tuple(range(len(result.shape))) for result in self._results)
        shapes = {each: dims.evaluate_all(each.shape, sizes) for each in self._placements}
        strides: dict[Placement, tuple[int, ...]] = {}
        for each in self._placements:
            found = _strides(each, shapes, [strides[source] for source in each.sources], arguments)
            strides[each] = tuple(stride * (extent != 1) for stride, extent in zip(found, shapes[each], strict=True))
        return tuple(order_by_stride(strides[result], shapes[result]) for result in self._results)


def _strides(
    placement: Placement,
    shapes: Mapping[Placement, tuple[int, ...]],
    sources: list[tuple[int, ...]],
    arguments: Sequence[Array],
) -> tuple[int, ...]:
    shape = shapes[placement]
    order = c_order = tuple(range(len(shape)))
    match placement.rule:
        case "argument":
            return element_strides(arguments[placement.argument])
        case "known":
            return placement.strides
        case "view":
            assert placement.index_map
            return dims.evaluate_all(placement.index_map.strides(sources[0]), {})
        case "operands":
            order = common_order(len(shape), [(0,) * (len(shape) - len(each)) + each for each in sources])
        case "reduction":
            walked = common_order(len(sources[0]), sources)
            order = tuple(placement.kept_axes.index(axis) for axis in walked if axis in placement.kept_axes)
        case "K":
            order = order_by_stride(sources[0], shape)
        case "A" if _is_fortran(sources[0], shape):
            order = c_order[::-1]
        case "F":
            order = c_order[::-1]
    return (0,) * len(shape) if 0 in shape else dense_strides(shape, order)  # as NumPy makes empty arrays


def _is_fortran(strides: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    dense = dense_strides(shape, tuple(range(len(shape)))[::-1])
    return all(extent == 1 or a == b for extent, a, b in zip(shape, strides, dense, strict=True))
