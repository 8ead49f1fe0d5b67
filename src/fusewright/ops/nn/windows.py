"""Windows that slide over an image. All of them together are one strided view of the padded image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ops.lowering import LoweringContext
from fusewright.ops.padding import pad_in_memory
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import compose_view
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.symbolic.sizes import Sizes


class Slide(NamedTuple):
    """How the window moves along one axis."""

    extent: Dim
    span: Dim
    """From the window's first tap to its last, inclusive."""
    stride: int = 1
    before: Any = 0
    after: Any = 0
    """The pads. They are numbers, unless they were fitted to a symbolic extent."""
    dilation: int = 1
    skipped: Dim = 0
    """How much of the pad before the image the first window leaves out."""

    @property
    def reach(self) -> Dim:
        """The extent with its pads."""
        reach: Dim = self.extent + self.before + self.after
        return reach

    @property
    def taps(self) -> Dim:
        return (self.span - 1) // self.dilation + 1

    @property
    def spread(self) -> Dim:
        """The extent that a transposed convolution gives, before its pads crop it."""
        return self.stride * (self.extent - 1) + self.span

    def positions(self) -> Dim:
        return (self.reach - self.span + self.stride) // self.stride

    def starts_inside(self) -> Dim:
        """How many windows would start before the end of the image."""
        return dims.ceil_divide(self.extent + self.before, self.stride)

    def pads_to_fit(self) -> Dim:
        """Both pads together, for a window at each multiple of the stride. It may be negative."""
        return (dims.ceil_divide(self.extent, self.stride) - 1) * self.stride + self.span - self.extent

    def padded_to_fit(self, odd_one_first: bool = False) -> Slide:
        """With "same" padding. A symbolic extent gets the most that any needs, so that one trace serves them all."""
        total = dims.maximum(self.pads_to_fit(), 0)
        most = total if isinstance(total, int) else self.span - 1
        before, used = ((each + odd_one_first) // 2 for each in (most, total))
        return self._replace(before=before, after=most - before, skipped=before - used)

    def with_overhang(self, sizes: Sizes) -> Slide:
        """With room for a last window that hangs over the pad, unless it would start beyond the image.

        A symbolic extent gets the most room that any needs, so that one trace serves them all.
        """
        if self.stride == 1:
            return self
        widest = self._replace(after=dims.minimum(self.after + self.stride, self.span) - 1)
        count = widest.positions()
        if self.dilation == 1 and sizes.is_nonnegative(self.span - self.reach - 1) and sizes.is_one(count):
            return self._replace(span=self.reach)  # some exporters write a global pool as a far too large window
        needed = (count - 1) * self.stride + self.span - self.before - self.extent
        return self._replace(after=max(needed, 0)) if isinstance(needed, int) else widest

    def may_miss_the_image(self, s: LoweringContext) -> bool:
        """Whether a window may lie within a pad, or have the image between two of its taps."""
        is_in_a_pad = s.is_at_least(self.before, self.span) or s.is_at_least(self.after, self.span)
        return is_in_a_pad or (self.span != 1 and not s.is_at_least(self.extent, self.dilation))


def channels_last(x: Tensor) -> Tensor:
    return compose_view(x, IndexMap.rearrange(x.shape, [0, *range(2, x.ndim), 1]))


def channels_first(x: Tensor) -> Tensor:
    return compose_view(x, IndexMap.rearrange(x.shape, [0, x.ndim - 1, *range(1, x.ndim - 1)]))


def padded(
    s: LoweringContext, image: Tensor, slides: Sequence[Slide], filling: float | Tensor, channels: Dim = 0
) -> Tensor:
    """In memory, so that no window has to test its taps. The image has its channels last, and gains some more."""
    return pad_in_memory(s.sizes, image, [(0, 0), *((x.before, x.after) for x in slides), (0, channels)], filling)


def windows(s: LoweringContext, image: Tensor, slides: Sequence[Slide], kernel: Sequence[Dim]) -> IndexMap:
    """From (batch, *positions, *taps, channels) to a padded image."""
    if not all(s.is_at_least(each.positions(), 1) for each in slides):
        raise ValueError(f"its window does not fit an image of the shape {s.shown(tuple(x.extent for x in slides))}")
    if not all(s.is_equal(x.span, x.dilation * (size - 1) + 1) for x, size in zip(slides, kernel, strict=True)):
        raise ValueError(f"its filters have the extents {s.shown(tuple(kernel))}, which do not fit its kernel_shape")
    shape = (image.shape[0], *(each.positions() for each in slides), *kernel, image.shape[-1])
    batch, *at, channel = positions(shape)
    pixel = (at[n] * x.stride + at[n + len(slides)] * x.dilation + x.skipped for n, x in enumerate(slides))
    return IndexMap(shape, (batch, *pixel, channel))
