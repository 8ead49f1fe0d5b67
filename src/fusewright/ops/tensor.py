"""Graph values with NumPy's syntax, which expansions, layers and rules compute with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusewright.ir.node import Constant, Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.ops.registry import OPS, Definition, SymbolicArray, op
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Polynomial, Shape

WEAK_TYPES = (int, float, complex)


def _method(function: Any) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return self.__array_function__(function, (), (self, *arguments), keywords)

    return method


class NumpySyntax(SymbolicArray, NDArrayOperatorsMixin):
    """NumPy's operators, functions and methods as ways to name ops, for every kind of symbolic array."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        (target,) = keywords.pop("out", (None,))
        if method != "__call__" or keywords:
            return NotImplemented
        result = op(ufunc.__name__)(*operands)
        return result if target is None else result.astype(target.dtype)  # `x += y` only rebinds the name

    def __array_function__(self, function: Callable[..., Any], types: Any, arguments: Any, keywords: Any) -> Any:
        return op(function.__name__)(*arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return OPS["subscript"](self, key=key)

    def __bool__(self) -> bool:
        raise TypeError("the value is not known while the graph is built; use np.where")

    def astype(self, dtype: Any) -> Any:
        return OPS["cast"](self, dtype=dtype)

    @property
    def T(self) -> Any:
        return _method(np.transpose)(self)

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    min, max, argmin, argmax, any, all = map(_method, (np.min, np.max, np.argmin, np.argmax, np.any, np.all))
    clip, round = map(_method, (np.clip, np.round))


class Tensor(NumpySyntax):
    """A node. A `weak` one is a Python number whose value comes later, and promotes as Python numbers do."""

    __slots__ = ("node", "weak")

    def __init__(self, node: Node, weak: bool = False) -> None:
        self.node, self.weak = node, weak

    @classmethod
    def of(cls, op: Op, *operands: Tensor) -> Tensor:
        return cls(Node(op, *(operand.node for operand in operands)))

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def constant(self) -> Array | None:
        """The value, if it is known now."""
        return self.node.constant

    if TYPE_CHECKING:  # NumPy's stubs leave the operators untyped, and know nothing of `__array_ufunc__`

        def __add__(self, other: object) -> Tensor: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __add__
        __floordiv__ = __getitem__ = __add__

        def astype(self, dtype: object) -> Tensor: ...

        def sum(self, *arguments: object, **keywords: object) -> Tensor: ...

        def __array__(self) -> Array: ...

    @property
    def real(self) -> Any:
        return OPS["real"](self)

    @property
    def imag(self) -> Any:
        return OPS["imag"](self)

    def _apply(self, definition: Definition, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        return definition.build(*operands, **attributes)

    def __repr__(self) -> str:
        return repr(self.node)


@immutable
class Extent(Op):
    """A size, as a number to compute with."""

    size: Dim

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(np.dtype(np.int64), ())

    def evaluate(self, *arrays: Array) -> Any:
        return np.array(self.size, np.int64)

    def expand(self, *inputs: Node) -> Node | None:
        return Node(Constant(self.evaluate())) if isinstance(self.size, int) else None

    def sizes(self) -> Shape:
        return (self.size,)

    def substitute(self, sizes: Mapping[str, Dim]) -> Extent:
        return Extent(dims.substitute(self.size, sizes))


Numeric: TypeAlias = Any
"""An array or a `Tensor`, in a formula that NumPy's functions compute for either. Their stubs cannot express that."""

TensorLike: TypeAlias = Tensor | Array | np.generic | complex | Polynomial
"""What `as_tensor` takes."""


def as_tensor(operand: TensorLike) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, Polynomial):
        return Tensor(Node(Extent(operand)), weak=True)
    return Tensor.of(Constant(np.array(operand)))


def promotion_class(operand: Any) -> DType | type:
    """What an operand contributes to promotion (NEP 50): a dtype, or the Python type of a weak number."""
    if type(operand) in WEAK_TYPES:
        return type(operand)
    tensor = as_tensor(operand)
    return {"f": float, "c": complex}.get(tensor.dtype.kind, int) if tensor.weak else tensor.dtype


def as_dtype(operand: Any, dtype: DType) -> Tensor:
    """An operand in the dtype that promotion chose. A literal gets it before it becomes a node."""
    if type(operand) in WEAK_TYPES:
        return Tensor.of(Constant(np.array(operand, dtype)))
    return as_tensor(operand).astype(dtype)
