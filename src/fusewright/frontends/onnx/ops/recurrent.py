"""Recurrent layers. Each direction is a loop of the plan, so the code does not grow with the length."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fusewright.frontends.onnx.nodes import optional
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.elementwise import FORMULAS
from fusewright.ir.node import Node
from fusewright.ir.types import TensorType
from fusewright.ops.comparison import where
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered, Prepared, empty
from fusewright.ops.nn.activations import affine, scaled_tanh
from fusewright.ops.nn.linear import matmul, prepare_matrix
from fusewright.ops.nn.recurrence import row_at, scan
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import transpose
from fusewright.symbolic.dims import Dim

Layer = Callable[[Tensor], Tensor]
"""A product with one of the op's matrices, or an activation."""

_MORE_FORMULAS: dict[str, Callable[..., Any]] = {"Affine": affine, "ScaledTanh": scaled_tanh}
_ACTIVATIONS: dict[str, dict[str, float]] = {  # with the defaults of what each takes
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 0.0, "beta": 0.0},  # the standard gives none, and these are ONNX Runtime's
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


class Cell(NamedTuple):
    """What a step in one direction computes with."""

    s: LoweringContext
    size: Dim
    recurrences: Sequence[Layer]
    bias: Tensor
    """That of the recurrences."""
    peepholes: Tensor | None
    activations: Sequence[Layer]

    def gates(self, x: Tensor, count: int) -> list[Tensor]:
        return [self.s.slice(x, x.ndim - 1, n * self.size, self.size) for n in range(count)]


class Recurrent(Operator):
    weights_at = 1
    weights_with: ClassVar[tuple[int, ...]] = (2,)
    takes_empty = True
    gates: ClassVar[int]
    states: ClassVar[int] = 1
    usual_activations: ClassVar[tuple[str, ...]]

    def equalities(self, *inputs: Node) -> Iterator[tuple[Dim, Dim]]:
        x, batch_axis = inputs[0], 0 if self["layout"] else 1
        yield x.shape[2], self.features(inputs[1])
        if (lengths := optional(inputs, 4)) is not None:
            yield x.shape[batch_axis], lengths.shape[0]
        for state in filter(None, (optional(inputs, 5 + n) for n in range(self.states))):
            yield x.shape[batch_axis], state.shape[batch_axis]

    def features(self, weights: Node) -> Dim:
        """How many its input has."""
        return weights.shape[2]

    def evaluate(self, *arrays: Any) -> Any:
        lengths = optional(arrays, 4)
        is_ragged = lengths is not None and (lengths != arrays[0].shape[self["layout"] or 0]).any()
        if is_ragged or self["input_forget"] or {"activations", "clip"} & self.given.keys():
            raise ValueError("the library's reference ignores lengths, activations, clip and input_forget")
        return super().evaluate(*arrays)

    def step(self, cell: Cell, fed: Tensor, *state: Tensor) -> Sequence[Tensor]:
        """The next state. `fed` is what the input adds to the gates."""
        raise NotImplementedError

    @property
    def gate_groups(self) -> tuple[int, ...]:
        """How many gates each product with the state serves."""
        return (self.gates,)

    @property
    def backwards(self) -> tuple[bool, ...]:
        """Whether each direction goes from the last step to the first."""
        ways = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
        if self["direction"] not in ways:
            raise ValueError(f"there is no direction {self['direction']!r}")
        return ways[self["direction"]]

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        """For each direction, the input's matrix and then the state's."""
        size, count, matrices = weights.shape[1] // self.gates, len(self.backwards), []
        weights = s.conform(weights, (count, self.gates * size, weights.shape[-1]))
        recurrence = s.conform(others[0], (count, self.gates * size, size))
        for way in range(count):
            starts = itertools.accumulate(self.gate_groups, initial=0)
            groups = zip(starts, self.gate_groups, strict=False)
            matrices += [weights[way], *(s.slice(recurrence[way], 0, at * size, n * size) for at, n in groups)]
        first, *rest = (prepare_matrix(each.T, s.tile).tensor for each in matrices)
        return Prepared(weights.shape, first, tuple(rest))

    def matrices(self, weights: Prepared) -> Iterator[Prepared]:
        """Those that `prepare` made, each with its own shape."""
        _, columns, features = weights.shape
        size = columns // self.gates
        shapes = [(features, columns), *((size, n * size) for n in self.gate_groups)]
        return map(Prepared, itertools.cycle(shapes), weights.tensors)

    def layers(self, s: LoweringContext, inputs: Sequence[Any]) -> Iterator[Layer]:
        """The product with each of the `matrices`."""
        return (functools.partial(matmul, s, b=each) for each in self.matrices(inputs[1]))

    def lower(self, s: LoweringContext, *inputs: Any) -> Sequence[Tensor]:
        x, weights = self._time_first(inputs[0]), inputs[1]
        bias, lengths, peepholes = (optional(inputs, place) for place in (3, 4, 7))
        starts = [self._time_first(optional(inputs, 5 + n)) for n in range(self.states)]
        steps, batch, _ = x.shape
        size, ways = weights.shape[1] // self.gates, self.backwards
        if 0 in weights.shape[:2]:
            raise NotLowered
        if lengths is not None and batch != 0:
            s.check_range("length", lengths, 0, steps)
            lengths = s.conform(lengths, (batch,))[:, None]
        zero = as_tensor(x.dtype.type(0))
        bias, peepholes, *starts = (
            s.expand(zero, shape) if given is None else s.conform(given, shape)
            for given, shape in (
                (bias, (len(ways), 2 * self.gates * size)),
                (peepholes, (len(ways), 3 * size)),
                *((each, (len(ways), batch, size)) for each in starts),
            )
        )
        if 0 in (steps, batch):
            finals = starts if lengths is None else [s.expand(zero, each.shape) for each in starts]
            return self._arranged(empty(x.dtype, (steps, len(ways), batch, size)), finals)
        layers, activations, results = self.layers(s, inputs), self._activations(), []
        for way, is_backwards in enumerate(ways):
            first, second = (s.slice(bias[way], 0, n * self.gates * size, self.gates * size) for n in (0, 1))
            project, *recurrences = itertools.islice(layers, 1 + len(self.gate_groups))
            has_features = not (x.shape[2] == weights.shape[2] == 0)
            fed = project(x) + first if has_features else s.expand(first, (steps, batch, *first.shape))
            own = [next(activations) for _ in self.usual_activations]
            cell = Cell(s, size, recurrences, second, None if optional(inputs, 7) is None else peepholes[way], own)
            results.append(self._run(cell, fed, [each[way] for each in starts], lengths, is_backwards))
        rows, *finals = (
            concatenate(*(x[..., None, :, :] for x in each), axis=-3) for each in zip(*results, strict=True)
        )
        return self._arranged(rows, finals)

    def _arranged(self, rows: Any, finals: Sequence[Any]) -> tuple[Any, ...]:
        return transpose(rows, [2, 0, 1, 3]) if self["layout"] else rows, *map(self._time_first, finals)

    def _time_first(self, x: Any) -> Any:
        return transpose(x, [1, 0, 2]) if self["layout"] and x is not None else x

    def _run(self, cell: Cell, fed: Any, starts: Sequence[Any], lengths: Any, is_backwards: bool) -> list[Any]:
        """The output of each step, and then the last state."""

        def advance(time: Dim, *state: Tensor) -> Sequence[Tensor]:
            following = self.step(cell, row_at(fed, time), *state)
            if lengths is None:
                return following[0], *following
            is_live = lengths > as_tensor(time)
            kept = (where(is_live, new, old) for new, old in zip(following, state, strict=True))
            return where(is_live, following[0], 0), *kept

        outputs = TensorType(fed.dtype, (fed.shape[0], *starts[0].shape))
        rows, *finals = scan(cell.s, outputs, starts, advance, is_backwards)
        return [rows, *(each if lengths is None else where(lengths > 0, each, 0) for each in finals)]

    def _activations(self) -> Iterator[Layer]:
        """The activation functions of one direction after another, with their settings."""
        names = self["activations"] if "activations" in self.given else self.usual_activations * 2
        known = {name.lower(): name for name in _ACTIVATIONS}
        if len(names) < len(self.usual_activations) * len(self.backwards) or {x.lower() for x in names} - set(known):
            raise ValueError(f"it cannot use the activations {list(names)}")
        given = {key: iter(self[f"activation_{key}"] or ()) for key in ("alpha", "beta")}
        for name in (known[each.lower()] for each in names):
            settings = {key: next(given[key], default) for key, default in _ACTIVATIONS[name].items()}
            yield functools.partial((FORMULAS | _MORE_FORMULAS)[name], **settings)

    def clipped(self, x: Any) -> Any:
        return x if self["clip"] is None else np.clip(x, -self["clip"], self["clip"])


@defines("RNN")
class SimpleRecurrence(Recurrent):
    gates, usual_activations = 1, ("Tanh",)

    def step(self, cell: Cell, fed: Tensor, *state: Tensor) -> Sequence[Tensor]:
        return [cell.activations[0](self.clipped(fed + cell.bias + cell.recurrences[0](state[0])))]


@defines("GRU")
class GatedRecurrentUnit(Recurrent):
    gates, usual_activations = 3, ("Sigmoid", "Tanh")

    @property
    def gate_groups(self) -> tuple[int, ...]:
        return (3,) if self["linear_before_reset"] else (2, 1)

    def step(self, cell: Cell, fed: Tensor, *state: Tensor) -> Sequence[Tensor]:
        (hidden,), (gate, squash) = state, cell.activations
        inputs, biases = cell.gates(fed, 3), cell.gates(cell.bias, 3)
        recurred = cell.gates(cell.recurrences[0](hidden), self.gate_groups[0])
        keep, reset = (gate(self.clipped(inputs[n] + biases[n] + recurred[n])) for n in (0, 1))
        if self["linear_before_reset"]:
            remembered = reset * (recurred[2] + biases[2])
        else:
            remembered = cell.recurrences[1](reset * hidden) + biases[2]
        return [(1 - keep) * squash(self.clipped(inputs[2] + remembered)) + keep * hidden]


@defines("LSTM")
class LongShortTermMemory(Recurrent):
    gates, states, usual_activations = 4, 2, ("Sigmoid", "Tanh", "Tanh")

    def step(self, cell: Cell, fed: Tensor, *state: Tensor) -> Sequence[Tensor]:
        (hidden, memory), (gate, squash, emit) = state, cell.activations
        sums = cell.gates(fed + cell.bias + cell.recurrences[0](hidden), 4)

        def opening(place: int, seen: Tensor) -> Tensor:
            total = sums[place] if cell.peepholes is None else sums[place] + cell.gates(cell.peepholes, 3)[place] * seen
            return gate(self.clipped(total))

        taken = opening(0, memory)
        kept = 1 - taken if self["input_forget"] else opening(2, memory)
        memory = kept * memory + taken * squash(self.clipped(sums[3]))
        return opening(1, memory) * emit(memory), memory
