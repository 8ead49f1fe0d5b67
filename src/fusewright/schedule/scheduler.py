"""From a graph of primitives to a plan: orders effects, fuses, gives stored nodes buffers and groups their loops."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.errors import SourceLine
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY, TensorType
from fusewright.kernel.expr import Axis, Buffer, BufferKind, Store
from fusewright.kernel.loops import Stage
from fusewright.layouts.strides import Order
from fusewright.ops.calls import Call
from fusewright.ops.complex_numbers import real_dtype
from fusewright.ops.loops import Loop, While
from fusewright.ops.memory import Result, is_memory, lineage
from fusewright.schedule import plan
from fusewright.schedule.fusion.analysis import FusionAnalysis
from fusewright.schedule.fusion.fuser import fuse
from fusewright.schedule.fusion.groups import Group, lower, memref_of
from fusewright.schedule.gemm.bands import banded
from fusewright.schedule.gemm.blocking import as_one_block, block_images, by_blocks
from fusewright.schedule.gemm.strip_mining import StripMiner
from fusewright.schedule.gemm.unpacking import product_stages
from fusewright.schedule.loops.coalescing import coalesce
from fusewright.schedule.loops.code_motion import build_loop_nest
from fusewright.schedule.loops.index_set_splitting import split_index_sets
from fusewright.schedule.loops.locality import aos_to_soa, mark_streaming, tile_transposes
from fusewright.schedule.loops.parallel_scatter import parallelize_scatter
from fusewright.schedule.loops.split_reduction import split_reductions, split_scans
from fusewright.schedule.loops.unrolling import nest_reductions, unroll
from fusewright.schedule.memory.ordering import with_explicit_reads
from fusewright.schedule.memory.timeline import Timeline, memory_operands
from fusewright.schedule.plan import MemRef, MemRefs, Plan, Step, StridedLayout
from fusewright.schedule.reuse import KernelCache
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim
from fusewright.symbolic.sizes import Sizes

_Given = tuple[MemRef, Order]
"""An array that the caller owns, with its axes from the outermost in memory."""

_FEW_ROWS, _LONG_ROW = 256, 1 << 15  # where threads are slow, such rows are each shared by several


class Capabilities(NamedTuple):
    """What the scheduler needs to know of a processor."""

    has_vector_registers: bool
    """Whether to keep images in blocks of channels that fill one register each."""
    has_caches: bool
    """Whether to tile transposes, turn AoS into SoA and stream large results. If not, locality is the target's job."""
    has_slow_threads: bool
    """Whether to parallelize scatters and scans, and to split reductions of few, long rows, at the cost of passes."""
    takes_empty_loops: bool = False
    """Whether a piece of a split loop may have no iterations, so that one plan of a model serves its smallest sizes."""


def new_arrays(graph: Graph) -> list[Node]:
    """The outputs that a run must make room for."""
    return [node for node in graph.outputs[len(graph.written) :] if node.type != NO_ARRAY]


def schedule(
    graph: Graph,
    inputs: Sequence[StridedLayout],
    output_orders: Sequence[Order],
    sizes: Sizes,
    capabilities: Capabilities,
    fastmath: bool,
) -> Plan:
    """Plan a bufferized graph. Each new array is dense, with its axes in the given order."""
    scheduler = _Scheduler(sizes, capabilities, fastmath)
    outputs = [plan.Output(node.type, order) for node, order in zip(new_arrays(graph), output_orders, strict=True)]

    def owned(kind: BufferKind, of: TensorType, layout: StridedLayout) -> _Given:
        return scheduler.allocate(kind, of, layout), layout.order

    given = [owned("input", node.type, layout) for node, layout in zip(graph.inputs, inputs, strict=True)]
    made = [owned("output", each.type, StridedLayout.dense(each.type, each.order)) for each in outputs]
    steps = tuple(scheduler.steps(graph, given, made))
    memrefs = (*(memref for memref, _ in given), *scheduler.constants.values(), *(memref for memref, _ in made))
    constants = tuple(np.ascontiguousarray(node.op.evaluate()) for node in scheduler.constants)
    arrays = tuple(memref.buffer for memref in memrefs)
    return Plan(steps, arrays, constants, tuple(outputs), scheduler.refusals, dims.varying_in(sizes.values))


def _lines(graph: Graph, groups: Sequence[Group]) -> dict[Node, SourceLine | None]:
    return {site.node: graph.origin(site.node).line for group in groups for site in reversed(group.sites)}


class _Scheduler:
    def __init__(self, sizes: Sizes, capabilities: Capabilities, fastmath: bool) -> None:
        self._sizes, self._target, self._fastmath = sizes, capabilities, fastmath
        self._counts: dict[BufferKind, int] = defaultdict(int)
        self._kernels = KernelCache()
        self.constants: dict[Node, MemRef] = {}
        self.refusals: list[plan.Refusal] = []

    def allocate(self, kind: BufferKind, of: TensorType, layout: StridedLayout | None = None) -> MemRef:
        """A new buffer, by default dense and in C order."""
        part, name = real_dtype(of.dtype), f"{kind}{self._counts[kind]}"
        self._counts[kind] += 1
        strides = (layout or StridedLayout.dense(of)).strides
        return MemRef(Buffer(kind, name, part, of.nbytes // part.itemsize), of, strides)

    def steps(self, graph: Graph, inputs: Sequence[_Given], outputs: Sequence[_Given]) -> Iterator[Step]:
        """The steps of a graph, or of a loop's body: orders the writes, fuses, allocates, and lowers each group."""
        graph = with_explicit_reads(graph)
        arrays = [node for node in graph.inputs if node.type != NO_ARRAY]
        first_versions = ([*lineage(x)][-1] for x in new_arrays(graph))
        given = [*zip(arrays, inputs, strict=True), *zip(first_versions, outputs, strict=True)]
        for node in (node for node in graph.nodes if node.is_constant and node.shape):
            if node not in self.constants:
                self.constants[node] = self.allocate("constant", node.type)
            given.append((node, (self.constants[node], tuple(range(node.type.rank)))))
        layouts = {node: StridedLayout(memref.strides, order) for node, (memref, order) in reversed(given)}
        timeline = Timeline(graph, {node: layouts[node] for node in arrays}, self._sizes)
        analysis = FusionAnalysis(graph, layouts, timeline.stored, self._leaves_threads_idle)
        groups, refusals = fuse(graph, analysis, timeline, self._sizes)

        memrefs: dict[Node, list[MemRef]] = {}
        for node, (memref, _) in given:
            memrefs.setdefault(node, []).append(memref)
        for node in graph.nodes:
            if node not in memrefs and (node in refusals or is_memory(node)) and node.type != NO_ARRAY:
                inherited = memrefs.get(analysis.roots[node])  # the versions of an array share its buffer
                memrefs[node] = inherited or [self.allocate("temporary", node.type, analysis.layout(node))]

        mined = {group: fused for fused in banded(groups, memrefs) for group in fused.groups}
        in_blocks = block_images(groups, memrefs, analysis, mined) if self._target.has_vector_registers else {}
        miner = StripMiner(graph, groups, memrefs, self._sizes, self._fastmath)
        mined |= {group: fused for fused in miner.fusions({*in_blocks, *mined}) for group in fused.groups}
        in_strips = {x.node for group, fused in mined.items() if group is not fused.groups[-1] for x in group.writes}
        stored = ((x, why) for x, why in reversed(refusals.items()) if x not in in_strips)
        self.refusals += [plan.Refusal(x.op.name, graph.origin(x).line, why) for x, why in stored]
        for group in groups:
            if group in mined:
                fused, make, setting = mined[group]
                if group is fused[-1]:
                    yield plan.Kernel(self._kernels.stages(fused, memrefs, make, setting), _lines(graph, fused))
            elif group.writes:
                yield plan.Kernel(self._kernel(group, memrefs, in_blocks.get(group, {})), _lines(graph, [group]))
            else:
                yield from self._loop_or_call(group.effects[0], graph, memrefs, analysis)

    def _loop_or_call(self, node: Node, graph: Graph, memrefs: MemRefs, analysis: FusionAnalysis) -> Iterator[Step]:
        """Any other effect, such as a fence, only orders the steps around it."""
        if isinstance(node.op, Loop):
            arrays = [x for x in node.inputs if x.type != NO_ARRAY]
            carried = [(memref_of(x, memrefs), analysis.seen(x).order(x.type.rank)) for x in arrays]
            body = tuple(self.steps(node.op.body, carried, []))
            condition = carried[0][0] if isinstance(node.op, While) else None
            yield plan.Repeat(node.op.trip_count, body, tuple(memref.buffer for memref, _ in carried), condition)
        elif isinstance(node.op, Call):
            operands = tuple(memref_of(x, memrefs) for x in memory_operands(node))
            yield plan.HostCall(node.op, operands, self._results(node, memrefs), graph.origin(node).line)

    def _results(self, call: Node, memrefs: MemRefs) -> tuple[MemRef, ...]:
        """Where a call puts its results. One that nothing reads still needs a place."""
        count = len(getattr(call.op, "result_types", ()))
        nodes = [Node(Result(place), call) for place in range(count)] if call.type == NO_ARRAY else [call]
        return tuple(memrefs[x][0] if x in memrefs else self.allocate("temporary", x.type) for x in nodes)

    def _kernel(self, group: Group, memrefs: MemRefs, in_blocks: MemRefs) -> tuple[Stage, ...]:
        width = next((x.block.width for each in in_blocks.values() for x in each if x.block), None)
        seen: MemRefs = ChainMap(in_blocks, memrefs) if in_blocks else memrefs  # type: ignore[arg-type]
        return self._kernels.stages([group], seen, self._stages, width)

    def _stages(self, groups: Sequence[Group], memrefs: MemRefs, block_width: int | None) -> Iterable[Stage]:
        """Takes a group's stores through the loop transformations."""
        (group,) = groups
        if group.product:
            return product_stages(group, group.product, memrefs)
        stores = lower(group, memrefs, self._fastmath, sizes=self._sizes)
        if block_width:
            stores = by_blocks(stores, block_width)
        elif self._target.has_vector_registers and not group.is_ordered:
            stores = as_one_block(stores)
        if group.is_ordered:
            return map(build_loop_nest, self._parallelized(nest_reductions(stores), group, memrefs))
        pieces = map(coalesce, split_index_sets(coalesce(stores, only_uneven=True), self._sizes))
        stages = [unroll(each) for piece in pieces for each in self._shared(group, piece)]
        if self._target.has_caches:
            stages = [mark_streaming(each, self._sizes) for each in stages]
        return map(build_loop_nest, stages)

    def _shared(self, group: Group, stores: list[Store]) -> list[list[Store]]:
        """The stores, in stages whose loops threads can divide."""
        outer: tuple[Axis, ...] = min((store.axes for store in stores), key=len)
        shares_reductions = group.facts.spanning or all(axis.is_small for axis in outer)
        stages = split_reductions(stores, outer) if shares_reductions else [stores]
        if not self._target.has_caches:
            return stages
        return [tile_transposes(each, self._sizes) for stage in stages for each in aos_to_soa(stage, self._sizes)]

    def _parallelized(self, stores: list[Store], group: Group, memrefs: MemRefs) -> list[list[Store]]:
        """The stages of a scatter or a scan. One core runs it quickly in order, but one thread of a GPU would crawl."""
        if not self._target.has_slow_threads:
            return [stores]
        if any(store.offset is not None for store in stores):
            return parallelize_scatter(stores, {x.buffer: x for write in group.writes for x in memrefs[write.node]})
        *outer, length = [axis.extent for axis in stores[0].axes] or [1]
        return split_scans(stores) if self._leaves_threads_idle(dims.product(outer), length) else [stores]

    def _leaves_threads_idle(self, rows: Dim, length: Dim) -> bool:
        are_few_and_long = map(self._sizes.guard_sign, (length - _LONG_ROW, _FEW_ROWS - rows))
        return self._target.has_slow_threads and all(are_few_and_long)
