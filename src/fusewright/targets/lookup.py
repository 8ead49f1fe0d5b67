"""The one place that chooses a back end. Each is imported on first use, since a cached model needs none."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from fusewright.errors import UnsupportedError
from fusewright.support.locks import IMPORTING
from fusewright.targets.cpu.codegen import machine, processors
from fusewright.targets.cpu.runtime.entry import runtime

if TYPE_CHECKING:
    from fusewright.targets.target import Target

TargetFactory: TypeAlias = "Callable[[], Target]"


def _cpu(may_round: bool = False) -> Target:
    with IMPORTING:
        from fusewright.targets.cpu.target import CpuTarget
    return CpuTarget(may_round)


def _cuda_on_cupy_arrays() -> Target:
    with IMPORTING:
        from fusewright.targets.cuda.target import CudaTarget
    return CudaTarget()


def _cuda_on_numpy_arrays() -> Target:
    with IMPORTING:
        from fusewright.targets.cuda.target import CudaModelTarget
    return CudaModelTarget()


class Device(NamedTuple):
    """Where a model can run. The launches of its target take and give NumPy arrays."""

    target: TargetFactory
    noun: str
    """What messages call it."""
    provider: str
    """What ONNX Runtime calls it."""
    cache_key: Callable[[], str] | None = None
    """Names the processor and the code generator, if its programs can be pickled for the disk cache.

    Unpickling one may raise `NotCached`. With None, each process compiles its models afresh.
    """


DEVICES = {
    "cpu": Device(_cpu, "CPU", "CPUExecutionProvider", lambda: machine.identity(processors.host())),
    "cuda": Device(_cuda_on_numpy_arrays, "GPU", "CUDAExecutionProvider"),
}
"""By the names that `load` takes."""

PRECISIONS = "float32", "bfloat16"

_ROUNDING_DEVICES = {
    "cpu": DEVICES["cpu"]._replace(
        target=lambda: _cpu(may_round=True), cache_key=lambda: f"{machine.identity(processors.host())} in bfloat16"
    )
}


def device_named(name: str, precision: str = "float32") -> Device:
    """One that has no use for the precision stays as it is."""
    if (device := DEVICES.get(name)) is None:
        known = " and ".join(map(repr, DEVICES))
        raise UnsupportedError(f"there is no back end for the device {name!r}; there are for {known}")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"the precision must be {' or '.join(map(repr, PRECISIONS))}, not {precision!r}")
    return _ROUNDING_DEVICES.get(name, device) if precision == "bfloat16" else device


def link_runtime() -> None:
    """Have the native code ready that every device needs, since size programs run on the host."""
    runtime()


def target_for_arrays(device: int | None) -> TargetFactory:
    """A function runs where its arrays are: on the GPU of that number, or with None on the host."""
    return DEVICES["cpu"].target if device is None else _cuda_on_cupy_arrays
