"""A model's graph as its file has it, but with each name resolved to a value and the nodes in topological order.

Ops and origins refer to these, so that errors can name what the user wrote, and so that it can be written back.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass

from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, helper

from fusewright.errors import ModelError
from fusewright.frontends.onnx.attributes import Attribute, AttributeType
from fusewright.frontends.onnx.io.encoding import attribute_from
from fusewright.frontends.onnx.io.model import STANDARD_DOMAINS, Blobs
from fusewright.support.dag import postorder

SPARSE_INITIALIZER = "sparse initializer"
"""The op of a node that stands for one. It is foreign to every rule."""


@dataclass(eq=False, slots=True)
class SourceValue:
    name: str
    """Empty for an output that is absent."""
    info: ValueInfoProto | None = None
    producer: NodeProto | None = None
    tensor: TensorProto | None = None
    """That of an initializer or a Constant."""
    is_read: bool = False


@dataclass(eq=False, slots=True)
class SourceNode:
    proto: NodeProto
    domain: str
    """Empty for the standard's."""
    op_type: str
    inputs: list[SourceValue | None]
    outputs: list[SourceValue]
    attributes: dict[str, Attribute]
    bodies: list[tuple[str, SourceGraph]]
    """Its other attributes: each subgraph, with the name of the one that holds it."""

    @property
    def name(self) -> str:
        return self.proto.name

    @property
    def is_plain_constant(self) -> bool:
        """Whether it is a Constant that has its value as a tensor. Its output then has that."""
        return bool(self.outputs) and self.outputs[0].tensor is not None

    @property
    def is_unread(self) -> bool:
        return not any(each.is_read for each in self.outputs)


@dataclass(eq=False, slots=True)
class SourceGraph:
    proto: GraphProto
    inputs: list[SourceValue]
    initializers: list[SourceValue]
    nodes: list[SourceNode]
    outputs: list[SourceValue]

    @property
    def required_inputs(self) -> list[SourceValue]:
        return [each for each in self.inputs if each.tensor is None]

    def all_nodes(self) -> Iterator[SourceNode]:
        """Each is followed by those of its bodies."""
        for node in self.nodes:
            yield node
            for _, body in node.bodies:
                yield from body.all_nodes()


def resolved(proto: GraphProto, blobs: Blobs, outer: ChainMap[str, SourceValue] | None = None) -> SourceGraph:
    """`outer` has the values of the scopes around it. Raises `ModelError` unless each name has one definition."""
    infos = {each.name: each for each in proto.value_info[:]}
    inputs = [SourceValue(each.name, each) for each in proto.input[:]]
    values, initializers = {each.name: each for each in inputs}, dict[SourceValue, None]()
    for tensor in proto.initializer[:]:
        if name := tensor.name:
            value = values.setdefault(name, SourceValue(name))
            value.tensor, initializers[value] = tensor, None
    sparse = [_node_for_sparse(each) for each in proto.sparse_initializer if each.values.name not in values]
    # All are defined before any is looked up, since the nodes may be in any order.
    defined = [(node, _outputs_of(node, values, infos)) for node in (*proto.node[:], *sparse)]
    scope = ChainMap(values) if outer is None else outer.new_child(values)
    nodes = [_node(node, outputs, scope, blobs) for node, outputs in defined]
    outputs = [_read(each.name, ChainMap(values)) for each in proto.output]
    for value, info in zip(outputs, proto.output, strict=True):
        value.info = info
    return SourceGraph(proto, inputs, list(initializers), _sorted(nodes), outputs)


def _node_for_sparse(tensor: SparseTensorProto) -> NodeProto:
    return helper.make_node(SPARSE_INITIALIZER, [], [tensor.values.name], tensor=tensor)


def _outputs_of(
    node: NodeProto, values: MutableMapping[str, SourceValue], infos: dict[str, ValueInfoProto]
) -> list[SourceValue]:
    outputs = [SourceValue(name, infos.get(name), node) for name in node.output[:]]
    for value in outputs:
        if value.name and values.setdefault(value.name, value) is not value:
            raise ModelError(f"the model is not valid: the value {value.name!r} is defined twice")
    return outputs


def _read(name: str, scope: ChainMap[str, SourceValue]) -> SourceValue:
    for values in scope.maps:
        if value := values.get(name):
            value.is_read = True
            return value
    raise ModelError(f"the graph reads {name!r}, which is no input, no initializer and no node's output")


def _node(proto: NodeProto, outputs: list[SourceValue], scope: ChainMap[str, SourceValue], blobs: Blobs) -> SourceNode:
    domain = "" if proto.domain in STANDARD_DOMAINS else proto.domain
    inputs = [_read(name, scope) if name else None for name in proto.input[:]]
    node, attributes = SourceNode(proto, domain, proto.op_type, inputs, outputs, {}, []), proto.attribute[:]
    if node.op_type == "Constant" and not (domain or inputs) and len(attributes) == len(outputs) == 1:
        (only,) = attributes
        if only.name == "value" and only.type == AttributeProto.TENSOR and not only.ref_attr_name and outputs[0].name:
            outputs[0].tensor = only.t  # it may be a weight, which stays in its file
            node.attributes["value"] = Attribute(AttributeType.TENSOR, None, only)
            return node
    for name, each in {each.name: each for each in attributes}.items():
        code = None if each.ref_attr_name else each.type
        if graphs := [each.g] if code == AttributeProto.GRAPH else code == AttributeProto.GRAPHS and each.graphs[:]:
            node.bodies += [(name, resolved(graph, blobs, scope)) for graph in graphs]
        else:
            node.attributes[name] = attribute_from(each, blobs)
    return node


def _sorted(nodes: list[SourceNode]) -> list[SourceNode]:
    """As they are, if each comes after those whose outputs it reads, itself or in its bodies."""
    if _is_sorted(nodes):
        return nodes
    producers = {value: node for node in nodes for value in node.outputs}
    nodes = postorder(nodes, lambda node: [producers[each] for each in _reads(node) if each in producers])
    if not _is_sorted(nodes):
        raise ModelError("the graph has a cycle: some node depends on its own output")
    return nodes


def _is_sorted(nodes: list[SourceNode]) -> bool:
    later: set[SourceValue] = set()
    for node in reversed(nodes):
        later.update(node.outputs)
        if not later.isdisjoint(_reads(node)):
            return False
    return True


def _reads(node: SourceNode) -> list[SourceValue | None]:
    if not node.bodies:
        return node.inputs
    return [*node.inputs, *(each for _, body in node.bodies for inner in body.all_nodes() for each in inner.inputs)]
