"""Every op, a file per family. Importing a family registers its ops."""

from fusewright.ops import (
    arithmetic,
    comparison,
    floats,
    integers,
    reductions,
    selection,
    statistics,
    structure,
    transcendental,
    views,
)

__all__ = [
    "arithmetic",
    "comparison",
    "floats",
    "integers",
    "reductions",
    "selection",
    "statistics",
    "structure",
    "transcendental",
    "views",
]
