"""`jit`: the caches that stand between a call and its machine code.

A call is looked up by its exact shapes and strides. Failing that, a trace whose guards hold serves it; failing that
the function is traced. A trace's graph then finds its plan, and the plan's text finds its code.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from fusewright import explain
from fusewright.compiler import Compiler
from fusewright.cpu.program import Launch
from fusewright.ir.types import Array
from fusewright.pipeline import Options
from fusewright.rewrite.rules import Rule
from fusewright.support.bounded import BoundedDict
from fusewright.trace.arguments import Arguments
from fusewright.trace.captures import Captures, Inlined
from fusewright.trace.scalars import replay
from fusewright.trace.tape import ACTIVE
from fusewright.trace.tracer import Trace, trace
from fusewright.variants import classify

P = ParamSpec("P")
R = TypeVar("R")

_MOST_KEYS = 1024
_MOST_TRACES_PER_KEY = 32


class CacheInfo(NamedTuple):
    hits: int
    """Calls that needed no tracing."""
    traces: int
    compiles: int
    """Runs of the machine-code generator."""


class _Binding:
    """A trace, bound to the shapes and strides of a call. `data` holds what its kernels will read."""

    def __init__(
        self, compiler: Compiler, traced: Trace, arguments: Arguments, data: Sequence[Array], scalars: Sequence[Any]
    ) -> None:
        self.trace = traced
        sizes = arguments.sizes()
        orders = traced.memory_orders.for_call(arguments.arrays, sizes)
        self.variant, self.sizes = classify(traced.graph, self._inputs(data, scalars), orders, sizes)
        self._compiler = compiler
        self._launch: Launch | None = None

    def _inputs(self, data: Sequence[Array], scalars: Sequence[Any]) -> list[Array]:
        return [*data, *[np.array(scalars[number]) for number in self.trace.scalar_inputs], *self.trace.literals]

    def run(self, arrays: Sequence[Array], data: Sequence[Array], scalars: Sequence[Any]) -> Any:
        self._launch = self._launch or self._compiler.program(self.variant).bind(self.sizes)
        outputs = self._launch(self._inputs(data, scalars) if len(self.trace.graph.inputs) > len(data) else data)
        for place, check in self.trace.checks:
            if outputs[place]:
                raise check.error(check.message)
        return self.trace.results.build(arrays, outputs, scalars)


class Jitted(Inlined, Generic[P, R]):
    """A function under `jit`."""

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._compiler = Compiler(options)
        self._captures: Captures | None = None
        self._bindings: BoundedDict[Hashable, tuple[_Binding, ...]] = BoundedDict(_MOST_KEYS)
        self._traces: BoundedDict[Hashable, tuple[Trace, ...]] = BoundedDict(_MOST_KEYS)
        self._hits = self._trace_count = 0

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if ACTIVE.get() is not None:  # inside another jitted function, of whose graph this becomes a part
            return self.__wrapped__(*args, **kwargs)  # type: ignore[no-any-return]
        binding, arrays, data, scalars = self._bind(args, kwargs)
        return binding.run(arrays, data, scalars)  # type: ignore[no-any-return]

    def explain(self, /, *args: P.args, **kwargs: P.kwargs) -> explain.Report:
        """What a call with these arguments would run. The function is traced if need be, but no kernel runs."""
        binding = self._bind(args, kwargs, is_call=False)[0]
        name, made = getattr(self, "__name__", "function"), self._compiler.plan(binding.variant)
        return explain.report(name, made.traced, made.optimized, made.plan, binding.sizes)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._hits, self._trace_count, self._compiler.compiles)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it was decorated where it was defined, as a function is. Caches stay behind."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self.__wrapped__, self._compiler.options))

    def __repr__(self) -> str:
        return f"<jitted {self.__wrapped__!r}>"

    def _bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_call: bool = True
    ) -> tuple[_Binding, Sequence[Array], Sequence[Array], Sequence[Any]]:
        captures = self._captures
        while captures is None or (captured := captures.arrays()) is None:
            captures = self._captures = Captures(self.__wrapped__)
        arguments = Arguments(args, kwargs, captured)
        arrays = arguments.arrays
        if not (captures.is_pure and arguments.is_fixed):
            # Through what we cannot see, the function might write to an argument after it has read it.
            data = [array.copy(order="K") for array in arrays]
            traced, scalars = self._trace(captures, arguments)
            return _Binding(self._compiler, traced, arguments, data, scalars), arrays, data, scalars

        geometry = captures, arguments.geometry()
        for binding in self._bindings.get(geometry, ()):
            if (found := replay(binding.trace.scalar_steps, arguments.scalars)) is not None:
                self._hits += is_call
                return binding, arrays, arrays, found

        signature, sizes = (captures, arguments.signature()), arguments.sizes()
        for traced in self._traces.get(signature, ()):
            if traced.fits(sizes) and (found := replay(traced.scalar_steps, arguments.scalars)) is not None:
                self._hits += is_call
                break
        else:
            traced, found = self._trace(captures, arguments)
            self._remember(self._traces, signature, traced, traced)
        binding = _Binding(self._compiler, traced, arguments, arrays, found)
        self._remember(self._bindings, geometry, binding, traced)
        return binding, arrays, arrays, found

    def _trace(self, captures: Captures, arguments: Arguments) -> tuple[Trace, list[Any]]:
        traced, scalars = trace(self.__wrapped__, captures, arguments)
        self._trace_count += 1
        return traced, scalars

    def _remember(
        self, cache: BoundedDict[Hashable, tuple[Any, ...]], key: Hashable, entry: Any, traced: Trace
    ) -> None:
        if traced.is_reusable:
            cache.put(key, (entry, *cache.get(key, ()))[:_MOST_TRACES_PER_KEY])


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

    `fastmath` allows fused multiply-add and rewrites that change rounding. `strict` promises an
    `UnsupportedError` for whatever cannot be compiled. `rules` are rewrites of your own, made with `rule`.
    """
    options = Options(bool(fastmath), tuple(rules))
    if not all(isinstance(each, Rule) for each in options.rules):
        raise TypeError("rules must be made with fusewright.rule")
    if function is None:
        return functools.partial(jit, fastmath=fastmath, strict=strict, rules=options.rules)
    if not callable(function):
        raise TypeError(f"jit takes a function, not {type(function).__name__}")
    return Jitted(function, options)
