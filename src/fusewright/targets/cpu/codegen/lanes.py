"""LLVM IR for a loop whose iterations run in the lanes of vectors, as in SPMD: branches and inner loops become masks.

Uniform values stay scalar, and so do the branches on them. Code under a mask runs only if some lane is active.
When a guard fails in any lane, that vector's stores are undone, and scalar code goes on from its first iteration.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fusewright.kernel import terms
from fusewright.kernel.builder import BOOL, INT, POINTER, Value, in_memory, select
from fusewright.kernel.statements import (
    Access,
    Assign,
    Body,
    Goto,
    IfElse,
    LabelledBlock,
    LoadElement,
    NestLoop,
    Read,
    Register,
    Require,
    StoreElement,
    statements_in,
)
from fusewright.kernel.terms import Term
from fusewright.schedule.nests.dependence import can_be_undone, stores_before_guards
from fusewright.schedule.nests.divergence import Divergence
from fusewright.schedule.nests.fission import Fission, fission
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.ssa import type_text, typed
from fusewright.targets.cpu.codegen.statements import Failure, StatementWriter


def lane_count(loop: NestLoop, target: Processor) -> int:
    """Two vectors of doubles where there is a chain of dependent operations to hide, and otherwise one."""
    inside = list(statements_in(loop.body))
    sizes = {each.value.dtype.itemsize for each in inside if isinstance(each, Access)}
    is_wide = max(sizes, default=8) < 8 or any(isinstance(each, NestLoop) for each in inside)
    return target.vector_bits // (32 if is_wide else 64)


class LaneWriter(StatementWriter):
    """`values` has the first lane of whatever moves by a fixed step."""

    can_pause = False

    def __init__(self, outer: StatementWriter, loop: NestLoop, lanes: int, on_failure: Failure) -> None:
        super().__init__(outer.around, outer.values, on_failure)
        self._parts = fission(loop, loop.carriers) if loop.carriers else None
        loop = self._parts.parallel if self._parts else loop
        self.slots, self._loop, self._divergence = outer.slots, loop, Divergence(loop)
        self._lanes, self._has_masks = lanes, self.f.module.target.has_quick_masked_stores
        self._vectors: dict[Term, Value] = {}
        self._vector_slots: dict[Register | LabelledBlock, Value] = {}
        """A block's has the lanes that have jumped to its end."""
        self._mask_slot = self.f.variable(BOOL, self._lanes)
        self._when_idle: list[str] = []
        """Where to go once no lane is active."""
        may_retry = any(isinstance(each, Require) for each in statements_in(loop.body)) and can_be_undone(loop)
        self._retry = self.f.label("retry") if may_retry and not loop.is_elementwise else None
        stores = stores_before_guards(loop) if self._retry else []
        self._undo_log = {each: self.f.variable(BOOL, self._lanes) for each in stores}
        """The lanes in which each store has been made."""
        self._overwritten: list[tuple[StoreElement, tuple[Value, Value], tuple[Value, Value]]] = []
        """With its place and the old contents, each as a slot and a value of its type."""

    def run(self, start: Value, stop: Value) -> Value | None:
        """The first iteration that it leaves undone, unless it is sure to do them all."""
        f, loop, lanes = self.f, self._loop, self._lanes
        has_masks = self._has_masks and not self._parts and lanes <= lane_count(loop, f.module.target)
        rest, after = f.variable(INT), f.label("after")
        end = stop if has_masks else start + (select(stop > start, stop - start, 0) & -lanes)
        if loop.reduction:
            variable, _, identity = loop.reduction
            f.store(self._vector_slot(variable), f.spread(self.value(identity), lanes))
        with self.iterations(loop, start, end, lanes):
            f.store(rest, self.values[loop.counter])
            is_inside = f.lane_numbers(lanes) < stop - self.values[loop.counter]
            self._mask = is_inside if has_masks else self._all(True)
            for each in self._undo_log.values():
                f.store(each, self._all(False))
            self.body(loop.body)
            if self._parts:
                self._lane_by_lane(self._parts)
        f.store(rest, end)
        f.jump(after)
        if self._retry:
            f.begin(self._retry)
            self._undo()
            f.jump(after)
        f.begin(after)
        if loop.reduction:
            variable, op, _ = loop.reduction
            total = f.load(self._vector_slot(variable), variable.dtype, lanes)
            while half := total.lanes // 2:
                total = op.emit(f.shuffle(total, range(half)), f.shuffle(total, range(half, 2 * half)))
            f.store(self.slot(variable), op.emit(f.load(self.slot(variable), variable.dtype), total))
        return None if has_masks and not self._retry else f.load(rest)

    def _lane_by_lane(self, parts: Fission) -> None:
        f, counter = self.f, self._loop.counter
        outside = {term: value for term, value in self.values.items() if term.level < counter.level}
        passed = {
            term: f.load(self._vector_slot(each), each.dtype, self._lanes)
            if each in self._divergence.varying
            else f.load(self.slot(each), each.dtype)
            for term, each in parts.passed.items()
        }
        for lane in range(self._lanes):
            own = {term: f.extract(vector, lane) for term, vector in passed.items()}
            writer = StatementWriter(
                self.around, outside | own | {counter: self.values[counter] + lane}, self.on_failure
            )
            writer.slots = self.slots
            writer.body(parts.serial)

    def _undo(self) -> None:
        for store, place, old in reversed(self._overwritten):
            mask = self.f.load(self._undo_log[store], BOOL, self._lanes)
            where, data = (self.f.load(slot, like.dtype, like.lanes) for slot, like in (place, old))
            self._store(store, where, mask, data)

    @contextmanager
    def scope(self) -> Iterator[None]:
        known = len(self._vectors)
        with super().scope():
            yield
        while len(self._vectors) > known:
            self._vectors.popitem()

    # Masks and vectors

    @property
    def _mask(self) -> Value:
        return self.f.load(self._mask_slot, BOOL, self._lanes)

    @_mask.setter
    def _mask(self, mask: Value) -> None:
        self.f.store(self._mask_slot, mask)

    def _all(self, truth: bool) -> Value:
        return self.f.spread(self.f.constant(truth, BOOL), self._lanes)

    def _active_where(self, condition: Value) -> Value:
        return select(self._mask, condition, False)  # an idle lane may hold poison, which `and` would let through

    def _vector(self, term: Term) -> Value:
        """In one lane if it is uniform."""

        def is_known(each: Term) -> bool:
            return each in self._vectors or self._divergence.step(each) is not None

        for each in terms.walk([term], is_known):
            if each in self._vectors:
                continue
            if (step := self._divergence.step(each)) is None:
                self._vectors[each] = self.computed(each, [self._vectors[x] for x in each.operands])
            else:
                first = self.value(each)
                self._vectors[each] = first + self.f.lane_numbers(self._lanes) * step if step else first
        return self._vectors[term]

    def _spread(self, term: Term) -> Value:
        return self.f.spread(self._vector(term), self._lanes)

    def _vector_slot(self, holder: Register | LabelledBlock) -> Value:
        if holder not in self._vector_slots:
            dtype = holder.dtype if isinstance(holder, Register) else BOOL
            slot = self._vector_slots[holder] = self.f.variable(dtype, self._lanes)
            with self.f.prologue():
                self.f.store(slot, self.f.spread(self.f.constant(0, dtype), self._lanes))
        return self._vector_slots[holder]

    # Data

    def on_Read(self, read: Read) -> None:
        if read.variable not in self._divergence.varying:
            return super().on_Read(read)
        self._vectors[read.result] = self.f.load(self._vector_slot(read.variable), read.variable.dtype, self._lanes)
        return None

    def on_Assign(self, assign: Assign) -> None:
        variable, reduction = assign.variable, self._loop.reduction
        if variable not in self._divergence.varying:
            return super().on_Assign(assign)
        slot, value = self._vector_slot(variable), self._spread(assign.value)
        if assign in self._divergence.partial or (reduction and variable is reduction[0]):
            value = select(self._mask, value, self.f.load(slot, variable.dtype, self._lanes))
        return self.f.store(slot, value)

    def on_LoadElement(self, load: LoadElement) -> None:
        if self._divergence.is_uniform(load.value):
            return super().on_LoadElement(load)
        self._vectors[load.value] = self._load(load, self._place(load), self._mask_for(load)).cast(load.value.dtype)
        return None

    def on_StoreElement(self, store: StoreElement) -> None:
        f, place, mask = self.f, self._place(store), self._mask_for(store)
        value = self._spread(store.value).cast(in_memory(store.value.dtype))
        if store in self._undo_log:
            f.store(self._undo_log[store], mask)
            self._overwritten.append((store, self._kept(place), self._kept(self._load(store, place, mask))))
        if store in self._divergence.partial and mask.number:
            value = select(self._mask, value, self._load(store, place, mask))
        self._store(store, place, mask, value)

    def _kept(self, value: Value) -> tuple[Value, Value]:
        self.f.store(slot := self.f.variable(value.dtype, value.lanes), value)
        return slot, value

    def _mask_for(self, access: Access) -> Value:
        """Where masks are slow, an element that every lane has used is used by all again, and blended."""
        if self._has_masks or not self._direction(access):
            return self._mask
        element = terms.make("element", INT, access.memory.address, access.offset, *access.indices)
        if access not in self._divergence.partial:
            self._vectors[element] = self._all(True)
        return self._vectors.get(element, self._mask)

    def _direction(self, access: Access) -> int:
        """1 or -1 if neighbouring lanes use neighbouring elements, and otherwise 0."""
        step = self._divergence.step(access.offset) if self._divergence.is_uniform(access.memory.address) else None
        return {access.value.dtype.itemsize: 1, -access.value.dtype.itemsize: -1}.get(step or 0, 0)

    def _place(self, access: Access) -> Value:
        """The lowest address of neighbouring elements, or else the address in each lane."""
        f, direction = self.f, self._direction(access)
        if direction:
            return f.advance(self.address(access), min(direction, 0) * (self._lanes - 1), in_memory(access.value.dtype))
        base, offsets = self._vector(access.memory.address).bitcast(POINTER), self._spread(access.offset)
        return f.emit(POINTER, self._lanes, f"getelementptr i8, {typed(base)}, {typed(offsets)}")

    def _turned(self, access: Access, vector: Value) -> Value:
        """From the order of the lanes to that of memory, or back."""
        return self.f.shuffle(vector, range(self._lanes)[::-1]) if self._direction(access) < 0 else vector

    def _load(self, access: Access, place: Value, mask: Value) -> Value:
        f, dtype, lanes = self.f, in_memory(access.value.dtype), self._lanes
        zeros = f.spread(f.constant(0, dtype), lanes)
        name = f"load.{f.suffix(zeros)}.p0" if place.lanes == 1 else f"gather.{f.suffix(zeros)}.v{lanes}p0"
        arguments = place, f.constant(1, np.int32), self._turned(access, mask), zeros
        text = f.call_text(f"llvm.masked.{name}", type_text(dtype, lanes), arguments)
        return self._turned(access, f.emit(dtype, lanes, text))

    def _store(self, access: Access, place: Value, mask: Value, data: Value) -> None:
        f = self.f
        name = f"store.{f.suffix(data)}.p0" if place.lanes == 1 else f"scatter.{f.suffix(data)}.v{self._lanes}p0"
        arguments = self._turned(access, data), place, f.constant(1, np.int32), self._turned(access, mask)
        f.call_void(f"llvm.masked.{name}", *arguments)

    # Control

    def on_Require(self, guard: Require) -> None:
        if not self._retry:
            return super().on_Require(guard)
        return self.f.jump_if(self.fails(guard.condition), self._retry, rare=True)

    def fails(self, condition: Term) -> Value:
        if self._divergence.is_uniform(condition):
            return super().fails(condition)
        return self.f.any_lane(self._active_where(~self._vector(condition)))

    def body(self, body: Body) -> None:
        for each in body:
            super().body([each])
            inside = list(statements_in([each]))
            if any(isinstance(x, Goto) and x in self._divergence.partial and x.target not in inside for x in inside):
                self._skip_if_idle()

    def _skip_if_idle(self) -> None:
        self.f.jump_if(~self.f.any_lane(self._mask), self._when_idle[-1])

    @contextmanager
    def _skippable(self) -> Iterator[None]:
        self._when_idle.append(end := self.f.label("idle"))
        with self.scope():
            yield
        self.f.jump(self._when_idle.pop())
        self.f.begin(end)

    def on_IfElse(self, branch: IfElse) -> None:
        if self._divergence.is_uniform(branch.condition):
            return super().on_IfElse(branch)
        condition, remaining = self._vector(branch.condition), self._all(False)
        for body, mask in (
            (branch.then, self._active_where(condition)),
            (branch.otherwise, self._active_where(~condition)),
        ):
            self._mask = mask
            if all(isinstance(each, Assign | Goto) for each in body):  # cheaper than the test for skipping it
                super().body(body)
            else:
                with self._skippable():
                    self._skip_if_idle()
                    self.body(body)
            remaining |= self._mask
        self._mask = remaining
        return None

    def on_LabelledBlock(self, block: LabelledBlock) -> None:
        if block not in self._divergence.blocks:
            return super().on_LabelledBlock(block)
        waiting = self._vector_slot(block)
        self.f.store(waiting, self._all(False))
        with self._skippable():
            self.body(block.body)
        self._mask |= self.f.load(waiting, BOOL, self._lanes)
        return None

    def on_Goto(self, jump: Goto) -> None:
        if jump not in self._divergence.partial:
            return super().on_Goto(jump)
        waiting = self._vector_slot(jump.target)
        self.f.store(waiting, self.f.load(waiting, BOOL, self._lanes) | self._mask)
        self._mask = self._all(False)
        return None

    def on_NestLoop(self, loop: NestLoop) -> None:
        f = self.f
        if loop.count is None or self._divergence.is_uniform(loop.count):
            return self.in_order(loop, f.constant(0), self.value(loop.count) if loop.count else None)
        count, finished = self._vector(loop.count), f.variable(BOOL, self._lanes)
        f.store(finished, self._all(False))
        with self._skippable(), self.iterations(loop, f.constant(0), None, 1):
            goes_on = self.values[loop.counter] < count
            f.store(finished, f.load(finished, BOOL, self._lanes) | self._active_where(~goes_on))
            self._mask = self._active_where(goes_on)
            self._skip_if_idle()
            self.body(loop.body)
        self._mask = f.load(finished, BOOL, self._lanes)
        return None
