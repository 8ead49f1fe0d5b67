"""A model's local functions."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator
from typing import Any

from onnx import NodeProto

from fusewright.errors import ModelError
from fusewright.onnx.files.model import STANDARD_DOMAINS, Model, bodies_of

MOST_INLINED = 500_000
_DEEPEST_CALL = 64


def can_inline(model: Model) -> bool:
    """Whether it has functions, and writing out all calls to them would give a graph that we can work on."""
    functions = {(each.domain, each.name, each.overload): each for each in model.proto.functions}
    if not functions:
        return False
    calls = {key: [(x.domain, x.op_type, x.overload) for x in _nodes(each)] for key, each in functions.items()}
    try:
        order = [key for key in graphlib.TopologicalSorter(calls).static_order() if key in functions]
    except graphlib.CycleError as error:
        raise ModelError(f"the local function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[Any, int] = {}
    depths: dict[Any, int] = {}
    for key in order:
        sizes[key] = sum(sizes.get(callee, 1) for callee in calls[key])
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
    total = sum(sizes.get((x.domain, x.op_type, x.overload), 0) for x in _nodes(model.proto.graph))
    opsets = {x.version for each in functions.values() for x in each.opset_import if x.domain in STANDARD_DOMAINS}
    return total <= MOST_INLINED and max(depths.values()) <= _DEEPEST_CALL and opsets <= {model.opset}


def _nodes(scope: Any) -> Iterator[NodeProto]:
    for node in scope.node:
        yield node
        yield from (inner for body in bodies_of(node) for inner in _nodes(body))
