"""The standard ops of which we know more than the onnx package does, a file per family. Importing one registers it.

A class here holds only what is ONNX's: attributes, opset versions, shape facts and a NumPy reference. Its `lower` reads
those, and has `fusewright.ops` build the primitives. The families that are not listed here are imported by `class_of`.
"""

from fusewright.frontends.onnx.ops import (  # noqa: F401
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    products,
    quantization,
    reductions,
    slicing,
    text,
    views,
    windows,
)
