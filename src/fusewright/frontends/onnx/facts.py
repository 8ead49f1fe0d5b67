"""What is known of a value in an ONNX graph: perhaps nothing, perhaps its shape, perhaps even its contents.

Types carry all of the inference. An extent is a polynomial in symbols, and so is each element of a short integer
tensor. An extent that no expression gives is a new symbol. Rebuilding may change those, so no op holds one.
Asking for a fact that is not known raises `NotKnown`, which declines the rule that asked.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, TensorShapeProto, TypeProto, helper

from fusewright.frontends.onnx.io.encoding import DTYPES
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY, Array, DType, TensorType
from fusewright.support.records import immutable, memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Compound, Dim, Polynomial, Shape

UNKNOWN_DTYPE = NO_ARRAY.dtype
BOOL, INT32, INT64 = map(np.dtype, (np.bool_, np.int32, np.int64))
FLOATS = tuple(map(np.dtype, (np.float16, np.float32, np.float64)))
MOST_CONTENTS = 128
SMALL_CASES = 32
"""What algebra shows for large values of a symbol is tried for this many small ones."""

_LARGEST_EXPRESSION = 8  # terms, or divisions and clamps; each step on a larger one would take ever longer
_NOT_NAMES = ("", "?", "None", "-1", "*")  # what some exporters write for any dynamic extent
_TENSOR_KINDS = ("tensor_type", "sparse_tensor_type")
_serial = itertools.count()


class NotKnown(Exception):
    """A fact that was asked for cannot be told before the model runs."""


@immutable
class SizeTensor(TensorType):
    """A few integers or bools that follow from shapes."""

    contents: tuple[Dim | None, ...]
    """In C order. None is an element that is not known."""


class Unranked(TensorType):
    """A tensor of unknown rank, and perhaps of unknown dtype. With a `proto`, a sequence, a map or an optional."""

    proto: TypeProto | None

    def __init__(self, dtype: DType = UNKNOWN_DTYPE, proto: TypeProto | None = None) -> None:
        vars(self).update(dtype=dtype, proto=proto)

    @property
    def shape(self) -> Shape:
        raise NotKnown("the rank is not known")

    def substitute(self, sizes: Mapping[str, Dim]) -> TensorType:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unranked) and (self.dtype, self.proto) == (other.dtype, other.proto)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return "?" if self.dtype == UNKNOWN_DTYPE else f"{self.dtype}[...]"

    __str__ = __repr__


@immutable
class Several(TensorType):
    """The type of a node that has more than one output."""

    parts: tuple[TensorType, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parts))})"


def several(parts: Iterable[TensorType]) -> Several:
    return Several(UNKNOWN_DTYPE, (), tuple(parts))


def parts_of(of: TensorType) -> tuple[TensorType, ...]:
    """The type of each output of a node."""
    return of.parts if isinstance(of, Several) else (of,)


def shape_if_known(of: TensorType) -> Shape | None:
    return None if isinstance(of, Unranked | Several) else of.shape


def rank_if_known(of: TensorType) -> int | None:
    return None if isinstance(of, Unranked | Several) else of.rank


def symbols_of(*types: TensorType) -> frozenset[str]:
    sizes: list[Dim] = []
    for each in types:
        for part in parts_of(each):
            sizes += (*(shape_if_known(part) or ()), *getattr(part, "contents", ()))
    return dims.symbols(*sizes)


def static_size(of: TensorType) -> int | None:
    """The number of elements, unless it is dynamic."""
    shape = shape_if_known(of)
    return None if shape is None or Polynomial in map(type, shape) else math.prod(shape)  # type: ignore[return-value]


def bulk(of: TensorType) -> int:
    """For judging work: the size, if empty and unknown axes had one element. NumPy walks the others all the same."""
    return math.prod(max(x, 1) for x in shape_if_known(of) or () if isinstance(x, int))


@functools.cache
def is_float(dtype: DType) -> bool:
    """Whether it is a float of any width. NumPy has no kind for the narrow ones."""
    return "float" in dtype.name


# Symbols. What a model calls an extent is in brackets, since it may be any text, even `n + 1`. Exporters give one name
# to extents that differ, so only its first use is `[name]`. Later ones are other symbols: `2[name]`, `3[name]`.
# A symbol that ends in `+` is never zero.


def is_a_name(text: str) -> bool:
    return text not in _NOT_NAMES


def extent_named(name: str, use: int = 1) -> Dim:
    return dims.symbol(f"{use if use > 1 else ''}[{name}]") if is_a_name(name) else fresh()


def name_of_extent(extent: Dim) -> str | None:
    """The model's name for it, if it is the extent that first had that name."""
    symbol = dims.symbol_name(extent) or ""
    return symbol[1 : symbol.rindex("]")] if symbol.startswith("[") else None


def by_names(size: Dim) -> Dim:
    """What the size would be if extents with one name were equal. They mostly are, so this makes a good guess."""
    named = (symbol for symbol in dims.symbols(size) if "[" in symbol)
    return dims.substitute(size, {x: dims.symbol(x[x.index("[") : x.rindex("]") + 1]) for x in named})


def as_positive(symbol: str) -> Dim:
    """The symbol for the same extent, once it is known not to be zero."""
    return dims.symbol(symbol.removesuffix("+") + "+")


def fresh() -> Dim:
    return dims.symbol(f"?{next(_serial)}")


def some_function_of(*arguments: object) -> Dim:
    """The same symbol for the same arguments, so that identical layers get identical shapes."""
    return dims.symbol(_name_for(*arguments))


def _name_for(*arguments: object) -> str:
    return "?" + hashlib.blake2b(repr(arguments).encode(), digest_size=12).hexdigest()


def tamed(extent: Dim) -> Dim:
    """The extent, or an opaque symbol if its expression has grown too large."""
    return some_function_of(extent) if is_unwieldy(extent) else extent


@memoized
def is_unwieldy(size: Dim) -> bool:
    if isinstance(size, int):
        return False
    degree = max(len(factors) for factors, _ in size.terms)
    return max(len(size.terms), len(dims.compounds(size)), degree) > _LARGEST_EXPRESSION


def is_never_negative(size: Dim, extents: Shape) -> bool:
    """Given that these are the extents of some tensor. `n - 2` might be negative, but not beside an extent `n - 3`."""
    rest = size
    for extent in extents:
        if not isinstance(extent, int) and not isinstance(rest, int):
            rest = dims.exact_quotient(rest, extent) or rest
    if dims.is_nonnegative(size) or dims.is_nonnegative(rest):
        return True
    names = dims.symbols(rest)
    if len(names) != 1:
        return False
    (name,), related = names, [extent for extent in extents if dims.symbols(extent) == names]
    return bool(dims.is_nonnegative(dims.substitute(rest, {name: dims.symbol(name) + SMALL_CASES}))) and all(
        dims.evaluate(rest, {name: n}) >= 0 or min(dims.evaluate_all(related, {name: n}), default=0) < 0
        for n in range(SMALL_CASES)
    )


class _Joined(str):
    """The name of the extent that broadcasting several others gives. Each of them is that extent, or is 1."""

    parts: frozenset[Dim] = frozenset()


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    if len(distinct := set(shapes) - {()}) == 1:
        return distinct.pop()
    return tuple(map(_joined, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))


def _joined(extents: tuple[Dim, ...]) -> Dim:
    distinct = set(extents) - {1}
    if len(distinct) < 2:
        return distinct.pop() if distinct else 1
    fixed = [extent for extent in distinct if isinstance(extent, int)]
    if len(fixed) > 1:
        raise ValueError(f"the extents {fixed} do not broadcast")
    if fixed:
        return fixed[0]
    parts = frozenset().union(*map(_broadcast_from, distinct))
    parts = frozenset(part for part in parts if _uncapped(part) not in parts)
    if len(parts) == 1:
        return next(iter(parts))
    guesses = set(map(by_names, parts))
    shared_name = name_of_extent(guesses.pop()) if len(guesses) == 1 else None
    # Symbols are interned by their text, so no plain one may have this.
    name = _Joined(f"{_name_for(*sorted(map(str, parts)))}{f'[{shared_name}]' if shared_name else ''}")
    if len(parts) <= _LARGEST_EXPRESSION:
        name.parts = parts
    return dims.symbol(name)


def _broadcast_from(extent: Dim) -> frozenset[Dim]:
    symbol = dims.symbol_name(extent)
    return symbol.parts if isinstance(symbol, _Joined) and symbol.parts else frozenset([extent])


def _uncapped(extent: Dim) -> Dim | None:
    """`n` for `min(n, 512)`, the length of a table of positions. If the two broadcast, they give `n`."""
    match dims.terms(extent):
        case (((Compound("min", left, right),), 1),):
            for size, cap in (left, right), (right, left):
                if isinstance(cap, int) and cap > 0:
                    return size
    return None


def is_zero_with(size: Dim, other: Dim) -> bool:
    """Whether `size` is sure to be zero wherever `other` is."""
    if size == 0 or other == 0:
        return size == 0
    return zeroing_factors(other) <= zeroing_factors(size) or dims.exact_quotient(size, other) is not None


def zeroing_factors(size: Dim) -> frozenset[Dim]:
    """Sizes such that this one is zero just where one of them is."""
    if dims.is_nonnegative(size - 1):
        return frozenset()
    (factors, _), *others = dims.terms(size)
    if others:
        return frozenset([size])
    parts = (part for factor in factors for part in _broadcast_from(dims.from_factor(factor)))
    uncapped = (_uncapped(part) or part for part in parts)
    return frozenset(each for each in uncapped if not (dims.symbol_name(each) or "").endswith("+"))


# Contents


def contents(value: Node | Array) -> Array:
    """The elements of a small tensor of integers or bools, as an array of ints, size expressions and None."""
    if isinstance(value, np.ndarray):
        return value.astype(object)
    of, size = value.type, static_size(value.type)
    if size is None or size > MOST_CONTENTS or of.dtype.kind not in "biu":
        raise NotKnown("an operand is not a short list of integers")
    if isinstance(of, SizeTensor):
        elements = list(of.contents)
    else:
        elements = [None] * size if value.constant is None else list(map(int, value.constant.flat))
    return np.fromiter(elements, object, size).reshape(dims.evaluate_all(of.shape, {}))


def sizes_in(value: Node | Array) -> list[Any]:
    elements = contents(value).ravel().tolist()
    if None in elements:
        raise NotKnown("an operand is known only at run time")
    return elements


def integers_in(value: Node | Array) -> list[int]:
    elements = sizes_in(value)
    if dims.symbols(*elements):
        raise NotKnown("an operand depends on a dynamic size")
    return elements


def with_contents(of: TensorType, elements: Array) -> TensorType:
    """The type with these contents. An element that is too complex, or might overflow the dtype, becomes unknown."""
    limit = 1 if of.dtype == BOOL else np.iinfo(of.dtype).max

    def checked(size: Dim | None) -> Dim | None:
        if size is None or is_unwieldy(size) or any(not -limit - 1 <= count <= limit for _, count in dims.terms(size)):
            return None
        return int(size) if isinstance(size, int) else size

    known = tuple(map(checked, elements.flat))
    return of if all(each is None for each in known) else SizeTensor(of.dtype, of.shape, known)


# To and from ONNX's descriptions of types


def dtype_for(code: int) -> DType:
    return DTYPES.get(code, UNKNOWN_DTYPE)


def code_for(dtype: DType) -> int:
    return TensorProto.UNDEFINED if dtype == UNKNOWN_DTYPE else helper.np_dtype_to_tensor_dtype(dtype)


def type_from(proto: TypeProto, named: Callable[[str], Dim] | None) -> TensorType:
    """`named` gives the extent that a name stands for. Without it, only the dtype and the rank are believed."""
    if not proto.HasField("tensor_type"):
        return Unranked(proto=without_shapes(proto) if proto.WhichOneof("value") else None)
    dtype = dtype_for(proto.tensor_type.elem_type)
    if not proto.tensor_type.HasField("shape"):
        return Unranked(dtype)
    extents: list[Dim] = []
    for each in proto.tensor_type.shape.dim:
        if named and fixed_extent(each) is not None:
            extents.append(each.dim_value)
        else:
            extents.append(named(each.dim_param) if named and each.dim_param else fresh())
    return TensorType(dtype, tuple(extents))


def proto_from(of: TensorType, name_of: Callable[[Dim], str | None]) -> TypeProto:
    if isinstance(of, Unranked) and of.dtype == UNKNOWN_DTYPE:
        return of.proto or TypeProto()
    shape = shape_if_known(of)
    extents = None if shape is None else [each if isinstance(each, int) else name_of(each) for each in shape]
    return helper.make_tensor_type_proto(code_for(of.dtype), extents)


def fixed_extent(dimension: TensorShapeProto.Dimension) -> int | None:
    """Some exporters write a negative number for a dynamic extent."""
    return dimension.dim_value if dimension.HasField("dim_value") and dimension.dim_value >= 0 else None


def states_a_type(proto: TypeProto) -> bool:
    item = item_type(proto)
    kind = item.WhichOneof("value")
    return bool(getattr(item, kind).elem_type if kind in _TENSOR_KINDS else kind)


def item_type(proto: TypeProto) -> TypeProto:
    """The type inside any sequences and optionals."""
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    return proto


def without_shapes(proto: TypeProto) -> TypeProto:
    copy: TypeProto = TypeProto.FromString(proto.SerializeToString())
    item = item_type(copy)
    if (kind := item.WhichOneof("value")) in _TENSOR_KINDS:
        getattr(item, kind).ClearField("shape")
    return copy
