"""A call's arguments, sorted into arrays, scalars, and all that a trace is specific to."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusewright.ir.types import Array
from fusewright.trace.purity import is_fixed, is_plain
from fusewright.trace.scalars import is_scalar_argument
from fusewright.trace.sizes import size_name
from fusewright.trace.tree import flatten

_SIMPLE = frozenset((int, bool, str, type(None)))
_LEAVES = _SIMPLE | {np.ndarray, float}


class Arguments:
    """Built on every call, so it does as little as it can."""

    __slots__ = ("arrays", "is_fixed", "key", "scalars", "tree")

    def __init__(self, positional: tuple[Any, ...], keywords: dict[str, Any], captured: Sequence[Array]) -> None:
        self.tree = positional, keywords
        leaves: list[Any] = []
        is_flat = not keywords and _LEAVES.issuperset(map(type, positional))
        key: list[Any] = [None if is_flat else flatten(self.tree, leaves)]
        self.arrays: list[Array] = []
        self.scalars: list[Any] = []
        self.is_fixed = is_flat or is_plain(key[0])
        """False if an argument is an object whose state the function could read or change unseen."""
        places: dict[int, int] = {}
        for leaf in (*(positional if is_flat else leaves), *captured):
            kind = type(leaf)
            if kind is np.ndarray:
                place = places.setdefault(id(leaf), len(self.arrays))
                if place == len(self.arrays):
                    self.arrays.append(leaf)
                key.append(place)
            elif kind in _SIMPLE:
                key.append((kind, leaf))
            elif is_scalar_argument(leaf):
                self.scalars.append(leaf)
                key.append(kind)
            elif is_fixed(leaf):
                key.append((kind, leaf, repr(leaf)))  # the text tells apart what is merely equal
            else:
                self.is_fixed = False
        self.key = tuple(key)

    def signature(self) -> Hashable:
        """Equal for calls that one trace can serve, if its guards hold."""
        return self.key, *[(array.dtype, array.ndim) for array in self.arrays]

    def geometry(self) -> Hashable:
        """Equal for calls that run the very same loops."""
        return self.key, *[(array.dtype, array.shape, array.strides) for array in self.arrays]

    def sizes(self) -> dict[str, int]:
        extents = (extent for array in self.arrays for extent in array.shape)
        return {size_name(number): extent for number, extent in enumerate(extents)}
