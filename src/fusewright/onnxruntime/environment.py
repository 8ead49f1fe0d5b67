"""What ONNX Runtime has once in a process: its version, execution providers, threads, logger and telemetry."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fusewright.errors import UnsupportedError
from fusewright.targets.lookup import DEVICES, device_named

__version__ = "1.32.0"
"""Of the ONNX Runtime whose interface this follows, since clients compare it with the oldest that they can use."""

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]

_CPU = DEVICES["cpu"].provider
_shared_threads = 0


def get_available_providers() -> list[str]:
    """Clients take the best that is listed, so the GPU, which runs fewer models, is only had with `device="cuda"`."""
    return [_CPU]


def get_all_providers() -> list[str]:
    return [each.provider for each in DEVICES.values()]


def providers_on(device: str, providers: Providers | None, options: Sequence[Mapping[Any, Any]] | None) -> list[str]:
    """What a session on this device has, if it asked for these. As in ONNX Runtime, the CPU's is always the last."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if listed and options is not None and len(options) != len(listed):
        raise ValueError(f"there are {len(listed)} providers, but {len(options)} provider_options")
    names, own = [each if isinstance(each, str) else each[0] for each in listed], device_named(device).provider
    if own != _CPU and names and own not in names:
        raise UnsupportedError(f"the model would run on the GPU, but the providers do not list {own!r}")
    for name in (each for each in names if each not in (own, _CPU)):
        advice = '; for the GPU, pass device="cuda"' * (name == DEVICES["cuda"].provider)
        warnings.warn(f"the provider {name!r} is not available, so the model runs on {own!r}{advice}", stacklevel=3)
    return list(dict.fromkeys([own, _CPU]))


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """The limit of the sessions that are made from now on without `use_per_session_threads`."""
    global _shared_threads
    _shared_threads = intra_op_num_threads


def shared_threads() -> int:
    return _shared_threads


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"fusewright, with the interface of ONNX Runtime {__version__}"


def set_default_logger_severity(severity: int, /) -> None:
    """Nothing is logged at any severity."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Nothing is logged at any verbosity."""


def disable_telemetry_events() -> None:
    """There is no telemetry."""


def enable_telemetry_events() -> None:
    """There is no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """The GPU's back end finds its own libraries."""
