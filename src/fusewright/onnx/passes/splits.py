"""Slices that cut one value into all its parts become one Split."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Sequence

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.onnx.facts import INT64
from fusewright.onnx.operator import DOES_NOT_FIT, Dialect, Part
from fusewright.onnx.ops.moving import Slice, Split
from fusewright.onnx.weights import constant

SPLITTING = "merge_slices_into_split"


def split(make: Dialect, x: Node, axis: int, lengths: Sequence[int]) -> list[Node]:
    op = Split(make, "Split", outputs=(True,) * len(lengths))
    node = op.on(x, constant(lengths, INT64), axis=axis) if make.opset >= 13 else op.on(x, split=lengths, axis=axis)
    return [Node(Part(place), node) for place in range(len(lengths))] if len(lengths) > 1 else [node]


def merge_slices_into_split(graph: Graph, dialect: Dialect) -> Graph:
    by_start: dict[tuple[Node, int], dict[int, tuple[Node, int]]] = defaultdict(dict)
    for node in graph.nodes:
        if isinstance(node.op, Slice) and not node.op.is_kept and not node.inputs[0].is_constant:
            with contextlib.suppress(*DOES_NOT_FIT):
                ((axis, cut),) = node.op.cuts(*node.inputs).items()
                extent = node.inputs[0].shape[axis]
                is_fixed = all(isinstance(each, int) for each in (extent, *cut))
                if is_fixed and cut.step == 1 and (taken := range(extent)[cut.as_slice(extent)]):  # type: ignore[arg-type]
                    by_start[node.inputs[0], axis][taken.start] = node, len(taken)
    plans: dict[Node, tuple[int, list[int], int]] = {}
    for (x, axis), slices in by_start.items():
        parts, lengths = [], list[int]()
        while found := slices.get(sum(lengths)):
            parts.append(found[0])
            lengths.append(found[1])
        if len(parts) > 1 and sum(lengths) == x.shape[axis]:
            plans |= {node: (axis, lengths, place) for place, node in enumerate(parts)}
    made: dict[Hashable, list[Node]] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node not in plans:
            return None
        axis, lengths, place = plans[node]
        if (inputs[0], axis, *lengths) not in made:
            made[inputs[0], axis, *lengths] = split(dialect, inputs[0], axis, lengths)
        return made[inputs[0], axis, *lengths][place]

    return graph.rebuild(visit, dict.fromkeys(plans, SPLITTING)) if plans else graph
