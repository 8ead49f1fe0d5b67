"""The inputs of the check: made-up ones, at sizes that a model may take, and those that the user gives."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import TensorShapeProto, TypeProto

from fusewright.errors import ModelError
from fusewright.frontends.onnx.check.runners import CannotRun, Values
from fusewright.frontends.onnx.facts import dtype_for, fixed_extent, is_a_name
from fusewright.frontends.onnx.io.edits import Extent, required_inputs, with_input_shapes
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.io.values import InputFiles
from fusewright.ir.types import Array
from fusewright.support.records import immutable

MOST_ELEMENTS = 1 << 26

# For a first axis, for the others, and the step from one dynamic extent to the next. Extents that differ show more
# faults, but some models need equal ones, or multiples of a stride.
_SIZES = [
    *[(1, 12, 1), (2, 19, 2), (1, 17, 2)],
    *[(1, 64, 32), (2, 96, 32), (1, 128, 32)],
    *[(3, 3, 0), (8, 8, 0), (1, 8, 0), (2, 64, 0), (1, 224, 0), (1, 256, 0), (1, 1, 0), (2, 1, 0)],
    *[(1, 4000, 0), (2, 6400, 0), (1, 7680, 0)],  # sound
]
_SMALL_INTEGERS = (-2, -1, 1, 2, 3, 5, 8)  # not zero, which may be a divisor
_FEW = 4  # so few floats are mostly settings, such as a speed or a temperature, which must be positive


class Knob(NamedTuple):
    """What can be chosen: the elements of the input that has this name, or the extent that has this key."""

    name: str
    is_extent: bool


class Pin(NamedTuple):
    """The value that is chosen for a knob. None leaves an optional input empty."""

    value: Any
    reach: Literal["all", "around", "some"] = "all"
    """All of an input's elements take it, or they scatter around it, or some of them take it."""


@immutable
class FeedRecipe:
    """All that decides one set of inputs."""

    given: Values
    sizes: tuple[int, int, int]
    seed: int
    is_tame: bool
    """Whether values are small and positive, for a model that fails on varied ones."""
    pins: Mapping[Knob, Pin] = field(default_factory=dict)
    apart: Mapping[tuple[str, int], int] = field(default_factory=dict)
    """Extents that do not follow the others of their name, by input and axis."""


def extent_key(dimension: TensorShapeProto.Dimension, axis: int) -> str | None:
    """Dynamic extents that have the same key are made equal. A fixed one has none."""
    if fixed_extent(dimension) is not None:
        return None
    return str(dimension.dim_param) if is_a_name(dimension.dim_param) else f"axis {axis}"


class Inputs:
    """Makes up the inputs of one model."""

    def __init__(self, model: Model) -> None:
        self.declared = required_inputs(model)
        self._tables = _table_sizes(model)

    def recipes(self, given: Values) -> Iterator[list[FeedRecipe]]:
        """For one size after another: varied values, and tame ones in case those fail."""
        if all(each.name in given for each in self.declared):
            yield [FeedRecipe(given, _SIZES[0], 0, is_tame=False)]
            return
        for seed, sizes in enumerate(_SIZES):
            yield [FeedRecipe(given, sizes, seed, is_tame) for is_tame in (False, True)]

    def make(self, recipe: FeedRecipe) -> dict[str, Any] | None:
        """None if they would be too large."""
        extents = {knob.name: pin.value for knob, pin in recipe.pins.items() if knob.is_extent}
        for each in (each for each in self.declared if isinstance(recipe.given.get(each.name), np.ndarray)):
            pairs = zip(each.type.tensor_type.shape.dim, recipe.given[each.name].shape, strict=False)
            extents |= {dimension.dim_param: extent for dimension, extent in pairs if is_a_name(dimension.dim_param)}
        maker, missing = _Maker(recipe, extents), [each for each in self.declared if each.name not in recipe.given]
        try:
            feeds = {x.name: maker.value(x.name, x.type, self._tables.get(x.name)) for x in missing} | {**recipe.given}
        except OverflowError:
            return None
        for knob, pin in recipe.pins.items():
            if pin.value is None:
                feeds[knob.name] = None
            elif not knob.is_extent and isinstance(feeds[knob.name], np.ndarray):
                feeds[knob.name] = maker.pinned(feeds[knob.name], pin)
        return feeds


class _Maker:
    def __init__(self, recipe: FeedRecipe, extents: dict[str, int]) -> None:
        self._rng, self._flag = np.random.default_rng(recipe.seed), recipe.seed % 2 == 0
        self._extents, self._apart, self._is_tame = extents, recipe.apart, recipe.is_tame
        self._first, self._shortest, step = recipe.sizes
        self._others = itertools.count(self._shortest, step)
        self._elements_made = 0

    def value(self, name: str, of: TypeProto, bound: int | None) -> Any:
        kind = of.WhichOneof("value")
        if kind in ("sequence_type", "optional_type"):
            item = self.value(name, getattr(of, kind).elem_type, bound)
            return item if kind == "optional_type" else [item, item[::-1].copy() if np.ndim(item) else item]
        if kind != "tensor_type":
            raise CannotRun(f"no value can be made up for the input {name!r}")
        extents = (self._extent(name, each, axis) for axis, each in enumerate(of.tensor_type.shape.dim))
        shape = tuple(extents) if of.tensor_type.HasField("shape") else (2, 3)
        self._elements_made += math.prod(shape)  # a decoder has dozens of caches
        if math.prod(shape) > MOST_ELEMENTS or self._elements_made > 2 * MOST_ELEMENTS:
            raise OverflowError
        dtype = dtype_for(of.tensor_type.elem_type)
        return np.asarray(self._elements(name.lower(), dtype.kind, shape, bound)).astype(dtype)

    def pinned(self, array: Array, pin: Pin) -> Array:
        if isinstance(pin.value, str) != (array.dtype.kind == "O"):
            return array
        with np.errstate(all="ignore"):
            is_scattered = pin.reach == "around" and array.dtype.kind == "f" and array.size > _FEW
            scatter = self._rng.uniform(0.6, 1.4, array.shape) if is_scattered else 1
            chosen = np.full(array.shape, pin.value * scatter).astype(array.dtype)
        if pin.reach == "some" and array.size > 1:
            chosen.flat[1::2] = array.flat[1::2]
        return chosen

    def _extent(self, name: str, dimension: TensorShapeProto.Dimension, axis: int) -> int:
        key = extent_key(dimension, axis)
        if key is None:
            return int(dimension.dim_value)
        if key not in self._extents:
            self._extents[key] = next(self._others) if axis else self._first
        return self._apart.get((name, axis), self._extents[key])

    def _elements(self, name: str, kind: str, shape: tuple[int, ...], bound: int | None) -> object:
        rng = self._rng
        if kind == "O":
            return rng.choice(["a", "b", "The end"], shape)
        if kind == "b":
            return np.full(shape, self._flag) if math.prod(shape) == 1 else rng.random(shape) < 0.8
        if "mask" in name:
            return rng.random(shape) < 0.9
        if kind in "iu":
            if len(shape) <= 1 and "len" in name:
                return np.full(shape, self._shortest)
            if bound or self._is_tame:
                return rng.integers(0, bound or 2, shape)
            return rng.integers(1, 128, shape) if len(shape) > 2 or kind == "u" else rng.choice(_SMALL_INTEGERS, shape)
        return rng.uniform(0.5, 1, shape) if self._is_tame or math.prod(shape) <= _FEW else rng.standard_normal(shape)


def _table_sizes(model: Model) -> dict[str, int]:
    """For each input that indexes a weight, how far it may."""
    lengths = {each.name: each.dims[0] for each in model.proto.graph.initializer if each.dims and each.dims[0]}
    gathers = (node for node in model.proto.graph.node if node.op_type == "Gather" and len(node.input) == 2)
    return {
        x.input[1]: lengths[x.input[0]] for x in gathers if x.input[0] in lengths and not any(a.i for a in x.attribute)
    }


def from_user(model: Model, source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """The user's inputs, each in its declared dtype. A mapping has values, or the paths of their files."""
    inputs = {each.name: each.type for each in model.proto.graph.input}
    required = [each.name for each in required_inputs(model)]
    files = InputFiles({name: str(of.WhichOneof("value")) for name, of in inputs.items()}, required)
    if isinstance(source, Mapping):
        values = {name: x for name, x in source.items() if not isinstance(x, os.PathLike)}
        for name in source.keys() - values.keys():
            values |= files.read_one(source[name], name)
    else:
        values = files.read_all(source)
    for name, value in values.items():
        if name not in inputs:
            raise ModelError(f"the check's inputs have {name!r}, but the model's are {', '.join(map(repr, required))}")
        if inputs[name].HasField("tensor_type"):
            values[name] = _fitted(name, np.asarray(value), inputs[name].tensor_type)
    return values


def at_shapes(model: Model, shapes: Mapping[str, Sequence[Extent]]) -> Model:
    """The model with these shapes declared, for inputs to be made up from. They must fit its own."""
    if not shapes:
        return model
    narrowed = with_input_shapes(model, shapes)
    for old, new in zip(model.proto.graph.input, narrowed.proto.graph.input, strict=True):
        _require_fit(old.name, list(map(fixed_extent, new.type.tensor_type.shape.dim)), old.type.tensor_type)
    return narrowed


def _fitted(name: str, array: Array, declared: TypeProto.Tensor) -> Array:
    _require_fit(name, array.shape, declared)
    dtype = dtype_for(declared.elem_type)
    if dtype.kind == "O" or array.dtype == dtype:
        return array.astype(dtype, order="C")
    if array.dtype.kind not in "biufc" or (dtype.kind in "biu" and (array.astype(dtype) != array).any()):
        raise ModelError(f"the check's input {name!r} is {array.dtype}, but the model takes {dtype}")
    return array.astype(dtype, order="C")


def _require_fit(name: str, shape: Sequence[int | None], declared: TypeProto.Tensor) -> None:
    wanted = list(map(fixed_extent, declared.shape.dim))
    fits = len(wanted) == len(shape) and all(a in (None, b) for a, b in zip(wanted, shape, strict=True))
    if declared.HasField("shape") and not fits:
        raise ModelError(
            f"the check's input {name!r} has the shape {_text(shape)}, but the model takes {_text(wanted)}"
        )


def _text(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('?' if each is None else str(each) for each in shape)}]"
