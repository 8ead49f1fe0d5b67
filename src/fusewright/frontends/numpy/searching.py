"""The functions that look values up among sorted points. This module is imported when one of them is first met."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.frontends.numpy.array import Symbolic, are_equal, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import translates, unsupported
from fusewright.frontends.numpy.library import call_in_plan
from fusewright.frontends.numpy.operands import as_array, as_arrays
from fusewright.ops.memory import gather
from fusewright.ops.searching import search_sorted
from fusewright.symbolic.index_map import IndexMap


def _checked(context: Context, points: Any, values: Any) -> list[Any]:
    """NumPy is the quicker if there are few values, since it does not read all the points."""
    points, values = arrays = as_arrays(context, (points, values))
    are_real = all(each.dtype.kind in "iuf" and each.dtype != np.float16 for each in arrays)
    if context.on_gpu or not are_real or points.ndim != 1:
        raise unsupported("a search of these arrays")
    if not all(map(context.sizes.is_nonnegative, (points.size - 2, values.size - points.size))):
        raise unsupported("a search of these sizes")
    return arrays


def _at(vector: Any, places: Any) -> Any:
    return gather(vector, IndexMap(places.shape, (0,)), {0: places})


@translates(np.searchsorted, numbers="data", takes_context=True)
def searchsorted(context: Context, a: Any, v: Any, side: str = "left") -> Any:
    a, v = _checked(context, a, v)
    if side not in ("left", "right"):
        raise unsupported(f"the side {side}")
    dtype = np.result_type(a.dtype, v.dtype)
    return new_array(context, search_sorted(context.sizes, a.tensor.astype(dtype), v.tensor.astype(dtype), side))


@translates(np.digitize, numbers="data", takes_context=True)
def digitize(context: Context, x: Any, bins: Any, right: bool = False) -> Any:
    bins, x = _checked(context, bins, x)
    if type(right) is not bool:
        raise unsupported("np.digitize with this right=")
    edges = bins.astype(np.float64)
    falls, rises = (edges[1:] < edges[:-1]).any(), (edges[1:] > edges[:-1]).any()
    context.check((falls & rises).tensor, ValueError, "bins must be monotonically increasing or decreasing")
    places = searchsorted(context, np.where(falls, bins[::-1], bins), x, "left" if right else "right").tensor
    return new_array(context, np.where(falls.tensor, -places + bins.size, places))


@translates(np.interp, numbers="data", takes_context=True)
def interp(context: Context, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xp, x = (each.astype(np.float64) for each in _checked(context, xp, x))
    fp, *ends = as_arrays(context, [each for each in (fp, left, right) if each is not None])
    are_real = all(each.dtype.kind != "c" for each in (fp, *ends))
    if not are_real or any(each.ndim for each in ends) or not are_equal(context.sizes, xp.shape, fp.shape):
        raise unsupported("np.interp of these values")
    fp = fp.astype(np.float64)
    left, right = (fp[at] if end is None else as_array(context, end) for at, end in ((0, left), (-1, right)))
    start = np.minimum(searchsorted(context, xp, x, "right").tensor - 1, xp.size - 2)
    slope = _at((np.diff(fp) / np.diff(xp)).tensor, start)
    (x0, x1), (y0, y1) = ((_at(each.tensor, start), _at(each.tensor, start + 1)) for each in (xp, fp))
    at = x.tensor
    y = slope * (at - x0) + y0
    y = np.where(np.isnan(y), slope * (at - x1) + y1, y)  # an infinity at one end may be overcome from the other
    y = np.where(np.isnan(y) & (y0 == y1), y0, y)
    y = np.where(at == x1, y1, np.where(at == x0, y0, y))
    y = np.where(at > xp[-1].tensor, right.tensor, np.where(at < xp[0].tensor, left.tensor, y))
    return new_array(context, np.where(np.isnan(at), at, y))


@translates(np.histogram, takes_context=True)
def histogram(context: Context, a: Any, bins: Any = 10, range: Any = None) -> Any:
    """NumPy makes the edges and does the counting. The kernels find each value's bin, which is most of the work."""
    if not isinstance(a, Symbolic) or a.dtype.kind != "f" or type(bins) is not int or context.sizes.is_empty(a.shape):
        raise unsupported("np.histogram with these arguments")
    a = np.ravel(a)
    extremes = np.stack([a.min(), a.max()]) if range is None else a[:1]
    edges = call_in_plan(context, np.histogram_bin_edges, extremes, bins, range)
    places = searchsorted(context, edges, a, "right") - (a == edges[-1])  # the last bin is closed
    return call_in_plan(context, np.bincount, places, minlength=bins + 2)[1:-1].copy(), edges
