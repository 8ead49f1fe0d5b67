"""A node of ONNX Runtime's own, whose inputs have symbolic sizes, judged by ONNX Runtime."""

import numpy as np
import onnx
from one_node import Watcher
from onnx import helper, numpy_helper
from onnx_oracle import assert_close, normal, run

import fusewright as fw
from fusewright.frontends.onnx import facts
from fusewright.frontends.onnx.interpreter import interpret
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.io.reader import read
from fusewright.onnxruntime.session import run_watched


class Fed:
    """An input. `extents` are expressions in the sizes, and `make(shape, **sizes)` may give its values."""

    def __init__(self, extents, make=None, dtype=np.float32):
        self.extents, self.make, self.dtype = extents.split(), make, np.dtype(dtype)

    def value(self, seed, sizes):
        shape = [eval(each, {}, sizes) for each in self.extents]
        return np.asarray(self.make(shape, **sizes) if self.make else normal(*shape, seed=seed), self.dtype)


def integers(extents, make, dtype=np.int32):
    return Fed(extents, make, dtype)


def below(extents, end, dtype=np.int32):
    return Fed(extents, lambda shape, **sizes: np.random.default_rng(1).integers(0, end, shape), dtype)


class FusedNode:
    """An input is `Fed` or its extents, a constant or the shape of one, or None. `outputs` is as for `OneNode`."""

    def __init__(self, op_type, *inputs, outputs=1, domain="com.microsoft", opset=17, **attributes):
        names = ["" if each is None else f"x{place}" for place, each in enumerate(inputs)]
        given = {name: Fed(x) if isinstance(x, str) else x for name, x in zip(names, inputs, strict=True) if name}
        self.fed = {name: x for name, x in given.items() if isinstance(x, Fed)}
        constants = {
            name: normal(*x, seed=100 + seed) / np.float32(2) if isinstance(x, tuple) else x
            for seed, (name, x) in enumerate(given.items())
            if name not in self.fed
        }
        present = [True] * outputs if isinstance(outputs, int) else outputs
        results = [f"y{place}" if is_present else "" for place, is_present in enumerate(present)]
        floats = results[3:] if op_type == "MultiHeadAttention" else ()  # ONNX Runtime does not infer that type
        graph = helper.make_graph(
            [helper.make_node(op_type, names, results, domain=domain, **attributes)],
            "fused",
            [_declared(name, x) for name, x in self.fed.items()],
            [
                helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None)
                if x in floats
                else onnx.ValueInfoProto(name=x)
                for x in results
                if x
            ],
            [numpy_helper.from_array(x, name) for name, x in constants.items()],
        )
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=imports, ir_version=8)

    def feeds(self, **sizes):
        return {name: x.value(seed, sizes) for seed, (name, x) in enumerate(self.fed.items())}

    def check(self, *all_sizes, expected=None, compared=lambda results, **sizes: results):
        """Kernels and the reference give the right results, whose shapes are inferred. Gives the session.

        `expected(feeds)` is for a form that ONNX Runtime has only on GPUs. `compared` drops what is unspecified.
        """
        session = fw.load(self.model)
        for sizes in all_sizes:
            feeds = self.feeds(**sizes)
            want = expected(feeds) if expected else run(self.model, feeds)
            for got in run_watched(session, watcher := Watcher(), feeds), self._by_reference(feeds):
                assert [x.shape for x in got] == [x.shape for x in want]
                assert_close(compared(got, **sizes), compared(want, **sizes))
            assert not (watcher.in_numpy and want[0].size)
            assert [(x.dtype, x.shape) for x in self._inferred(feeds)] == [(x.dtype, x.shape) for x in want]
        return session

    def _graph(self, feeds):
        """With the feeds as constants."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        del model.graph.input[:]
        model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in feeds.items())
        return read(Model(model)).graph

    def _by_reference(self, feeds):
        return interpret(self._graph(feeds), [])

    def _inferred(self, feeds):
        return [x.type for x in self._graph(feeds).outputs]


def _declared(name, fed):
    shape = [int(x) if x.isdigit() else x for x in fed.extents]
    return helper.make_tensor_value_info(name, facts.code_for(fed.dtype), shape)
