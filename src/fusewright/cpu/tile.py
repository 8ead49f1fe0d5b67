"""Writes the heart of a matrix product or a convolution: a block of sums that stays in registers."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence

from fusewright.algebra import dims
from fusewright.cpu.llvm import BYTE, Function
from fusewright.cpu.parameters import Parameters
from fusewright.cpu.vector_memory import prefetch
from fusewright.kernel.builder import State, Value, lesser, mul_add
from fusewright.kernel.expr import Axis
from fusewright.kernel.loops import Tile

_UNROLLED = 4


def write_tile(f: Function, parameters: Parameters, tile: Tile, axes: Mapping[str, Value]) -> None:
    """A last tile that is well short has code of its own. Any other repeats its last row."""
    writer, short = _Writer(f, parameters, tile, axes), 2 * tile.most_rows // 3
    if isinstance(tile.rows.extent, int):
        writer.write(tile.rows.extent)
        return
    with f.when(writer.rows > short):
        writer.write(tile.most_rows)
    with f.when(writer.rows <= short):
        writer.write(short)


class _Writer:
    def __init__(self, f: Function, parameters: Parameters, tile: Tile, axes: Mapping[str, Value]) -> None:
        self._f, self._parameters, self._tile, self._dtype = f, parameters, tile, tile.sums.dtype
        self._axes = ChainMap(dict(axes), defaultdict(lambda: f.constant(0)))  # the depth is at its start
        self.rows = parameters.index(tile.rows.extent, axes)

    def write(self, rows: int) -> None:
        f, tile, parameters = self._f, self._tile, self._parameters
        numbers = (lesser(row, self.rows - 1) if row else f.constant(0) for row in range(rows))
        starts = [parameters.address(tile.left, self._axes.new_child({tile.rows.name: row})) for row in numbers]
        panel = parameters.address(tile.right, self._axes)
        ahead = f.advance(panel, parameters.index(tile.ahead[0], self._axes), BYTE) if tile.ahead else panel
        zero = f.spread(f.constant(0, self._dtype), tile.width)
        _, _, *sums = self._sum(tile.depth, starts, (panel, ahead, *[zero] * rows))
        for row, total in enumerate(sums):
            f.store(f.advance(parameters.start_of(tile.sums), row * tile.width, self._dtype), total)

    def _sum(self, depth: Sequence[Axis], starts: Sequence[Value], state: State) -> State:
        """The state is the place in the panel, the place to prefetch, and the sums."""
        f, (axis, *inner) = self._f, depth
        stride = self._parameters.size(dims.coefficient(self._tile.left.index, axis.name))
        steps = 1 if inner or dims.remainder(axis.extent, _UNROLLED) != 0 else _UNROLLED

        def turn(index: Value, state: State) -> State:
            firsts = [f.advance(start, index * stride, BYTE) for start in starts]
            for step in range(steps):
                places = [f.advance(first, stride * step, BYTE) for first in firsts]
                state = self._sum(inner, places, state) if inner else self._add_products(places, state)
            return state

        return f.count(f.constant(0), self._parameters.size(axis.extent, 0), steps, turn, state)

    def _add_products(self, places: Sequence[Value], state: State) -> State:
        f, tile, (panel, ahead, *sums) = self._f, self._tile, state
        if tile.ahead:
            prefetch(f, ahead)
            ahead = f.advance(ahead, self._parameters.size(tile.ahead[1], 0), BYTE)
        columns, factors = f.load(panel, self._dtype, tile.width), (f.load(place, self._dtype) for place in places)
        add = mul_add if columns.is_float else lambda a, b, c: a * b + c
        return f.advance(panel, tile.width, self._dtype), ahead, *map(add, factors, [columns] * len(sums), sums)
