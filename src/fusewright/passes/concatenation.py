"""Keeps an array that grows piece by piece, as by `np.append`, from becoming one deeply nested expression."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.joining import Concatenate, concatenate
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import behind_strides

_DEEPEST_FUSED = 4  # each level puts another clamp around every index below it


def flatten_concatenations(graph: Graph) -> Graph:
    """A concatenation that only another one reads, along the same axis, hands its parts to that one."""
    uses, wholes = graph.use_counts(), (node for node in graph.nodes if isinstance(node.op, Concatenate))
    absorbed = {part for whole in wholes for part in whole.inputs if part.op == whole.op and uses[part] == 1}
    parts_of: dict[Node, list[Node]] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, Concatenate):
            return None
        parts = [each for old, new in zip(node.inputs, inputs, strict=True) for each in parts_of.pop(old, [new])]
        if node in absorbed:
            parts_of[node] = parts
            return None
        return concatenate(*map(Tensor, parts), axis=node.op.axis).node if len(parts) > len(inputs) else None

    return graph.rebuild(visit) if absorbed else graph


def limit_nesting(graph: Graph) -> Graph:
    """Writes a concatenation to memory if it holds too many others, behind only elementwise work and strided views."""
    depths: dict[Node, int] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, Concatenate | Pointwise) or behind_strides(node) is not node:
            depths[node] = max((depths.get(each, 0) for each in node.inputs), default=0)
        if isinstance(node.op, Concatenate):
            depths[node] += 1
            if depths[node] > _DEEPEST_FUSED:
                return Node(replace(node.op, may_fuse=False), *inputs)
        return None

    may_be_deep = sum(isinstance(node.op, Concatenate) for node in graph.nodes) > _DEEPEST_FUSED
    return graph.rebuild(visit) if may_be_deep else graph
