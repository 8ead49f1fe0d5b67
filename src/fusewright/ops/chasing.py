"""Pointer chasing: each element of a result follows a chain of its own through some tables.

Every load waits for the one before, so one chain leaves a processor idle, and a vector gather takes longer than its
loads would one by one. A kernel therefore keeps many chains in scalar registers, and steps them in turn.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from fusewright.ir.node import Node, Op
from fusewright.ir.types import Array, TensorType
from fusewright.kernel.builder import INT, Value
from fusewright.support.records import immutable
from fusewright.symbolic.index_map import broadcast_shapes


@immutable
class Chase(Op):
    """What the last table holds at the position where a chain comes to rest.

    The inputs are the tables, the first positions, and two counts of steps: how many to take without looking for the
    end, and how many surely reach it. A step from the end must stay there, and no step may leave a table. A table is
    indexed along its last axis. Its other axes broadcast with the other inputs, as in a generalized ufunc.
    """

    cost: int
    """Of a typical chain, counted in additions."""
    tables: ClassVar[int]

    @abstractmethod
    def step(self, position: Any, *tables: Any) -> Any:
        """The next position, from all tables but the last. It is run on arrays too, so it converts with `as_index`."""

    def infer(self, *inputs: Node) -> TensorType:
        shapes = [x.shape[:-1] if place < self.tables else x.shape for place, x in enumerate(inputs)]
        return TensorType(inputs[self.tables - 1].dtype, broadcast_shapes(*shapes))

    def evaluate(self, *arrays: Array) -> Array:
        (*links, results), (position, _, most) = map(_ArrayTable, arrays[: self.tables]), arrays[self.tables :]
        for _ in range(most.max(initial=0)):
            position = self.step(position.astype(INT), *links)
        shape = np.broadcast_shapes(*(x.shape[:-1] for x in arrays[: self.tables]), *map(np.shape, arrays[-3:]))
        return np.broadcast_to(results[position], shape)


def as_index(x: Any) -> Any:
    return x.cast(INT) if isinstance(x, Value) else x.astype(INT)


class _ArrayTable:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: Array) -> Any:
        return self._array[(*np.indices(self._array.shape[:-1], sparse=True), index)]
