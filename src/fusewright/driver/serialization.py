"""Executables as bytes, for the disk cache.

An executable is kept as two pickles. Its *header* has what its front end needs to measure a call, and all guards. Its
*program* is read only once a call passes those. Neither has graphs or loop nests, so both are small. Large arrays are
*blobs*, which are entries of their own, named by their hashes. So is machine code, which is the target's business.

Pickle is safe here: the cache holds machine code too, so it already gives back only what this user wrote, with this
same fusewright, and intact.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.ir.node import LARGEST_CONSTANT_COMPARED
from fusewright.ir.types import Array, DType, is_compiled
from fusewright.support import disk_cache
from fusewright.support.alignment import aligned_array
from fusewright.support.bounded import BoundedDict
from fusewright.support.disk_cache import NotCached
from fusewright.support.interpreter import no_full_collections
from fusewright.support.threads import allowed_here, map_on_threads

if TYPE_CHECKING:
    from fusewright.driver.pipeline import Planned
    from fusewright.targets.sizing.guards import GuardSet
    from fusewright.targets.target import Program

Reducers: TypeAlias = Mapping[type, Callable[[Any], Any]]
"""Entries for a pickler's `dispatch_table`."""

_MOST_ARRAYS = 1 << 14


class BlobRef(NamedTuple):
    hash: str
    dtype: str
    shape: tuple[int, ...]


class Serialized(NamedTuple):
    pickled: bytes
    blobs: tuple[BlobRef, ...]


class SerializedExecutable(NamedTuple):
    header: Serialized
    program: Serialized | None
    """None if there is nothing to launch."""


class BlobStore:
    """Serializes and deserializes for one model. Objects that have an array or a program in common share it."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[BlobRef, Array] = weakref.WeakValueDictionary()
        self._hashes: BoundedDict[int, tuple[weakref.ref[Array], str]] = BoundedDict(_MOST_ARRAYS)
        self._written: weakref.WeakKeyDictionary[Planned, Serialized] = weakref.WeakKeyDictionary()
        self._read: weakref.WeakValueDictionary[Serialized, Program] = weakref.WeakValueDictionary()

    def serialize_executable(self, traced: object, planned: Planned | None, reducers: Reducers) -> SerializedExecutable:
        """With one of its plans. `traced` is what its front end will need to make it again."""
        if planned and planned not in self._written:
            self._written[planned] = self.serialize(planned.program(), {})
        header = self.serialize((traced, planned and planned.guards), reducers)
        return SerializedExecutable(header, self._written[planned] if planned else None)

    def deserialize_executable(self, serialized: SerializedExecutable) -> tuple[Any, StoredPlan | None]:
        """What the front end gave, and the plan."""
        traced, guards = self.deserialize(serialized.header)
        return traced, serialized.program and StoredPlan(guards, serialized.program, self)

    @no_full_collections()
    def deserialize_program(self, serialized: Serialized) -> Program:
        return self._read.get(serialized) or self._read.setdefault(serialized, self.deserialize(serialized))

    def serialize(self, contents: object, reducers: Reducers) -> Serialized:
        """Writes the blobs that the disk lacks. Raises `NotCached` if something cannot be kept."""
        blobs: list[Array] = []

        def reduce_array(array: Array) -> tuple[Any, ...]:
            if not is_compiled(array.dtype):
                return _read_only, (array.__reduce__(),)
            if not array.flags.c_contiguous:
                raise NotCached
            if array.nbytes <= LARGEST_CONSTANT_COMPARED:
                return _small_array, (array.tobytes(), array.dtype, array.shape)
            blobs.append(array)
            return _blob, (len(blobs) - 1,)

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {**copyreg.dispatch_table, **reducers, np.ndarray: reduce_array}
        try:
            pickler.dump(contents)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise NotCached from error
        return Serialized(stream.getvalue(), self._write_all(blobs))

    def deserialize(self, serialized: Serialized) -> Any:
        """Raises `NotCached` if a blob or some machine code is gone."""
        found = {each: self._arrays.get(each) for each in serialized.blobs}
        missing = [each for each, array in found.items() if array is None]
        found |= zip(missing, map_on_threads(self.read, missing, allowed_here()), strict=True)
        return _Unpickler(serialized.pickled, _all_of([found[each] for each in serialized.blobs])).load()

    def write(self, array: Array) -> None:
        if not self._known_hash(array) and (name := disk_cache.put_by_hash("weights", _bytes_of(array))):
            self._hashes.put(id(array), (weakref.ref(array), name))

    def read(self, blob: BlobRef) -> Array | None:
        """For as long as the caller holds the array, deserializing does not read it again."""
        array = aligned_array(blob.shape, np.dtype(blob.dtype))
        if not disk_cache.get_by_hash("weights", blob.hash, _bytes_of(array)):
            return None
        array.flags.writeable = False
        return self._arrays.setdefault(blob, array)

    def _write_all(self, arrays: Sequence[Array]) -> tuple[BlobRef, ...]:
        if not disk_cache.has_room_for(sum(each.nbytes for each in arrays)):
            raise NotCached
        map_on_threads(self.write, [each for each in arrays if not self._known_hash(each)], allowed_here())
        names = _all_of([self._known_hash(each) for each in arrays])
        return tuple(BlobRef(name, x.dtype.str, x.shape) for name, x in zip(names, arrays, strict=True))

    def _known_hash(self, array: Array) -> str | None:
        known = self._hashes.get(id(array))
        return known[1] if known and known[0]() is array else None


class StoredPlan:
    """What is left of a plan on disk: its guards, and its program."""

    def __init__(self, guards: GuardSet, program: Serialized, store: BlobStore) -> None:
        self.guards, self._serialized, self._store = guards, program, store
        self._program: Program | None = None

    def program(self) -> Program:
        self._program = self._program or self._store.deserialize_program(self._serialized)
        return self._program


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, blobs: Sequence[Array]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._blobs = blobs

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return self._blobs.__getitem__ if found is _blob else found


def _blob(number: int) -> Array:
    """Only a name in a pickle. A persistent id would do, at the price of a call for every object."""
    raise NotCached


def _small_array(data: bytes, dtype: DType, shape: tuple[int, ...]) -> Array:
    array = aligned_array(shape, dtype)
    _bytes_of(array)[:] = data
    array.flags.writeable = False
    return array


def _read_only(reduced: tuple[Any, ...]) -> Array:
    """Unpickle an array as read-only, or a run might hand the caller a constant to write to."""
    make, arguments, state = reduced
    array: Array = make(*arguments)
    array.__setstate__(state)
    array.flags.writeable = False
    return array


def _all_of(found: list[Any]) -> list[Any]:
    if any(each is None for each in found):
        raise NotCached
    return found


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
