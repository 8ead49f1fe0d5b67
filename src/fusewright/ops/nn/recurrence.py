"""Layers that carry a state from each step of a sequence to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.joining import concatenate
from fusewright.ops.loops import OpenLoop
from fusewright.ops.lowering import LoweringContext, empty
from fusewright.ops.memory import Empty, Result, overwrite, update
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import view
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, positions


def scan(
    s: LoweringContext,
    rows: TensorType,
    starts: Sequence[Tensor],
    step: Callable[..., Sequence[Tensor]],
    is_backwards: bool = False,
) -> list[Tensor]:
    """A loop with an iteration for each of the `rows`. Gives those, and then the last state.

    `step(time, *state)` gives the row for that time, and then the next state.
    """
    steps, *shape = rows.shape
    loop = OpenLoop(steps, s.sizes.induction_variable(s.sizes.peek(steps), depth=0))
    time = steps - 1 - dims.symbol(loop.counter) if is_backwards else dims.symbol(loop.counter)
    written = Tensor(loop.carry(Node(Empty(rows))))
    state = [Tensor(loop.carry(each.node)) for each in starts]
    row, *following = step(time, *state)
    endings = [overwrite(old.node, new.node) for old, new in zip(state, following, strict=True)]
    node = loop.close([update(written, _row(time, tuple(shape)), row).node, *endings], None, {})
    return [Tensor(Node(Result(place), node)) for place in range(1 + len(state))]


def unrolled_scan(
    s: LoweringContext, rows: TensorType, starts: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """As `scan`, for a reference: NumPy's interpreter runs no loops."""
    written, state = [], list(starts)
    for time in range(s.sizes.pin(rows.shape[0])):
        row, *state = step(time, *state)
        written.append(row[None])
    return [concatenate(*written) if written else empty(rows.dtype, rows.shape), *state]


def row_at(x: Tensor, time: Dim) -> Tensor:
    return view(x, _row(time, x.shape[1:]))


def _row(time: Dim, shape: Shape) -> IndexMap:
    return IndexMap(shape, (time, *positions(shape)))


def linear_attention(
    s: LoweringContext,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    start: Tensor,
    decays: Tensor | None = None,
    rates: Tensor | None = None,
    scan: Callable[..., list[Tensor]] = scan,
) -> list[Tensor]:
    """Attention whose memory is a matrix for each head, from keys to values. Gives the results and the last memory.

    The operands have the shape (time, batch, heads, size), and the queries have an axis more, before the last, for
    those that share a head. `decays` are the logarithms of what each step keeps. With `rates` it follows the delta
    rule: a step writes only that share of what the memory gets wrong.
    """

    def step(time: Dim, memory: Tensor) -> Sequence[Tensor]:
        key, value = row_at(keys, time)[..., None], row_at(values, time)
        if decays is not None:
            memory = memory * np.exp(row_at(decays, time))[..., None]
        if rates is not None:
            value = (value - (key * memory).sum(2)) * row_at(rates, time)
        memory = memory + key * value[:, :, None]
        return (row_at(queries, time)[..., None] * memory[:, :, None]).sum(3), memory

    return scan(s, TensorType(values.dtype, (*queries.shape[:-1], values.shape[-1])), [start], step)
