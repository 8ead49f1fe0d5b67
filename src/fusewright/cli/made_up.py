"""The inputs that `bench` and `explain` make up. It imports onnx, so they import it only when they run."""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from fusewright.cli.feeds import from_files
from fusewright.errors import InputError, ModelError
from fusewright.frontends.onnx.check.feeds import FeedRecipe, Inputs, Knob, Pin, extent_key
from fusewright.frontends.onnx.check.runners import CannotRun
from fusewright.frontends.onnx.io.edits import required_inputs, with_input_shapes
from fusewright.frontends.onnx.io.loading import load
from fusewright.frontends.onnx.io.model import Model
from fusewright.onnxruntime.session import InferenceSession

T = TypeVar("T")


class MadeUpFeeds:
    """The user's inputs, with the missing ones made up. An extent that was given as a range is drawn for each set."""

    def __init__(self, session: InferenceSession, given: argparse.Namespace) -> None:
        self._real, self._random = from_files(session, given), random.Random(0)
        model = load(given.model)
        narrowed = with_input_shapes(model, given.input_shape)
        self._ranges = _keyed(model, given.ranges)
        for name, _ in (place for place in self._ranges if place[0] in self._real):
            raise InputError(f"the input {name!r} is read from a file, so its extents cannot vary")
        self._inputs = Inputs(narrowed)
        self._recipe: FeedRecipe
        """The last that was tried."""

    def first_that_runs(self, run: Callable[[dict[str, Any]], T]) -> tuple[dict[str, Any], T]:
        """The set at the first sizes that `run` takes, and what that gave."""
        first_fault = None
        try:
            for recipe in (each for choices in self._inputs.recipes(self._real) for each in choices):
                self._recipe = recipe
                if (feeds := self._drawn()) is None:
                    continue
                try:
                    return feeds, run(feeds)
                except InputError as error:
                    if feeds.keys() == self._real.keys():
                        raise
                    first_fault = first_fault or error
        except CannotRun as error:
            raise InputError(f"{error}; give it with --inputs") from None
        reason = first_fault or "they would be too large"
        raise InputError(f"no made-up inputs fit the model, so give --input-shape or --inputs: {reason}")

    def another(self) -> dict[str, Any]:
        """A set like the first that ran, but for the extents that vary."""
        if (feeds := self._drawn()) is None:
            raise InputError("made-up inputs would be too large at some of the extents in the ranges")
        return feeds

    def _drawn(self) -> dict[str, Any] | None:
        """Extents of one name and one range get one draw, and the others of that name follow."""
        draws = {each: self._random.choice(each[1]) for each in dict.fromkeys(self._ranges.values())}
        pins = {Knob(key, is_extent=True): Pin(extent) for (key, _), extent in draws.items()}
        apart = {place: draws[each] for place, each in self._ranges.items()}
        return self._inputs.make(replace(self._recipe, pins=pins, apart=apart))


def _keyed(model: Model, ranges: Mapping[tuple[str, int], range]) -> dict[tuple[str, int], tuple[str, range]]:
    """By input and axis, each range with the key of the extent that the model declares there."""
    inputs, keyed = {each.name: each for each in model.proto.graph.input}, {}
    for (name, axis), extents in ranges.items():
        declared = inputs[name] if name else required_inputs(model)[0]
        dimensions = declared.type.tensor_type.shape.dim
        key = extent_key(dimensions[axis], axis) if dimensions else f"axis {axis}"
        if key is None:
            raise ModelError(f"axis {axis} of the input {declared.name!r} has a fixed extent, so it cannot vary")
        keyed[declared.name, axis] = key, extents
    return keyed
