"""What the compiler made of a call, for a person to read.

Most processes never ask, so the report is imported on first use, and `page` only when a page is asked for.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fusewright.support.locks import IMPORTING

__all__ = [
    "CallReport",
    "FiredRule",
    "KernelReport",
    "Locate",
    "ModelNode",
    "NotFused",
    "Place",
    "Report",
    "call_bytes",
    "kernel_report",
    "report",
]

if TYPE_CHECKING:
    from fusewright.explain.places import Locate, ModelNode, Place
    from fusewright.explain.reporting import (
        CallReport,
        FiredRule,
        KernelReport,
        NotFused,
        Report,
        kernel_report,
        report,
    )
    from fusewright.explain.traffic import call_bytes
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with IMPORTING:
            return getattr(importlib.import_module(f"{__name__}.reporting"), name)
