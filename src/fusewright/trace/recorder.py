"""Records one call's operations, runs them when Python needs a value, and steps aside when it cannot go on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.ir.types import Array
from fusewright.support import devices
from fusewright.support.tree import leaves_of, map_leaves, unflatten
from fusewright.tape.forms import FORMS, Form, Geometry, basic_subscript, find_form
from fusewright.tape.replay import replay
from fusewright.tape.tape import Step, Tape, picking
from fusewright.trace import breaks, spellings
from fusewright.trace.encoding import Encoded
from fusewright.trace.error_state import RAISING_ERROR_STATE, errors_are_quiet
from fusewright.trace.flags import Flags
from fusewright.trace.frames import borrowing_library, calling_frame, site_of, users_line
from fusewright.trace.ledger import Ledger
from fusewright.trace.loans import Loans
from fusewright.trace.memory import Memory, Run
from fusewright.trace.proxy import Proxy
from fusewright.trace.scalars import ScalarArgument, Scalars
from fusewright.trace.selection import forced
from fusewright.trace.traced import State, Traced, TracedArray, TracedScalar
from fusewright.translate.handlers import Method, NeedsValues, unsupported
from fusewright.translate.indexing import Subscript

_MOST_ENTRIES = 500_000
_MOST_HELD_BYTES = 1 << 26


class Engine(Protocol):
    """What runs tapes. It raises `UnsupportedError` only before anything has run."""

    def plan(self, tape: Tape, inputs: Sequence[Array], wanted: Sequence[int], scalars: Sequence[Any]) -> Any: ...

    def run(
        self, tape: Tape, inputs: Sequence[Array], wanted: Sequence[int], scalars: Sequence[Any]
    ) -> Sequence[Any]: ...


class Recorder:
    """What all the stand-ins of one call hand their operations to."""

    def __init__(
        self,
        engine: Engine,
        ledger: Ledger,
        may_defer_errors: Callable[[], bool],
        may_fall_back: bool,
        device: int | None = None,
    ) -> None:
        self.scalars = Scalars()
        self.memory = Memory(self.scalars.values, device)
        self.device = device
        self.has_host_arrays_too = False
        """Whether the function calls CuPy by name, and so means the host where it calls NumPy to make an array."""
        self.is_open = True
        """Once it is closed, stand-ins that are still about pass everything on to their real arrays."""
        self.is_reusable = True
        self.has_read_shapes = False
        self.refusal: UnsupportedError | None = None
        self._engine, self._ledger = engine, ledger
        self._may_fall_back, self.may_defer_errors = may_fall_back, may_defer_errors
        self.has_raised_late = False
        """Whether an operation's error came only when its tape ran, after Python had gone on."""
        self._has_shapes_from_data = self._is_over = False
        self._loans = Loans()
        self._lock = threading.RLock()

    # What stand-ins ask for

    def apply(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None) -> Any:
        given = arguments, keywords or {}
        with self._lock:
            if self.is_open:
                try:
                    if self._loans:
                        self._loans.check()
                    # The tape keeps a copy of a plain NumPy array that it reads, but none on the GPU.
                    if self.device is not None and (plain := list(filter(devices.is_on_gpu, leaves_of(given)))):
                        return breaks.at_once(self, self.apply, function, given, plain)
                    if errors_are_quiet():
                        return spellings.respell(self, function, arguments, keywords)
                    self.fall_back(RAISING_ERROR_STATE)
                except UnsupportedError as error:
                    self.fall_back(error)
                except Exception:
                    self.is_reusable = False  # the user's code may catch it, and it holds for this call alone
                    raise
            arguments, keywords = self.realized(given)
        return self.among_stand_ins(self.call_plainly(function, *arguments, **keywords), given)

    def among_stand_ins(self, result: Any, given: Any) -> Any:
        """After a fallback, CuPy's arrays go on getting stand-ins, since their `@` and `dot` would not take one."""
        if self.device is None or self.is_open or self._is_over:
            return result
        known = {
            id(self.real_of(each)) if issubclass(type(each), Proxy) else id(each): each for each in leaves_of(given)
        }
        return map_leaves(
            lambda x: known[id(x)] if id(x) in known else self.adopt(x) if devices.is_on_gpu(x) else x, result
        )

    def call_plainly(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return devices.call(self.device is not None, function, arguments, keywords)

    def try_to_make(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """As `apply`, for a call with no stand-ins, but a refusal is the caller's to deal with."""
        with self._lock:
            return spellings.respell(self, function, arguments, keywords)

    def shape_of(self, array: Traced) -> tuple[int, ...]:
        self.has_read_shapes = True
        return array._geometry.shape if self.is_open else self.real_of(array).shape

    def value_of(self, array: Proxy) -> Any:
        """For Python to read, but not to keep or to change."""
        with self._lock:
            if devices.is_array(array := forced(array)):
                return array
            owner = array._state.owner or array._state
            if owner.is_known and self.is_open:
                return self.memory.known_value_of(array._state)
            is_element = owner.is_pending and type(array) is TracedScalar and self.is_open
            if is_element and (value := self.memory.quick_value_of(array._state)) is not None:
                return value
            self.is_reusable = False
            if owner.is_pending or self.memory.is_being_written(owner.real):
                self.flush()
            real = self.real_of(array)
            return real.get()[()] if type(array) is TracedScalar and devices.is_on_gpu(real) else real

    def lend(self, array: Proxy) -> Any:
        """For code that takes only real arrays. The trace goes on if it has let go by the next operation."""
        with self._lock:
            if type(array) is TracedScalar and self.device is None:
                return self.value_of(array)
            if self.is_open and (library := borrowing_library()):
                self.fall_back(unsupported(f"the call into {library} (make it outside the function)"))
            array = forced(array)
            self.flush()
            return self._loans.lend(self.real_of(array))

    def attribute(self, array: Proxy, name: str) -> Any:
        """One that stand-ins do not have."""
        if name == "flags" and self.is_open:
            return Flags(array)
        if self.device is not None and name in ("device", "get"):
            return devices.cupy().cuda.Device(self.device) if name == "device" else self.realized_now(array).get
        if (type(array) is TracedScalar and self.device is None) or name in ("strides", "device", "__array_priority__"):
            return getattr(self.value_of(array), name)
        self.fall_back(unsupported(f"the attribute .{name}"))
        found = getattr(self.real_of(array), name)
        is_method = self.device is not None and callable(found)
        return (lambda *given, **keywords: self.apply(Method(name), (array, *given), keywords)) if is_method else found

    def describe(self, array: Proxy) -> str:
        try:
            return repr(self.value_of(array))
        except UnsupportedError:
            return f"<a traced array of {array.dtype} that was never computed>"

    # Recording

    def adopt(self, real: Array) -> TracedArray:
        return self.memory.watch(TracedArray(self, Geometry.of(real), State(None, 0, real)))  # type: ignore[no-any-return]

    def adopt_sized_by_data(self, real: Array) -> Any:
        self._has_shapes_from_data = True
        return self.adopt(real) if self.is_open else self.among_stand_ins(real, ())

    def drawn(self, result: Any) -> Any:
        """Random numbers, which nothing else has hold of."""
        self.is_reusable = False
        return self.adopt(result) if not self._is_over and devices.is_on_gpu(result) else result

    def record(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None = None) -> Any:
        """A loop makes the same calls from the same places many times over, so those are looked for first."""
        frame, leaves = calling_frame(), arguments
        if keywords and len(keywords) == 1 and type(out := keywords.get("out")) is tuple:
            leaves = arguments + out
        elif keywords:
            return self._record_anew(function, arguments, keywords, None)
        arrays, key = [], [function, id(frame.f_code), frame.f_lasti, len(arguments)]
        for leaf in leaves:
            kind = type(leaf)
            if (kind is TracedArray or kind is TracedScalar) and leaf._keeper is self:
                arrays.append(leaf)
                key.append(leaf._geometry)
            elif kind is int or kind is float:
                key.append(leaf if kind is int else leaf.hex())
            else:
                return self._record_anew(function, arguments, keywords, None)
        if step := self.memory.echoes.get(echo := tuple(key)):
            return self._append(step, arrays, leaves)
        is_basic = type(function) is Subscript and len(arrays) == 1 and self.is_open
        if is_basic and (form := basic_subscript(function, arrays[0]._geometry, arguments[1:])):
            step = self.memory.echoes[echo] = Step(form, site_of(frame), arguments[1:])
            return self._append(step, arrays, leaves)
        return self._record_anew(function, arguments, keywords, echo)

    def _record_anew(
        self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any] | None, echo: Any
    ) -> Any:
        if not self.is_open:  # since the start of the user's operation
            return self.apply(function, arguments, keywords)
        self._ledger.add_new_operation()
        call, memory = Encoded(function, arguments, keywords), self.memory
        if any(each._keeper is not self for each in call.arrays):
            return self.record(function, *map_leaves(self._own, (arguments, keywords or {})))
        try:
            form = FORMS.get((on_gpu := self.device is not None, call.key)) or find_form(
                call.key, self.scalars.examples(call.data), not self._has_shapes_from_data, on_gpu
            )
        except NeedsValues:
            return breaks.with_values(self, function, arguments, keywords or {})
        if form.can_fail and not self.may_defer_errors():
            return breaks.run_now(self, function, arguments, keywords or {})
        if any(type(call.leaves[place]) is np.ndarray for place in form.written):
            targets = [call.leaves[place] for place in form.written]
            return breaks.at_once(self, self.record, function, (arguments, keywords or {}), targets)
        site, is_constant = (
            site_of(calling_frame()),
            not (form.template.by_library or ScalarArgument in map(type, call.data)),
        )
        data = tuple([memory.place_of(datum, site, slot) for slot, datum in enumerate(call.data)])
        step = Step(form, site, tuple(call.sizes), data, is_constant)
        if echo and not form.can_fail:
            memory.echoes[echo] = step
        return self._append(step, call.arrays, call.leaves)

    def _append(self, step: Step, arrays: Sequence[Traced], leaves: Sequence[Any]) -> Any:
        form, memory = step.form, self.memory
        self._ledger.add(form.elements)
        state = memory.append(step, arrays, leaves)
        if form.made:
            result = memory.watch((TracedScalar if form.made.is_scalar else TracedArray)(self, form.made, state))
        elif form.outline is None:
            result = leaves[form.outcomes[0].leaf or 0] if form.outcomes else None
        else:
            whole = Traced(self, form.outcomes[0].geometry, state)
            picks = (
                (Step(Form(picking(place), (), None, (x,)), step.site), x.leaf) for place, x in enumerate(form.outcomes)
            )
            result = unflatten(
                form.outline, (self._picked(pick, whole) if leaf is None else leaves[leaf] for pick, leaf in picks)
            )
        if state.number > _MOST_ENTRIES or memory.held_bytes > _MOST_HELD_BYTES:
            self.flush()
        return result

    def _picked(self, step: Step, whole: Traced) -> Any:
        geometry, state = step.form.outcomes[0].geometry, self.memory.append(step, [whole], ())
        return self.memory.watch((TracedScalar if geometry.is_scalar else TracedArray)(self, geometry, state))

    def _own(self, leaf: Any) -> Any:
        """A stand-in from another call gives its real array."""
        if issubclass(type(leaf), Proxy) and leaf._keeper is not self:
            leaf._keeper.fall_back(unsupported("an array that two calls share while both are being traced"))
            return leaf._keeper.real_of(leaf)
        return leaf

    # Running

    def flush(self, wanted: Collection[State] | None = None, is_end: bool = False) -> None:
        """Run what is pending."""
        self.is_reusable &= is_end
        refusals: list[UnsupportedError] = []

        def run(tape: Tape, inputs: Sequence[Array], values: Sequence[int]) -> Sequence[Any]:
            try:
                if not is_end:
                    self._ledger.add_break()
                return self._engine.run(tape, inputs, values, self.scalars.values)
            except UnsupportedError as error:
                refusals.append(error)
            if not self._may_fall_back:
                self.fall_back(refusals[0])
            return self._replay(tape, inputs, values)

        self._run_tape(run, wanted)
        if refusals:
            self.fall_back(refusals[0])

    # Stepping aside

    def fall_back(self, error: UnsupportedError) -> None:
        """Let NumPy run what is pending, and all that follows."""
        with self._lock:
            if self.is_open:
                self.refusal = self.refusal or type(error)(error.reason, error.where or users_line())
                self.is_reusable = False
                if self._may_fall_back:
                    self.close()
            if self.refusal and not self._may_fall_back:
                raise self.refusal

    def close(self, runs_the_rest: bool = True) -> None:
        self.is_open = self.scalars.is_open = False
        self.memory.echoes.clear()
        if runs_the_rest:
            self._run_tape(self._replay, None)

    def release(self) -> None:
        """Drop the reference to the tracer, which would keep the call's results alive in a cycle."""
        self.may_defer_errors, self._is_over = lambda: False, True

    def _run_tape(self, run: Run, wanted: Collection[State] | None) -> None:
        can_fail = self.memory.tape.can_fail()
        try:
            self.memory.run(run, wanted)
        except Exception as error:
            self.has_raised_late |= can_fail and error is not self.refusal
            raise

    def _replay(self, tape: Tape, inputs: Sequence[Array], wanted: Sequence[int]) -> Sequence[Any]:
        return replay(tape, inputs, self.scalars.values, wanted)

    def owns(self, stand_in: Any) -> bool:
        return stand_in._scalars is self.scalars if type(stand_in) is ScalarArgument else stand_in._keeper is self

    def real_of(self, value: Any) -> Any:
        """What a stand-in stands for, if nothing is pending. Any other value stands for itself."""
        if type(value) is ScalarArgument:
            return value.pinned()
        if not issubclass(type(value), Proxy):
            return value
        if value._keeper is not self:
            return self._own(value)
        if devices.is_array(value := forced(value)):
            return value
        if (real := self.memory.real_of(value._state)) is None:
            raise UnsupportedError("this array was not computed, because the call that made it raised an error")
        return real[()] if value._geometry.is_scalar else real

    def realized(self, tree: Any) -> Any:
        def real(leaf: Any) -> Any:
            return (
                slice(*map(self.real_of, (leaf.start, leaf.stop, leaf.step)))
                if type(leaf) is slice
                else self.real_of(leaf)
            )

        return map_leaves(real, tree)

    def realized_now(self, tree: Any) -> Any:
        self.flush()
        return self.realized(tree)
