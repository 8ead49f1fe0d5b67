"""`OrtValue`: what a model takes or gives, as ONNX Runtime wraps it. Here a tensor is a NumPy array on the host."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.session.growing import is_cache

# The types that NumPy has, by their numbers in ONNX's `TensorProto.DataType`.
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    8: "object",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
}
_NUMBERS = {name: number for number, name in _DTYPES.items()}
_SPELLINGS = {"float32": "float", "float64": "double", "object": "string"}


class OrtValue:
    """A tensor, a sequence, a map, or nothing. A tensor shares the memory of the array that it was made from."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_host(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        """The same bits, as elements of a type that NumPy may lack."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise RuntimeError(f"an element of {data.dtype} does not have the size of one of {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_host(device_type)
        return cls(np.zeros(shape, dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> NDArray[Any]:
        if not isinstance(self._value, np.ndarray):
            raise RuntimeError("the OrtValue holds no tensor")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    @property
    def dtype(self) -> np.dtype[Any]:
        """By this a model knows that the elements have a type, and are not to be converted like Python's numbers."""
        return self.numpy().dtype

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence() and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({_SPELLINGS.get(self.dtype.name, self.dtype.name.replace('_', ''))})"

    def element_type(self) -> int:
        if self.dtype.name in _NUMBERS:
            return _NUMBERS[self.dtype.name]
        from onnx import helper

        return helper.np_dtype_to_tensor_dtype(self.dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data if self.numpy().size else 0

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(each, np.ndarray) for each in self._value)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size):
            raise RuntimeError(f"the OrtValue has {own.size} elements of {own.dtype}, not {new.size} of {new.dtype}")
        own[...] = new.reshape(own.shape)


def unwrapped(value: Any) -> Any:
    """What one of our values holds, or one of ONNX Runtime's. Anything else is left as it is.

    A cache does not count as fed back, so that the next one is in C order too: its address may be asked for.
    """
    if isinstance(value, OrtValue):
        value = value._value
    elif hasattr(value, "is_tensor_sequence"):
        value = value.numpy()
    return value.view() if is_cache(value) else value


def require_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UnsupportedError(f"a model's inputs and outputs are in the host's memory, not on {device_type!r}")


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """Of one of ONNX's numbers, or of whatever NumPy takes for a dtype."""
    if not isinstance(element_type, int):
        return cast("np.dtype[Any]", np.dtype(element_type))
    if element_type in _DTYPES:
        return np.dtype(_DTYPES[element_type])
    from onnx import helper

    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(element_type)
    return dtype


def array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    """A view of memory that the caller owns, and keeps for as long as it is bound."""
    dtype, extents = dtype_of(element_type), tuple(map(int, shape))
    if dtype.hasobject or "int4" in dtype.name or "int2" in dtype.name or "float4" in dtype.name:
        raise UnsupportedError(f"strings, and elements smaller than a byte, cannot be bound by address ({dtype})")
    if 0 in extents:
        return np.empty(extents, dtype)
    if not address:
        raise RuntimeError("a tensor cannot be bound to the address 0")
    interface = {"shape": extents, "typestr": f"|V{dtype.itemsize}", "data": (address, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def dtype_name_of(type_text: str) -> str:
    """Of a tensor's type as a session spells it: "float32" for "tensor(float)"."""
    element = type_text.removeprefix("tensor(").removesuffix(")")
    return next((name for name, spelling in _SPELLINGS.items() if spelling == element), element)
