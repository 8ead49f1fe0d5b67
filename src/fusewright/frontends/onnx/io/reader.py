"""From an ONNX model to a graph."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import TypeProto

import fusewright.frontends.onnx.ops  # noqa: F401 (registers them)
from fusewright.errors import ModelError
from fusewright.frontends.onnx import extensions, facts, library
from fusewright.frontends.onnx.facts import Unranked, dtype_for, type_from
from fusewright.frontends.onnx.io import escapes
from fusewright.frontends.onnx.io.loading import MOST_AXES
from fusewright.frontends.onnx.io.model import LARGEST_INLINE, STANDARD_DOMAINS, Model, full_name
from fusewright.frontends.onnx.library import OLDEST_OPSET, fits_its_schema
from fusewright.frontends.onnx.nodes import ABSENT, Body, KeptWeight, Part, Placeholder, Weight, trimmed
from fusewright.frontends.onnx.operator import OPERATORS, Dialect, Extension, Foreign, Operator
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Constant, Node
from fusewright.ir.types import TensorType
from fusewright.symbolic.dims import Dim

_CONSTANT_DTYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@dataclass(frozen=True)
class Imported:
    """A model as a graph, with what it takes to write that back."""

    model: Model
    source: ir.Model
    dialect: Dialect
    graph: Graph
    names: tuple[str | None, ...]
    """The names of the graph's outputs: the model's, None for each unread foreign node, and those that are kept."""

    @functools.cached_property
    def places(self) -> dict[object, int]:
        """The order of the file's nodes, subgraphs' included."""
        return {node: place for place, node in enumerate(self.source.graph.all_nodes())}


def read(model: Model, keep: Collection[str] = (), trust_names: bool = False, custom: Collection[str] = ()) -> Imported:
    """The values that `keep` names stay as they are. With `trust_names`, extents that share a name are one extent.

    The ops that `custom` names are the user's to define, even if we know them as extensions.
    """
    opset = model.opset or library.NEWEST_OPSET
    if opset < OLDEST_OPSET:
        raise ModelError(
            f"the model has opset {opset}, and the oldest that can be read is {OLDEST_OPSET}: convert it with --opset"
        )
    if opset > library.NEWEST_OPSET:
        raise ModelError(f"the model has opset {opset}, and the onnx package knows {library.NEWEST_OPSET}: upgrade it")
    if model.proto.training_info:
        raise ModelError("the model has training information, whose weights are not constants: export it for inference")
    main = model.proto.graph
    annotated = (x.value for each in main.quantization_annotation for x in each.quant_parameter_tensor_names)
    keep = [*keep, *sorted({each.name for each in main.initializer}.intersection(annotated))]
    source, dialect = _deserialized(model), Dialect(opset)
    scope = _ReadScope(model, dialect, frozenset(keep), custom)
    declared = {each.name: each.type for each in main.input}
    # Before IR version 4, every weight is listed as an input. From then on, such a weight is only a default.
    inputs = [each for each in source.graph.inputs if model.proto.ir_version >= 4 or not each.is_initializer()]
    uses: Counter[str] = Counter()

    def extent_named(name: str) -> Dim:
        uses[name] += 1
        return facts.extent_named(name, 1 if trust_names else uses[name])

    graph = scope.read(source.graph, {each: type_from(declared[each.name or ""], extent_named) for each in inputs})

    named = {value.name: node for value, node in scope.nodes.items()}
    if missing := [name for name in keep if name not in named]:
        raise ModelError(f"there is no value named {missing[0]!r} in the main graph")
    names = [each.name for each in source.graph.outputs]
    kept = [name for name in dict.fromkeys(keep) if name not in names and named[name] not in graph.inputs]
    unread = [None] * (len(graph.outputs) - len(names))
    graph = replace(graph, outputs=(*graph.outputs, *(named[name] for name in kept)))
    return Imported(model, source, dialect, graph, (*names, *unread, *kept))


def _deserialized(model: Model) -> ir.Model:
    model = model.copy()
    escapes.escape(model)
    try:
        source = ir.serde.deserialize_model(model.proto)
    except Exception as error:  # it wraps the cause in errors of its own
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise ModelError(f"the model is not valid: {str(error).partition(chr(10))[0][:200]}") from None
    try:
        source.graph.sort()
    except ValueError:
        raise ModelError("the graph has a cycle: some node depends on its own output") from None
    return source


class _ReadScope:
    """Reads the main graph, or the bodies of one node, which share their placeholders for the outer values."""

    def __init__(
        self,
        model: Model,
        dialect: Dialect,
        keep: frozenset[str],
        custom: Collection[str],
        outer: _ReadScope | None = None,
    ) -> None:
        self._model, self._dialect, self._keep, self._custom, self._outer = model, dialect, keep, custom, outer
        self._is_foreign = False
        """In the body of a foreign op every node is foreign, so that it is written back as it was."""
        self._origins: dict[Node, Origin] = {}
        self.nodes: dict[ir.Value, Node] = {}
        self.captured: dict[Node, Node] = {}
        """For each value of the outer scope that is read, its placeholder here."""
        self._unread: list[Node] = []

    def read(self, graph: ir.Graph, inputs: dict[ir.Value, TensorType]) -> Graph:
        """Its last outputs are the foreign nodes that nothing reads."""
        if any(len(facts.shape_if_known(each) or ()) > MOST_AXES for each in inputs.values()):
            raise ModelError(f"an input has more than {MOST_AXES} axes")
        for value, of in inputs.items():
            self._define(value, Node(Placeholder(value.name or "", of)))
        for value in graph.initializers.values():
            if value not in inputs:
                self._define_constant(value)
        for node in graph:
            self._take(node)
        formals = tuple(self.nodes[value] for value in inputs)
        outputs, self._unread = (*map(self._node_for, graph.outputs), *self._unread), []
        return Graph(formals, outputs, origins=self._origins)

    def _define(self, value: ir.Value, node: Node) -> None:
        self.nodes[value] = node
        self._origins.setdefault(node, Origin(value=value))

    def _define_constant(self, value: ir.Value) -> None:
        assert value.const_value is not None
        tensor = ir.serde.serialize_tensor(value.const_value)
        op: Constant = Weight(tensor, self._model.blobs.of(tensor))
        of = op.infer()
        if of.dtype.kind != "O" and of.nbytes <= LARGEST_INLINE:  # type: ignore[operator]
            try:
                op = Constant(op.value)
            except ValueError:
                raise ModelError(f"the data of the tensor {value.name!r} does not fit its type and shape") from None
        self._define(value, Node(KeptWeight(op) if value.name in self._keep else op))

    def _node_for(self, value: ir.Value | None) -> Node:
        if value is None:
            return ABSENT
        if value in self.nodes:
            return self.nodes[value]
        if self._outer is None:
            raise ModelError(f"the graph reads {value.name!r}, which is no input, no initializer and no node's output")
        outer = self._outer._node_for(value)
        if outer not in self.captured:
            self.captured[outer] = Node(Placeholder(value.name or "", outer.type))
        return self.captured[outer]

    def _take(self, source: ir.Node) -> None:
        values, is_standard = list(source.outputs), self._is_standard(source)
        extension = None if is_standard or self._is_foreign else self._extension_for(source)
        while values and not values[-1].name and (extension or source.domain in STANDARD_DOMAINS):
            values.pop()
        tensor = _tensor_of_constant(source) if is_standard and source.op_type == "Constant" else None
        if tensor is not None:
            values[0].const_value = tensor
            self._define_constant(values[0])
            return
        operands = [self._node_for(each) for each in source.inputs]
        bodies, captured = self._read_bodies(source, operands, is_foreign=not is_standard)
        settings: dict[str, Any] = {
            "given": {name: each for name, each in source.attributes.items() if not _graphs_in(each)},
            "outputs": tuple(bool(each.name) for each in values),
            "bodies": bodies,
            "captures": len(captured),
            "source": source,
            "is_kept": any(each.name in self._keep for each in values),
        }
        if is_standard or extension:
            op = (extension or OPERATORS.get(source.op_type, Operator))(self._dialect, source.op_type, **settings)
            operands = operands if bodies else list(trimmed(operands))
        else:
            declared = tuple(map(_declared, values)) or (Unranked(),)
            op = Foreign(self._dialect, source.op_type, **settings, declared=declared)
        node = Node(op, *operands, *captured)
        for place, value in enumerate(values):
            self._define(value, node if len(values) == 1 else Node(Part(place), node))
        if isinstance(op, Foreign) and _is_unread(values):
            self._unread.append(node)  # it may be there for its effects

    def _is_standard(self, source: ir.Node) -> bool:
        """A standard body has no place for a foreign node that nothing reads, so its owner counts as foreign."""
        opset, bodies = self._dialect.opset, (body for each in source.attributes.values() for body in _graphs_in(each))
        inner = (node for body in bodies for node in body.all_nodes())
        unread = (node for node in inner if _is_unread(node.outputs))
        has_effects = any(not (fits_its_schema(node, opset) or self._extension_for(node)) for node in unread)
        return not (self._is_foreign or has_effects) and fits_its_schema(source, opset)

    def _extension_for(self, source: ir.Node) -> type[Extension] | None:
        domain = "" if source.domain in STANDARD_DOMAINS else source.domain
        if full_name(domain, source.op_type) in self._custom or not any(each.name for each in source.outputs):
            return None
        if not domain and self._dialect.has(source.op_type):
            return None
        kind = extensions.find(domain, source.op_type)
        return kind if kind and kind.fits(source) else None

    def _read_bodies(
        self, source: ir.Node, operands: Sequence[Node], is_foreign: bool
    ) -> tuple[tuple[Body, ...], list[Node]]:
        found = [(name, graph) for name, each in source.attributes.items() for graph in _graphs_in(each)]
        if not found:
            return (), []
        scope = _ReadScope(self._model, self._dialect, frozenset(), self._custom, self)
        scope._is_foreign = is_foreign
        graphs = [scope.read(graph, _formal_types(source, graph, operands)) for _, graph in found]
        whole = (replace(each, inputs=(*each.inputs, *scope.captured.values())) for each in graphs)
        return tuple(Body(name, new, old) for (name, old), new in zip(found, whole, strict=True)), list(scope.captured)


def _is_unread(values: Iterable[ir.Value]) -> bool:
    return not any(each.uses() or each.is_graph_output() for each in values)


def _graphs_in(attribute: ir.Attr) -> Iterable[ir.Graph]:
    if attribute.type == ir.AttributeType.GRAPH:
        return [attribute.value]
    return attribute.value if attribute.type == ir.AttributeType.GRAPHS else []


def _declared(value: ir.Value) -> TensorType:
    """Only the dtype and the rank: extents are often left over from the sizes at which a model was exported."""
    if value.type is None:
        return Unranked()
    if isinstance(value.type, ir.TensorType):
        dtype = dtype_for(value.type.dtype)
        return Unranked(dtype) if value.shape is None else TensorType(dtype, tuple(facts.fresh() for _ in value.shape))
    proto = TypeProto()
    ir.serde.serialize_type_into(proto, value.type)
    return type_from(proto, None)


def _formal_types(source: ir.Node, body: ir.Graph, operands: Sequence[Node]) -> dict[ir.Value, TensorType]:
    types = {value: _declared(value) for value in body.inputs if not value.is_initializer()}
    if source.op_type == "Loop":  # a rank that is not even the first iteration's is no promise
        for value, start in zip(body.inputs[2:], operands[2:], strict=False):
            stated = types[value]
            if facts.rank_if_known(stated) != facts.rank_if_known(start.type):
                types[value] = Unranked(start.dtype if stated.dtype == facts.UNKNOWN_DTYPE else stated.dtype)
    return types


def _tensor_of_constant(source: ir.Node) -> ir.TensorProtocol | None:
    if len(source.attributes) != 1:
        return None
    ((name, attribute),) = source.attributes.items()
    if name in _CONSTANT_DTYPES:
        return ir.tensor(np.array(attribute.value, _CONSTANT_DTYPES[name]))
    return attribute.value if name == "value" else None
