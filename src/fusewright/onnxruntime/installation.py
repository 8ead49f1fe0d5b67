"""Makes `import onnxruntime` give our classes.

If ONNX Runtime has been imported, its modules are given our names. Otherwise modules that have only our names stand in
for them, and its native library is not loaded. Where it is installed, its tools (`onnxruntime.quantization`,
`onnxruntime.transformers`) are still found, since the stand-ins have its search paths.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from fusewright.onnxruntime.capi import onnxruntime_pybind11_state as exceptions
from fusewright.onnxruntime.environment import __version__
from fusewright.onnxruntime.type_helper import TypeHelper
from fusewright.support.locks import IMPORTING

_PACKAGE = "onnxruntime"
_NATIVE, _NATIVE_ALIAS = "onnxruntime.capi.onnxruntime_pybind11_state", "onnxruntime.capi._pybind_state"
_WRAPPERS = "onnxruntime.capi.onnxruntime_inference_collection"

_undoings: list[Callable[[], object]] = []


def install() -> None:
    """From now on, code in this process that uses `onnxruntime` runs on fusewright. Existing sessions stay as they are.

    A process that is spawned, and not forked, has to call it too.
    """
    with IMPORTING:
        if _undoings:
            return
        ours = sys.modules[__name__.rpartition(".")[0]]
        names, errors = ({name: getattr(each, name) for name in each.__all__} for each in (ours, exceptions))
        if sys.modules.get(_PACKAGE):
            _take_over(names, errors)
        else:
            _stand_in(names, errors)


def uninstall() -> None:
    """Undoes `install`. A library that has been imported meanwhile keeps what it took."""
    with IMPORTING:
        while _undoings:
            _undoings.pop()()


def _take_over(names: dict[str, Any], errors: dict[str, Any]) -> None:
    """Also in the libraries that have said `from onnxruntime import X`, or they would mix its objects with ours."""
    package, native = vars(sys.modules[_PACKAGE]), getattr(sys.modules.get(_NATIVE), "__dict__", {})
    theirs = {name: x for name, x in (package | {name: native.get(name) for name in errors}).items() if callable(x)}
    replaced = [(name, theirs[name], value) for name, value in (names | errors).items() if name in theirs]
    for title, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            scope = object.__getattribute__(module, "__dict__")  # any other way would wake a lazy module
            is_internal = title.startswith("onnxruntime.capi")  # the sessions that exist need its own classes
            for name, old, new in replaced:
                if scope.get(name) is old and (not is_internal or name in errors or name == "InferenceSession"):
                    _set(scope, name, new)
    for name, value in names.items():
        _set(package, name, value)


def _stand_in(names: dict[str, Any], errors: dict[str, Any]) -> None:
    real = None if _PACKAGE in sys.modules else importlib.util.find_spec(_PACKAGE)  # a None there forbids it
    folders = list(real.submodule_search_locations or ()) if real and real.origin else []
    native_folders = [os.path.join(each, "capi") for each in folders]
    _undoings.append(functools.partial(_forget_submodules, set(sys.modules)))
    _add_module(_PACKAGE, names, folders, real.origin if real else None)
    _add_module("onnxruntime.capi", {}, native_folders)
    _add_module(_WRAPPERS, names)
    for title in _NATIVE, _NATIVE_ALIAS:
        _add_module(
            title, names | errors | {"__getattr__": functools.partial(_native_attribute, tuple(native_folders))}
        )
    if not folders:
        _add_module("onnxruntime.transformers", {}, [])
        _add_module("onnxruntime.transformers.io_binding_helper", {"TypeHelper": TypeHelper})
    sys.meta_path.append(finder := _DistributionFinder())
    _undoings.append(functools.partial(sys.meta_path.remove, finder))


def _add_module(title: str, names: dict[str, Any], folders: list[str] | None = None, origin: str | None = None) -> None:
    """With `folders` it is a package. Only a stand-in for an installed ONNX Runtime has an `origin`."""
    spec = ModuleSpec(title, None, origin=origin)
    spec.submodule_search_locations, spec.has_location = folders, origin is not None
    module = importlib.util.module_from_spec(spec)
    vars(module).update({"__file__": origin or __file__} | names)
    _set(sys.modules, title, module)
    parent, _, name = title.rpartition(".")
    if parent:
        setattr(sys.modules[parent], name, module)


def _set(scope: MutableMapping[str, Any], name: str, value: object) -> None:
    undo = functools.partial(scope.__setitem__, name, scope[name]) if name in scope else lambda: scope.pop(name, None)
    _undoings.append(undo)
    scope[name] = value


def _forget_submodules(known: set[str]) -> None:
    """Those that were imported below a stand-in, or the real package would not be given them as attributes."""
    for title in [each for each in sys.modules if each.startswith(f"{_PACKAGE}.") and each not in known]:
        del sys.modules[title]


def _native_attribute(folders: tuple[str, ...], name: str) -> Any:
    """ONNX Runtime's quantizers have parts in its native library, which is loaded when one of those is asked for."""
    if name.startswith("__") or not (library := _native_library(folders)):
        raise AttributeError(f"fusewright's stand-in for {_NATIVE} has no attribute {name!r}")
    return getattr(library, name)


@functools.cache
def _native_library(folders: tuple[str, ...]) -> ModuleType | None:
    spec = PathFinder.find_spec(_NATIVE, folders)
    if not spec or not spec.loader:
        return None
    with IMPORTING:
        stand_in = sys.modules.pop(_NATIVE)
        try:
            spec.loader.exec_module(library := importlib.util.module_from_spec(spec))
        finally:
            sys.modules[_NATIVE] = stand_in
    return library


class _DistributionFinder:
    """The last on `sys.meta_path`. It answers `importlib.metadata`, where libraries look for the package."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Only when it is asked for by name: a list of what is installed stays true."""
        if (getattr(context, "name", None) or "").lower() != _PACKAGE:
            return
        from importlib.metadata import Distribution

        class StandInDistribution(Distribution):
            def read_text(self, filename: str) -> str | None:
                return (
                    f"Metadata-Version: 2.1\nName: {_PACKAGE}\nVersion: {__version__}\n"
                    if filename == "METADATA"
                    else None
                )

            def locate_file(self, path: Any) -> Any:
                return os.path.join(os.path.dirname(__file__), path)

        yield StandInDistribution()
