"""The type of a value in the graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

WRITEABLE, WARNS_ON_WRITE = 1 << 10, 1 << 31  # among an array's flags


def may_write(array: Array) -> bool:
    """Without a warning, as `broadcast_arrays`' results give even if `.writeable` is read."""
    return getattr(array.flags, "num", WRITEABLE) & (WRITEABLE | WARNS_ON_WRITE) == WRITEABLE


_DOUBLES: dict[DType, DType] = {each: each for each in map(np.dtype, "dD")}


def canonical(dtype: DType) -> DType:
    """float64 for a long double that equals it, as on Windows and Apple's processors; likewise for complex numbers.

    NumPy mixes the two up there: once it has been asked about long double, `np.finfo(float)` answers in that.
    """
    return _DOUBLES.get(dtype, dtype)


def is_compiled(dtype: DType) -> bool:
    """Whether kernels can hold this dtype."""
    return dtype.isnative and (dtype.kind in "biu" or canonical(dtype).char in "efdFD")


@immutable
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype.char in "gG":
            object.__setattr__(self, "dtype", canonical(self.dtype))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> Dim:
        return dims.product(self.shape) * self.dtype.itemsize

    def substitute(self, sizes: Mapping[str, Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(dims.substitute(extent, sizes) for extent in self.shape))

    def __str__(self) -> str:
        return "()" if self == NO_ARRAY else f"{self.dtype}[{', '.join(map(str, self.shape))}]"


NO_ARRAY = TensorType(np.dtype("V0"), ())
"""The type of a node that has several results, or that is only something to wait for."""
