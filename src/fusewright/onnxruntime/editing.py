"""The session options that edit a model as it is loaded, or save it. Only these need the onnx package."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import onnx
from onnx import ModelProto, external_data_helper, numpy_helper

from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontends.onnx.api import optimize
from fusewright.frontends.onnx.io.blobs import Blob, InMemory
from fusewright.frontends.onnx.io.files import data_file
from fusewright.frontends.onnx.io.loading import Source, external_data_of, load
from fusewright.frontends.onnx.io.model import Model, without_data
from fusewright.onnxruntime.options import ModelEdits


def edited(source: Source, edits: ModelEdits, data_folder: str | None) -> ModelProto:
    """With all its weights in it. Those that the edits supply need not be in any file."""
    model = Model(_parsed(source))
    _fix_extents(model.proto, edits)
    initializers = [each for scope, _ in model.scopes() for each in getattr(scope, "initializer", ())]
    for name in edits.required.difference(each.name for each in initializers):
        raise ModelError(f"the options have the external initializer {name!r}, which the model lacks")
    for tensor in (each for each in initializers if each.name in edits.initializers):
        given = numpy_helper.from_array(edits.initializers[tensor.name], tensor.name)
        if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
            raise ModelError(
                f"the initializer {tensor.name!r} of the options has not the type and shape of the model's"
            )
        tensor.CopyFrom(given)
    find_file, files = functools.partial(_data_file, source, edits, data_folder), dict[str, Blob]()
    for tensor in filter(external_data_helper.uses_external_data, model.tensors()):
        data = external_data_of(tensor, find_file, files).tobytes()
        without_data(tensor).raw_data = data
    return model.proto


def _parsed(source: Source) -> ModelProto:
    if isinstance(source, ModelProto):
        return Model(source).copy().proto
    try:
        return onnx.load_from_string(source if isinstance(source, bytes) else Path(source).read_bytes())
    except Exception:
        load(source)  # it says what is wrong
        raise


def _fix_extents(model: ModelProto, edits: ModelEdits) -> None:
    by_name = dict(edits.extents_by_name)
    for value in (*model.graph.input, *model.graph.output):
        for dimension in value.type.tensor_type.shape.dim:
            extent = edits.extents_by_denotation.get(dimension.denotation.lower(), by_name.get(dimension.dim_param))
            if extent is None:
                continue
            if extent < 0 or (dimension.HasField("dim_value") and dimension.dim_value not in (extent, -1)):
                raise ModelError(f"an extent of {value.name!r} cannot be overridden with {extent}")
            if dimension.dim_param:
                by_name[dimension.dim_param] = extent
            dimension.dim_value = extent


def _data_file(source: Source, edits: ModelEdits, data_folder: str | None, location: str) -> Blob:
    if (given := edits.data_files.get(os.path.normpath(location))) is not None:
        return InMemory(len(given), given)
    if data_folder:
        return data_file(Path(data_folder, "model.onnx"), location)
    if isinstance(source, bytes | ModelProto):
        raise ModelError(f"the model has data in the file {location!r}: pass the model's path instead")
    return data_file(Path(source), location)


def save_optimized(source: Source, path: str, data_location: str | None) -> None:
    """What `fusewright.optimize` makes of it: standard ops, which any runtime reads."""
    if path.lower().endswith(".ort"):
        raise UnsupportedError(f"cannot write {path}: only the ONNX format is written")
    model = optimize(source, check=False)
    try:
        if data_location:
            external_data_helper.convert_model_to_external_data(model, location=data_location)
        onnx.save(model, path, "protobuf")
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot write {path}: {error}") from None
