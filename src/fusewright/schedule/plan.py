"""A plan: the kernels that compute a graph, for any back end and any sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.algebra import dims
from fusewright.algebra.strides import Order, dense_strides
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.kernel.expr import Axis, Buffer, BufferKind, Store
from fusewright.kernel.loops import Stage
from fusewright.schedule.collapse import collapse
from fusewright.schedule.fusion import Group, fuse
from fusewright.schedule.lowering import Home, lower
from fusewright.schedule.nesting import nest
from fusewright.schedule.split import split
from fusewright.schedule.survey import Layout, survey
from fusewright.schedule.unroll import unroll


@dataclass(frozen=True)
class Kernel:
    """One pass over the data. A reduction that threads share adds a small stage to merge their parts."""

    stages: tuple[Stage, ...]
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class Output:
    type: TensorType
    order: Order

    def geometry(self, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], DType, tuple[int, ...] | None]:
        """Its shape, its dtype, and its strides unless they are those of C order."""
        shape, dtype = dims.evaluate_all(self.type.shape, sizes), self.type.dtype
        is_plain = 0 in shape or list(self.order) == sorted(self.order)
        return shape, dtype, None if is_plain else dense_strides(shape, self.order, dtype.itemsize)


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    arrays: tuple[Buffer, ...]
    """What a run is given: the inputs, the constants, then the outputs."""
    constants: tuple[Array, ...]
    outputs: tuple[Output, ...]
    refusals: dict[Node, str]

    @property
    def stages(self) -> list[Stage]:
        return [stage for kernel in self.kernels for stage in kernel.stages]


def schedule(graph: Graph, inputs: Sequence[Layout], output_orders: Sequence[Order], fastmath: bool = False) -> Plan:
    """Each output is a new dense array with its axes in the given order."""
    constants = {node: node.constant for node in graph.nodes if node.constant is not None and node.shape}
    layouts = dict(zip(graph.inputs, inputs, strict=True))
    layouts |= {node: _dense(node, tuple(range(node.type.rank))) for node in constants}
    facts = survey(graph, layouts)
    fusion = fuse(graph, facts, dict(zip(graph.outputs, output_orders, strict=True)))

    homes: dict[Node, list[Home]] = {}

    def house(node: Node, kind: BufferKind, number: int, layout: Layout) -> Buffer:
        buffer = Buffer(kind, f"{kind}{number}", node.dtype, dims.product(node.shape))
        homes.setdefault(node, []).append(Home(buffer, layout.strides))
        return buffer

    arrays = [house(node, "input", place, layouts[node]) for place, node in enumerate(graph.inputs)]
    arrays += [house(node, "constant", place, layouts[node]) for place, node in enumerate(constants)]
    for place, (node, order) in enumerate(zip(graph.outputs, output_orders, strict=True)):
        arrays.append(house(node, "output", place, _dense(node, order)))
    for place, node in enumerate(fusion.refusals):
        house(node, "temporary", place, _dense(node, facts[node].order(node.type.rank)))

    kernels = tuple(_kernel(group, lower(group, homes, fastmath)) for group in fusion.groups)
    outputs = tuple(Output(node.type, order) for node, order in zip(graph.outputs, output_orders, strict=True))
    return Plan(kernels, tuple(arrays), tuple(map(np.ascontiguousarray, constants.values())), outputs, fusion.refusals)


def _dense(node: Node, order: Order) -> Layout:
    return Layout(dense_strides(node.shape, order, node.dtype.itemsize), order)


def _kernel(group: Group, stores: list[Store]) -> Kernel:
    stores = collapse(stores)
    outer: tuple[Axis, ...] = min((store.axes for store in stores), key=len)
    shares_reductions = group.facts.spanning or all(axis.is_small for axis in outer)
    stages = split(stores, outer) if shares_reductions else [stores]
    nodes = dict.fromkeys(site.node for site in reversed(group.sites))
    return Kernel(tuple(nest(unroll(stage)) for stage in stages), tuple(nodes))
