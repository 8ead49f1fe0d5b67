"""Runs a NumPy function on stand-ins for its arrays, to record a graph and the conditions under which it holds.

Importing these modules registers what the stand-ins do for each NumPy function.
"""

from fusewright.trace import composites, copies, elementwise, operators, reductions, views

__all__ = ["composites", "copies", "elementwise", "operators", "reductions", "views"]
