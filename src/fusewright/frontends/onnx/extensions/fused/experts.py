"""A mixture of experts: each token goes through the few feed-forward layers that a router scores highest."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from fusewright.frontends.onnx.extensions.fused.base import FusedOp
from fusewright.frontends.onnx.operator import extends
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate, take
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.activations import gelu, relu, softmax, swish
from fusewright.ops.nn.attention import as_stored, counting
from fusewright.ops.tensor import Numeric, Tensor, as_tensor
from fusewright.symbolic import dims

_ACTIVATIONS: dict[str, Any] = {"gelu": lambda x: gelu(x, "tanh"), "identity": lambda x: x, "relu": relu, "silu": swish}
_INTERLEAVED, _HALVES = 1, 2  # values of `swiglu_fusion`


@extends("MoE")
class MixtureOfExperts(FusedOp):
    """Each token reads its experts' weights where they lie, so the work does not grow with the number of experts."""

    takes, needs = range(3, 9), (4,)
    default_values: ClassVar[dict[str, Any]] = {
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
        "activation_type": "relu",
        "k": 1,
    }

    @property
    def refusal(self) -> str | None:
        activation, fusion = self["activation_type"], self["swiglu_fusion"]
        if not (fusion in (_INTERLEAVED, _HALVES) if activation == "swiglu" else activation in _ACTIVATIONS):
            return f"with the activation {activation} and a swiglu_fusion of {fusion or 0}"
        if self.is_given(6, 7):
            return "with a third matrix"
        return next(
            (f"with {name}" for name in ("use_sparse_mixer", "swiglu_limit_after_activation") if self[name]), None
        )

    def lower(
        self,
        s: LoweringContext,
        x: Tensor,
        scores: Tensor,
        up: Tensor,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        tokens = s.reshape(x, (dims.product(x.shape[:-1]), 1, x.shape[-1]))
        experts = up.shape[0]
        chosen, shares = self._routed(s, s.conform(scores, (tokens.shape[0], experts)))

        def layer(rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
            """Of the shape (tokens, choices, features)."""
            weights = s.conform(weights, (experts, weights.shape[1], rows.shape[2]))
            own = take(as_stored(weights), chosen, axis=0).astype(rows.dtype)
            result = (own * rows[:, :, None]).sum(3)
            return result if bias is None else result + take(s.conform(bias, weights.shape[:2]), chosen, axis=0)

        results = layer(self._activated(s, layer(tokens, up, up_bias)), down, down_bias)
        return s.reshape((results * shares[..., None]).sum(1), x.shape)

    def _routed(self, s: LoweringContext, scores: Tensor) -> tuple[Tensor, Tensor]:
        """For each token, its experts and their shares. As in ONNX Runtime, the later one wins a tie."""
        if self["k"] < 1 or not s.is_at_least(scores.shape[1], self["k"]):
            raise ValueError(f"it cannot choose {self['k']} of {s.shown(scores.shape)[1]} experts")
        left, numbers, choices, shares = softmax(scores, (1,)), counting(scores.shape[1]), [], []
        for _ in range(self["k"]):
            shares.append(left.max(1, keepdims=True))
            choices.append(where(left == shares[-1], numbers, 0).max(1, keepdims=True))
            left = where(numbers == choices[-1], -1, left)
        chosen, weights = (concatenate(*each, axis=1) for each in (choices, shares))
        return chosen, weights / weights.sum(1, keepdims=True) if self["normalize_routing_weights"] else weights

    def _activated(self, s: LoweringContext, x: Tensor) -> Numeric:
        if self["activation_type"] != "swiglu":
            return _ACTIVATIONS[self["activation_type"]](x)
        half, limit = x.shape[2] // 2, self["swiglu_limit"]
        step, second = (2, 1) if self["swiglu_fusion"] == _INTERLEAVED else (1, half)
        gate, linear = (s.slice(s.conform(x, (*x.shape[:2], 2 * half)), 2, start, half, step) for start in (0, second))
        if limit is not None:
            gate, linear = as_tensor(np.minimum(gate, limit)), linear.clip(-limit, limit)
        return swish(gate, self["activation_alpha"]) * (linear + self["activation_beta"])
