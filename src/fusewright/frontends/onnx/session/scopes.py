"""Lowers the steps of a graph to primitives, one by one. The body of an If, a Loop or a Scan has a scope of its own.

Whatever a lowering learns of a size becomes a guard. Arithmetic on shapes is done here and now. Each strided view is
proved to stay inside its source, since kernels check nothing.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.errors import InputError, SourceLine
from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.facts import BOOL, INT32, INT64, UNKNOWN_DTYPE, NotKnown, SizeTensor
from fusewright.frontends.onnx.nodes import ABSENT, Part
from fusewright.frontends.onnx.operator import Operator, op_of
from fusewright.frontends.onnx.ops.creation import ShapeOf
from fusewright.frontends.onnx.session.carrying import Carrier, NeedsValue
from fusewright.frontends.onnx.session.weights import LoadedGraph, kernels_hold, widened
from fusewright.ir.graph import Origin
from fusewright.ir.node import Constant, Input, Node
from fusewright.ir.types import Array, DType
from fusewright.ops.elementwise import Cast
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered, empty
from fusewright.ops.products import Product
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import Mapped, behind_strides
from fusewright.support.dag import postorder
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.sizes import Sizes

_MOST_ELEMENTS_IN_LOOP = 1 << 26  # beside the work on that many, steering from Python costs nothing
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Cast")  # a cast to bool compares with 0


class MustSpecialize(Exception):
    """Its argument has the symbols that are to be traced as the 1 that they are."""


class TraceState:
    """What all the scopes of one trace have in common."""

    def __init__(self, lowerings: Mapping[type[Operator], Callable[[GraphScope, Node, Any], list[Any]]]) -> None:
        self.lowerings = lowerings
        """For the ops that have bodies, which need the scope and not only their operands."""
        self.sizes = Sizes({})
        self.origins: dict[Node, Origin] = {}
        self.trip_counts: dict[str, Dim] = {}
        """By the induction variables that guards may name."""
        self.views_inside: dict[tuple[IndexMap, Shape], bool] = {}
        self.numbers = itertools.count(1)
        """For steps and loops. A model's steps serve as its lines, which the passes hand on to each kernel."""
        self.supposed: set[str] = set()
        """The symbols that are 1 in this run, and are traced as if they were larger."""
        self.maybe_empty: set[Dim] = set()
        """The lengths of caches that are 0 in this run, and are traced as if they could be any."""
        self.factors: dict[Node, tuple[Node, Node]] = {}
        self.queries: dict[Node, frozenset[str]] = {}
        """The symbols for the rows of each product that `review` has found."""

    def review(self, node: Node) -> None:
        """One query against other keys, as in a decoder's step, needs code of its own, which does not pack the keys."""
        if not (isinstance(op := node.op, Product) and op.depth == 1 and (queries := dims.symbols(op.leading[-1]))):
            return
        if queries != dims.symbols(op.columns, op.index_map.shape[-1]) and _is_packed_here(node.inputs[1]):
            if queries & self.supposed:
                raise MustSpecialize(queries & self.supposed)
            self.queries[node] = queries


class GraphScope(ABC):
    """One graph, as far as it has been lowered. A subclass knows the values that its steps do not compute."""

    def __init__(self, loaded: LoadedGraph, shared: TraceState, checks: list[Node], carrier: Carrier | None) -> None:
        self.loaded, self.shared, self.sizes, self.checks = loaded, shared, shared.sizes, checks
        self.carrier = carrier
        """The innermost loop or branch of the plan that these steps are in."""
        self.lowered: dict[Node, Any] = {ABSENT: None}  # a Tensor, a SizeTensor, or a list of them

    @abstractmethod
    def _from_outside(self, node: Node, by_value: bool) -> Any:
        """As `operand`, for a value that is neither a constant nor lowered here."""

    @abstractmethod
    def _is_size_outside(self, node: Node, may_inspect: bool) -> bool:
        """As `is_size`, for such a value."""

    @abstractmethod
    def _may_assume(self) -> bool:
        """Whether its steps may take something of their data for granted."""

    def lower(self, node: Node) -> None:
        """Raises `NotLowered` if the step is for the host, and `NeedsValue` if it is for a later trace."""
        if isinstance(node.op, Part):
            self.lowered[node] = self.lowered[node.inputs[0]][node.op.place]
            return
        op, dtypes = op_of(node), [each.dtype for each in facts.parts_of(node.type)]
        has_lowering = op.has_kernel or type(op) in self.shared.lowerings
        if not has_lowering or not all(kernels_hold(each) or each == UNKNOWN_DTYPE for each in dtypes):
            raise NotLowered
        context, checked = self.context_for(node), len(self.checks)
        origin = Origin(SourceLine("step", next(self.shared.numbers)), value=node)
        try:
            if op.bodies:
                made = self.shared.lowerings[type(op)](self, node, op)[: len(dtypes)]
            else:
                made = self._as_sizes(op, node) or self._as_primitives(op, node, context, dtypes)
            made = [self._settled(x, dtype, origin) for x, dtype in zip(made, dtypes, strict=True)]
        except (NotLowered, NotKnown, NeedsValue) as reason:
            del self.checks[checked:]
            raise (NeedsValue if isinstance(reason, NeedsValue) else NotLowered) from None
        except InputError:  # of a step in a body, which it names
            raise
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise InputError(f"{context.label} cannot run: {error}") from error
        self.shared.origins |= dict.fromkeys(self._new_nodes(self.checks[checked:]), origin)
        self.lowered[node] = made if len(dtypes) > 1 else made[0]

    def lower_body(self, node: Node, number: int, inputs: Sequence[Any], carrier: Carrier | None = None) -> list[Any]:
        """The outputs of one of a step's bodies. Without a carrier, its steps take their place among these."""
        body = _BodyScope(self, node, number, inputs, carrier)
        for step in body.loaded.steps:
            body.lower(step)
        return list(map(body.size_or_data, body.loaded.graph.outputs))

    def context_for(self, node: Node) -> LoweringContext:
        loaded, factors = self.loaded, self.shared.factors
        tile, blamed = loaded.weights.tile, (loaded.label(node), loaded.sources[node])
        return LoweringContext(self.sizes, tile, self.checks, *blamed, may_assume=self._may_assume, factors=factors)

    # Operands

    def operand(self, node: Node, by_value: bool = False) -> Any:
        """A Tensor or a SizeTensor. `by_value`, a SizeTensor or an array."""
        if node in self.lowered:
            if by_value and isinstance(self.lowered[node], Tensor):
                raise NeedsValue
            return self.lowered[node]
        if not node.is_constant:
            return self._from_outside(node, by_value)
        value = self._constant(node)
        return value if by_value else Tensor.of(Constant(value))

    def is_size(self, node: Node, may_inspect: bool = False) -> bool:
        """Whether it is a few integers that need no kernel. With `may_inspect`, those that a run is fed count."""
        if node in self.lowered:
            return isinstance(self.lowered[node], SizeTensor)
        if not node.is_constant:
            return self._is_size_outside(node, may_inspect)
        value = self.loaded.constants.get(node)
        return value is not None and are_few_integers(value)

    def elements(self, node: Node) -> list[Dim]:
        """Of a few integers or bools, which are inspected if need be."""
        value = self.operand(node, by_value=True)
        return facts.sizes_in(Node(Input("", value) if isinstance(value, SizeTensor) else Constant(value)))

    def size_or_data(self, node: Node) -> Tensor | SizeTensor:
        x = self.operand(node)
        if not (node.is_constant and self.is_size(node) and x.dtype in (INT64, INT32, BOOL)):
            return x  # type: ignore[no-any-return]
        return SizeTensor(x.dtype, x.shape, tuple(self.elements(node)))

    def as_data(self, x: Tensor | SizeTensor) -> Tensor:
        """Sizes become a tensor, for kernels to compute with."""
        if not isinstance(x, SizeTensor):
            return x
        if not dims.symbols(*x.contents):  # type: ignore[arg-type]
            return as_tensor(np.array(x.contents, np.int64).astype(x.dtype).reshape(dims.evaluate_all(x.shape, {})))
        joined = concatenate(*(as_tensor(each)[None] for each in x.contents))  # type: ignore[arg-type]
        return as_tensor(LoweringContext(self.sizes, self.loaded.weights.tile).reshape(joined, x.shape).astype(x.dtype))

    def _constant(self, node: Node) -> Array:
        value = self.loaded.constants.get(node)
        if value is None or not kernels_hold(value.dtype):
            raise NotLowered
        return value

    # Steps

    def _as_sizes(self, op: Operator, node: Node) -> list[SizeTensor] | None:
        """Arithmetic on shapes is done here and now, by the rules that the optimizer infers with."""
        if isinstance(op, ShapeOf):
            types = [self.operand(node.inputs[0])]
        elif not all(self.is_size(x, node in self.loaded.steering) for x in node.inputs if x is not ABSENT):
            return None
        else:
            types = [self.operand(each, by_value=each is not ABSENT and not each.is_constant) for each in node.inputs]
        inputs = [ABSENT if x is None else x.node if isinstance(x, Tensor) else Node(Input("", x)) for x in types]
        found: Sequence[Any] = facts.parts_of(op.infer(*inputs))
        if all(isinstance(each, SizeTensor) and None not in each.contents for each in found):
            return list(found)
        is_decisive = node in self.loaded.conditions and op.op_type in _COMPARISONS and facts.static_size(found[0]) == 1
        return self._compared(op, inputs) if is_decisive else None

    def _compared(self, op: Operator, inputs: Sequence[Node]) -> list[Any] | None:
        """A comparison of two sizes, decided by guards so that an If can become its branch."""
        left, right, *_ = *(facts.sizes_in(each)[0] for each in inputs), 0
        holds = self.sizes.guard_nonnegative
        if holds(left - right - 1) or holds(right - left - 1) or self.sizes.guard_equal(left, right):
            signs = int(np.sign(np.max(self.sizes.peek(left - right)))), 0
            stand_ins = (SizeTensor(x.dtype, x.shape, (sign,)) for x, sign in zip(inputs, signs, strict=False))
            return [op.infer(*(Node(Input("", each)) for each in stand_ins))]
        return None  # the iterations of a loop disagree

    def _as_primitives(self, op: Operator, node: Node, context: LoweringContext, dtypes: Sequence[DType]) -> list[Any]:
        operands = [self._for_lowering(op, node, place) for place in range(len(node.inputs))]
        if not op.takes_empty and any(isinstance(x, Tensor) and 0 in x.shape for x in operands):
            raise NotLowered
        wide = operands if op.only_moves else list(map(widened, operands))
        made = op.lower(context, *op.with_weights_prepared(context, wide))
        results = [made] if isinstance(made, Tensor) else list(made)[: len(dtypes)]
        was_half = any(isinstance(x, Tensor) and x.dtype == np.float16 for x in operands)
        if len(results) < len(dtypes) or (was_half and UNKNOWN_DTYPE in dtypes):
            raise NotLowered
        return results

    def _for_lowering(self, op: Operator, node: Node, place: int) -> Any:
        if place in (op.weights_at, *op.weights_with) and node in self.loaded.prepared:
            return self.loaded.prepared[node] if place == op.weights_at else None
        if place in op.sizes_at and node.inputs[place].dtype.kind == "f" and not node.inputs[place].is_constant:
            raise NotLowered  # each other value would be another trace
        is_needed = place in op.sizes_at or place in op.settings_at
        operand = self.operand(node.inputs[place], by_value=is_needed)
        if not isinstance(operand, SizeTensor):
            return operand
        if not is_needed:
            return self.as_data(operand)
        elements = facts.contents(Node(Input("", operand)))
        return elements if place in op.sizes_at else np.vectorize(self.sizes.pin, [operand.dtype])(elements)

    def _settled(self, x: Tensor | SizeTensor | None, dtype: DType, origin: Origin) -> Tensor | SizeTensor | None:
        """In its declared dtype, and sure to be safe for kernels: no extent is zero, and no view leaves its source."""
        if not isinstance(x, Tensor):
            return x
        if self.carrier and not self._suits_a_loop(x.shape):
            raise NotLowered
        if not all(map(self.sizes.is_nonnegative, x.shape)):
            raise ValueError(f"its result would have the shape {list(self.sizes.peek_shape(x.shape))}")
        dtype = x.dtype if dtype == UNKNOWN_DTYPE else dtype
        if self.sizes.is_empty(x.shape):
            return empty(dtype, [0 if self.sizes.guard_equal(extent, 0) else extent for extent in x.shape])
        result = x if x.dtype == dtype and not x.weak else x.astype(dtype)
        for made in self._new_nodes([result.node]):
            is_cache = not self.shared.maybe_empty.isdisjoint(made.shape) and isinstance(behind_strides(made).op, Input)
            if not is_cache and (self.sizes.is_empty(made.shape) or not self._stays_inside(made)):
                raise NotLowered
            self.shared.origins[made] = origin
            self.shared.review(made)
        return result

    def _suits_a_loop(self, shape: Shape) -> bool:
        """Whether it is the same in every iteration, and small enough to be given memory that may never be used."""
        is_fixed = not dims.symbols(*shape) & self.shared.trip_counts.keys()
        return is_fixed and self.sizes.is_nonnegative(_MOST_ELEMENTS_IN_LOOP - dims.product(shape))

    def _new_nodes(self, results: Sequence[Node]) -> list[Node]:
        origins = self.shared.origins
        reached = postorder(results, lambda each: () if each in origins else each.inputs)
        return [each for each in reached if each not in origins]

    def _stays_inside(self, node: Node) -> bool:
        if not (isinstance(node.op, Mapped) and node.inputs and node.op.index_map.is_affine):
            return True
        view, verdicts = (node.op.index_map, node.inputs[0].shape), self.shared.views_inside
        if view not in verdicts:
            holds = self.sizes.guard_nonnegative
            pairs = zip(node.op.index_map.bounds(holds), node.inputs[0].shape, strict=True)
            verdicts[view] = all(span and holds(span[0]) and holds(extent - 1 - span[1]) for span, extent in pairs)
        return verdicts[view]


class _BodyScope(GraphScope):
    """A body. It asks the scope around it for each value that it captures, in the form that a step wants."""

    def __init__(
        self, outer: GraphScope, owner: Node, number: int, inputs: Sequence[Any], carrier: Carrier | None
    ) -> None:
        checks = carrier.checks if carrier else outer.checks
        super().__init__(outer.loaded.bodies[owner][number], outer.shared, checks, carrier or outer.carrier)
        formals, captured = self.loaded.graph.inputs, owner.inputs[len(op_of(owner).operands(owner.inputs)) :]
        if len(formals) != len(inputs) + len(captured):
            raise NotLowered
        self.lowered |= zip(formals, inputs, strict=False)
        self._outer, self._own_carrier = outer, carrier
        self._captured = dict(zip(formals[len(inputs) :], captured, strict=True))

    def _from_outside(self, node: Node, by_value: bool) -> Any:
        if node not in self._captured:  # a table that was widened on loading
            value = self._constant(node)
            return value if by_value else Tensor.of(Constant(value))
        x = self._outer.operand(self._captured[node], by_value)
        return self._own_carrier.admit(x) if self._own_carrier and isinstance(x, Tensor) else x

    def _is_size_outside(self, node: Node, may_inspect: bool) -> bool:
        return node in self._captured and self._outer.is_size(self._captured[node], may_inspect)

    def _may_assume(self) -> bool:
        return not self.carrier and self._outer._may_assume()  # a loop makes its checks too late


def _is_packed_here(panels: Node) -> bool:
    """Whether each run packs them, unlike weights."""
    while isinstance(panels.op, Mapped | Cast):
        panels = panels.inputs[0]
    return not panels.is_constant


def are_few_integers(value: Array) -> bool:
    return value.dtype.kind in "iub" and value.size <= facts.MOST_CONTENTS
