"""`immutable`: a frozen dataclass that is quicker to define and to construct.

`dataclass(frozen=True)` compiles six methods for each class, which would be a quarter of the time that importing the
compiler takes, and its `__init__` is slow. Here there is only a plain `__init__`, and it is the type checker that
forbids assignment. Classes that users are given stay frozen dataclasses.

`interned` is for records that are compared far more often than they are made, as the keys of `memoized` functions are.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast, dataclass_transform, overload

from fusewright.support.dag import InternTable

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


def memoized(function: F) -> F:
    """Keeps the latest results of a pure function, or method. A model's repeated layers ask the same again."""
    return cast(F, functools.lru_cache(maxsize=8192, typed=True)(function))


@overload
def immutable(kind: type[T], /) -> type[T]: ...
@overload
def immutable(*, eq: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def immutable(kind: Any = None, /, *, eq: bool = True) -> Any:
    """Without `eq`, it inherits its equality and its hash. A method that the class defines is left alone."""
    if kind is None:
        return lambda kind: immutable(kind, eq=eq)  # type: ignore[call-overload]
    kind.__doc__ = kind.__doc__ or kind.__name__  # or one would be made from its signature, slowly
    # One that only assigns its arguments is made from a template, which is several times quicker than compiling it.
    declared = [*vars(kind).values(), *getattr(kind, "__dataclass_fields__", {}).values()]
    is_plain = (
        not hasattr(kind, "__post_init__") and "__init__" not in vars(kind) and not any(map(_is_computed, declared))
    )
    fields = dataclasses.fields(dataclasses.dataclass(kind, init=not is_plain, repr=False, eq=False))
    if is_plain:
        kind.__init__ = _initializer(fields)
    compared = _getter([each.name for each in fields if each.compare])

    def __repr__(self: object) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __eq__(self: object, other: object) -> bool:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    def __hash__(self: object) -> int:
        return hash(compared(self))

    for method in (__repr__, __eq__, __hash__) if eq else (__repr__,):
        if vars(kind).get(method.__name__) is None:
            setattr(kind, method.__name__, method)
    return kind


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def interned(kind: type[T], /) -> type[T]:
    """As `immutable`, but equal fields give one object, so equality is identity. It has two fields or more."""
    record: Any = immutable(eq=False)(kind)
    initialize, table = record.__init__, InternTable[T]()
    fields_of = _getter([each.name for each in dataclasses.fields(record)])

    @memoized
    def __new__(cls: type[T], /, *fields: object, **named: object) -> T:
        made = object.__new__(cls)
        initialize(made, *fields, **named)
        return table.get(fields_of(made), lambda: made)

    del record.__init__
    record.__new__ = staticmethod(__new__)
    record.__reduce__ = lambda self: (kind, fields_of(self))
    return kind


def _is_computed(declared: object) -> bool:
    is_field = isinstance(declared, dataclasses.Field)
    return is_field and (declared.default_factory is not dataclasses.MISSING or not declared.init)  # type: ignore[attr-defined]


def _initializer(fields: Sequence[dataclasses.Field[object]]) -> Callable[..., None]:
    names = tuple(each.name for each in fields)
    code = _template(len(names)).replace(co_varnames=("self", *names), co_names=names)
    defaults = tuple(each.default for each in fields if each.default is not dataclasses.MISSING)
    return types.FunctionType(code, {}, argdefs=defaults)


@functools.cache
def _template(count: int) -> types.CodeType:
    names, made = [f"field{place}" for place in range(count)], dict[str, Any]()
    exec(f"def __init__(self, {', '.join(names)}): {''.join(f'self.{x} = {x}; ' for x in names)}pass", made)
    return cast(types.CodeType, made["__init__"].__code__)


def _getter(names: Sequence[str]) -> Callable[[object], tuple[object, ...]]:
    """It always gives a tuple, whose items are equal if they are the same object, as a NaN or an array may be."""
    if not names:
        return lambda _: ()
    return operator.attrgetter(*names) if len(names) > 1 else operator.attrgetter(*names, *names)
