"""Changes to a model before it is read into a graph: its inputs, its outputs, its opset, and inlining its functions.

Each leaves the model that it is given as it is.
"""

from __future__ import annotations

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorShapeProto, ValueInfoProto, helper

from fusewright.errors import ModelError
from fusewright.frontends.onnx.facts import fixed_extent, is_a_name
from fusewright.frontends.onnx.io.model import STANDARD_DOMAINS, Model, ProtoScope, bodies_of, replace_field
from fusewright.frontends.onnx.library import NEWEST_OPSET, OLDEST_OPSET, schema_for
from fusewright.support.dag import postorder

Extent = int | str | None
"""A number, the name of a dynamic extent, or None for one without a name."""

_MOST_INLINED = 500_000
_DEEPEST_CALL = 64

_FunctionKey: TypeAlias = tuple[str, str, str]


def required_inputs(model: Model) -> list[ValueInfoProto]:
    graph = model.proto.graph
    defaults = {each.name for each in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))}
    return [each for each in graph.input if each.name not in defaults]


def value_names(model: Model) -> set[str]:
    graph = model.proto.graph
    return {name for node in graph.node for name in node.output} | {x.name for x in (*graph.input, *graph.initializer)}


def with_input_shapes(model: Model, shapes: Mapping[str, Sequence[Extent]]) -> Model:
    """The name "" is the model's only input. A named extent that is fixed in one input is fixed in the others too."""
    model = model.copy()
    graph, required = model.proto.graph, required_inputs(model)
    inputs = {each.name: each for each in graph.input} | ({"": required[0]} if len(required) == 1 else {})
    fixed: dict[str, set[int | None]] = defaultdict(set)
    for name, shape in shapes.items():
        if name not in inputs:
            fault = f"there is no input named {name!r}" if name else "a shape needs the name of its input"
            raise ModelError(f"{fault}; the inputs are {', '.join(repr(each.name) for each in required)}")
        if not inputs[name].type.HasField("tensor_type"):
            raise ModelError(f"the input {name!r} is not a tensor")
        tensor = inputs[name].type.tensor_type
        old, new = tensor.shape.dim, list(map(_dimension, shape))
        if tensor.HasField("shape") and len(old) != len(new):
            raise ModelError(f"the input {inputs[name].name!r} has {len(old)} axes, not {len(new)}")
        if any(fixed_extent(a) not in (None, b.dim_value) for a, b in zip(old, new, strict=False)):
            _forget_fixed_extents(model)
        for a, b in zip(old, new, strict=False):
            fixed[a.dim_param].add(fixed_extent(b))
        tensor.shape.CopyFrom(TensorShapeProto(dim=new))
    given = {inputs[name].name for name in shapes}
    for dimension in (x for each in graph.input if each.name not in given for x in each.type.tensor_type.shape.dim):
        values = fixed[dimension.dim_param]
        if is_a_name(dimension.dim_param) and len(values) == 1 and None not in values:
            (dimension.dim_value,) = values
    return model


def _dimension(extent: Extent) -> TensorShapeProto.Dimension:
    if isinstance(extent, str):
        return TensorShapeProto.Dimension(dim_param=extent)
    if extent is None or extent == -1:
        return TensorShapeProto.Dimension()
    if int(extent) != extent or not 0 <= extent < 2**63:
        raise ModelError(f"{extent!r} is not an extent")
    return TensorShapeProto.Dimension(dim_value=int(extent))


def _forget_fixed_extents(model: Model) -> None:
    """Clear the declared extents of all but the inputs, which followed from one that has now changed."""
    for scope, depth in model.scopes():
        declared = (*scope.value_info, *scope.output, *(scope.input if depth else ()))
        for value in (each for each in declared if isinstance(each, ValueInfoProto)):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_value")


def with_outputs(model: Model, names: Sequence[str]) -> Model:
    model = model.copy()
    graph = model.proto.graph
    known = value_names(model)
    if missing := [name for name in names if not name or name not in known]:
        raise ModelError(f"there is no value named {missing[0]!r} in the main graph")
    declared = {each.name: each for each in (*map(_without_extents, graph.value_info), *graph.input, *graph.output)}
    replace_field(graph, "output", (declared.get(name, ValueInfoProto(name=name)) for name in dict.fromkeys(names)))
    producers = {name: node for node in graph.node for name in node.output if name}
    needed = set(postorder(names, lambda name: _reads(producers[name]) if name in producers else ())) - {""}
    replace_field(graph, "node", (node for node in graph.node if needed.intersection(node.output)))
    return model


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for body in bodies_of(node):
        yield from (each.name for each in body.output)
        yield from (name for inner in body.node for name in _reads(inner))


def _without_extents(value: ValueInfoProto) -> ValueInfoProto:
    """The extents that a file declares for an inner value may be stale."""
    copy: ValueInfoProto = ValueInfoProto.FromString(value.SerializeToString())
    for dimension in copy.type.tensor_type.shape.dim:
        dimension.Clear()
    return copy


def with_opset(model: Model, opset: int) -> Model:
    if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise ModelError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    if model.opset in (opset, None):
        return model
    result, failure = inlined(model).copy(), f"cannot convert the model from opset {model.opset} to {opset}"
    proto, graph = result.proto, result.proto.graph
    if proto.functions or any(getattr(scope, "sparse_initializer", ()) for scope, _ in result.scopes()):
        raise ModelError(f"{failure}: it has sparse weights, or local functions that cannot be inlined")
    notes = {x.name: {each.key: each.value for each in x.metadata_props} for x in graph.node if x.name}
    try:
        converted = onnx.version_converter.convert_version(proto, opset)
    except Exception as error:  # it raises whatever its C++ happens to
        raise ModelError(f"{failure}: {str(error).rpartition('failed: ')[2].strip()}") from None
    for name in ("node", "initializer"):  # only these, since it drops metadata and infers shapes for the outputs
        replace_field(graph, name, getattr(converted.graph, name))
    for node in graph.node:
        if not node.metadata_props:
            helper.set_metadata_props(node, notes.get(node.name, {}))
    for each in proto.opset_import:
        each.version = opset if each.domain in STANDARD_DOMAINS else each.version
    version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)], True))
    if proto.ir_version < 4 <= version:  # from then on, a weight that is listed as an input is only a default
        replace_field(graph, "input", required_inputs(result))
    proto.ir_version = version
    return result


def inlined(model: Model) -> Model:
    """With the calls to local functions written out, unless that gives too many nodes or mixes versions of an opset."""
    functions = {(each.domain, each.name, each.overload): each for each in model.proto.functions}
    imports = {(x.domain, x.version) for x in model.proto.opset_import}
    imports.update(x for each in functions.values() for x in _imports_of(each, model.opset))
    if not functions or not _stays_small(model, functions) or len(dict(imports)) < len(imports):
        return model
    result = model.copy()
    result.proto.ClearField("functions")
    _Inliner(model, functions).expand_within(result.proto.graph)
    declared = [each.domain for each in model.proto.opset_import]
    unused = {domain for domain, _, _ in functions} - {"", *(node.domain for node in result.nodes())}
    result.proto.ClearField("opset_import")
    for domain, version in sorted(imports, key=lambda each: ([*declared, each[0]].index(each[0]), each)):
        if domain not in unused:
            result.proto.opset_import.append(helper.make_opsetid(domain, version))
    return result


def _imports_of(function: FunctionProto, opset: int | None) -> Iterator[tuple[str, int]]:
    """Without its own standard opset, if all its ops are defined alike in the model's."""

    def versions(opset: int) -> list[int | None]:
        nodes = (each for each in _nodes_within(function) if each.domain in STANDARD_DOMAINS)
        return [getattr(schema_for(each.op_type, opset), "since_version", None) for each in nodes]

    for each in function.opset_import:
        are_known = each.domain in STANDARD_DOMAINS and all(0 < x <= NEWEST_OPSET for x in (each.version, opset or 0))
        if not (are_known and versions(each.version) == versions(opset or 0)):
            yield each.domain, each.version


def _stays_small(model: Model, functions: Mapping[_FunctionKey, FunctionProto]) -> bool:
    calls = {key: list(map(_key_of, _nodes_within(each))) for key, each in functions.items()}
    try:
        order = [key for key in graphlib.TopologicalSorter(calls).static_order() if key in functions]
    except graphlib.CycleError as error:
        raise ModelError(f"the local function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[_FunctionKey, int] = {}
    depths: dict[_FunctionKey, int] = {}
    for key in order:
        sizes[key] = 1 + sum(sizes.get(callee, 1) for callee in calls[key])
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
    total = sum(sizes.get(_key_of(node), 0) for node in _nodes_within(model.proto.graph))
    return total <= _MOST_INLINED and max(depths.values()) <= _DEEPEST_CALL


def _key_of(node: NodeProto) -> _FunctionKey:
    return node.domain, node.op_type, node.overload


def _nodes_within(scope: ProtoScope) -> Iterator[NodeProto]:
    for node in scope.node:
        yield node
        yield from (inner for body in bodies_of(node) for inner in _nodes_within(body))


class _Inliner:
    """onnx's inliner drops the defaults of attributes."""

    def __init__(self, model: Model, functions: Mapping[_FunctionKey, FunctionProto]) -> None:
        self._functions = functions
        names = [name for node in model.nodes() for name in (*node.input, *node.output, node.name)]
        names += [each.name for each in (*model.proto.graph.input, *model.proto.graph.initializer)]
        taken = {name.rpartition("@")[2] for name in names if "@" in name}
        self._suffixes = (f"@{number}" for number in itertools.count(1) if str(number) not in taken)

    def expand_within(self, graph: GraphProto) -> None:
        nodes = list(self._expanded(GraphProto(node=graph.node).node))
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        for node in nodes:
            if function := self._functions.get(_key_of(node)):
                yield from self._expanded(self._instance(function, node))
                continue
            for body in bodies_of(node):
                self.expand_within(body)
            yield node

    def _instance(self, function: FunctionProto, call: NodeProto) -> Iterable[NodeProto]:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"a call to {function.name!r} has more inputs or outputs than the function")
        suffix, copy, copies = next(self._suffixes), GraphProto(node=function.node), []
        names = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and names.setdefault(formal, actual) != actual:  # it gives back an input, or one value twice
                copies.append(helper.make_node("Identity", [names[formal]], [actual]))
        attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        _rename(copy, lambda name: names.get(name, name + suffix), suffix, attributes)
        return [*copy.node, *copies]


def _rename(graph: GraphProto, new: Callable[[str], str], suffix: str, given: Mapping[str, AttributeProto]) -> None:
    sparse = (each.values for each in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        value.name = new(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
        node.name += suffix * bool(node.name)
        for body in bodies_of(node):
            _rename(body, new, suffix, given)
        for place, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[place]
