"""Inputs for the check: the user's, or made-up ones at sizes that the model takes."""

from __future__ import annotations

import itertools
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TypeProto

from fusewright.errors import ModelError
from fusewright.ir.types import Array
from fusewright.onnx.check.runners import CannotRun, Values
from fusewright.onnx.files.model import Model
from fusewright.onnx.interface import is_a_name, required_inputs
from fusewright.onnx.protos import dtype_for

MOST_ELEMENTS = 1 << 26
UNNAMED = "arr_0"  # as `numpy.savez` has it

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


def made_up(model: Model, given: Values) -> Iterator[list[dict[str, Any]]]:
    """For one size after another: varied values, and tame ones in case those fail. What is `given` stays as it is."""
    inputs = required_inputs(model)
    if all(each.name in given for each in inputs):
        yield [dict(given)]
        return
    fixed = {
        dimension.dim_param: extent
        for each in inputs
        for dimension, extent in zip(each.type.tensor_type.shape.dim, np.shape(given.get(each.name, 0)), strict=False)
        if is_a_name(dimension.dim_param)
    }
    tables = _table_sizes(model)
    missing = [each for each in inputs if each.name not in given]
    for seed, sizes in enumerate(_SIZES):
        makers = (_Maker(seed, sizes, dict(fixed), is_tame) for is_tame in (False, True))
        try:
            made = [{x.name: maker.value(x.name, x.type, tables.get(x.name)) for x in missing} for maker in makers]
        except OverflowError:
            continue
        yield [{**each, **given} for each in made]


class _Maker:
    def __init__(self, seed: int, sizes: tuple[int, int, int], named: dict[str, int], is_tame: bool) -> None:
        self._rng, self._flag, self._named, self._is_tame = np.random.default_rng(seed), seed % 2 == 0, named, is_tame
        self._first, self._shortest, step = sizes
        self._others = itertools.count(self._shortest, step)

    def value(self, name: str, of: TypeProto, bound: int | None) -> Any:
        kind = of.WhichOneof("value")
        if kind in ("sequence_type", "optional_type"):
            item = self.value(name, getattr(of, kind).elem_type, bound)
            return item if kind == "optional_type" else [item, item[::-1].copy() if np.ndim(item) else item]
        if kind != "tensor_type":
            raise CannotRun(f"no value can be made up for the input {name!r}")
        dimensions = of.tensor_type.shape.dim
        shape = tuple(map(self._extent, dimensions, itertools.count())) if of.tensor_type.HasField("shape") else (2, 3)
        if math.prod(shape) > MOST_ELEMENTS:
            raise OverflowError
        dtype = dtype_for(of.tensor_type.elem_type)
        return np.asarray(self._elements(name.lower(), dtype.kind, shape, bound)).astype(dtype)

    def _extent(self, dimension: Any, axis: int) -> int:
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            return int(dimension.dim_value)
        name = dimension.dim_param if is_a_name(dimension.dim_param) else f"axis {axis}"
        if name not in self._named:
            self._named[name] = next(self._others) if axis else self._first
        return self._named[name]

    def _elements(self, name: str, kind: str, shape: tuple[int, ...], bound: int | None) -> Any:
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
    """Numbers take their input's dtype, if they are of its kind."""
    arrays = dict(source) if isinstance(source, Mapping) else read_archive(source)
    inputs, required = {each.name: each.type for each in model.proto.graph.input}, required_inputs(model)
    if arrays.keys() == {UNNAMED} and len(required) == 1:  # saved without a name
        arrays = {required[0].name: arrays[UNNAMED]}
    for name, value in arrays.items():
        if name not in inputs:
            listed = ", ".join(repr(each.name) for each in required)
            raise ModelError(f"the check's inputs have {name!r}, but the model's are {listed}")
        if inputs[name].HasField("tensor_type"):
            arrays[name] = _fitted(name, np.asarray(value), inputs[name].tensor_type)
    return arrays


def read_archive(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ModelError(f"{path} is not an .npz file of plain arrays (write one with numpy.savez)") from None


def _fitted(name: str, array: Array, declared: Any) -> Array:
    dtype = dtype_for(declared.elem_type)
    wanted = [
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else None for each in declared.shape.dim
    ]
    fits = len(wanted) == array.ndim and all(a in (None, b) for a, b in zip(wanted, array.shape, strict=True))
    if declared.HasField("shape") and not fits:
        shown = ", ".join("?" if each is None else str(each) for each in wanted)
        raise ModelError(f"the check's input {name!r} has the shape {list(array.shape)}, but the model takes [{shown}]")
    if dtype.kind != "O" and (
        array.dtype.kind not in "biufc" or (dtype.kind in "biu" and (array.astype(dtype) != array).any())
    ):
        raise ModelError(f"the check's input {name!r} is {array.dtype}, but the model takes {dtype}")
    return array.astype(dtype, order="C")
