"""Ops for the ufuncs of `scipy.special` that nothing else needs. This imports SciPy, so import it only on meeting one.

They are not in the registry, so that names such as `logit` stay free for a user's own ops.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.special

from fusewright.kernel.math import special
from fusewright.ops.elementwise import Elementwise, ufunc_type_rule
from fusewright.ops.registry import Definition

_COSTS = {
    "erfcx": 44, "erfinv": 64, "erfcinv": 64, "ndtr": 72, "log_ndtr": 110, "ndtri": 68, "logit": 48, "log_expit": 64,
    "xlogy": 34, "xlog1py": 44, "gammaln": 80,
}  # fmt: skip


class SpecialFunction(Elementwise):
    def __reduce__(self) -> tuple[Any, ...]:
        """By way of this module, which the other side may not have imported."""
        return _named, (self.reference.__name__,)


def _named(name: str) -> SpecialFunction:
    return _OPS[name]


def _declared(name: str, cost: int) -> SpecialFunction:
    ufunc = getattr(scipy.special, name)
    return SpecialFunction(f"special.{name}", ufunc, ufunc_type_rule(ufunc), getattr(special, name), cost)


# With SCIPY_ARRAY_API set, some of them are Python functions instead.
_OPS = {name: _declared(name, cost) for name, cost in _COSTS.items() if type(getattr(scipy.special, name)) is np.ufunc}
SPECIAL = {name: Definition(op.name, op.build, getattr(scipy.special, name).nin) for name, op in _OPS.items()}
"""By the ufunc's name."""
