"""The standard's own node tests pass through `fusewright.backend`, most of them on kernels alone.

The cases that only spell out another's function are left out: loading writes out those same functions.
"""

import functools

import numpy as np
import pytest
from one_node import Watcher
from onnx import TensorProto, helper
from onnx_oracle import ops_in, parse
from test_node_cases import CASES, RANDOM, matches, plain

import fusewright as fw
from fusewright import backend
from fusewright.onnxruntime.session import run_watched

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = [
    name
    for name, case in CASES.items()
    if "_expanded" not in name
    and all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
    and not (RANDOM | {"ImageDecoder"}) & ops_in(case.model).keys()
]
REFUSED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True", "test_scan_sum"}
LEAST_ON_KERNELS_ALONE = 1050


@functools.cache
def runs_on_kernels_alone(name):
    """Once it has been seen to give the expected results."""
    case = CASES[name]
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert matches(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case)
    feeds = {each.name: plain(x) for each, x in zip(prepared.session.get_inputs(), inputs, strict=True)}
    run_watched(prepared.session, watcher := Watcher(), feeds)
    return not watcher.in_numpy


@pytest.mark.parametrize("name", NAMES)
def test_expected_result(name):
    if name in REFUSED:
        with pytest.raises(fw.UnsupportedError):
            backend.prepare(CASES[name].model)
    else:
        runs_on_kernels_alone(name)


def test_most_cases_need_no_numpy():
    assert sum(runs_on_kernels_alone(name) for name in NAMES if name not in REFUSED) >= LEAST_ON_KERNELS_ALONE


def test_inputs_and_outputs_go_by_name_or_by_place():
    model, x = parse("g (float[N] x) => (float[N] y) { y = Neg (x) }"), np.float32([1, 2])
    for inputs in x, [x], {"x": x}:
        outputs = backend.run_model(model, inputs)
        assert outputs[0].tolist() == outputs["y"].tolist() == [-1, -2]
    with pytest.raises(fw.InputError, match="takes 1 inputs"):
        backend.run_model(model, [x, x])


def test_a_single_node():
    node = helper.make_node("Cast", ["x"], ["y"], to=TensorProto.INT32)
    assert backend.run_node(node, [np.float32([1.5])], opset_version=13)[0].tolist() == [1]


def test_only_the_cpu_is_supported():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:1")
    with pytest.raises(fw.UnsupportedError):
        backend.prepare(CASES["test_abs"].model, "CUDA")
