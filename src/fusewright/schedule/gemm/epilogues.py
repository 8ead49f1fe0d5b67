"""Finds the elementwise work that follows each product, and can be done on a tile while that is still in cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ops.elementwise import Pointwise
from fusewright.ops.memory import Update
from fusewright.ops.products import Product, rows_of
from fusewright.ops.views import View
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape
from fusewright.symbolic.index_map import IndexMap, positions

_LONGEST = 64


def epilogues(graph: Graph) -> Iterator[list[Node]]:
    """Each product and the nodes that share its kernel. Only the last of them is read from elsewhere."""
    products = [node for node in graph.nodes if isinstance(node.op, Product)]
    if not products:
        return
    readers, use_counts, taken = graph.readers(), graph.use_counts(), set[Node]()
    places = {node: place for place, node in enumerate(graph.nodes)}
    for product in reversed(products):  # of two that meet, the later one reads the earlier's result
        found = _grown(product, places, readers, use_counts, taken)
        taken.update(found)
        yield found


def _grown(
    product: Node, places: dict[Node, int], readers: dict[Node, list[Node]], use_counts: Counter[Node], taken: set[Node]
) -> list[Node]:
    """Take readers in the graph's order, and keep the longest prefix of which only the last is read elsewhere."""
    members, kept, unread = [product], 1, Counter({product: use_counts[product]})
    waiting, column = set(readers[product]), product.type.rank - 1
    while waiting and len(members) < _LONGEST:
        node, last = min(waiting, key=places.__getitem__), members[-1]
        is_only_reader = unread.total() == 1 and unread[last]
        if node in taken:
            break
        if isinstance(node.op, Update):
            is_plain_write = is_only_reader and not node.op.axes and node.inputs[1] is last
            return [*members, node] if is_plain_write else members[:kept]
        if isinstance(node.op, View):
            is_seen_through = any(_sees_through(reader, node) for reader in readers[node])
            moved = _column_in(node, column, members) if is_only_reader and not is_seen_through else None
            if moved is None:
                break
            column = moved
        elif not (isinstance(node.op, Pointwise) and node.shape == last.shape):
            break
        unread.subtract(unread.keys() & node.inputs)
        members.append(node)
        unread[node] = use_counts[node]
        kept = len(members) if unread.total() == unread[node] else kept
        waiting = waiting.union(readers[node]) - {node}
    return members[:kept]


def _sees_through(reader: Node, view: Node) -> bool:
    """Whether it is a product that takes its rows from behind the view, so that storing the view would be a copy."""
    return isinstance(reader.op, Product) and reader.inputs[0] is view and rows_of(reader)[0] is not view


def _column_in(view: Node, column: int, members: Sequence[Node]) -> int | None:
    """The axis that the columns become, if the view only regroups the rows, or joins a convolution's groups."""
    product, is_unmoved = members[0], not any(isinstance(each.op, View) for each in members)
    assert isinstance(view.op, View) and isinstance(product.op, Product)
    index_map, source = view.op.index_map, view.inputs[0]
    is_batched = any(extent != 1 for extent in product.inputs[1].shape[: -product.op.depth - 2])
    if dims.product(view.shape) != dims.product(source.shape):
        return None
    if is_batched and not index_map.is_affine:
        return _joined_groups(index_map, source.shape) if product.op.depth > 1 and is_unmoved else None
    for axis, position in enumerate(positions(view.shape)):
        is_same = position == index_map.source[column] and view.shape[axis] == source.shape[column]
        if is_same and set(index_map.source_axes(axis)) <= {column}:
            return axis
    return None


def _joined_groups(index_map: IndexMap, shape: Shape) -> int | None:
    """The axis that goes over both of the last two, if the others are only put in another order."""
    (*others, group, column), width = index_map.source, shape[-1]
    for axis, at in enumerate(positions(index_map.shape)):
        is_joined = (group, column) == (at // width, dims.remainder(at, width))
        is_apart = all(each == 0 or (each != at and dims.symbol_name(each)) for each in others)
        if is_joined and is_apart and index_map.shape[axis] == shape[-2] * width:
            return axis
    return None
