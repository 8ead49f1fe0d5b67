"""Arrays as the handlers see them: with NumPy's syntax, aliasing and memory order, but symbolic sizes and values."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from fusewright.frontends.numpy.context import Context, Storage
from fusewright.frontends.numpy.handlers import (
    HANDLERS,
    DTypeArg,
    Method,
    NeedsValues,
    handler_for,
    name_of,
    unsupported,
)
from fusewright.frontends.numpy.memory_order import Placement, PlacementRule
from fusewright.ir.types import Array, DType, canonical, is_compiled
from fusewright.ops.complex_numbers import from_parts, parts_of, real_dtype
from fusewright.ops.elementwise import bitcast
from fusewright.ops.memory import update
from fusewright.ops.registry import Definition
from fusewright.ops.tensor import NumpySyntax, Tensor
from fusewright.ops.views import broadcast_to, compose_view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.sizes import Sizes

_signature = functools.cache(inspect.signature)


def call(context: Context, function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Translate a call by its handler. Arguments that the handler does not declare make it unsupported."""
    if (handler := handler_for(function)) is None:
        raise unsupported(name_of(function))
    leading = (context,) * handler.takes_context + (function,) * (function not in HANDLERS)
    try:
        _signature(handler.translate).bind(*leading, *arguments, **keywords)
    except TypeError:
        given = ", ".join(f"{key}=" for key in keywords) or "these arguments"
        raise unsupported(f"{name_of(function)} with {given}") from None
    return handler.translate(*leading, *arguments, **keywords)


def _calling(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: call(self.context, function, self, *arguments, **keywords)


@immutable(eq=False)
class Symbolic(NumpySyntax):
    """An array or a NumPy scalar: a whole `Storage`, or with an index map, a view of one."""

    context: Context
    storage: Storage
    index_map: IndexMap | None = None
    part: int | None = None
    """0 or 1 for the real or the imaginary parts of a complex storage."""
    is_scalar: bool = False
    is_writeable: bool = True
    seen_as: DType | None = None
    """For a view that takes the same bits for another dtype."""

    @property
    def sizes(self) -> Sizes:
        return self.context.sizes

    @property
    def shape(self) -> Shape:
        return self.index_map.shape if self.index_map else self.storage.tensor.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def dtype(self) -> DType:
        return self._stored_dtype if self.seen_as is None else self.seen_as

    @property
    def _stored_dtype(self) -> DType:
        return self.storage.tensor.dtype if self.part is None else real_dtype(self.storage.tensor.dtype)

    @property
    def tensor(self) -> Any:
        """The value that it has now."""
        return bitcast(self._elements if self.part is None else parts_of(self._elements)[self.part], self.dtype)

    @property
    def _elements(self) -> Any:
        return compose_view(self.storage.tensor, self.index_map) if self.index_map else self.storage.tensor

    @functools.cached_property
    def placement(self) -> Placement:
        if self.index_map is None:
            return self.storage.placement
        return Placement(self.shape, "view", (self.storage.placement,), self.dtype.itemsize, index_map=self.index_map)

    def placement_like(self, rule: PlacementRule) -> Placement:
        """For a result of this shape, whose memory order follows from this array's."""
        return Placement(self.shape, rule, (self.placement,))

    def viewed(self, index_map: IndexMap, is_writeable: bool = True) -> Symbolic:
        """The map must be one that strides could express. A scalar has no memory to share, so it is copied."""
        if self.is_scalar:
            return Symbolic(self.context, Storage(self.tensor, self.placement), index_map, is_writeable=is_writeable)
        combined = self.index_map.then(index_map) if self.index_map else index_map
        return replace(self, index_map=combined, is_writeable=self.is_writeable and is_writeable)

    def dummy(self) -> Array:
        """An array of this shape and dtype that takes no memory, for NumPy to check arguments against."""
        return np.broadcast_to(np.ones((), self.dtype), self.sizes.peek_shape(self.shape))

    def write(self, value: Any) -> None:
        """Store a tensor in every element. It must have this dtype, and extents that are 1 or the same expressions."""
        storage, value = self.storage, broadcast_to(value, self.shape)
        storage.is_written = True
        if value.node is self.tensor.node or self.sizes.is_empty(self.shape):
            return
        value = bitcast(value, self._stored_dtype)
        if self.part is not None:
            value = from_parts(*(value if n == self.part else old for n, old in enumerate(parts_of(self._elements))))
        if self.index_map is None or self.index_map.is_identity(storage.tensor.shape):
            storage.tensor = Tensor(value.node)
        else:
            storage.advance(update(Tensor(storage.settled()), self.index_map, value).node)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        return call(self.context, ufunc if method == "__call__" else getattr(ufunc, method), *operands, **keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        return call(self.context, function, *arguments, **keywords)

    def _apply(self, definition: Definition, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        return call(self.context, definition, *operands, **attributes)

    def _needs_values(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NeedsValues

    __getitem__, __setitem__, __pow__ = map(_calling, (operator.getitem, operator.setitem, operator.pow))
    astype, copy, reshape = (_calling(Method(name)) for name in ("astype", "copy", "reshape"))
    __bool__ = __index__ = __int__ = __float__ = __array__ = __iter__ = _needs_values


def compiled_dtype(dtype: DTypeArg) -> DType:
    given = np.dtype(dtype)
    if not is_compiled(given):
        raise unsupported(f"the dtype {given}")
    return canonical(given)


def new_array(context: Context, tensor: Any, placement: Placement | None = None, *, as_scalar: bool = True) -> Symbolic:
    """A result in memory of its own, by default in C order. Most of NumPy gives a scalar where that has no axes."""
    placement = replace(placement or Placement(tensor.shape, "C"), itemsize=compiled_dtype(tensor.dtype).itemsize)
    return Symbolic(context, Storage(Tensor(tensor.node), placement), is_scalar=as_scalar and not tensor.shape)


def are_equal(sizes: Sizes, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Whether two shapes are equal in this call. Guards then keep them so."""
    return len(a) == len(b) and all(map(sizes.equate, a, b))
