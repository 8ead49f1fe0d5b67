"""The state behind a traced array: a cell that holds a graph value, and a way of looking at it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.algebra.dims import Shape
from fusewright.algebra.index_map import IndexMap
from fusewright.ir.types import Array
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import view
from fusewright.trace.memory_order import Placement
from fusewright.trace.tape import Tape

Step = Callable[[Array], Array]


@dataclass(eq=False)
class Storage:
    """Memory that NumPy would have allocated. A write replaces its value, and so every view of it sees the write."""

    tensor: Tensor
    placement: Placement

    @property
    def argument(self) -> int | None:
        return self.placement.argument if self.placement.rule == "argument" else None


@dataclass(frozen=True, eq=False)
class Window:
    """A storage or a view of it. `steps` make the same view of a real array, for a view that is returned."""

    tape: Tape
    storage: Storage
    index_map: IndexMap | None = None
    steps: tuple[Step, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.index_map.shape if self.index_map else self.storage.tensor.shape

    @property
    def tensor(self) -> Any:
        return view(self.storage.tensor, self.index_map) if self.index_map else self.storage.tensor

    @property
    def placement(self) -> Placement:
        if self.index_map is None:
            return self.storage.placement
        return Placement(self.shape, "view", (self.storage.placement,), index_map=self.index_map)

    def viewed(self, index_map: IndexMap, step: Step) -> Window:
        combined = self.index_map.then(index_map) if self.index_map else index_map
        return Window(self.tape, self.storage, combined, (*self.steps, step))

    def dummy(self) -> Array:
        """An array of this shape and dtype that takes no memory, for NumPy to check arguments against."""
        return np.broadcast_to(np.ones((), self.storage.tensor.dtype), [self.tape.sizes.peek(n) for n in self.shape])
