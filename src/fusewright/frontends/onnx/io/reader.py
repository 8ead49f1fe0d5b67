"""From an ONNX model to a graph."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

import fusewright.frontends.onnx.ops  # noqa: F401 (registers them)
from fusewright.errors import ModelError
from fusewright.frontends.onnx import extensions, facts, library
from fusewright.frontends.onnx.facts import Unranked, type_from
from fusewright.frontends.onnx.io.blobs import Blob
from fusewright.frontends.onnx.io.encoding import DTYPES, array_from
from fusewright.frontends.onnx.io.loading import MOST_AXES
from fusewright.frontends.onnx.io.model import LARGEST_INLINE, Model, full_name
from fusewright.frontends.onnx.io.source import SourceGraph, SourceNode, SourceValue, resolved
from fusewright.frontends.onnx.library import OLDEST_OPSET, fits_its_schema
from fusewright.frontends.onnx.nodes import ABSENT, Body, KeptWeight, Part, Placeholder, Weight, trimmed
from fusewright.frontends.onnx.operator import Dialect, Extension, Foreign, class_of
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Constant, Node
from fusewright.ir.types import TensorType
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim

_CONSTANT_DTYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@immutable
class Imported:
    """A model as a graph, with what it takes to write that back."""

    model: Model
    source: SourceGraph
    dialect: Dialect
    graph: Graph
    names: tuple[str | None, ...]
    """The names of the graph's outputs: the model's, None for each unread foreign node, and those that are kept."""

    @functools.cached_property
    def places(self) -> dict[object, int]:
        """The order of the file's nodes, subgraphs' included."""
        return {node: place for place, node in enumerate(self.source.all_nodes())}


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
    source = resolved(main, model.blobs)
    dialect = Dialect(opset, {each.domain: each.version for each in model.proto.opset_import})
    scope = _ReadScope(model, dialect, frozenset(keep), custom)
    # Before IR version 4, every weight is listed as an input. From then on, such a weight is only a default.
    inputs = source.inputs if model.proto.ir_version >= 4 else source.required_inputs
    declared = {each.name: each.type for each in main.input}
    uses: Counter[str] = Counter()

    def extent_named(name: str) -> Dim:
        uses[name] += 1
        return facts.extent_named(name, 1 if trust_names else uses[name])

    graph = scope.read(source, {each: type_from(declared[each.name], extent_named) for each in inputs})

    named = {value.name: node for value, node in scope.nodes.items()}
    if missing := [name for name in keep if name not in named]:
        raise ModelError(f"there is no value named {missing[0]!r} in the main graph")
    names = [each.name for each in source.outputs]
    kept = [name for name in dict.fromkeys(keep) if name not in names and named[name] not in graph.inputs]
    unread = [None] * (len(graph.outputs) - len(names))
    graph = replace(graph, outputs=(*graph.outputs, *(named[name] for name in kept)))
    return Imported(model, source, dialect, graph, (*names, *unread, *kept))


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
        self.nodes: dict[SourceValue, Node] = {}
        self.captured: dict[Node, Node] = {}
        """For each value of the outer scope that is read, its placeholder here."""
        self._unread: list[Node] = []

    def read(self, graph: SourceGraph, inputs: dict[SourceValue, TensorType]) -> Graph:
        """Its last outputs are the foreign nodes that nothing reads."""
        if any(len(facts.shape_if_known(each) or ()) > MOST_AXES for each in inputs.values()):
            raise ModelError(f"an input has more than {MOST_AXES} axes")
        for info in (*graph.proto.input, *graph.proto.output):
            if (code := facts.item_type(info.type).tensor_type.elem_type) and code not in DTYPES:
                raise ModelError(f"the model is not valid: {info.name!r} has the unknown type {code} (upgrade onnx)")
        for value, of in inputs.items():
            self._define(value, Node(Placeholder(value.name, of)))
        for value in graph.initializers:
            if value not in inputs:
                self._define_constant(value)
        for node in graph.nodes:
            self._take(node)
        formals = tuple(self.nodes[value] for value in inputs)
        outputs, self._unread = (*map(self._node_for, graph.outputs), *self._unread), []
        return Graph(formals, outputs, origins=self._origins)

    def _define(self, value: SourceValue, node: Node) -> None:
        self.nodes[value] = node
        if node not in self._origins:
            self._origins[node] = Origin(None, None, value)

    def _define_constant(self, value: SourceValue) -> None:
        assert value.tensor
        op = _constant_from(value.tensor, self._model.blobs.of(value.tensor), value.name)
        self._define(value, Node(KeptWeight(op) if value.name in self._keep else op))

    def _node_for(self, value: SourceValue | None) -> Node:
        if value is None:
            return ABSENT
        if value in self.nodes:
            return self.nodes[value]
        assert self._outer
        outer = self._outer._node_for(value)
        if outer not in self.captured:
            self.captured[outer] = Node(Placeholder(value.name, outer.type))
        return self.captured[outer]

    def _take(self, source: SourceNode) -> None:
        if source.is_plain_constant and not self._is_foreign:  # up to half of an exporter's nodes
            self._define_constant(source.outputs[0])
            return
        values, is_standard = list(source.outputs), self._is_standard(source)
        extension = None if is_standard or self._is_foreign else self._extension_for(source)
        while values and not values[-1].name and (extension or not source.domain):
            values.pop()
        if is_standard and source.op_type == "Constant" and (tensor := _listed_constant(source)):
            values[0].tensor = tensor
            self._define_constant(values[0])
            return
        operands = [self._node_for(each) for each in source.inputs]
        bodies, captured = self._read_bodies(source, operands, is_foreign=not is_standard)
        settings: dict[str, Any] = {
            "given": source.attributes,
            "outputs": tuple(bool(each.name) for each in values),
            "bodies": bodies,
            "captures": len(captured),
            "source": source,
            "is_kept": any(each.name in self._keep for each in values),
        }
        if is_standard or extension:
            op = (extension or class_of(source.op_type))(self._dialect, source.op_type, **settings)
            operands = operands if bodies else list(trimmed(operands))
        else:
            declared = tuple(map(_declared, values)) or (Unranked(),)
            op = Foreign(self._dialect, source.op_type, **settings, declared=declared)
        node = Node(op, *operands, *captured)
        for place, value in enumerate(values):
            self._define(value, node if len(values) == 1 else Node(Part(place), node))
        if isinstance(op, Foreign) and source.is_unread:
            self._unread.append(node)  # it may be there for its effects

    def _is_standard(self, source: SourceNode) -> bool:
        """A standard body has no place for a foreign node that nothing reads, so its owner counts as foreign."""
        opset = self._dialect.opset
        if not source.bodies:
            return not self._is_foreign and fits_its_schema(source, opset)
        unread = (node for _, body in source.bodies for node in body.all_nodes() if node.is_unread)
        has_effects = any(not (fits_its_schema(node, opset) or self._extension_for(node)) for node in unread)
        return not (self._is_foreign or has_effects) and fits_its_schema(source, opset)

    def _extension_for(self, source: SourceNode) -> type[Extension] | None:
        domain = source.domain
        if full_name(domain, source.op_type) in self._custom or not any(each.name for each in source.outputs):
            return None
        if not domain and self._dialect.has(source.op_type):
            return None
        kind = extensions.find(domain, source.op_type)
        return kind if kind and kind.fits(source) else None

    def _read_bodies(
        self, source: SourceNode, operands: Sequence[Node], is_foreign: bool
    ) -> tuple[tuple[Body, ...], list[Node]]:
        if not (found := source.bodies):
            return (), []
        scope = _ReadScope(self._model, self._dialect, frozenset(), self._custom, self)
        scope._is_foreign = is_foreign
        graphs = [scope.read(graph, _formal_types(source, graph, operands)) for _, graph in found]
        whole = (replace(each, inputs=(*each.inputs, *scope.captured.values())) for each in graphs)
        return tuple(Body(name, new, old) for (name, old), new in zip(found, whole, strict=True)), list(scope.captured)


def _constant_from(tensor: TensorProto, blob: Blob | None, name: str) -> Constant:
    dtype = DTYPES[tensor.data_type]
    if dtype.kind == "O" or math.prod(tensor.dims[:]) * dtype.itemsize > LARGEST_INLINE:
        return Weight(tensor, blob)
    try:
        return Constant(array_from(tensor, blob))
    except ValueError:
        raise ModelError(f"the data of the tensor {name!r} does not fit its type and shape") from None


def _declared(value: SourceValue) -> TensorType:
    """Only the dtype and the rank: extents are often left over from the sizes at which a model was exported."""
    return type_from(value.info.type, None) if value.info and facts.states_a_type(value.info.type) else Unranked()


def _formal_types(source: SourceNode, body: SourceGraph, operands: Sequence[Node]) -> dict[SourceValue, TensorType]:
    types = {value: _declared(value) for value in body.required_inputs}
    if source.op_type == "Loop":  # a rank that is not even the first iteration's is no promise
        for value, start in zip(body.inputs[2:], operands[2:], strict=False):
            stated = types[value]
            if facts.rank_if_known(stated) != facts.rank_if_known(start.type):
                types[value] = Unranked(start.dtype if stated.dtype == facts.UNKNOWN_DTYPE else stated.dtype)
    return types


def _listed_constant(source: SourceNode) -> TensorProto | None:
    """The value of a Constant that gives it as a number, or a list of them."""
    if len(source.attributes) != 1:
        return None
    ((name, attribute),) = source.attributes.items()
    if name in _CONSTANT_DTYPES:
        return numpy_helper.from_array(np.array(attribute.value, _CONSTANT_DTYPES[name]))
    return None
