"""What a nest hands back when it leaves: its variables as words, and how Python's objects are made from those."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Hashable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests import lists, storage
from fusewright.frontends.python.nests.continuation import ResumePoint
from fusewright.frontends.python.nests.inputs import NestInputs, address_of
from fusewright.frontends.python.nests.objects import Objects
from fusewright.frontends.python.nests.sequences import remaining
from fusewright.frontends.python.nests.values import (
    READ_ONLY,
    UNBOUND,
    ArrayView,
    BoundMethod,
    Cells,
    Host,
    Iterable,
    ListDisplay,
    NumberList,
    Order,
    Scalar,
    Union,
    Unsigned,
    is_complex,
    is_python,
    kind_of,
)
from fusewright.frontends.python.nests.writer import NestWriter
from fusewright.ir.types import Array, DType, may_write
from fusewright.kernel.builder import INT
from fusewright.kernel.statements import Memory, SideExit
from fusewright.kernel.terms import FLOAT, Term
from fusewright.support.records import immutable


class Ending(enum.Enum):
    BEFORE = "nothing has been done"
    RESUME = "Python must go on"
    DONE = "the loop has ended, or the function has returned"


class Rebuilding:
    """One run's results. Arrays in the nest's own buffers are copied out, and those that shared memory still do."""

    def __init__(self, words: Sequence[Any], buffers: Sequence[int], objects: Sequence[Any]) -> None:
        self.words, self.objects, self._buffers = words, objects, buffers
        self.shared: dict[Hashable, Any] = {}

    def array(self, dtype: DType, order: Order, geometry: Sequence[int]) -> Array:
        address, owner, is_whole, *rest = geometry
        shape, strides = tuple(rest[: len(rest) // 2]), tuple(rest[len(rest) // 2 :])
        if owner < 0:
            given = self.objects[-1 - owner]
            return given if is_whole else _window(given, address, dtype, shape, strides)
        start, capacity = self._buffers[2 * owner : 2 * owner + 2]
        if owner not in self.shared:
            whole = (dtype, shape, strides) if is_whole else (np.dtype(np.uint8), (capacity,), (1,))
            self.shared[owner] = _window(None, start, *whole).copy(order)
        copy: Array = self.shared[owner]
        return copy if is_whole else _window(copy, address_of(copy) + address - start, dtype, shape, strides)

    def rows(self, buffer: int, width: int) -> Array:
        """Of a list."""
        start = self._buffers[2 * buffer]
        return _window(None, start + 8, INT, (ctypes.c_int64.from_address(start).value, width), (8 * width, 8))


def _window(base: Array | None, address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    if base is not None and base.flags.forc and all(shape):  # so that it is the view's `.base`
        return np.ndarray(shape, dtype, base, address - address_of(base), strides)
    is_read_only = base is not None and not may_write(base)
    interface = {
        "data": (address, is_read_only),
        "typestr": dtype.str,
        "shape": shape,
        "strides": strides,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=base)).view(dtype)


Decoder: TypeAlias = Callable[[Rebuilding], Any]


@immutable
class Meaning:
    ending: Ending
    positions: Sequence[ResumePoint]
    wholes: Sequence[Decoder]
    """They make the arrays that own buffers, and write lists back, before anything refers to one."""
    variables: Sequence[tuple[int, Hashable, Decoder]]
    """By the depth of their frames."""
    effects: Sequence[Decoder]
    """The stores to objects."""

    def restore(self, results: Rebuilding) -> list[dict[Any, Any]]:
        """Make the stores, and give each frame's variables. It may be called again if it is interrupted."""
        frames: list[dict[Any, Any]] = [{} for _ in self.positions]
        for each in self.wholes:
            each(results)
        for depth, name, decode in self.variables:
            if (value := decode(results)) is not UNBOUND:
                frames[depth][name] = value
        for each in self.effects:
            each(results)
        return frames


def encoded_exit(
    writer: NestWriter, inputs: NestInputs, objects: Objects, ending: Ending, positions: list[ResumePoint]
) -> SideExit:
    encoder, variables, effects = _Encoder(writer), [], []
    for key, value in writer.variables.items():
        holder, name = key
        if type(holder) is int:
            variables.append((holder, name, encoder.encode(value)))
        elif key in objects.places:
            effects.append(
                encoder.store(
                    objects.places[key].set,
                    inputs.number_of(holder),
                    name,
                    value,
                    inputs.number_at(objects.places[key].get, holder, name),
                )
            )
    encoder.wholes += [
        encoder.write_back(each, packed) for each, packed in inputs.lists if lists.is_changed(writer, each.origin)
    ]
    return SideExit(tuple(encoder.words), Meaning(ending, positions, encoder.wholes, variables, effects))


class _Encoder:
    """Its decoders must hold no value of the capture, since those hold the call's own objects."""

    def __init__(self, writer: NestWriter) -> None:
        self._writer = writer
        self.words: dict[Term, int] = {}
        self.wholes: list[Decoder] = []
        self._cells: dict[Cells, Decoder] = {}
        self._is_chosen: list[tuple[int, int]] = []
        """The word and the value of the tag of each union that it is inside."""

    def _word(self, term: Term) -> int:
        return self.words.setdefault(term.cast(FLOAT if term.dtype.kind == "f" else INT), len(self.words))

    def store(self, set_: Callable[..., None], owner: int, name: str, value: Any, first: int) -> Decoder:
        """What is as it was, in the input numbered `first`, is not stored: another thread may have changed it."""
        decode = self.encode(value)

        def store(results: Rebuilding) -> None:
            made, old = decode(results), results.objects[first]
            if made is not old and not (kind_of(made) and type(made) is type(old) and repr(made) == repr(old)):
                set_(results.objects[owner], name, made)

        return store

    def write_back(self, items: NumberList, packed: int | None) -> Decoder:
        number, buffer = NestInputs.number_of(items.host), items.buffer.number  # type: ignore[arg-type]
        format_ = lists.format_of(self._writer, items.origin)

        def write(results: Rebuilding) -> None:
            if ("list", buffer) not in results.shared:
                old = None if packed is None else results.objects[packed]
                format_.update(results.objects[number], results.rows(buffer, format_.width), old)
                results.shared["list", buffer] = results.objects[number]

        return write

    def _list(self, items: NumberList) -> Decoder:
        place, format_ = self._word(items.buffer), lists.format_of(self._writer, items.origin)

        def decode(results: Rebuilding) -> Any:
            buffer = results.words[place]
            if ("list", buffer) not in results.shared:
                results.shared["list", buffer] = format_.unpacked(results.rows(buffer, format_.width))
            return results.shared["list", buffer]

        return decode

    def encode(self, value: Any) -> Decoder:
        match value:
            case Scalar():
                return self._number(value)
            case ArrayView(storage=Memory() as memory):
                return self._in_memory(value, memory)
            case ArrayView(storage=Cells() as cells):
                return self._in_cells(value, cells)
            case Union():
                return self._union(value)
            case tuple():
                members = list(map(self.encode, value))
                return lambda results: tuple([each(results) for each in members])
            case ListDisplay():
                items, key = self.encode(value.items), ("display", id(value))
                return lambda results: results.shared.setdefault(key, list(items(results)))
            case slice():
                parts = self.encode((value.start, value.stop, value.step))
                return lambda results: slice(*parts(results))
            case Iterable():
                description = self.encode(value.description)
                return lambda results: _iterable(description(results))
            case BoundMethod():
                receiver, name, function = (
                    self.encode(value.receiver),
                    value.name,
                    value.function and self.encode(value.function),
                )
                return lambda x: MethodType(function(x), receiver(x)) if function else getattr(receiver(x), name)
            case NumberList(host=Host(number=int(number))) | Host(number=int(number)):
                return lambda results: results.objects[number]
            case NumberList():
                return self._list(value)
        if not (isinstance(value, Host | str) or value is None or value is ... or value is UNBOUND):
            raise unsupported("an expression that is left half done by an effect (split it into statements)")
        constant = value.value if isinstance(value, Host) else value
        return lambda results: constant

    def _number(self, number: Scalar) -> Decoder:
        kind, places = number.kind, [self._word(each) for each in storage.settled(self._writer, number).parts]
        if is_complex(kind):
            return lambda results: kind(complex(results.words[places[0]], results.words[places[1]]))
        if kind is Unsigned or number.term.dtype == np.uint64:
            return lambda results: (int if is_python(kind) else kind)(results.words[places[0]] % (1 << 64))
        return lambda results: kind(results.words[places[0]])

    def _union(self, union: Union) -> Decoder:
        tag, options = self._word(union.tag), []
        for place, option in enumerate(union.options):
            self._is_chosen.append((tag, place))
            options.append(self.encode(option))
            self._is_chosen.pop()
        return lambda results: options[results.words[tag]](results)

    def _in_memory(self, view: ArrayView, memory: Memory) -> Decoder:
        places, dtype, order, tags = (
            list(map(self._word, view.geometry(memory))),
            view.dtype,
            view.order,
            [*self._is_chosen],
        )

        is_read_only = READ_ONLY in memory.sources

        def decode(results: Rebuilding) -> Array:
            array = results.array(dtype, order, [results.words[each] for each in places])
            if is_read_only:
                array.flags.writeable = False
            return array

        def if_whole(results: Rebuilding) -> None:
            if results.words[places[2]] and all(results.words[tag] == value for tag, value in tags):
                decode(results)

        self.wholes.append(if_whole)
        return decode

    def _in_cells(self, view: ArrayView, cells: Cells) -> Decoder:
        if cells not in self._cells:
            self._cells[cells] = self._contents(cells)
        whole, is_whole = self._cells[cells], self._word(view.is_whole)
        starts, shape, axes = list(map(self._word, view.starts)), list(map(self._word, view.shape)), view.axes

        def decode(results: Rebuilding) -> Any:
            array, words = whole(results), results.words
            if words[is_whole]:
                return array
            offset = sum(words[each] * stride for each, stride in zip(starts, array.strides, strict=True))
            strides = tuple(array.strides[axis] * step for axis, step in axes)
            return _window(array, address_of(array) + offset, array.dtype, tuple(words[x] for x in shape), strides)

        return decode

    def _contents(self, cells: Cells) -> Decoder:
        parts = [self._word(self._writer.read(each)) for element in cells.variables for each in element]
        origin, key = self._word(cells.origin), ("cells", id(cells))
        dtype, extents, order = cells.dtype, cells.extents, cells.order

        def decode(results: Rebuilding) -> Any:
            if (owner := results.words[origin]) < 0:
                return results.objects[-1 - owner]
            if key not in results.shared:
                flat = np.array([results.words[each] for each in parts], FLOAT if dtype.kind in "fc" else INT)
                flat = flat.view(np.complex128) if dtype.kind == "c" else flat
                results.shared[key] = flat.reshape(extents).astype(dtype, order)
            return results.shared[key]

        return decode


def _iterable(description: tuple[Any, ...]) -> Any:
    label, count, *parts = description
    return (
        range(parts[0], parts[0] + max(count, 0) * parts[1], parts[1])
        if label == "range"
        else remaining(description, 0)
    )
