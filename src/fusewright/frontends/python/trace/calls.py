"""What a call means: to NumPy, to a builtin, to a method, to a class, or to a Python function, which is inlined."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import (
    FunctionType,
    ModuleType,
)
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy.dispatch import Enclose
from fusewright.frontends.numpy.handlers import HANDLERS, GraphBreak, Method, graph_break, unsupported
from fusewright.frontends.numpy.layouts import relayout
from fusewright.frontends.python.trace import computed_numbers, cupy_calls, known
from fusewright.frontends.python.trace.attributes import DICT_METHODS, LIST_METHODS, Attributes
from fusewright.frontends.python.trace.computed_numbers import ComputedNumber
from fusewright.frontends.python.trace.decompositions import CONVERSIONS, DECOMPOSITIONS
from fusewright.frontends.python.trace.heap import ABSENT, DICTS, Heap
from fusewright.frontends.python.trace.idioms import IDIOMS
from fusewright.frontends.python.trace.known import is_array_function, is_constant
from fusewright.frontends.python.trace.operations import (
    CALLABLES,
    OBJECTS,
    PLAIN_METACLASSES,
    class_attribute,
    described,
    has_proxies,
)
from fusewright.frontends.python.trace.prologue import (
    HostScalar,
    HostValue,
    compute,
    is_number,
    pin_all,
    value_in_this_call,
)
from fusewright.frontends.python.trace.proxy import Proxy
from fusewright.frontends.python.trace.recorder import Recorder
from fusewright.frontends.python.trace.traced import Traced, TracedArray, TracedScalar
from fusewright.frontends.python.trace.values import (
    Bound,
    ErrorSettings,
    Inlinable,
    Member,
    NewObject,
    Super,
    Transparent,
)
from fusewright.ops.registry import Definition, op
from fusewright.support.tree import leaves_of

Inline = Callable[[HostValue, tuple[Any, ...], dict[str, Any]], Any]

_END_OF_ITERABLES: dict[object, int] = {
    next: 1,
    sum: 1,
    math.prod: 1,
    functools.reduce: 2,
    itertools.repeat: 0,
    slice: 0,
}
"""The arguments from this place on may be handed back, so a list from outside must not be copied."""


class Calls(Attributes):
    """All that the interpreter can do with values."""

    def __init__(self, recorder: Recorder, heap: Heap, inline: Inline) -> None:
        """`inline` interprets a Python function from outside the segment."""
        super().__init__(recorder, heap)
        self._inline = inline

    def call(self, callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kind = type(callee)
        if kind is Bound:
            return self.call(callee.function, (callee.instance, *arguments), keywords)
        if cupy_calls.is_cupys(callee):
            given = self.plain(arguments), self.plain(keywords)
            return cupy_calls.call(self._call_array_function, self.recorder, callee, *given)
        if kind is Member:
            return self._call_member(callee.owner, callee.name, arguments, keywords)
        if issubclass(kind, Inlinable):
            return callee.inline(arguments, keywords)
        if kind in OBJECTS:
            return self._call_object(callee, arguments, keywords)
        if is_array_function(callee):
            return self._call_numpy(callee, arguments, keywords)
        if (result := self._call_builtin(callee, arguments, keywords)) is not ABSENT:
            return result
        if issubclass(kind, type):
            return self._construct(callee, arguments, keywords)
        raise foreign(callee)

    def _call_object(self, callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        kind, read = self.type_of(callee), self.heap.read
        if kind is FunctionType:
            if callee.value is copy.copy or callee.value is copy.deepcopy:
                return self._copied(callee, *arguments, **keywords)
            if callee.value is op and len(arguments) == 1 and type(arguments[0]) is str:
                return read(operator.call, callee, arguments[0])
            if known.is_scipys(callee.value) and type(self.recorder) is Recorder:
                return self._call_scipy(callee, arguments, keywords)
            return self._inline(callee, arguments, keywords)
        if issubclass(kind, Transparent):
            return self.call(read(getattr, callee, "__wrapped__"), arguments, keywords)
        if kind is functools.partial:
            given = self._container(read(getattr, callee, "keywords")) | keywords
            return self.call(read(getattr, callee, "func"), (*read(getattr, callee, "args"), *arguments), given)
        if type(class_attribute(kind, "__call__")) is FunctionType:
            return self.call(self._class_member(callee, "__call__"), arguments, keywords)
        raise foreign(value_in_this_call(callee))

    def _call_scipy(self, function: HostValue, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        from fusewright.frontends.scipy import routine_for

        if (found := routine_for(function.value, value_in_this_call(arguments[0]) if arguments else None)) is None:
            return self._inline(function, arguments, keywords)
        self.prologue.require_same(function.slot, function.value)
        routine, bound = found
        given = self.plain(arguments[bound:]), self.plain(keywords)
        if not has_proxies(given):
            return self.folder.fold(routine, *given)
        result = self.recorder.apply(routine, *given)
        self.heap.saved += routine.overhead
        return result

    def _copied(self, function: HostValue, value: Any = None, *others: Any, **keywords: Any) -> Any:
        if not isinstance(value, Traced) or others or keywords:
            raise foreign(function.value)
        self.prologue.require_same(function.slot, function.value)
        return value.copy(order="K") if type(value) is TracedArray else value

    def _call_member(self, owner: Any, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if owner is object and (name, len(arguments)) in (("__init__", 1), ("__setattr__", 3)):
            return self.store_attribute(*arguments, is_direct=True) if name == "__setattr__" else None  # type: ignore[misc]
        if owner is np.ndarray and arguments and type(arguments[0]) is TracedArray:
            return self.call(self.attribute(arguments[0], name), arguments[1:], keywords)
        if type(owner) is TracedScalar and (name, owner.dtype.kind) == ("item", "f") and not (arguments or keywords):
            return self._on_scalars(float, (owner,))
        if (issubclass(type(owner), Proxy) and hasattr(type(owner), name)) or self.unwrapper_for(owner):
            if (result := self.on_wrapped(Method(name), (owner, *arguments), keywords)) is not ABSENT:
                return result
            return getattr(owner, name)(*self.plain(arguments), **self.plain(keywords))
        if type(owner) is HostValue and type(owner.value) in (list, *DICTS):
            if name == "append" and len(arguments) == 1 and not keywords:
                return self.heap.append(owner, arguments[0])
            if name == "get" and len(arguments) in (1, 2) and not keywords:
                key, default = (*arguments, None)[:2]
                return self.item(owner, key) if self.contains(owner, key) else default
            if name in LIST_METHODS | DICT_METHODS:
                return self._call_member(self.heap.opened(owner), name, arguments, keywords)
        elif type(owner) in (list, tuple, *DICTS) and not (keywords and name == "sort"):
            self.changes += 1
            takes_items = name in ("extend", "update", "index", "count", "remove")
            return getattr(owner, name)(*(map(self._container, arguments) if takes_items else arguments), **keywords)
        elif type(owner) is HostScalar or (is_constant(owner) and not isinstance(owner, type)):
            return self.folder.fold(Method(name), self.plain((owner, *arguments)), self.plain(keywords))
        elif type(owner) is HostValue and isinstance(owner.value, np.ndarray):
            raise owner.refusal()
        raise graph_break(f"the method .{name} of {described(owner)}")

    def _call_builtin(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """`ABSENT` if it is none that is known."""
        count = -1 if keywords else len(arguments)
        if function is len and count == 1:
            return self._length(arguments[0])
        if function is isinstance and count == 2:
            return self._is_instance(*arguments)
        if function is type and count == 1:
            return self.type_of(arguments[0])
        if function is callable and count == 1:
            return (
                isinstance(arguments[0], CALLABLES)
                or class_attribute(self.type_of(arguments[0]), "__call__") is not ABSENT
            )
        if function is hasattr and count == 2 and type(arguments[1]) is str:
            return self._has_attribute(*arguments)
        if function is getattr and count in (2, 3) and type(arguments[1]) is str:
            return self.attribute(*arguments[:2]) if count == 2 or self._has_attribute(*arguments[:2]) else arguments[2]
        if function is setattr and count == 3 and type(arguments[1]) is str:
            return self.store_attribute(*arguments)
        if function is super and count == 2 and isinstance(arguments[0], type):
            return Super(*arguments)
        if function is np.errstate and not arguments:
            return ErrorSettings(dict(self._key(tuple(keywords.items()))))
        if id(function) in known.OPERATORS and count in (1, 2):
            return self.operate(function, *arguments)
        if id(function) in known.ON_SCALARS and count > 0 and all(map(_is_scalar, arguments)):
            return self._on_scalars(function, arguments)
        if id(function) in known.ON_CONTAINERS:
            return self._on_containers(function, arguments, keywords)
        if (id(function) in known.ON_SCALARS or function is issubclass) and not has_proxies(arguments):
            return self.folder.fold(function, self.plain(arguments), self.plain(keywords))
        return ABSENT

    # Scalars

    def _on_scalars(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        """By the prologue if it can have their values, and otherwise by the kernels."""
        if ComputedNumber not in map(type, arguments):
            try:
                scalars = [self.recorder.scalar_of(x) if type(x) is TracedScalar else x for x in arguments]
            except GraphBreak:
                pass
            else:
                return compute(function, *scalars)
        return computed_numbers.call(self.recorder, function, arguments)

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        if ComputedNumber in map(type, operands):
            return computed_numbers.operate(self.recorder, function, operands)
        return super().operate(function, *operands)

    def store_item(self, owner: Any, key: Any, value: Any) -> None:
        is_exact = type(value) is ComputedNumber and issubclass(type(owner), Proxy) and owner.dtype.kind in "fc"
        super().store_item(owner, key, value.value if is_exact else value)

    def type_of(self, value: Any) -> type:
        if type(value) is ComputedNumber and value.kinds != {float}:
            raise value.refusal()
        return float if type(value) is ComputedNumber else super().type_of(value)

    def identical(self, a: Any, b: Any) -> bool:
        if a is not b and _is_scalar(a) and _is_scalar(b) and bool not in (type(a), type(b)):
            raise graph_break("`is` between numbers")
        return super().identical(a, b)

    # Containers and classes

    def _length(self, value: Any) -> Any:
        if self.unwrapper_for(value):
            return self.attribute(value, "shape")[0]
        if type(value) is TracedArray and value.ndim:
            return self._array_attribute(value, "shape")[0]
        if type(value) is HostValue and type(value.value) in (list, *DICTS):
            return self.heap.length(value)
        return len(self._container(value))

    def _on_containers(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        def called_by_us(callee: Any) -> Any:
            return callee if callee is None else lambda *given: self.call(callee, given, {})

        def iterable(value: Any) -> Any:
            is_read_lazily = function in (zip, enumerate, map, filter, iter) and type(value) is HostValue
            return self.iterate(value) if is_read_lazily else self._container(value)

        if (
            (function is iter and len(arguments) != 1)
            or "func" in keywords
            or (getattr(function, "__name__", "") == "accumulate" and len(arguments) > 1)
        ):
            raise foreign(function)
        first = 1 if function in (map, filter, functools.reduce) else 0
        end = 0 if function in (max, min) and len(arguments) > 1 else _END_OF_ITERABLES.get(function, len(arguments))
        given = [*map(called_by_us, arguments[:first]), *map(iterable, arguments[first:end]), *arguments[end:]]
        self.changes += any(isinstance(each, Iterator) for each in given)
        if function in (sum, math.prod):  # Python's own would add floats with a compensation that host scalars lack
            given[0] = list(given[0])
            if not has_proxies((given, keywords)) and not any(type(x) in OBJECTS for x in (*given[0], *given)):
                return self.folder.fold(function, self.plain(tuple(given)), self.plain(keywords))
            combine = functools.partial(self.operate, operator.add if function is sum else operator.mul)
            return functools.reduce(combine, given[0], keywords.get("start", [*given, int(function is not sum)][1]))
        if function in (any, all):
            given[0] = map(self.truth, given[0])
        return function(
            *given, **{k: called_by_us(x) if k == "key" and function is not dict else x for k, x in keywords.items()}
        )

    def _construct(self, kind: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            is_generated = kind.__new__.__module__.startswith("namedtuple_") and kind.__init__ is object.__init__
            if is_generated and known.is_plain_named_tuple(kind) and is_constant(kind.__new__.__defaults__):
                return kind(*arguments, **keywords)
        elif kind.__new__ is object.__new__ and type(kind) in PLAIN_METACLASSES and not hasattr(kind, "__del__"):
            is_abstract = bool(getattr(kind, "__abstractmethods__", ()))
            if not is_abstract and type(class_attribute(kind, "__init__")) is FunctionType:
                made = NewObject(kind)
                if self.call(self._class_member(made, "__init__"), arguments, keywords) is None:
                    return made
        raise foreign(kind)

    # NumPy's functions

    def _call_numpy(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if function in IDIOMS:
            return IDIOMS[function](self, *arguments, **keywords)
        if known.is_inlined_from_numpy(source := getattr(function, "__wrapped__", None)):
            return self.call(self.heap.constant(source), arguments, keywords)
        if function is np.broadcast_to and arguments and is_number(value_in_this_call(arguments[0])):
            arguments = (self.call(np.asarray, arguments[:1], {}), *arguments[1:])  # a constant cannot be a view
        is_elementwise = isinstance(function, np.ufunc) or function in (np.clip, np.where)
        if is_elementwise and not keywords and ComputedNumber in map(type, arguments):
            arguments = computed_numbers.for_numpy(function, arguments)
        if (result := self.on_wrapped(function, arguments, keywords)) is not ABSENT:
            return result
        return self._call_array_function(function, self.plain(arguments), self.plain(keywords))

    def _call_array_function(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        recorder = self.recorder
        if type(function) is Definition and function.is_composite and has_proxies(arguments):
            return self._composite(function, arguments, keywords)
        is_maker = (
            function is np.full
            or function in CONVERSIONS
            or (function in HANDLERS and HANDLERS[function].role == "maker")
        )
        if has_proxies((arguments, keywords)):
            is_direct = (
                is_maker or function in DECOMPOSITIONS or type(function) is FunctionType or isinstance(function, type)
            )
            if is_direct and not isinstance(getattr(function, "__self__", None), np.ufunc) and function is not relayout:
                return recorder.apply(function, arguments, keywords)
            return function(*arguments, **keywords)  # NumPy puts the call in order, and hands it to the proxies
        has_scalars = HostScalar in map(type, leaves_of((arguments, keywords)))
        if is_maker and (has_scalars or function not in CONVERSIONS) and not self.prologue.is_volatile:
            try:
                return recorder.apply(function, arguments, keywords)
            except UnsupportedError:
                pass
        if is_maker and self.prologue.is_volatile and (maker := cupy_calls.maker_for(recorder, function)):
            return self.folder.in_the_prologue(maker, arguments, keywords)
        return self.folder.fold(function, arguments, keywords)

    def _composite(self, definition: Definition, arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        """It is inlined like any other function, and what that recorded becomes the body of its node."""
        assert definition.defaults is not None
        operands = arguments[: definition.arity]
        given = dict(zip(definition.defaults, arguments[len(operands) :], strict=False)) | attributes
        # A float that changes must not need a new trace. The body is then inlined with no node around it.
        attributes = {name: x if isinstance(x, float | np.floating) else pin_all(x) for name, x in given.items()}
        body = definition.on_arrays
        result = self.call(body if is_constant(body) else self.heap.constant(body), operands, attributes)
        settings = {**definition.defaults, **attributes}
        is_own = type(result) in (TracedArray, TracedScalar) and not result._state.owner and result._state.host is None
        are_numbers = all(isinstance(each, Traced) or type(each) in (int, float, HostScalar) for each in operands)
        if is_own and are_numbers and not any(result is x for x in operands) and is_constant(tuple(settings.values())):
            self.recorder.record(Enclose(definition.name, tuple(settings.items())), (result, *operands))
        return result


def _is_scalar(value: Any) -> bool:
    return type(value) in (HostScalar, TracedScalar, ComputedNumber, bool) or is_number(value)


def foreign(callee: Any) -> UnsupportedError:
    if any(type(class_attribute(type(callee), hook)) is FunctionType for hook in ("__getattr__", "__getattribute__")):
        callee = type(callee)  # asking it for its name would run its code
    owner = getattr(callee, "__self__", None)
    is_method = owner is not None and not isinstance(owner, ModuleType)
    module = str((type(owner) if is_method else callee if hasattr(callee, "__module__") else type(callee)).__module__)
    name = getattr(callee, "__qualname__", type(callee).__name__).rpartition("<locals>.")[2]
    name = name.removesuffix(".__init__").removesuffix(".__call__")
    package = module.partition(".")[0].lstrip("_")
    if package == "numpy" and name in ("vectorize", "frompyfunc", "ufunc"):
        return unsupported("this use of np.vectorize or np.frompyfunc (write the function on whole arrays)")
    path = name if module in ("None", "builtins", "__main__") else f"{module.partition('._')[0]}.{name}"
    is_routine = package in sys.stdlib_module_names or package == "cupy" or module.startswith("numpy.random")
    return (graph_break if is_routine or type(callee).__name__ == "fortran" else unsupported)(f"the call to {path}")
