"""Steps that have no kernel: control flow, ops whose result's shape depends on data, rare ops, and the user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.errors import Error, InputError
from fusewright.frontends.onnx import facts, library
from fusewright.frontends.onnx.interpreter import apply
from fusewright.frontends.onnx.io import model
from fusewright.frontends.onnx.operator import Foreign, Operator
from fusewright.frontends.onnx.ops.common import results_if_empty
from fusewright.frontends.onnx.session.weights import value_of
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.symbolic import dims

CustomOps: TypeAlias = Mapping[str, Callable[..., Any]]


class HostStep(NamedTuple):
    """A node that runs in Python, by its reference."""

    place: int
    label: str
    op: Operator
    type: TensorType
    operands: tuple[Node, ...]
    packed: Mapping[int, Node]
    """By their places, the operands that are weights held only for kernels. If need be, they are read again."""
    result: Node
    parts: Mapping[Node, int]
    """Of its result, with their places in it."""

    def run(self, operands: Sequence[Any], custom_ops: CustomOps, **options: Any) -> Any:
        op, packed = self.op, self.packed
        if isinstance(op, Foreign):
            return _run_custom(op, custom_ops[full_name(op)], operands)
        if not op.bodies and 0 in [x.size for x in operands if isinstance(x, np.ndarray)]:
            empties = results_if_empty(op, [_blank(packed[n]) if n in packed else x for n, x in enumerate(operands)])
            if empties is not None:
                return empties
        if packed:
            operands = [value_of(packed[n]) if n in packed else x for n, x in enumerate(operands)]
        try:
            return apply(op, self.type, operands, **options)
        except Error:
            raise
        except ValueError as error:
            if isinstance(error.__cause__, MemoryError):
                raise error.__cause__ from None
            raise InputError(f"{self.label} cannot run: {error}") from error


def full_name(op: Operator) -> str:
    return model.full_name(op.source.domain if op.source else "", op.op_type)


def unsupported(graph: Graph, custom_ops: CustomOps) -> Iterator[str]:
    """The ops that cannot be run at all, each as often as it occurs."""
    for op in (node.op for node in graph.nodes if isinstance(node.op, Operator)):
        if isinstance(op, Foreign):
            is_misused = "::" not in full_name(op) and library.schema_for(op.op_type, op.opset)
            if op.bodies or full_name(op) not in custom_ops:
                yield full_name(op) + (" (in a form that we do not know)" if is_misused else "")
        elif op.refusal:
            yield f"{full_name(op)} ({op.refusal})"
        elif not (op.has_kernel or type(op).evaluate is not Operator.evaluate or library.has_reference(op.op_type)):
            yield op.op_type
        for body in op.bodies:
            yield from unsupported(body.graph, custom_ops)


def _blank(weight: Node) -> Any:
    """With its shape and dtype, which are all that an empty result depends on."""
    return np.broadcast_to(np.zeros((), weight.dtype), dims.evaluate_all(weight.shape, {}))


def _run_custom(op: Foreign, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    made = function(*map(_read_only, operands), **op.attributes())
    results = made if isinstance(made, tuple) else (made,)
    if op.outputs and len(results) != len(op.outputs):
        raise Error(f"the custom op {full_name(op)} gave {len(results)} results for a node that has {len(op.outputs)}")
    results = tuple(each if each is None or isinstance(each, list) else np.array(each) for each in results)
    for result, declared in zip(results, op.declared if op.outputs else (), strict=False):
        shape = facts.shape_if_known(declared)
        fits = isinstance(result, np.ndarray) and result.dtype == declared.dtype and result.ndim == len(shape or ())
        if declared.dtype != facts.UNKNOWN_DTYPE and not (fits or (shape is None and result.dtype == declared.dtype)):
            found = f"{result.dtype}{list(result.shape)}" if isinstance(result, np.ndarray) else type(result).__name__
            wanted = str(declared.dtype) if shape is None else f"{declared.dtype} with {len(shape)} axes"
            raise Error(f"the custom op {full_name(op)} gave {found}, but the model declares {wanted}")
    return results if len(op.outputs) > 1 else results[0] if results else None


def _read_only(value: Any) -> Any:
    """A view that a host step cannot write to, since later steps may read the value too."""
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
