"""Ufuncs, and the other functions that work element by element."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy.array import Symbolic, call, compiled_dtype, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.copies import copyto, like
from fusewright.frontends.numpy.handlers import DTypeArg, NeedsValues, translates, unsupported
from fusewright.frontends.numpy.memory_order import Placement
from fusewright.frontends.numpy.operands import (
    RuntimeNumber,
    as_array,
    as_arrays,
    broadcast,
    flat_sample,
    known_if_beyond,
    operand,
    sample,
    shape_text,
    stretched_to,
)
from fusewright.frontends.numpy.operators import power
from fusewright.frontends.numpy.views import imag, real
from fusewright.ops.registry import OPS, Definition
from fusewright.ops.tensor import WEAK_TYPES, Tensor, as_dtype, as_tensor, promotion_class
from fusewright.ops.views import broadcast_to
from fusewright.symbolic.dims import SMALL_EXTENT

_DEFAULTS = {"order": "K", "subok": True, "signature": None}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def op_for(ufunc: np.ufunc) -> Definition | None:
    """The op that means what a ufunc of NumPy's or of `scipy.special`'s does."""
    name, definition = ufunc.__name__, OPS.get(ufunc.__name__)
    if getattr(np, name, None) is not ufunc:
        if getattr(sys.modules.get("scipy.special"), name, None) is not ufunc:
            return None
        from fusewright.ops.special import SPECIAL

        if name in SPECIAL:
            return SPECIAL[name]
    if not isinstance(getattr(np, name, ufunc), np.ufunc):  # `round`, whose op is NumPy's function of that name
        return None
    if definition is None or definition.name != name or definition.is_users or definition.arity != ufunc.nin:
        return None
    return definition if ufunc.signature is None else None


@translates(np.ufunc, numbers="data", takes_context=True, role="pure")
def apply_ufunc(
    context: Context, ufunc: np.ufunc, *arguments: Any, out: Sequence[Any] = (), where: Any = True, **keywords: Any
) -> Any:
    dtype, casting = keywords.pop("dtype", None), keywords.pop("casting", "same_kind")
    for key, value in keywords.items():
        if value != _DEFAULTS.get(key, ...):
            raise unsupported(f"{ufunc.__name__} with {key}=")
    if (definition := op_for(ufunc)) is None:
        raise unsupported(f"the ufunc {ufunc.__name__}")
    targets = out or (None,) * ufunc.nout
    with np.errstate(all="ignore"):  # NumPy raises here if the dtypes do not fit
        outs = tuple(map(flat_sample, targets))
        ufunc(*map(flat_sample, arguments), dtype=dtype, casting=casting, out=outs, where=flat_sample(where))
    if ufunc in _COMPARISONS:
        arguments = tuple(map(known_if_beyond, arguments, (getattr(each, "dtype", None) for each in arguments[::-1])))

    given = [*arguments, where, *(each for each in targets if each is not None)]
    values, placement = broadcast(context, [operand(each) for each in given])
    values, mask = values[: ufunc.nin], None if where is True else values[ufunc.nin]
    is_scipys = getattr(np, ufunc.__name__, None) is not ufunc
    if dtype is not None or is_scipys:  # SciPy has dtypes of its own, even for a function that NumPy has too
        values = _converted(ufunc, values, dtype)
    if is_scipys and any(each.dtype.kind == "c" for each in values):
        raise unsupported(f"{ufunc.__name__} of complex numbers")
    if context.traps and mask is not None:  # the elements that are left out must not look like errors
        values = [_one_unless(mask, each) for each in values]
    results = power(context, values, arguments, mask) if ufunc is np.power else definition.build(*values)
    arrays = tuple(
        _deliver(context, result, placement, target, mask)
        for result, target in zip(results if ufunc.nout > 1 else [results], targets, strict=True)
    )
    return arrays if ufunc.nout > 1 else arrays[0]


def _one_unless(mask: Any, value: Any) -> Any:
    is_array = isinstance(value, Tensor) and not value.weak
    return OPS["where"].build(mask, value, value.dtype.type(1)) if is_array else value


def _converted(ufunc: np.ufunc, values: Sequence[Any], dtype: DTypeArg) -> list[Tensor]:
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    given = (*map(promotion_class, values), *[None] * ufunc.nout)
    dtypes = ufunc.resolve_dtypes(given, signature=wanted, casting="unsafe")
    return [as_dtype(value, compiled_dtype(each)) for value, each in zip(values, dtypes, strict=False)]


def _deliver(context: Context, result: Any, placement: Placement, out: Symbolic | None, mask: Any = None) -> Symbolic:
    """A result of the placement's shape: in a new array, or in `out` wherever the mask allows."""
    result = broadcast_to(as_tensor(result), placement.shape)
    if out is None:
        return new_array(context, result, placement)
    fitted = stretched_to(context, result, out.shape) if result.ndim <= out.ndim else None
    if fitted is None:
        own, wanted = shape_text(context, out.shape), shape_text(context, result.shape)
        raise ValueError(
            f"non-broadcastable output operand with shape {own} doesn't match the broadcast shape {wanted}"
        )
    fitted = fitted.astype(out.dtype)
    if mask is not None:
        fitted = np.where(stretched_to(context, as_tensor(mask), out.shape), fitted, out.tensor)
    out.write(fitted)
    return out


@translates(np.where, numbers="data", takes_context=True, role="pure")
def where(context: Context, condition: Any, *choices: Any) -> Symbolic:
    np.where(*map(flat_sample, (condition, *choices)))
    if not choices:
        raise NeedsValues
    values, placement = broadcast(context, [operand(each) for each in (condition, *choices)])
    return new_array(context, OPS["where"].build(*values), placement, as_scalar=False)


@translates(np.clip, numbers="data", takes_context=True, role="pure")
def clip(
    context: Context, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Symbolic:
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    np.clip(*map(flat_sample, (a, *bounds)), out=flat_sample(out))
    bounds = [known_if_beyond(bound, getattr(a, "dtype", None)) for bound in bounds]
    values, placement = broadcast(context, [operand(each) for each in (a, *bounds, out) if each is not None])
    limits, x = iter(values[1:]), Tensor(as_tensor(values[0]).node)
    low, high = (None if each is None else next(limits) for each in bounds)
    return _deliver(context, OPS["clip"].build(x, low, high), placement, out)


@translates(np.round, np.around, role="pure")
def round_to_decimals(a: Symbolic, decimals: int = 0) -> Symbolic:
    np.round(sample(a), decimals)
    if abs(decimals) > 22:  # beyond that NumPy's own power of ten is not exact
        raise unsupported(f"rounding to {decimals} decimals")
    is_copied = a.dtype.kind == "c" or (decimals and (a.dtype.kind == "f" or decimals < 0))
    placement = a.placement_like("K" if a.dtype.kind == "c" else "A" if is_copied else "operands")
    return new_array(a.context, np.round(a.tensor, int(decimals)), placement)


@translates(Definition, numbers="data", takes_context=True, role="pure")
def apply_op(context: Context, definition: Definition, *arguments: Any, **attributes: Any) -> Any:
    """An op from `fw.op`, called directly."""
    if (function := definition.on_arrays) is None:
        raise unsupported(f"the op {definition.name}")
    if function is getattr(np, definition.name, None):
        return call(context, function, *arguments, **attributes)
    values, placement = broadcast(context, [operand(each) for each in arguments])
    return new_array(context, definition.build(*values, **attributes), placement)


# Functions that NumPy builds from its ufuncs


@translates(np.nan_to_num, numbers="data")
def nan_to_num(x: Symbolic, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Symbolic:
    if copy is not True:
        raise unsupported("np.nan_to_num in place")
    result = like(x, x.tensor, "K")
    parts: list[Any] = [real(result), imag(result)] if x.dtype.kind == "c" else [result] * (x.dtype.kind == "f")
    for part in parts:
        largest = np.finfo(part.dtype).max
        fillings = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
        for filling, mask in zip(fillings, (np.isnan(part), part == np.inf, part == -np.inf), strict=True):
            copyto(part, filling, where=mask)
    return result if result.ndim else result[()]


def _is_weak(value: Any) -> bool:
    return type(sample(value)) in WEAK_TYPES


@translates(np.isclose, numbers="data", takes_context=True)
def isclose(context: Context, a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Any:
    def apply(ufunc: np.ufunc, *operands: Any) -> Any:
        return call(context, ufunc, *operands)

    def in_floats(ufunc: np.ufunc, *operands: Any) -> Any:
        """Python computes with its own numbers, and so the result promotes as they do."""
        result = apply(ufunc, *operands)
        return RuntimeNumber(result.tensor.astype(float), 1.0) if all(map(_is_weak, operands)) else result

    if type(equal_nan) is not bool:
        raise unsupported("np.isclose with this equal_nan=")
    if isinstance(sample(b), int):
        b = RuntimeNumber(as_array(context, b).tensor.astype(float), 1.0)
    elif not _is_weak(b):
        b = as_array(context, b)
        b = b.astype(np.result_type(b.dtype, 1.0), copy=False)
    bound = in_floats(np.add, atol, in_floats(np.multiply, rtol, in_floats(np.absolute, b)))
    is_near = apply(np.less_equal, in_floats(np.absolute, apply(np.subtract, a, b)), bound)
    result = is_near & apply(np.isfinite, b) | apply(np.equal, a, b)
    if not equal_nan:
        return result
    return new_array(context, (result | apply(np.isnan, a) & apply(np.isnan, b)).tensor, result.placement)


def _declare_infinity(function: Callable[..., Any], infinity: float) -> None:
    @translates(function)
    def is_infinity(x: Any) -> Any:
        function(sample(x))
        return x == infinity


_declare_infinity(np.isposinf, np.inf)
_declare_infinity(np.isneginf, -np.inf)


@translates(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(np.imag(z) if z.dtype.kind == "c" else 0, np.real(z))
    return radians * (180 / np.pi) if deg else radians


@translates(np.sinc)
def sinc(x: Any) -> Symbolic:
    angles, at_zero = np.pi * x, np.sinc(np.zeros((), x.dtype))  # in float16 it is NaN in some versions of NumPy
    ratio = np.sin(angles) / angles
    return new_array(x.context, np.where(angles.tensor == 0, at_zero, ratio.tensor), ratio.placement)


@translates(np.polyval, numbers="data", takes_context=True)
def polyval(context: Context, p: Any, x: Any) -> Any:
    p, x = as_arrays(context, (p, x))
    if not p.ndim or not context.sizes.is_nonnegative(SMALL_EXTENT - p.shape[0]):
        raise unsupported("a polynomial of this degree")
    value = np.zeros_like(x)
    for coefficient in as_arrays(context, p):
        value = value * x + coefficient
    return value


@translates(np.select, takes_context=True)
def select(context: Context, condlist: Any, choicelist: Any, default: Any = 0) -> Symbolic:
    conditions = as_arrays(context, condlist)
    choices = as_arrays(context, choicelist) if isinstance(choicelist, Symbolic) else choicelist
    examples = [flat_sample(each) for each in conditions], [flat_sample(each) for each in choices]
    dtype = compiled_dtype(np.select(*examples, flat_sample(default)).dtype)
    result, *choices = (each.astype(dtype) for each in as_arrays(context, (default, *choices)))
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = np.where(condition, choice, result)
    return new_array(context, result.tensor, as_scalar=False)
