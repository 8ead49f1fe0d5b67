"""Marks what a user's composite op recorded, so that rules can match it by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusewright.ops.composite import enclose
from fusewright.ops.tensor import as_tensor
from fusewright.translate.array import Symbolic
from fusewright.translate.handlers import translates
from fusewright.translate.operands import operand


@dataclass(frozen=True)
class Enclose:
    """A function of a result and its operands, which to NumPy does nothing."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, result: Any, *operands: Any) -> None:
        pass


@translates(Enclose, numbers="data")
def _enclose(mark: Enclose, result: Symbolic, *operands: Any) -> None:
    nodes = [as_tensor(operand(each).value).node for each in operands]
    result.storage.tensor = enclose(mark.name, dict(mark.settings), nodes, result.tensor.node)
