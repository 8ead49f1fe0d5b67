"""Nodes, and what every op tells the compiler about itself."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar

import numpy as np

from fusewright.ir.types import Array, DType, TensorType
from fusewright.support.dag import InternTable
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim, Shape

LARGEST_CONSTANT_COMPARED = 4096  # bytes; a larger one is known by its identity


class Op:
    """A computation and its attributes. Ops are immutable, and equal ops compute equal results.

    There are three tiers. A primitive is one that the scheduler can place in a plan. A composite has an
    `expand`. Any other op is opaque: passes work around it, and fold it if it has a reference.

    It is no `ABC`, which would make each of the passes' many `isinstance` tests several times slower.
    """

    has_reference: ClassVar[bool] = True

    @property
    def bases(self) -> int:
        """How many of the first inputs it gives a new version of, which a plan keeps in the same memory."""
        return 0

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def identity(self) -> Hashable:
        """What nodes are interned by. It is equal for equal ops, and may be quicker to hash than they are."""
        return self

    @abstractmethod
    def infer(self, *inputs: Node) -> TensorType:
        """The type of the result. Raises if the inputs do not suit the op."""

    def infer_again(self, old: Node, inputs: tuple[Node, ...]) -> TensorType:
        """The type of a node of this op that takes the place of `old`, on new inputs.

        It is kept, symbols and all, if theirs are and none has become a leaf, which might be a constant. So a change
        costs little in the nodes after it.
        """
        for before, after in zip(old.inputs, inputs, strict=True):
            if after is not before and (after.type is not before.type or not after.inputs):
                of = self.infer(*inputs)
                return old.type if of == old.type else of
        return old.type

    def evaluate(self, *arrays: Any, **options: Any) -> Any:
        """The reference: this op in NumPy. Its attributes hold no symbols by then."""
        raise NotImplementedError(f"{self.name} has no reference")

    def expand(self, *inputs: Node) -> Node | None:
        """The same result from simpler ops, if there is such a thing."""
        return None

    def operands(self, inputs: tuple[Node, ...]) -> tuple[Node, ...]:
        """Those of a node's inputs that a pattern names."""
        return inputs

    def sizes(self) -> Shape:
        """The size expressions among its attributes."""
        return ()

    def substitute(self, sizes: Mapping[str, Dim]) -> Op:
        """This op with symbols in its attributes replaced."""
        return self

    def attributes(self) -> dict[str, object]:
        """What the printer shows beside the name."""
        fields = getattr(self, "__dataclass_fields__", {}).values()
        return {field.name: getattr(self, field.name) for field in fields if field.repr}


class Node:
    """An op applied to other nodes.

    Nodes are immutable and interned (hash-consed): building the same one twice gives one object. That is value
    numbering, so common subexpression elimination (CSE) needs no pass.
    """

    __slots__ = ("__weakref__", "inputs", "is_constant", "op", "type")
    _table: ClassVar[InternTable[Node]] = InternTable()

    op: Op
    inputs: tuple[Node, ...]
    type: TensorType
    is_constant: bool
    """Unlike `constant`, this does not read the value, which may be a weight that is still in its file."""

    def __new__(cls, op: Op, *inputs: Node) -> Node:
        return cls._table.get((op.identity, *map(id, inputs)), _new_node, op, inputs, None)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def constant(self) -> Array | None:
        return self.op.value if self.is_constant else None  # type: ignore[attr-defined]

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        if inputs == self.inputs:
            return self
        return self._table.get((self.op.identity, *map(id, inputs)), _new_node, self.op, inputs, self)

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


def _new_node(op: Op, inputs: tuple[Node, ...], old: Node | None) -> Node:
    node = object.__new__(Node)
    node.op, node.inputs, node.is_constant = op, inputs, isinstance(op, Constant)
    node.type = op.infer(*inputs) if old is None else op.infer_again(old, inputs)
    return node


@immutable
class Input(Op):
    """A value that the caller supplies."""

    label: str
    type: TensorType = dataclasses.field(repr=False)
    has_reference = False

    def infer(self, *inputs: Node) -> TensorType:
        return self.type

    def substitute(self, sizes: Mapping[str, Dim]) -> Input:
        return Input(self.label, self.type.substitute(sizes))


class Constant(Op):
    """A known array. Nobody may change a large one afterwards.

    Interning shares a small one among all constants with its bytes, so it is frozen, and copied unless
    it `is_private`.
    """

    def __init__(self, value: Array | np.generic, *, is_private: bool = False) -> None:
        self.value = np.asarray(value)
        is_small = self.value.nbytes <= LARGEST_CONSTANT_COMPARED
        if is_small:
            self.value = self.value if is_private else np.array(self.value)
            self.value.setflags(write=False)
        # Bytes, not values: 0.0 and -0.0 differ, and NaN equals itself.
        contents = self.value.tobytes() if is_small else id(self.value)
        self._key: Hashable = (self.value.dtype, self.value.shape, contents)

    @property
    def identity(self) -> Hashable:
        return self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)

    def evaluate(self, *arrays: Array) -> Array:
        return self.value

    def attributes(self) -> dict[str, object]:
        return {"value": self.value.tolist() if self.value.size <= 8 else "..."}
