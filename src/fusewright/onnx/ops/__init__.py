"""The standard ops of which we know more than the onnx package does, a file per family. Importing one registers it."""

from fusewright.onnx.ops import (  # noqa: F401
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    moving,
    pooling,
    products,
    reductions,
    resizing,
    special,
    views,
    windows,
)
