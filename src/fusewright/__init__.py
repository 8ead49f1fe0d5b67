"""fusewright: a tensor compiler. The names here are its public interface; everything else is internal."""

from fusewright.errors import Error, FallbackWarning, UnsupportedError
from fusewright.jitted import jit
from fusewright.ops.composite import composite
from fusewright.ops.registry import forward, op
from fusewright.rewrite.patterns import const, once
from fusewright.rewrite.rules import Decline, rule

__version__ = "0.1.0"

__all__ = [
    "Decline",
    "Error",
    "FallbackWarning",
    "UnsupportedError",
    "composite",
    "const",
    "forward",
    "jit",
    "once",
    "op",
    "rule",
]
