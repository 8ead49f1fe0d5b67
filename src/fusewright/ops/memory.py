"""Writes and indexed reads.

A write is pure: it gives the next version of an array, and leaves the last as it was. So no rule reasons about aliases.
Later passes give each line of versions memory of its own, and order the writes so that they can be done in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from fusewright.ir.node import Input, Node, Op
from fusewright.ir.types import NO_ARRAY, Array, TensorType
from fusewright.kernel.builder import Value, greater, lesser, select
from fusewright.ops.calls import Call
from fusewright.ops.elementwise import Elementwise, ufunc_type_rule
from fusewright.ops.tensor import Tensor, TensorLike, as_tensor
from fusewright.ops.views import Mapped, broadcast_to, coordinates
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap


@immutable
class Empty(Op):
    """Memory whose contents do not matter. `tag` tells one from another."""

    type: TensorType = field(repr=False)
    tag: object = field(default=None, repr=False)
    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        return self.type

    def evaluate(self, *arrays: Array) -> Array:
        return np.zeros(self.type.shape, self.type.dtype)

    def substitute(self, sizes: Mapping[str, Dim]) -> Empty:
        return replace(self, type=self.type.substitute(sizes))


@immutable
class Indexed(Mapped):
    """Reaches an array through a map. On `axes` the map gives 0, and the last inputs give the position."""

    axes: tuple[int, ...] = ()

    def reach(self, source_shape: Shape) -> IndexMap:
        """A map over every element that it might touch."""
        if not self.axes:
            return self.index_map
        free = IndexMap.identity((*self.index_map.shape, *(source_shape[axis] for axis in self.axes)))
        anywhere = dict(zip(self.axes, free.source[len(self.index_map.shape) :], strict=True))
        return IndexMap(free.shape, tuple(anywhere.get(axis, at) for axis, at in enumerate(self.index_map.source)))

    def key(self, indices: Sequence[Array]) -> tuple[Array, ...]:
        given = dict(zip(self.axes, indices, strict=True))
        return tuple(at + given.get(axis, 0) for axis, at in enumerate(coordinates(self.index_map)))


@immutable
class Gather(Indexed):
    """The inputs are a source and the positions, which are in range."""

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(inputs[0].dtype, self.index_map.shape)

    def evaluate(self, *arrays: Array) -> Any:
        return arrays[0][self.key(arrays[1:])]


@immutable
class Update(Indexed):
    """The inputs are a base, a value of the map's shape, and the positions. Of equal positions the last one counts."""

    bases = 1

    @property
    def name(self) -> str:
        return "scatter" if self.axes else "update"

    def infer(self, *inputs: Node) -> TensorType:
        base, value = inputs[:2]
        if value.type != TensorType(base.dtype, self.index_map.shape) or len(self.index_map.source) != base.type.rank:
            raise ValueError(f"cannot write a {value.type} to {self.index_map} of a {base.type}")
        return base.type

    def evaluate(self, *arrays: Array) -> Array:
        result = arrays[0].copy()
        result[self.key(arrays[2:])] = arrays[1] if result.ndim else arrays[1].item()
        return result

    def expand(self, *inputs: Node) -> Node | None:
        return inputs[0] if 0 in self.index_map.shape else None


@immutable
class Result(Op):
    """One of the results of an op that has several."""

    place: int
    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        (owner,) = inputs
        return owner.inputs[self.place].type if owner.op.bases else owner.op.result_types[self.place]  # type: ignore[attr-defined]

    def infer_again(self, old: Node, inputs: tuple[Node, ...]) -> TensorType:
        return self.infer(*inputs)  # the owner's own type says nothing

    def evaluate(self, *arrays: Array) -> Any:
        return arrays[0][self.place]


def is_whole_update(node: Node) -> bool:
    return isinstance(node.op, Update) and not node.op.axes and node.op.index_map.is_identity(node.shape)


def contents_of(version: Node) -> Node:
    """The value itself, if the version is one that was written whole."""
    return version.inputs[1] if is_whole_update(version) else version


def made_by(version: Node) -> tuple[Node, int] | None:
    """The node that made this version in the memory of an earlier one, and the place of that among its inputs."""
    if isinstance(version.op, Update):
        return version, 0
    if isinstance(version.op, Result) and version.inputs[0].op.bases:
        return version.inputs[0], version.op.place
    return None


def is_version(node: Node) -> bool:
    """Whether it is memory that a later write could take over."""
    return isinstance(node.op, (Empty, Update, Result, Call))


def is_memory(node: Node) -> bool:
    """Whether kernels find it in memory, if it is an array at all, and never compute it."""
    if node.is_constant:
        return node.shape != ()
    return is_version(node) or isinstance(node.op, Input) or (node.dtype.kind == "V" and node.type == NO_ARRAY)


def lineage(version: Node) -> Iterator[Node]:
    """The version, and each earlier one that has its memory."""
    yield version
    while step := made_by(version):
        writer, place = step
        version = writer.inputs[place]
        yield version


def overwrite(base: Node, value: Node) -> Node:
    """`value`, as a later version of `base`."""
    return value if base in lineage(value) else Node(Update(IndexMap.identity(base.shape)), base, value)


def update(
    base: Tensor, index_map: IndexMap, value: Tensor, positions: Mapping[int, TensorLike] | None = None
) -> Tensor:
    given = positions or {}
    indices = (_in_range(index, base.shape[axis]) for axis, index in given.items())
    return Tensor.of(Update(index_map, tuple(given)), base, broadcast_to(value, index_map.shape), *indices)


def gather(source: Tensor, index_map: IndexMap, positions: Mapping[int, TensorLike]) -> Tensor:
    """Positions broadcast to the map's shape, and count from the end if they are negative."""
    indices = (_in_range(index, source.shape[axis]) for axis, index in positions.items())
    return Tensor.of(Gather(index_map, tuple(positions)), source, *indices)


def _in_range(index: TensorLike, extent: Dim) -> Tensor:
    return CLAMPED.build(as_tensor(index).astype(np.int64), as_tensor(extent).astype(np.int64))


def _clamped(index: Value, length: Value) -> Value:
    """A bad index is for a check to report. Here it only must not reach other memory."""
    return lesser(greater(0, select(index < 0, index + length, index)), length - 1)


def _wrapped(index: Value, length: Value) -> Value:
    def divided() -> tuple[Value]:
        rest = index % length
        return (select(rest < 0, rest + length, rest),)

    usual = select(index < 0, index + length, index)
    return index.builder.rarely((usual < 0) | (usual >= length), divided, (usual,))[0]


def _clamp(index: Array, length: Array) -> Any:
    return np.minimum(np.maximum(np.where(index < 0, index + length, index), 0), length - 1)


CLAMPED = Elementwise("in_range", _clamp, ufunc_type_rule(np.remainder), _clamped, 4)
WRAPPED = Elementwise("wrapped", np.remainder, ufunc_type_rule(np.remainder), _wrapped, 4)
