"""`InferenceSession`, and `fusewright.load`, which makes one."""

from __future__ import annotations

import copy
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias

from fusewright.errors import Error, InputError, ModelError
from fusewright.frontends.onnx.session.engine import Engine
from fusewright.onnxruntime.binding import IOBinding
from fusewright.onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
from fusewright.onnxruntime.environment import Providers, providers_on
from fusewright.onnxruntime.options import (
    DATA_FOLDER,
    SAVED_DATA_FILE,
    ModelEdits,
    RunOptions,
    SessionOptions,
    own_copy,
    thread_limit,
)
from fusewright.onnxruntime.profiling import SessionProfile
from fusewright.onnxruntime.values import OrtValue, unwrapped
from fusewright.support.cancellation import call_cancellable
from fusewright.support.locks import IMPORTING
from fusewright.support.threads import call_limited_to, pool_size

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from fusewright.driver.executable import CacheInfo
    from fusewright.explain.report import Report
    from fusewright.frontends.onnx.io.loading import Source
    from fusewright.frontends.onnx.session.program import Runner
    from fusewright.frontends.onnx.session.signature import Metadata, ValueInfo

Names: TypeAlias = Sequence[str] | None
Feeds: TypeAlias = Mapping[str, Any]


def load(
    model: Source,
    sess_options: SessionOptions | None = None,
    providers: Providers | None = None,
    provider_options: Sequence[Mapping[Any, Any]] | None = None,
    *,
    device: str = "cpu",
    precision: str = "float32",
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
) -> InferenceSession:
    """An ONNX model that runs on generated kernels, from a path, bytes or a ModelProto.

    The `device` is "cpu" or "cuda". The `precision` "bfloat16" allows the factors of matrix products and convolutions
    to be rounded to it, on a CPU that is quicker so. `custom_ops` has a function for each op that the standard lacks,
    under "domain::Name". It is called with the node's inputs as arrays and its attributes as keywords, and gives an
    array or a tuple of them. The other arguments are those of ONNX Runtime's `InferenceSession`, whose own options
    serve too.

    A bad file raises `ModelError`, and a model with ops that cannot be run `UnsupportedError`.
    """
    return InferenceSession(
        model, sess_options, providers, provider_options, device=device, precision=precision, custom_ops=custom_ops
    )


class InferenceSession:
    """A loaded model, with the methods of ONNX Runtime's class. Several threads may run it at once.

    It also takes the keywords of `fusewright.load`. Other keywords tune ONNX Runtime, and have no effect.
    """

    # Clients read these two, and `_sess_options` and `_providers`.
    _model_path: str | None = None
    _model_bytes: bytes | None = None

    _profile: SessionProfile | None = None

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        device: str = "cpu",
        precision: str = "float32",
        custom_ops: Mapping[str, Callable[..., Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model_path = os.fspath(path_or_bytes)
        elif isinstance(path_or_bytes, bytes):
            self._model_bytes = path_or_bytes
        self._device, self._providers = device, providers_on(device, providers, provider_options)
        options = self._sess_options = own_copy(sess_options)
        self._threads = thread_limit(options)
        self._profile = SessionProfile(options.profile_file_prefix) if options.enable_profiling else None
        with self._event("session_initialization"):
            settings = options, custom_ops or {}, device, precision
            self._engine = call_limited_to(self._threads, _loaded, path_or_bytes, *settings)
        options._edits = None  # they may hold weights, which the engine has copied
        if self._profile:
            self._write_profile = weakref.finalize(self, self._profile.write)

    def __getstate__(self) -> dict[str, Any]:
        """The model travels whole, so neither its file nor its bytes are needed. A profile stays behind."""
        kept = {name: x for name, x in vars(self).items() if name not in ("_model_bytes", "_profile", "_write_profile")}
        return kept | {"_engine": self._engine.arguments()}

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # an older pickle, with the engine's arguments alone
            defaults = {"_sess_options": SessionOptions(), "_threads": 0, "_providers": providers_on(state[2], (), ())}
            state = defaults | {"_engine": state, "_device": state[2]}
        vars(self).update(state)
        arguments: Any = state["_engine"]
        self._engine = call_limited_to(self._threads, Engine.restore, *arguments)

    def run(self, output_names: Names, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Any]:
        """The outputs that are named, or all of them."""
        if run_options is not None or self._profile:
            return self._run(output_names, input_feed, run_options)
        if self._threads:
            return call_limited_to(self._threads, self._engine.run, output_names, input_feed)
        return self._engine.run(output_names, input_feed)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        feeds = {name: unwrapped(value) for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self._run(output_names, feeds, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(lambda names, feeds: self._run(names, feeds, run_options))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs it, and calls `callback(outputs, user_data, "")`, or with no outputs and an error."""
        names, feeds = list(output_names or ()), dict(input_feed)
        for each in (x for x in self._engine.inputs if x.name not in feeds and not x.type.startswith("optional")):
            raise InputError(f"the input {each.name!r} is missing")

        def run_and_report() -> None:
            try:
                outputs, fault = self._run(names, feeds, run_options), ""
            except Exception as error:
                outputs, fault = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, fault)
            except Exception as error:  # nobody waits for the future, which would keep it
                sys.excepthook(type(error), error, error.__traceback__)

        _executor_of(os.getpid()).submit(run_and_report)

    def _run(self, output_names: Names, feeds: Feeds, run_options: RunOptions | None) -> list[Any]:
        if run_options is not None and not hasattr(run_options, "terminate"):
            raise TypeError(f"run_options is a RunOptions or None, not {type(run_options).__name__}")

        def raise_if_terminated() -> None:
            if run_options is not None and run_options.terminate:
                raise Error("the run was stopped, since the terminate flag of its options is set")

        run = functools.partial(call_limited_to, self._threads, self._engine.run, output_names, feeds)
        with self._event("model_run"):
            return call_cancellable(raise_if_terminated, run)

    def _event(self, name: str) -> AbstractContextManager[None]:
        return self._profile.event(name) if self._profile else nullcontext()

    def get_inputs(self) -> list[ValueInfo]:
        return _copies(self._engine.inputs)

    def get_overridable_initializers(self) -> list[ValueInfo]:
        return _copies(self._engine.overridable)

    def get_outputs(self) -> list[ValueInfo]:
        return _copies(self._engine.outputs)

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._engine.metadata)

    _inputs_meta, _outputs_meta, _model_meta = property(get_inputs), property(get_outputs), property(get_modelmeta)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._providers}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """They are checked as when it was made. It stays on its device."""
        self._providers = providers_on(self._device, providers, provider_options)

    def disable_fallback(self) -> None:
        """A run that fails is never tried on another provider."""

    def enable_fallback(self) -> None:
        """There is no other provider to try."""

    def end_profiling(self) -> str:
        """Writes the profile and gives its path, or "" if none is being taken."""
        profile, self._profile = self._profile, None
        return str(self._write_profile()) if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start_time_ns if self._profile else 0

    def explain(self, input_feed: Feeds) -> Report:
        """Runs the model, and reports the kernels of that run and the ops that ran in NumPy."""
        return call_limited_to(self._threads, self._engine.explain, input_feed)

    def cache_info(self) -> CacheInfo:
        return self._engine.cache_info()


def run_watched(session: InferenceSession, runner: Runner, feeds: Feeds) -> list[Any]:
    """A run through a runner that observes each step. It is no method, since those are public."""
    return session._engine.run(None, feeds, runner)


def _loaded(
    source: Source, options: SessionOptions, custom_ops: Mapping[str, Any], device: str, precision: str
) -> Engine:
    data_folder = options._entries.get(DATA_FOLDER)
    if options._edits or data_folder or options.optimized_model_filepath:
        with IMPORTING:
            from fusewright.onnxruntime import editing
    try:
        if options._edits or data_folder:
            source = editing.edited(source, options._edits or ModelEdits(), data_folder)
        engine = Engine.load(source, custom_ops, device, precision)
    except ModelError as error:
        if isinstance(source, str | os.PathLike) and not os.path.exists(source):
            raise NoSuchFile(*error.args) from None
        raise
    if path := os.fspath(options.optimized_model_filepath):
        editing.save_optimized(source, path, options._entries.get(SAVED_DATA_FILE))
    return engine


def _copies(values: Sequence[ValueInfo]) -> list[ValueInfo]:
    """Clients ask for them before each run, and some write to their shapes."""
    return [type(each)(each.name, each.type, list(each.shape)) for each in values]


@functools.cache
def _executor_of(process: int) -> Executor:
    """A forked child has none of its parent's threads."""
    with IMPORTING:
        from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(pool_size() + 1, "fusewright-run")
