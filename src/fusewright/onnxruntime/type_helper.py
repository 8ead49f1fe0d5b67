"""The one class of ONNX Runtime's tools that Optimum needs to run a model, for where those are not installed."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.onnxruntime.values import dtype_name_of


class TypeHelper:
    """From a type as a session spells it, such as "tensor(float)", to a library's."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return np.dtype(dtype_name_of(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, dtype_name_of(ort_type))
