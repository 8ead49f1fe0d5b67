"""Quantized weights are widened by a reference of our own, which gives ONNX Runtime's bits."""

import numpy as np
import pytest
from onnx_oracle import parse, run

from fusewright.frontends.onnx.attributes import with_changes
from fusewright.frontends.onnx.operator import Dialect
from fusewright.frontends.onnx.ops.quantization import Dequantize


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint16, np.int32])
@pytest.mark.parametrize(
    ("shape", "axis", "per"),
    [
        ((), 1, ()),
        ((5,), 1, (1,)),
        ((3, 4, 5), 0, (3,)),
        ((3, 4, 5), 1, (4,)),
        ((3, 4, 5), -1, (5,)),
        ((0, 4), 1, (4,)),
    ],
)
def test_it_agrees_with_the_runtime(dtype, shape, axis, per):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, zero = (np.asarray(rng.integers(limits.min, limits.max, each, dtype)) for each in (shape, per))
    given = {"x": x, "s": np.asarray(rng.random(per), np.float32)} | ({} if dtype == np.int32 else {"z": zero})
    text = f"g () => (float y) {{ y = DequantizeLinear<axis={axis}>({', '.join(given)}) }}"
    model = parse(text, opset=21, **given)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    op = Dequantize(Dialect(21), "DequantizeLinear", with_changes({}, {"axis": axis}))
    np.testing.assert_array_equal(op.evaluate(*given.values()), run(model, {})[0], strict=True)
