"""The loops of a kernel that holds a product: blocks of rows, panels of columns, and an epilogue for each tile.

Each tile is finished before the next is begun. A panel then stays in the second-level cache while the rows of a block
stream past it, at a few bytes in a cycle.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.algebra import dims
from fusewright.algebra.bounds import Domain
from fusewright.algebra.dims import Dim
from fusewright.algebra.index_map import broadcast_index
from fusewright.ir.node import Node
from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Buffer, Expr, Load, Position, Store, axes_in
from fusewright.kernel.loops import Loop, Stage, Tile, statements
from fusewright.ops.products import Product, first_column, rows_of
from fusewright.schedule.groups import Group, Site
from fusewright.schedule.layout import Home
from fusewright.schedule.lowering import lower
from fusewright.schedule.nesting import nest

_CACHED_BYTES = 128 << 10  # panels that are no larger in all stay in cache, whatever the order
_TILES_IN_A_BLOCK = 48


def tiled_stage(group: Group, site: Site, homes: Mapping[Node, Sequence[Home]]) -> Stage:
    op, dtype, width = site.node.op, site.node.dtype, site.node.inputs[1].shape[-1]
    assert isinstance(op, Product) and isinstance(width, int)
    behind, seen = rows_of(site.node, through_view=site.node.inputs[0] not in homes)
    source, panels = homes[behind][0], homes[site.node.inputs[1]][0]
    depth = [Axis.named(f"k{n}", extent) for n, extent in enumerate(seen.shape[-op.depth :])]
    *leading, column_index = site.index
    stack, summed = broadcast_index(leading, panels.type.shape[: -op.depth - 2]), [axis.index for axis in depth]
    if source.block:
        blocks, within = Axis.named("kb", depth[-1].extent // source.block.width), Axis.named("kw", source.block.width)
        depth[-1:], summed[-1] = (blocks, within), blocks.index * within.extent + within.index
    batch = [axis for axis in group.nest if axis.name in axes_in(*stack)]
    rows = [axis for axis in group.nest if axis not in batch and axis.name not in axes_in(column_index)]

    count, panel = dims.product(axis.extent for axis in rows), Axis.named("panel", panels.type.shape[-op.depth - 2])
    panel_bytes = panels.strides[-op.depth - 2]
    block, tile, first_row = _blocks(count, op.tile_rows, panel_bytes * panel.extent)
    row = Axis.named("row", _part(count, first_row, op.tile_rows))
    column = Axis.named("column", _part(op.columns, panel.index * width, width))
    indices = _unravelled(first_row + row.index, rows)
    indices |= dict.fromkeys(axes_in(column_index), panel.index * width + column.index)

    sums = Buffer("row", "tile", dtype, op.tile_rows * width)
    repeated = panel.index * width - first_column(panel.index, op.columns, width)
    total = expr.load(sums, (row.index * width + repeated + column.index) * dtype.itemsize)
    stores = _moved(lower(group, homes, given={site: total}), indices, (*batch, block, panel, tile, row, column))
    first = Domain({axis.name: axis.extent for axis in depth}).simplify(source.bytes_at(seen([*leading, *summed]))[0])
    left = Load(source.buffer, dims.substitute(first, indices))
    right = Load(panels.buffer, panels.bytes_at([*stack, panel.index, *summed, 0])[0])
    stage = nest(stores)
    loops = {each.axis: each for each in statements(stage.body) if isinstance(each, Loop)}
    # Each tile asks for its share of the next panel, which then never has to be waited for.
    share = dims.ceil_divide(width * panels.type.dtype.itemsize, expr.at_first_turn(tile.extent))
    ahead = (
        None if tile.extent == 1 else (panel_bytes + tile.index * share * dims.product(x.extent for x in depth), share)
    )
    loops[tile].body.insert(0, Tile(sums, _joined(depth, left), left, right, row, op.tile_rows, column, width, ahead))
    return stage


def _blocks(rows: Dim, tile_rows: int, panel_bytes: Dim) -> tuple[Axis, Axis, Dim]:
    """The loop over blocks, that over the tiles of one, and a tile's first row. Blocks are as even as can be."""
    tiles = dims.ceil_divide(rows, tile_rows)
    if isinstance(panel_bytes, int) and panel_bytes <= _CACHED_BYTES:
        block = Axis.named("block", tiles)
        return block, Axis.named("tile", 1), block.index * tile_rows
    each = dims.ceil_divide(tiles, dims.ceil_divide(tiles, _TILES_IN_A_BLOCK))
    block = Axis.named("block", dims.ceil_divide(tiles, each))
    tile = Axis.named("tile", _part(tiles, block.index * each, each))
    return block, tile, (block.index * each + tile.index) * tile_rows


def _part(total: Dim, start: Dim, longest: Dim) -> Dim:
    return longest if dims.remainder(total, longest) == 0 else dims.minimum(longest, total - start)


def _unravelled(flat: Dim, axes: Sequence[Axis]) -> dict[str, Dim]:
    """Where rows follow each other in memory, the divisions cancel."""
    indices, above = {}, 0
    for place, axis in enumerate(axes):
        here = flat // dims.product(inner.extent for inner in axes[place + 1 :])
        indices[axis.name], above = here - above * axis.extent, here  # type: ignore[assignment]
    return indices


def _moved(stores: list[Store], indices: Mapping[str, Dim], axes: tuple[Axis, ...]) -> list[Store]:
    within_panel = Domain({axes[-1].name: axes[-1].extent})

    def moved(index: Dim) -> Dim:
        return within_panel.simplify(dims.substitute(index, indices))

    def visit(each: Expr) -> Expr:
        form = replace(each.form, index=moved(each.form.index)) if isinstance(each.form, Load | Position) else each.form
        return Expr(form, each.dtype, *each.operands)

    return [replace(store, axes=axes, index=moved(store.index)) for store in expr.with_values(stores, visit)]


def _joined(depth: Sequence[Axis], left: Load) -> tuple[Axis, ...]:
    """An axis takes in those outside it that carry on where it ends, as the taps along a row of pixels do."""
    axes = [axis for axis in depth if axis.extent != 1] or [depth[-1]]
    joined = [axes[0]]
    for outer, inner in itertools.pairwise(axes):
        step, inner_step = (dims.coefficient(left.index, each.name) for each in (outer, inner))
        is_continued = step == inner_step * inner.extent
        joined.append(Axis(inner.name, joined.pop().extent * inner.extent) if is_continued else inner)
    return tuple(joined)
