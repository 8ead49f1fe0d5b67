"""Reads an image at places that another tensor gives."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from fusewright.algebra.dims import Dim
from fusewright.algebra.index_map import IndexMap, positions
from fusewright.ir.node import Node
from fusewright.onnx.facts import INT64
from fusewright.onnx.operator import (
    Operator,
    defines,
)
from fusewright.onnx.ops.sampling import cubic_weight
from fusewright.onnx.staging import NotLowered, Staging
from fusewright.ops.memory import gather
from fusewright.ops.tensor import as_tensor

_MOST_TAPS = 16  # each is another gather in the kernel's code


@defines("GridSample")
class GridSample(Operator):
    def effort(self, node: Node) -> int:
        return super().effort(node) * 16  # for the neighbours of each point

    def lower(self, s: Staging, x: Any, grid: Any) -> Any:
        rank = x.ndim - 2
        if x.dtype.kind != "f" or rank < 1 or self["padding_mode"] not in ("zeros", "border", "reflection"):
            raise NotLowered
        grid = s.conform(grid, (x.shape[0], *grid.shape[1 : rank + 1], rank))[:, None]
        shape = (*x.shape[:2], *grid.shape[2:-1])
        others = IndexMap(shape, (*positions(shape)[:2], *[0] * rank))
        taps = [self._taps(grid[..., rank - 1 - n], x.shape[2 + n]) for n in range(rank)]
        if math.prod(map(len, taps)) > _MOST_TAPS:
            raise NotLowered
        terms = []
        for corner in itertools.product(*taps):
            places, weights, are_inside = zip(*corner, strict=True)
            term: Any = gather(x, others, dict(enumerate(places, 2)))
            if self["padding_mode"] == "zeros":
                term = np.where(functools.reduce(np.logical_and, are_inside), term, 0)
            terms.append(term * functools.reduce(np.multiply, weights))
        return functools.reduce(np.add, terms)

    def _taps(self, at: Any, extent: Dim) -> list[tuple[Any, Any, Any]]:
        """Along one axis: each one's place, its weight, and whether it is within the image."""
        last, mode = as_tensor(extent - 1).astype(at.dtype), self["mode"].removeprefix("bi")
        at = (at + 1) / 2 * last if self["align_corners"] else ((at + 1) * (last + 1) - 1) / 2
        if mode == "nearest":
            weights, start = {0: 1}, np.rint(at)
        else:
            share = at - (start := np.floor(at))
            cubic = {offset: cubic_weight(share, offset, -0.75) for offset in range(-1, 3)}
            weights = cubic if mode == "cubic" else {0: 1 - share, 1: share}
        places = ((start + offset, weight) for offset, weight in weights.items())
        return [(self._folded(x, last).astype(INT64), weight, (x >= 0) & (x <= last)) for x, weight in places]

    def _folded(self, place: Any, last: Any) -> Any:
        if self["padding_mode"] == "reflection":
            period = np.maximum(2 * last, 1) if self["align_corners"] else 2 * last + 2
            place = place - np.floor(place / period) * period
            place = np.minimum(place, period - (0 if self["align_corners"] else 1) - place)
        return np.clip(place, 0, last)
