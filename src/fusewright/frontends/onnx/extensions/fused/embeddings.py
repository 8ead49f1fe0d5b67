"""Embeddings of tokens and of their positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.facts import INT32
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.attention import counting, look_up_rows, merge_heads, rotate_heads, split_heads
from fusewright.ops.nn.normalization import layer_norm
from fusewright.ops.tensor import Tensor, as_tensor


@extends("EmbedLayerNormalization")
class EmbedLayerNormalization(FusedOp):
    """BERT's first layer. It also gives the length of each sequence, which is 0 without a mask, and the plain sum."""

    takes, needs = range(1, 10), (2, 3, 5, 6)
    default_values: ClassVar[dict[str, Any]] = {"epsilon": 1e-12}

    def types(self, *inputs: Node) -> list[TensorType]:
        (batch, length), words = inputs[0].shape, inputs[2]
        embedded = TensorType(words.dtype, (batch, length, words.shape[1]))
        return [embedded, TensorType(INT32, (batch,)), embedded][: len(self.outputs)]

    def lower(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        tokens, segments, words, by_place, by_segment, gain, bias, mask, places = (
            optional(inputs, n) for n in range(9)
        )
        if tokens.ndim != 2 or (segments is None) != (by_segment is None):
            raise ValueError("its tokens need two axes, and segments need a table")
        shape, width = tokens.shape, words.shape[-1]

        def rows(table: Tensor, indices: Tensor) -> Tensor:
            return look_up_rows(s, s.toward(indices, shape), s.conform(table, (table.shape[0], width)))[0]

        if places is None and not s.is_at_least(by_place.shape[0], shape[1]):
            raise ValueError(f"it has embeddings for {s.shown(by_place.shape)[0]} positions, not {s.shown(shape)[1]}")
        of_places = s.toward(s.slice(by_place, 0, 0, shape[1]), (shape[1], width)) if places is None else None
        total = rows(words, tokens) + (rows(by_place, places) if of_places is None else of_places)
        total = total if segments is None else total + rows(by_segment, segments)
        lengths = s.expand(as_tensor(np.int32(0)), shape[:1]) if mask is None else (s.conform(mask, shape) == 1).sum(1)
        return layer_norm(s, total, gain, bias, (2,), self["epsilon"]).result, lengths, total


@extends("RotaryEmbedding")
class FusedRotaryEmbedding(FusedOp):
    """Unlike the standard's op, it takes its positions second, and they may be just the first of them."""

    takes = range(4, 5)

    @property
    def refusal(self) -> str | None:
        return "with is_packed_batching" if self["is_packed_batching"] else None

    def lower(self, s: LoweringContext, x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        heads = x
        if x.ndim != 4:
            heads = split_heads(s, x, self["num_heads"] or s.sizes.pin(x.shape[-1] // (2 * cosines.shape[-1])))
        half = (self["rotary_embedding_dim"] or heads.shape[3]) // 2
        if cosines.ndim != 2 or not s.is_at_least(cosines.shape[1], half):
            raise ValueError(f"a table of the shape {s.shown(cosines.shape)} does not fit {s.shown(heads.shape)}")
        cosines, sines = (s.slice(s.conform(each, cosines.shape), 1, 0, half) for each in (cosines, sines))
        places = places if places.ndim == 2 else s.reshape(places, ()) + counting(heads.shape[2])
        rotated = rotate_heads(s, heads, places, cosines, sines, bool(self["interleaved"]))
        return rotated if x.ndim == 4 else merge_heads(s, rotated)
