"""Runs the user's function once, on stand-ins."""

from __future__ import annotations

import gc
import operator
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.errors import SourceLine
from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import View
from fusewright.trace.arguments import Arguments
from fusewright.trace.captures import Captures
from fusewright.trace.cloning import with_stand_ins
from fusewright.trace.literals import lift_literals
from fusewright.trace.memory_order import MemoryOrders, Placement
from fusewright.trace.operands import compiled_dtype
from fusewright.trace.proxy import new_array
from fusewright.trace.results import Results
from fusewright.trace.scalars import ScalarArgument, is_scalar_argument
from fusewright.trace.sizes import Guard
from fusewright.trace.tape import ACTIVE, Check, ScalarStep, Tape, unsupported, users_line
from fusewright.trace.tree import flatten, unflatten


@dataclass(frozen=True, eq=False)
class Trace:
    graph: Graph
    """Its inputs are the arrays, the scalars that it uses, and the literals."""
    guards: tuple[Guard, ...]
    scalar_steps: tuple[ScalarStep, ...]
    scalar_inputs: tuple[int, ...]
    literals: tuple[Array, ...]
    checks: tuple[tuple[int, Check], ...]
    """Each with its place among the outputs."""
    results: Results
    memory_orders: MemoryOrders
    is_reusable: bool

    def fits(self, sizes: Mapping[str, int]) -> bool:
        return all(guard.holds(sizes) for guard in self.guards)


def trace(function: Callable[..., Any], captures: Captures, arguments: Arguments) -> tuple[Trace, list[Any]]:
    """The trace, and the values of its scalars in this call."""
    tape = Tape()
    tape.is_reusable = captures.is_pure and arguments.is_fixed
    inputs = [
        Node(Input(f"array{place}", TensorType(compiled_dtype(array.dtype), tape.sizes.symbols_for(array.shape))))
        for place, array in enumerate(arguments.arrays)
    ]
    token = ACTIVE.set(tape)
    try:
        results = _run(function, captures, arguments, inputs, tape)
    except Exception as error:
        if isinstance(error, TypeError) and re.search("ScalarArgument|Traced(Array|Scalar)", str(error)):
            where = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            raise unsupported("a call that takes only a real number or array", where) from error
        if not tape.refusal:
            raise
    finally:
        ACTIVE.reset(token)
    if tape.refusal:
        raise tape.refusal
    if not (captures.is_pure and arguments.is_fixed):
        _refuse_escapes(tape, function)

    outputs = (*(storage.tensor.node for storage in results.storages), *(check.failed for check in tape.checks))
    graph = Graph((*inputs, *tape.scalar_inputs.values()), outputs, tape.origins)
    graph = _without_renamings(graph.substitute(tape.sizes.solved)) if tape.sizes.solved else graph
    graph, literals = lift_literals(graph, captures.numbers)
    placements = [storage.placement for storage in results.storages] + [Placement((), "C")] * len(tape.checks)
    traced = Trace(
        graph,
        tuple(tape.sizes.guards),
        tuple(tape.scalar_steps),
        tuple(tape.scalar_inputs),
        tuple(literals),
        tuple(enumerate(tape.checks, len(results.storages))),
        results,
        MemoryOrders(placements),
        tape.is_reusable,
    )
    return traced, tape.scalars


def _run(
    function: Callable[..., Any], captures: Captures, arguments: Arguments, inputs: list[Node], tape: Tape
) -> Results:
    arrays = {
        id(array): new_array(tape, Tensor(node), Placement(node.shape, "argument", argument=place), as_scalar=False)
        for place, (array, node) in enumerate(zip(arguments.arrays, inputs, strict=True))
    }

    def stand_in(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and id(leaf) not in arrays:
            raise unsupported(f"an argument of type {type(leaf).__name__}, which has rules of its own")
        return ScalarArgument(tape, leaf) if is_scalar_argument(leaf) else arrays.get(id(leaf), leaf)

    leaves: list[Any] = []
    outline = flatten(arguments.tree, leaves)
    given = [stand_in(leaf) for leaf in leaves]
    positional, keywords = unflatten(outline, iter(given))
    returned = with_stand_ins(function, captures, arrays if captures.is_pure else {})(*positional, **keywords)
    afterwards: list[Any] = []
    if flatten((positional, keywords), afterwards) != outline or any(map(operator.is_not, given, afterwards)):
        raise unsupported("a change to a list or a dict that was passed in (return the new one)", _definition(function))
    return Results(returned, tape, _definition(function))


def _without_renamings(graph: Graph) -> Graph:
    """Drop the views that only said two extents were equal, now that those are one symbol."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return inputs[0] if isinstance(node.op, View) and node.op.index_map.is_identity(inputs[0].shape) else None

    return graph.rebuild(visit)


def _refuse_escapes(tape: Tape, function: Callable[..., Any]) -> None:
    """A stand-in that outlived the call would be found later where the user expects an array."""
    for generation in range(3):  # it may only be caught in a cycle
        if tape.stand_ins:
            gc.collect(generation)
    if tape.stand_ins:
        raise unsupported("storing a traced value outside the function (return it instead)", _definition(function))


def _definition(function: Callable[..., Any]) -> SourceLine | None:
    code = getattr(function, "__code__", None)
    return SourceLine(code.co_filename, code.co_firstlineno) if code else None
