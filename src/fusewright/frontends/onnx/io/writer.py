"""From a graph back to an ONNX model. Whatever surrounds the nodes and weights is copied from the original."""

from __future__ import annotations

import itertools
from collections import ChainMap, Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from fusewright.errors import ModelError
from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import proto_from
from fusewright.frontends.onnx.io.encoding import attribute_proto
from fusewright.frontends.onnx.io.model import Model, replace_field
from fusewright.frontends.onnx.io.reader import Imported
from fusewright.frontends.onnx.io.source import SPARSE_INITIALIZER, SourceValue
from fusewright.frontends.onnx.nodes import ABSENT, Body, KeptWeight, Part, Weight, stored_bytes
from fusewright.frontends.onnx.operator import Foreign, Operator, bodies_in, op_of
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.support.dag import postorder
from fusewright.symbolic.dims import Dim, Shape

_LARGEST_LOCAL = 128


def write(imported: Imported, graph: Graph, retyped: Collection[str] = ()) -> Model:
    """The outputs that are `retyped` get the extents that inference gives, where it gives any."""
    model, original = imported.model.copy(), imported.model.proto.graph
    version = model.proto.ir_version
    names = Names(each.name for node in imported.source.all_nodes() for each in node.outputs if each.name)
    scope = _WriteScope(imported, graph, names, {})
    scope.name_inputs(graph.inputs, (graph.origin(each).value for each in graph.inputs))
    scope.name_outputs(imported.names)
    weights = scope.name_weights(_weights_of_main(graph, version))

    result = model.proto.graph
    for name in ("node", "initializer", "sparse_initializer", "value_info"):
        result.ClearField(name)
    scope.write_nodes(result)
    inputs = {each.op.attributes()["label"] for each in graph.inputs}
    result.initializer.extend([*(each for each in original.initializer if each.name in inputs), *weights])
    result.sparse_initializer.extend(each for each in original.sparse_initializer if each.values.name in inputs)
    outputs = {each.name for each in result.output}
    result.value_info.extend(x for x in scope.described if x.HasField("type") and x.name not in outputs)
    if version < 4:  # every initializer must be an input
        listed = [each for each in original.input if each.name in inputs]
        listed += [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in weights]
        replace_field(result, "input", listed)
    for output, node in zip(result.output, graph.outputs, strict=False):
        if output.name in retyped:
            _retype(output, node)
    _drop_stale_annotations(result, names)
    return model.copy()  # a message keeps the memory of the fields that were cleared


class _WriteScope:
    """Writes the main graph or one body. Each value gets the name that it had, and the others get new ones."""

    def __init__(self, imported: Imported, graph: Graph, names: Names, weights: MutableMapping[Node, str]) -> None:
        """`weights` has the names of those of the scopes around."""
        self._imported, self._graph, self._names, self._weights = imported, graph, names, ChainMap({}, weights)
        self._node_names = Names(())
        self.values: dict[Node, str] = {}
        self.described: list[ValueInfoProto] = []
        """What the file said of its nodes' outputs, as far as that still holds."""
        self._copies: list[tuple[Node, str]] = []

    def name_inputs(self, inputs: Sequence[Node], sources: Iterable[SourceValue]) -> None:
        for node, source in zip(inputs, sources, strict=False):
            self.values[node] = self._names.claim(source.name, "input")

    def name_outputs(self, names: Sequence[str | None]) -> None:
        claimed = set(self.values.values())
        for node, wanted in zip(self._graph.outputs, names, strict=True):
            if wanted and wanted not in claimed:
                claimed.add(wanted)
                name = self._names.claim(wanted, "output")
                if self.values.setdefault(node, name) != name:
                    self._copies.append((node, name))

    def name_weights(self, weights: Iterable[tuple[Node, Graph]]) -> list[TensorProto]:
        """Make them initializers of this scope. Each comes with a graph that knows its origin."""
        tensors = {}
        for node, graph in weights:
            if node not in tensors:
                source = graph.origin(node).value
                name = self.values.get(node) or self._names.claim(source and source.name, "constant")
                tensors[node] = self._tensor(node, source)
                self._weights[node] = tensors[node].name = name
        return list(tensors.values())

    def _tensor(self, node: Node, source: SourceValue | None) -> TensorProto:
        """One that was read is written as it was, since its own encoding may be the shorter."""
        op = node.op.weight if isinstance(node.op, KeptWeight) else node.op
        if not (original := op.tensor if isinstance(op, Weight) else source and source.tensor):
            return numpy_helper.from_array(op.evaluate())
        tensor, blobs = TensorProto(), self._imported.model.blobs
        tensor.CopyFrom(original)
        if isinstance(op, Weight) and op.blob and blobs.of(tensor) is not op.blob:
            blobs.refer(tensor, op.blob)
        return tensor

    def value(self, node: Node) -> str:
        return self.values.get(node) or self._weights[node]

    def write_nodes(self, result: GraphProto) -> None:
        """All of this scope's values are named before any of a subgraph's, which must not shadow them."""
        places = self._imported.places
        as_read = sorted(self._graph.nodes, key=lambda node: places.get(getattr(node.op, "source", None), len(places)))
        operators = [node for node in postorder(as_read, lambda node: node.inputs) if isinstance(node.op, Operator)]
        parts: dict[Node, dict[int, Node]] = defaultdict(dict)
        for node in self._graph.nodes:
            if isinstance(node.op, Part):
                parts[node.inputs[0]][node.op.place] = node
        outputs = {node: self._outputs(node, parts.get(node, {})) for node in operators}
        for node in operators:
            made = self._node(node, outputs[node])
            if made.op_type == SPARSE_INITIALIZER and made.attribute and made.attribute[0].HasField("sparse_tensor"):
                result.sparse_initializer.append(made.attribute[0].sparse_tensor)
                result.sparse_initializer[-1].values.name = made.output[0]
            else:
                result.node.append(made)
        result.node.extend(helper.make_node("Identity", [self.value(node)], [copy]) for node, copy in self._copies)

    def _outputs(self, node: Node, parts: Mapping[int, Node]) -> list[str]:
        op, names = op_of(node), []
        for place, is_present in enumerate(op.outputs):
            result = node if len(op.outputs) == 1 else parts.get(place)
            if (known := result and self.values.get(result)) or not is_present:
                names.append(known or "")
                continue
            source = self._graph.origin(result).value if result else op.source.outputs[place] if op.source else None
            names.append(name := self._names.claim(source.name if source else None, op.op_type))
            if result:
                self.values[result] = name
            if source and source.info:
                self.described.append(info := _like(source, name))
                if not isinstance(op, Foreign) and info.HasField("type"):  # the extents that the file gave may be stale
                    info.type.CopyFrom(_with_shape(info.type, facts.shape_if_known(result.type) if result else None))
        return names

    def _node(self, node: Node, outputs: list[str]) -> NodeProto:
        op, value = op_of(node), self._graph.origin(node).value
        operands = op.operands(node.inputs)
        inputs = ["" if each is ABSENT else self.value(each) for each in operands]
        made = NodeProto(op_type=op.op_type, input=inputs, output=outputs)
        made.attribute.extend(each.source or attribute_proto(name, each) for name, each in op.given.items())
        if op.source:
            made.MergeFrom(NodeProto(domain=op.source.domain or None, overload=op.source.proto.overload or None))
            for name, bodies in itertools.groupby(op.bodies, lambda body: body.attribute):
                graphs = [self._body(op, body, node.inputs[len(operands) :]) for body in bodies]
                is_single = any(x.name == name and x.type == AttributeProto.GRAPH for x in op.source.proto.attribute)
                made.attribute.append(helper.make_attribute(name, graphs[0] if is_single else graphs))
        if source := op.source.proto if op.source else value and value.producer:
            if source.name and (op.source or source.name not in self._node_names):
                made.name = self._node_names.claim(source.name, source.name)
            made.MergeFrom(NodeProto(doc_string=source.doc_string or None, metadata_props=source.metadata_props))
        return made

    def _body(self, op: Operator, body: Body, captured: Sequence[Node]) -> GraphProto:
        graph, source = body.graph, body.source
        assert source
        made = GraphProto(name=source.proto.name or None, doc_string=source.proto.doc_string or None)
        made.metadata_props.extend(source.proto.metadata_props)
        scope = _WriteScope(self._imported, graph, Names((), self._names), self._weights)
        formals = graph.inputs[: len(graph.inputs) - len(captured)]
        scope.name_inputs(formals, source.required_inputs)
        made.input.extend(_like(x, scope.values[node]) for node, x in zip(formals, source.required_inputs, strict=True))
        scope.values |= zip(graph.inputs[len(formals) :], map(self.value, captured), strict=True)
        made.output.extend(_like(each, scope._names.claim(each.name, "output")) for each in source.outputs)
        version = self._imported.model.proto.ir_version
        made.initializer.extend(scope.name_weights((x, graph) for x in graph.nodes if _stays_in_body(x, op, version)))
        for node, output in zip(graph.outputs, made.output, strict=False):
            if node.is_constant or scope.values.setdefault(node, output.name) != output.name:
                scope._copies.append((node, output.name))
        scope.write_nodes(made)
        made.value_info.extend(scope.described)
        return made


def _weights_of_main(graph: Graph, version: int, owner: Operator | None = None) -> Iterator[tuple[Node, Graph]]:
    for node in graph.nodes:
        is_weight = node.is_constant or isinstance(node.op, KeptWeight)
        if is_weight and not (owner and _stays_in_body(node, owner, version)):
            yield node, graph
        for body in bodies_in(node):
            yield from _weights_of_main(body.graph, version, op_of(node))


def _stays_in_body(node: Node, owner: Operator, version: int) -> bool:
    """Shape inference sees axes and the like only in their own scope. Larger ones are shared from the main graph."""
    is_small = node.is_constant and (stored_bytes(node.type) or 0) <= _LARGEST_LOCAL
    return version >= 4 and (is_small or (node.is_constant and isinstance(owner, Foreign)))


def _like(source: SourceValue, name: str) -> ValueInfoProto:
    """With the type and the notes of the value that the file had."""
    assert source.info
    info = ValueInfoProto()
    info.CopyFrom(source.info)
    info.name = name
    if not facts.states_a_type(info.type):
        info.ClearField("type")
    return info


def _with_shape(declared: TypeProto, shape: Shape | None) -> TypeProto:
    """Runtimes share memory between values whose extents have one name, so a guess stays only if the file made it."""
    stated, result = {each.dim_param for each in declared.tensor_type.shape.dim}, facts.without_shapes(declared)

    def text_of(extent: Dim) -> str | None:
        return _likely_name(extent) if _likely_name(extent) in stated else facts.name_of_extent(extent)

    if shape is not None and declared.tensor_type.HasField("shape"):
        extents = [each if isinstance(each, int) else text_of(each) for each in shape]
        result.tensor_type.shape.CopyFrom(helper.make_tensor_type_proto(0, extents).tensor_type.shape)
    return result


def _likely_name(extent: Dim) -> str | None:
    return facts.name_of_extent(facts.by_names(extent))


def _retype(output: ValueInfoProto, node: Node) -> None:
    inferred, declared = proto_from(node.type, _likely_name), output.type.tensor_type.shape.dim
    is_ranked = inferred.tensor_type.HasField("shape") and inferred.tensor_type.elem_type
    if not output.HasField("type") or (is_ranked and (not declared or len(declared) != node.type.rank)):
        output.type.CopyFrom(inferred)
    if not output.type.WhichOneof("value"):
        raise ModelError(f"{output.name!r} cannot be an output, since neither the file nor inference gives its type")
    declared = output.type.tensor_type.shape.dim
    for new, old in zip(inferred.tensor_type.shape.dim, declared, strict=False):
        if new.HasField("dim_value"):
            old.dim_value = new.dim_value
        elif new.dim_param:
            old.dim_param = new.dim_param


def _drop_stale_annotations(graph: GraphProto, names: Names) -> None:
    for place, annotation in reversed(list(enumerate(graph.quantization_annotation))):
        if annotation.tensor_name not in names:
            del graph.quantization_annotation[place]


class Names:
    """The names in use in one scope and the scopes around it. Sibling subgraphs may use the same ones."""

    def __init__(self, reserved: Iterable[str], outer: Names | None = None) -> None:
        self._reserved: frozenset[str] = outer._reserved if outer else frozenset(reserved)
        self._counts: Counter[str] = outer._counts if outer else Counter()
        self._taken: set[str] = set()
        self._outer = outer

    def __contains__(self, name: str) -> bool:
        return name in self._taken or (self._outer is not None and name in self._outer)

    def claim(self, wanted: str | None, hint: str) -> str:
        """A new name is none that the original had, so a name in both models means the same value."""
        name = wanted
        while not name or name in self or (name != wanted and name in self._reserved):
            self._counts[hint] += 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name
