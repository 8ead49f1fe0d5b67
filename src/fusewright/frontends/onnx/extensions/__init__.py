"""Ops beside the standard's, a package per family. Each is imported when a model first has an op of its domain.

fused/      what ONNX Runtime's optimizer and model builder fuse, and the experimental ops of old opsets
quantized/  what its quantizer writes
ml/         `ai.onnx.ml`: the models of scikit-learn, LightGBM and XGBoost
"""

from __future__ import annotations

import functools
import importlib
import pkgutil

from fusewright.frontends.onnx.operator import EXTENSIONS, Extension
from fusewright.support.locks import IMPORTING

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

_FAMILIES = {"": ["fused"], MICROSOFT: ["fused", "quantized", "ml"], ML: ["ml"]}


def find(domain: str, op_type: str) -> type[Extension] | None:
    for family in _FAMILIES.get(domain, ()):
        _register(family)
    return EXTENSIONS.get((domain, op_type))


@functools.cache
def _register(family: str) -> None:
    with IMPORTING:
        package = importlib.import_module(f"{__name__}.{family}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
