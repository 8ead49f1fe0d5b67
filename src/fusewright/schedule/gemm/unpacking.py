"""Products of floats with blocked weights, which have a stage for a few rows and another for many.

A tile that unpacks its weights in registers does so again for every few rows. So for many, a thread unpacks each panel
once, into a buffer of its own, which tiles of floats then read. Both stages are always in the plan, and the one that
does not suit a call has no iterations. So no count of rows needs new code.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusewright.kernel import expr
from fusewright.kernel.builder import Value
from fusewright.kernel.encodings import WORD_BYTES, Blocks
from fusewright.kernel.expr import Apply, Axis, Buffer, Expr, Load, Position, Store, axes_in
from fusewright.kernel.loops import Stage, Statement, loops_in, microkernels_in, nested
from fusewright.layouts.strides import flat_position
from fusewright.ops.narrow_products import NarrowProduct
from fusewright.schedule.fusion.groups import Group, Occurrence
from fusewright.schedule.gemm.products import Band, PanelLoops, even_blocks, tiled_stage, trip_count, unravelled
from fusewright.schedule.loops.code_motion import build_loop_nest
from fusewright.schedule.plan import MemRefs
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim

_FEWEST_ROWS = 24  # to pay for the unpacking
_FLOAT = np.dtype(np.float32)


def product_stages(group: Group, site: Occurrence, memrefs: MemRefs) -> list[Stage]:
    """Of a group whose product is at `site`. Any other kind of product has just one."""
    op = site.node.op
    if not (isinstance(op, NarrowProduct) and isinstance(op.encoding, Blocks) and not op.encoding.has_byte_rows):
        return [tiled_stage(group, site, memrefs)]
    has_many = dims.minimum(dims.product(op.leading) // _FEWEST_ROWS, 1)
    forms = (Axis.named("few", 1 - has_many), tiled_stage), (Axis.named("many", has_many), _unpacking_stage)
    return [Stage(nested([once], make(group, site, memrefs).body)) for once, make in forms if once.extent != 0]


def _unpacking_stage(group: Group, site: Occurrence, memrefs: MemRefs) -> Stage:
    op, (panel, _, width, _) = site.node.op, PanelLoops.of(site, may_repeat=False)
    assert isinstance(op, NarrowProduct) and isinstance(op.encoding, Blocks)
    axes = [axis for axis in group.nest if axis.name not in axes_in(site.index[-1])]
    count = dims.product(axis.extent for axis in axes)
    block, tiles = even_blocks(dims.ceil_divide(count, op.float_rows))
    top = block.index * tiles * op.float_rows
    line = Axis.named("line", trip_count(count, top, tiles * op.float_rows))
    band = Band((block, panel), (line,), unravelled(top + line.index, axes), op.float_rows)
    body = tiled_stage(group, site, memrefs, band).body

    (narrow,) = microkernels_in(body)
    floats = Buffer("row", "unpacked", _FLOAT, op.index_map.shape[-1] * width, is_strip=True)
    tile_loop = next(loop for loop in loops_in(body) if narrow in loop.body)
    tile_loop.body[0] = replace(narrow, right=Load(floats, 0), ahead=None, encoding=None)
    return Stage(nested(band.loops, _unpacking(narrow.right, floats, op.encoding, width, band.loops) + body))


def _unpacking(words: Load, floats: Buffer, form: Blocks, width: int, inside: tuple[Axis, ...]) -> list[Statement]:
    """The loops from a panel of words to one of floats."""
    shape = floats.length // (form.length * width), form.words, form.planes, WORD_BYTES, width
    step, word, plane, byte, column = axes = list(map(Axis.named, ("step", "word", "plane", "byte", "lane"), shape))

    def panel_row(number: Dim) -> Expr:
        place = (step.index * form.panel_step + number) * width + column.index
        return expr.load(words.buffer, words.index + place * WORD_BYTES)

    shift = Expr(Position(8 * byte.index + form.bits * plane.index), words.buffer.dtype)
    parameters = (panel_row(number) for number in range(form.words, form.panel_step))
    value = Expr(Apply(_Unpacked(form)), _FLOAT, panel_row(word.index), shift, *parameters)
    place = flat_position([axis.index for axis in axes], shape) * _FLOAT.itemsize
    return build_loop_nest([Store(floats, (*inside, *axes), place, value)], inside).body


class _Unpacked(NamedTuple):
    """The scalar op from a word, the place of a code in it, and its block's scale and any zero point."""

    form: Blocks
    name: str = "dequantize"
    cost: int = 5

    def emit(self, *operands: Value) -> Value:
        word, shift, scale, *own = operands
        zero = own[0].bitcast(_FLOAT) if self.form.zero is None else self.form.zero
        return (((word >> shift) & ((1 << self.form.bits) - 1)).cast(_FLOAT) - zero) * scale.bitcast(_FLOAT)
