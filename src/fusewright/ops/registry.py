"""The registry of ops by name, through which NumPy's syntax, rules and `fw.op` all reach them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from fusewright.errors import DefinitionError
from fusewright.pickling import find, stable

F = TypeVar("F", bound=Callable[..., object])


class SymbolicArray:
    """What an op can be applied to in an array's place: a graph value, a traced array or a pattern."""

    __slots__ = ()

    def _apply(self, definition: Definition, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
        raise NotImplementedError


@stable
@dataclass(frozen=True, eq=False)
class Definition:
    """An op as a function. What a call gives depends on what it is given: graph values, patterns or arrays."""

    name: str
    build: Callable[..., Any]
    """From graph values and Python numbers to graph values."""
    arity: int | None
    """How many leading arguments are operands rather than attributes. None is all that are not keywords."""
    on_arrays: Callable[..., Any] | None = None
    commutative: bool = False
    defaults: Mapping[str, Any] | None = None
    """A composite's attributes."""
    is_shorthand: bool = False
    """It builds other ops and has no node of its own, so no pattern can name it."""
    onnx: str | None = None
    """The ONNX op that means just the same, and has no attributes. That front end registers it from here."""

    @property
    def is_composite(self) -> bool:
        return self.defaults is not None

    @property
    def is_users(self) -> bool:
        home = getattr(self.on_arrays, "__module__", None) or ""
        return self.is_composite and home.partition(".")[0] not in ("fusewright", "numpy")

    def __call__(self, *arguments: Any, **attributes: Any) -> Any:
        operands = arguments[: self.arity]
        for symbolic in operands:
            if isinstance(symbolic, SymbolicArray):
                break
        else:
            return (self.on_arrays or self.build)(*arguments, **attributes)
        if len(arguments) > len(operands):
            attributes |= zip(self._attribute_names, arguments[len(operands) :], strict=False)
        return symbolic._apply(self, operands, attributes)

    @functools.cached_property
    def _attribute_names(self) -> list[str]:
        return list(inspect.signature(self.on_arrays or self.build).parameters)[self.arity :]

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        """Ours are pickled by name. A user's composite goes by value, since the other side may not define it."""
        if OPS.get(self.name) is self and not self.is_users:
            return find("op"), (self.name,)
        return super().__reduce_ex__(protocol)


class Registry(Mapping[str, Definition]):
    """Each name is either defined or forwarded, and always leads to a definition."""

    def __init__(self) -> None:
        self._defined: dict[str, Definition] = {}
        self._forwarded: dict[str, str] = {}

    def define(self, definition: Definition) -> Definition:
        if definition.name in self._forwarded:
            raise DefinitionError(f"the op {definition.name!r} is both forwarded and defined")
        existing = self._defined.get(definition.name)
        if existing is not None and not _is_redefinition(existing, definition):
            raise DefinitionError(f"the op {definition.name!r} is already defined; give yours another name")
        self._defined[definition.name] = definition
        return definition

    def forward(self, targets: Mapping[str, str]) -> None:
        """Make each name stand for another, which may itself be forwarded. On an error none is registered."""
        self._forwarded |= {name: self._follow(name, targets) for name in targets}

    def _follow(self, name: str, targets: Mapping[str, str]) -> str:
        if name in self._defined:
            raise DefinitionError(f"the op {name!r} is both forwarded and defined")
        chain = [name]
        while chain[-1] in targets:
            chain.append(targets[chain[-1]])
            if chain[-1] in chain[:-1]:
                raise DefinitionError(f"forwarding goes in a cycle: {' -> '.join(chain)}")
        if chain[-1] not in self:
            raise DefinitionError(f"forwarding ends at an op that is not defined: {' -> '.join(chain)}")
        target = self[chain[-1]].name
        if self._forwarded.get(name, target) != target:
            raise DefinitionError(f"the op {name!r} is already forwarded to {self._forwarded[name]!r}")
        return target

    def __getitem__(self, name: str) -> Definition:
        return self._defined[self._forwarded.get(name, name)]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._defined, *self._forwarded])

    def __len__(self) -> int:
        return len(self._defined) + len(self._forwarded)


def _is_redefinition(old: Definition, new: Definition) -> bool:
    """Running a notebook cell again, or reloading a module, defines the same function again."""
    first, second = ([getattr(x.on_arrays, name, None) for name in ("__module__", "__qualname__")] for x in (old, new))
    return old.is_composite and new.is_composite and first == second


OPS = Registry()


def define(name: str, arity: int | None = 1, is_shorthand: bool = False) -> Callable[[F], F]:
    """Register a function that builds graph values as the op `name`. The result can be called on patterns too."""
    return lambda build: cast(Any, OPS.define(Definition(name, build, arity, is_shorthand=is_shorthand)))


def op(name: str) -> Definition:
    """The op of this name, for one that NumPy has no function for, such as `"erf"`."""
    if name not in OPS:
        raise DefinitionError(f"there is no op named {name!r}")
    return OPS[name]


def forward(**targets: str) -> None:
    """Give ops further names: `forward(swish="silu")`. Chains are followed; cycles and dead ends are errors."""
    OPS.forward(targets)
