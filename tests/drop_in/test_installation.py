"""`install()`, each time in a process of its own."""

import os

import onnx
import pytest
from onnx_oracle import parse, runtime
from processes import run_python

# As if it were not installed.
HIDING = """
from importlib.machinery import PathFinder
find_spec, find_distributions = PathFinder.find_spec, PathFinder.find_distributions
PathFinder.find_spec = lambda name, *rest: None if name == "onnxruntime" else find_spec(name, *rest)
PathFinder.find_distributions = lambda *context: (x for x in find_distributions(*context) if x.name != "onnxruntime")
"""
INSTALLING = "import sys, fusewright.onnxruntime as ours\nours.install()\nours.install()\n"
CLIENT = """
import importlib.metadata, importlib.util
import onnxruntime
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime.capi import _pybind_state, onnxruntime_inference_collection
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime").startswith("1.")
assert InferenceSession is onnxruntime_inference_collection.InferenceSession is ours.InferenceSession
assert InferenceSession.__module__.startswith("fusewright") and SessionOptions is ours.SessionOptions
assert InvalidArgument is _pybind_state.InvalidArgument is fw.InputError
assert onnxruntime.get_available_providers() == ["CPUExecutionProvider"]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", w=(32, 32)), "m.onnx")


def test_without_onnx_runtime():
    source = """
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert [TypeHelper.ort_type_to_numpy_type(f"tensor({x})") for x in ("float", "int64")] == [np.float32, np.int64]
assert not importlib.util.find_spec("onnxruntime.quantization") and not hasattr(_pybind_state, "quantize_matmul_4bits")

from fusewright.cli import main
assert main(["bench", "m.onnx", "--against", "onnxruntime"]) == 1
assert main(["optimize", "m.onnx", "out.onnx"]) == 0
ours.uninstall()
assert not importlib.util.find_spec("onnxruntime") and not list(importlib.metadata.distributions(name="onnxruntime"))
"""
    assert "fusewright's interpreter" in run_python(HIDING + INSTALLING + CLIENT + source)


def test_its_tools_still_work_and_it_comes_back():
    runtime()
    source = """
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic("m.onnx", "small.onnx", reduce_range=True)  # or its sums may saturate
feeds = {"x": np.ones((1, 32), "f")}
(got,) = InferenceSession("small.onnx").run(None, feeds)
assert callable(_pybind_state.quantize_matmul_4bits)
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
assert Fail is fw.Error

ours.uninstall()
import onnxruntime.quantization
assert onnxruntime.InferenceSession.__module__.startswith("onnxruntime") and onnxruntime.quantization
assert np.allclose(got, onnxruntime.InferenceSession("small.onnx").run(None, feeds)[0], atol=1e-4)
"""
    run_python(INSTALLING + CLIENT + source)


def test_after_a_library_has_imported_it(tmp_path):
    runtime()
    (tmp_path / "library.py").write_text("import onnxruntime as ort\nfrom onnxruntime import InferenceSession\n")
    before = "import library\nReal = library.InferenceSession\nexisting = Real('m.onnx')\n"
    source = """
assert library.InferenceSession is library.ort.InferenceSession is ours.InferenceSession is not Real
feeds = {"x": np.ones((1, 32), "f")}
for theirs in existing, Real("m.onnx"):
    assert np.allclose(theirs.run(None, feeds), InferenceSession("m.onnx").run(None, feeds), atol=1e-4)
ours.uninstall()
assert library.InferenceSession is onnxruntime.InferenceSession is Real
"""
    run_python(before + INSTALLING + CLIENT + source)


def test_the_check_and_the_bench_use_the_real_one_though_every_process_installs(tmp_path):
    runtime()
    (tmp_path / "sitecustomize.py").write_text(INSTALLING + "ours.InferenceSession.get_outputs = None\n")
    source = """
from fusewright.cli import main
import fusewright.onnxruntime as ours, onnxruntime
assert onnxruntime.InferenceSession is ours.InferenceSession
assert main(["optimize", "m.onnx", "out.onnx"]) == 0
open("sitecustomize.py", "a").write("ours.InferenceSession.run = None")
assert main(["bench", "m.onnx", "--runs", "1", "--against", "onnxruntime"]) == 0
"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    shown = run_python(source, PYTHONPATH=path)
    assert "ONNX Runtime" in shown and "interpreter" not in shown and "times as fast" in shown
