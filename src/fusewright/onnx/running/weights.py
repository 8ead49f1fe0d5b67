"""A loaded model's constants. Each is read once, and is held only in the forms that its readers want."""

from __future__ import annotations

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.ir.node import Constant, Node
from fusewright.ir.types import Array
from fusewright.onnx.operator import Operator
from fusewright.onnx.running.values import widened
from fusewright.onnx.staging import NotLowered, Prepared
from fusewright.ops.products import TileShape
from fusewright.ops.tensor import Tensor
from fusewright.schedule.arena import ALIGNMENT


class Weights:
    def __init__(self, tile: TileShape) -> None:
        self.tile = tile
        self._plain: dict[Node, Array] = {}
        self._prepared: dict[Node, Tensor] = {}

    def plain(self, weight: Node) -> Array:
        if weight not in self._plain:
            self._plain[weight] = np.asarray(weight.op.evaluate(), order="C").view()
            self._plain[weight].flags.writeable = False
        return self._plain[weight]

    def prepared(self, op: Operator, weight: Node) -> Prepared | None:
        """None if the op has no kernel for such weights."""
        try:
            formula = op.prepare(widened(Tensor(weight)), self.tile).node
        except (NotLowered, ValueError, IndexError):
            return None
        if formula not in self._prepared:
            (value,) = interpret(Graph((), (formula,)), [])
            self._prepared[formula] = Tensor.of(Constant(_aligned(value)))
        return Prepared(weight.shape, self._prepared[formula])


def _aligned(value: Array) -> Array:
    """So that no vector of it straddles two cache lines."""
    memory = np.empty(value.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(value.shape, value.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = value
    return copy
