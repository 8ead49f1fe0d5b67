"""An LSTM with weights in bytes, which quantizes its input and, at each step, its state."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.extensions import MICROSOFT
from fusewright.frontends.onnx.operator import Extension, extends
from fusewright.frontends.onnx.ops.recurrent import Layer, LongShortTermMemory
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.nn.integer_products import dynamic_matmul, prepare_widened_matrix
from fusewright.ops.tensor import Tensor
from fusewright.symbolic.dims import Dim


@extends("DynamicQuantizeLSTM")
class DynamicQuantizeLSTM(Extension, LongShortTermMemory):
    """After the standard op's inputs come the scales and zero points of its two matrices, which are transposed."""

    domain = MICROSOFT
    takes, needs = range(3, 13), (8, 9, 10, 11)
    default_values: ClassVar[Mapping[str, Any]] = {"direction": "forward", "input_forget": 0}
    weights_with = (2, 9, 11)

    def types(self, *inputs: Node) -> list[TensorType]:
        steps, batch, _ = inputs[0].shape
        state = len(self.backwards), batch, inputs[2].shape[1]
        return [TensorType(inputs[0].dtype, each) for each in ((steps, *state), state, state)[: len(self.outputs)]]

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [facts.Unranked(inputs[0].dtype) for _ in self.outputs]

    def features(self, weights: Node) -> Dim:
        return weights.shape[1]

    def evaluate(self, *arrays: Any) -> Any:
        raise ValueError("it needs an input of floats, and weights that are not empty")

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        (recurrence, *zeros), count = others, len(self.backwards)
        features, size = weights.shape[1], weights.shape[-1] // self.gates
        matrices = (s.conform(x, (count, n, self.gates * size)) for x, n in ((weights, features), (recurrence, size)))
        pairs = [(x, self._by_direction(s, zero)) for x, zero in zip(matrices, zeros, strict=True)]
        first, *rest = (prepare_widened_matrix(s, x[n], zero[n]).tensor for n in range(count) for x, zero in pairs)
        return Prepared((count, self.gates * size, features), first, tuple(rest))

    def layers(self, s: LoweringContext, inputs: Sequence[Any]) -> Iterator[Layer]:
        """Each sequence's state has its own range. ONNX Runtime shares one among those that a thread is given."""
        scales = [self._by_direction(s, inputs[place]) for place in (8, 10)]
        for n, matrix in enumerate(self.matrices(inputs[1])):
            way, is_state = divmod(n, 2)
            yield functools.partial(dynamic_matmul, s, b=matrix, b_scale=scales[is_state][way], by_rows=bool(is_state))

    def _by_direction(self, s: LoweringContext, parameter: Tensor) -> Tensor:
        """Scales or zero points. Each direction has one, or one for each column."""
        return s.conform(parameter, (len(self.backwards), *parameter.shape[1:2]))
