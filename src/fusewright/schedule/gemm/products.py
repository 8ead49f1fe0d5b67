"""The loops of a kernel that holds a product: blocks of rows, panels of columns, and tiles.

The microkernel sums a tile over its whole depth into a small buffer, and the epilogue is an ordinary loop over that
buffer. So anything can fuse, and nothing competes with the sums for registers. A panel stays in the second-level cache
while the rows of a block stream past it, at a few bytes in a cycle.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir.node import Node
from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Buffer, Expr, Load, Position, Store, axes_in, nonlinear_axes
from fusewright.kernel.loops import ForLoop, Microkernel, Stage, statements
from fusewright.ops.products import Product, first_column, rows_of
from fusewright.ops.views import behind_strides
from fusewright.schedule.fusion.groups import Group, Index, Occurrence, lower
from fusewright.schedule.loops.code_motion import build_loop_nest
from fusewright.schedule.loops.stores import is_contiguous
from fusewright.schedule.plan import MemRefs, StridedLayout
from fusewright.symbolic import dims
from fusewright.symbolic.bounds import Domain
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, broadcast_index

_CACHED_BYTES = 128 << 10  # panels that are no larger in all stay in cache, whatever the order
_TILES_IN_A_BLOCK = 48
_DIVISION_COST = 3  # for each row of a tile, in steps of its depth


class _Operands(NamedTuple):
    """Where a product reads, at the index of its site."""

    depth: tuple[Axis, ...]
    left: Load
    right: Load
    panel_rows: Dim
    panel_bytes: Dim
    stay_in_cache: bool


class Strips(NamedTuple):
    """The blocks of rows by which strip-mined kernels all advance together."""

    outer: tuple[Axis, ...]
    rows: Axis
    axis: Axis
    """The loop over them."""
    height: int

    @property
    def loops(self) -> tuple[Axis, ...]:
        return *self.outer, self.axis


class Band(NamedTuple):
    """Some of a kernel's rows, with the columns of one panel."""

    loops: tuple[Axis, ...]
    """Those that choose it. The last is that over the panels."""
    rows: tuple[Axis, ...]
    positions: Mapping[str, Dim]
    """Where the kernel's other axes are, in terms of those."""
    tile_rows: int | None = None
    """In place of the product's own."""


class PanelLoops(NamedTuple):
    """The loop over a product's panels, and that over the columns of one."""

    panel: Axis
    column: Axis
    width: int
    first: Dim
    """The product's column at which that loop starts."""

    @classmethod
    def of(cls, site: Occurrence, may_repeat: bool) -> PanelLoops:
        """The last panel overlaps the one before it. If it `may_repeat` that one's stores, no lanes are masked."""
        op, (*others, width) = site.node.op, site.node.inputs[1].shape
        assert isinstance(op, Product) and isinstance(width, int)
        panel = Axis.named("panel", others[-op.depth - 1])
        if may_repeat and isinstance(op.columns, int):
            first, count = first_column(panel.index, op.columns, width), dims.minimum(op.columns, width)
        else:
            first, count = panel.index * width, trip_count(op.columns, panel.index * width, width)
        return cls(panel, Axis.named("column", count), width, first)


def works_in_place(groups: Sequence[Group], memrefs: MemRefs) -> bool:
    """Whether any of the groups reads an array that the last one writes."""
    written = {memref.buffer for write in groups[-1].writes for memref in memrefs[write.node]}
    operands = (x for group in groups for site in group.sites for x in site.node.inputs[site.node.op.bases :])
    return any(
        memref.buffer in written for x in operands for y in (x, behind_strides(x)) for memref in memrefs.get(y, ())
    )


def tiled_stage(group: Group, site: Occurrence, memrefs: MemRefs, part: Strips | Band | None = None) -> Stage:
    """The stage of a group whose product is at `site`. With a `part`, only what lies within its loops."""
    op, dtype = site.node.op, site.node.dtype
    assert isinstance(op, Product)
    tile_rows = (isinstance(part, Band) and part.tile_rows) or op.tile_rows
    panel, column, width, first = PanelLoops.of(site, not works_in_place([group], memrefs))
    any_row, sums = Axis.named("row", tile_rows), Buffer("row", "tile", dtype, tile_rows * width)
    repeated = first - first_column(panel.index, op.columns, width)
    total = expr.load(sums, (any_row.index * width + repeated + column.index) * dtype.itemsize)
    stores, index = _by_groups(lower(group, memrefs, given={site: total}), site.index, op.columns)
    operands = _operands(site.node, index, panel, memrefs)

    leading = [axis for axis in stores[0].axes if axis.name not in axes_in(index[-1])]
    if isinstance(part, Band):
        leading, stores = [*part.rows], moved(stores, part.positions, part.rows)
        operands = operands._replace(left=_load_at(operands.left, part.positions))
    if isinstance(part, Strips):
        outer, rows = [*part.outer], [part.rows]
    else:
        outer, rows = _outer_axes_and_rows(leading, operands, stores, tile_rows)
    count = dims.product(axis.extent for axis in rows)
    block, tile, first_row = _blocks(count, tile_rows, operands.stay_in_cache, part)
    groups = [axis for axis in outer if op.depth > 1 and axis.index == index[-2]]  # they share a block's pixels
    outer = [axis for axis in outer if axis not in groups]
    around = (*part.loops, *outer) if isinstance(part, Band) else (*outer, block, *groups, panel)
    row = replace(any_row, extent=trip_count(count, first_row, tile_rows))
    indices = unravelled(first_row + row.index, rows)
    indices |= dict.fromkeys(axes_in(index[-1]), first + column.index)

    stage = build_loop_nest(moved(stores, indices, (*around, tile, row, column)), part.loops if part else ())
    left = _load_at(operands.left, indices)
    depth, ahead = _coalesced(operands.depth, left), _prefetch(operands, tile, width)
    loop = next(each for each in statements(stage.body) if isinstance(each, ForLoop) and each.axis == tile)
    tiled = Microkernel(sums, depth, left, operands.right, row, tile_rows, column, width, ahead, op.encoding)
    loop.body.insert(0, tiled)
    return stage


def _load_at(load: Load, indices: Mapping[str, Dim]) -> Load:
    return replace(load, index=dims.substitute(load.index, indices))


def _by_groups(stores: list[Store], index: Index, columns: Dim) -> tuple[list[Store], Index]:
    """The stores and the product's index, with two loops in place of one that goes over the columns of all groups."""
    for joined in (axis for axis in stores[0].axes if axis.name in nonlinear_axes(index[-1])):
        group, column = Axis.named("group", joined.extent // columns), Axis.named("within", columns)
        nest = *(axis for axis in stores[0].axes if axis != joined), group, column
        stores = moved(stores, {joined.name: group.index * columns + column.index}, nest)
        return stores, (*index[:-2], group.index, column.index)
    return stores, index


def _operands(node: Node, index: Index, panel: Axis, memrefs: MemRefs) -> _Operands:
    op, (behind, seen) = node.op, rows_of(node, through_view=node.inputs[0] not in memrefs)
    assert isinstance(op, Product)
    source, panels, leading = memrefs[behind][0], memrefs[node.inputs[1]][0], index[:-1]
    depth = [Axis.named(f"k{n}", extent) for n, extent in enumerate(seen.shape[-op.depth :])]
    summed = [axis.index for axis in depth]
    if source.block:
        blocks, within = Axis.named("kb", depth[-1].extent // source.block.width), Axis.named("kw", source.block.width)
        depth[-1:], summed[-1] = (blocks, within), blocks.index * within.extent + within.index
    left = Domain({axis.name: axis.extent for axis in depth}).simplify(source.bytes_at(seen([*leading, *summed]))[0])

    assert panels.strides == StridedLayout.dense(panels.type).strides and not panels.block, "a tile reads dense panels"
    stack, panel_bytes = panels.type.shape[: -op.depth - 2], panels.strides[-op.depth - 2]
    summed = [0] * op.depth if op.encoding else summed  # words do not go in step with a row's elements
    right = Load(panels.buffer, panels.bytes_at([*broadcast_index(leading, stack), panel.index, *summed, 0])[0])
    # A stack of weights comes from memory, whereas one that a kernel has just packed is met a matrix at a time.
    nbytes = panels.type.nbytes if panels.buffer.kind == "constant" else panel_bytes * panel.extent
    stay_in_cache = isinstance(nbytes, int) and nbytes <= _CACHED_BYTES
    panel_rows = dims.product(panels.type.shape[-op.depth - 1 : -1])
    return _Operands(tuple(depth), Load(source.buffer, left), right, panel_rows, panel_bytes, stay_in_cache)


def _outer_axes_and_rows(
    axes: Sequence[Axis], operands: _Operands, stores: Sequence[Store], tile_rows: int
) -> tuple[list[Axis], list[Axis]]:
    """Tiles run across all axes that share their panels, or stop at the end of each line of a padded image.

    The first takes a division to find each row, and the second may leave a tile partly empty.
    """
    outer = [axis for axis in axes if axis.name in axes_in(operands.right.index)]
    rows, depth = [axis for axis in axes if axis not in outer], dims.product(axis.extent for axis in operands.depth)
    line = rows[-1].extent if len(rows) > 1 else None
    if operands.stay_in_cache and isinstance(line, int) and line >= tile_rows:
        indices = (operands.left.index, *(store.index for store in stores))
        has_gaps = not all(is_contiguous(index, rows[-2], rows[-1]) for index in indices)
        if has_gaps and dims.is_nonnegative(_DIVISION_COST * line - (-line % tile_rows) * depth):
            return outer + rows[:-1], rows[-1:]
    return outer, rows


def _blocks(
    rows: Dim, tile_rows: int, panels_stay_in_cache: bool, part: Strips | Band | None
) -> tuple[Axis, Axis, Dim]:
    """The loop over blocks, that over the tiles of one, and a tile's first row."""
    tiles = dims.ceil_divide(rows, tile_rows)
    each: Dim
    if isinstance(part, Band):
        tile = Axis.named("tile", tiles)
        return Axis.named("block", 1), tile, tile.index * tile_rows
    if part:
        assert part.height % tile_rows == 0, "a strip must be whole tiles"
        block, each = part.axis, part.height // tile_rows
    elif panels_stay_in_cache:
        block = Axis.named("block", tiles)
        return block, Axis.named("tile", 1), block.index * tile_rows
    else:
        block, each = even_blocks(tiles)
    tile = Axis.named("tile", trip_count(tiles, block.index * each, each))
    return block, tile, (block.index * each + tile.index) * tile_rows


def even_blocks(tiles: Dim) -> tuple[Axis, Dim]:
    """The loop over blocks, which are as even as can be, and the tiles in each but the last."""
    each = dims.ceil_divide(tiles, dims.ceil_divide(tiles, _TILES_IN_A_BLOCK))
    return Axis.named("block", dims.ceil_divide(tiles, each)), each


def _prefetch(operands: _Operands, tile: Axis, width: int) -> tuple[Dim, Dim] | None:
    """Where each tile prefetches its share of the next panel, and by what step, so that none is waited for."""
    if tile.extent == 1:
        return None
    tiles = dims.maximum(expr.at_first_iteration(tile.extent), 1)
    share = dims.ceil_divide(width * operands.right.buffer.dtype.itemsize, tiles)
    return operands.panel_bytes + tile.index * share * operands.panel_rows, share


def trip_count(total: Dim, start: Dim, longest: Dim) -> Dim:
    """The length of the piece of `total` that begins at `start`: only the last piece may be short."""
    return longest if dims.remainder(total, longest) == 0 else dims.minimum(longest, total - start)


def unravelled(flat: Dim, axes: Sequence[Axis]) -> dict[str, Dim]:
    """Each axis's index at a flat position. Where rows follow each other in memory, the divisions cancel."""
    shape = tuple(axis.extent for axis in axes)
    index = IndexMap.reshape(shape, (dims.product(shape),), operator.eq)([flat])
    return {axis.name: at for axis, at in zip(axes, index, strict=True)}


def moved(stores: list[Store], indices: Mapping[str, Dim], axes: tuple[Axis, ...]) -> list[Store]:
    """The stores in the loops `axes`, with `indices` in place of the axes that they had."""
    within_panel = Domain({axes[-1].name: axes[-1].extent})

    def at(index: Dim) -> Dim:
        return within_panel.simplify(dims.substitute(index, indices))

    def visit(each: Expr) -> Expr:
        form = replace(each.form, index=at(each.form.index)) if isinstance(each.form, Load | Position) else each.form
        return Expr(form, each.dtype, *each.operands)

    return [replace(store, axes=axes, index=at(store.index)) for store in expr.with_values(stores, visit)]


def _coalesced(depth: Sequence[Axis], left: Load) -> tuple[Axis, ...]:
    """The depth loops, with those merged that are contiguous, as the taps along a row of pixels are."""
    axes = [axis for axis in depth if axis.extent != 1] or [depth[-1]]
    joined = [axes[0]]
    for outer, inner in itertools.pairwise(axes):
        is_continued = is_contiguous(left.index, outer, inner)
        joined.append(Axis(inner.name, joined.pop().extent * inner.extent) if is_continued else inner)
    return tuple(joined)
