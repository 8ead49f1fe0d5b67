"""What the disk cache keeps of a model, so that a later process runs it without optimizing, tracing or planning."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir

from fusewright.cpu import machine, target
from fusewright.cpu.thread_count import allowed_here, thread_count
from fusewright.errors import ModelError
from fusewright.ir.types import Array, is_compiled
from fusewright.onnx.files.model import Model
from fusewright.onnx.running.parcels import Depot, NotRecorded, Stored
from fusewright.onnx.running.program import Program
from fusewright.onnx.running.recalling import recalled
from fusewright.onnx.running.routes import Record
from fusewright.support import disk_cache
from fusewright.support.collector import no_full_collections
from fusewright.support.debug import Debug
from fusewright.support.locks import IMPORTING
from fusewright.support.threads import map_on_threads, meanwhile

if TYPE_CHECKING:
    from fusewright.onnx.running.compiling import CompilingProgram

_MOST_ROUTES = 4096
_WORTH_A_THREAD = 1 << 20


class Records:
    """Those of one model, on this processor: one for each set of initializers that are fed."""

    def __init__(self, structure: str) -> None:
        self._structure, self._key = structure, ""
        self._depot = Depot()
        self._held: list[Array | None] = []
        self._own: dict[Stored, None] = {}

    @classmethod
    def of(cls, model: Model) -> Records | None:
        """None if the cache is off or too small, or if the user wants to see the compiler at work."""
        if not disk_cache.has_room_for(model.blobs.size) or Debug.from_environment().prints:
            return None
        if (structure := model.hash_of_structure()) is None:
            return None
        return cls(f"{structure} {onnx.__version__} {onnx_ir.__version__} {machine.identity(target.host())}")

    def open(self, model: Model, build: Callable[[], object]) -> None:
        """Builds the program unless records can stand in for it.

        A model of a new structure has none, so its weights are hashed on a spare core meanwhile.
        """

        def find_key(threads: int) -> None:
            self._key = self._key_of(model, threads)

        def find_key_if_it_can(threads: int) -> None:
            with suppress(Exception):  # this thread will meet it again
                find_key(threads)

        if disk_cache.get("structure", self._structure) is None:
            with meanwhile(find_key_if_it_can, [1] * (allowed_here() > 1)):
                build()
            if not self._key:
                find_key(thread_count())
        else:
            find_key(thread_count())
            if not self._stand_in_for(model):
                build()

    def _stand_in_for(self, model: Model) -> bool:
        """Whether its program can wait until a run needs it. It has been built before, so building reports no fault.

        The weights of its latest routes are read now, so that forked children share them. Its own are copied, since
        the user may change or remove the model meanwhile.
        """
        if (text := disk_cache.get("model", self._key)) is None:
            return False
        reads = [functools.partial(self._depot.read_one, each) for each in pickle.loads(text)]
        jobs: list[Callable[[], Any]] = [model.blobs.copy_aside, *reads]
        is_copied, *self._held = map_on_threads(operator.call, jobs, thread_count())
        return is_copied and all(each is not None for each in self._held)

    def require_unchanged(self, model: Model) -> None:
        """After its weights were read again. A file can change and keep its size and time."""
        if self._key_of(model, thread_count()) != self._key:
            raise ModelError("the model's file has changed since it was read, so its weights are gone: read it again")

    def recall(self, overridden: frozenset[str]) -> Program | None:
        with suppress(NotRecorded):
            if record := self._read(overridden):
                return recalled(record, self._depot)
        return None

    def writing_ahead(self, weights: Sequence[Array]) -> AbstractContextManager[None]:
        """Puts a spare core to use while the first run is compiled."""
        if allowed_here() == 1 or not disk_cache.has_room_for(sum(each.nbytes for each in weights)):
            return nullcontext()
        large = (x for x in weights if x.nbytes >= _WORTH_A_THREAD and is_compiled(x.dtype))
        return meanwhile(self._depot.write, sorted(large, key=lambda each: -each.nbytes))

    @no_full_collections()
    def keep(self, overridden: frozenset[str], program: CompilingProgram) -> None:
        """Adds what it has compiled since the last time to what any process has left."""
        with IMPORTING:
            from fusewright.onnx.running.recording import record_of

        unrecorded = program.shared.unrecorded
        news = [unrecorded.popleft() for _ in range(len(unrecorded))]
        if not news or not disk_cache.has_room_for(sum(each.nbytes for each in program.shared.weights.held)):
            return
        try:
            new = record_of(program, news, self._depot)
        except NotRecorded:
            return
        parcels = (*new.frames.values(), *(each for pair in new.routes.values() for each in pair if each))
        self._own |= dict.fromkeys(array for each in parcels for array in each.arrays)
        disk_cache.put("run", self._key_for(overridden), pickle.dumps(_merged(self._read(overridden), new)))
        disk_cache.put("model", self._key, pickle.dumps(list(self._own)))
        disk_cache.put("structure", self._structure, b"")

    def release(self) -> None:
        """Frees the weights that were read ahead."""
        self._held = []

    def _read(self, overridden: frozenset[str]) -> Record | None:
        return pickle.loads(text) if (text := disk_cache.get("run", self._key_for(overridden))) else None

    def _key_of(self, model: Model, threads: int) -> str:
        return f"{self._structure} {model.hash_of_weights(threads)}"

    def _key_for(self, overridden: frozenset[str]) -> str:
        return f"{self._key} {sorted(overridden)}"


def _merged(old: Record | None, new: Record) -> Record:
    if not old or old.numbering != new.numbering:
        return new
    routes = [*(each for each in old.routes.items() if each[0] not in new.routes), *new.routes.items()]
    return new._replace(routes=dict(routes[-_MOST_ROUTES:]))
