"""Base classes and helpers that several families of ops share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.nodes import ABSENT, types_around
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.node import Constant, Input, Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.calls import Check
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.products import WHOLE
from fusewright.ops.tensor import Tensor
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape
from fusewright.symbolic.sizes import Sizes

_EFFORT_OF_PAIR = 128


@defines("GroupedMatMul LinearAttention")
class Pairwise(Operator):
    """An op whose reference may visit each pair of elements of two tensors, which makes folding it costly."""

    def effort(self, node: Node) -> int:
        return super().effort(node) + _EFFORT_OF_PAIR * math.prod(sorted(map(facts.bulk, types_around(node)))[-2:])


class SameShape(Operator):
    is_quick = True

    def shape(self, *inputs: Node) -> Shape:
        return inputs[0].shape


def extents_in(vector: Node) -> Shape:
    return tuple(facts.fresh() if size is None else size for size in facts.contents(vector).flat)


class DefinedByLowering(Operator):
    """An op whose reference is its lowering, run by NumPy, so one definition serves kernels, folding and the host."""

    def primitives(self, s: LoweringContext, *inputs: Any) -> Any:
        """What `lower` gives. An op that may raise `NotLowered` gives it here for every case."""
        return self.lower(s, *self.with_weights_prepared(s, inputs))

    def evaluate(self, *arrays: Any) -> Any:
        if (empties := results_if_empty(self, arrays)) is not None:
            return empties
        operands, given = list(arrays), dict[Node, Array]()
        for place, array in enumerate(arrays):
            if array is not None and place not in (*self.sizes_at, *self.settings_at):
                wide = in_float32_or_wider(array)
                operands[place] = Tensor.of(Input(f"operand{place}", TensorType(wide.dtype, wide.shape)))
                given[operands[place].node] = wide
        context = LoweringContext(Sizes({}), WHOLE, [], f"the {self.op_type} node", ())
        made = self.primitives(context, *operands)
        for check in context.checks:
            _run_check(check, given)
        outputs = [each.node for each in ([made] if isinstance(made, Tensor) else made[: len(self.outputs)])]
        pairs = zip(_values(outputs, given), _result_types(self, arrays), strict=True)
        results = tuple(x if of.dtype == facts.UNKNOWN_DTYPE else x.astype(of.dtype) for x, of in pairs)
        return results if len(results) > 1 else results[0]


def in_float32_or_wider(x: Array) -> Array:
    """Runtimes round a narrow result once, however many steps its op has. Other kinds than floats stay as they are."""
    return x.astype(np.float32) if facts.is_float(x.dtype) and x.itemsize < 4 else x


def results_if_empty(op: Operator, operands: Sequence[Any]) -> Any:
    """None, unless no result has an element. References are seldom written with a batch of nothing in mind."""
    if not all(each is None or isinstance(each, np.ndarray) for each in operands):
        return None
    types = _result_types(op, operands)
    present = (of for of, is_present in zip(types, op.outputs, strict=True) if is_present)
    if not all(facts.static_size(each) == 0 and each.dtype != facts.UNKNOWN_DTYPE for each in present):
        return None
    results = tuple(
        np.empty(dims.evaluate_all(of.shape, {}), of.dtype) if is_present else None
        for of, is_present in zip(types, op.outputs, strict=True)
    )
    return results if len(results) > 1 else results[0]


def _run_check(check: Node, given: Mapping[Node, Array]) -> None:
    assert isinstance(check.op, Check)
    check.op.run(_values([each for each in check.inputs if not isinstance(each.op, Check)], given), ())


def _values(nodes: Sequence[Node], given: Mapping[Node, Array]) -> list[Array]:
    return interpret(Graph(tuple(given), tuple(nodes)), list(given.values()))


def _result_types(op: Operator, operands: Sequence[Array | None]) -> Sequence[TensorType]:
    inferred = op.infer(*map(_as_node, operands))
    return inferred.parts if isinstance(inferred, facts.Several) else [inferred]


def _as_node(array: Array | None) -> Node:
    if array is None:
        return ABSENT
    is_small = array.size <= facts.MOST_CONTENTS
    return Node(Constant(array) if is_small else Input("", TensorType(array.dtype, array.shape)))
