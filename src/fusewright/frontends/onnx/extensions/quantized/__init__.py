"""Ops that the quantizers of ONNX Runtime write. Importing one registers it."""

from fusewright.frontends.onnx.extensions.quantized import blocks  # noqa: F401
