"""Ops that cut, join or pad tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import SMALL_CASES, NotKnown
from fusewright.frontends.onnx.nodes import axis_in, known_dtype, optional
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.views import Movement
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered
from fusewright.ops.padding import mirrors_twice, pad, pad_by_concatenation
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import compose_view
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap

FAR = 2**31 - 1
"""A bound this large means the end of the axis."""

END = 2**63 - 1
_OPEN_ENDS = (FAR, END)  # exporters write these for no end at all, so a backward slice runs to the first element


class Cut(NamedTuple):
    """What a Slice does to one axis. A bound that is not known is None."""

    start: Dim | None
    end: Dim | None
    step: int

    def length(self, extent: Dim) -> Dim:
        start, end, step = self
        if start is None or end is None:
            return facts.fresh()
        if isinstance(extent, int) and isinstance(start, int) and isinstance(end, int):
            return len(range(extent)[self.as_slice(extent)])
        if (general := self._general_length(extent)) is None or dims.compounds(general):
            general = self._plain_length(extent) or general
        return facts.some_function_of("slice", extent, start, end, step) if general is None else general

    def as_slice(self, extent: int) -> slice:
        """Going backwards from before the start, ONNX takes the first element where Python takes none."""
        assert isinstance(self.start, int)
        return slice(max(self.start, -extent) if self.step < 0 else self.start, self.end, self.step)

    def _general_length(self, extent: Dim) -> Dim | None:
        assert self.start is not None and self.end is not None
        if self.step < 0:
            is_whole = self.step == -1 and (self.start == -1 or _is_far(self.start)) and _is_far(-self.end)
            return extent if is_whole else None
        start, end = _clamped(self.start, extent), _clamped(self.end, extent)
        if start is None or end is None:
            return None
        return dims.ceil_divide(end if start == 0 else dims.maximum(end - start, 0), self.step)

    def _plain_length(self, extent: Dim) -> Dim | None:
        """With one symbol: the length for large values of it, if it holds for each small one too."""
        assert self.start is not None and self.end is not None
        names = dims.symbols(extent, self.start, self.end)
        if len(names) != 1:
            return None
        (name,), sizes = names, (extent, self.start, self.end)
        shifted, *bounds = (dims.substitute(x, {name: dims.symbol(name) + SMALL_CASES}) for x in sizes)
        large = Cut(bounds[0], bounds[1], self.step)._general_length(shifted)
        if large is None or dims.compounds(large):
            return None
        length = dims.substitute(large, {name: dims.symbol(name) - SMALL_CASES})
        for value in range(SMALL_CASES):
            own, start, end, wanted = dims.evaluate_all((*sizes, length), {name: value})
            if own >= 0 and Cut(start, end, self.step).length(own) != wanted:
                return None
        return length


def _is_far(bound: Dim) -> bool:
    return isinstance(bound, int) and bound >= FAR


def _clamped(bound: Dim, extent: Dim) -> Dim | None:
    if _is_far(bound) or bound == extent:
        return extent
    if _is_far(-bound) or bound == 0:
        return 0
    if (is_from_the_start := dims.is_nonnegative(bound)) is None:
        return None
    return dims.minimum(bound, extent) if is_from_the_start else dims.maximum(extent + bound, 0)


@defines("Slice")
class Slice(Movement):
    sizes_at, settings_at = (1, 2), (3, 4)

    def cuts(self, *inputs: Any) -> dict[int, Cut]:
        """By axis."""
        if self.opset < 10:
            starts, ends = self["starts"], self["ends"]
        else:
            starts, ends = (facts.contents(each).ravel().tolist() for each in inputs[1:3])
        axes = self.setting("axes", inputs, 3) or range(len(starts))
        steps = self.setting("steps", inputs, 4) or [1] * len(starts)
        cuts = {
            axis_in(axis, len(inputs[0].shape)): Cut(start, -END if step < 0 and end in _OPEN_ENDS else end, step)
            for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
        }
        if len(cuts) < len(starts) or 0 in steps:
            raise ValueError("an axis is cut twice, or by a step of 0")
        return cuts

    def shape(self, *inputs: Node) -> Shape:
        cuts = self.cuts(*inputs)
        return tuple(cuts[axis].length(x) if axis in cuts else x for axis, x in enumerate(inputs[0].shape))

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        own = facts.shape_if_known(inputs[0].type)
        return [inputs[0].type if own is None else TensorType(inputs[0].dtype, tuple(facts.fresh() for _ in own))]

    def evaluate(self, *arrays: Any) -> Any:
        x, cuts = arrays[0], self.cuts(*arrays)
        return x[tuple(cuts[n].as_slice(extent) if n in cuts else slice(None) for n, extent in enumerate(x.shape))]

    def lower(self, s: LoweringContext, *inputs: Any) -> Tensor:
        x: Tensor = inputs[0]
        for axis, (start, end, step) in self.cuts(*inputs).items():
            assert start is not None and end is not None
            if step < 0 and not s.is_at_least(start, -x.shape[axis]):
                start = 0
            key = (*[slice(None)] * axis, slice(start, end, step))
            x = compose_view(x, IndexMap.subscript(x.shape, key, s.sizes.is_nonnegative))
        return x


@defines("Concat")
class Concat(Movement):
    """As in ONNX Runtime, an empty operand need not fit the others: a decoder's first step feeds such a cache."""

    takes_empty = True

    def moved(self, inputs: tuple[Node, ...]) -> int:
        return len(inputs)

    def dtype(self, *inputs: Node) -> DType:
        return known_dtype(*inputs)

    def shape(self, *inputs: Node) -> Shape:
        shapes = [each.shape for each in inputs]
        columns = list(zip(*shapes, strict=True))
        joined, deciding = axis_in(self["axis"], len(columns)), _deciding_shapes(shapes)
        extents = [
            column[0] if len(set(column)) == 1 else facts.some_function_of("concat", deciding, axis)
            for axis, column in enumerate(zip(*deciding, strict=True))
        ]
        return *extents[:joined], sum(columns[joined]), *extents[joined + 1 :]

    def evaluate(self, *arrays: Any) -> Any:
        full = [each for each in arrays if each.size]
        shape = list((full or arrays)[0].shape)
        axis = axis_in(self["axis"], len(shape))
        shape[axis] = sum(each.shape[axis] for each in arrays if each.ndim == len(shape))
        result = np.concatenate(full, axis) if full else np.empty(shape, arrays[0].dtype)
        if result.size != math.prod(shape):
            raise ValueError(f"the shapes {' and '.join(str(list(each.shape)) for each in arrays)} cannot be joined")
        return result

    def lower(self, s: LoweringContext, *parts: Tensor) -> Tensor:
        full = [each for each in parts if 0 not in each.shape]
        if not full:
            raise NotLowered
        axis = axis_in(self["axis"], full[0].ndim)
        if any(0 in each.shape and each.shape[axis : axis + 1] != (0,) for each in parts):
            raise NotLowered  # the reference judges it
        shape = min((each.shape for each in full), key=lambda shape: len(dims.symbols(*shape)))
        return concatenate(*(s.conform(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])) for x in full), axis=axis)


def _deciding_shapes(shapes: list[Shape]) -> list[Shape]:
    """Of the operands that may give a Concat its other extents: the first that has elements, or else the very first."""
    sizes = [dims.product(shape) for shape in shapes]
    for shape, size in zip(shapes, sizes, strict=True):
        if dims.is_nonnegative(size - 1):
            return [shape]
    later = zip(shapes[1:], sizes[1:], strict=True)
    return [shapes[0], *(shape for shape, size in later if not facts.is_zero_with(size, sizes[0]))]


@defines("Split")
class Split(Movement):
    sizes_at = (1,)

    def contents(self, *inputs: Node) -> Any:
        if self.is_kept:  # its parts do not know that, and would be replaced
            raise NotKnown
        return super().contents(*inputs)

    def lengths(self, *inputs: Any) -> Sequence[Any]:
        extent, count = inputs[0].shape[self["axis"]], len(self.outputs)
        if (given := optional(inputs, 1)) is not None or self["split"]:
            return self["split"] or facts.sizes_in(given)
        if self.opset < 18:
            return [extent // count] * count
        longest = dims.ceil_divide(extent, count)
        return [*[longest] * (count - 1), extent - longest * (count - 1)]

    def types(self, *inputs: Node) -> list[TensorType]:
        own = inputs[0].shape
        axis, lengths = axis_in(self["axis"], len(own)), self.lengths(*inputs)
        if len(lengths) != len(self.outputs):
            raise ValueError("the lengths do not fit the outputs")
        return [TensorType(inputs[0].dtype, (*own[:axis], length, *own[axis + 1 :])) for length in lengths]

    def evaluate(self, *arrays: Any) -> Any:
        *starts, end = itertools.accumulate(self.lengths(*arrays))
        if end != arrays[0].shape[self["axis"]]:
            raise ValueError("the lengths do not add up to the extent")
        parts = np.split(arrays[0], starts, self["axis"])
        return tuple(parts) if starts else parts[0]

    def lower(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        x, lengths = inputs[0], self.lengths(*inputs)
        axis, (*starts, end) = axis_in(self["axis"], x.ndim), itertools.accumulate(lengths, initial=0)
        if not s.is_equal(end, x.shape[axis]):
            raise ValueError(f"the lengths {s.shown(tuple(lengths))} do not add up to {s.shown(x.shape)[axis]}")
        return [s.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@defines("Pad")
class Pad(Operator):
    is_quick = only_moves = True
    sizes_at, settings_at = (1,), (3,)

    def margins(self, *inputs: Any) -> list[tuple[Any, Any]]:
        """Before and after, for every axis. One that is not known is None."""
        rank = len(inputs[0].shape)
        pads = self["pads"] if self.opset < 11 else facts.contents(inputs[1]).ravel().tolist()
        given = self.setting("axes", inputs, 3)
        axes = [axis_in(axis, rank) for axis in (range(rank) if given is None else given)]
        if len(pads) != 2 * len(axes):
            raise ValueError(f"it needs two pads for each of {len(axes)} axes, and has {len(pads)}")
        by_axis = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
        return [by_axis.get(axis, (0, 0)) for axis in range(rank)]

    def filling(self, *inputs: Node) -> Any:
        """The number that it pads with. None unless that is a known constant."""
        if self["mode"] != "constant":
            return None
        if (value := optional(inputs, 2)) is None:
            return self["value"] or 0
        return value.constant.item() if value.is_constant else None

    def shape(self, *inputs: Node) -> Shape:
        pairs = zip(inputs[0].shape, self.margins(*inputs), strict=True)
        return tuple(facts.fresh() if None in margins else extent + sum(margins) for extent, margins in pairs)

    def evaluate(self, *arrays: Any) -> Any:
        x, margins, mode = arrays[0], self.margins(*arrays), self["mode"]
        if mode == "constant" and x.ndim:  # a crop may reach into what is added at the other end
            x = np.pad(x, [(max(a, 0), max(b, 0)) for a, b in margins], constant_values=self._value(*arrays))
            margins = [(min(a, 0), min(b, 0)) for a, b in margins]
        if any(max(-a, 0) + max(-b, 0) > n for n, (a, b) in zip(x.shape, margins, strict=True)):
            raise ValueError("more is cropped than there is")
        x = x[tuple(slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(x.shape, margins, strict=True))]
        return x if mode == "constant" else np.pad(x, [(max(a, 0), max(b, 0)) for a, b in margins], mode)

    def _value(self, *arrays: Any) -> Array:
        usual = self["value"] or ("" if arrays[0].dtype.kind == "O" else 0)
        given = optional(arrays, 2)
        return np.reshape(usual if given is None else given, ())

    def lower(self, s: LoweringContext, *inputs: Any) -> Tensor:
        x, given = as_tensor(inputs[0]), optional(inputs, 2)
        filling = (as_tensor(self["value"] or 0) if given is None else s.reshape(given, ())).astype(x.dtype)
        for axis, margins in enumerate(self.margins(*inputs)):
            start, end = (s.greatest(0, -each) for each in margins)
            kept = x.shape[axis] - start - end
            if not s.is_at_least(kept, 1):
                raise NotLowered
            x, before, after = s.slice(x, axis, start, kept), margins[0] + start, margins[1] + end
            # Pads up to a multiple are zero at some sizes. A view serves those too, and a concatenation would not.
            is_periodic = bool(dims.compounds(before) or dims.compounds(after))
            if not (is_periodic or s.is_at_least(before + after, 1)):
                continue
            mode, widths = self["mode"], [(before, after) if n == axis else (0, 0) for n in range(x.ndim)]
            if mode == "constant" and is_periodic:
                x = pad(x, widths, mode, [(filling, filling)] * x.ndim)
            elif mode == "constant":
                x = pad_by_concatenation(s.sizes, x, axis, before, after, filling)
            elif mode in ("edge", "reflect", "wrap") and not mirrors_twice(s.sizes, x.shape, widths, mode):
                x = pad(x, widths, mode, wraps_ahead=True)
            else:
                raise NotLowered
        return x
