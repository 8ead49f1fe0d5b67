"""ONNX Runtime's Python interface, on generated kernels: `import fusewright.onnxruntime as ort`.

`install()` does the same for libraries that `import onnxruntime`. Neither needs ONNX Runtime to be installed.

    session.py       `InferenceSession`, around the ONNX front end's engine, and `fusewright.load`
    options.py       `SessionOptions`, `RunOptions` and their enums, and which of them cannot be honoured
    editing.py       the options that edit a model as it is loaded, or save it
    profiling.py     the trace that `enable_profiling` asks for
    values.py        `OrtValue`
    binding.py       `IOBinding`
    environment.py   what concerns the whole process: providers, the version, logging
    allocators.py    descriptions of arenas, which have no effect
    installation.py  `install`
    type_helper.py   what Optimum needs of ONNX Runtime's tools
    capi/            the exceptions, under the paths from which clients import them
"""

from fusewright.frontends.onnx.session.signature import Metadata as ModelMetadata
from fusewright.frontends.onnx.session.signature import ValueInfo as NodeArg
from fusewright.onnxruntime import capi as capi
from fusewright.onnxruntime.allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
)
from fusewright.onnxruntime.binding import IOBinding
from fusewright.onnxruntime.environment import (
    __version__,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
)
from fusewright.onnxruntime.installation import install as install
from fusewright.onnxruntime.installation import uninstall as uninstall
from fusewright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fusewright.onnxruntime.session import InferenceSession
from fusewright.onnxruntime.values import OrtValue
from fusewright.pickling import exported_by as _exported_by
from fusewright.support.seeds import set_seed

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
"""The names that ONNX Runtime has too."""

for _each in InferenceSession, SessionOptions, RunOptions, IOBinding, OrtValue:
    _exported_by(__name__, _each)
for _enum in ExecutionMode, ExecutionOrder, GraphOptimizationLevel:
    _exported_by(__name__, _enum)
