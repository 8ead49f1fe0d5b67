"""Attention, which projects its input itself, and MultiHeadAttention, which is given queries, keys and values."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared
from fusewright.ops.nn.attention import (
    Attended,
    append_to_cache,
    attend,
    cached_length,
    counting,
    rotary_embedding,
    split_heads,
)
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import transpose
from fusewright.symbolic.dims import Dim, Shape

_ROTARY_BASE = 10000.0


class WithHeads(FusedOp):
    """An attention of any kind. Its cache may be empty, as it is in a decoder's first step."""

    required: ClassVar[tuple[str, ...]] = ("num_heads",)
    takes_empty = True

    @property
    def refusal(self) -> str | None:
        return None if self["num_heads"] > 0 else "without heads"

    def lower(self, s: LoweringContext, *inputs: Any) -> Any:
        if 0 in inputs[0].shape:
            raise NotLowered
        return self.results(s, *inputs)

    def primitives(self, s: LoweringContext, *inputs: Any) -> Any:
        if 0 in inputs[0].shape:
            raise ValueError("it has a cache, but no queries")
        return super().primitives(s, *inputs)

    def results(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        """As `lower`, where there are queries."""
        raise NotImplementedError


def split_features(s: LoweringContext, x: Tensor, widths: Sequence[Dim]) -> list[Tensor]:
    """The parts of the last axis, as of a projection that packs queries, keys and values."""
    *starts, end = itertools.accumulate(widths, initial=0)
    x = s.conform(x, (*x.shape[:-1], end))
    return [s.slice(x, x.ndim - 1, start, width) for start, width in zip(starts, widths, strict=True)]


class MaskedAttention(WithHeads):
    """Hides a key by adding `mask_filter_value` to its score. So a query from which all are hidden sees them all."""

    default_values: ClassVar[dict[str, Any]] = {"mask_filter_value": -10000.0}

    def attend(
        self, s: LoweringContext, qkv: Sequence[Tensor], past: Dim, mask: Tensor | None, bias: Tensor | None
    ) -> Attended:
        """The keys and values start with those of the `past`."""
        query, key, value = qkv
        (batch, _, queries, _), keys = query.shape, key.shape[2]
        if 0 in key.shape:
            raise ValueError("it has no keys")
        number, masking = query.dtype.type, None
        if mask is not None and mask.shape[1:] != (1,):  # ONNX Runtime ignores a mask that treats all keys alike
            masking = where(
                _unmasked(s, mask, batch, past, queries, keys), number(0), number(self["mask_filter_value"])
            )
        if self["unidirectional"] and queries != 1:
            lowest = np.finfo(query.dtype).min
            masking = where(_causal(past, queries, keys), number(0) if masking is None else masking, lowest)
        biases = [each for each in (masking, bias) if each is not None]
        return attend(s, query, key, value, self["scale"], biases)


def _causal(past: Dim, queries: Dim, keys: Dim) -> Any:
    """If there are more new keys than queries, ONNX Runtime lets the last query see them all."""
    rows = counting(queries)[:, None]
    is_earlier = counting(keys) <= rows + as_tensor(past)
    return is_earlier if keys == past + queries else is_earlier | (rows == as_tensor(queries - 1))


def _unmasked(s: LoweringContext, mask: Tensor, batch: Dim, past: Dim, queries: Dim, keys: Dim) -> Any:
    """Bools that broadcast to the scores, from any of the forms that a mask may have."""
    if mask.ndim == 2:
        return s.conform(mask, (batch, keys))[:, None, None] > 0
    if mask.ndim == 3:
        return s.conform(mask, (batch, queries, keys))[:, None] > 0
    if mask.ndim == 4 and s.is_at_least(mask.shape[2], past + queries) and s.is_at_least(mask.shape[3], keys):
        return s.slice(s.slice(mask, 2, past, queries), 3, 0, keys) > 0  # it is for the longest sequence
    if mask.ndim == 1:  # the end of each sequence; then perhaps its start, or offsets that only GPUs use
        has_starts = s.sizes.guard_equal(mask.shape[0], 2 * batch)
        if has_starts or any(s.sizes.guard_equal(mask.shape[0], each) for each in (batch, 3 * batch + 2)):
            ends, starts = (s.slice(mask, 0, n * batch, batch)[:, None, None, None] for n in (0, int(has_starts)))
            at = counting(keys)
            return (at < ends) & (at >= starts) if has_starts else at < ends
    sizes = s.shown((batch, queries, keys))
    raise ValueError(f"a mask of the shape {s.shown(mask.shape)} does not fit the batch, queries and keys {sizes}")


@extends("Attention")
class SelfAttention(MaskedAttention):
    """One matrix gives the queries, keys and values. A subclass may project otherwise, and call `after_projection`."""

    takes = range(2, 8)
    weights_at = 1
    past_at: ClassVar[int] = 4

    @property
    def refusal(self) -> str | None:
        return "with past_present_share_buffer" if self["past_present_share_buffer"] else super().refusal

    def _widths(self, columns: Dim) -> Sequence[Dim]:
        return self["qkv_hidden_sizes"] or [columns // 3] * 3

    def types(self, *inputs: Node) -> list[TensorType]:
        (batch, length, _), (_, _, width), heads = inputs[0].shape, self._widths(inputs[1].shape[1]), self["num_heads"]
        past = optional(inputs, self.past_at)
        present = 2, batch, heads, length + (0 if past is None else past.shape[3]), width // heads
        return [TensorType(self.dtype(*inputs), x) for x in ((batch, length, width), present)][: len(self.outputs)]

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        if weights.ndim != 2:
            raise ValueError(f"its weights have the shape {s.shown(weights.shape)}")
        return prepare_matrix(weights, s.tile)

    def results(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        x, weights, bias, mask, past, attention_bias = (optional(inputs, place) for place in range(6))
        qkv = s.with_bias(matmul(s, x, weights), bias, axis=-1)
        return self.after_projection(s, qkv, mask, past, attention_bias)

    def after_projection(
        self, s: LoweringContext, qkv: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None = None
    ) -> Sequence[Tensor]:
        """The op's results. `qkv` has the projection's bias already, and `bias` is for the scores."""
        parts = split_features(s, qkv, self._widths(qkv.shape[-1]))
        query, key, value = (split_heads(s, each, self["num_heads"]) for each in parts)
        before = cached_length(past)
        if self["do_rotary"]:
            query, key = self._rotated(s, query, before), self._rotated(s, key, before)
        if past is not None and before != 0:
            past = s.conform(past, (2, *key.shape[:2], before, key.shape[3]))
            key, value = append_to_cache(s, past[0], key), append_to_cache(s, past[1], value)
        result = self.attend(s, (query, key, value), before, mask, bias).result
        return (
            [result] if len(self.outputs) == 1 else [result, concatenate(key[None], s.conform(value, key.shape)[None])]
        )

    def _rotated(self, s: LoweringContext, x: Tensor, past: Dim) -> Tensor:
        """As in GPT-NeoX."""
        width = self["rotary_embedding_dim"] or s.sizes.pin(x.shape[3])
        rates = (_ROTARY_BASE ** (-np.arange(0, width, 2) / width)).astype(x.dtype)
        angles = (counting(x.shape[2]) + as_tensor(past)).astype(x.dtype)[:, None] * rates
        return rotary_embedding(s, x, as_tensor(np.cos(angles)), as_tensor(np.sin(angles)), width)


@extends("MultiHeadAttention")
class MultiHeadAttention(MaskedAttention):
    """Its first three operands are sequences, or else keys and values come as heads, or some come packed in one."""

    takes = range(1, 11)

    @property
    def refusal(self) -> str | None:
        return "with a cache that is updated in place, for beam search" if self.is_given(8, 9) else super().refusal

    def types(self, *inputs: Node) -> list[TensorType]:
        (batch, queries, *_), heads, past = inputs[0].shape, self["num_heads"], optional(inputs, 6)
        key = optional(inputs, 1) or inputs[0]
        (keys, size), (_, value_size) = (self._length_and_size(x.shape) for x in (key, optional(inputs, 2) or key))
        keys += 0 if past is None else past.shape[2]
        presents = [(batch, heads, keys, each) for each in (size, value_size)]
        shapes = (batch, queries, heads * value_size), *presents, (batch, heads, queries, keys)
        return [TensorType(inputs[0].dtype, each) for each in shapes[: len(self.outputs)]]

    def _length_and_size(self, shape: Shape) -> tuple[Dim, Dim]:
        return shape[2 if len(shape) == 4 else 1], shape[-1] // (self["num_heads"] if len(shape) == 3 else 1)

    def results(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        query, key, value, bias, mask, attention_bias, past_key, past_value = (optional(inputs, n) for n in range(8))
        is_projected = key is not None and key.ndim == 4  # an earlier step has given those their bias
        qkv = [x for each in (query, key, value) if each is not None for x in self._as_heads(s, each)]
        if len(qkv) != 3 or (past_key is None) != (past_value is None):
            raise ValueError("it needs one each of queries, keys and values, and both caches or neither")
        if bias is not None:
            biases = split_features(s, bias, [x.shape[1] * x.shape[3] for x in qkv])
            for n in range(1 if is_projected else 3):
                qkv[n] += s.reshape(biases[n], (qkv[n].shape[1], 1, qkv[n].shape[3]))
        query, key, value = qkv[0], append_to_cache(s, past_key, qkv[1]), append_to_cache(s, past_value, qkv[2])
        result, scores, _ = self.attend(s, (query, key, value), cached_length(past_key), mask, attention_bias)
        return result, key, value, scores

    def _as_heads(self, s: LoweringContext, x: Tensor) -> list[Tensor]:
        """One tensor, or those that are packed in it."""
        heads = self["num_heads"]
        if x.ndim == 5:
            x = s.conform(x, (*x.shape[:2], heads, *x.shape[3:]))
            return [transpose(x[:, :, :, n], [0, 2, 1, 3]) for n in range(s.sizes.pin(x.shape[3]))]
        return [s.conform(x, (x.shape[0], heads, *x.shape[2:])) if x.ndim == 4 else split_heads(s, x, heads)]
