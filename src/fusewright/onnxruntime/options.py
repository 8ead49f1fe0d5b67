"""The options of a session and of a run.

Most only tune ONNX Runtime's own optimizer, allocator or logger. Those are kept, to be read back, and have no effect.
One that promises an effect is either honoured or refused.
"""

from __future__ import annotations

import copy
import enum
import operator
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.onnxruntime.environment import shared_threads

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"

# For each config entry that could not be honoured: the values that ask for nothing, and why others are refused.
_REFUSED_ENTRIES = {
    "session.load_model_format": (("", "ONNX"), "only the ONNX format is read"),
    "session.save_model_format": (("", "ONNX"), "only the ONNX format is written"),
    "session.disable_cpu_ep_fallback": (("", "0"), "the CPU's provider cannot be left out"),
    "session.gqa_value_layout": (("", "BNSH"), "a cache keeps the layout that the model declares"),
    "session.collect_node_memory_stats_to_file": (("",), "nodes are fused, and have no memory of their own"),
    "ep.context_enable": (("", "0"), "compiled code is kept in the disk cache, and not in a model"),
}


class _Enum(enum.IntEnum):
    __str__ = enum.Enum.__str__


class GraphOptimizationLevel(_Enum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(_Enum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(_Enum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class ModelEdits:
    """What a session's options change in its model."""

    extents_by_name: dict[str, int] = field(default_factory=dict)
    extents_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Any] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    """Those of the initializers that the model must have. The others may be meant for other models."""
    data_files: dict[str, memoryview] = field(default_factory=dict)


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    """A session reads them once, when it is made."""

    intra_op_num_threads: int = 0
    """The most threads that a run, or compiling for it, may use. Below one there is no limit."""
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"

    # These have no effect.
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _edits: ModelEdits | None = field(default=None, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        if key in _REFUSED_ENTRIES and value not in _REFUSED_ENTRIES[key][0]:
            raise UnsupportedError(f"the config entry {key}={value} cannot be honoured: {_REFUSED_ENTRIES[key][1]}")
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, extent: int, /) -> None:
        self._edited().extents_by_name[name] = operator.index(extent)

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int, /) -> None:
        self._edited().extents_by_denotation[denotation.lower()] = operator.index(extent)

    def add_initializer(self, name: str, value: object, /) -> None:
        """It takes the place of the model's, if that has one of this name. Its memory is not shared."""
        self._edited().initializers[name] = np.asarray(value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[object], /) -> None:
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
            self._edited().required.add(name)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int], /
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._edited().data_files[os.path.normpath(name)] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise UnsupportedError(f"{path} is written for ONNX Runtime's C interface; give its ops as `custom_ops`")

    def has_providers(self) -> bool:
        return False

    def _edited(self) -> ModelEdits:
        self._edits = self._edits or ModelEdits()
        return self._edits


def thread_limit(options: SessionOptions) -> int:
    """Zero if there is none."""
    threads = options.intra_op_num_threads if options.use_per_session_threads else shared_threads()
    return max(operator.index(threads), 0)


def own_copy(given: Any) -> SessionOptions:
    """Of our options, or ONNX Runtime's. Theirs do not show the initializers and extents that were added to them."""
    if given is None:
        return SessionOptions()
    if isinstance(given, SessionOptions):
        options = copy.copy(given)
        options._entries = dict(given._entries)
        return options
    if not hasattr(given, "get_session_config_entry"):
        raise TypeError(f"sess_options is a SessionOptions or None, not {type(given).__name__}")
    options = SessionOptions()
    for each in (each for each in fields(options) if each.init and hasattr(given, each.name)):
        default, value = getattr(options, each.name), getattr(given, each.name)
        setattr(options, each.name, type(default)(int(value)) if isinstance(default, _Enum) else value)
    for key in (*_REFUSED_ENTRIES, DATA_FOLDER, SAVED_DATA_FILE):  # they cannot be listed
        with suppress(RuntimeError):
            options.add_session_config_entry(key, given.get_session_config_entry(key))
    return options


@dataclass(slots=True, eq=False, kw_only=True)
class RunOptions:
    terminate: bool = False
    """While it is set, runs with these options raise. Another thread may set it to stop those that have begun."""

    # These have no effect.
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        raise UnsupportedError("LoRA adapters are not read: feed their parameters as inputs")


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no config entry {key!r}")
    return entries[key]
