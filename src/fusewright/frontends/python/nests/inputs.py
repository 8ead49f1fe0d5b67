"""What a nest takes from outside: how each object is reached, what must be true of it, and what parameters it gives.

Sizes and numbers are parameters, so new values compile nothing. Only short axes are built in, until they change.
"""

from __future__ import annotations

import builtins
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusewright.frontends.numpy.handlers import unsupported
from fusewright.frontends.python.nests import lists, storage
from fusewright.frontends.python.nests.values import (
    NUMPY_KINDS,
    UNBOUND,
    ArrayView,
    BoundMethod,
    Host,
    Iterable,
    NumberList,
    Order,
    Scalar,
    Unsigned,
    integer,
    kind_of,
    literal,
    part_types,
)
from fusewright.frontends.python.nests.writer import LARGEST_COUNT, NestWriter
from fusewright.frontends.python.trace.known import is_constant
from fusewright.frontends.python.trace.values import Transparent
from fusewright.ir.types import Array, DType, may_write
from fusewright.kernel import terms
from fusewright.kernel.builder import INT
from fusewright.kernel.statements import Memory
from fusewright.kernel.terms import FLOAT, Term
from fusewright.symbolic.dims import SMALL_EXTENT

Getter: TypeAlias = Callable[[Any, Any], Any]
Path: TypeAlias = "tuple[Getter, Path, Hashable] | None"
"""How an object is reached from the frame's variables, which are None."""

_USUAL = 1 << 31  # the product of two smaller ints needs no check
_LONGEST_TUPLE = 64
_WITH_METHODS = (list, np.random.Generator, np.random.RandomState)


def entry(mapping: Mapping[Any, Any], key: Hashable) -> Any:
    return mapping.get(key, UNBOUND)


def attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, UNBOUND)


def global_(function: FunctionType, name: str) -> Any:
    return function.__globals__[name] if name in function.__globals__ else getattr(builtins, name, UNBOUND)


def in_closure(function: Any, place: int) -> Any:
    try:
        return function.__closure__[place].cell_contents
    except ValueError:
        return UNBOUND


class _Lookup(NamedTuple):
    get: Getter
    parent: int
    key: Hashable
    describe: Callable[[Any], Any]
    expected: Any


@dataclass
class NestSignature:
    """All that is kept of the inputs once the nest is captured. It refers to none of the call's objects."""

    steps: list[_Lookup] = field(default_factory=list)
    twins: list[tuple[int, int]] = field(default_factory=list)
    distinct: list[int] = field(default_factory=list)
    apart: list[tuple[int, int]] = field(default_factory=list)
    """The arrays that must not overlap."""
    sources: list[tuple[int, Callable[[Any], Any]]] = field(default_factory=list)
    """For each parameter: an object, and how to get it from that."""
    locks: list[int] = field(default_factory=list)
    sized: list[int] = field(default_factory=list)
    """The ints, arrays and lists, on which the amount of work may depend."""
    packed: list[int] = field(default_factory=list)
    """The lists that are turned into words for each run."""
    watched: list[int] = field(default_factory=list)
    """The globals, attributes and the like whose values it holds. Another thread or a signal's handler may set them."""
    constants: list[object] = field(default_factory=list)
    """Those that are told by their ids, which they keep while they are here."""

    def objects_in(self, variables: Mapping[str, object]) -> list[Any] | None:
        """None unless the nest serves this call."""
        objects: list[Any] = [variables]
        for get, parent, key, describe, expected in self.steps:
            found = get(objects[parent], key)
            if describe(found) != expected:
                return None
            objects.append(found)
        if len({id(objects[each]) for each in self.distinct}) < len(self.distinct):
            return None
        if any(objects[a] is not objects[b] for a, b in self.twins):
            return None
        return None if any(np.may_share_memory(objects[a], objects[b]) for a, b in self.apart) else objects

    def is_stale(self, objects: list[Any], lists_then: list[list[Any]]) -> bool:
        """Whether something that a running nest has read has changed. `lists_then` are earlier `short_lists`."""
        steps = ((self.steps[each - 1], objects[each]) for each in self.watched)
        has_changed = any(step.get(objects[step.parent], step.key) is not value for step, value in steps)
        return has_changed or self.short_lists(objects) != lists_then

    def short_lists(self, objects: list[Any]) -> list[list[Any]]:
        """Copies of the beginnings of the lists that are copied in, where a flag might be."""
        return [objects[each][:_LONGEST_TUPLE] for each in self.packed]

    def parameters(self, objects: list[Any]) -> list[Any]:
        return [get(objects[number]) for number, get in self.sources]

    def sizes(self, objects: list[Any]) -> list[int]:
        found = (objects[each] for each in self.sized)
        return [x.size if type(x) is np.ndarray else len(x) if type(x) in (list, range) else abs(int(x)) for x in found]


class NestInputs:
    def __init__(self, writer: NestWriter, variables: Mapping[str, object], extents: dict[Hashable, int]) -> None:
        """`extents` are those of short axes in earlier captures of the same loop."""
        self._writer, self._extents = writer, extents
        self.signature, self.terms = NestSignature(), list[Term]()
        self.frame = Host(0, variables)
        self.lists: list[tuple[NumberList, int | None]] = []
        """Each with the number of its packed words, if it is loaded."""
        self.objects: list[Any] = [variables]
        self._paths: list[Path] = [None]
        self._values: dict[Hashable, Any] = {}
        self._numbers: dict[Hashable, int] = {}
        self._by_id: dict[int, tuple[int, Any]] = {}
        self._memories: dict[int, Memory] = {}

    def fetch(self, get: Getter, parent: Host, key: Hashable) -> Any:
        """`get` must have no effects, and run none of the user's code."""
        if parent.number is None:
            return self.constant(get(parent.value, key))
        if (get, parent.number, key) not in self._values:
            host = self._step(get, parent, key)
            self._numbers[get, parent.number, key] = self.number_of(host)
            if parent.number and (host.value is None or kind_of(host.value)) and get(parent.value, key) is host.value:
                self.signature.watched.append(self.number_of(host))
            self._values[get, parent.number, key] = self._adopted(host)
        return self._values[get, parent.number, key]

    def number_at(self, get: Getter, parent: Host, key: Hashable) -> int:
        return self._numbers[get, parent.number, key]

    def _step(self, get: Getter, parent: Host, key: Hashable) -> Host:
        assert parent.number is not None
        host = Host(len(self.objects), get(parent.value, key))
        self.objects.append(host.value)
        self._paths.append((get, self._paths[parent.number], key))
        self.signature.steps.append(_Lookup(get, parent.number, key, type, type(host.value)))
        return host

    def _expect(self, host: Host, describe: Callable[[Any], Any]) -> None:
        place, steps = self.number_of(host) - 1, self.signature.steps
        steps[place] = steps[place]._replace(describe=describe, expected=describe(host.value))

    def constant(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.constant, value))
        return value if value is None or value is UNBOUND or type(value) is str else literal(value) or Host(None, value)

    @staticmethod
    def number_of(host: Host) -> int:
        assert host.number is not None
        return host.number

    def path_of(self, host: Host) -> Path:
        return self._paths[self.number_of(host)]

    def at(self, path: Path) -> Any:
        if path is None:
            return self.frame
        get, above, key = path
        return self.fetch(get, self.host_at(above), key)

    def host_at(self, path: Path) -> Host:
        """Whatever else it stands for."""
        self.at(path)
        if path is None:
            return self.frame
        found = path[0](self.host_at(path[1]).value, path[2])
        known = self._by_id.get(id(found))
        if known and isinstance(known[1], Host | NumberList):
            return known[1] if isinstance(known[1], Host) else known[1].host  # type: ignore[return-value]
        return Host(next(n for n, each in enumerate(self.objects) if each is found), found)

    def parameter(self, host: Host, get: Callable[[Any], Any], dtype: DType = INT, limit: int | None = None) -> Term:
        """With a limit, it is from zero to that. A negative limit is one on its magnitude."""
        bounds = None if limit is None else (min(limit, 0), abs(limit))
        term = terms.leaf(dtype, 0, bounds, int(get(host.value)) if dtype == INT else None)
        self.terms.append(term)
        self.signature.sources.append((self.number_of(host), get))
        return term

    def once(self, name: str, host: Host, get: Callable[[Any], Any]) -> Term:
        """An integer parameter, which is shared by all that ask for it by that name."""
        if (name, host) not in self._values:
            self._values[name, host] = self.parameter(host, get)
        return self._values[name, host]  # type: ignore[no-any-return]

    def finish(self) -> NestSignature:
        written = self._writer.written
        for (a, first), (b, second) in itertools.combinations(self._memories.items(), 2):
            if first.sources.isdisjoint(second.sources) and not written.isdisjoint(first.sources | second.sources):
                self.signature.apart.append((a, b))
        return self.signature

    # Each kind of object

    def _adopted(self, host: Host) -> Any:
        value, kind, number = host.value, type(host.value), self.number_of(host)
        if value is None or value is UNBOUND or value is ...:
            return value
        if kind is int or kind_of(value):
            return self._number(host)
        if kind is str:
            self._expect(host, lambda each: each if type(each) is str else None)
            return value
        if kind is range and max(map(abs, (value.start, value.stop, value.step))) < _USUAL:
            self._expect(host, lambda x: type(x) is range and max(map(abs, (x.start, x.stop, x.step))) < _USUAL)
            self.signature.sized.append(number)
            getters = len, operator.attrgetter("start"), operator.attrgetter("step")
            return Iterable(("range", *(integer(self.parameter(host, each, limit=-2 * _USUAL)) for each in getters)))
        if kind is tuple and len(value) <= _LONGEST_TUPLE:
            self._expect(host, lambda each: type(each) is tuple and len(each))
            return tuple(self.fetch(operator.getitem, host, place) for place in range(len(value)))
        if isinstance(value, Transparent):
            return self.fetch(attribute, host, "__wrapped__")
        if kind in (MethodType, BuiltinMethodType) and (kind is MethodType or type(value.__self__) in _WITH_METHODS):
            self._expect(host, lambda each: type(each) is kind and each.__name__)
            receiver = self.fetch(attribute, host, "__self__")
            is_ours = type(value.__self__) in _WITH_METHODS
            return BoundMethod(receiver, value.__name__, None if is_ours else self.fetch(attribute, host, "__func__"))
        if kind is not tuple and is_constant(value):
            self._expect(host, id)
            self.signature.constants.append(value)
            return self._by_id.setdefault(id(value), (number, host))[1]
        if known := self._by_id.get(id(value)):
            self.signature.twins.append((known[0], number))
            return known[1]
        self.signature.distinct.append(number)
        if kind is FunctionType:
            self._expect(host, lambda each: type(each) is FunctionType and id(each.__code__))
            self.signature.constants.append(value.__code__)
        made = self._array(host) if kind is np.ndarray else self._list(host) if kind is list else host
        self._by_id[id(value)] = number, made
        return made

    def _number(self, host: Host) -> Scalar | Host:
        kind = kind_of(host.value)
        if type(host.value) is int:
            self._expect(host, _class_of_int)
        if kind is None:
            return host
        dtypes = part_types(kind)
        if dtypes[0].kind == "f":
            getters = (lambda each: float(each.real)), (lambda each: float(each.imag))
            parts = (self.parameter(host, get, FLOAT).cast(dtype) for get, dtype in zip(getters, dtypes, strict=False))
            return Scalar(kind, tuple(parts))
        if kind is bool:  # a flag usually chooses between two algorithms
            self._expect(host, lambda each: each if type(each) is bool else None)
            return Scalar(bool, (terms.constant(host.value, bool),))
        self.signature.sized.append(self.number_of(host))
        get = _as_signed if kind is Unsigned or dtypes[0] == np.uint64 else int
        limit = {"natural": _USUAL, "negative": -_USUAL}.get(_class_of_int(host.value))
        return Scalar(kind, (self.parameter(host, get, limit=limit).cast(dtypes[0]),))

    def _array(self, host: Host) -> ArrayView | Host:
        array, number, path = host.value, self.number_of(host), self.path_of(host)
        short = [(x, n) for x, n in enumerate(array.shape) if n <= SMALL_EXTENT]
        fixed = tuple(axis for axis, extent in short if self._extents.setdefault((path, axis), extent) == extent)
        self._expect(host, lambda each: type(each) is np.ndarray and _description(each, fixed))
        dtype, _, _, is_usual, layout, is_writeable = _description(array, fixed)
        order: Any = layout if isinstance(layout, str) else layout[0]
        if not (array.ndim and order and dtype.type in NUMPY_KINDS and dtype.isnative):
            return host
        self.signature.sized.append(number)
        limit = _USUAL if is_usual else LARGEST_COUNT
        shape = tuple(
            terms.constant(extent) if axis in fixed else self.parameter(host, _of("shape", axis), limit=limit)
            for axis, extent in enumerate(array.shape)
        )
        strides = storage.contiguous_strides(shape, dtype, order)
        if not isinstance(layout, str):
            strides = tuple(
                terms.constant(dtype.itemsize) if is_unit else self.parameter(host, _of("strides", axis))
                for axis, is_unit in enumerate(layout[1])
            )
        overlapping = (x.sources for n, x in self._memories.items() if np.may_share_memory(self.objects[n], array))
        address, sources = self.parameter(host, address_of), frozenset([number]).union(*overlapping)
        name = str(path[2]) if path and isinstance(path[2], str) else "an array"
        self._memories[number] = Memory(name, dtype, address, shape, strides, sources, terms.constant(-1 - number))
        return ArrayView.of(self._memories[number], order, is_writeable)

    def _list(self, host: Host) -> NumberList:
        def pack(format_: lists.Format) -> Term:
            packed = self._step(lambda items, _: format_.packed(items), host, None)
            if packed.value is None:
                raise unsupported("a list of such large ints")
            self.signature.packed.append(self.number_of(host))
            return self.parameter(packed, address_of)

        self.signature.sized.append(self.number_of(host))
        length = self.parameter(host, len, limit=LARGEST_COUNT >> 8)
        made = lists.adopted(self._writer, host, self.path_of(host), length, pack)
        self.lists.append((made, len(self.objects) - 1 if lists.is_loaded(self._writer, made.origin) else None))
        return made


def _of(name: str, axis: int) -> Callable[[Array], int]:
    return lambda array: getattr(array, name)[axis]


def address_of(array: Array) -> int:
    return array.ctypes.data


def _as_signed(number: Any) -> int:
    return (int(number) - terms.LEAST) % (1 << 64) + terms.LEAST


def _class_of_int(number: Any) -> Any:
    if type(number) is not int:
        return None
    return "natural" if 0 <= number <= _USUAL else "negative" if -_USUAL <= number < 0 else kind_of(number) or "huge"


def _description(array: Array, fixed: tuple[int, ...]) -> tuple[Any, ...]:
    """Its layout is its order if it is contiguous, and otherwise its order and which of its strides are one element."""
    shape, flags = array.shape, array.flags
    extents = [shape[axis] for axis in fixed if axis < len(shape)]
    layout: Any = "C" if flags.c_contiguous else "F" if flags.f_contiguous else None
    is_writeable = may_write(array)
    if layout is None:
        steps = [(abs(stride), extent) for stride, extent in zip(array.strides, shape, strict=True) if extent > 1]
        rising = sorted(steps)
        order: Order | None = "C" if steps == rising[::-1] else "F" if steps == rising else None
        layout = order, [each == array.itemsize for each in array.strides]
        reaches = itertools.accumulate((step * (extent - 1) for step, extent in rising), initial=array.itemsize)
        is_writeable = is_writeable and all(step >= reach for (step, _), reach in zip(rising, reaches, strict=False))
    return (
        array.dtype,
        len(shape),
        extents,
        array.size < _USUAL and max(shape, default=0) < _USUAL,
        layout,
        is_writeable,
    )
