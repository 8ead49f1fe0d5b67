"""The registry's ops, applied to the numbers of a nest. So NumPy's meaning is that of every other kernel."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests.values import Kind, Scalar, literal
from fusewright.ir.node import Input, Node
from fusewright.ir.types import TensorType
from fusewright.kernel import terms
from fusewright.kernel.terms import Term
from fusewright.ops.complex_numbers import Component, Pair
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import View
from fusewright.support.dag import postorder


def apply_op(op: str | Definition, *operands: Scalar, **attributes: Any) -> Scalar:
    """The operands are of NumPy's kinds."""
    inputs, result = _graph(
        OPS[op] if isinstance(op, str) else op, tuple(each.kind for each in operands), tuple(attributes.items())
    )
    return Scalar(
        result.dtype.type, _evaluated(result, {x: each.parts for x, each in zip(inputs, operands, strict=True)})
    )


def library(name: str, *operands: Term) -> Term:
    """A function of the C math library, which is what Python's own `math` and `**` call."""
    dtype = operands[0].dtype
    return terms.make("library", dtype, *operands, detail=name + "f" * (dtype == np.float32))


@functools.lru_cache(maxsize=1024)
def _graph(op: Definition, kinds: tuple[Kind, ...], attributes: tuple[tuple[str, Any], ...]) -> tuple[list[Node], Node]:
    inputs = [Node(Input(f"operand{place}", TensorType(np.dtype(kind), ()))) for place, kind in enumerate(kinds)]
    return inputs, as_tensor(op.build(*map(Tensor, inputs), **dict(attributes))).node


def _evaluated(result: Node, known: dict[Node, tuple[Term, ...]]) -> tuple[Term, ...]:
    for node in postorder([result], lambda each: () if each in known else each.inputs):
        if node in known:
            continue
        op, operands = node.op, [known[each] for each in node.inputs]
        if node.constant is not None and not node.shape and (number := literal(node.constant[()])):
            known[node] = number.parts
        elif isinstance(op, Pair):
            known[node] = operands[0] + operands[1]
        elif isinstance(op, Component):
            known[node] = (operands[0][op.place],)
        elif isinstance(op, View) and not node.shape:
            known[node] = operands[0]
        elif isinstance(op, Pointwise):
            known[node] = (terms.make("apply", node.dtype, *(term for (term,) in operands), detail=op),)
        elif (expansion := op.expand(*node.inputs)) is not None:
            known[node] = _evaluated(expansion, known)
        else:
            raise unsupported(f"{op.name} in a loop")
    return known[result]
