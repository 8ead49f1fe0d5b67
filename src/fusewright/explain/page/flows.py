"""The dataflow graphs before and after fusion, as boxes and the boxes that each reads."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from fusewright.explain.page.steps import PlanStep, by_part, by_place, type_text
from fusewright.explain.runs import HostRun, ModelGraph, PlanRun, places_text
from fusewright.explain.summary import bytes_text
from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import NO_ARRAY
from fusewright.kernel.expr import Buffer
from fusewright.ops.calls import Check, Fence
from fusewright.ops.loops import Loop
from fusewright.ops.memory import Result
from fusewright.ops.reductions import Reduce
from fusewright.schedule.plan import HostCall, Kernel
from fusewright.schedule.scheduler import new_arrays
from fusewright.support.dag import postorder
from fusewright.symbolic import dims

_WORK_WIDTH, _WORK_LINES = 26, 4


@dataclass(eq=False)
class NodeBox:
    """A node of a drawing: an op, a step, an input or an output."""

    title: str
    lines: Sequence[str]
    sources: Sequence[NodeBox] = ()
    steps: Sequence[PlanStep] = ()
    runs: int = 1
    hint: str = ""
    size: str = ""
    is_end: bool = False
    """An input or an output."""


def _end(title: str, of: str, sources: Sequence[NodeBox] = ()) -> NodeBox:
    return NodeBox(title, [of], sources, hint=title, is_end=True)


def _found(boxes: dict[Node, NodeBox], nodes: Iterable[Node]) -> list[NodeBox]:
    return list(dict.fromkeys(boxes[node] for node in nodes if node in boxes))


def function_before(run: PlanRun, steps: Sequence[PlanStep]) -> list[NodeBox]:
    """A loop shows one iteration. Passes keep only a node's line, so its kernels are those with its op on that line."""
    steps_at, graph, made = by_place(steps), run.planned.traced, []
    computing: dict[Hashable, dict[PlanStep, None]] = defaultdict(dict)
    for step in steps:
        for node, line in step.planned.nodes.items() if isinstance(step.planned, Kernel) else ():
            computing[node.op.name, line][step] = None
        if isinstance(step.planned, HostCall):
            computing[step.planned.op.name, step.planned.line][step] = None

    def steps_for(node: Node, graph: Graph) -> list[PlanStep]:
        line = graph.origin(node).line
        return list(computing[node.op.name, line] or computing[_core(node).op.name, line] or steps_at[line])

    def add(graph: Graph, boxes: dict[Node, NodeBox], runs: int) -> None:
        for node in graph.nodes:
            op, sources = node.op, _found(boxes, node.inputs)
            if isinstance(op, Loop):
                inside = {x: boxes[y] for x, y in zip(op.body.inputs, node.inputs, strict=True) if y in boxes}
                add(op.body, inside, runs * dims.largest(op.trip_count, run.sizes))
                ends = enumerate(op.body.outputs)
                boxes |= {Node(Result(place), node): inside[x] for place, x in ends if x in inside}
            elif isinstance(op, Result):
                owner = node.inputs[0]
                source = owner.inputs[op.place] if owner.op.bases else owner
                if source in boxes:
                    boxes.setdefault(node, boxes[source])
            elif sources and not isinstance(op, Input | Check | Fence):
                numbers = (f"{x.constant.item():.4g}" for x in node.inputs if x.constant is not None and not x.shape)
                title, hint = " ".join([op.name, *numbers]), places_text([graph.origin(node).line])
                boxes[node] = NodeBox(
                    title, [type_text(node.type, run.sizes)], sources, steps_for(node, graph), runs, hint
                )
                made.append(boxes[node])
            elif node.shape and not isinstance(op, Input):
                boxes[node] = NodeBox(op.name, [type_text(node.type, run.sizes)], runs=runs)
                made.append(boxes[node])

    boxes = {node: _end("input", type_text(node.type, run.sizes)) for node in graph.inputs if node.type != NO_ARRAY}
    made += boxes.values()
    add(graph, boxes, 1)
    for place, node in enumerate(graph.outputs):
        if node.type != NO_ARRAY:
            title = "input, changed" if place < len(graph.written) else "output"
            made.append(_end(title, type_text(node.type, run.sizes), _found(boxes, [node])))
    return _without_unused_ends(made)


def _core(node: Node) -> Node:
    """What stands for a composite in a kernel: its last reduction, or else its last op."""
    expansion = node.op.expand(*node.inputs) or node
    inside = postorder([expansion], lambda each: [x for x in each.inputs if x not in node.inputs])
    return next((each for each in reversed(inside) if isinstance(each.op, Reduce)), expansion)


def function_after(run: PlanRun, steps: Sequence[PlanStep]) -> list[NodeBox]:
    graph, arrays = run.planned.optimized, run.planned.plan.arrays
    inputs = {x: type_text(node.type, run.sizes) for x, node in zip(arrays, graph.inputs, strict=False)}
    writers = {buffer: _end("input", of) for buffer, of in inputs.items()}
    made = [*writers.values(), *[_step_box(step, writers) for step in steps]]
    changed = [("input, changed", arrays[place], graph.inputs[place]) for place in graph.written]
    results = [("output", *pair) for pair in zip(_outputs(run), new_arrays(graph), strict=True)]
    made += [
        _end(title, type_text(x.type, run.sizes), [writers[at]]) for title, at, x in changed + results if at in writers
    ]
    return _without_unused_ends(made)


def model_before(model: ModelGraph, steps: Sequence[PlanStep]) -> list[NodeBox]:
    steps_at, boxes = by_place(steps), _model_inputs(model)
    for node, (place, operands, of) in model.steps.items():
        boxes[node] = NodeBox(place.op, [type_text(of)], _found(boxes, operands), steps_at[place], hint=place.name)
    return _without_unused_ends([*boxes.values(), *_model_outputs(model, boxes)])


def model_after(model: ModelGraph, steps: Sequence[PlanStep]) -> list[NodeBox]:
    boxes = _model_inputs(model)
    made = list(boxes.values())
    for own in by_part(steps):
        part = own[0].part
        if isinstance(part, HostRun):
            boxes[part.node] = _step_box(own[0], {})
            boxes[part.node].sources = _found(boxes, model.steps[part.node].operands)
            made.append(boxes[part.node])
        else:
            given = zip(part.planned.plan.arrays, part.arguments, strict=False)
            writers = {buffer: boxes[node] for buffer, node in given if node in boxes}
            made += [_step_box(step, writers) for step in own]
            results = *(part.planned.plan.arrays[place] for place in part.planned.optimized.written), *_outputs(part)
            boxes |= {node: writers[x] for x, node in zip(results, part.results, strict=False) if x in writers}
    return _without_unused_ends([*made, *_model_outputs(model, boxes)])


def _model_inputs(model: ModelGraph) -> dict[Node, NodeBox]:
    return {node: _end(each.place.name, type_text(each.type)) for node, each in model.inputs.items()}


def _model_outputs(model: ModelGraph, boxes: dict[Node, NodeBox]) -> list[NodeBox]:
    types = {node: each.type for node, each in model.steps.items()}
    return [_end(name, type_text(types.get(node)), _found(boxes, [node])) for name, node in model.outputs]


def _outputs(run: PlanRun) -> list[Buffer]:
    return [each for each in run.planned.plan.arrays if each.kind == "output"]


def _step_box(step: PlanStep, writers: dict[Buffer, NodeBox]) -> NodeBox:
    """The box becomes the last writer of its buffers. It follows the one before, which wrote the rest of them."""
    sources = list(dict.fromkeys(writers[each] for each in (*step.reads, *step.writes) if each in writers))
    lines = textwrap.wrap(step.work, _WORK_WIDTH, max_lines=_WORK_LINES, placeholder=" ...")
    size = bytes_text(step.kernel.bytes_read + step.kernel.bytes_written) if step.kernel else ""
    box = NodeBox(step.name, lines, sources, [step], step.runs, places_text(step.places), size)
    writers |= dict.fromkeys(step.writes, box)
    return box


def _without_unused_ends(boxes: Sequence[NodeBox]) -> list[NodeBox]:
    read = {source for box in boxes for source in box.sources}
    return [box for box in boxes if not box.is_end or box.sources or box in read]
