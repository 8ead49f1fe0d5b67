"""Attention, and what goes with it: heads, caches of keys and values, and rotary embeddings.

Attention needs no op: the scheduler joins its two products, and the softmax between them, into one kernel.
Queries, keys and values have the shape (batch, heads, length, size of a head).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusewright.ops.comparison import where
from fusewright.ops.elementwise import Cast
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.memory import gather
from fusewright.ops.nn.activations import softmax
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import compose_view, coordinate, transpose
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, positions


def split_heads(s: LoweringContext, x: Tensor, heads: int) -> Tensor:
    """From (batch, length, features)."""
    if x.ndim != 3 or not s.sizes.guard_divides(heads, x.shape[2]):
        raise ValueError(f"the shape {s.shown(x.shape)} is not that of sequences with {heads} heads")
    return transpose(s.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def merge_heads(s: LoweringContext, x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return s.reshape(transpose(x, [0, 2, 1, 3]), (batch, length, heads * size))


def counting(length: Dim) -> Tensor:
    """0, 1, 2 and so on."""
    return coordinate((length,), lambda at: at)


class Attended(NamedTuple):
    result: Tensor
    """With its heads merged."""
    scores: Tensor
    """What the softmax takes, before anything is hidden. The shape is (batch, heads, queries, keys)."""
    weights: Tensor
    """What it gives."""


def attend(
    s: LoweringContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None = None,
    biases: Sequence[Tensor] = (),
    visible: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Attended:
    """Scaled dot-product attention. A group of neighbouring query heads may share one head of keys and values.

    The scores are scaled, by default with the root of a head's size, then capped, and then given the biases. Those
    broadcast to (batch, heads, queries, keys), as the bools of `visible` do. A head's sink is the score of one more
    key, which has no value.
    """
    (batch, heads, queries, size), (_, groups, keys, _) = query.shape, key.shape
    key, value = s.conform(key, (batch, groups, keys, size)), s.conform(value, (batch, groups, keys, value.shape[-1]))
    whole = batch, heads, queries, keys

    def grouped(x: Tensor) -> Tensor:
        """With an axis for the heads of a group, along which keys and values are only broadcast."""
        return s.reshape(x, (x.shape[0], *((1, 1) if x.shape[1] == 1 else (groups, heads // groups)), *x.shape[2:]))

    def beside_scores(x: Tensor) -> Tensor:
        return grouped(s.toward(x, whole)[(None,) * (4 - x.ndim)])

    scores = matmul(s, grouped(query), prepare_matrix(transpose(key, [0, 1, 3, 2])[:, :, None], s.tile))
    scores = scores * (scale or s.sizes.pin(size) ** -0.5)
    if softcap:
        scores = as_tensor(np.tanh(scores * (1 / softcap))) * softcap
    for bias in biases:
        scores = scores + beside_scores(bias)
    seen = scores if visible is None else where(beside_scores(visible), scores, -np.inf)
    if sinks is not None:
        sinks = beside_scores(s.conform(sinks, (heads,))[:, None, None])
    elif visible is not None and biases:  # a query whose bias hides all else gives zeros, and not NaN
        sinks = where(seen.max(4, keepdims=True) == -np.inf, scores.dtype.type(0), -np.inf)
    weights = softmax(seen, (4,), sinks)
    result = matmul(s, weights, prepare_matrix(value[:, :, None], s.tile))
    result = merge_heads(s, s.reshape(result, (batch, heads, queries, value.shape[-1])))
    return Attended(result, s.reshape(scores, whole), s.reshape(weights, whole))


def cached_length(past: Tensor | None) -> Dim:
    """The length of a cache, which may be empty or missing."""
    if past is not None and past.ndim < 4:
        raise ValueError(f"a cache has {past.ndim} axes")
    return 0 if past is None else past.shape[-2]


def append_to_cache(s: LoweringContext, past: Tensor | None, new: Tensor) -> Tensor:
    if past is None or cached_length(past) == 0:
        return new
    return concatenate(_like(s, past, new), new, axis=2)


def write_to_cache(s: LoweringContext, past: Tensor | None, new: Tensor, starts: Tensor, capacity: Dim) -> Tensor:
    """Each sequence keeps as many rows of the past as `starts` says. Its new rows follow, and then zeros."""
    at = counting(capacity)[:, None] - starts[:, None, None, None]
    result = as_tensor(new.dtype.type(0))
    if new.shape[2] != 0:
        result = where(at < as_tensor(new.shape[2]), rows_from(new, -starts, capacity), result)
    if past is None or (length := cached_length(past)) == 0:
        return s.expand(result, (*new.shape[:2], capacity, new.shape[3]))
    past = _like(s, past, new)
    stretched = compose_view(past, IndexMap.along(past.shape, 2, capacity, lambda row: dims.minimum(row, length - 1)))
    return where(at < 0, stretched, result)


def rows_from(x: Tensor, starts: Tensor, count: Dim) -> Tensor:
    """So many rows of each sequence, from its own start. One that lies outside is some other row."""
    shape = (*x.shape[:2], count, x.shape[3])
    batch, head, _, feature = positions(shape)
    places = counting(count)[:, None] + starts[:, None, None, None]
    return gather(x, IndexMap(shape, (batch, head, 0, feature)), {2: places})


def _like(s: LoweringContext, past: Tensor, new: Tensor) -> Tensor:
    if past.dtype != new.dtype:
        raise ValueError(f"a cache of {past.dtype} cannot take {new.dtype}")
    return s.conform(past, (*new.shape[:2], cached_length(past), new.shape[3]))


def rotary_embedding(
    s: LoweringContext, x: Tensor, cosines: Tensor, sines: Tensor, width: Dim | None = None, interleaved: bool = False
) -> Tensor:
    """Rotates pairs among the first `width` elements of the last axis, which by default are all.

    A pair is two neighbours if `interleaved`, and else one element from each half. The angles broadcast to the pairs.
    """
    axis, size = x.ndim - 1, x.shape[-1]
    width = width or size
    half = width // 2
    if not (s.is_equal(width, 2 * half) and s.is_at_least(size, width)):
        raise ValueError("the part of a head that it rotates must be even, and no longer than the head")
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (s.slice(x, axis, start, half, step) for start in (0, second))
    cos, sin = s.toward(cosines, a.shape), s.toward(sines, a.shape)
    halves = cos * a - sin * b, sin * a + cos * b
    pairs = concatenate(*(each[..., None] if interleaved else each for each in halves), axis=-1)
    result = s.reshape(pairs, (*x.shape[:-1], width))
    return result if s.is_equal(width, size) else concatenate(result, s.slice(x, axis, width, size - width), axis=axis)


def look_up_rows(s: LoweringContext, places: Tensor, *tables: Tensor, from_end: bool = False) -> list[Tensor]:
    """The rows at `places` of each of several matrices of one shape. The run raises if a place is out of range.

    With `from_end`, a negative place counts from the last row.
    """
    return _look_up(s, places[..., None], tables, from_end)


def _look_up(s: LoweringContext, places: Tensor, tables: Sequence[Tensor], from_end: bool) -> list[Tensor]:
    """The last axis of `places` broadcasts to the columns."""
    count, columns = tables[0].shape
    s.check_range("index", places, -count if from_end else 0, count - 1)
    shape = (*places.shape[:-1], columns)
    columns_only = IndexMap(shape, (0, positions(shape)[-1]))
    return [gather(as_stored(table), columns_only, {0: places}).astype(table.dtype) for table in tables]


def as_stored(table: Tensor) -> Tensor:
    """Before any cast, so that a run widens only those rows of a float16 table that it gathers."""
    return Tensor(table.node.inputs[0]) if isinstance(table.node.op, Cast) else table


def rotate_heads(
    s: LoweringContext,
    x: Tensor,
    places: Tensor,
    cosines: Tensor,
    sines: Tensor,
    interleaved: bool,
    gain: float | None = None,
) -> Tensor:
    """By tables that have a row for each place and a column for each pair.

    `places` broadcasts to (batch, length). With a third axis, each pair has a place of its own. A `gain` scales what
    is rotated.
    """
    if cosines.ndim != 2:
        raise ValueError(f"its table of cosines has the shape {s.shown(cosines.shape)}")
    shape = x.shape[0], x.shape[2], cosines.shape[1]
    places = s.toward(places if places.ndim == 3 else places[..., None], shape)
    rows = _look_up(s, places, (cosines, s.conform(sines, cosines.shape)), from_end=False)
    cos, sin = ((each if gain is None else each * gain)[..., None, :, :] for each in rows)
    return rotary_embedding(s, x, cos, sin, 2 * cosines.shape[1], interleaved)
