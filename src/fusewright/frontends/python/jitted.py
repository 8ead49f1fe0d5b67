"""`jit`, and the object that it gives: calling that is calling the function's residual function."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from fusewright.driver.executable import CacheInfo
from fusewright.driver.pipeline import Options
from fusewright.frontends.python.entry import Dispatcher, call_uncompiled
from fusewright.frontends.python.methods import BoundFunction
from fusewright.frontends.python.residual.functions import Functions
from fusewright.frontends.python.residual.source import excerpt_for, offer_text
from fusewright.frontends.python.segments.workspace import Workspace
from fusewright.frontends.python.trace.values import Transparent
from fusewright.passes.rewrite.rules import Rule
from fusewright.pickling import reduction, stable
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import IMPORTING

if TYPE_CHECKING:
    from fusewright.explain.report import Report
    from fusewright.frontends.python.check.comparison import Comparison

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")

_MOST_UNPICKLED = 64


class _EntryAsCall(property):
    """Stands for `__call__`. As a property it is looked up without running any Python."""

    def __call__(self, jitted: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return jitted(*args, **kwargs)


@stable
class Jitted(Transparent, Generic[P, R]):
    """A function under `jit`."""

    __slots__ = ("_dispatcher",)  # its dictionary is left to the attributes that users put on functions

    def __init__(self, function: Callable[P, R], functions: Functions) -> None:
        functools.update_wrapper(self, function, updated=())
        self._dispatcher = Dispatcher(function, functions)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    else:
        __call__ = _EntryAsCall(operator.attrgetter("_dispatcher.entry"))

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> Report:
        """What a call with these arguments would run. They are left as they are."""
        return _imported("explaining").explain(self.__wrapped__, self._dispatcher.workspace, args, kwargs)  # type: ignore[no-any-return]

    def check(self, /, *args: P.args, **kwargs: P.kwargs) -> Comparison:
        """Run it compiled and plain, each on copies of these arguments, and report how the two differ."""
        function, workspace, compiled = self.__wrapped__, self._dispatcher.workspace, self
        if workspace.fallback or not workspace.has_segments:  # it might run in NumPy without a word
            workspace = workspace.fresh(function)
            workspace.is_strict = True  # so that small arrays are compiled too
            compiled = Jitted(function, Functions(workspace))
        plain = functools.partial(call_uncompiled, self)
        report: Comparison = _imported("check").compare(function, compiled, plain, (args, kwargs), workspace.package)
        report.fallback = workspace.fallback
        return report

    def cache_info(self) -> CacheInfo:
        return self._dispatcher.workspace.cache_info()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Jitted[..., R]: ...

    @overload
    def __get__(self: Callable[Concatenate[S, Q], R], instance: S, owner: type | None = None) -> Jitted[Q, R]: ...

    @overload  # under `staticmethod` or `classmethod`
    def __get__(self, instance: object, owner: type | None = None) -> Jitted[..., R]: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(BoundFunction(self, instance), instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Caches stay behind. The source goes along, since a function that is sent by value has no file."""
        function, workspace = self.__wrapped__, self._dispatcher.workspace
        source = excerpt_for(function.__code__, function.__globals__) if type(function) is types.FunctionType else ""
        arguments = function, workspace.options.fastmath, workspace.is_strict, workspace.options.rules, source
        state = {key: x for key, x in vars(self).items() if key not in (*functools.WRAPPER_ASSIGNMENTS, "__wrapped__")}
        return reduction(self, sys._getframe(1), restore_jitted, arguments, state)

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"


_shared: BoundedDict[Hashable, Functions] = BoundedDict(_MOST_UNPICKLED)


@stable
def restore_jitted(
    function: Callable[..., Any], fastmath: bool, strict: bool, rules: Iterable[Rule], source: str = ""
) -> Jitted[..., Any]:
    """A worker unpickles a function again for each task, so all copies of the same code share what is learned."""
    if source and type(function) is types.FunctionType:
        offer_text(function.__code__, source)
    options = Options(fastmath, tuple(rules))
    key: Any = getattr(function, "__code__", type(function)), options, strict
    return Jitted(function, _shared.get(key) or _shared.put(key, Functions(Workspace(function, options, strict))))


def _imported(module: str) -> Any:
    with IMPORTING:
        return importlib.import_module(f"{__package__}.{module}")


@overload
def jit(
    function: Callable[P, R], /, *, fastmath: bool = False, strict: bool = False, rules: Iterable[Rule] = ()
) -> Jitted[P, R]: ...


@overload
def jit(
    *, fastmath: bool = False, strict: bool = False, rules: Iterable[Rule] = ()
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    fastmath: bool = False,
    strict: bool = False,
    rules: Iterable[Rule] = (),
) -> Any:
    """Compile a NumPy function, on its first call, to fused, vectorized, threaded machine code.

    `fastmath` allows fused multiply-add and rewrites that change rounding. What cannot be compiled is left to
    Python, as `explain` shows. If that is all of a call's array work, it gives a `FallbackWarning`, or under `strict`
    an `UnsupportedError`. `rules` are rewrites of your own, made with `rule`.
    """
    options = Options(bool(fastmath), tuple(rules))
    if not all(isinstance(each, Rule) for each in options.rules):
        raise TypeError("rules must be made with fusewright.rule")
    if function is None:
        return functools.partial(jit, fastmath=fastmath, strict=strict, rules=options.rules)
    if isinstance(function, staticmethod):
        return staticmethod(jit(function.__func__, fastmath=fastmath, strict=strict, rules=options.rules))
    if not callable(function):
        raise TypeError(f"jit takes a function, not {type(function).__name__}")
    return Jitted(function, Functions(Workspace(function, options, bool(strict))))
