"""The microkernel of a matrix product or a convolution: a tile of sums that stays in registers over the whole depth.

The sums go to a small buffer, and the epilogue is an ordinary loop over that, so anything can fuse and nothing competes
with the sums for registers. It is a function of its own, which all layers share: inlined, it would be compiled again
for each. While it sums, it prefetches its next rows, the lines of its epilogue and its share of the next panel.

Narrow factors go through the same loops. Only the step differs, which then takes several elements of each row.
"""

from __future__ import annotations

import functools
import operator
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir.types import DType
from fusewright.kernel.builder import BYTE, INT, POINTER, State, Value, lesser, mul_add
from fusewright.kernel.encodings import Blocks, Encoding, Halves
from fusewright.kernel.expr import Load, Store, at_first_iteration, axes_in, nonlinear_axes
from fusewright.kernel.loops import Microkernel
from fusewright.ops.elementwise import FromBfloat16
from fusewright.ops.products import TileShape, multiply_add
from fusewright.symbolic import dims
from fusewright.targets.common.parameters import Parameters
from fusewright.targets.cpu.codegen.llvm import Function, Module
from fusewright.targets.cpu.codegen.narrow_steps import NarrowStep
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.templates import LONGEST_SHALLOW, is_static
from fusewright.targets.cpu.codegen.vector_memory import CACHE_LINE, prefetch

_UNROLLED = 4
_BYTES_PER_PREFETCH = 2 * CACHE_LINE  # of a panel, which at least two tiles share
_BLOCK = 256  # terms that are summed in sequence, so that rounding errors grow no more than in BLAS


class _MicrokernelKey(NamedTuple):
    """All that a microkernel's code depends on."""

    dtype: DType
    panel_dtype: DType
    rows: int
    width: int
    loops: int
    is_unrolled: bool
    """If so, the innermost loop is contiguous and a multiple of `_UNROLLED` long."""
    prefetches: bool
    is_deep: bool
    """If so, the sums go to memory after each block of the innermost loop."""
    narrow: _NarrowKey | None
    widens_halves: bool = False


class _NarrowKey(NamedTuple):
    encoding: Encoding
    row_dtype: DType
    is_contiguous: bool


def tile_for(target: Processor, may_round: bool = False) -> TileShape:
    """Three quarters of the registers hold sums. The rest hold a row of the panel and a broadcast factor."""
    vectors = 4 if target.vector_registers >= 32 else 2
    rows, vector_bytes = 6 if target.has_fma else 4, target.vector_bits // 8
    narrow_rows, takes_grades = 6 if target.has_dot_products else 4, target.is_x86 and not target.has_dot_products
    rounds = may_round and target.gains_by_bfloat16
    return TileShape(rows, vectors * vector_bytes, vector_bytes, narrow_rows, takes_grades, not target.is_x86, rounds)


def call_microkernel(f: Function, parameters: Parameters, tile: Microkernel, axes: Mapping[str, Value]) -> None:
    """A last tile that is well short has a microkernel of its own. Any other repeats its last row.

    So has a single row of a matrix product, where any more arithmetic would take longer than reading the weights.
    """
    at_start = ChainMap(dict(axes), defaultdict(lambda: f.constant(0)))
    wanted, dtype = parameters.index(tile.rows.extent, axes), tile.sums.dtype
    panel, (distance, step) = parameters.address(tile.right, at_start), tile.ahead or (0, 0)
    ahead = f.advance(panel, parameters.index(distance, axes), BYTE), parameters.size(step, 0)
    loops = [(axis.extent, dims.coefficient(tile.left.index, axis.name)) for axis in tile.depth]
    is_unrolled = loops[-1][1] == dtype.itemsize and dims.remainder(loops[-1][0], _UNROLLED) == 0
    is_deep = not is_static(loops[-1][0]) or dims.constant_term(loops[-1][0]) > LONGEST_SHALLOW
    narrow, row_dtype = None, tile.left.buffer.dtype
    widens_halves = tile.encoding == Halves(are_paired=False)
    if tile.encoding and not widens_halves:
        narrow = _NarrowKey(tile.encoding, row_dtype, loops[-1][1] == row_dtype.itemsize)
        loops[-1], is_unrolled, is_deep = (loops[-1][0] // tile.encoding.row_step, loops[-1][1]), False, False
    numbers = [parameters.size(size, 0) for loop in loops for size in loop]

    def start_of(row: Value) -> Value:
        return parameters.address(tile.left, at_start.new_child({tile.rows.name: row}))

    is_fixed, first, last = isinstance(tile.rows.extent, int), start_of(f.constant(0)), wanted - 1
    later = [f.constant(row) if is_fixed else lesser(row, last) for row in range(1, tile.most_rows)]
    if tile.rows.name in nonlinear_axes(tile.left.index):
        starts = [first, *map(start_of, later)]
    else:
        stride = parameters.size(dims.coefficient(tile.left.index, tile.rows.name))
        starts = [first, *(f.advance(first, stride * row, BYTE) for row in later)]

    def call(rows: int) -> None:
        dtypes, form = (dtype, tile.right.buffer.dtype), (is_unrolled, tile.ahead is not None, is_deep)
        key = _MicrokernelKey(*dtypes, rows, tile.width, len(loops), *form, narrow, widens_halves)
        f.call_void(_define(f.module, key), parameters.start_of(tile.sums), panel, *ahead, *starts[:rows], *numbers)

    if isinstance(tile.rows.extent, int):
        call(tile.rows.extent)
        return
    short = 2 * tile.most_rows // 3
    with f.when(wanted > short):
        call(tile.most_rows)
    is_short = wanted <= short
    if narrow or (is_unrolled and len(loops) == 1):
        # A single row of floats is summed in another order, so it must have no fellows: equal rows give equal results.
        is_single = (wanted if narrow else parameters.size(at_first_iteration(tile.rows.extent), 0)) <= 1
        is_short &= ~is_single
        with f.when(is_single):
            call(1)
    with f.when(is_short):
        call(short)


def prefetch_for_epilogue(
    f: Function, parameters: Parameters, tile: Microkernel, touched: Sequence[Load | Store], axes: Mapping[str, Value]
) -> None:
    """Ask for the lines that the epilogue will touch, so that they arrive while the tile is summed."""
    contiguous = [
        each
        for each in touched
        if each.buffer.kind != "row"
        and tile.rows.name in axes_in(each.index)
        and tile.columns.name not in nonlinear_axes(each.index)
        and dims.coefficient(each.index, tile.columns.name) == each.buffer.dtype.itemsize
    ]
    with f.each(parameters.index(tile.rows.extent, axes)) as row:
        for each in contiguous:
            start = parameters.address(each, {**axes, tile.rows.name: row, tile.columns.name: f.constant(0)})
            for offset in range(0, tile.width * each.buffer.dtype.itemsize, CACHE_LINE):
                prefetch(f, f.advance(start, offset, BYTE), isinstance(each, Store))


def _define(module: Module, key: _MicrokernelKey) -> str:
    """It takes the sums, the panel, where to prefetch and by what step, the rows, and each loop's extent and stride."""
    narrow = (*key.narrow.encoding, *key.narrow[1:]) if key.narrow else ()
    name, rows = ".".join(map(str, ("tile", *key[:-2], *narrow))), key.rows
    if name not in module.definitions:
        with module.function(name, [*[POINTER] * 3, INT, *[POINTER] * rows, *[INT] * 2 * key.loops]) as f:
            sums, panel, ahead, step, *rest = f.parameters
            emitter = _MicrokernelEmitter(f, key, sums, step, panel, rest[rows::2])
            sums_in_memory = key.is_deep or (key.narrow and isinstance(key.narrow.encoding, Blocks))
            if sums_in_memory:
                emitter.store(emitter.zeros)
            _, _, *totals = emitter.sum(rest[rows:], rest[:rows], (panel, ahead, *emitter.zeros))
            if not sums_in_memory:
                emitter.store(totals)
    return name


class _MicrokernelEmitter(NamedTuple):
    """The loops carry the address in the panel, the address to prefetch, and the sums."""

    f: Function
    key: _MicrokernelKey
    sums: Value
    prefetch_step: Value
    panel: Value
    extents: Sequence[Value]

    @property
    def lanes(self) -> int:
        """Of each vector of sums. A row is one, unless its width is no power of two, which LLVM would make scalars."""
        return self.key.width & -self.key.width

    @property
    def zeros(self) -> list[Value]:
        """A single row's terms go to several sums in turn, or each would wait for the one before."""
        count = _UNROLLED if self.key.rows == 1 and self.key.is_unrolled else self.key.rows
        return [self.f.spread(self.f.constant(0, self.key.dtype), self.lanes)] * (count * self.key.width // self.lanes)

    def store(self, totals: Sequence[Value], adds: bool = False) -> None:
        f, dtype, count = self.f, self.key.dtype, self.key.rows * self.key.width // self.lanes
        for number in range(count):
            total = functools.reduce(operator.add, totals[number::count])
            place = f.advance(self.sums, number * self.lanes, dtype)
            f.store(place, total + f.load(place, dtype, self.lanes) if adds else total)

    def sum(self, loops: Sequence[Value], starts: Sequence[Value], state: State) -> State:
        f, (extent, stride, *inner) = self.f, loops
        if self.key.narrow and not inner:
            return self._sum_narrow(self.key.narrow, extent, stride, starts, state)
        steps = _UNROLLED if self.key.is_unrolled and not inner else 1
        stride = stride if steps == 1 else f.constant(self.key.dtype.itemsize)

        def iteration(index: Value, state: State) -> State:
            firsts = [f.advance(start, index * stride, BYTE) for start in starts]
            if steps > 1 and len(starts) > 1:
                self._prefetch_next_rows(starts, index)
            for step in range(steps):
                places = [f.advance(first, stride * step, BYTE) for first in firsts]
                state = self.sum(inner, places, state) if inner else self._add_products(places, state)
            return state

        def block(first: Value, places: State) -> State:
            stop = lesser(first + _BLOCK, extent)
            panel, ahead, *totals = f.count(first, stop, steps, iteration, (*places, *self.zeros))
            self.store(totals, adds=True)
            return panel, ahead

        if self.key.is_deep and not inner:
            return *f.count(f.constant(0), extent, _BLOCK, block, state[:2]), *state[2:]
        return f.count(f.constant(0), extent, steps, iteration, state)

    def _sum_narrow(self, key: _NarrowKey, count: Value, stride: Value, starts: Sequence[Value], state: State) -> State:
        """The innermost loop. Each block's sums are scaled into memory, which leaves the registers to the next."""
        f, form, dtype, width = self.f, key.encoding, self.key.dtype, self.key.width
        stride = f.constant(key.row_dtype.itemsize) if key.is_contiguous else stride

        def iteration(index: Value, state: State) -> State:
            (panel, ahead), totals = state[:2], state[2:]
            for _ in range(form.panel_step):
                ahead = self._prefetch_panel(ahead)
            places = [f.advance(start, index * (stride * form.row_step), BYTE) for start in starts]
            step = NarrowStep(f, places, key.row_dtype, stride, panel, width)
            if isinstance(form, Blocks):
                for row, (sums, scales) in enumerate(step.block_sums(form)):
                    place = f.advance(self.sums, row * width, dtype)
                    f.store(place, mul_add(sums, scales, f.load(place, dtype, width)))
            elif isinstance(form, Halves):
                totals = step.add_pairs(totals)
            else:
                totals = step.add_quads(form, totals, self._grade_at(panel) if form.is_graded else None)
            return f.advance(panel, form.panel_step * width, self.key.panel_dtype), ahead, *totals

        return f.count(f.constant(0), count, 1, iteration, state)

    def _grade_at(self, place: Value) -> Value:
        """Of the step that starts at this place in the panel."""
        step_bytes = 2 * self.key.width * self.key.panel_dtype.itemsize
        number = (place.bitcast(INT) - self.panel.bitcast(INT)) >> step_bytes.bit_length() - 1
        grades = self.f.advance(self.panel, functools.reduce(operator.mul, self.extents) * step_bytes, BYTE)
        return self.f.load(self.f.advance(grades, number, BYTE), BYTE)

    def _prefetch_panel(self, ahead: Value) -> Value:
        """This tile's share of one row of the next panel. Gives where the next share starts."""
        if not self.key.prefetches:
            return ahead
        f, count = self.f, -(-self.key.width * self.key.panel_dtype.itemsize // _BYTES_PER_PREFETCH)
        for part in range(count):
            prefetch(f, f.advance(ahead, self.prefetch_step * part >> (count.bit_length() - 1), BYTE))
        return f.advance(ahead, self.prefetch_step, BYTE)

    def _prefetch_next_rows(self, starts: Sequence[Value], index: Value) -> None:
        """Supposing that they follow these. So many short streams at once defeat the processor's own prefetcher."""
        f, step = self.f, self.key.rows * self.key.dtype.itemsize
        first = f.advance(starts[-1], starts[1].bitcast(INT) - starts[0].bitcast(INT), BYTE)
        for offset in range(0, _UNROLLED * step, CACHE_LINE):
            prefetch(f, f.advance(first, index * step + offset, BYTE))

    def _add_products(self, places: Sequence[Value], state: State) -> State:
        f, dtype, width = self.f, self.key.dtype, self.key.width
        panel, ahead, *sums = state
        ahead = self._prefetch_panel(ahead)
        columns = [self._columns(panel, first) for first in range(0, width, self.lanes)]
        pairs = ((factor, each) for factor in (f.load(place, dtype) for place in places) for each in columns)
        added = [multiply_add(*pair, total) for pair, total in zip(pairs, sums, strict=False)]
        return f.advance(panel, width, self.key.panel_dtype), ahead, *sums[len(added) :], *added

    def _columns(self, panel: Value, first: int) -> Value:
        f, dtype = self.f, self.key.panel_dtype
        stored = f.load(f.advance(panel, first, dtype) if first else panel, dtype, self.lanes)
        return FromBfloat16().emit(stored) if self.key.widens_halves else f.widen_half(stored).cast(self.key.dtype)
