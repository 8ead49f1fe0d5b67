"""fusewright: a tensor compiler. The names here are its public interface; everything else is internal."""

from fusewright.errors import Error, FallbackWarning, MismatchError, ModelError, NotCheckedWarning, UnsupportedError
from fusewright.jitted import jit
from fusewright.ops.composite import composite
from fusewright.ops.registry import forward, op
from fusewright.optimizing import optimize
from fusewright.rewrite.patterns import const, once
from fusewright.rewrite.rules import Decline, rule

__version__ = "0.1.0"

__all__ = [
    "Decline",
    "Error",
    "FallbackWarning",
    "MismatchError",
    "ModelError",
    "NotCheckedWarning",
    "UnsupportedError",
    "composite",
    "const",
    "forward",
    "jit",
    "once",
    "op",
    "optimize",
    "rule",
]
