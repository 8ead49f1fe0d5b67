"""Where a node would fail unless two of the inputs' extents were equal, they become one."""

from __future__ import annotations

import contextlib

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.onnx import facts
from fusewright.onnx.operator import DOES_NOT_FIT, Operator
from fusewright.onnx.wiring import Placeholder


def unify_extents(graph: Graph) -> Graph:
    """Only for a main graph: what a branch implies does not hold where it is not taken."""
    given = dims.symbols(*(extent for each in graph.inputs for extent in facts.shape_if_known(each.type) or ()))
    solved: dict[str, Dim] = {}
    for node in graph.nodes if given else ():
        with contextlib.suppress(*DOES_NOT_FIT):
            for a, b in node.op.equalities(*node.inputs) if isinstance(node.op, Operator) else ():
                if a != b and dims.symbols(a, b) <= given:
                    _solve(_resolved(a, solved), _resolved(b, solved), solved)
    final = {name: _last(name, solved) for name in solved}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        is_input = isinstance(node.op, Placeholder)
        return Node(Placeholder(node.op.label, node.type.substitute(final))) if is_input else None  # type: ignore[attr-defined]

    return graph.rebuild(visit) if solved else graph


def _solve(a: Dim, b: Dim, solved: dict[str, Dim]) -> None:
    """A symbol gives way to a number, and one without a name to one that has."""
    gone, kept = sorted((a, b), key=lambda size: (isinstance(size, int), facts.name_of_extent(size) is not None))
    if (name := dims.symbol_name(gone)) and gone != kept and (isinstance(kept, int) or dims.symbol_name(kept)):
        solved[name] = kept


def _resolved(size: Dim, solved: dict[str, Dim]) -> Dim:
    return dims.substitute(size, {name: _last(name, solved) for name in dims.symbols(size) if name in solved})


def _last(name: str, solved: dict[str, Dim]) -> Dim:
    """What a symbol has given way to in the end. The path is shortened, so that many inputs cost linear time."""
    path = [name]
    while (following := dims.symbol_name(solved[path[-1]])) and following in solved:
        path.append(following)
    solved |= dict.fromkeys(path, solved[path[-1]])
    return solved[name]
