"""Every op, a file per family. Importing a family registers its ops."""

from fusewright.ops import (
    arithmetic,
    calls,
    comparison,
    floats,
    integers,
    joining,
    loops,
    reductions,
    selection,
    statistics,
    structure,
    transcendental,
    views,
)

__all__ = [
    "arithmetic",
    "calls",
    "comparison",
    "floats",
    "integers",
    "joining",
    "loops",
    "reductions",
    "selection",
    "statistics",
    "structure",
    "transcendental",
    "views",
]
