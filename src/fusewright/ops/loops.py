"""Loops: over whole arrays, over the elements of each position by itself, and along an axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from fusewright.ir.graph import Graph, Origin
from fusewright.ir.interpreter import interpret
from fusewright.ir.node import Input, Node, Op
from fusewright.ir.types import NO_ARRAY, Array, DType, TensorType
from fusewright.kernel.builder import State, Value
from fusewright.kernel.expr import Reducer, lift
from fusewright.ops.calls import Fence
from fusewright.ops.complex_numbers import by_parts
from fusewright.ops.elementwise import Elementwise, Pointwise
from fusewright.ops.memory import Empty, Result, overwrite
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import Coordinate, View
from fusewright.support.dag import postorder
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape


@immutable
class Loop(Op):
    """Runs `body` `trip_count` times on the node's inputs. Those that it writes are carried to the next iteration.

    Sizes in the graph may name `counter`, and other symbols that have a value for each iteration. No code is
    generated for the loop itself: a launch has the body's stages once for each iteration.
    """

    body: Graph = field(repr=False)
    trip_count: Dim
    counter: str
    varying: frozenset[str] = field(repr=False)
    has_reference = False

    @property
    def bases(self) -> int:
        return len(self.body.written)

    def infer(self, *inputs: Node) -> TensorType:
        if [node.type for node in inputs] != [node.type for node in self.body.inputs]:
            raise ValueError("a loop's inputs must have the types that its body takes")
        return NO_ARRAY

    def sizes(self) -> Shape:
        return self.trip_count, *(size for node in self.body.nodes for size in (*node.shape, *node.op.sizes()))

    def substitute(self, sizes: Mapping[str, Dim]) -> Loop:
        return replace(self, body=self.body.substitute(sizes), trip_count=dims.substitute(self.trip_count, sizes))


@immutable
class While(Loop):
    """Runs `body` for as long as the first carried value, a bool, is true. That may be never, which makes a branch.

    A launch has the body's stages only once, and jumps. So no size names `counter`, and `trip_count` is 1.
    """

    def evaluate(self, *arrays: Array) -> list[Array]:
        carried = list(arrays[: self.bases])
        while carried[0]:
            carried = interpret(self.body, [*carried, *arrays[self.bases :]])[: self.bases]
        return carried


class OpenLoop:
    """A loop whose body is being built. Closing it gives the `Loop` node."""

    def __init__(self, trip_count: Dim, counter: str, kind: type[Loop] = Loop) -> None:
        self.trip_count, self.counter, self.varying, self._kind = trip_count, counter, {counter}, kind
        self._starts: dict[Node, Node] = {}
        self._unchanged: dict[Node, Node] = {}

    def carry(self, start: Node) -> Node:
        """What stands for the value at the start of an iteration."""
        current = Node(Input(f"{self.counter}_carried{len(self._starts)}", start.type))
        self._starts[current] = start
        return current

    def read_inside(self, value: Node) -> Node:
        """What stands for a value from outside, if nothing that is computed from it may be hoisted."""
        current = Node(Input(f"{self.counter}_read{len(self._unchanged)}", value.type))
        self._unchanged[current] = value
        return current

    def wait_for(self, token: Node | None) -> Node:
        """What the body's first step that may raise must wait for. It keeps such steps from being hoisted."""
        current = Node(Input(f"{self.counter}_token", NO_ARRAY))
        self._unchanged[current] = token or Node(Fence(0))
        return current

    def close(self, endings: list[Node], token: Node | None, origins: Mapping[Node, Origin]) -> Node:
        """Whatever is computed alike in every iteration is left outside, and becomes a further input."""
        outputs = (*endings, *filter(None, [token]))
        moving = {*self._starts, *self._unchanged}
        for node in postorder(outputs, lambda node: node.inputs):
            if moving.intersection(node.inputs) or self.varying & dims.symbols(*node.shape, *node.op.sizes()):
                moving.add(node)

        def is_inside(node: Node) -> bool:
            return node in moving or node.constant is not None or isinstance(node.op, View | Coordinate | Empty)

        inputs, rebuilt = self._starts | self._unchanged, {}  # type: ignore[var-annotated]
        for node in postorder(outputs, lambda node: node.inputs if is_inside(node) else ()):
            if is_inside(node):
                rebuilt[node] = node.with_inputs(tuple(rebuilt[operand] for operand in node.inputs))
            else:
                rebuilt[node] = Node(Input(f"{self.counter}_held{len(inputs)}", node.type))
                inputs[rebuilt[node]] = node
        lines = {new: origins[old] for old, new in rebuilt.items() if old in origins}
        body = Graph(tuple(inputs), tuple(rebuilt[node] for node in outputs), tuple(range(len(endings))), lines)
        return Node(self._kind(body, self.trip_count, self.counter, frozenset(self.varying)), *inputs.values())


def while_loop(name: str, step: Callable[..., Sequence[Tensor]], *state: Tensor) -> list[Tensor]:
    """Applies `step` for as long as the first value, a bool, is true. No loop around it may have the same `name`."""
    loop = OpenLoop(1, name, While)
    current = [Tensor(loop.carry(each.node)) for each in state]
    node = loop.close([overwrite(x.node, y.node) for x, y in zip(current, step(*current), strict=True)], None, {})
    return [Tensor(Node(Result(place), node)) for place in range(len(state))]


def unrolled_loops(graph: Graph) -> Iterator[Loop]:
    """Those that are no `While`, at any depth."""
    for op in (node.op for node in graph.nodes if isinstance(node.op, Loop)):
        yield from () if isinstance(op, While) else (op,)
        yield from unrolled_loops(op.body)


def throughout(graph: Graph, run: Callable[[Graph], Graph]) -> Graph:
    """Run a pass on the body of each loop, innermost first, and then on the graph itself."""
    loops = [(node, node.op) for node in graph.nodes if isinstance(node.op, Loop)]
    changed = {x: replace(op, body=body) for x, op in loops if (body := throughout(op.body, run)) is not op.body}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return Node(changed[node], *inputs) if node in changed else None

    return run(graph.rebuild(visit) if changed else graph)


@immutable
class Iterate(Op):
    """One result of a loop whose body is all elementwise, so that each position can run in registers.

    The inputs are the starting states, and then what the body reads, with a first axis of extent `trip_count` or 1.
    """

    body: Graph = field(repr=False)
    """On scalars."""
    trip_count: Dim
    place: int
    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[self.place].type

    def sizes(self) -> Shape:
        return (self.trip_count,)

    def substitute(self, sizes: Mapping[str, Dim]) -> Iterate:
        return replace(self, trip_count=dims.substitute(self.trip_count, sizes))

    @property
    def reducer(self) -> Reducer:
        count, cost = len(self.body.outputs), sum(getattr(node.op, "cost", 0) for node in self.body.nodes)
        step = functools.partial(_run_body, self.body)
        return Reducer("iterate", (0,) * count, step, may_reorder=False, is_given_start=True, cost=cost, key=self.body)


def _run_body(body: Graph, state: State, item: State) -> State:
    values: dict[Node, Value] = dict(zip(body.inputs, (*state, *item[len(state) :]), strict=True))
    for node in body.nodes:
        if isinstance(node.op, Pointwise):
            values[node] = node.op.emit(*(values[operand] for operand in node.inputs))
        elif node.constant is not None:
            values[node] = state[0].builder.constant(node.constant.item(), node.dtype)
    return tuple(values[node] for node in body.outputs)


@immutable
class Scan(Op):
    """Cumulative results along an axis, in order and so with NumPy's very bits."""

    function: Callable[..., Any] = field(repr=False)
    combine: Elementwise = field(repr=False)
    axis: int

    @property
    def name(self) -> str:
        return self.function.__name__

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def evaluate(self, *arrays: Array) -> Any:
        return self.function(arrays[0], self.axis, arrays[0].dtype)

    def expand(self, *inputs: Node) -> Node | None:
        return inputs[0] if inputs[0].shape[self.axis] == 1 or 0 in inputs[0].shape else None

    def reducer(self, dtype: DType) -> Reducer:
        identity = 1 if self.combine.name == "multiply" else -0.0 if dtype.kind == "f" else 0
        # Parts of a product may overflow where the whole does not, and float16 is rounded too coarsely at each step.
        may_regroup = dtype.kind != "f" or (identity == 0 and dtype != np.float16)
        return Reducer(self.name, (identity,), lift(self.combine.emit), may_reorder=False, may_regroup=may_regroup)


def _declare_scan(function: Callable[..., Any], ufunc: np.ufunc) -> None:
    def build(x: Tensor, axis: int, dtype: Any = None) -> Any:
        x = x.astype(function(np.zeros(1, x.dtype), dtype=dtype).dtype)
        if x.dtype.kind == "c":
            return by_parts(lambda part: build(part, axis), x, only_if=ufunc is np.add)
        return Tensor.of(Scan(function, ufunc(x, x).node.op, axis % x.ndim), x)

    OPS.define(Definition(function.__name__, build, 1, function))


_declare_scan(np.cumsum, np.add)
_declare_scan(np.cumprod, np.multiply)
