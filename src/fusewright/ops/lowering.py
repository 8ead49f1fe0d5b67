"""What a layer has at hand while it is lowered to primitives: the sizes of one run, and ways to rely on them.

Whatever a lowering learns about a size becomes a guard, so the kernels serve each later run that would have been
lowered alike. No tensor that it is given is empty, unless it says that it takes such.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.errors import Inaccurate, InputError, WrongAssumption
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.kernel.encodings import Encoding
from fusewright.ops.broadcasting import aligned_shape, common_shape
from fusewright.ops.calls import Call, Check, Fence
from fusewright.ops.comparison import where
from fusewright.ops.memory import Empty
from fusewright.ops.products import TileShape
from fusewright.ops.tensor import Tensor, TensorLike, as_tensor
from fusewright.ops.views import compose_view, view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, broadcast_shapes, positions
from fusewright.symbolic.sizes import Sizes


class NotLowered(Exception):
    """No kernel is generated for this op, or for this case of it. Its reference runs instead."""


class Prepared(NamedTuple):
    """Weights in the form that a kernel reads, with the shape that they had. Constant ones are prepared only once."""

    shape: Shape
    tensor: Tensor
    others: tuple[Tensor, ...] = ()
    """Further tensors, for a layer that needs several."""
    encoding: Encoding | None = None
    """How the first is packed, if it is the panels of a narrow product."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.tensor, *self.others


@immutable
class LoweringContext:
    """The sizes and checks of one op. Bad operands raise ValueError, with a text to follow "the op cannot run: "."""

    sizes: Sizes
    tile: TileShape
    checks: list[Node] = field(default_factory=list)
    """Those that the run must make, each of which waits for the one before."""
    label: str = "the op"
    """What an error calls the op."""
    sources: Sequence[str] = ()
    """The program's inputs that its integer operands come from."""
    may_speculate: bool = False
    """Whether weights may be prepared for a method that calls `speculate`."""
    may_assume: Callable[[], bool] = bool
    """For `assume`. It is asked only if need be, since its answer becomes a guard."""
    factors: dict[Node, tuple[Node, Node]] = field(default_factory=dict)
    """The two matrices of each product that packs the second one in every run."""

    def assume(self, holds: TensorLike) -> bool:
        """Whether the op may take a scalar bool to be true. If it proves false, the run is repeated and may not."""
        if may := self.may_assume():
            self.checks.append(Node(Check(WrongAssumption, ""), *self.checks[-1:], as_tensor(~as_tensor(holds)).node))
        return may

    def speculate(self, evidence: Tensor, judge: Judge) -> None:
        """Has the run repeated without methods like this one, unless `judge` accepts the evidence."""
        self.checks.append(Node(Speculation(0, judge), *self.checks[-1:], evidence.node))

    def check_indices(self, indices: Tensor, extent: Dim) -> None:
        """Has the run raise, unless all lie from `-extent` to `extent - 1`."""
        self.check_range("index", indices, -extent, extent - 1)

    def check_range(self, noun: str, values: Tensor, least: Dim, most: Dim) -> None:
        """Has the run raise an error that names the op and the inputs behind it, unless all values are in range."""
        known, holds = values.constant, self.sizes.guard_nonnegative
        if known is not None and holds(int(known.min()) - least) and holds(most - int(known.max())):
            return
        inputs = " or ".join(map(repr, self.sources))
        place = f"in the input {inputs}, for {self.label}," if inputs else f"for {self.label}"
        message = f"the {noun} {{}} " + place.replace("{", "{{").replace("}", "}}")
        message += " is out of range: it must be from {} to {}"
        values, first, last = (as_tensor(each).astype(np.int64) for each in (values, least, most))
        low, high = values.min(), values.max()
        failed, worst = (low < first) | (high > last), where(high > last, high, low)
        operands = (as_tensor(each).node for each in (failed, worst, first, last))
        self.checks.append(Node(Check(InputError, message), *self.checks[-1:], *operands))

    def require(self, holds: TensorLike, fault: str) -> None:
        """Has the run raise an error that names the op and the fault, unless a scalar bool is true."""
        message = f"{self.label} cannot run: {fault}".replace("{", "{{").replace("}", "}}")
        self.checks.append(Node(Check(InputError, message), *self.checks[-1:], as_tensor(~as_tensor(holds)).node))

    def shown(self, shape: Shape) -> list[int]:
        """The extents in this run, for a message."""
        return list(self.sizes.peek_shape(shape))

    def is_equal(self, a: Dim, b: Dim) -> bool:
        """Unlike `Sizes.guard_equal`, it guards a no as well."""
        holds = self.sizes.guard_nonnegative
        return self.sizes.guard_equal(a, b) or not (holds(a - b - 1) or holds(b - a - 1))

    def is_at_least(self, a: Dim, b: Dim) -> bool:
        return self.sizes.is_nonnegative(a - b)

    def greatest(self, a: Dim, b: Dim) -> Dim:
        return a if self.is_at_least(a, b) else b

    def common_shape(self, *shapes: Shape) -> Shape:
        if (result := common_shape(self.sizes, shapes, unify=False)) is None:
            raise ValueError(f"the shapes {' and '.join(str(self.shown(x)) for x in shapes)} do not broadcast")
        return result

    def broadcast(self, *operands: Tensor) -> list[Tensor]:
        """The operands, with extents that are visibly equal or 1."""
        with contextlib.suppress(ValueError):  # as they nearly always are already
            broadcast_shapes(*[each.shape for each in operands])
            return list(operands)
        shape = self.common_shape(*(each.shape for each in operands))
        return [self.toward(each, shape) for each in operands]

    def toward(self, x: Tensor, shape: Shape) -> Tensor:
        """`x`, ready to be broadcast to `shape` and no further."""
        if (own := aligned_shape(self.sizes, x.shape, tuple(shape), unify=False)) is not None:
            return view(x, IndexMap.identity(own))
        pairs = zip(x.shape, shape[max(len(shape) - x.ndim, 0) :], strict=False)
        raise self._misfit(x, tuple(1 if self.sizes.peek(own) == 1 else wanted for own, wanted in pairs))

    def conform(self, x: Tensor, shape: Shape) -> Tensor:
        """`x`, whose shape must equal `shape`, with its extents written that way."""
        if x.ndim != len(shape) or not all(map(self.sizes.guard_equal, x.shape, shape)):
            raise self._misfit(x, shape)
        return view(x, IndexMap.identity(tuple(shape)))

    def _misfit(self, x: Tensor, shape: Shape) -> ValueError:
        return ValueError(f"an operand has the shape {self.shown(x.shape)}, where {self.shown(shape)} is needed")

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        x = self.toward(x, shape)
        return view(x, IndexMap.broadcast(x.shape, tuple(shape)))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        if not self.sizes.guard_equal(dims.product(x.shape), dims.product(shape)):
            raise ValueError(f"the shape {self.shown(x.shape)} cannot become {self.shown(tuple(shape))}")
        if self.sizes.is_empty(x.shape):
            return empty(x.dtype, shape)
        x = self.conform(x, self._with_ones(x.shape))
        return compose_view(x, IndexMap.reshape(x.shape, self._with_ones(shape), self.sizes.guard_equal))

    def _with_ones(self, shape: Sequence[Dim]) -> Shape:
        return tuple(1 if self.sizes.guard_equal(extent, 1) else extent for extent in shape)

    def slice(self, x: Tensor, axis: int, start: Dim, length: Dim, step: int = 1) -> Tensor:
        """The slice must lie within the axis."""
        if not self.is_at_least(length, 1):
            return empty(x.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]))
        return compose_view(x, IndexMap.along(x.shape, axis, length, lambda at: start + step * at))

    def with_bias(self, x: Tensor, bias: Tensor | None, axis: int = 1) -> Tensor:
        return x if bias is None else x + self.along(bias, x, axis + x.ndim if axis < 0 else axis)

    def along(self, vector: Tensor, x: Tensor, axis: int) -> Tensor:
        """One value for each index of an axis of `x`, ready to be broadcast."""
        shape = (x.shape[axis], *[1] * (x.ndim - axis - 1))
        return view(self.conform(vector, shape[:1]), IndexMap(shape, positions(shape)[:1]))


def empty(dtype: DType, shape: Sequence[Dim]) -> Tensor:
    """A result that has no elements."""
    return Tensor.of(Empty(TensorType(dtype, tuple(shape))))


Judge: TypeAlias = Callable[[Array], bool]
"""Says from the evidence whether the method was accurate. It is hashed and pickled with the plan."""


@immutable
class Speculation(Fence):
    """Marks the use of a quick method that is accurate only for some values.

    It has its last input, a small array of evidence, computed now, while what that is made from is still in memory.
    """

    judge: Judge = field(repr=False)


@immutable
class _JudgeAll(Call):
    """One call for all the speculations of a run, since each return to Python has to wait for the GIL."""

    judges: tuple[Judge, ...] = field(repr=False)
    name = "the check for outliers"

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        if not all(judge(evidence) for judge, evidence in zip(self.judges, operands, strict=True)):
            raise Inaccurate


def last_check(checks: Sequence[Node]) -> list[Node]:
    """What a trace must give as an output for all its checks to run, each of which waits for the one before."""
    pending = [(each.op.judge, each.inputs[-1]) for each in checks if isinstance(each.op, Speculation)]
    if not pending:
        return list(checks[-1:])
    judges, evidence = zip(*pending, strict=True)
    return [Node(_JudgeAll(judges), checks[-1], *evidence)]
