"""From a path, bytes or a ModelProto to a `Model`, or to an error that says what is wrong with it."""

from __future__ import annotations

import functools
import io
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper

from fusewright.errors import ModelError
from fusewright.frontends.onnx.io import wire
from fusewright.frontends.onnx.io.blobs import Blob, Computed, InFile, read_at
from fusewright.frontends.onnx.io.encoding import BITS
from fusewright.frontends.onnx.io.files import ModelFiles, data_file
from fusewright.frontends.onnx.io.model import LARGEST_INLINE, Blobs, Model, sparse_parts_in, tensors_in, without_data

Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

MOST_NESTED = 24
MOST_AXES = 64

_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself (run `git lfs pull`)",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, not an ONNX model",
    b"\x1f\x8b": "compressed with gzip, not an ONNX model",
    b"\x89HDF": "an HDF5 file, not an ONNX model",
    b"<!doctype": "a web page, not an ONNX model",
    b"<html": "a web page, not an ONNX model",
}


def load(source: Source | ModelFiles) -> Model:
    """A ModelProto is left as it is."""
    if isinstance(source, ModelProto):
        return _validated(_from_proto(source), "the model", None)
    if isinstance(source, bytes):
        return _validated(_from_stream(io.BytesIO(source), "the model", None), "the model", None)
    if isinstance(source, ModelFiles):
        model = _from_stream(io.BytesIO(source.message.tobytes()), "the model", source.message.part)
        return _validated(model, "the model", source.data_files.__getitem__)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    try:
        with open(source, "rb") as file:
            if file.seekable():
                path = os.path.realpath(source)
                model = _from_stream(file, str(source), lambda offset, size: InFile(size, path, offset))
            else:
                model = _from_stream(io.BytesIO(file.read()), str(source), None)
    except OSError as error:
        raise ModelError(f"cannot read {source}: {error.strerror}") from None
    return _validated(model, str(source), functools.partial(data_file, Path(source)))


def _from_stream(stream: BinaryIO, name: str, part: Callable[[int, int], Blob] | None) -> Model:
    """`part` gives so many bytes from an offset on, if they are to be had without the stream."""
    blobs, start, size = Blobs(), stream.read(64), stream.seek(0, os.SEEK_END)
    for signature, what in _OTHER_FILES.items():
        if start.lstrip().lower().startswith(signature.lower()):
            raise ModelError(f"{name} is {what}")
    if not size:
        raise ModelError(f"{name} is empty")

    def is_large(field: wire.Field) -> bool:
        return field.end - field.payload > LARGEST_INLINE

    def left_in_place(field: wire.Field) -> bytes:
        if field.number != wire.RAW_DATA or not is_large(field):
            return wire.between(stream, field.start, field.end)
        length = field.end - field.payload
        read = functools.partial(read_at, stream, field.payload, length)
        blob = part(field.payload, length) if part else Computed(length, read)
        return bytes(blobs.reference(blob).SerializeToString())

    def with_reference(tensor: wire.Field) -> list[wire.Piece]:
        return [left_in_place(field) for field in wire.fields(stream, tensor.payload, tensor.end)]

    try:
        pieces = wire.with_tensors_edited(stream, size, is_large, with_reference)
        return Model(ModelProto.FromString(b"".join(pieces)), blobs)  # type: ignore[arg-type]
    except (wire.Malformed, DecodeError) as error:
        if not start.startswith(b"\x08"):  # the IR version, which every writer puts first
            raise ModelError(f"{name} is not an ONNX model") from None
        if isinstance(error, wire.CutShort):
            raise ModelError(f"{name} is truncated: it ends after {size:,} bytes, in the middle of a field") from None
        raise ModelError(f"{name} is damaged, or has subgraphs nested more than {MOST_NESTED} deep") from None


def _from_proto(proto: ModelProto) -> Model:
    model = Model(proto).copy()
    for original, tensor in zip(Model(proto).tensors(), model.tensors(), strict=True):
        if (size := len(tensor.raw_data)) > LARGEST_INLINE:
            model.blobs.refer(tensor, Computed(size, functools.partial(getattr, original, "raw_data")))
    return model.copy()  # a message keeps the memory of the fields that were cleared


def _validated(model: Model, name: str, find_file: Callable[[str], Blob] | None) -> Model:
    if not model.proto.HasField("graph") or not model.proto.graph.output:
        raise ModelError(f"{name} has no graph with outputs: it is truncated, or is not an ONNX model")
    if not model.proto.opset_import:
        raise ModelError(f"{name} names no opset: it is truncated, or older than ONNX 1.0")
    scopes, depths = zip(*model.scopes(), strict=True)
    if max(depths) > MOST_NESTED:
        raise ModelError(f"{name} has subgraphs nested more than {MOST_NESTED} deep")
    data_files: dict[str, Blob] = {}
    nodes = (node for scope in scopes for node in scope.node[:])
    if bytes in {type(x) for node in nodes for x in (node.name, node.op_type, *node.input[:], *node.output[:])}:
        raise ModelError(f"{name} has names that are not UTF-8")
    for tensor, may_refer in (*((x, True) for x in tensors_in(scopes)), *((x, False) for x in sparse_parts_in(scopes))):
        size = _size_of(tensor)
        if tensor.data_location == TensorProto.EXTERNAL and not model.blobs.of(tensor):
            blob = external_data_of(tensor, find_file, data_files)
            if may_refer and blob.size > LARGEST_INLINE:
                model.blobs.refer(tensor, blob)
            else:
                without_data(tensor).raw_data = blob.tobytes()
        found = model.blobs.of(tensor)
        held = found.size if found else len(tensor.raw_data)
        if held != size if held else not _lists_its_elements(tensor):
            raise ModelError(f"the data of the tensor {tensor.name!r} does not fit its type and shape")
    return replace(model, data_files=data_files)


def _lists_its_elements(tensor: TensorProto) -> bool:
    listed, count = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))), math.prod(tensor.dims)
    if BITS[tensor.data_type] < 8:  # several to a number
        return bool(listed) == bool(count)
    return listed == count * (2 if tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128) else 1)


def _size_of(tensor: TensorProto) -> int | None:
    shape, code = tensor.dims[:], tensor.data_type
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        raise ModelError(f"the tensor {tensor.name!r} has a negative extent, or more than {MOST_AXES} axes")
    if code not in BITS:
        raise ModelError(f"the tensor {tensor.name!r} has the unknown type {code} (upgrade onnx)")
    return None if code == TensorProto.STRING else -(-math.prod(shape) * BITS[code] // 8)


def external_data_of(tensor: TensorProto, find_file: Callable[[str], Blob] | None, found: dict[str, Blob]) -> Blob:
    """`found` collects the files."""
    size, entries = _size_of(tensor) or 0, {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location", ""), entries.get("offset") or "0", entries.get("length") or "0"
    if find_file is None:
        raise ModelError(f"the data of {tensor.name!r} is in the file {location!r}: pass the model's path instead")
    if not location or "\0" in location or not (offset.isdecimal() and length.isdecimal()):
        raise ModelError(f"the tensor {tensor.name!r} has no valid location, offset and length for its external data")
    file = found[location] = found.get(location) or find_file(location)
    if file.size < (needed := int(offset) + size):
        raise ModelError(f"the data file {location!r} is short: {file.size:,} bytes, where {needed:,} are needed")
    return file.part(int(offset), int(length) or size)
