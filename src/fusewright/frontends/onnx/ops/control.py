"""Ops that run subgraphs, and those on the sequences and optionals that such graphs pass around."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

import numpy as np
from onnx import TypeProto

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import INT64, Unranked, dtype_for
from fusewright.frontends.onnx.interpreter import interpret
from fusewright.frontends.onnx.nodes import Body, Placeholder, optional
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.slicing import Concat
from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, TensorType
from fusewright.symbolic.dims import Shape

RunBody: TypeAlias = Callable[[Graph, Sequence[Any]], list[Any]]


class Control(Operator):
    is_quick = only_moves = True  # the nodes of its bodies answer for themselves

    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def evaluate(self, *arrays: Any, run_body: RunBody = interpret) -> Any:
        count = len(arrays) - self.captures
        results = self.run(run_body, arrays[:count], arrays[count:])[: len(self.outputs)]
        return results[0] if len(results) == 1 else tuple(results)

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [Unranked()] * len(self.outputs)

    def detached(self) -> Operator:
        return replace(super().detached(), bodies=tuple(Body(x.attribute, _as_declared(x)) for x in self.bodies))

    def stacked(self, rows: Sequence[Any], place: int, axis: int = 0) -> Any:
        """What each iteration gave for an output of the body. With none, an extent that the file leaves open is 0."""
        if rows:
            return np.stack(rows, axis)
        of = _as_declared(self.bodies[0]).outputs[place].type
        if of.dtype == facts.UNKNOWN_DTYPE:
            raise ValueError("it ran no iteration, and the type of what one gives is not stated")
        shape, dtype = facts.shape_if_known(of) or (), of.dtype
        return np.moveaxis(np.empty((0, *(x if isinstance(x, int) else 0 for x in shape)), dtype), 0, axis)


@defines("If")
class If(Control):
    def number_of(self, is_true: bool) -> int:
        """The place of a branch among the bodies."""
        return next(number for number, each in enumerate(self.bodies) if (each.attribute == "then_branch") == is_true)

    def branch(self, is_true: bool) -> Graph:
        return self.bodies[self.number_of(is_true)].graph

    def types(self, *inputs: Node) -> list[TensorType]:
        pairs = zip(self.branch(True).outputs, self.branch(False).outputs, self.outputs, strict=True)
        return [_either(a.type, b.type) for a, b, _ in pairs]

    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        return run_body(self.branch(bool(operands[0].item())), captured)


@defines("Loop")
class OnnxLoop(Control):
    first_state: ClassVar[int] = 0
    """Its place among the outputs."""

    @property
    def scan_outputs(self) -> int:
        """How many of the node's outputs have a row for each iteration."""
        states = len(self.bodies[0].graph.inputs) - self.captures - 2
        return max(len(self.outputs) - self.first_state - states, 0)

    @property
    def never_stops_itself(self) -> bool:
        """Whether the body's condition is plainly true in every iteration."""
        body = self.bodies[0].graph
        flag = body.outputs[0]
        while flag.op.name == "Identity":
            (flag,) = flag.inputs
        return flag in body.inputs[1:2] or (flag.constant is not None and flag.constant.ravel().tolist() == [True])

    @property
    def shapes_of_counter_and_flag(self) -> list[tuple[int, ...]]:
        return [(1,) * (facts.rank_if_known(each.type) or 0) for each in self.bodies[0].graph.inputs[:2]]

    def types(self, *inputs: Node) -> list[TensorType]:
        starts, ends = self.operands(inputs)[2:], self.bodies[0].graph.outputs[1:]
        carried = [_either(start.type, end.type, keeps_extents=False) for start, end in zip(starts, ends, strict=False)]
        return [*carried, *(Unranked(each.dtype) for each in ends[len(starts) :])][
            : len(self.outputs) - self.first_state
        ]

    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        most, goes_on = optional(operands, 0), optional(operands, 1)
        iterations = itertools.count() if most is None else range(most.item())
        return self.iterate(run_body, iterations if goes_on is None or goes_on.item() else (), operands[2:], captured)[
            2
        ]

    def iterate(
        self, run_body: RunBody, iterations: Iterable[int], state: Sequence[Any], captured: Sequence[Any]
    ) -> tuple[int, Array, list[Any]]:
        """How many of the iterations ran, the last condition, and the state followed by the scan outputs."""
        body, rows = self.bodies[0].graph, []
        counter_shape, flag_shape = self.shapes_of_counter_and_flag
        flag = np.full(flag_shape, True)
        for iteration in iterations:
            if not flag.item():  # ONNX Runtime heeds the body even if the node has no condition
                break
            flag, *results = run_body(body, [np.full(counter_shape, iteration, np.int64), flag, *state, *captured])
            state = results[: len(state)]
            rows.append(results[len(state) :])
        places = range(1 + len(state), len(body.outputs))
        tables = (self.stacked([row[n] for row in rows], place) for n, place in enumerate(places))
        return len(rows), flag, [*state, *tables]


@defines("Scan")
class OnnxScan(Control):
    @property
    def refusal(self) -> str | None:
        return "in the batched form of opset 8" if self.opset < 9 else None

    def types(self, *inputs: Node) -> list[TensorType]:
        return [Unranked(each.dtype) for each in self.bodies[0].graph.outputs[: len(self.outputs)]]

    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        if self.opset < 9:
            raise ValueError("the batched Scan of opset 8 has no reference")
        body, count, rows = self.bodies[0].graph, len(operands) - self["num_scan_inputs"], []
        state = list(operands[:count])
        pairs = zip(operands[count:], self.ways("input"), strict=False)
        scanned = [np.moveaxis(x, axis, 0)[::step] for x, (axis, step) in pairs]
        for iteration in range(len(scanned[0])):
            results = run_body(body, [*state, *(each[iteration, ...] for each in scanned), *captured])
            state = results[:count]
            rows.append(results[count:])
        ways = zip(range(len(body.outputs) - count), self.ways("output"), strict=False)
        return [*state, *(self.stacked([row[n] for row in rows[::step]], count + n, axis) for n, (axis, step) in ways)]

    def ways(self, side: str) -> Iterator[tuple[int, int]]:
        """The axis and the step of each scanned input, or output."""
        axes, directions = (self[f"scan_{side}_{name}"] or itertools.repeat(0) for name in ("axes", "directions"))
        return ((axis, -1 if direction else 1) for axis, direction in zip(axes, directions, strict=False))


@defines("SequenceMap")
class SequenceMap(Control):
    def run(self, run_body: RunBody, operands: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        iterations = ([x[n] if isinstance(x, list) else x for x in operands] for n in range(len(operands[0])))
        rows = [run_body(self.bodies[0].graph, [*each, *captured]) for each in iterations]
        return [[row[n] for row in rows] for n in range(len(self.outputs))]


def _as_declared(body: Body) -> Graph:
    """Only the types of its inputs and outputs, with what the file states of them, which is otherwise not relied on."""
    graph = body.graph
    results = [each.type for each in graph.outputs]
    if body.source:
        stated = {
            node: Node(Placeholder(info.name, TensorType(node.dtype, _with_stated_extents(node.shape, info.type))))
            for node, info in zip(graph.inputs, body.source.proto.input, strict=False)
            if facts.shape_if_known(node.type) is not None
        }
        graph = graph.rebuild(lambda node, _: stated.get(node))
        results = [
            _as_stated(x.type, info.type) for x, info in zip(graph.outputs, body.source.proto.output, strict=False)
        ]
    inputs, outputs = (tuple(Node(Input("", x)) for x in each) for each in ([x.type for x in graph.inputs], results))
    return Graph(inputs, outputs)


def _as_stated(found: TensorType, stated: TypeProto) -> TensorType:
    code = facts.item_type(stated).tensor_type.elem_type
    return TensorType(
        dtype_for(code) if code else found.dtype, _with_stated_extents(facts.shape_if_known(found) or (), stated)
    )


def _with_stated_extents(shape: Shape, stated: TypeProto) -> Shape:
    if not stated.tensor_type.HasField("shape"):
        return shape
    extents = list(map(facts.fixed_extent, stated.tensor_type.shape.dim))
    others = shape if len(shape) == len(extents) else [facts.fresh() for _ in extents]
    return tuple(other if x is None else x for x, other in zip(extents, others, strict=True))


def _either(a: TensorType, b: TensorType, keeps_extents: bool = True) -> TensorType:
    one, other = facts.shape_if_known(a), facts.shape_if_known(b)
    if one is None or other is None or len(one) != len(other):
        return a if a == b else Unranked(a.dtype if a.dtype == b.dtype else facts.UNKNOWN_DTYPE)
    extents = (x if x == y and keeps_extents else facts.fresh() for x, y in zip(one, other, strict=True))
    return TensorType(a.dtype, tuple(extents))


# A sequence is a list, and an optional is its value or None. Loops use these ops in every iteration, where the
# library's references would take longer than the body's kernels.


def _inserted(items: list[Any], x: Array, place: Array | None = None) -> list[Any]:
    at = len(items) if place is None else place.item()
    if abs(at) > len(items):
        raise IndexError(f"a sequence of {len(items)} has no place {at}")
    return [*items[:at], x, *items[at:]]


def _erased(items: list[Any], place: Array | None = None) -> list[Any]:
    rest = list(items)
    del rest[-1 if place is None else place.item()]
    return rest


def _element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value


_REFERENCES: dict[str, Callable[..., Any]] = {
    "Optional": lambda value=None: value,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda value=None: np.array(value is not None),
    "SequenceAt": lambda items, place: items[place.item()],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceEmpty": list,
    "SequenceErase": _erased,
    "SequenceInsert": _inserted,
    "SequenceLength": lambda items: np.array(len(items), INT64),
}


@defines(" ".join(_REFERENCES))
class Container(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        return _REFERENCES[self.op_type](*arrays)


@defines("ConcatFromSequence")
class ConcatFromSequence(Operator):
    def evaluate(self, items: list[Array]) -> Any:
        if self["new_axis"]:
            return np.stack(items, self["axis"])
        return Concat(self.dialect, "Concat", self.given).evaluate(*items)
