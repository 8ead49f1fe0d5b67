"""Lowers composites and matrix products to the primitives that kernels are made of."""

from __future__ import annotations

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ops.products import (
    WHOLE,
    Contract,
    TileShape,
    choose_strategy,
    gains_by_symmetry,
    is_tiled,
    matrix_product,
    pack,
)
from fusewright.ops.tensor import Tensor
from fusewright.symbolic.sizes import Sizes


def decompose(graph: Graph) -> Graph:
    """Replace each op that has an expansion by it, until none is left."""
    while any(node.op.expand(*node.inputs) not in (None, node) for node in graph.nodes):
        graph = graph.rebuild(lambda node, inputs: node.op.expand(*inputs))
    return graph


def tile_products(graph: Graph, tile: TileShape, sizes: Sizes) -> Graph:
    """Replace each matrix product by a fused sum or by tiles, unless BLAS would be quicker or the tile is `WHOLE`."""
    if tile == WHOLE or not any(isinstance(node.op, Contract) for node in graph.nodes):
        return graph

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if not (isinstance(node.op, Contract) and is_tiled(node.dtype)) or node.op.is_thin(*inputs):
            return None
        if gains_by_symmetry(sizes, *inputs):
            return None
        a, b = map(Tensor, inputs)
        depth, columns = a.shape[-1], b.shape[-1]
        strategy = choose_strategy(sizes, node.shape, depth, has_blas=True)
        if strategy != "tiles":
            return node.op.as_sum(*inputs) if strategy == "sum" else None
        widest = tile.half_filled(columns, node.dtype, sizes)
        return matrix_product(a, (*node.shape[:-1], depth), pack(b, 1, widest), columns, widest).node

    return graph.rebuild(visit)
