"""In which epochs each value may be computed, and which are spilled because no epoch suits all that they read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY
from fusewright.kernel.expr import is_small
from fusewright.ops.chasing import Chase
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.loops import Scan
from fusewright.ops.memory import Gather, Update, is_memory
from fusewright.ops.products import Product, rows_of
from fusewright.ops.reductions import is_in_order
from fusewright.ops.views import Coordinate, View, behind_strides
from fusewright.schedule.gemm.epilogues import epilogues
from fusewright.schedule.memory import ordering
from fusewright.schedule.memory.ordering import Hazards, chained, is_effect, operand_maps, reads_in_step
from fusewright.schedule.plan import StridedLayout
from fusewright.support.dag import postorder
from fusewright.symbolic import dims
from fusewright.symbolic.index_map import IndexMap
from fusewright.symbolic.sizes import Sizes

_Read: TypeAlias = tuple[Node, IndexMap | None]

_MOST_READS_WEIGHED = 200
_MOST_WIDENING_STEPS = 6
_MOST_MASKING_STEPS = 24


def memory_operands(node: Node) -> tuple[Node, ...]:
    """The inputs that a node must find in memory, so that they cannot be fused into it."""
    if isinstance(node.op, Gather):
        return node.inputs[:1]
    if isinstance(node.op, Chase):
        return node.inputs[: node.op.tables]
    if isinstance(node.op, Product):
        return node.inputs
    is_run_apart = is_effect(node) and not isinstance(node.op, Update)
    return tuple(x for x in node.inputs[node.op.bases :] if x.type != NO_ARRAY) if is_run_apart else ()


class Timeline:
    """The epochs of a graph that has been through `with_explicit_reads`, and what they force into memory."""

    def __init__(self, graph: Graph, inputs: Mapping[Node, StridedLayout], sizes: Sizes) -> None:
        self._sizes = sizes
        self.stored: dict[Node, str] = {}
        """Values that need memory of their own, whatever fusion would prefer, and why."""
        self.in_products: set[Node] = set()
        """Products and their epilogues."""
        for members in epilogues(graph):
            self._set_apart(members, inputs)
        for node in graph.nodes:
            if isinstance(node.op, Scan):
                self.stored[node] = "it is a scan"
            if is_in_order(node):
                self.stored[node] = "it is summed in order"
                if all(map(is_small, node.shape)) and not is_memory(node.inputs[0]):
                    self.stored[node.inputs[0]] = "a sum in order would compute its terms one by one"
            for operand in memory_operands(node):
                # A view that is returned has a memref of its own, which is where its readers will look.
                if not self._is_strided(operand, inputs) or (operand in graph.outputs and not is_memory(operand)):
                    self.stored[operand] = f"{node.op.name} reads it from memory"
        self.hazards = Hazards(graph, self.stored, sizes)
        self.epochs = ordering.EffectScheduler(graph, self.hazards, sizes, self.in_products).epochs()
        self.epoch_of = {node: number for number, effects in enumerate(self.epochs) for node in effects}
        self.earliest: dict[Node, int] = {}
        """The last epoch whose effect each node needs."""
        for node in graph.nodes:
            self.earliest[node] = self.epoch_of.get(node, max([-1, *map(self.earliest.__getitem__, node.inputs)]))
            for read in operand_maps(node) if self.hazards.of[node] else ():
                self._spill(read, self.earliest[node], may_share_epoch=isinstance(node.op, Update))
            self.hazards.refresh(node)
        for node in graph.nodes if self.stored else ():  # earlier readers of what was spilled are safe now too
            self.hazards.refresh(node)

    def deadline(self, node: Node) -> int:
        """The last epoch in which the node can be computed."""
        return min((self.epoch_of[writer] for writer in self.hazards.of[node]), default=len(self.epochs))

    def memory_behind(self, node: Node) -> Node:
        """The node whose buffer holds one of the `memory_operands`: itself, or the source of a strided view."""
        return node if is_memory(node) or node in self.stored else node.inputs[0]

    def _set_apart(self, members: list[Node], inputs: Mapping[Node, StridedLayout]) -> None:
        """Store what a product's kernel reads and gives, since it computes its epilogue and nothing else."""
        if (narrow := _before_widening(members[-1])) in self.stored and narrow in members and narrow.dtype.char in "bB":
            members = members[: members.index(narrow) + 1]  # a later product's kernel widens it
        self.in_products.update(members)
        source, panels = members[0].inputs
        if not is_memory(panels):
            self.stored[panels] = "it is packed for a product"
        if not is_effect(members[-1]):
            self.stored[members[-1]] = "a product's kernel ends with it"
        others = [x for node in members[1:] for x in node.inputs[node.op.bases :] if x not in members]
        behind, rows = rows_of(members[0])
        if behind in inputs and not _is_contiguous(rows, inputs[behind], source.dtype.itemsize):
            self.stored[source] = "a product wants its rows contiguous"
        for node in (behind, *(x for each in others for x in _rows_and_columns(_before_widening(each)))):
            if node.inputs and not is_memory(node):
                self.stored.setdefault(node, "a product's kernel reads it")

    def _is_strided(self, node: Node, inputs: Mapping[Node, StridedLayout]) -> bool:
        if not isinstance(node.op, View):
            return is_memory(node)
        source, index_map = node.inputs[0], node.op.index_map
        if not (is_memory(source) or source in self.stored):
            return False
        return index_map.is_affine or (source in inputs and index_map.strides(inputs[source].strides) is not None)

    def _spill(self, top: _Read, epoch: int, may_share_epoch: bool) -> None:
        """Store the fewest bytes that let `top` be read during or after the effect of `epoch`."""

        def is_clobbered(read: _Read) -> bool:
            for writer, place in self.hazards.passed_on_by(read[0]).items():
                is_shared = may_share_epoch and self.epoch_of[writer] == epoch
                is_in_step = is_shared and reads_in_step(writer, chained(place, read[1]), self._sizes)
                if self.epoch_of[writer] <= epoch and not is_in_step:
                    return True
            return False

        below: dict[_Read, list[_Read]] = {}

        def clobbered_operands(read: _Read) -> list[_Read]:
            operands = operand_maps(read[0]) if len(below) < _MOST_READS_WEIGHED else []
            below[read] = list(filter(is_clobbered, ((x, chained(index_map, read[1])) for x, index_map in operands)))
            return below[read]

        if not is_clobbered(top):
            return
        choices: dict[_Read, set[Node]] = {}
        for read in postorder([top], clobbered_operands):
            lower: set[Node] = set().union(*(choices[each] for each in below[read]))
            choices[read] = lower if lower and self._bytes(*lower) < self._bytes(read[0]) else {read[0]}
        for node in (read[0] for read in choices if read[0] in choices[top]):
            self.stored[node] = "it reads memory that is overwritten before it is needed"
        for node, _ in choices:
            self.hazards.refresh(node)

    def _bytes(self, *nodes: Node) -> int:
        return sum(dims.largest(node.type.nbytes, self._sizes.values) for node in nodes)


def _before_widening(operand: Node) -> Node:
    """What an epilogue loads for an operand: the bytes that it is dequantized from, or else its own elements."""
    node = operand = behind_strides(operand)
    for _ in range(_MOST_WIDENING_STEPS):
        sources = [x for x in node.inputs if not (x.is_constant and not x.shape)]
        if not isinstance(node.op, Pointwise) or node.op.cost > 1 or len(sources) != 1:
            break
        node = behind_strides(sources[0])
        if node.dtype.char in "bB" and operand.dtype.itemsize > 1:
            return node
    return operand


def _rows_and_columns(operand: Node) -> list[Node]:
    """Those that a matrix is cheaply made of, as a causal mask is, so that it is never stored. Otherwise, itself."""

    def is_matrix(node: Node) -> bool:
        return not isinstance(node.op, Coordinate) and node.type.rank > 1 and not any(map(is_small, node.shape[-2:]))

    def is_cheap(node: Node) -> bool:
        return behind_strides(node) is not node or (isinstance(node.op, Pointwise) and node.op.cost <= 1)

    cone = [operand]
    for node in cone:
        if is_matrix(node):
            if not is_cheap(node) or len(cone) > _MOST_MASKING_STEPS:
                return [operand]
            cone += [x for x in node.inputs if x not in cone]
    return [behind_strides(node) for node in cone if not is_matrix(node)]


def _is_contiguous(rows: IndexMap, layout: StridedLayout, itemsize: int) -> bool:
    strides = zip(rows.shape, rows.strides(layout.strides) or (), strict=False)
    return [itemsize, *(stride for extent, stride in strides if extent != 1)][-1] in (itemsize, -itemsize)
