"""NumPy's pure routines that no kernel computes. They run as calls inside the plan.

The types of their results are found by trying them once, on harmless data of the same shapes.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fusewright.frontends.numpy.array import Symbolic, compiled_dtype, new_array
from fusewright.frontends.numpy.context import Context, Traps, error_modes
from fusewright.frontends.numpy.handlers import NeedsValues, handler_for, name_of
from fusewright.frontends.numpy.memory_order import Placement, contiguity, own_order
from fusewright.frontends.numpy.operands import RuntimeNumber
from fusewright.ir.node import Node
from fusewright.ir.types import Array, DType, TensorType
from fusewright.layouts.strides import Order, dense_strides, order_by_stride
from fusewright.ops.calls import LibraryCall
from fusewright.ops.memory import Result
from fusewright.ops.tensor import Tensor
from fusewright.support import devices
from fusewright.support.interpreter import ignoring_warnings
from fusewright.support.records import immutable
from fusewright.support.tree import Outline, flatten, leaves_of, unflatten
from fusewright.symbolic.dims import Polynomial

# The shapes and dtypes of their results depend on those of their operands, and never on the elements.
_FIXED_SHAPE = """
    sort argsort partition argpartition lexsort searchsorted digitize interp convolve correlate cross kron vdot inner
    dot vecdot tensordot einsum outer trace median percentile quantile nanmedian nanpercentile nanquantile average ptp
    nansum nanprod nanmin nanmax nanmean nanvar nanstd nanargmin nanargmax nancumsum nancumprod cov corrcoef
    count_nonzero gradient trapezoid diff ediff1d unwrap polyval vander sinc i0 angle nan_to_num isclose isin isposinf
    isneginf isreal iscomplex fix select choose tril triu diagflat tile pad hstack vstack dstack column_stack block
    append resize take take_along_axis linspace logspace geomspace cumulative_sum cumulative_prod packbits unpackbits
    ravel_multi_index unravel_index
    fft.fft fft.ifft fft.fft2 fft.ifft2 fft.fftn fft.ifftn fft.rfft fft.irfft fft.rfft2 fft.irfft2 fft.rfftn fft.irfftn
    fft.hfft fft.ihfft fft.fftshift fft.ifftshift
    linalg.solve linalg.inv linalg.pinv linalg.det linalg.slogdet linalg.cholesky linalg.qr linalg.svd linalg.svdvals
    linalg.eigh linalg.eigvalsh linalg.norm linalg.vector_norm linalg.matrix_norm linalg.cond linalg.multi_dot
    linalg.matrix_power linalg.tensorsolve linalg.tensorinv linalg.cross linalg.outer linalg.trace linalg.vecdot
    linalg.tensordot
"""
# Pure too, but the shapes or types of their results depend on the elements, so they run at a graph break.
_DATA_DEPENDENT = """
    nonzero flatnonzero argwhere unique unique_all unique_counts unique_inverse unique_values bincount histogram
    histogram2d histogramdd histogram_bin_edges compress extract delete insert repeat trim_zeros allclose array_equal
    array_equiv intersect1d union1d setdiff1d setxor1d polyfit roots
    linalg.lstsq linalg.eig linalg.eigvals linalg.matrix_rank
"""
_LONGEST_SHAPE = 128  # NumPy has at most 64 axes, and `pad` takes two numbers for each


def _found(names: str) -> dict[Any, str]:
    """Those that this version of NumPy has."""
    return {operator.attrgetter(name)(np): name for name in names.split() if "." in name or hasattr(np, name)}


FIXED_SHAPE, DATA_DEPENDENT = _found(_FIXED_SHAPE), _found(_DATA_DEPENDENT)


def is_library_routine(function: Any) -> bool:
    """Those that have a handler count too, for the arguments that it declines, unless they give views or write."""
    owner = getattr(function, "__self__", function)
    if isinstance(owner, np.ufunc):
        return owner is getattr(np, owner.__name__, None) and function.__name__ != "at"
    handler = handler_for(function)
    return function in FIXED_SHAPE or (handler is not None and handler.role == "pure")


class _OperandSlot(NamedTuple):
    """Where an array goes among a routine's arguments."""

    form: Literal["array", "scalar", "number"]

    def value_of(self, array: Array) -> Any:
        return array if self.form == "array" else array[()] if self.form == "scalar" else array.item()


@immutable
class _LibraryRoutine:
    function: Any
    outline: Outline
    leaves: tuple[tuple[type, Any], ...]  # with their types, since 1 equals 1.0
    on_gpu: bool
    traps: Traps

    def run(self, arrays: Sequence[Array]) -> Any:
        operands = iter(arrays)
        leaves = (leaf.value_of(next(operands)) if kind is _OperandSlot else leaf for kind, leaf in self.leaves)
        arguments, keywords = unflatten(self.outline, leaves)
        return devices.call(self.on_gpu, self.function, arguments, keywords)

    def __call__(self, *arrays: Array) -> list[Any]:
        if not self.traps:
            return leaves_of(self.run(arrays))
        with np.errstate(**error_modes(self.traps, "raise")):
            return leaves_of(self.run(arrays))


class _ArraySpec(NamedTuple):
    """As much of an operand or a result as can matter to a routine's choice of dtype, shape and memory order."""

    dtype: DType
    shape: tuple[int, ...]
    order: Order
    has_gaps: bool = False
    is_scalar: bool = False

    def sample(self, on_gpu: bool) -> Array:
        """Ones, or identity matrices, which every factorization accepts."""
        package = devices.cupy() if on_gpu and self.shape else np
        strides = dense_strides(self.shape, self.order, self.dtype.itemsize * (1 + self.has_gaps))
        memory = package.empty(math.prod(self.shape) * (1 + self.has_gaps), self.dtype)
        array: Array = package.ndarray(self.shape, self.dtype, memory.data, strides=strides if memory.size else None)
        array[...] = package.eye(self.shape[-2], self.shape[-1], dtype=np.bool_) if array.ndim > 1 else 1
        return array


def call_in_plan(context: Context, function: Any, *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("overwrite_input") or keywords.get("copy") is False:
        raise NeedsValues
    leaves: list[Any] = []
    sizes, outline = context.sizes, flatten((arguments, keywords), leaves)
    settings = [_setting(context, leaf) for leaf in leaves]
    routine = _LibraryRoutine(function, outline, tuple((type(x), x) for x in settings), context.on_gpu, context.traps)
    operands = [leaf for leaf in leaves if isinstance(leaf, Symbolic | RuntimeNumber)]
    result_outline, results = _trial(routine, tuple(_spec_of(context, each) for each in operands))

    known = {sizes.pin(extent): extent for each in operands for extent in each.tensor.shape}
    types = tuple(TensorType(x.dtype, tuple(known.get(n) or sizes.name(n) for n in x.shape)) for x in results)
    node = context.attempt(LibraryCall(name_of(function), routine, types), *(each.tensor.node for each in operands))

    def result(place: int, spec: _ArraySpec) -> Symbolic:
        strides = dense_strides(spec.shape, spec.order, spec.dtype.itemsize)
        placement = Placement(types[place].shape, "known", strides=strides)
        return new_array(context, Tensor(Node(Result(place), node)), placement, as_scalar=spec.is_scalar)

    return unflatten(result_outline, itertools.starmap(result, enumerate(results)))


def _setting(context: Context, leaf: Any) -> Any:
    if isinstance(leaf, RuntimeNumber):
        return _OperandSlot("number" if leaf.tensor.weak else "scalar")
    if isinstance(leaf, Symbolic):
        return _OperandSlot("scalar" if leaf.is_scalar else "array")
    return context.sizes.pin(leaf) if isinstance(leaf, Polynomial) else leaf


def _spec_of(context: Context, operand: Symbolic | RuntimeNumber) -> _ArraySpec:
    if isinstance(operand, RuntimeNumber):
        return _ArraySpec(operand.tensor.dtype, (), ())
    shape, order = tuple(map(context.sizes.pin, operand.shape)), context.ask(own_order, operand.placement)
    return _ArraySpec(operand.dtype, shape, order, has_gaps=not context.ask(contiguity, operand.placement))


@functools.lru_cache(maxsize=1024)
def _trial(routine: _LibraryRoutine, operands: tuple[_ArraySpec, ...]) -> tuple[Outline, list[_ArraySpec]]:
    """What the routine gives for such operands. Raises `NeedsValues` if that may depend on their elements."""
    may_be_a_count = any(each.dtype.kind in "iu" and not each.shape for each in operands)
    if may_be_a_count and not isinstance(routine.function, np.ufunc):
        raise NeedsValues
    arrays = [each.sample(routine.on_gpu) for each in operands]
    outcome = _outcome(routine, arrays)
    zeroed = [
        np.zeros_like(x) if n and x.dtype.kind in "iu" and x.size <= _LONGEST_SHAPE else x for n, x in enumerate(arrays)
    ]
    if any(map(operator.is_not, zeroed, arrays)) and _outcome(routine, zeroed) != outcome:  # one of them is a shape
        raise NeedsValues
    return outcome


def _outcome(routine: _LibraryRoutine, arrays: list[Array]) -> tuple[Outline, list[_ArraySpec]]:
    results: list[Any] = []
    try:
        with np.errstate(all="ignore"), ignoring_warnings():
            outline = flatten(routine.run(arrays), results)
    except Exception:  # the real data will raise it again, if it is not these ones' fault
        raise NeedsValues from None
    are_arrays = results and all(isinstance(x, np.ndarray | np.generic) or devices.is_on_gpu(x) for x in results)
    if not are_arrays or any(itertools.starmap(devices.may_share_memory, itertools.product(results, arrays))):
        raise NeedsValues
    specs = []
    for x in results:
        order, is_scalar = order_by_stride(x.strides, x.shape), np.isscalar(x) or (routine.on_gpu and not x.ndim)
        specs.append(_ArraySpec(compiled_dtype(x.dtype), x.shape, order, is_scalar=is_scalar))
    return outline, specs
