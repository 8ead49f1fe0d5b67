"""Calls from a plan to routines that work on dense arrays in the host's memory, such as a sort or an FFT."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from fusewright.errors import InputError
from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.calls import LibraryCall
from fusewright.ops.lowering import LoweringContext, NotLowered
from fusewright.ops.memory import Result
from fusewright.ops.products import WHOLE
from fusewright.ops.tensor import Tensor
from fusewright.support.records import immutable


@immutable
class DenseCall(LibraryCall):
    """Its routine is given the operands, the results to fill, and the settings. Every array is in C order."""

    routine: Callable[..., Any] = field(repr=False)
    settings: tuple[Hashable, ...]
    caller: str = field(repr=False)
    """What an error calls the op."""

    def run(self, operands: Sequence[Array], results: Sequence[Array]) -> None:
        filled = [x if x.flags.c_contiguous else np.empty(x.shape, x.dtype) for x in results]
        try:
            self.routine(*map(np.ascontiguousarray, operands), *filled, *self.settings)
        except ValueError as error:
            raise InputError(f"{self.caller} cannot run: {error}") from error
        for result, contents in zip(results, filled, strict=True):
            if contents is not result:
                np.copyto(result, contents)


def call_dense(
    s: LoweringContext,
    routine: Callable[..., None],
    operands: Sequence[Tensor],
    result_types: Sequence[TensorType],
    *settings: Hashable,
) -> list[Tensor]:
    """No array may be empty. `routine` is pickled by its name, and raises ValueError for bad values."""
    if s.tile == WHOLE:  # a GPU's plan has its arrays in other memory
        raise NotLowered
    op = DenseCall(routine.__name__, routine, tuple(result_types), settings, s.label)
    call = Node(op, *(each.node for each in operands))
    return [Tensor(Node(Result(place), call)) for place in range(len(result_types))]
