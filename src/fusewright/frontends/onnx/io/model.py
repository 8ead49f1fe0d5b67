"""A model whose large tensors are only references, so that it is cheap to copy, convert and edit."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, TypeAlias

import onnx
from google.protobuf.message import EncodeError
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from fusewright.frontends.onnx.io.blobs import Blob, InFile, Scratch, copied_aside, hash_of, in_memory
from fusewright.ir.node import LARGEST_CONSTANT_COMPARED
from fusewright.pickling import stable
from fusewright.support.records import immutable

ProtoScope: TypeAlias = GraphProto | FunctionProto

LARGEST_INLINE = LARGEST_CONSTANT_COMPARED
STANDARD_DOMAINS = ("", "ai.onnx")


class Blobs:
    """The bytes that a model's tensors refer to. Such a tensor looks external, with a location that only this knows."""

    def __init__(self) -> None:
        self.mark = f"blob-{secrets.token_hex(8)}-"
        self.scratch = Scratch()
        self._by_location: dict[str, Blob] = {}

    def reference(self, blob: Blob) -> TensorProto:
        """The fields that make a tensor refer to it."""
        location = f"{self.mark}{len(self._by_location)}"
        self._by_location[location] = blob
        entry = onnx.StringStringEntryProto(key="location", value=location)
        return TensorProto(data_location=TensorProto.EXTERNAL, external_data=[entry])

    def refer(self, tensor: TensorProto, blob: Blob) -> None:
        without_data(tensor).MergeFrom(self.reference(blob))

    def of(self, tensor: TensorProto) -> Blob | None:
        return self._by_location.get(tensor.external_data[-1].value) if tensor.external_data else None

    @property
    def size(self) -> int:
        return sum(each.size for each in self._by_location.values())

    def hash(self, threads: int) -> str:
        return hash_of(list(self._by_location.values()), threads)

    def copy_aside(self) -> bool:
        """Copy the blobs, so that they outlast their source. False if there is no room."""
        if (copies := copied_aside(list(self._by_location.values()))) is not None:
            self._by_location = dict(zip(self._by_location, copies, strict=True))
        return copies is not None

    def copy_to_memory(self) -> None:
        self._by_location = {where: in_memory(blob.tobytes()) for where, blob in self._by_location.items()}


@immutable
class Model:
    proto: ModelProto
    blobs: Blobs = field(default_factory=Blobs)
    data_files: Mapping[str, Blob] = field(default_factory=dict)
    """The files of external data that it was read with, by the locations that name them."""

    @property
    def data_paths(self) -> set[str]:
        return {each.path for each in self.data_files.values() if isinstance(each, InFile)}

    def __reduce__(self) -> tuple[object, ...]:
        """With its weights, since their files may be out of the reader's reach. They stay out of the message, which
        could hold only 2 GB."""
        blobs = [self.blobs.of(tensor) for tensor in self.tensors()]
        return restore_model, (self.proto.SerializeToString(), [blob and blob.tobytes() for blob in blobs])

    def copy(self) -> Model:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    def hash_of_structure(self) -> str | None:
        """A hash of all but its large weights, which is quick. None if that is too large for a message."""
        try:
            message = self.proto.SerializeToString(deterministic=True)
        except (EncodeError, ValueError):
            return None
        mark = self.blobs.mark.encode()
        return hashlib.sha256(message.replace(mark, bytes(len(mark)))).hexdigest()

    @property
    def opset(self) -> int | None:
        return next((each.version for each in self.proto.opset_import if each.domain in STANDARD_DOMAINS), None)

    def nodes(self) -> Iterator[NodeProto]:
        """All of them, those in subgraphs and functions too."""
        return (node for scope, _ in self.scopes() for node in scope.node)

    def scopes(self) -> Iterator[tuple[ProtoScope, int]]:
        """Each graph and function, with the number of those around it."""
        pending: list[tuple[ProtoScope, int]] = [(each, 0) for each in (*self.proto.functions, self.proto.graph)]
        while pending:
            scope, depth = pending.pop()
            yield scope, depth
            pending += [(body, depth + 1) for node in scope.node for body in bodies_of(node)]

    def tensors(self) -> Iterator[TensorProto]:
        return tensors_in([scope for scope, _ in self.scopes()])

    def sparse_parts(self) -> Iterator[TensorProto]:
        return sparse_parts_in([scope for scope, _ in self.scopes()])

    def whole(self) -> ModelProto:
        """With every tensor's data in it."""
        model = self.copy()
        for tensor in model.tensors():
            if blob := self.blobs.of(tensor):
                without_data(tensor).raw_data = blob.tobytes()
        return model.proto


@stable
def restore_model(message: bytes, weights: list[bytes | None]) -> Model:
    model = Model(ModelProto.FromString(message))
    for tensor, data in zip(model.tensors(), weights, strict=True):
        if data is not None:
            model.blobs.refer(tensor, in_memory(data))
    return model


def full_name(domain: str, op_type: str) -> str:
    """What `custom_ops` and messages call an op."""
    return op_type if domain in STANDARD_DOMAINS else f"{domain}::{op_type}"


def tensors_in(scopes: Sequence[ProtoScope]) -> Iterator[TensorProto]:
    """The dense tensors: initializers and attributes."""
    yield from (each for scope in scopes for each in getattr(scope, "initializer", ()))
    yield from (each for x in _attributes_in(scopes) for each in ([x.t] if x.HasField("t") else x.tensors[:]))


def sparse_parts_in(scopes: Sequence[ProtoScope]) -> Iterator[TensorProto]:
    """The values and indices of sparse tensors. They are never blobs: runtimes expect their data in the message."""
    sparse = [each for scope in scopes for each in getattr(scope, "sparse_initializer", ())]
    for attribute in _attributes_in(scopes):
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors[:]
    return (part for each in sparse for part in (each.values, each.indices))


def _attributes_in(scopes: Sequence[ProtoScope]) -> Iterator[AttributeProto]:
    yield from (attribute for scope in scopes for node in scope.node for attribute in node.attribute[:])
    yield from (default for scope in scopes for default in getattr(scope, "attribute_proto", ()))


def bodies_of(node: NodeProto) -> list[GraphProto]:
    # Protobuf is quicker to slice a repeated field than to iterate over it, which ends with an exception.
    return [body for each in node.attribute[:] for body in ([each.g] if each.HasField("g") else each.graphs[:])]


def replace_field(graph: GraphProto, name: str, messages: Iterable[Any]) -> None:
    """Set a repeated field. The messages are copied first, since they may be items of that very field."""
    copies = getattr(GraphProto(**{name: list(messages)}), name)  # type: ignore[arg-type]
    graph.ClearField(name)
    getattr(graph, name).extend(copies)


def without_data(tensor: TensorProto) -> TensorProto:
    """Clear its data, in place."""
    for descriptor, _ in tensor.ListFields():
        if descriptor.name.endswith("_data") or descriptor.name == "data_location":
            tensor.ClearField(descriptor.name)
    return tensor
