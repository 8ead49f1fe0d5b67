"""From a tape to a graph, and the conditions under which other calls can use that graph."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.frontends.numpy.array import Symbolic, are_equal, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.dispatch import translate_call
from fusewright.frontends.numpy.handlers import NeedsValues, unsupported
from fusewright.frontends.numpy.indexing import Subscript
from fusewright.frontends.numpy.memory_order import MemoryOrders, Placement, own_order
from fusewright.frontends.numpy.traps import Watch
from fusewright.frontends.python.tape.columns import Columns
from fusewright.frontends.python.tape.forms import Datum
from fusewright.frontends.python.tape.rolling import Rolled, roll
from fusewright.frontends.python.tape.tape import Given, Tape, pick
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Input, Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.broadcasting import renamed
from fusewright.ops.loops import OpenLoop, throughout
from fusewright.ops.memory import Empty, Result, overwrite, update
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import View, view
from fusewright.support.dag import postorder
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.symbolic.sizes import Guard, Irregular, PredicateGuard, Sizes


@immutable
class Segment:
    """A tape that is to be run."""

    tape: Tape
    wanted: Sequence[int]
    """The values that outlive it. Each owns its memory."""
    scalars: Sequence[Any]
    spelled: Collection[complex]
    """The numbers in the source. They are built into the code; any other may be different in the next trace."""
    twins: Mapping[int, int]
    most_statements: int

    def is_built_in(self, place: int) -> bool:
        datum = self.tape.data[place]
        if isinstance(datum, np.floating):
            return float(str(datum)) in self.spelled
        return not isinstance(datum, Given | np.ndarray) and datum in self.spelled

    def example(self, place: int) -> Any:
        datum = self.tape.data[place]
        return self.scalars[datum.number] if type(datum) is Given else datum

    def key(self) -> Hashable:
        """Equal for segments that one translation can serve, if its guards hold."""
        built_in = [repr(datum) if self.is_built_in(place) else None for place, datum in enumerate(self.tape.data)]
        return self.tape.outline(), self.tape.device, tuple(self.wanted), tuple(built_in), tuple(self.twins.items())


def input_sizes(shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Axes are numbered through all inputs, in order."""
    return {f"n{number}": extent for number, extent in enumerate(extent for shape in shapes for extent in shape)}


@immutable(eq=False)
class Translation:
    graph: Graph
    """Its inputs are the tape's, and then the tables."""
    tables: tuple[Array, ...]
    """Each as the places in the tape's data that fill it."""
    values: Values
    """Of the symbols that are not the extents of inputs."""
    guards: tuple[Guard | PredicateGuard, ...]
    memory_orders: MemoryOrders
    results: tuple[tuple[int, int | None], ...]
    """For each wanted value its new array, and its row in that if it is one of many that a loop made."""
    device: int | None
    flag: int | None
    """If the tape has traps: the place of the new array that says whether NumPy might raise."""


def translate(segment: Segment) -> Translation:
    tape = segment.tape
    for exactly in (False, True):
        statements = roll(tape, segment.wanted, segment.twins, exactly, segment.most_statements)
        if not any(isinstance(each, Rolled) for each in statements):
            break
        # A turn is translated once for all, which fails where its sizes mean different things in different turns.
        with contextlib.suppress(Irregular, NeedsValues, ValueError, IndexError, TypeError):
            return _Translator(segment).translation(statements)
    if len(tape) > segment.most_statements:
        raise unsupported(f"a loop of more than {segment.most_statements:,} operations whose turns are not alike")
    try:
        return _Translator(segment).translation(range(len(tape)))
    except NeedsValues:  # a call was tried on arrays of its own, and not on the views that it really has
        raise unsupported("this use of a view") from None


class _KeptRow(NamedTuple):
    """Where a loop has kept a value from one of its turns."""

    table: Symbolic
    number: int
    like: Symbolic


class _Translator:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._tape = segment, segment.tape
        extents = input_sizes([each.shape for each in self._tape.inputs])
        self._given, self._sizes = extents.keys(), Sizes(extents)
        self._context = Context(
            self._sizes, [each.strides for each in self._tape.inputs], self._tape.device is not None
        )
        self._columns = Columns(self._context, segment.example, segment.is_built_in)
        self._distances = np.array(0)  # from an entry to its like in each turn of the loops around
        self._values: dict[int, Any] = {}
        self._rows: dict[int, _KeptRow] = {}
        self._origins: dict[Node, Origin] = {}
        self._watch = Watch() if self._tape.has_traps() else None

    def translation(self, statements: Sequence[int | Rolled]) -> Translation:
        context, inputs = self._context, self._take_inputs()
        written = sorted({-1 - self._segment.twins.get(owner, owner) for _, owner in self._tape.writes if owner < 0})
        context.visible = [self._values[-1 - place].storage for place in written]
        self._run(statements)

        arrays: dict[int, tuple[int, Symbolic]] = {}  # by id
        results = []
        for value in self._segment.wanted:
            array, row = (self._values[value], None) if value in self._values else self._rows[value][:2]
            results.append((arrays.setdefault(id(array), (len(arrays), array))[0], row))
        flag = None
        if self._watch:
            flag = len(arrays)
            arrays[id(self._watch)] = flag, new_array(context, self._watch.flag().tensor)
        outputs = (
            *(each.settled() for each in context.visible),
            *(each.tensor.node for _, each in arrays.values()),
            *filter(None, [context.token]),
        )
        graph = Graph((*inputs, *self._columns.tables), outputs, tuple(written), self._origins)
        return Translation(
            throughout(graph.substitute(self._sizes.solved), _without_renamings) if self._sizes.solved else graph,
            tuple(self._columns.tables.values()),
            {name: value for name, value in self._sizes.values.items() if name not in self._given},
            tuple(self._sizes.guards),
            MemoryOrders([each.placement for _, each in arrays.values()], context.questions),
            tuple(results),
            self._tape.device,
            flag,
        )

    def _take_inputs(self) -> list[Node]:
        symbols, inputs = map(dims.symbol, self._given), []
        for place, each in enumerate(self._tape.inputs):
            inputs.append(
                node := Node(Input(f"array{place}", TensorType(each.dtype, tuple(next(symbols) for _ in each.shape))))
            )
            array = new_array(
                self._context, Tensor(node), Placement(node.shape, "argument", argument=place), as_scalar=each.is_scalar
            )
            array.storage.anchor, self._values[-1 - place] = node, array
        for twin, original in self._segment.twins.items():
            self._values[twin] = self._values[original]
        return inputs

    def _run(self, statements: Sequence[int | Rolled]) -> None:
        for each in statements:
            self._loop(each) if isinstance(each, Rolled) else self._entry(each)

    def _value(self, position: int) -> Any:
        if position not in self._values:
            table, row, like = self._rows[position]
            self._values[position] = self._like(
                like, view(table.tensor, IndexMap(like.shape, (row, *positions(like.shape))))
            )
        return self._values[position]

    def _like(self, array: Symbolic, tensor: Tensor) -> Symbolic:
        return new_array(self._context, tensor, array.placement, as_scalar=array.is_scalar)

    def _entry(self, position: int) -> None:
        template = self._tape.steps[position].form.template
        arrays = [self._value(each) for each in self._tape.operands[position]]
        steps = list(map(self._tape.steps.__getitem__, np.ravel(position + self._distances).tolist()))
        sizes, data = (
            _by_turn([getattr(step, name) for step in steps], self._distances.shape) for name in ("sizes", "data")
        )
        sizes = self._columns.sizes(sizes, may_pair=type(template.function) is Subscript)
        data = list(map(self._columns.datum, (slot for slot in template.slots if type(slot) is Datum), data))
        arguments, keywords = template.filled(arrays, sizes, data)
        if template.function is pick:
            result = pick(*arguments)
        elif self._watch:
            self._context.traps = frozenset().union(*(step.traps for step in steps))
            result = self._watch.translate(self._context, template.function, arguments, keywords, template.by_library)
        else:
            result = translate_call(self._context, template.function, arguments, keywords, template.by_library)
        self._values[position] = result
        made = [each.storage.tensor.node for each in (result, *arrays) if isinstance(each, Symbolic)]
        origin = Origin(self._tape.steps[position].site.line)
        for node in postorder(
            filter(None, [*made, self._context.token]), lambda x: () if x in self._origins else x.inputs
        ):
            self._origins.setdefault(node, origin)

    def _loop(self, rolled: Rolled) -> None:
        context, (start, period, turns) = self._context, rolled[:3]
        loop = OpenLoop(self._sizes.symbol_for(turns), self._sizes.induction_variable(turns, self._distances.ndim))
        can_fail = self._tape.can_fail(start, start + period)
        storages = [*(self._value(each).storage for each in rolled.written), *(context.visible if can_fail else ())]
        storages += [self._watch.flag()] if self._watch else []
        was_anchored = {storage: storage.anchor is not None for storage in storages}
        firsts = {offset: (self._value(value), self._value(value).tensor) for offset, value in rolled.carried.items()}
        for storage in was_anchored:
            storage.anchor = loop.carry(storage.settled())
            storage.tensor = Tensor(storage.anchor)
        for offset, (array, tensor) in firsts.items():
            self._values[start + offset] = current = self._like(array, Tensor(loop.carry(tensor.node)))
            current.storage.anchor = current.tensor.node
        outer_token = context.token
        context.token = loop.wait_for(outer_token) if can_fail else None

        outside, self._distances = self._distances, np.add.outer(period * np.arange(-1, turns - 1), self._distances)
        self._columns.loops.insert(0, loop)
        self._run(rolled.body)
        self._columns.loops.pop(0)
        self._distances = outside
        if self._watch:
            self._watch.flag()  # takes in the turn's tests

        following = {offset: self._value(start + period + offset) for offset in (*rolled.carried, *rolled.kept)}
        if any(loop.varying & dims.symbols(*each.shape) for each in following.values()):
            raise Irregular
        endings = [storage.settled() for storage in was_anchored]
        endings += [self._ending(self._values[start + offset], following[offset]) for offset in rolled.carried]
        kept: dict[Hashable, list[int]] = defaultdict(list)  # several of Python's turns may be one of ours
        for offset in rolled.kept:
            kept[self._tape.steps[start + offset].site, following[offset].tensor.node.type].append(offset)
        endings += [_rows_written(loop, [following[offset] for offset in offsets]) for offsets in kept.values()]
        node = loop.close(endings, context.token, self._origins)
        self._origins[node] = Origin(self._tape.steps[start].site.line)
        context.token = node if can_fail else outer_token

        results = (Tensor(Node(Result(place), node)) for place in range(len(endings)))
        for position in [each for each in self._values if each >= start]:
            del self._values[position]
        self._rows = {position: row for position, row in self._rows.items() if position < start}
        for storage, is_anchored in was_anchored.items():
            storage.tensor = next(results)
            storage.anchor = storage.tensor.node if is_anchored else None
        for offset in rolled.carried:
            self._values[start + (turns - 1) * period + offset] = self._like(following[offset], next(results))
        for offsets, table in zip(kept.values(), results, strict=True):
            sources = Placement(table.shape[:1], "C"), following[offsets[0]].placement
            array = new_array(context, table, Placement(table.shape, "nested", sources, axes=(0,)))
            made = (start + turn * period + offset for turn in range(turns) for offset in offsets)
            self._rows |= {at: _KeptRow(array, row, following[(at - start) % period]) for row, at in enumerate(made)}

    def _ending(self, current: Symbolic, following: Symbolic) -> Node:
        """What the next turn starts from must be of the same shape and memory order as what this one did."""
        if not are_equal(self._sizes, following.shape, current.shape):
            raise Irregular
        for each in (current, following):
            self._context.ask(own_order, each.placement)
        assert current.storage.anchor
        return overwrite(current.storage.anchor, renamed(following.tensor, current.shape).node)


def _rows_written(loop: OpenLoop, arrays: list[Symbolic]) -> Node:
    shape = arrays[0].shape
    table = Tensor(loop.carry(Node(Empty(TensorType(arrays[0].dtype, (loop.trip_count * len(arrays), *shape))))))
    for place, array in enumerate(arrays):
        row = dims.symbol(loop.counter) * len(arrays) + place
        table = update(table, IndexMap(shape, (row, *positions(shape))), array.tensor)
    return table.node


def _by_turn(rows: list[tuple[int, ...]], turns: tuple[int, ...]) -> list[Any]:
    return [column.reshape(turns) for column in np.array(rows, int).T]


def _without_renamings(graph: Graph) -> Graph:
    """Drop the views that only said two extents were equal, now that those are one symbol."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return inputs[0] if isinstance(node.op, View) and node.op.index_map.is_identity(inputs[0].shape) else None

    return graph.rebuild(visit)
