"""ONNX Runtime's other name for `onnxruntime_pybind11_state`. Through this one, clients also ask about providers."""

from fusewright.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
from fusewright.onnxruntime.environment import get_available_providers as get_available_providers
from fusewright.onnxruntime.environment import get_device as get_device
