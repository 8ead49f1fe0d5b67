"""The stand-ins for arrays and NumPy scalars that the user's function computes with."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np

from fusewright.ir.types import DType
from fusewright.ops.registry import Definition
from fusewright.ops.syntax import NumpySyntax
from fusewright.ops.tensor import Tensor
from fusewright.trace.memory_order import Placement
from fusewright.trace.storage import Storage, Window
from fusewright.trace.tape import P, R, Tape, operation, recording, unsupported

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""What to do for each NumPy function, and for the few operations that are not one, by name."""


def handles(*keys: Any) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def register(handler: Callable[P, R]) -> Callable[P, R]:
        HANDLERS.update(dict.fromkeys(keys, operation(handler)))
        return handler

    return register


def _handle(key: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if key not in HANDLERS:
        raise unsupported(name)
    if keywords:
        try:
            inspect.signature(HANDLERS[key]).bind(*arguments, **keywords)
        except TypeError:
            if callable(key):
                inspect.signature(key).bind(*arguments, **keywords)  # NumPy may not take them either
            raise unsupported(f"{name} with {', '.join(f'{keyword}=' for keyword in keywords)}") from None
    return HANDLERS[key](*arguments, **keywords)


def _delegate(key: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: _handle(key, f".{getattr(key, '__name__', key)}", arguments, keywords)


def _needs_values(what: str) -> Callable[..., NoReturn]:
    def refuse(self: Any, *arguments: Any, **keywords: Any) -> NoReturn:
        raise unsupported(f"{what}: it needs the array's values, which are not known until the compiled code runs")

    return refuse


class Traced(NumpySyntax):
    """Its only public names are those of an ndarray, so that the user's code cannot tell."""

    __slots__ = ("__weakref__", "_window")
    _is_scalar: ClassVar[bool]

    def __init__(self, window: Window) -> None:
        self._window = window
        window.tape.stand_ins[id(self)] = self

    @property
    def dtype(self) -> DType:
        return self._window.storage.tensor.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self._window.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(window_of(self).tape.sizes.pin, self._window.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def real(self) -> Traced:
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if method != "__call__":
            raise unsupported(f"np.{ufunc.__name__}.{method}")
        return HANDLERS["ufunc"](ufunc, *operands, **keywords)

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        return _handle(function, name, arguments, keywords)

    def __eq__(self, other: Any) -> Any:
        return HANDLERS["=="](self, other, operator.eq)

    def __ne__(self, other: Any) -> Any:
        return HANDLERS["=="](self, other, operator.ne)

    def _apply(self, definition: Definition, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        return HANDLERS["op"](definition, operands, attributes)

    __getitem__, __pow__, __rpow__ = map(_delegate, ("subscript", "**", "reflected **"))
    astype, copy, reshape, transpose = map(_delegate, ("astype", "copy", "reshape", "transpose"))
    squeeze, swapaxes, conj, conjugate = map(_delegate, (np.squeeze, np.swapaxes, np.real, np.real))
    __bool__ = _needs_values("a branch on array data (np.where does the same without one)")
    __float__, __int__, __complex__ = map(_needs_values, ("float() of an array", "int() of an array", "complex()"))
    __index__, __round__, __contains__ = map(_needs_values, ("an array as an index or a count", "round()", "`in`"))
    __array__ = _needs_values("a call that makes a real ndarray of its argument (to change the dtype, use .astype)")
    __str__ = __format__ = _needs_values("printing an array")
    __reduce_ex__ = _needs_values("pickling an array")

    def __copy__(self, *memo: Any) -> Any:
        return self.copy(order="K")

    __deepcopy__ = __copy__

    def __getattr__(self, name: str) -> Any:
        if hasattr(self.__class__, name) and not name.startswith("__"):
            raise unsupported(f"the attribute .{name}")
        raise AttributeError(f"'numpy.{self.__class__.__name__}' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<traced {self._window.tensor.node.type}>"


class TracedArray(Traced):
    __slots__ = ()
    _is_scalar = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as it does for the array."""
        return np.ndarray

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return window_of(self).tape.sizes.pin(self._window.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise unsupported("assignment to part of an array (np.where makes a new array instead)")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_window" and hasattr(np.ndarray, name):
            raise unsupported(f"assignment to .{name}")
        super().__setattr__(name, value)


class TracedScalar(Traced):
    """A NumPy scalar. It cannot change, so `+=` makes a new one."""

    __slots__ = ()
    _is_scalar = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, list | tuple | str):
            raise unsupported("repeating a sequence by a computed number")
        return self.__array_ufunc__(np.multiply, "__call__", self, other)

    __rmul__ = __mul__

    def _makes_a_new_one(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _makes_a_new_one
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _makes_a_new_one
    __hash__ = _needs_values("hashing a scalar")
    __iter__ = None


def is_traced(value: Any) -> bool:
    return issubclass(type(value), Traced)


def window_of(array: Traced) -> Window:
    recording(array._window.tape)
    return array._window


def new_array(tape: Tape, tensor: Tensor, placement: Placement, *, as_scalar: bool = True) -> Traced:
    """A result in memory of its own. Most of NumPy gives a scalar where that would have no axes."""
    tape.note(tensor.node)
    window = Window(tape, Storage(Tensor(tensor.node), placement))
    return TracedScalar(window) if as_scalar and not tensor.shape else TracedArray(window)
