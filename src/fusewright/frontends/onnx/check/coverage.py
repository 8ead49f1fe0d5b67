"""Branch coverage: which of a model's subgraphs a run has reached.

Each subgraph gets one more output, with a flag for every subgraph of the model. An If hands on that of its branch, and
a Loop or a Scan carries it from one iteration to the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fusewright.frontends.onnx.io.model import STANDARD_DOMAINS, Model
from fusewright.support.records import immutable

FLAGS = "/reached in the check"
"""The name of the output that an instrumented model has. It is above zero for each subgraph that ran."""

_MOST_NAMED = 3
_FIRST_STATE = {"Loop": (2, 1), "Scan": (0, 0)}  # its place among the body's inputs, and among its outputs


@immutable(eq=False)
class Subgraph:
    owner: NodeProto
    attribute: str
    graph: GraphProto
    parent: Subgraph | None

    def __str__(self) -> str:
        name = self.owner.name or next(filter(None, self.owner.output), "")
        return f"the {self.attribute} of the {self.owner.op_type} {name!r}"


def subgraphs_of(model: Model) -> list[Subgraph]:
    """The subgraphs of If, Loop and Scan, each before those within it, in the order of their flags."""
    tracked = {"If", "Loop"} | ({"Scan"} if (model.opset or 0) >= 9 else set())

    def within(graph: GraphProto, parent: Subgraph | None) -> Iterator[Subgraph]:
        for node in graph.node:
            if node.op_type in tracked and node.domain in STANDARD_DOMAINS:
                for attribute in (each for each in node.attribute if each.HasField("g")):
                    subgraph = Subgraph(node, attribute.name, attribute.g, parent)
                    yield subgraph
                    yield from within(attribute.g, subgraph)

    return list(within(model.proto.graph, None))


def instrumented(model: Model) -> Model:
    """A copy that also has the output `FLAGS`."""
    model = model.copy()
    subgraphs = subgraphs_of(model)
    count, names = len(subgraphs), (f"{FLAGS} {number}" for number in itertools.count())

    def declared(name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [count])

    def constant(graph: GraphProto, place: int | None) -> str:
        flags, name = np.array([each == place for each in range(count)], np.float32), next(names)
        graph.node.insert(0, helper.make_node("Constant", [], [name], value=numpy_helper.from_array(flags)))
        return name

    none = constant(model.proto.graph, None)
    gathered: dict[Subgraph | None, list[str]] = {None: [none]}
    for place, each in enumerate(subgraphs):
        gathered[each] = [constant(each.graph, place)]
        if each.attribute != "else_branch":  # an If has two subgraphs, and gets one output
            each.owner.output.insert(0, next(names))
            gathered[each.parent].append(each.owner.output[0])
        first_input, first_output = _FIRST_STATE.get(each.owner.op_type, (None, 0))
        if first_input is not None:
            each.owner.input.extend([""] * (first_input - len(each.owner.input)))
            each.owner.input.insert(first_input, none)
            gathered[each].append(next(names))
            each.graph.input.insert(first_input, declared(gathered[each][-1]))
        each.graph.output.insert(first_output, declared(f"{FLAGS} by {place}"))
    for place, each in enumerate(subgraphs):
        each.graph.node.append(helper.make_node("Max", gathered[each], [f"{FLAGS} by {place}"]))
    model.proto.graph.node.append(helper.make_node("Max", gathered[None], [FLAGS]))
    model.proto.graph.output.append(declared(FLAGS))
    return model


def unreached(subgraphs: Sequence[Subgraph], reached: Collection[Subgraph], result: Model) -> list[Subgraph]:
    """The outermost ones. A branch that can never be taken, and is gone from the `result`, does not count."""
    surviving = {scope.name for scope, depth in result.scopes() if depth}
    missed = (each for each in subgraphs if each not in reached and each.graph.name in surviving)
    return [each for each in missed if each.parent is None or each.parent in reached]


def unreached_text(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    listed = ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
    return f"{listed} {'was' if len(names) == 1 else 'were'} not reached (real inputs may help)"
