"""Overlapped tiling: runs a convolution, and a depthwise layer or a pool that reads it, a band of the image at a time.

Such a reader wants only a few lines of one channel for each result. So a thread makes a band of lines with the channels
of one panel, pads it, and uses it up while it is in its cache. The image between the two is never stored whole. Lines
that neighbouring bands share are computed for both.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.kernel.expr import Axis, Buffer, at_first_iteration, axes_in, nonlinear_axes
from fusewright.kernel.loops import Stage, Statement, nested
from fusewright.layouts.strides import dense_strides
from fusewright.ops.memory import Empty, Update
from fusewright.ops.products import Product
from fusewright.ops.views import View, behind_strides
from fusewright.schedule.fusion.groups import Group, Index, Nest, Occurrence, Write, lower
from fusewright.schedule.gemm.blocking import has_filters
from fusewright.schedule.gemm.products import Band, PanelLoops, moved, tiled_stage, trip_count, works_in_place
from fusewright.schedule.gemm.strip_mining import FusedGroups, is_plain_temporary
from fusewright.schedule.loops.code_motion import build_loop_nest
from fusewright.schedule.loops.unrolling import nest_reductions
from fusewright.schedule.memory.timeline import memory_operands
from fusewright.schedule.plan import MemRef, MemRefs
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape

_BAND_BYTES = 128 << 10  # a part of the second-level cache
_DEEPEST = 256  # a deeper product hardly waits for its stores
_REPEATED_STEPS = 8  # of the depth, for each element: the most that shared lines may cost
_FEWEST_PIXELS = 48  # a tile stops at the end of a band, so fewer would leave too many partly empty


class _Movers(NamedTuple):
    """The loops of a kernel that go along the batch, the lines and the channels of the image."""

    batch: Axis | None
    line: Axis | None
    channel: Axis


class _Image(NamedTuple):
    """The array between the kernels. Its first axis is the batch."""

    shape: Shape
    line_axis: int
    channel_axis: int

    def movers(self, index: Index, nest: Nest) -> _Movers | None:
        """Of an access, if it goes over whole batches and channels, and down the lines by fixed steps."""
        whole, line = {(axis.index, axis.extent): axis for axis in nest}, index[self.line_axis]
        batch, channel = (whole.get((index[n], self.shape[n])) for n in (0, self.channel_axis))
        along = [axis for axis in nest if axis.name in axes_in(line)]
        steps = (dims.coefficient(line, name) for name in axes_in(line))
        if nonlinear_axes(*index) or not all(isinstance(step, int) and step > 0 for step in steps):
            return None
        is_apart = len(along) <= 1 and batch != channel and {batch, channel}.isdisjoint(along)
        has_batch = batch or self.shape[0] == 1
        return _Movers(batch, next(iter(along), None), channel) if channel and has_batch and is_apart else None


class _Reading(NamedTuple):
    image: _Image
    movers: _Movers
    first: Dim
    last: Dim
    """The lines that the reader needs for its first line of results."""
    stride: Dim


def banded(groups: Sequence[Group], memrefs: MemRefs) -> Iterator[FusedGroups]:
    """Each run of groups that is worth fusing: a convolution, any that fill its pads, and their one reader."""
    users: dict[Buffer, list[Group]] = defaultdict(list)
    firsts = [(place, x, x.product) for place, x in enumerate(groups) if x.product and _pays(x.product)]
    for group in groups if firsts else ():
        touched = (x for site in group.sites for y in (site.node, *site.node.inputs) for x in (y, behind_strides(y)))
        for buffer in {memref.buffer for x in touched for memref in memrefs.get(x, ())}:
            users[buffer].append(group)
    for place, first, site in firsts:
        stored = first.writes[0].node
        *writers, reader = run = users[memrefs[stored][0].buffer]
        is_new = is_plain_temporary(memrefs[stored]) and (not stored.op.bases or isinstance(stored.inputs[0].op, Empty))
        if not (is_new and writers and run == groups[place : place + len(run)] and all(map(_is_regular, run[1:]))):
            continue
        if not works_in_place(run, memrefs) and (reading := _reading(site, writers, reader, memrefs)):
            yield FusedGroups(run, _stages, reading)


def _pays(site: Occurrence) -> bool:
    """Whether the product is a shallow convolution with one group."""
    op = site.node.op
    assert isinstance(op, Product)
    depth, pixels = _depth(site), dims.product(op.leading[1:])
    is_small = isinstance(pixels, int) and pixels < _FEWEST_PIXELS
    is_shallow = isinstance(depth, int) and depth <= _DEEPEST and isinstance(op.columns, int)
    return len(op.leading) == op.depth > 1 and is_shallow and not is_small


def _depth(site: Occurrence) -> Dim:
    assert isinstance(site.node.op, Product)
    return dims.product(site.node.op.index_map.shape[-site.node.op.depth :])


def _is_regular(group: Group) -> bool:
    """Whether it is one nest, along which nothing is reduced or ordered, and whose loads all go by fixed steps."""
    views = (site.node.op for site in group.sites if isinstance(site.node.op, View))
    is_tied = any(memory_operands(x.node) or not set(x.reduced).isdisjoint(group.nest) for x in group.sites)
    is_free = not (is_tied or group.is_ordered or group.facts.spanning)
    return is_free and all(x.nest == group.nest for x in group.writes) and all(x.index_map.is_affine for x in views)


def _written(write: Write) -> Index:
    return write.node.op.index_map(write.index) if isinstance(write.node.op, Update) else write.index


def _reading(site: Occurrence, writers: Sequence[Group], reader: Group, memrefs: MemRefs) -> _Reading | None:
    """If the writers only write the image, and the reader keeps to its own channel and to lines that follow its own."""
    writes = [write for group in writers for write in group.writes]
    stored, written = memrefs[writes[0].node][0], _written(writes[0])
    along = list(map(axes_in, written))
    if site.index[-1] not in written or axes_in(site.index[1]) not in along or not axes_in(site.index[1]):
        return None
    image = _Image(stored.type.shape, along.index(axes_in(site.index[1])), written.index(site.index[-1]))

    def reads(group: Group) -> list[Index]:
        loads = ((x, at) for each in group.sites for x, at in each.reads if x in memrefs)
        return [at for x, at in loads if memrefs[x][0].buffer is stored.buffer]

    def is_box(write: Write) -> bool:
        movers = memrefs[write.node][0].buffer is stored.buffer and image.movers(_written(write), write.nest)
        line = _written(write)[image.line_axis]
        return bool(movers and line - at_first_iteration(line) == (movers.line.index if movers.line else 0))

    movers, *others = {image.movers(at, reader.nest) for at in reads(reader)} or {None}
    if others or not (movers and movers.line and all(map(is_box, writes))) or any(map(reads, writers)):
        return None
    lines = [at[image.line_axis] for at in reads(reader)]
    ends = {axis.name: axis.extent - 1 for each in reader.sites for axis in each.reduced} | {movers.line.name: 0}
    first = functools.reduce(dims.minimum, map(at_first_iteration, lines))
    last = functools.reduce(dims.maximum, (dims.substitute(line, ends) for line in lines))
    stride, *other_strides = {dims.coefficient(line, movers.line.name) for line in lines}
    is_window = isinstance(last - first, int) and not other_strides and movers.channel == reader.nest[-1]
    return _Reading(image, movers, first, last, stride) if is_window else None


def _stages(groups: Sequence[Group], memrefs: MemRefs, reading: _Reading) -> list[Stage]:
    first, *pads, reader = groups
    assert first.product
    image = _BandedImage(first.product, memrefs[first.writes[0].node][0], reading)
    memrefs = {node: [image.strip] if x[0].buffer is image.stored.buffer else x for node, x in memrefs.items()}
    body = tiled_stage(first, first.product, memrefs, image.written_by(first.writes[0])).body
    for group in pads:
        for write in group.writes:
            body += image.statements(replace(group, writes=[write]), memrefs, image.written_by(write))
    body += image.statements(reader, memrefs, image.band(reading.movers, reader.nest, image.top, image.height))
    return [Stage(nested(image.loops, body))]


class _BandedImage:
    """The loops over bands, and the part of each kernel that belongs to one band."""

    def __init__(self, site: Occurrence, stored: MemRef, reading: _Reading) -> None:
        image, (_, results, _), first, last, stride = reading
        assert results
        self.stored, self._image = stored, image
        panel, self._column, width, channel = PanelLoops.of(site, may_repeat=True)
        self._channel = channel + self._column.index
        shape, itemsize = [1, *image.shape[1:]], stored.type.dtype.itemsize
        shape[image.line_axis], shape[image.channel_axis] = 1, width

        fewest = dims.maximum(last - first + 1 - stride, 0) * _depth(site) // _REPEATED_STEPS
        most = dims.maximum(_BAND_BYTES // itemsize // dims.product(shape), fewest) // stride + 1
        band = Axis.named("band", dims.ceil_divide(results.extent, most))
        even = dims.ceil_divide(results.extent, band.extent)
        self.loops = Axis.named("image", image.shape[0]), band, panel
        self.top = 0 if band.extent == 1 else band.index * even
        self.height = trip_count(results.extent, self.top, even)
        """Both in lines of the reader's results. The next two are in lines of the image."""
        self._start, self._stop = self.top * stride + first, (self.top + self.height - 1) * stride + last + 1

        shape[image.line_axis] = at_first_iteration(self._stop - self._start)
        order = sorted(range(len(shape)), key=lambda axis: (axis == image.channel_axis, axis != image.line_axis))
        strides = 0, *dense_strides(shape, tuple(order), itemsize)[1:]
        offset = -self._start * strides[image.line_axis] - channel * itemsize
        buffer = Buffer("row", "band", stored.type.dtype, dims.product(shape), is_strip=True)
        self.strip = MemRef(buffer, stored.type, strides, offset)

    def band(self, movers: _Movers, nest: Nest, top: Dim, height: Dim) -> Band:
        line = Axis.named("line", height)
        positions = zip(movers, (self.loops[0].index, top + line.index, self._channel), strict=True)
        rows = line, *(axis for axis in nest if axis not in movers)
        return Band(self.loops, rows, {axis.name: at for axis, at in positions if axis})

    def written_by(self, write: Write) -> Band:
        movers = self._image.movers(_written(write), write.nest)
        assert movers
        above = at_first_iteration(_written(write)[self._image.line_axis])
        top = dims.maximum(self._start - above, 0)
        bottom = dims.minimum(self._stop - above, movers.line.extent if movers.line else 1)
        return self.band(movers, write.nest, top, dims.maximum(bottom - top, 0))

    def statements(self, group: Group, memrefs: MemRefs, band: Band) -> list[Statement]:
        """Channels that have filters go along a whole line, so that those stay in registers."""
        stores = lower(group, memrefs)
        inner = (self._column, band.rows[-1]) if has_filters(stores) else (band.rows[-1], self._column)
        stores = moved(nest_reductions(stores), band.positions, (*self.loops, *band.rows[:-1], *inner))
        return build_loop_nest(stores, self.loops).body
