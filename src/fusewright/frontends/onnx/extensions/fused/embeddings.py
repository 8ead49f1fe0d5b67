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
from fusewright.ir.types import DType, TensorType
from fusewright.ops.joining import take
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.attention import counting, look_up_rows, merge_heads, rotate_heads, split_heads
from fusewright.ops.nn.normalization import layer_norm
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import transpose
from fusewright.symbolic.dims import Dim


@extends("EmbedLayerNormalization")
class EmbedLayerNormalization(FusedOp):
    """BERT's first layer. It also gives the length of each sequence, which is 0 without a mask, and the plain sum."""

    takes = range(1, 10)
    needs: ClassVar[tuple[int, ...]] = (2, 3, 5, 6)
    default_values: ClassVar[dict[str, Any]] = {"epsilon": 1e-12}
    places_at: ClassVar[int | None] = 8

    def dtype(self, *inputs: Node) -> DType:
        return inputs[2].dtype

    def types(self, *inputs: Node) -> list[TensorType]:
        batch, length = inputs[0].shape
        embedded = TensorType(self.dtype(*inputs), (batch, length, inputs[2].shape[1]))
        return [embedded, TensorType(INT32, (batch,)), embedded][: len(self.outputs)]

    def lower(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        (tokens, segments, words, by_place, by_segment), mask = inputs[:5], optional(inputs, 7)
        places = None if self.places_at is None else optional(inputs, self.places_at)
        if tokens.ndim != 2 or (segments is None) != (by_segment is None):
            raise ValueError("its tokens need two axes, and segments need a table")
        shape, width = tokens.shape, words.shape[-1]

        def rows(place: int, indices: Tensor) -> Tensor:
            table = s.conform(inputs[place], (inputs[place].shape[0], width))
            return self.as_floats(s, look_up_rows(s, s.toward(indices, shape), table)[0], place, inputs)

        if places is not None:
            of_places = rows(3, places)
        elif s.is_at_least(by_place.shape[0], shape[1]):
            of_places = self.as_floats(s, s.toward(s.slice(by_place, 0, 0, shape[1]), (shape[1], width)), 3, inputs)
        else:
            raise ValueError(f"it has embeddings for {s.shown(by_place.shape)[0]} positions, not {s.shown(shape)[1]}")
        total = rows(2, tokens) + of_places
        total = total if segments is None else total + rows(4, segments)
        gain, bias = (self.as_floats(s, inputs[place], place, inputs) for place in (5, 6))
        lengths = s.expand(as_tensor(np.int32(0)), shape[:1]) if mask is None else (s.conform(mask, shape) == 1).sum(1)
        return layer_norm(s, total, gain, bias, (2,), self["epsilon"]).result, lengths, total

    def as_floats(self, s: LoweringContext, x: Tensor, place: int, inputs: Sequence[Any]) -> Tensor:
        """`x` is taken from the weights in this place, which a subclass may have quantized."""
        return x


@extends("RotaryEmbedding")
class FusedRotaryEmbedding(FusedOp):
    """Unlike the standard's op, it takes its positions second, and they may be just the first of them."""

    takes = range(4, 5)

    @property
    def gain(self) -> float | None:
        """ONNX Runtime ignores this op's `scale`."""
        return None

    def lower(self, s: LoweringContext, x: Tensor, places: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        heads = x
        if x.ndim != 4:
            heads = split_heads(s, x, self["num_heads"] or s.sizes.pin(x.shape[-1] // (2 * cosines.shape[-1])))
        half = (self["rotary_embedding_dim"] or heads.shape[3]) // 2
        cosines = s.conform(cosines, (*cosines.shape[:1], half))
        places = self.places(s, places, heads.shape[2], half)
        rotated = rotate_heads(s, heads, places, cosines, sines, bool(self["interleaved"]), self.gain)
        return rotated if x.ndim == 4 else merge_heads(s, rotated)

    def places(self, s: LoweringContext, given: Tensor, length: Dim, pairs: Dim) -> Tensor:
        return given if given.ndim == 2 else s.reshape(given, ()) + counting(length)


@extends("MRotaryEmbedding")
class MultimodalRotaryEmbedding(FusedRotaryEmbedding):
    """A token has a position in time, in height and in width, and each rotates some of the pairs."""

    required = ("mrope_section",)

    @property
    def refusal(self) -> str | None:
        sections = self["mrope_section"]
        if len(sections) != 3 or min(sections) < 0 or self["mrope_layout"] not in (None, 0, 1):
            return "with other than three sections, or with an unknown mrope_layout"
        return None

    @property
    def gain(self) -> float | None:
        return None if self["scale"] in (None, 1) else float(self["scale"])

    def places(self, s: LoweringContext, given: Tensor, length: Dim, pairs: Dim) -> Tensor:
        sections = np.array(self["mrope_section"])
        if not s.is_equal(pairs, int(sections.sum())):
            raise ValueError(f"its sections {sections.tolist()} do not add up to {s.shown((pairs,))[0]} pairs")
        turn, stream = np.divmod(np.arange(sections.sum()), 3)
        streams = (
            np.where(turn < sections[stream], stream, 0) if self["mrope_layout"] else np.repeat(range(3), sections)
        )
        return take(transpose(s.conform(given, (3, *given.shape[1:3])), [1, 2, 0]), streams, axis=2)
