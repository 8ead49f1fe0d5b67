"""Ops that the quantizers of ONNX Runtime write. Importing one registers it."""

from fusewright.frontends.onnx.extensions.quantized import (  # noqa: F401
    blocks,
    conversions,
    images,
    products,
    qlinear,
    recurrent,
    transformers,
)
