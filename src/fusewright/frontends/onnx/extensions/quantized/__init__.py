"""Ops that the quantizers of ONNX Runtime write. Importing one registers it."""
