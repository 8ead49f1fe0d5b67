"""Ops that must be neither merged nor folded."""

from __future__ import annotations

from fusewright.onnx.operator import Operator, defines


@defines("Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
class Random(Operator):
    is_distinct = True


@defines("QuantizeLinear DequantizeLinear DequantizePacked")
class Quantization(Operator):
    """Runtimes read these as marks of where to compute in integers, and want one for each reader."""

    is_distinct = True
