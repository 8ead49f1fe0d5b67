"""Random models with dynamic axes, against ONNX Runtime. RANDOM_MODELS=1000:5000 runs other ones."""

import contextlib
import os

import onnx
import pytest
from onnx_oracle import assert_close, feeds_for, ops_in, parse, run
from random_models import PROBE, RandomModel, is_comparable

import fusewright as fw
from fusewright.algebra import dims
from fusewright.onnx import facts
from fusewright.onnx.files.loading import load
from fusewright.onnx.library import NEWEST_OPSET
from fusewright.onnx.reader import read

FIRST, LAST = map(int, os.environ.get("RANDOM_MODELS", "0:200").split(":"))
_SIZES = (1, 1, 1), (0, 2, 2), (4, 0, 0), (3, 1, 5), (1, 6, 1), (2, 9, 9), (0, 1, 0)
SIZES = [PROBE, *(dict(zip("abc", each, strict=True)) for each in _SIZES)]


@pytest.fixture(scope="module")
def opsets():
    """Those that this ONNX Runtime has."""
    for newest in range(NEWEST_OPSET, 7, -1):
        with contextlib.suppress(Exception):
            run(model := parse("g (float[1] x) => (float[1] y) { y = Identity(x) }", newest), feeds_for(model))
            return [*range(7, newest + 1), *[11, 13, 14, 17, 18] * 2]
    raise AssertionError("ONNX Runtime runs no opset")


@pytest.mark.parametrize("number", range(FIRST, LAST))
def test_random_model(number, opsets):
    case = RandomModel(number, opsets)
    model = case.model
    print(onnx.printer.to_text(model))
    result = fw.optimize(model, check=False)
    onnx.checker.check_model(result, full_check=True)
    assert (result.graph.input, result.opset_import) == (model.graph.input, model.opset_import)
    assert result.graph.output == model.graph.output
    assert ops_in(result).total() <= ops_in(model).total()

    names = [name for node in model.graph.node for name in node.output] or ["x"]
    watched = case.with_outputs([onnx.ValueInfoProto(name=name) for name in names])
    types = [each.type for each in read(load(watched)).graph.outputs]
    original, optimized = session(watched), session(result)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    at_probe = None
    for sizes in SIZES:
        feeds = feeds_for(model, **sizes)
        try:
            values = dict(zip(names, original.run(None, feeds), strict=True)) | feeds | weights
        except Exception:  # the model is not meant for these sizes
            continue
        at_probe = at_probe or values
        if is_comparable(model.graph.node, values, at_probe):
            print(sizes)
            symbols = {dims.symbol_name(facts.extent_named(name)): size for name, size in sizes.items()}
            for name, of in zip(names, types, strict=True):
                assert is_true_of(values[name], of, symbols), f"{name} is not {of!r}: {values[name].shape}"
            assert_close(optimized.run(None, feeds), [values[each.name] for each in model.graph.output])


def is_true_of(value, of, symbols):
    """A symbol takes its value where it is first met, and must keep it."""
    if (shape := facts.shape_if_known(of)) is None:
        return True
    if (of.dtype, len(shape)) != (value.dtype, value.ndim):
        return False
    for size, actual in zip((*shape, *getattr(of, "contents", ())), (*value.shape, *value.flat), strict=False):
        if size is not None and (name := dims.symbol_name(size)):
            symbols.setdefault(name, int(actual))
        with contextlib.suppress(ZeroDivisionError):  # a -1 of a Reshape, beside a zero
            if size is not None and dims.symbols(size) <= symbols.keys() and dims.evaluate(size, symbols) != actual:
                return False
    return True


def session(model):
    """One serves all sizes."""
    import onnxruntime  # after the oracle has turned its telemetry off

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_reuse = False  # it would trust the onnx package's shapes, which can be wrong
    return onnxruntime.InferenceSession(model.SerializeToString(), options)
