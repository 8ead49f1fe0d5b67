"""The nodes of an ONNX graph that are not operators, and helpers to read an operator's operands.

An operand is a node while a graph is built and an array while it is evaluated. Any optional one may be left out.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, numpy_helper

from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import UNKNOWN_DTYPE, Several, Unranked, code_for, dtype_for, static_size
from fusewright.frontends.onnx.io.blobs import Blob, Computed, Scratch, in_memory
from fusewright.frontends.onnx.io.encoding import BITS, array_from, raw_data_of
from fusewright.frontends.onnx.io.model import LARGEST_INLINE
from fusewright.ir.graph import Graph
from fusewright.ir.node import Constant, Input, Node, Op
from fusewright.ir.types import Array, DType, TensorType
from fusewright.support.records import immutable

if TYPE_CHECKING:
    from fusewright.frontends.onnx.io.source import SourceGraph

_FITS_IN_CACHE = 1 << 18  # bytes


class Placeholder(Input):
    """An input of a graph or of a body. Names repeat between scopes, so each is known by its identity."""

    __eq__, __hash__ = object.__eq__, object.__hash__


@immutable
class Part(Op):
    """One output of a node that has several."""

    place: int
    name = "Part"

    def infer(self, *inputs: Node) -> TensorType:
        of = inputs[0].type
        assert isinstance(of, Several)
        return of.parts[self.place]

    def evaluate(self, *arrays: Array) -> Any:
        return arrays[0][self.place]


class Body(NamedTuple):
    """A subgraph. After its own inputs it takes the values of outer scopes, which are its node's last inputs."""

    attribute: str
    graph: Graph
    source: SourceGraph | None = None


@immutable
class Absent(Op):
    """An optional input that is not given."""

    def infer(self, *inputs: Node) -> TensorType:
        return Unranked()

    def evaluate(self, *arrays: Array) -> None:
        return None


ABSENT = Node(Absent())


def optional(inputs: Sequence[Any], place: int) -> Any:
    """The operand in this place, or None if it is not given."""
    return inputs[place] if place < len(inputs) and inputs[place] is not ABSENT else None


def trimmed(inputs: Sequence[Node]) -> Sequence[Node]:
    """Without the absent ones at the end, so that equal nodes are written alike."""
    while inputs and inputs[-1] is ABSENT:
        inputs = inputs[:-1]
    return inputs


def axis_in(axis: int, rank: int) -> int:
    return range(rank)[axis]


def known_dtype(*values: Node) -> DType:
    """The dtype that the values share, from whichever of them has a known one."""
    return next((each.dtype for each in values if each.dtype != UNKNOWN_DTYPE), UNKNOWN_DTYPE)


def types_around(node: Node) -> list[TensorType]:
    """The types of its operands and of its results."""
    return [each.type for each in node.inputs] + list(facts.parts_of(node.type))


def floats_in(*values: object) -> list[Array]:
    return [each for each in values if isinstance(each, np.ndarray) and facts.is_float(each.dtype)]


def has_nan(*values: object) -> bool:
    return any(np.isnan(each).any() for each in floats_in(*values))


class Weight(Constant):
    """A large tensor, or one of strings. It is known by its identity, and is read whenever its value is wanted."""

    def __init__(self, tensor: TensorProto, blob: Blob | None) -> None:
        """Without a blob, the tensor has its own data."""
        self.tensor, self.blob, self._key = tensor, blob, id(self)
        self.type = TensorType(dtype_for(tensor.data_type), tuple(tensor.dims))

    @property
    def value(self) -> Array:  # type: ignore[override]
        return array_from(self.tensor, self.blob)

    @functools.cached_property
    def first(self) -> Array:
        """Its first element, as an array of no axes. That tells most weights apart, and costs little to read."""
        return next(self._runs(self.type.dtype.itemsize))[:1].reshape(()).copy()

    @functools.cached_property
    def peak(self) -> float:
        """A bound on the magnitude of its elements. It is not finite unless they all are."""
        return float(np.max([(run.max(initial=0), -run.min(initial=0)) for run in self._runs(_FITS_IN_CACHE)]))

    def _runs(self, most_bytes: int) -> Iterator[Array]:
        """Its elements in order, a few at a time if they are in a file."""
        if self.blob and self.blob.size == self.type.nbytes and not isinstance(self.blob, Computed):
            return (np.frombuffer(piece, self.type.dtype) for piece in self.blob.pieces(most_bytes))
        return iter([self.value.reshape(-1)])

    def as_blob(self) -> Blob:
        """Its data, by which equal weights are found."""
        if self.blob:
            return self.blob
        is_text = self.type.dtype.kind == "O"
        data = repr(self.tensor.string_data[:]).encode() if is_text else raw_data_of(self.value)
        return in_memory(data)

    def infer(self, *inputs: Node) -> TensorType:
        return self.type

    def attributes(self) -> dict[str, object]:
        return {"value": "..."}


class DerivedWeight(Weight):
    """A weight that is computed from another whenever it is wanted, and so takes no room meanwhile."""

    def __init__(self, of: TensorType, base: Node, derive: Callable[[Array], Array]) -> None:
        self.base, self.depth = base, 1 + derivations(base)
        self._derive = derive
        header = TensorProto(dims=of.shape, data_type=code_for(of.dtype))  # type: ignore[arg-type]
        super().__init__(
            header, Computed(stored_bytes(of) or 0, lambda: np.ascontiguousarray(derive(base.op.evaluate())))
        )

    @property
    def value(self) -> Array:  # type: ignore[override]
        return self._derive(self.base.op.evaluate())


class Rearranged(DerivedWeight):
    """A reshape or a transpose of a weight. Its value is a view, so that packing moves the elements only once."""

    @functools.cached_property
    def first(self) -> Array:
        return first_element(self.base)

    @functools.cached_property
    def peak(self) -> float:
        return _peak_of(self.base)


class Scaled(DerivedWeight):
    """A weight times a factor. A further factor joins this one, so the product is rounded only once."""

    def __init__(self, weight: Node, factor: Array) -> None:
        """The factor is float64, and broadcasts to the weight."""
        inner = weight.op if isinstance(weight.op, Scaled) else None
        self.factor: Array = inner.factor * factor if inner else factor
        super().__init__(weight.type, inner.base if inner else weight, functools.partial(_product, self.factor))

    @functools.cached_property
    def first(self) -> Array:
        return _product(self.factor.flat[0], first_element(self.base))

    @functools.cached_property
    def peak(self) -> float:
        return _peak_of(self.base) * float(np.abs(self.factor).max(initial=0))


def _product(factor: Any, value: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.multiply(value, factor, out=np.empty_like(value), dtype=float, casting="unsafe")  # type: ignore[no-any-return]


def derivations(weight: Node) -> int:
    """How many steps it takes to compute it from one that is stored."""
    return weight.op.depth if isinstance(weight.op, DerivedWeight) else 0


def _peak_of(weight: Node) -> float:
    return weight.op.peak if isinstance(weight.op, Weight) else math.inf


def first_element(node: Node) -> Array:
    """Of a constant that has any, as an array of no axes."""
    return node.op.first if isinstance(node.op, Weight) else node.op.evaluate().flat[:1].reshape(())


@immutable(eq=False)
class KeptWeight(Op):
    """An initializer that the user keeps. It is not a constant, so nothing is folded into it."""

    weight: Constant
    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        return self.weight.infer()


def constant(value: object, dtype: DTypeLike | None = None, scratch: Scratch | None = None) -> Node:
    """A node for any array. A large one becomes a `Weight`, in the scratch file if one is given."""
    array = np.asarray(value, dtype, order="C")
    if array.dtype.kind in "OSU":
        return Node(Weight(numpy_helper.from_array(array.astype(object)), None))
    if array.nbytes <= LARGEST_INLINE:
        return Node(Constant(array))
    is_as_in_files = array.dtype.kind in "biuf" and array.itemsize > 1 and sys.byteorder == "little"
    data = array.reshape(-1).view(np.uint8).data if scratch and is_as_in_files else raw_data_of(array)
    blob = scratch.keep(data) if scratch else Computed(len(data), lambda: bytes(data))
    return Node(Weight(TensorProto(dims=array.shape, data_type=code_for(array.dtype)), blob))


def stored_bytes(of: TensorType) -> int | None:
    """Its size in a file, where several elements may share a byte. A string counts as a short one."""
    if (size := static_size(of)) is None or of.dtype == UNKNOWN_DTYPE:
        return None
    return math.ceil(size * BITS[code_for(of.dtype)] / 8)
