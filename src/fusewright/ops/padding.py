"""Padding, in the three forms that the scheduler treats differently.

`pad` is one view, which fuses into its readers. `pad_by_concatenation` has parts, so a pass can drop a border that
nothing reads. `pad_in_memory` is stored, so that a reader with many taps need not test each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.ir.types import TensorType
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate
from fusewright.ops.memory import Empty, update
from fusewright.ops.tensor import Tensor, TensorLike, as_tensor
from fusewright.ops.views import broadcast_to, compose_view, nonnegative_at
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.symbolic.sizes import Sizes

Widths: TypeAlias = Sequence[tuple[Dim, Dim]]
"""Before and after each axis. None is negative."""


def _clamped(at: Dim, extent: Dim) -> Dim:
    return dims.minimum(dims.maximum(at, 0), extent - 1)


def _mirrored(at: Dim, extent: Dim, repeats_edge: int) -> Dim:
    at = dims.maximum(at, -at - repeats_edge)
    return dims.minimum(at, 2 * extent - 2 + repeats_edge - at)


PAD_MODES: dict[str, Callable[[Dim, Dim], Dim]] = {
    "constant": _clamped,
    "edge": _clamped,
    "wrap": dims.remainder,
    "reflect": lambda at, extent: _mirrored(at, extent, 0),
    "symmetric": lambda at, extent: _mirrored(at, extent, 1),
}
"""By NumPy's name of the mode: which element is read for a position that may lie outside an extent."""


def mirrors_twice(sizes: Sizes, shape: Shape, widths: Widths, mode: str) -> bool:
    """Whether a border is wider than what it mirrors, which `pad` cannot express."""
    pairs = zip(shape, widths, strict=True)
    margins = (extent - width - (mode == "reflect") for extent, pair in pairs for width in pair if width != 0)
    return mode in ("reflect", "symmetric") and not all(map(sizes.is_nonnegative, margins))


def pad(
    x: Tensor,
    widths: Widths,
    mode: str,
    constants: Sequence[tuple[TensorLike, TensorLike]] = (),
    *,
    wraps_ahead: bool = False,
) -> Tensor:
    """As `np.pad`, of a tensor that is not empty. The mode "constant" takes a pair of constants for each axis.

    `wraps_ahead` has the mode "wrap" count from a later period, so that no negative position is divided.
    """
    shape, source = _padded_shape(x, widths), []
    for at, extent, (before, after) in zip(positions(shape), x.shape, widths, strict=True):
        shift = dims.remainder(before * (extent - 1), extent) if wraps_ahead and mode == "wrap" else -before
        source.append(at if before == after == 0 else PAD_MODES[mode](at + shift, extent))
    result = compose_view(x, IndexMap(shape, tuple(source)))
    for axis, values in enumerate(constants):
        at = positions(shape)[axis] - widths[axis][0]
        for width, margin, value in zip(widths[axis], (at, x.shape[axis] - 1 - at), values, strict=True):
            if width != 0:
                result = where(nonnegative_at(shape, margin), result, value)
    return result


def pad_by_concatenation(sizes: Sizes, x: Tensor, axis: int, before: Dim, after: Dim, filling: Tensor) -> Tensor:
    """Along one axis."""
    first, last = (broadcast_to(filling, (*x.shape[:axis], width, *x.shape[axis + 1 :])) for width in (before, after))
    return concatenate(*(part for part in (first, x, last) if sizes.is_nonnegative(part.shape[axis] - 1)), axis=axis)


def pad_to_multiple(sizes: Sizes, x: Tensor, axis: int, multiple: int) -> Tensor:
    """With zeros at the end of one axis."""
    missing = dims.remainder(-x.shape[axis], multiple)
    return x if missing == 0 else pad_by_concatenation(sizes, x, axis, 0, missing, as_tensor(x.dtype.type(0)))


def pad_in_memory(sizes: Sizes, x: Tensor, widths: Widths, filling: float | Tensor) -> Tensor:
    """As updates of a new array, so that whatever computes `x` writes straight into it."""
    shape = _padded_shape(x, widths)
    inside, borders = IndexMap.identity(shape), []
    for axis, (before, after) in enumerate(widths):
        if before != 0 or after != 0:
            ends = (0, before), (before + x.shape[axis], after)
            borders += [_part(inside, axis, start, width) for start, width in ends if sizes.is_nonnegative(width - 1)]
            inside = _part(inside, axis, before, x.shape[axis])
    if not borders:
        return x
    # Borders come last. They wait for nothing else, so every layer's would be filled at the start, and take memory.
    result = update(Tensor.of(Empty(TensorType(x.dtype, shape))), inside, x)
    for border in borders:
        result = update(result, border, filling if isinstance(filling, Tensor) else as_tensor(x.dtype.type(filling)))
    return result


def _padded_shape(x: Tensor, widths: Widths) -> Shape:
    return tuple(before + extent + after for extent, (before, after) in zip(x.shape, widths, strict=True))


def _part(box: IndexMap, axis: int, start: Dim, length: Dim) -> IndexMap:
    return box.then(IndexMap.along(box.shape, axis, length, lambda at: at + start))
