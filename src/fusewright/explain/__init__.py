"""What the compiler made of a call, for a person to read. `page` is imported only when a page is asked for."""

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
