"""Lets all the iterations of a scatter run at once, while of equal positions the last one still counts.

Each iteration bids its number for the element that it writes, and only the highest bidder stores. A maximum of
integers is the same in any order, so the result is too.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright.kernel import expr
from fusewright.kernel.builder import Value, select
from fusewright.kernel.expr import NOWHERE, Apply, Buffer, ConcurrentStore, Expr, Position, Store
from fusewright.layouts.strides import flat_position
from fusewright.schedule.plan import MemRef
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim

_BID = np.dtype(np.int64)


@immutable
class _PlaceOfBid:
    """From a distance in the target to one in the table of bids, which has a word for each element."""

    itemsize: int
    name, cost = "bid", 1

    def emit(self, *operands: Value) -> Value:
        return (operands[0] + operands[1]) / self.itemsize * _BID.itemsize


class _IfHighest:
    name, cost = "if_highest", 1

    def emit(self, *operands: Value) -> Value:
        own, highest, offset = operands
        return select(own == highest, offset, NOWHERE)


_IF_HIGHEST = Apply(_IfHighest())


def parallelize_scatter(stores: list[Store], memrefs: Mapping[Buffer, MemRef]) -> list[list[Store]]:
    """Stages that clear the bids, make them, and store."""
    clearing: list[Store] = []
    bidding: list[Store] = []
    storing = [store for store in stores if store.offset is None]
    for store in (each for each in stores if each not in storing):
        assert store.offset is not None
        # Whole rows collide or do not, so only their first elements bid.
        axes = tuple(axis for axis in store.axes if store.may_collide_along(axis.name))
        first = dims.substitute(store.index, {axis.name: 0 for axis in store.axes if axis not in axes})
        (lowest, length), itemsize = _span(memrefs[store.buffer]), store.buffer.dtype.itemsize
        bids = Buffer("temporary", "bids", _BID, length // itemsize + 1)
        place = Expr(Apply(_PlaceOfBid(itemsize)), _BID, Expr(Position(first - lowest), _BID), store.offset)
        iteration = Expr(Position(flat_position([x.index for x in axes], [x.extent for x in axes])), _BID)
        clearing.append(ConcurrentStore(bids, axes, 0, expr.number(np.zeros((), _BID)), place))
        bidding.append(ConcurrentStore(bids, axes, 0, iteration, place, keeps_greatest=True))
        offset = Expr(_IF_HIGHEST, _BID, iteration, expr.load(bids, 0, place), store.offset)
        storing.append(ConcurrentStore(store.buffer, store.axes, store.index, store.value, offset))
    return [clearing, bidding, storing]


def _span(memref: MemRef) -> tuple[Dim, Dim]:
    """The offset of an array's lowest byte, and how far above that its last element ends."""
    reaches = [stride * (extent - 1) for stride, extent in zip(memref.strides, memref.type.shape, strict=True)]
    lowest = sum((dims.minimum(each, 0) for each in reaches), memref.offset)
    highest = sum((dims.maximum(each, 0) for each in reaches), memref.offset)
    return lowest, highest - lowest + memref.type.dtype.itemsize
