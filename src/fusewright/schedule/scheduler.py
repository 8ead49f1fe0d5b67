"""From a graph of primitives to a plan: gives each stored node a home, and each group its loops."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fusewright.algebra.sizes import Sizes
from fusewright.algebra.strides import Order
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY, TensorType
from fusewright.kernel.expr import Axis, Buffer, BufferKind, Store
from fusewright.kernel.loops import Stage
from fusewright.ops.calls import Call
from fusewright.ops.complex_numbers import real_dtype
from fusewright.ops.loops import Loop
from fusewright.ops.memory import Result, is_memory, lineage
from fusewright.schedule.blocking import Homes, block_images, by_blocks
from fusewright.schedule.collapse import collapse
from fusewright.schedule.cut import cut
from fusewright.schedule.fusion import fuse
from fusewright.schedule.groups import Group
from fusewright.schedule.hazards import with_explicit_reads
from fusewright.schedule.layout import Home, Layout
from fusewright.schedule.lowering import home_of, lower
from fusewright.schedule.nesting import nest
from fusewright.schedule.plan import HostCall, Kernel, Output, Plan, Refusal, Repeat, Step
from fusewright.schedule.products import tiled_stage
from fusewright.schedule.split import split
from fusewright.schedule.survey import Survey
from fusewright.schedule.tile import tile
from fusewright.schedule.timeline import Timeline, taken_whole
from fusewright.schedule.unroll import nest_folds, unroll

_Given = tuple[Home, Order]


def new_arrays(graph: Graph) -> list[Node]:
    """The outputs that a run must make room for."""
    return [node for node in graph.outputs[len(graph.written) :] if node.type != NO_ARRAY]


def schedule(
    graph: Graph, inputs: Sequence[Layout], output_orders: Sequence[Order], sizes: Sizes, fastmath: bool = False
) -> Plan:
    """Each new array is dense, with its axes in the given order."""
    scheduler = _Scheduler(sizes, fastmath)
    outputs = [Output(node.type, order) for node, order in zip(new_arrays(graph), output_orders, strict=True)]
    given = [
        (scheduler.house("input", node.type, layout), layout.order)
        for node, layout in zip(graph.inputs, inputs, strict=True)
    ]
    made = [(scheduler.house("output", each.type, Layout.dense(each.type, each.order)), each.order) for each in outputs]
    steps = tuple(scheduler.steps(graph, given, made))
    homes = (*(home for home, _ in given), *scheduler.constants.values(), *(home for home, _ in made))
    constants = tuple(np.ascontiguousarray(node.op.evaluate()) for node in scheduler.constants)
    return Plan(steps, tuple(home.buffer for home in homes), constants, tuple(outputs), scheduler.refusals)


class _Scheduler:
    def __init__(self, sizes: Sizes, fastmath: bool) -> None:
        self._sizes, self._fastmath = sizes, fastmath
        self._counts: dict[BufferKind, int] = defaultdict(int)
        self.constants: dict[Node, Home] = {}
        self.refusals: list[Refusal] = []

    def house(self, kind: BufferKind, of: TensorType, layout: Layout) -> Home:
        part, name = real_dtype(of.dtype), f"{kind}{self._counts[kind]}"
        self._counts[kind] += 1
        return Home(Buffer(kind, name, part, of.nbytes // part.itemsize), of, layout.strides)

    def steps(self, graph: Graph, inputs: Sequence[_Given], outputs: Sequence[_Given]) -> Iterator[Step]:
        graph = with_explicit_reads(graph)
        arrays = [node for node in graph.inputs if node.type != NO_ARRAY]
        given = [
            *zip(arrays, inputs, strict=True),
            *zip(([*lineage(x)][-1] for x in new_arrays(graph)), outputs, strict=True),
        ]
        for node in (node for node in graph.nodes if node.constant is not None and node.shape):
            if node not in self.constants:
                self.constants[node] = self.house("constant", node.type, Layout.dense(node.type))
            given.append((node, (self.constants[node], tuple(range(node.type.rank)))))
        layouts = {node: Layout(home.strides, order) for node, (home, order) in reversed(given)}
        timeline = Timeline(graph, {node: layouts[node] for node in arrays}, self._sizes)
        survey = Survey(graph, layouts, timeline.stored)
        fusion = fuse(graph, survey, timeline)
        self.refusals += [Refusal(x.op.name, graph.origin(x).line, why) for x, why in reversed(fusion.refusals.items())]

        homes: dict[Node, list[Home]] = {}
        for node, (home, _) in given:
            homes.setdefault(node, []).append(home)
        for node in graph.nodes:
            if node not in homes and node.type != NO_ARRAY and (is_memory(node) or node in fusion.refusals):
                homes[node] = homes.get(survey.roots[node]) or [self.house("temporary", node.type, survey.layout(node))]

        in_blocks = block_images(fusion.groups, homes, survey)
        for group in fusion.groups:
            if group.writes:
                nodes = {site.node: graph.origin(site.node).line for site in reversed(group.sites)}
                yield Kernel(tuple(self._stages(group, homes, in_blocks.get(group, {}))), nodes)
            elif isinstance((node := group.effects[0]).op, Loop):
                arrays = [x for x in node.inputs if x.type != NO_ARRAY]
                held = [(home_of(x, homes), survey.seen(x).order(x.type.rank)) for x in arrays]
                yield Repeat(node.op.turns, tuple(self.steps(node.op.turn, held, [])), tuple(x.buffer for x, _ in held))
            elif isinstance(node.op, Call):
                operands = tuple(home_of(x, homes) for x in taken_whole(node))
                yield HostCall(node.op, operands, self._results(node, homes), graph.origin(node).line)

    def _results(self, call: Node, homes: dict[Node, list[Home]]) -> tuple[Home, ...]:
        count = len(getattr(call.op, "result_types", ()))
        nodes = [Node(Result(place), call) for place in range(count)] if call.type == NO_ARRAY else [call]
        return tuple(
            homes[x][0] if x in homes else self.house("temporary", x.type, Layout.dense(x.type)) for x in nodes
        )

    def _stages(self, group: Group, homes: Homes, in_blocks: Homes) -> Iterable[Stage]:
        homes = ChainMap(in_blocks, homes)  # type: ignore[arg-type]
        if group.product:
            return [tiled_stage(group, group.product, homes)]
        stores = lower(group, homes, self._fastmath)
        if block := next((home.block for each in in_blocks.values() for home in each if home.block), None):
            stores = by_blocks(stores, block.width)
        if group.is_ordered:
            return [nest(nest_folds(stores))]
        return (nest(unroll(each)) for piece in cut(stores, self._sizes) for each in _shared(group, collapse(piece)))


def _shared(group: Group, stores: list[Store]) -> list[list[Store]]:
    """In stages whose loops threads can divide."""
    outer: tuple[Axis, ...] = min((store.axes for store in stores), key=len)
    shares_reductions = group.facts.spanning or all(axis.is_small for axis in outer)
    return [tile(stage) for stage in (split(stores, outer) if shares_reductions else [stores])]
