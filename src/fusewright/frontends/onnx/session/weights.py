"""What is settled about a graph when it is loaded, whatever the sizes: its constants, its order, and liveness.

Each weight is read once, and is held only in the forms that its readers want.
"""

from __future__ import annotations

import bisect
import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from fusewright.frontends.onnx import facts, interpreter
from fusewright.frontends.onnx.nodes import ABSENT, Part, Placeholder, optional
from fusewright.frontends.onnx.operator import Operator, bodies_in, op_of
from fusewright.frontends.onnx.ops.control import If
from fusewright.frontends.onnx.ops.convolution import Conv
from fusewright.frontends.onnx.ops.creation import ShapeOf
from fusewright.frontends.onnx.ops.elementwise import OnnxCast
from fusewright.frontends.onnx.ops.indexing import OnnxGather
from fusewright.frontends.onnx.ops.quantization import Dequantize, Quantize
from fusewright.frontends.onnx.ops.views import Regrouping, Transpose
from fusewright.frontends.onnx.session.compaction import Compaction, compacted, compactions_for
from fusewright.frontends.onnx.session.slabs import Slabs
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.node import Constant, Node
from fusewright.ir.types import Array, DType, TensorType, is_compiled
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared
from fusewright.ops.products import Decoded, TileShape
from fusewright.ops.tensor import Tensor
from fusewright.support.threads import allowed_here, map_on_threads
from fusewright.symbolic.sizes import Sizes

_WORTH_THREADS = 1 << 22  # elements
_MOST_THREADS = 4  # each holds a few copies of a weight


def kernels_hold(dtype: DType) -> bool:
    return is_compiled(dtype) and dtype.kind != "c"


def widened(x: Any) -> Any:
    """Runtimes round a float16 result once, however many steps its op has."""
    return x.astype(np.float32) if isinstance(x, Tensor) and x.dtype == np.float16 else x


class Weights:
    """The weights of a model's graph and all its bodies, plain or packed for the target's `tile`."""

    def __init__(self, tile: TileShape, may_speculate: bool) -> None:
        self.tile, self._may_speculate = tile, may_speculate
        self.are_speculative = False
        """Whether any is prepared for a method that a run may find inaccurate."""
        self._plain: dict[Node, Array] = {}
        self._prepared: dict[Node, Node] = {}
        self._derived: dict[Node, Tensor] = {}
        self._slabs = Slabs()

    @property
    def held(self) -> list[Array]:
        stored = (each.inputs[0] if each.inputs else each for each in self._prepared.values())
        return [*self._plain.values(), *(each.op.evaluate() for each in stored)]

    def plain(self, weight: Node) -> Array:
        if weight not in self._plain:
            self._plain[weight] = np.asarray(value_of(weight), order="C").view()
            self._plain[weight].flags.writeable = False
        return self._plain[weight]

    def prepared(self, op: Operator, operands: Sequence[Node]) -> Prepared | None:
        """From its weights and those that go with them, which are all fixed. None if it has no kernel for such."""
        context = LoweringContext(Sizes({}), self.tile, [], op.op_type, (), self._may_speculate)
        try:
            with np.errstate(all="ignore"):
                tensors = [None if each is ABSENT else widened(self._as_tensor(each)) for each in operands]
                formulas = op.prepare(context, *tensors)  # type: ignore[arg-type]
                if context.checks:  # of a bad index among them, which a run reports
                    return None
                compactions = [] if formulas.encoding else compactions_for(operands[0], self.tile)
                first, *others = (Tensor(self._computed(x.node, compactions)) for x in formulas.tensors)
        except (NotLowered, ValueError, IndexError, ArithmeticError):
            return None
        self.are_speculative |= isinstance(op, Conv) and bool(others)
        return formulas._replace(tensor=first, others=tuple(others))

    def _as_tensor(self, weight: Node) -> Tensor:
        if weight.is_constant:
            return Tensor(weight)
        return self._derived.setdefault(weight, Tensor.of(_Derived(weight, self._plain)))

    def _computed(self, formula: Node, compactions: Sequence[Compaction]) -> Node:
        """A constant, or the widening of one."""
        if isinstance(formula.op, Decoded):
            return Node(formula.op, self._computed(formula.inputs[0], ()))
        if formula not in self._prepared:
            array, widening = compacted(interpret(Graph((), (formula,)), [])[0], compactions)
            stored = Node(Constant(self._slabs.copy_of(array), is_private=True))
            self._prepared.setdefault(formula, Node(widening, stored) if widening else stored)
        return self._prepared[formula]


class _Derived(Constant):
    """Computed whenever its value is wanted, so that only the prepared form stays in memory."""

    def __init__(self, weight: Node, at_hand: Mapping[Node, Array]) -> None:
        self.weight, self._at_hand, self._key = weight, at_hand, id(self)

    @property
    def value(self) -> Any:  # type: ignore[override]
        return value_of(self.weight, self._at_hand)

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(self.weight.dtype, self.weight.shape)


def value_of(weight: Node, at_hand: Mapping[Node, Array] = MappingProxyType({})) -> Any:
    """`at_hand` has weights that need not be read again, such as a table of embeddings that is a matrix too."""
    if weight.is_constant:
        return weight.op.evaluate()
    known = tuple(each for each in Graph((), (weight,)).nodes if each in at_hand)
    return interpreter.interpret(Graph(known, (weight,)), [at_hand[each] for each in known])[0]


class LoadedGraph:
    """A graph as a list of `steps`: its nodes in the order in which they run, without inputs and constants."""

    def __init__(self, graph: Graph, weights: Weights, names: Mapping[Node, str]) -> None:
        """`names` has those of its inputs that the user gives."""
        self.graph, self.weights, self.names = graph, weights, tuple(names.values())
        self.constants: dict[Node, Array | None] = {ABSENT: None}
        self._fixed = _fixed_nodes(graph)
        readers = [x for x in graph.nodes if isinstance(x.op, Operator) and x.op.weights_at is not None]
        readers.sort(key=_bulk_of_weights)
        tables = {x.inputs[0]: None for x in graph.nodes if isinstance(x.op, OnnxGather) and x.inputs[0].is_constant}
        jobs: list[Callable[[], Any]] = [partial(weights.plain, x) for x in tables]
        jobs += [partial(self._prepare, x) for x in readers[:-1]]
        is_heavy = sum(facts.bulk(x.type) for x in self._fixed) > _WORTH_THREADS
        found = map_on_threads(operator.call, jobs, min(allowed_here(), _MOST_THREADS) if is_heavy else 1)
        found += map(self._prepare, readers[-1:])  # another thread's heap would keep the largest one's temporaries
        self.prepared = {node: each for node, each in zip(readers, found[len(tables) :], strict=True) if each}
        """By the node that reads them."""
        self.steps = self._needed_steps(_in_order(graph))
        self.constants |= {node: weights.plain(node) for node in graph.outputs if node.is_constant}
        self.last_read = {operand: place for place, node in enumerate(self.steps) for operand in node.inputs}
        self.last_read |= dict.fromkeys(graph.outputs, len(self.steps))
        self._by_last_read = sorted(self.last_read, key=self.last_read.__getitem__)

        self.steering: set[Node] = set()
        """Values that decide shapes and settings, and those that they are computed from."""
        self.conditions = {node.inputs[0] for node in self.steps if isinstance(node.op, If)}
        """Bools that choose a branch, and those that they are computed from."""
        for node in reversed(self.steps):
            self.steering.update(_steering_inputs(node, node in self.steering))
            self.conditions.update(x for x in node.inputs if node in self.conditions and x.dtype == facts.BOOL)
        self.sources: dict[Node, tuple[str, ...]] = {node: (name,) for node, name in names.items()}
        """The model's inputs that each step's integers come from, so that the error for a bad index can name them."""
        for node in self.steps:
            read = [x for x in node.inputs if x.dtype.kind in "iu" or isinstance(node.op, OnnxCast)]
            origins = dict.fromkeys(name for x in read for name in self.sources.get(x, ()))
            self.sources[node] = () if isinstance(node.op, ShapeOf) else tuple(origins)
        self.bodies = {
            node: [LoadedGraph(_with_captured_constants(node, each.graph), weights, {}) for each in bodies_in(node)]
            for node in filter(bodies_in, self.steps)
        }

    def with_bodies(self) -> Iterator[LoadedGraph]:
        yield self
        for body in (each for bodies in self.bodies.values() for each in bodies):
            yield from body.with_bodies()

    def label(self, node: Node) -> str:
        """What an error calls it."""
        op, value = node.op, self.graph.origin(node).value
        name = getattr(getattr(op, "source", None), "name", None) or (value.name if value else "")
        return f"the {getattr(op, 'op_type', op.name)} node" + (f" {name!r}" if name else "")

    def dying_between(self, start: int, end: int) -> list[Node]:
        """The values whose last reader is one of these steps."""
        first, stop = (bisect.bisect_left(self._by_last_read, x, key=self.last_read.__getitem__) for x in (start, end))
        return self._by_last_read[first:stop]

    def _needed_steps(self, steps: list[Node]) -> list[Node]:
        """Without those that only widen weights, which is done here and now."""
        needed = set(self.graph.outputs)
        for node in reversed(steps):
            if node in needed and node not in self.constants:
                needed.update(self._take_constants(node))
        return [node for node in steps if node in needed and node not in self.constants]

    def _take_constants(self, node: Node) -> list[Node]:
        """Gives the inputs that are left for a run to find."""
        op = node.op
        if not isinstance(op, Operator):
            return list(node.inputs)
        packed = (op.weights_at, *op.weights_with) if node in self.prepared else ()
        for place, operand in enumerate(op.operands(node.inputs)):  # a body takes what it captures for itself
            if operand.is_constant and place not in packed:
                self.constants[operand] = self.weights.plain(operand)
        if isinstance(op, OnnxGather) and node.inputs[0] in self._fixed:  # or each run would widen all its rows
            with contextlib.suppress(ValueError):  # a run reports it
                self.constants[node.inputs[0]] = self.weights.plain(node.inputs[0])
        return [operand for place, operand in enumerate(node.inputs) if place not in packed]

    def _prepare(self, node: Node) -> Prepared | None:
        op = op_of(node)
        assert op.weights_at is not None
        operands = [optional(node.inputs, place) or ABSENT for place in (op.weights_at, *op.weights_with)]
        given = (each for each in operands if each is not ABSENT)
        is_ready = all(
            x in self._fixed and (op.widens_weights or kernels_hold(x.dtype)) and 0 not in x.shape for x in given
        )
        return self.weights.prepared(op, operands) if is_ready else None


def _bulk_of_weights(reader: Node) -> int:
    return facts.bulk((optional(reader.inputs, op_of(reader).weights_at or 0) or ABSENT).type)


def _with_captured_constants(owner: Node, body: Graph) -> Graph:
    """Inline the constants that a body captures, so that an outer scope's weights are packed once too."""
    pairs = zip(reversed(body.inputs), reversed(owner.inputs[len(owner.op.operands(owner.inputs)) :]), strict=False)
    constants = {inner: outer for inner, outer in pairs if outer.is_constant}
    return replace(body.rebuild(lambda node, _: constants.get(node)), inputs=body.inputs) if constants else body


def _fixed_nodes(graph: Graph) -> set[Node]:
    """Constants, and the forms of them that folding leaves alone so that a file stays small."""
    fixed: set[Node] = set()
    for node in graph.nodes:
        derives = isinstance(node.op, OnnxCast | Dequantize | Quantize | Regrouping | Transpose)
        is_derived = derives and facts.static_size(node.type) and all(x in fixed or x is ABSENT for x in node.inputs)
        if node.is_constant or is_derived:
            fixed.add(node)
    return fixed


def _in_order(graph: Graph) -> list[Node]:
    """The parts of a node come right after it, so that no step lies between."""
    parts = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Part):
            parts[node.inputs[0]].append(node)
    given = (Placeholder, Part)
    whole = (x for x in graph.nodes if not (x.is_constant or x is ABSENT or isinstance(x.op, given)))
    return [each for node in whole for each in (node, *parts[node])]


def _steering_inputs(node: Node, is_steering: bool) -> list[Node]:
    op = node.op
    places = (*op.sizes_at, *op.settings_at) if isinstance(op, Operator) else ()
    is_large = (facts.static_size(node.type) or 0) > facts.MOST_CONTENTS
    passes_on = is_steering and not is_large and not isinstance(op, ShapeOf)
    return [x for place, x in enumerate(node.inputs) if place in places or (passes_on and x.dtype.kind in "iub")]
