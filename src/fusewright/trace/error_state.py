"""Kernels raise no floating-point errors, so they cannot run where NumPy has been asked to."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.translate.handlers import unsupported

# Reading NumPy's own variable is twenty times as fast as `geterr`. Each setting is a new object.
_variable: Any = getattr(np._core.umath, "_extobj_contextvar", None)  # type: ignore[attr-defined]
_last: tuple[Any, bool] = None, True

RAISING_ERROR_STATE = unsupported(
    "arithmetic under np.errstate set to raise (test the result with np.isfinite instead)"
)


def errors_are_quiet() -> bool:
    global _last
    setting, last = _variable.get() if _variable else object(), _last
    if setting is not last[0]:
        last = _last = setting, {"ignore", "warn"}.issuperset(np.geterr().values())
    return last[1]
