"""Writes the steps that build a segment's values again, from the arrays and scalars of a later call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from types import MethodType
from typing import Any

from fusewright.frontends.numpy.indexing import Subscript
from fusewright.frontends.python.trace.known import is_constant
from fusewright.frontends.python.trace.prologue import HostScalar, HostValue
from fusewright.frontends.python.trace.traced import State, TracedArray, TracedScalar
from fusewright.frontends.python.trace.values import Bound, Deferred, Member, NewObject
from fusewright.frontends.python.trace.wrapped import Wrapped
from fusewright.support.guard_program import GuardProgram, Slot

_DEEPEST = 32


class CannotBuild(Exception):
    """Only Python can make this value: an iterator, a function, or an array whose length depends on data."""


class OutputBuilder:
    """What is one object in the recording is one object in every call, and a view is a view of the real array."""

    def __init__(
        self, program: GuardProgram, origins: Mapping[int, tuple[object, HostValue]], on_host: bool = False
    ) -> None:
        self._program, self._origins, self._on_host = program, origins, on_host
        self.wanted: dict[State, Slot] = {}
        """What the tape must compute, each with the slot in which the launch is to leave it."""
        self.cost = 0
        """In nanoseconds, of the results that are slow to make."""
        self._built: dict[int, tuple[object, object]] = {}  # with the value, so that its id stays its own

    def build(self, value: Any, depth: int = 0) -> object:
        """A slot, or the value itself if it is a constant."""
        if id(value) not in self._built:
            if depth > _DEEPEST:
                raise CannotBuild
            self._built[id(value)] = self._new(value, depth + 1), value
        return self._built[id(value)][0]

    def _new(self, value: Any, depth: int) -> object:
        program, kind = self._program, type(value)
        build = functools.partial(self.build, depth=depth)
        if id(value) in self._origins:
            return self._origins[id(value)][1].slot
        if kind is HostValue or kind is HostScalar:
            return value.slot
        is_computed = kind in (TracedArray, TracedScalar) and (value._state.owner or value._state).host is None
        if is_computed and value._keeper.device_of(value) != value._keeper.device:
            raise CannotBuild  # a launch leaves its results on its own device
        if kind is TracedArray:
            return self.build(value._state)
        if kind is TracedScalar:
            array = self.build(value._state)
            return program.call(operator.getitem, array, ()) if value._keeper.device is None else array
        if kind is State:
            return self._array(value)
        if issubclass(kind, Wrapped):
            self.cost += value.cost
            return program.call(value.recipe[0], *map(build, value.recipe[1:]))
        if is_constant(value):
            return value
        if issubclass(kind, tuple | list | set):
            items = program.pack(list(map(build, value)))
            return items if kind is tuple else program.call(getattr(kind, "_make", kind), items)
        if kind is dict:
            return program.call(dict, program.pack([program.pack([build(k), build(v)]) for k, v in value.items()]))
        if kind is slice:
            return program.call(slice, build(value.start), build(value.stop), build(value.step))
        if kind is Bound:
            return program.call(MethodType, build(value.function), build(value.instance))
        if kind is Member:
            return program.call(getattr, build(value.owner), value.name)
        if issubclass(kind, Deferred):
            return program.call(value.function, *map(build, value.operands))
        if kind is NewObject:
            made = program.call(object.__new__, value.kind)
            for name, item in value.attributes.items():
                program.call(object.__setattr__, made, name, build(item))
            return made
        raise CannotBuild

    def _array(self, state: State) -> object:
        if state.parent and state.step:
            template, sizes = state.step.form.template, state.step.sizes
            parent = self.build(state.parent)
            if type(template.function) is Subscript:
                return self._program.call(operator.getitem, parent, template.function.key(sizes))
            arguments, keywords = template.filled([parent], sizes, [])
            if self._on_host and not keywords and arguments[0] is parent:
                return self._program.call(template.function, *arguments)
            return self._program.call(template.view_of, parent, sizes)
        return self.wanted.setdefault(state, Slot()) if state.host is None else state.host.slot
