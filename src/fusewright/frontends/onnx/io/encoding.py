"""How a file encodes tensors and attributes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto, TypeProto, helper, numpy_helper

from fusewright.frontends.onnx.attributes import Attribute, AttributeType
from fusewright.frontends.onnx.io.blobs import Blob
from fusewright.frontends.onnx.io.model import Blobs
from fusewright.ir.types import Array, DType

DTYPES: dict[int, DType] = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
"""By the number that a file gives each."""

_SUB_BYTE = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
BITS = {code: _SUB_BYTE.get(TensorProto.DataType.Name(code), 8 * dtype.itemsize) for code, dtype in DTYPES.items()}
"""How many an element takes in a file."""

_AS_IN_MEMORY = {
    code: dtype for code, dtype in DTYPES.items() if BITS[code] >= 8 and dtype.kind != "O" and sys.byteorder == "little"
}


def array_from(tensor: TensorProto, blob: Blob | None = None) -> Array:
    """Without a blob, the tensor has its own data."""
    dtype = _AS_IN_MEMORY.get(tensor.data_type)
    if dtype is not None and blob is not None:
        return blob.read().view(dtype).reshape(tensor.dims[:])
    if dtype is not None and (data := tensor.raw_data) and not tensor.HasField("segment"):
        return np.frombuffer(data, dtype).reshape(tensor.dims[:])
    if blob is not None:
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=blob.tobytes())
    return numpy_helper.to_array(tensor)


def raw_data_of(array: Array) -> bytes:
    """Its elements as a file has them: little-endian, and several to a byte if they are that small."""
    return numpy_helper.from_array(array).raw_data


def _frozen(tensor: TensorProto, blobs: Blobs) -> Array:
    array = array_from(tensor, blobs.of(tensor))
    array.flags.writeable = False
    return array


_VALUES: dict[int, Callable[[AttributeProto, Blobs], Any]] = {
    AttributeType.FLOAT: lambda proto, _: proto.f,
    AttributeType.INT: lambda proto, _: proto.i,
    AttributeType.STRING: lambda proto, _: proto.s.decode(),
    AttributeType.TENSOR: lambda proto, blobs: _frozen(proto.t, blobs),
    AttributeType.TYPE: lambda proto, _: proto.tp.SerializeToString(),
    AttributeType.FLOATS: lambda proto, _: tuple(proto.floats[:]),
    AttributeType.INTS: lambda proto, _: tuple(proto.ints[:]),
    AttributeType.STRINGS: lambda proto, _: tuple(map(bytes.decode, proto.strings[:])),
    AttributeType.TENSORS: lambda proto, blobs: tuple(_frozen(each, blobs) for each in proto.tensors),
    AttributeType.TYPES: lambda proto, _: tuple(each.SerializeToString() for each in proto.type_protos),
}
_TYPES = {each.value: each for each in AttributeType}


def attribute_from(proto: AttributeProto, blobs: Blobs) -> Attribute:
    """Any but a body. The value of text that is not UTF-8 is its bytes."""
    code = proto.type
    if code not in _VALUES or proto.ref_attr_name:
        return Attribute(AttributeType.OPAQUE, None, proto)
    try:
        return Attribute(_TYPES[code], _VALUES[code](proto, blobs), proto)
    except (ValueError, TypeError):
        return Attribute(AttributeType.OPAQUE, proto.s or tuple(proto.strings) or None, proto)


def attribute_proto(name: str, attribute: Attribute) -> AttributeProto:
    """With all its data, whether or not it was read from a file."""
    value = attribute.value
    match attribute.type:
        case AttributeType.TENSOR:
            value = numpy_helper.from_array(value)
        case AttributeType.TENSORS:
            value = list(map(numpy_helper.from_array, value))
        case AttributeType.TYPE:
            value = TypeProto.FromString(value)
        case AttributeType.TYPES:
            value = list(map(TypeProto.FromString, value))
    return helper.make_attribute(name, value, attr_type=attribute.type.value)
