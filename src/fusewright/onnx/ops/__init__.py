"""The standard ops of which we know more than the onnx package does, a file per family. Importing one registers it."""

from fusewright.onnx.ops import control, creation, elementwise, moving, products, reductions, special, views, windows

__all__ = ["control", "creation", "elementwise", "moving", "products", "reductions", "special", "views", "windows"]
