"""What the function returned, as a recipe for building it again from each call's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import SourceLine
from fusewright.ir.types import Array
from fusewright.trace.proxy import is_traced, window_of
from fusewright.trace.purity import is_fixed
from fusewright.trace.scalars import ScalarArgument
from fusewright.trace.storage import Step, Storage
from fusewright.trace.tape import Tape, unsupported
from fusewright.trace.tree import flatten, unflatten


class _FromArray(NamedTuple):
    is_argument: bool
    place: int
    steps: tuple[Step, ...]
    is_scalar: bool


class _FromScalar(NamedTuple):
    number: int


class _AsItIs(NamedTuple):
    value: Any


class Results:
    def __init__(self, returned: Any, tape: Tape, function: SourceLine | None) -> None:
        leaves: list[Any] = []
        self._outline = flatten(returned, leaves)
        self.storages: dict[Storage, int] = {}
        """Those that must be computed, each with its place among the graph's outputs."""
        distinct = {id(leaf): leaf for leaf in leaves}
        self._recipes = [self._recipe(leaf, tape, function) for leaf in distinct.values()]
        places = {identity: place for place, identity in enumerate(distinct)}
        self._picks = [places[id(leaf)] for leaf in leaves]

    def _recipe(self, leaf: Any, tape: Tape, function: SourceLine | None) -> _FromArray | _FromScalar | _AsItIs:
        if is_traced(leaf):
            window = window_of(leaf)
            if window.storage.argument is not None:
                return _FromArray(True, window.storage.argument, window.steps, False)
            place = self.storages.setdefault(window.storage, len(self.storages))
            return _FromArray(False, place, window.steps, leaf._is_scalar)
        if type(leaf) is ScalarArgument:
            return _FromScalar(leaf._number)
        if type(leaf) is np.ndarray and leaf.dtype != object:
            tape.is_reusable = False  # the next call must have an array of its own
        elif not is_fixed(leaf):
            kind = type(leaf).__name__
            raise unsupported(f"a result of type {kind} (arrays, numbers, tuples, lists and dicts are)", function)
        return _AsItIs(leaf)

    def build(self, arguments: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[Any]) -> Any:
        values: list[Any] = []
        for recipe in self._recipes:
            if type(recipe) is _FromArray:
                array = (arguments if recipe.is_argument else outputs)[recipe.place]
                for step in recipe.steps:
                    array = step(array)
                values.append(array[()] if recipe.is_scalar else array)
            else:
                values.append(scalars[recipe.number] if type(recipe) is _FromScalar else recipe[0])
        return values[0] if self._outline is None else unflatten(self._outline, map(values.__getitem__, self._picks))
