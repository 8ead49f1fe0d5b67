"""The names that users' pickles hold, which stay the same wherever the code behind them moves.

A pickle names only what `fusewright` and `fusewright.onnxruntime` export, the errors, and what is marked `@stable`,
which it knows as an attribute of this module. The fields of those classes, and the parameters of a stable function, are
a file format.

Version 0.1.0 wrote internal names. `ReleasedModules` makes those lead to today's.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, FunctionType, ModuleType
from typing import Any, TypeVar

from fusewright.support.locks import IMPORTING

T = TypeVar("T", bound=Callable[..., object])

_STABLE = {
    "fusewright.driver.executable": ["CacheInfo"],
    "fusewright.explain.report": ["Report"],
    "fusewright.explain.runs": ["ModelNode"],
    "fusewright.explain.summary": ["CallReport", "FiredRule", "KernelReport", "LineReport", "NotFused"],
    "fusewright.frontends.onnx.io.model": ["restore_model"],
    "fusewright.frontends.onnx.session.signature": ["Metadata", "ValueInfo"],
    "fusewright.frontends.python.check.comparison": ["Comparison", "Deviation"],
    "fusewright.frontends.python.jitted": ["Jitted", "restore_jitted"],
    "fusewright.frontends.python.methods": ["BoundFunction"],
    "fusewright.ops.composite": ["build_composite"],
    "fusewright.ops.registry": ["Definition"],
    "fusewright.passes.rewrite.patterns": ["Literal", "OpPattern", "Variable"],
    "fusewright.passes.rewrite.rules": ["Rule"],
}
_HOMES = {name: module for module, names in _STABLE.items() for name in names}
_RENAMED = {"Session": ("fusewright.onnxruntime", "InferenceSession")}


def stable(definition: T) -> T:
    """Have pickles name this class or function by this module, and not by the one that defines it."""
    if _HOMES.get(definition.__qualname__) != definition.__module__:
        raise ImportError(f"the table in {__name__} must list {definition.__qualname__} under {definition.__module__}")
    return exported_by(__name__, definition)


def exported_by(module: str, definition: T) -> T:
    """Have pickles name it by a public module, which has it as an attribute."""
    methods = [each for each in vars(definition).values() if isinstance(each, FunctionType)]  # cloudpickle names them
    for each in (*[x for x in methods if x.__module__ == definition.__module__], definition):
        each.__module__ = module
    return definition


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name not in _RENAMED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, attribute = _RENAMED.get(name) or (_HOMES[name], name)
    with IMPORTING:
        return globals().setdefault(name, getattr(importlib.import_module(module), attribute))


def find(name: str) -> Any:
    """What a name of `fusewright` or of this module stands for."""
    package = sys.modules["fusewright"]
    return getattr(package if name in package.__all__ else sys.modules[__name__], name)


def reduction(
    wrapper: Any, asker: FrameType, rebuild: Callable[..., object], arguments: tuple[object, ...], state: object
) -> str | tuple[object, ...]:
    """What the `__reduce__` of a decorated function returns to the pickler that runs in the frame `asker`.

    It travels as that pickler would send a plain function: by name where the other side can look it up, and otherwise
    by value, as `rebuild(*arguments)`.
    """
    import pickle

    cloudpickle, function = _cloudpickle_in(asker), wrapper.__wrapped__
    if _has_its_name(wrapper) and not (cloudpickle and _goes_by_value(wrapper.__module__, cloudpickle)):
        return str(wrapper.__qualname__)
    is_copying = asker.f_globals.get("__name__") == "copy"
    if not (cloudpickle or is_copying) and type(function) is FunctionType and not _has_its_name(function):
        try:
            return pickle.loads, (importlib.import_module("cloudpickle").dumps(wrapper),)
        except ImportError:
            raise pickle.PicklingError(
                f"pickling the local function {function.__qualname__} takes cloudpickle"
            ) from None
    return rebuild, arguments, state or None


def _cloudpickle_in(frame: FrameType) -> ModuleType | None:
    """`__reduce__` is not told who asks, but cloudpickle's `dump` is in Python. Other packages carry copies of it."""
    name = frame.f_globals.get("__name__", "")
    return sys.modules.get(name) if "cloudpickle" in name.split(".") else None


def _has_its_name(value: Any) -> bool:
    found: object = sys.modules.get(value.__module__)
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


def _goes_by_value(module: str, cloudpickle: ModuleType) -> bool:
    registered: set[str] = getattr(cloudpickle, "list_registry_pickle_by_value", set)()
    return any(f"{module}.".startswith(f"{each}.") for each in ("__main__", *registered))


# From each name that version 0.1.0 could write, to the name that `find` knows it by. Only a module that is gone can be
# redirected. So what it wrote of `errors`, `ops.registry`, `ops.composite` and `ops.tensor` must stay there.
_RELEASED = {
    "algebra.layouts": {"Layout": "Layout"},
    "checking.report": {"Comparison": "Comparison", "Deviation": "Deviation"},
    "compiler": {"CacheInfo": "CacheInfo"},
    "explain.places": {"ModelNode": "ModelNode"},
    "explain.reporting": {name: name for name in ("CallReport", "FiredRule", "KernelReport", "NotFused", "Report")},
    "jitted": {"jit": "jit", "Jitted": "Jitted", "_unpickled": "_restore_released_jitted"},
    "loading": {"load": "load"},
    "methods": {"BoundFunction": "BoundFunction"},
    "onnx.files.model": {"_unpickled": "restore_model"},
    "onnx.running.session": {"Session": "Session"},
    "onnx.running.signature": {"Metadata": "Metadata", "ValueInfo": "ValueInfo"},
    "optimizing": {"optimize": "optimize"},
    "pipeline": {"Options": "_ReleasedOptions"},
    "rewrite.patterns": {"Call": "OpPattern"} | {name: name for name in ("Literal", "Variable", "const", "once")},
    "rewrite.rules": {"Decline": "Decline", "Rule": "Rule", "rule": "rule"},
    "translate.layouts": {"relayout": "relayout"},
}
# cloudpickle also imports each submodule whose name a function happens to use: `fusewright.trace` for `np.trace`.
_GONE = """algebra aliasing checking chunked codegen compiler cpu cuda fallbacks jitted loading methods onnx optimizing
    pipeline rewrite segments tape trace traces translate variants"""


class _ReleasedOptions:
    fastmath, rules = False, ()


def _restore_released_jitted(function: Callable[..., object], options: _ReleasedOptions, strict: bool) -> object:
    return find("restore_jitted")(function, options.fastmath, strict, options.rules)


class ReleasedModules:
    """The last importer on `sys.meta_path`. It makes the modules of version 0.1.0, with only what pickles ask for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package == "fusewright" and (module in _RELEASED or module.partition(".")[0] in _GONE.split()):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]  # importlib.abc is slow to import
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find_released, module.__name__.removeprefix("fusewright."))


def _find_released(module: str, name: str) -> object:
    if name not in _RELEASED.get(module, ()):
        raise AttributeError(f"fusewright.{module} exists only for old pickles, which do not name {name!r}")
    return find(_RELEASED[module][name])
