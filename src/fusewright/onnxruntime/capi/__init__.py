"""The paths under which ONNX Runtime has its native module, since clients import its exceptions from there."""

from fusewright.onnxruntime.capi import _pybind_state, onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_pybind11_state"]
