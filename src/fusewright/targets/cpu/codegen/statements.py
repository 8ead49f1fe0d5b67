"""LLVM IR for the statements of a loop nest, one iteration at a time.

Variables are stack slots, and guards are branches to cold blocks. LLVM's own passes make good code of that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from fusewright.kernel import terms
from fusewright.kernel.builder import BOOL, BYTE, INT, POINTER, Value, in_memory, lesser
from fusewright.kernel.statements import (
    Access,
    Assign,
    Body,
    ExternCall,
    Goto,
    IfElse,
    LabelledBlock,
    LoadElement,
    Memory,
    NestLoop,
    Poll,
    Read,
    Register,
    Require,
    Reserve,
    SideExit,
    StoreElement,
    operands_of,
    statements_in,
)
from fusewright.kernel.terms import FALSE, Term
from fusewright.targets.cpu.codegen.llvm import Function
from fusewright.targets.cpu.codegen.ssa import type_text, typed

TICKS_PER_POLL = 1 << 14
_STRIP = 1024  # iterations of an innermost loop between two looks at the countdown
_COPIES, _MOST_UNROLLED = 4, 24  # statements
_OVERFLOW_INTRINSICS = {"add": "sadd", "subtract": "ssub", "multiply": "smul"}


@dataclass
class FunctionState:
    """What all the statements of one LLVM function share."""

    f: Function
    alias_classes: Mapping[Memory, int]
    buffers: Value
    """A table of addresses and capacities."""
    countdown: Value
    elements: Value
    """How much of what has been counted is no iteration of the source, but an element of an array."""
    uncounted: Value
    """The iterations of the strip in hand, which have yet to be taken off the countdown."""
    poll: Callable[[bool], Value]
    """For when the countdown has run out. It gives a negative if the code must stop, and a positive if it should.
    It is told whether to act as a barrier, after which memory is read again."""


Failure = Callable[["StatementWriter", SideExit, Hashable], str]
"""The label at which to go on when a guard fails, given its exit and the site to blame."""


class StatementWriter:
    can_pause = True
    """Whether all is done that comes before the top of an iteration, and nothing that comes after."""

    def __init__(self, around: FunctionState, leaves: Mapping[Term, Value], on_failure: Failure) -> None:
        self.around, self.f, self.on_failure = around, around.f, on_failure
        self.values: dict[Term, Value] = dict(leaves)
        """Of the terms that have been computed above this point."""
        self.slots: dict[Register, Value] = {}
        self._labels: dict[LabelledBlock, str] = {}
        self._polled: NestLoop | None = None

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For code that may be skipped, whose values are forgotten after it."""
        known = len(self.values)
        with self.f.scope():
            yield
        while len(self.values) > known:
            self.values.popitem()

    # Terms

    def value(self, term: Term) -> Value:
        if term not in self.values:
            for each in terms.walk([term], self.values.__contains__):
                if each not in self.values:
                    self.values[each] = self.computed(each, [self.values[x] for x in each.operands])
        return self.values[term]

    def computed(self, term: Term, operands: list[Value]) -> Value:
        f, op = self.f, term.op
        match op:
            case "constant":
                return f.constant(term.detail, term.dtype)
            case "sum":
                return _total(term.detail[0], zip(operands, term.detail[1:], strict=True))
            case "nonnegative":
                return operands[0] >= 0
            case "bounded":
                return operands[0]
            case "apply":
                return term.detail.emit(*operands)  # type: ignore[no-any-return]
            case "library":
                return f.call_pure(term.detail, *operands)
            case "overflows":
                a, b = (f.spread(each, max(x.lanes for x in operands)) for each in operands)
                pair = f"{{{type_text(a.dtype, a.lanes)}, {type_text(BOOL, a.lanes)}}}"
                name = f"llvm.{_OVERFLOW_INTRINSICS[term.detail]}.with.overflow.{f.suffix(a)}"
                both = f.emit(INT, 1, f.call_text(name, pair, (a, b)))
                return f.emit(BOOL, a.lanes, f"extractvalue {pair} {both.text}, 1")
        assert op != "leaf", "a leaf is used where its statement may not have run"
        return f.primitive(op, term.dtype, *operands)  # type: ignore[arg-type]

    # Statements

    def body(self, body: Body) -> None:
        for each in body:
            getattr(self, f"on_{type(each).__name__}")(each)

    def slot(self, variable: Register) -> Value:
        if variable not in self.slots:
            self.slots[variable] = self.f.variable(variable.dtype)
        return self.slots[variable]

    def on_Read(self, read: Read) -> None:
        self.values[read.result] = self.f.load(self.slot(read.variable), read.variable.dtype)

    def on_Assign(self, assign: Assign) -> None:
        self.f.store(self.slot(assign.variable), self.value(assign.value))

    def address(self, access: Access) -> Value:
        return self.f.advance(self.value(access.memory.address).bitcast(POINTER), self.value(access.offset), BYTE)

    def alias_tag(self, memory: Memory | None) -> str:
        """Metadata by which LLVM knows that accesses of different classes never overlap."""
        kind = f'!{{!"class {memory and self.around.alias_classes[memory]}", !{{!"nest"}}, i64 0}}'
        return f", !tbaa !{{{kind}, {kind}, i64 0}}"

    def on_LoadElement(self, load: LoadElement) -> None:
        loaded = self.f.load(self.address(load), in_memory(load.value.dtype), tag=self.alias_tag(load.memory))
        self.values[load.value] = loaded.cast(load.value.dtype)

    def on_StoreElement(self, store: StoreElement) -> None:
        value = self.value(store.value).cast(in_memory(store.value.dtype))
        self.f.store(self.address(store), value, self.alias_tag(store.memory))

    def on_ExternCall(self, call: ExternCall) -> None:
        function, arguments = self.value(call.function).bitcast(POINTER), map(self.value, call.arguments)
        self.values[call.result] = self.f.call(function, call.result.dtype, *arguments)

    def on_Reserve(self, reserve: Reserve) -> None:
        f, size, tag = self.f, self.value(reserve.size), self.alias_tag(None)
        entry = f.advance(self.around.buffers, 2 * self.value(reserve.buffer))
        is_short = f.load(f.advance(entry, 1), tag=tag).as_unsigned() <= size.as_unsigned()
        (self.values[reserve.result],) = f.branch(
            is_short, lambda: (f.call("grow_buffer", INT, entry, size),), (f.load(entry, tag=tag),), rare=True
        )

    def on_Require(self, guard: Require) -> None:
        label = self.on_failure(self, guard.exit, guard.site if guard.is_assumption else None)
        self.f.jump_if(self.fails(guard.condition), label, rare=guard.condition is not FALSE)

    def fails(self, condition: Term) -> Value:
        """A test of a difference becomes a comparison, which LLVM can merge with the index's other one."""
        if condition.op == "nonnegative":
            offset, atoms = terms.linear_form(condition.operands[0])
            is_strict = offset == -1
            above = terms.weighted_sum((each for each in atoms.items() if each[1] > 0), offset + is_strict)
            below = terms.weighted_sum((atom, -weight) for atom, weight in atoms.items() if weight < 0)
            if above.is_bounded and below.is_bounded:
                return self.value(above) <= self.value(below) if is_strict else self.value(above) < self.value(below)
        return ~self.value(condition)

    def on_IfElse(self, branch: IfElse) -> None:
        f = self.f
        otherwise, after = f.label("else"), f.label("end")
        f.jump_if(~self.value(branch.condition), otherwise)
        for body, following in (branch.then, otherwise), (branch.otherwise, after):
            with self.scope():
                self.body(body)
            f.jump(after)
            f.begin(following)

    def on_LabelledBlock(self, block: LabelledBlock) -> None:
        label = self._labels[block] = self.f.label("end")
        with self.scope():
            self.body(block.body)
        self.f.jump(label)
        self.f.begin(label)

    def on_Goto(self, jump: Goto) -> None:
        self.f.jump(self._labels[jump.target])
        self.f.begin(self.f.label("unreached"))

    def on_NestLoop(self, loop: NestLoop) -> None:
        self.hoist_from(loop)
        self.in_order(loop, self.f.constant(0), self.value(loop.count) if loop.count else None)

    def hoist_from(self, loop: NestLoop) -> None:
        """Compute the costly invariants. LLVM leaves those that have branches, and any in a branch."""
        level = loop.counter.level
        used = (term for each in statements_in(loop.body) for term in operands_of(each))
        for each in terms.walk(used, self.values.__contains__):
            if each.level < level and (each.op == "library" or (each.op == "apply" and each.detail.cost > 4)):
                self.value(each)

    def in_order(self, loop: NestLoop, start: Value, stop: Value | None) -> None:
        """A small `while` is unrolled, so that only one of its copies need poll."""
        is_small = not loop.count and _is_innermost(loop) and len(list(statements_in(loop.body))) <= _MOST_UNROLLED
        with self.iterations(loop, start, stop, 1):
            for _ in range((_COPIES - 1) * is_small):
                with self.scope():
                    self.body([each for each in loop.body if not isinstance(each, Poll)])
            self.body(loop.body)

    @contextmanager
    def iterations(self, loop: NestLoop, start: Value, stop: Value | None, stride: int) -> Iterator[None]:
        """Around a loop's body. An innermost loop goes in strips, so that its iterations need not count themselves."""
        f, outside = self.f, self._polled
        f.store(counter := f.variable(INT), start)
        is_short = bool(loop.count and loop.count.high <= _STRIP and _is_innermost(loop))
        self._polled = None if is_short or loop.is_elementwise else loop
        if not self._polled and stop is not None:
            f.store(self.around.countdown, f.load(self.around.countdown) - (stop - start))
        if loop.is_elementwise and stop is not None:
            f.store(self.around.elements, f.load(self.around.elements) + (stop - start))
        if not (self._polled and stop is not None and _is_innermost(loop)):
            with self._until(loop, counter, stop, stride):
                yield
        else:
            with self._until(loop, counter, stop, 0) as first:
                with self.scope():
                    self.body(loop.body[: [type(each) for each in loop.body].index(Poll) + 1])
                self._polled = None
                with self._until(loop, counter, last := lesser(first + _STRIP, stop), stride) as current:
                    f.store(self.around.uncounted, current - first)
                    yield
                f.store(self.around.uncounted, last - first)
                self.count_strip()
        self._polled = outside

    @contextmanager
    def _until(self, loop: NestLoop, counter: Value, stop: Value | None, stride: int) -> Iterator[Value]:
        f = self.f
        head, after = f.label("head"), f.label("after")
        f.jump(head)
        f.begin(head)
        with self.scope():
            current = self.values[loop.counter] = f.load(counter)
            if stop is not None:
                f.jump_if(current >= stop, after)
            yield current
            if stride:
                f.store(counter, f.emit(INT, 1, f"add nsw {typed(current)}, {stride}"))
        f.jump(head)
        f.begin(after)

    def count_strip(self) -> None:
        f, around = self.f, self.around
        f.store(around.countdown, f.load(around.countdown) - f.load(around.uncounted))
        f.store(around.uncounted, f.constant(0))

    def on_Poll(self, poll: Poll) -> None:
        if not (loop := self._polled):
            return
        f, countdown, goes_on = self.f, self.around.countdown, self.f.label("polled")
        self.count_strip()  # one that a jump has left
        f.store(countdown, left := f.load(countdown) - 1)
        f.jump_if(left >= 0, goes_on, likely=True)
        with self.scope():
            # A `while` may be waiting for another thread.
            answer = self.around.poll(self.can_pause and not loop.count)
            must_stop = answer != 0 if self.can_pause and loop.at_top is not loop.before else answer < 0
            f.store(countdown, f.constant(TICKS_PER_POLL))
            f.jump_if(must_stop, self.on_failure(self, loop.at_top, None), rare=True)
        f.jump(goes_on)
        f.begin(goes_on)


def _is_innermost(loop: NestLoop) -> bool:
    return not any(isinstance(each, NestLoop) for each in statements_in(loop.body))


def _total(offset: int, parts: Iterable[tuple[Value, int]]) -> Value:
    """Older terms are added first, so that the invariant ones make a sum of their own."""
    total = None
    for value, weight in parts:
        if total is not None and weight == -1:
            total -= value
        else:
            part = value if weight == 1 else value * weight
            total = part if total is None else total + part
    assert total is not None
    return total + offset if offset else total


def alias_classes(body: Body) -> dict[Memory, int]:
    """The same number for memories that are linked by sources in common."""
    memories = dict.fromkeys(each.memory for each in statements_in(body) if isinstance(each, Access))
    groups: list[frozenset[Hashable]] = []
    for memory in memories:
        linked = [each for each in groups if each & memory.sources]
        groups = [*(each for each in groups if each not in linked), memory.sources.union(*linked)]
    return {each: next(n for n, group in enumerate(groups) if group & each.sources) for each in memories}
