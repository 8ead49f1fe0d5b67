"""Tracing of ops that are called by their own names, such as a user's composites."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from fusewright.ops.composite import enclose
from fusewright.ops.registry import Definition
from fusewright.ops.tensor import as_tensor
from fusewright.trace.operands import broadcast, operand
from fusewright.trace.proxy import handles, is_traced, new_array, window_of
from fusewright.trace.scalars import ScalarArgument
from fusewright.trace.tape import current_tape, unsupported


@handles("op")
def apply_op(definition: Definition, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    tape, function = current_tape(), definition.on_arrays
    if function is None:
        raise unsupported(f"the op {definition.name}")
    if hasattr(np, definition.name) and function is getattr(np, definition.name):
        return function(*arguments, **attributes)
    if definition.defaults is None:
        values, placement = broadcast(tape, [operand(each) for each in arguments])
        return new_array(tape, definition.build(*values), placement)
    # A composite is traced like any other code, and what that recorded becomes the body of its node.
    operands = [as_tensor(operand(each).value).node for each in arguments]
    result, settings = function(*arguments, **attributes), {**definition.defaults, **attributes}
    if is_traced(result) and all(map(_is_known, settings.values())):
        window = window_of(result)
        if not window.index_map and window.storage.argument is None:
            window.storage.tensor = enclose(definition.name, settings, operands, window.storage.tensor.node)
            tape.note(window.storage.tensor.node)
    return result


def _is_known(setting: Any) -> bool:
    """Whether an attribute's value is known now, and can be part of an op."""
    if type(setting) is tuple:
        return all(map(_is_known, setting))
    return type(setting) is not ScalarArgument and not is_traced(setting) and isinstance(setting, Hashable)
