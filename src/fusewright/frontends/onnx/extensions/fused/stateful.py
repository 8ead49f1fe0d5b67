"""The layers of hybrid decoders that have a state of a fixed size, where attention has a cache that grows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import extends
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.activations import softplus, swish
from fusewright.ops.nn.attention import merge_heads, split_heads
from fusewright.ops.nn.recurrence import linear_attention, scan, unrolled_scan
from fusewright.ops.products import sum_of_products
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.ops.transcendental import expit
from fusewright.ops.views import compose_view, transpose
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap

_RULES = ("linear", "gated", "delta", "gated_delta")
_ONLY_FOR_GPUS = ("state_window", "state_update_capacity", "state_length", "input_channel_offset", "input_channels")


def _state_or_zeros(s: LoweringContext, past: Tensor | None, like: Tensor, shape: Shape) -> Tensor:
    return s.expand(as_tensor(like.dtype.type(0)), shape) if past is None else s.conform(past, shape)


@extends("CausalConvWithState")
class CausalConvolution(FusedOp):
    """A short depthwise convolution along time. Its state is the last inputs."""

    takes = range(2, 5)
    default_values: ClassVar[dict[str, Any]] = {
        "activation": "none",
        "dilation": 1,
        "ndim": 1,
        "state_channels_last": -1,
    }

    @property
    def refusal(self) -> str | None:
        others = [name for name in ("ndim", "state_channels_last") if self[name] != self.defaults[name]]
        others += ["dilation"] * (self["dilation"] < 1) + [name for name in _ONLY_FOR_GPUS if self[name]]
        others += ["activation"] * (self["activation"] not in ("none", "silu", "swish"))
        return f"with the {others[0]} {self[others[0]]}" if others else None

    @property
    def _time_axis(self) -> int:
        return 1 if self["channels_last"] else 2

    def _state_shape(self, shape: Shape, filters: Shape) -> Shape:
        return *shape[: self._time_axis], (filters[2] - 1) * self["dilation"], *shape[self._time_axis + 1 :]

    def types(self, *inputs: Node) -> list[TensorType]:
        x, filters = inputs[:2]
        shapes = x.shape, self._state_shape(x.shape, filters.shape)
        return [TensorType(x.dtype, each) for each in shapes[: len(self.outputs)]]

    def lower(
        self, s: LoweringContext, x: Tensor, filters: Tensor, bias: Tensor | None = None, past: Tensor | None = None
    ) -> Sequence[Tensor]:
        time, channel, taps = self._time_axis, 3 - self._time_axis, s.sizes.pin(filters.shape[-1])
        rows = s.conform(x, x.shape[:3]) if time == 2 else s.reshape(x, (*x.shape[:2], filters.shape[0]))
        filters, length = s.conform(filters, (rows.shape[channel], 1, taps)), x.shape[time]
        kept, state = (self._state_shape(each.shape, filters.shape) for each in (rows, x))
        if taps > 1:
            rows = concatenate(s.reshape(_state_or_zeros(s, past, x, state), kept), rows, axis=time)
        windows = (s.slice(rows, time, tap * self["dilation"], length) for tap in range(taps))
        factors = (s.along(filters[:, 0, tap], rows, channel) for tap in range(taps))
        result = s.with_bias(sum_of_products(zip(windows, factors, strict=True)), bias, channel)
        result = result if self["activation"] == "none" else swish(result)
        return s.reshape(result, x.shape), s.reshape(s.slice(rows, time, length, kept[time]), state)


@extends("LinearAttentionGate")
class LinearAttentionGate(FusedOp):
    """The decays and the rates of a gated delta rule."""

    takes = range(3, 5)

    def types(self, *inputs: Node) -> list[TensorType]:
        return [TensorType(inputs[0].dtype, inputs[0].shape)] * len(self.outputs)

    def lower(
        self, s: LoweringContext, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None
    ) -> Sequence[Numeric]:
        decays = softplus(s.with_bias(a, bias, axis=-1)) * s.conform(scale, a.shape[-1:])
        if b is None and len(self.outputs) > 1:
            raise ValueError("its second output needs a fourth input")
        return [decays] if b is None else [decays, expit(s.conform(b, a.shape))]


@extends("LinearAttention")
class FusedLinearAttention(FusedOp):
    """There may be more heads of queries than of values, or fewer, and fewer of keys."""

    takes, required = range(3, 7), ("q_num_heads", "kv_num_heads")
    default_values: ClassVar[dict[str, Any]] = {"update_rule": "gated_delta"}

    @property
    def refusal(self) -> str | None:
        rule, (fewer, more) = self["update_rule"], sorted(map(self.__getitem__, self.required))
        if fewer < 1 or more % fewer:
            return "with heads that do not form groups"
        if (
            rule not in _RULES
            or ("gated" in rule and not self.is_given(4))
            or ("delta" in rule and not self.is_given(5))
        ):
            return f"with the update_rule {rule}, or without its operands"
        return "with a state_window" if self["state_window"] else None

    def types(self, *inputs: Node) -> list[TensorType]:
        (batch, length, width), heads, groups = inputs[0].shape, self["q_num_heads"], self["kv_num_heads"]
        size, past = inputs[2].shape[2] // groups, optional(inputs, 3) or inputs[0]
        result = TensorType(inputs[0].dtype, (batch, length, max(heads, groups) * size))
        return [result, TensorType(past.dtype, (batch, groups, width // heads, size))][: len(self.outputs)]

    def primitives(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        return self.lower(s, *inputs, scan=unrolled_scan)

    def lower(self, s: LoweringContext, *inputs: Any, scan: Callable[..., list[Tensor]] = scan) -> Sequence[Tensor]:
        query, key, value, past, decays, rates = (optional(inputs, place) for place in range(6))
        query = split_heads(s, query, self["q_num_heads"])
        (batch, heads, length, size), groups, rule = query.shape, self["kv_num_heads"], self["update_rule"]

        def by_time(x: Tensor, count: Dim) -> Tensor:
            """Each head is repeated, until there are so many."""
            x = s.conform(x, (batch, x.shape[1], length, x.shape[3]))
            if not s.sizes.guard_divides(x.shape[1], count):
                raise ValueError(f"{s.shown(x.shape)[1]} heads cannot serve {count}")
            repeats = count // x.shape[1]
            return transpose(compose_view(x, IndexMap.along(x.shape, 1, count, lambda at: at // repeats)), [2, 0, 1, 3])

        def per_head(x: Tensor, size: Dim) -> Tensor:
            x = by_time(split_heads(s, x, 1 if s.is_equal(x.shape[-1], 1) else groups), groups)
            return s.toward(x, (*x.shape[:3], size))

        heads = max(self["q_num_heads"], groups)
        queries = s.reshape(by_time(query, heads), (length, batch, groups, heads // groups, size))
        keys = by_time(split_heads(s, key, s.sizes.pin(key.shape[-1] // size)), groups)
        values = by_time(split_heads(s, value, groups), groups)
        start = _state_or_zeros(s, past, values, (batch, groups, size, values.shape[3]))
        gates = per_head(decays, size) if "gated" in rule else None, per_head(rates, 1) if "delta" in rule else None
        rows, state = linear_attention(
            s, queries, s.conform(keys, (*keys.shape[:3], size)), values, start, *gates, scan=scan
        )
        rows = s.reshape(rows, (length, batch, heads, values.shape[3])) * (self["scale"] or s.sizes.pin(size) ** -0.5)
        return merge_heads(s, transpose(rows, [1, 2, 0, 3])), state
