"""`IOBinding`: inputs and outputs that stay bound from one run to the next."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.onnxruntime.values import OrtValue, array_at, require_host, unwrapped


class IOBinding:
    """Inputs are read where they lie. An output that is bound to memory is copied there when the run has ended.

    Its faults are `RuntimeError`s, as ONNX Runtime's are.
    """

    def __init__(self, session: Any) -> None:
        self._names = {each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._inputs: dict[str, Any] = {}
        self._targets: dict[str, NDArray[Any] | None] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._names:
            raise RuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = unwrapped(arr_on_cpu)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_host(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, each run gives it new memory."""
        require_host(device_type)
        if buffer_ptr is None:
            self._targets[name] = self._results[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output that is bound to an address needs an element_type and a shape")
        else:
            self._targets[name] = self._results[name] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[name] = self._results[name] = ortvalue.numpy()

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(map(OrtValue, self._results.values()))

    def copy_outputs_to_cpu(self) -> list[Any]:
        return list(map(copy.deepcopy, self._results.values()))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The host's memory is always up to date."""

    def synchronize_outputs(self) -> None:
        """A run has ended when it returns."""

    def _run(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._targets:
            raise RuntimeError("no output is bound")
        results = dict(zip(self._targets, run(list(self._targets), self._inputs), strict=True))
        targets = {name: target for name, target in self._targets.items() if target is not None}
        for name, target in targets.items():
            if _described(results[name]) != _described(target):
                raise RuntimeError(f"the output {name!r} is {_described(results[name])}, not {_described(target)}")
        for name, target in targets.items():
            target[...] = results[name]
        self._results = results | targets


def _described(value: Any) -> tuple[Any, ...]:
    return (value.dtype, value.shape) if isinstance(value, np.ndarray) else (type(value),)
