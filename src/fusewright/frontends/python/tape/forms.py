"""What a call gives and changes, for operands of a given geometry. It is found once, by translating the call alone."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.numpy.array import Symbolic, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.dispatch import translate_call
from fusewright.frontends.numpy.handlers import NeedsValues
from fusewright.frontends.numpy.indexing import GIVEN, Subscript
from fusewright.frontends.numpy.library import DATA_DEPENDENT, is_library_routine
from fusewright.frontends.numpy.memory_order import Placement
from fusewright.frontends.numpy.operands import RuntimeNumber
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, DType, TensorType, may_write
from fusewright.layouts.strides import order_by_stride
from fusewright.ops.tensor import Tensor
from fusewright.support import devices
from fusewright.support.bounded import BoundedDict
from fusewright.support.records import immutable
from fusewright.support.tree import Outline, flatten, unflatten
from fusewright.symbolic.sizes import Sizes

_MOST_REMEMBERED = 20_000


class Geometry(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writeable: bool = True
    is_scalar: bool = False

    @classmethod
    def of(cls, array: Array) -> Geometry:
        return cls(array.dtype, array.shape, array.strides, may_write(array))


# A call's key has one of these for each leaf of its arguments, or else the `Geometry` of a traced array.
class VaryingSize(int):
    """An int that may differ from one turn of a loop to the next."""

    __slots__ = ()


class Datum(NamedTuple):
    """A number, or an array that is not traced, whose value is kept beside the tape."""

    kind: type
    detail: Any  # an array's geometry, or as much of an int as decides which dtypes can hold it


class Setting(NamedTuple):
    kind: type
    value: Any
    text: str = ""  # tells 0.0 from -0.0


@immutable(eq=False)
class Template:
    """A call, with holes for its traced arrays, its sizes and its data."""

    function: Any
    outline: Outline
    """Of the arguments and keywords. None if there are only plain positional arguments."""
    slots: tuple[type | Datum | Setting, ...]
    by_library: bool = False

    def filled(self, arrays: Iterable[Any], sizes: Iterable[Any], data: Iterable[Any]) -> tuple[Any, dict[str, Any]]:
        sources: dict[Any, Any] = {Geometry: iter(arrays), VaryingSize: iter(sizes), Datum: iter(data)}
        leaves = [
            x.value if type(x) is Setting else next(sources[Datum if type(x) is Datum else x]) for x in self.slots
        ]
        return unflatten(self.outline, iter(leaves)) if self.outline else (leaves, {})

    def view_of(self, array: Array, sizes: Iterable[int]) -> Array:
        arguments, keywords = self.filled([array], sizes, [])
        return devices.call(devices.is_on_gpu(array), self.function, arguments, keywords)  # type: ignore[no-any-return]


class CallResult(NamedTuple):
    geometry: Geometry
    leaf: int | None = None
    """The argument that it is, or is a view of."""
    is_view: bool = False


@dataclass(eq=False)
class Form:
    """A template, with the geometry of its operands and results."""

    template: Template
    operands: tuple[Geometry, ...]
    outline: Outline
    outcomes: tuple[CallResult, ...]
    written: tuple[int, ...] = ()
    """Among the leaves."""
    can_fail: bool = False
    choices: Hashable = ()
    """How its sizes were read: which count from the end, and which were cut short."""
    elements: int = 0

    def __post_init__(self) -> None:
        only = self.outcomes[0] if self.outline is None and self.outcomes else None
        self.viewed = only.leaf if only and only.is_view else None
        self.made = only.geometry if only and (only.is_view or only.leaf is None) else None
        """The geometry of its result, if that is one array that it was not given."""

    def traits(self, exactly: bool) -> Hashable:
        """What must stay the same for calls to be turns of one loop."""
        shown = (*self.operands, *(each.geometry for each in self.outcomes))
        return self.template, self.choices, *(shown if exactly else map(_kind_of, shown))


@functools.lru_cache(maxsize=4096)
def _kind_of(geometry: Geometry) -> Hashable:
    dtype, shape, strides, _, is_scalar = geometry
    return dtype, tuple(min(extent, 2) for extent in shape), order_by_stride(strides, shape), is_scalar


FORMS: BoundedDict[tuple[Any, ...], Form] = BoundedDict(_MOST_REMEMBERED)
"""By whether CuPy is the library, and by the function, the outline, and a key for each leaf."""
_templates: BoundedDict[Any, Template] = BoundedDict(_MOST_REMEMBERED)


def find_form(key: tuple[Any, ...], data: Sequence[Any], on_gpu: bool, tries_libraries: bool = True) -> Form:
    """Raises what NumPy would, `NeedsValues` or `UnsupportedError`."""
    function = key[0]
    try:
        form = _probe(key, data, on_gpu, by_library=False)
    except UnsupportedError:
        if function in DATA_DEPENDENT:
            raise NeedsValues from None
        if not (tries_libraries and is_library_routine(function)):
            raise
        form = _probe(key, data, on_gpu, by_library=True)
    return FORMS.put((on_gpu, key), form)


def _template(key: tuple[Any, ...], by_library: bool = False) -> Template:
    parts = key[0], key[1], tuple([type(x) if type(x) in (Geometry, VaryingSize) else x for x in key[2:]]), by_library
    return _templates.get(parts) or _templates.put(parts, Template(*parts))


def _probe(key: tuple[Any, ...], data: Sequence[Any], on_gpu: bool, by_library: bool) -> Form:
    context, template, examples = Context(Sizes({}), (), on_gpu), _template(key, by_library), iter(data)
    leaves = [
        _stand_in(context, place, leaf, next(examples) if type(leaf) is Datum else None)
        for place, leaf in enumerate(key[2:])
    ]
    arguments, keywords = unflatten(key[1], iter(leaves)) if key[1] else (leaves, {})
    result, results = translate_call(context, key[0], arguments, keywords, by_library), []  # type: ignore[var-annotated]
    outline = None if result is None else flatten(result, results)
    places = {leaf.storage: place for place, leaf in enumerate(leaves) if isinstance(leaf, Symbolic)}

    def outcome(x: Symbolic) -> CallResult:
        place, strides = places.get(x.storage), context.strides.of(x.placement)
        geometry = Geometry(x.dtype, x.dummy().shape, strides, x.is_writeable, x.is_scalar)
        return CallResult(geometry, place, place is not None and x is not leaves[place])

    outcomes, operands = tuple(map(outcome, results)), tuple(x for x in key[2:] if type(x) is Geometry)
    written = tuple(place for storage, place in places.items() if storage.is_written)
    signs = tuple(x < 0 for x in key[2:] if type(x) is VaryingSize)
    is_free = len(outcomes) == 1 and outcomes[0].leaf is not None and not written
    elements = (
        0 if is_free else max(np.prod(x.shape, dtype=float) for x in (*operands, *(y.geometry for y in outcomes)))
    )
    return Form(template, operands, outline, outcomes, written, context.token is not None, signs, int(elements))


def _stand_in(context: Context, place: int, leaf: Any, example: Any) -> Any:
    if type(leaf) in (VaryingSize, Setting):
        return int(leaf) if type(leaf) is VaryingSize else leaf.value
    if type(leaf) is Datum and leaf.kind is not np.ndarray:
        return RuntimeNumber(Tensor(Node(Input(str(place), TensorType(np.asarray(example).dtype, ())))), example)
    dtype, shape, strides, is_writeable, is_scalar = leaf.detail if type(leaf) is Datum else leaf
    tensor = Tensor(Node(Input(str(place), TensorType(dtype, shape))))
    array = new_array(context, tensor, Placement(shape, "known", strides=strides), as_scalar=is_scalar)
    return replace(array, is_writeable=is_writeable)


def basic_subscript(subscript: Subscript, source: Geometry, given: Sequence[int]) -> Form | None:
    """A slice that moves with a counter is new in every turn, so this is worth doing by plain arithmetic."""
    if source.is_scalar or (entries := subscript.for_rank(len(source.shape))) is None:
        return None
    choices: list[Any] = []
    shape, strides, axis, take = [], [], -1, iter(given).__next__
    for entry in entries:
        if entry is None:
            shape.append(1)
            strides.append(0)
            continue
        extent = source.shape[axis := axis + 1]
        if entry is GIVEN:
            if not -extent <= (at := take()) < extent:
                return None
            choices.append(at < 0)
            continue
        start, stop = take() if entry[0] else None, take() if entry[1] else None
        for bound in (start, stop):
            choices.append(bound is not None and (bound < 0, bound < -extent, bound < extent, bound > extent))
        shape.append(len(range(extent)[start : stop : entry[2]]))
        strides.append(source.strides[axis] * (entry[2] or 1))
    return _subscript_form(subscript, source, tuple(shape), tuple(strides), tuple(choices), len(given))


@functools.lru_cache(maxsize=4096)
def _subscript_form(
    subscript: Subscript,
    source: Geometry,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    choices: Hashable,
    count: int,
) -> Form:
    is_element = not shape and ... not in subscript.entries
    geometry = Geometry(source.dtype, shape, strides, source.is_writeable or is_element, is_element)
    outcome = CallResult(geometry) if is_element else CallResult(geometry, 0, is_view=True)
    template = _template((subscript, None, source, *[VaryingSize()] * count))
    return Form(template, (source,), None, (outcome,), choices=choices, elements=int(is_element))
