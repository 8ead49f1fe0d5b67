"""Tracing of ufuncs, and of the other functions that work element by element."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.ops.registry import OPS
from fusewright.ops.tensor import Tensor, as_dtype, promotion_class
from fusewright.ops.views import broadcast_to
from fusewright.trace.memory_order import Placement
from fusewright.trace.operands import Operand, broadcast, compiled_dtype, operand, renamed, sample
from fusewright.trace.operators import known_if_special, power
from fusewright.trace.proxy import Traced, TracedArray, handles, is_traced, new_array, window_of
from fusewright.trace.scalars import pin_all
from fusewright.trace.tape import Tape, current_tape, unsupported

_DEFAULTS = {"where": True, "order": "K", "subok": True, "signature": None}


def _is_compiled(ufunc: np.ufunc) -> bool:
    homes = (np, sys.modules.get("scipy.special"))
    is_known = any(getattr(home, ufunc.__name__, None) is ufunc for home in homes)
    return is_known and ufunc.signature is None and ufunc.__name__ in OPS and OPS[ufunc.__name__].arity == ufunc.nin


@handles("ufunc")
def apply_ufunc(ufunc: np.ufunc, *arguments: Any, out: Sequence[Any] = (), **keywords: Any) -> Any:
    tape = current_tape()
    dtype, casting = keywords.pop("dtype", None), keywords.pop("casting", "same_kind")
    if others := [key for key, value in keywords.items() if value is not _DEFAULTS.get(key, ...)]:
        raise unsupported(f"{ufunc.__name__} with {others[0]}=")
    if ufunc.signature is None:  # NumPy's own verdict on the dtypes
        with np.errstate(all="ignore"):
            targets = {"out": tuple(map(_target_sample, out))} if out else {}
            ufunc(*map(_flat_sample, arguments), dtype=dtype, casting=casting, **targets)
    if not _is_compiled(ufunc):
        raise unsupported("a matrix product" if ufunc.signature else f"the ufunc {ufunc.__name__}")
    if np.geterr() != tape.error_state and "raise" in np.geterr().values():
        raise unsupported("arithmetic under np.errstate set to raise")
    if ufunc is np.power:
        arguments = (arguments[0], known_if_special(arguments[1]))
    values, placement = broadcast(tape, [operand(argument) for argument in arguments])
    if dtype is not None or not hasattr(np, ufunc.__name__):
        values = _converted(ufunc, values, dtype)
    results = power(tape, values) if ufunc is np.power else OPS[ufunc.__name__].build(*values)
    results = results if isinstance(results, tuple) else (results,)
    arrays = tuple(
        new_array(tape, result, placement) if target is None else _write(tape, target, result)
        for result, target in zip(results, out or [None] * ufunc.nout, strict=True)
    )
    return arrays if ufunc.nout > 1 else arrays[0]


def _flat_sample(value: Any) -> Any:
    value = sample(np.asarray(value) if type(value) in (list, tuple, range) else value)
    return value.ravel() if type(value) is np.ndarray else value


def _target_sample(target: Any) -> Any:
    return target.dtype.type(1) if is_traced(target) and target._is_scalar else _flat_sample(target)


def _converted(ufunc: np.ufunc, values: Sequence[Any], dtype: Any) -> list[Tensor]:
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    given = (*map(promotion_class, values), *[None] * ufunc.nout)
    dtypes = ufunc.resolve_dtypes(given, signature=wanted, casting="unsafe")
    return [as_dtype(value, compiled_dtype(each)) for value, each in zip(values, dtypes, strict=False)]


def _write(tape: Tape, target: Any, result: Tensor) -> Any:
    if type(target) is not TracedArray:
        raise unsupported("an in-place write to a plain ndarray (write `x = x + y`, or start from np.zeros_like)")
    window = window_of(target)
    if window.storage.argument is not None:
        raise unsupported("an in-place write to an argument or a captured array (write `x = x + y`, not `x += y`)")
    if window.index_map:
        raise unsupported("an in-place write through a view")
    (_, result), placement = broadcast(tape, [operand(target), Operand(result)])
    shape = placement.shape
    if list(map(tape.sizes.peek, shape)) != list(map(tape.sizes.peek, window.shape)):
        raise ValueError(f"non-broadcastable output operand with shape {window.dummy().shape}")
    for extent, own in zip(shape, window.shape, strict=True):
        tape.sizes.equate(extent, own)
    window.storage.tensor = renamed(tape, broadcast_to(result.astype(target.dtype), shape), window.shape)
    tape.note(window.storage.tensor.node)
    return target


@handles(np.where)
def where(condition: Any, *choices: Any) -> Traced:
    np.where(*map(_flat_sample, (condition, *choices)))
    if not choices:
        raise unsupported("np.where with one argument: the shape of its result depends on the data")
    tape = current_tape()
    values, placement = broadcast(tape, [operand(each) for each in (condition, *choices)])
    return new_array(tape, OPS["where"].build(*values), placement, as_scalar=False)


@handles(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    tape = current_tape()
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    np.clip(*map(_flat_sample, (a, *bounds)), out=_target_sample(out))
    values, placement = broadcast(tape, [operand(each) for each in (a, *bounds) if each is not None])
    limits = iter(values[1:])
    result = OPS["clip"].build(values[0], *(None if bound is None else next(limits) for bound in bounds))
    return new_array(tape, result, placement) if out is None else _write(tape, out, result)


@handles(np.round, np.around)
def round_to_decimals(a: Any, decimals: Any = 0) -> Any:
    decimals, tape, source = pin_all(decimals), current_tape(), operand(a)
    np.round(sample(a), decimals)
    if abs(decimals) > 22:  # beyond that NumPy's own power of ten is not exact
        raise unsupported(f"rounding to {decimals} decimals")
    assert source.placement
    rule: Any = "A" if decimals and (a.dtype.kind == "f" or decimals < 0) else "operands"
    return new_array(tape, np.round(source.value, int(decimals)), Placement(source.shape, rule, (source.placement,)))
