"""GroupQueryAttention, the attention of decoders that ONNX Runtime's model builder writes.

Each sequence of a batch has a length of its own, which is data. Its tokens lie at the start of its cache, which may
have room to spare. So kernels compute where the new tokens go, how they are rotated and what they see, and only the
longest length is a size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions.fused.attention import WithHeads, split_features
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import DType, TensorType
from fusewright.ops.comparison import where
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.memory import gather
from fusewright.ops.nn.attention import (
    append_to_cache,
    attend,
    cached_length,
    counting,
    rotate_heads,
    rows_from,
    split_heads,
    write_to_cache,
)
from fusewright.ops.nn.normalization import rms_norm
from fusewright.ops.nn.packed import bytes_for, middle, unpack
from fusewright.ops.nn.quantization import dequantize, quantize
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.index_map import IndexMap, positions

_AFTER_SOFTMAX = 2  # a value of `qk_output`
_CACHE_DTYPES: dict[int, DType] = {4: np.dtype(np.uint8), 8: np.dtype(np.int8)}  # by the bits of a number


class _GroupedOperands(NamedTuple):
    query: Tensor
    key: Tensor | None
    value: Tensor | None
    past_key: Tensor | None
    past_value: Tensor | None
    last_places: Tensor
    """Of each sequence, the position of its last token, new ones included."""
    total: Any
    """The longest length."""
    cosines: Tensor | None = None
    sines: Tensor | None = None
    places: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    key_scale: Tensor | None = None
    value_scale: Tensor | None = None
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    query_lengths: Tensor | None = None


class _Progress(NamedTuple):
    """How far a step takes each sequence."""

    starts: Numeric
    ends: Numeric
    longest: Dim
    is_even: bool = False
    """Whether the new rows of every sequence start at the end of the past, and end the cache."""


class _Extended(NamedTuple):
    """A cache after a step."""

    present: Tensor
    rows: Tensor
    """Those to attend to."""
    first: Numeric
    """For each sequence, the position of the first of them. None is for 0."""


@extends("GroupQueryAttention")
class GroupQueryAttention(WithHeads):
    takes, needs, sizes_at = range(1, 18), (5, 6), (6,)
    required = ("num_heads", "kv_num_heads")
    default_values: ClassVar[dict[str, Any]] = {
        "causal": 1,
        "local_window_size": -1,
        "qk_norm_epsilon": 1e-6,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
    }

    @property
    def refusal(self) -> str | None:
        window, is_windowed = self["local_window_size"], self["sliding_window_cache"]
        causes = {
            "with heads that do not form groups": self["kv_num_heads"] < 1 or self["num_heads"] % self["kv_num_heads"],
            "with a quantized cache, other than 4-bit or 8-bit integers with two scales": not self._has_known_cache,
            "with an empty window, or one that is not causal": window == 0 or (window > 0 and not self["causal"]),
            "with a sliding cache, and no window or no past": is_windowed and (window < 0 or not self.is_given(3)),
            "with a sliding cache, and its scores as an output": is_windowed and len(self.outputs) > 3,
            "that rotates without tables": self["do_rotary"] and not (self.is_given(7) and self.is_given(8)),
        }
        return super().refusal or next((cause for cause, applies in causes.items() if applies), None)

    @property
    def _has_known_cache(self) -> bool:
        is_quantized = [self[name] != "NONE" for name in ("k_quant_type", "v_quant_type")]
        if not self._bits:
            return not any(is_quantized)
        past = self.source.inputs[3] if self.source else None
        is_float = past and past.info and facts.is_float(facts.type_from(past.info.type, None).dtype)
        has_scales = self.is_given(12) and self.is_given(13)
        return self._bits in _CACHE_DTYPES and all(is_quantized) and has_scales and not is_float

    @property
    def _bits(self) -> int:
        """Of each number of a quantized cache, and otherwise 0."""
        return int(self["kv_cache_bit_width"] or 0)

    def _head_size(self, width: Dim, is_packed: bool) -> Dim:
        return width // (self["num_heads"] + 2 * self["kv_num_heads"] * is_packed)  # type: ignore[no-any-return]

    def types(self, *inputs: Node) -> list[TensorType]:
        (batch, queries, width), heads, past = inputs[0].shape, self["num_heads"], optional(inputs, 3)
        size, (given,) = self._head_size(width, optional(inputs, 1) is None), facts.contents(inputs[6]).flat
        total, before = facts.fresh() if given is None else given, 0 if past is None else past.shape[2]
        capacity = before if self["sliding_window_cache"] else facts.tamed(dims.maximum(total, before))
        dtype, stored = inputs[0].dtype, bytes_for(size, 4) if self._bits == 4 else size
        present = TensorType(_CACHE_DTYPES.get(self._bits, dtype), (batch, self["kv_num_heads"], capacity, stored))
        result, scores = (batch, queries, heads * size), (batch, heads, queries, total)
        types = [TensorType(dtype, result), present, present, TensorType(dtype, scores)]
        return types[: len(self.outputs)]

    def results(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        x = _GroupedOperands(*inputs)
        query, key, value = self._heads(s, x)
        progress = self._progress(s, x, query, key)
        places = progress.starts[:, None] + counting(query.shape[2])
        if self["do_rotary"]:
            query, key = (self._rotated(s, x, each, places, progress) for each in (query, key))

        present_key, keys, first = self._cached(s, x.past_key, key, x.key_scale, progress)
        present_value, values, _ = self._cached(s, x.past_value, value, x.value_scale, progress)
        key_places = counting(keys.shape[2]) + (0 if first is None else first[:, None, None, None])
        visible = self._visible(places[:, None, :, None], key_places, progress.ends[:, None, None, None])
        biases = [] if x.bias is None else [self._bias(s, x.bias, key_places, progress.longest)]
        is_smooth = x.sinks is None and self["smooth_softmax"] == 1
        sinks = as_tensor(np.zeros(self["num_heads"], query.dtype)) if is_smooth else x.sinks
        result, scores, weights = attend(s, query, keys, values, self["scale"], biases, visible, self["softcap"], sinks)
        shown = weights if self["qk_output"] == _AFTER_SOFTMAX else where(visible, scores, 0)
        return result, present_key, present_value, shown

    def _heads(self, s: LoweringContext, x: _GroupedOperands) -> tuple[Tensor, Tensor, Tensor]:
        counts = self["num_heads"], self["kv_num_heads"], self["kv_num_heads"]
        if (x.key is None) != (x.value is None) or (x.past_key is None) != (x.past_value is None):
            raise ValueError("keys and values must be given together")
        size = self._head_size(x.query.shape[-1], x.key is None)
        parts = [each for each in x[:3] if each is not None]
        parts = parts if len(parts) == 3 else split_features(s, x.query, [count * size for count in counts])
        query, key, value = (split_heads(s, each, count) for each, count in zip(parts, counts, strict=True))
        shape = query.shape[0], counts[1], 0 if 0 in key.shape else query.shape[2], size
        key, value = s.conform(key, shape), s.conform(value, shape)
        query, key = (
            each if gain is None else rms_norm(s, each, gain, (3,), self[name] or self["qk_norm_epsilon"])
            for each, gain, name in ((query, x.query_gain, "q_norm_epsilon"), (key, x.key_gain, "k_norm_epsilon"))
        )
        return query, key, value

    def _progress(self, s: LoweringContext, x: _GroupedOperands, query: Tensor, key: Tensor) -> _Progress:
        """Only in the first step may a sequence be shorter than the queries, unless each has a count of its own."""
        (batch, _, queries, _), (total,) = query.shape, facts.sizes_in(x.total)
        is_windowed, before = self["sliding_window_cache"], cached_length(x.past_key)
        if not s.is_at_least(total, 1 if is_windowed else queries):
            raise ValueError(f"its total_sequence_length is {s.shown((total,))[0]}, which is less than it has queries")
        last = s.reshape(x.last_places, (batch,)).astype(np.int64)
        if x.query_lengths is None:
            most = total if is_windowed else dims.minimum(total, before + key.shape[2])
            s.check_range("seqlens_k", last, dims.minimum(queries - 1, (total - queries) * queries), most - 1)
            is_appended = not is_windowed and key.shape[2] != 0 and s.is_equal(total, before + queries)
            starts, even = np.maximum(last + 1 - as_tensor(queries), 0), as_tensor(before).astype(np.int64)
            if is_appended and (before == 0 or s.assume((starts == even).all())):
                return _Progress(s.expand(even, (batch,)), last + 1, total, is_even=True)
            return _Progress(starts, last + 1, total)
        added = s.conform(x.query_lengths, (batch,))
        s.check_range("seqlens_k", last, 0, total - 1)
        s.check_range("query_seqlens", added, 0, queries)
        s.check_range("length of the past", last + 1 - added, 0, total if is_windowed else before)
        return _Progress(last + 1 - added, last + 1, total)

    def _rotated(
        self, s: LoweringContext, x: _GroupedOperands, heads: Tensor, places: Numeric, progress: _Progress
    ) -> Tensor:
        assert x.cosines is not None and x.sines is not None
        (batch, _, queries, _), longest = heads.shape, as_tensor(progress.longest)
        if queries == 0:
            return heads
        if x.places is None:
            places = np.minimum(places, longest - 1)  # padding may lie beyond the tables
        else:
            places = s.conform(x.places, (batch, queries))
            if x.query_lengths is None:  # in the first step, ONNX Runtime counts on from the very first
                places = where(longest == as_tensor(queries), places[0, 0] + counting(queries), places)
        return rotate_heads(s, heads, places, x.cosines, x.sines, bool(self["rotary_interleaved"]))

    def _cached(
        self, s: LoweringContext, past: Tensor | None, new: Tensor, scale: Tensor | None, progress: _Progress
    ) -> _Extended:
        """The new rows of a quantized cache are attended to as they are stored."""
        extend = self._slide if self["sliding_window_cache"] else self._grow
        if scale is None or not self._bits:
            return extend(s, past, new, progress)
        _, heads, _, size = new.shape
        scale = s.reshape(scale, () if s.is_equal(dims.product(scale.shape), 1) else (heads, 1, size))
        steps = where(scale == 0, 0, new / scale)
        if self._bits == 8:
            extended = extend(s, past, quantize(steps, None, _CACHE_DTYPES[8]), progress)
            return extended._replace(rows=dequantize(extended.rows, scale, None))
        nibbles = np.minimum(quantize(steps, middle(4), _CACHE_DTYPES[4]), 15)
        pairs = s.reshape(nibbles, (*new.shape[:3], size // 2, 2))
        extended = extend(s, past, pairs[..., 0] + pairs[..., 1] * 16, progress)
        return extended._replace(rows=dequantize(unpack(s, extended.rows, 4, size), scale, middle(4)))

    def _grow(self, s: LoweringContext, past: Tensor | None, new: Tensor, progress: _Progress) -> _Extended:
        """A layer that shares the keys of another has no new ones."""
        if progress.is_even:
            present = append_to_cache(s, past, new)
            return _Extended(present, present, None)
        kept = progress.ends if new.shape[2] == 0 else progress.starts
        present = write_to_cache(s, past, new, kept, s.greatest(progress.longest, cached_length(past)))
        return _Extended(present, s.slice(present, 2, 0, progress.longest), None)

    def _slide(self, s: LoweringContext, past: Tensor | None, new: Tensor, progress: _Progress) -> _Extended:
        """A cache that is full drops its oldest rows, as many at once as it has room for beside the window."""
        capacity, window = cached_length(past), self["local_window_size"]
        if new.shape[2] == 0 or not s.is_at_least(capacity, window):
            raise ValueError(f"a sliding cache needs new keys, and room for its window of {window}")
        stride = as_tensor(capacity - window + 1)
        before, after = (np.maximum(length - window, 0) // stride * stride for length in progress[:2])
        rows = write_to_cache(s, past, new, progress.starts - before, capacity + new.shape[2])
        return _Extended(rows_from(rows, after - before, capacity), rows, before)

    def _visible(self, query_places: Numeric, key_places: Numeric, ends: Numeric) -> Numeric:
        if not self["causal"]:
            return key_places < ends
        ends, window = np.minimum(query_places + 1, ends), self["local_window_size"]
        return key_places < ends if window < 0 else (key_places < ends) & (key_places >= ends - window)

    def _bias(self, s: LoweringContext, bias: Tensor, key_places: Tensor, total: Dim) -> Tensor:
        """It has a column for each position, whichever the cache still holds."""
        if bias.ndim != 4 or not s.is_at_least(bias.shape[3], total):
            raise ValueError(f"its attention_bias has the shape {s.shown(bias.shape)}")
        if not self["sliding_window_cache"]:
            return s.slice(bias, 3, 0, total)
        shape = key_places.shape[0], *bias.shape[1:3], key_places.shape[3]
        return gather(
            s.expand(bias, (*shape[:3], bias.shape[3])), IndexMap(shape, (*positions(shape)[:3], 0)), {3: key_places}
        )
