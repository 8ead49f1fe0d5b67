"""One quantized node of ONNX Runtime's domain, compared with that runtime."""

import numpy as np
import onnx
from one_node import OneNode, Watcher
from onnx import helper
from onnx_oracle import assert_close, run

import fusewright as fw
from fusewright.frontends.onnx.interpreter import interpret
from fusewright.frontends.onnx.io.loading import load
from fusewright.frontends.onnx.io.reader import read
from fusewright.onnxruntime.session import run_watched


def integers(*shape, dtype=np.uint8, seed=0, bits=8):
    """Signed ones are centred on zero."""
    low = 0 if np.dtype(dtype).name.startswith("u") else -(1 << (bits - 1))
    return np.asarray(np.random.default_rng(seed).integers(low, low + (1 << bits), shape)).astype(dtype)


def scales(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).uniform(0.02, 0.06, shape), dtype)


class QuantizedNode(OneNode):
    """The inputs at the places `fed` are fed, with symbols for their extents. The others are constants."""

    def __init__(self, op_type, *inputs, fed=(0,), opset=None, **attributes):
        """`opset` is an attribute here."""
        super().__init__(op_type, *inputs, opset=21, domain="com.microsoft", **attributes)
        self.node.attribute.extend([helper.make_attribute("opset", opset)] if opset else [])
        self.fed = [f"x{place}" for place in fed]

    def model(self, fed=None, is_static=False):
        model, feeds = super().model(is_static=is_static)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        for declared in [each for each in model.graph.input if each.name not in self.fed]:
            model.graph.input.remove(declared)
            model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(declared.name), declared.name))
        return model, feeds

    def expected(self):
        return run(*self.model(is_static=True))

    def run(self):
        model, feeds = self.model()
        return fw.load(model).run(None, feeds)

    def check(self, *want, compare=assert_close, is_native=True, has_reference=True):
        """Its kernels and its reference give the results, and `optimize` keeps the node and infers their shapes."""
        model, feeds = self.model()
        want = want or self.expected()
        compare(run_watched(fw.load(model), watcher := Watcher(), feeds), want)
        assert not (is_native and watcher.in_numpy)
        if has_reference:
            compare(interpret(read(load(model)).graph, list(feeds.values())), want)
        self._check_optimized([list(each.shape) for each in want])

    def _check_optimized(self, shapes):
        model, _ = self.model(is_static=True)
        for name in filter(None, self.node.output):
            model.graph.node.append(helper.make_node("Shape", [name], [f"{name}_shape"]))
            model.graph.output.append(onnx.ValueInfoProto(name=f"{name}_shape"))
        graph = fw.optimize(model, check=False).graph
        node, *copies = graph.node
        assert (node.domain, node.op_type, node.attribute) == (self.node.domain, self.node.op_type, self.node.attribute)
        constants = {each.name: onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer}
        constants |= {each.output[0]: constants[each.input[0]] for each in copies}
        assert [constants[each.name] for each in graph.output[len(shapes) :]] == shapes


def assert_nearly_equal(got, want):
    """A result that falls halfway between two integers may be rounded either way."""
    for g, w in zip(got, want, strict=True):
        assert (g.dtype, g.shape) == (w.dtype, w.shape)
        errors = abs(g.astype(int) - w)
        assert errors.max(initial=0) <= 1
        assert errors.sum() <= 1 + errors.size // 20


def assert_one_trace(first, *others):
    """The nodes differ only in the sizes of what is fed."""
    session = fw.load(first.model()[0])
    for node in first, *others:
        session.run(None, node.model()[1])
    assert session.cache_info().traces == 1
