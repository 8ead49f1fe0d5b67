"""Records the segment that begins at a step: how far it reaches, what it hands back, and what it is likely to gain."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import DeviceError, UnsupportedError
from fusewright.frontends.numpy.handlers import GraphBreak, graph_break
from fusewright.frontends.numpy.indexing import Subscript
from fusewright.frontends.python.residual.blocks import TEMPORARY, Step, Suite
from fusewright.frontends.python.residual.source import Scope
from fusewright.frontends.python.segments.exits import GLOBALS, RESULT, Exit
from fusewright.frontends.python.segments.launching import aliases_among
from fusewright.frontends.python.tape.forms import Form
from fusewright.frontends.python.tape.tape import CallSite
from fusewright.frontends.python.tape.translation import Segment
from fusewright.frontends.python.trace import error_state
from fusewright.frontends.python.trace.gpu_recorder import GpuRecorder, OnGpu, steps_that_make_sequences
from fusewright.frontends.python.trace.heap import ABSENT, Heap
from fusewright.frontends.python.trace.interpreter import Activation, Interpreter, Jump, call_site_of
from fusewright.frontends.python.trace.long_loops import LongLoop
from fusewright.frontends.python.trace.operations import class_attribute
from fusewright.frontends.python.trace.outputs import CannotBuild, OutputBuilder
from fusewright.frontends.python.trace.prologue import HostValue, Prologue, slot_of, value_in_this_call
from fusewright.frontends.python.trace.recorder import Recorder
from fusewright.frontends.python.trace.values import Bound, Member, Opaque
from fusewright.ir.types import is_compiled
from fusewright.support.devices import cupy, is_dask_array, is_on_gpu
from fusewright.support.guard_program import GEOMETRY, GuardProgram
from fusewright.support.interpreter import is_from_a_signal
from fusewright.support.records import immutable
from fusewright.support.tree import leaves_of

# In nanoseconds, as on a desktop processor. Only their ratios matter.
_NUMPY_CALL, _NUMPY_SCALAR_CALL, _NUMPY_VIEW = 350, 30, 70
_FIRST_PASS, _FUSED_PASS = 0.05, 0.3  # saved on each element: by threads alone, and by not going through memory
_LAUNCH, _GUARD, _OUTPUT, _LIBRARY_CALL, _CHECK, _SLOW_LAUNCH = 500, 15, 200, 2_000, 1_500, 2_500
_WHOLE_CALL_SLACK = 2_000
_GPU_GAIN = 1 << 40  # such a segment never declines, since CuPy would refuse the NumPy arrays that it reads
_FARTHEST = 2**62
_LONG_TAPE = 200  # entries; recording it again costs more than a needless step at its end


@immutable
class Start:
    """A step, with what it takes to interpret from there."""

    code: CodeType
    scope: Scope
    block: Suite
    place: int
    is_in_root: bool

    @property
    def step(self) -> Step:
        return self.block.steps[self.place]

    @property
    def is_entry(self) -> bool:
        """Whether it is the first step of the jitted function."""
        return self.is_in_root and self.step.number == 0

    def call_site(self) -> CallSite:
        return call_site_of(self.step.node, self.code)

    def block_end(self) -> _Stop:
        return _Stop(len(self.block.steps), self.block.steps[-1].end)

    def error_exit(self) -> Exit:
        return Exit(self.step.number, self.block.steps[-1].end, is_error=True)


def record(
    start: Start,
    variables: Mapping[str, object],
    volatile: Mapping[CallSite, UnsupportedError],
    package: str,
    names_cupy: bool,
    nest_would_run: Callable[[], bool] | None,
) -> Recording:
    """The longest segment whose results can be built. An attempt that has gone too far is made again, shorter.

    It ends before a long loop of small operations, unless that is its first step and no nest would run it.
    """
    stop, device = start.block_end(), None
    on_host = None  # where the work on the host ends, if it comes before some on a GPU
    while True:
        prologue = Prologue(start.call_site(), volatile)
        recorder = Recorder(prologue)
        if device is not None:
            parameters = leaves_of(inspect.getargs(start.code)) if start.is_in_root else []
            recorder = GpuRecorder(prologue, device, list(map(variables.get, parameters)))
        recording = Recording(start, variables, package, recorder, names_cupy)
        if device is None and not names_cupy:
            recording.leave_loops_to_nests(nest_would_run)
        try:
            if shorter := recording.run(stop):
                stop = shorter
            elif on_host and not recording.has_steps:
                stop, device, on_host = on_host, None, None
            else:
                return recording
        except OnGpu as found:
            device = found.device
            if recording.recorder.work and recording.place > start.place:
                on_host = _Stop(recording.place, start.block.steps[recording.place].number)
        recording.release()


class _Stop(NamedTuple):
    place: int
    """In the block: the first step that the segment must not take."""
    resume: int
    cause: UnsupportedError | None = None
    is_error: bool = False
    is_array_work: bool = True


class _Mark(NamedTuple):
    """The state of a recording between two steps."""

    place: int
    progress: tuple[int, ...]
    variables: dict[str, Any]
    guards: int
    arrays: int
    statements: int


class MeetsDask(BaseException):
    """The segment reads a Dask array, so it is for `dask/` to record."""


class Recording:
    def __init__(
        self, start: Start, variables: Mapping[str, object], package: str, recorder: Recorder, names_cupy: bool = False
    ) -> None:
        self._start, self._given, self._names_cupy = start, variables, names_cupy
        self.recorder, self.prologue, self.epilogue = recorder, recorder.prologue, GuardProgram()
        if isinstance(recorder, GpuRecorder):
            self._sequences = steps_that_make_sequences(start.block)
        self.place = start.place
        """Of the step in hand."""
        self._heap = Heap(self.prologue, self._adopt)
        self._interpreter = Interpreter(self.recorder, self._heap, package)
        self._builder = OutputBuilder(self.epilogue, self._heap.origins, recorder.device is None)
        first = start.code.co_varnames[0] if start.code.co_argcount else None
        self._frame = self._interpreter.top = Activation(
            start.scope, start.code, lambda: self._variable(GLOBALS), self._outer, {}, first
        )
        self._assigned_at: dict[str, int] = {}
        self.arrays: list[HostValue] = []
        """Those from outside that have been given proxies."""
        self.results: list[object] = []
        self.exit = start.error_exit()
        self.cause: UnsupportedError | None = None
        """Why it ends before its block does."""
        self.stops_array_work = False
        """Whether the step that was refused is given arrays, and so is not just Python's own work."""
        self.statements: list[tuple[ast.stmt, CodeType]] = []
        """Those that the segment does, in helpers too."""
        self.has_steps = self.may_change = False
        """`may_change` if it was refused for something that no type of a variable shows."""

    # Recording

    def leave_loops_to_nests(self, would_run_first: Callable[[], bool] | None) -> None:
        first = self._start.step.node
        self._interpreter.is_for_a_nest = lambda loop: would_run_first() if would_run_first and loop is first else True

    def run(self, stop: _Stop) -> _Stop | None:
        """None, or where to stop instead."""
        steps, mark, place = self._start.block.steps, self._mark(self._start.place), self._start.place
        returns, arrays = False, 0
        try:
            self._begin()
            for place in range(self._start.place, stop.place):
                arrays = len(self.arrays)
                jump = self._execute(place)
                if jump and jump is not Jump.RETURN:
                    stop = _Stop(place, steps[place].end)
                    break
                returns, now = jump is not None, self._progress()
                if returns or now[0] != mark.progress[0] or (now != mark.progress and now[1] > _LONG_TAPE):
                    mark = self._mark(place + 1)
                if returns:
                    break
        except (UnsupportedError, RecursionError) as error:
            cause = error if isinstance(error, UnsupportedError) else graph_break("so deep a recursion")
            cause = type(cause)(cause.reason, self.prologue.call_site.line)
            is_array_work = len(self.arrays) > arrays or self._names_an_array(steps[place])
            if steps[place].blocks and isinstance(cause, GraphBreak):  # the steps inside will speak for themselves
                is_array_work = False
            self.may_change |= self.recorder.has_refused
            comes_back = isinstance(error, LongLoop) and place > self._start.place
            resume = steps[place].number if comes_back else steps[place].end
            stop = _Stop(place, resume, None if isinstance(error, LongLoop) else cause, is_array_work=is_array_work)
        except DeviceError:
            raise
        except Exception as error:  # Python will raise it in its turn, unless it came from outside
            if is_from_a_signal(error):
                raise
            stop = _Stop(place, steps[-1].end, is_error=True)
        self.cause, self.stops_array_work = stop.cause, stop.is_array_work
        if not mark.progress[1]:
            self.exit = Exit(self._start.step.number, stop.resume, is_error=stop.is_error)
            return None
        if self._progress() != mark.progress:
            return stop._replace(place=mark.place)
        return self._finish(mark, stop, returns)

    def _begin(self) -> None:
        self._interpreter.note_literals(self._start.code)
        state = self.prologue.load(error_state.summary)
        self.prologue.require_alike(state.slot, state.value)
        self.may_change = state.value is error_state.RAISING
        self.recorder.traps = error_state.traps(self.recorder.device)
        on_gpu = None if self._names_cupy else next((k for k, x in self._given.items() if is_on_gpu(x)), None)
        if on_gpu:  # then that is where NumPy's functions make arrays, even in a segment that reads none
            self._require_gpu()
            self.prologue.require_type(self.prologue.variable(on_gpu), cupy().ndarray)

    def _require_gpu(self) -> None:
        if self.recorder.device is None:
            raise OnGpu

    def _execute(self, place: int) -> Jump | None:
        self.place, step, variables = place, self._start.block.steps[place], self._frame.variables
        can_be_seen = not step.exposed.isdisjoint({*variables, *step.stores} if step.blocks else variables)
        self.recorder.has_effects = lambda: can_be_seen or self._interpreter.has_handlers or bool(self._heap.changes)
        if isinstance(self.recorder, GpuRecorder):
            self.recorder.makes_on_host = self._names_cupy or step.number in self._sequences
        jump = self._interpreter.execute(step.node, self._frame)
        self._assigned_at |= dict.fromkeys(step.stores, place)
        return jump

    def _names_an_array(self, step: Step) -> bool:
        variables = {**self._given, **self._frame.variables}
        return any(_has_arrays(variables.get(each.id)) for each in ast.walk(step.node) if isinstance(each, ast.Name))

    def _progress(self) -> tuple[int, ...]:
        return self.recorder.work, len(self.recorder.tape), self._heap.changes, self._interpreter.operations.changes

    def _mark(self, place: int) -> _Mark:
        counts = len(self.prologue.steps), len(self.arrays), len(self._interpreter.statements)
        return _Mark(place, self._progress(), dict(self._frame.variables), *counts)

    def _variable(self, name: str) -> Any:
        def take() -> Any:
            return self._heap.take(self.prologue.holding(self.prologue.variable(name), self._given[name]))

        return self.prologue.once(take, "variable", name)

    def _outer(self, name: str) -> Any:
        is_in_frame = (
            name in self._start.scope.locals or name in self._start.code.co_freevars or name.startswith(TEMPORARY)
        )
        if is_in_frame and name not in self._given:
            raise NameError(name)
        return self._variable(name) if is_in_frame else ABSENT

    def _adopt(self, host: HostValue) -> Any:
        array = host.value
        if is_dask_array(array):
            raise MeetsDask
        if type(array) is not np.ndarray and not is_on_gpu(array):
            # A plain array may come in the same container, or a Series with other labels.
            self.may_change |= class_attribute(type(array), "__array__") is not ABSENT
            return None
        if not is_compiled(array.dtype):
            self.prologue.require_alike(self.prologue.load(getattr, host, "dtype").slot, array.dtype)
            self.may_change = True
            return None
        if is_on_gpu(array):
            self._require_gpu()
        self.arrays.append(host)
        return self.recorder.adopt(host)

    def _finish(self, mark: _Mark, stop: _Stop, returns: bool) -> _Stop | None:
        """Build what is live after the marked step. The segment must end before the making of what cannot be built."""
        steps, scope = self._start.block.steps, self._start.scope
        last = steps[mark.place - 1]
        is_whole = returns and self._start.step.number == 0  # then Python has made no closure that could look
        live = scope.nonlocals if is_whole else last.exposed if returns else last.live_after
        values = {name: value for name, value in sorted(mark.variables.items()) if name in live}
        values |= {RESULT: self._frame.result} if returns else {}
        culprit = mark.place - 1
        try:
            for name, value in values.items():
                culprit = min(mark.place - 1, self._assigned_at.get(name, mark.place))
                self.results.append(self._builder.build(value))
            culprit = mark.place - 1
            for function, operands in [
                (x.function, list(map(self._builder.build, x.operands))) for x in self._heap.effects.values()
            ]:
                self.epilogue.call(function, *operands)
        except CannotBuild:
            what = "a result that only Python can make: an iterator, a function, or x[mask] (np.where keeps the shape)"
            where = call_site_of(steps[culprit].node, self._start.code).line
            return _Stop(culprit, steps[culprit].end, GraphBreak(graph_break(what).reason, where))
        self._truncate(mark)
        touched = {*mark.variables, *(name for step in steps[self._start.place : mark.place] for name in step.spent)}
        dead = () if returns else tuple(sorted(touched - live - _unread_temporaries(touched, self._given)))
        self.exit = Exit(last.end, last.end if returns else stop.resume, tuple(values), dead, returns, stop.is_error)
        self.has_steps = True
        return None

    def _truncate(self, mark: _Mark) -> None:
        """Drop the guards of the steps that it does not take after all."""
        del self.prologue.steps[mark.guards :], self.arrays[mark.arrays :]
        self.statements = list(self._interpreter.statements.items())[: mark.statements]
        self._heap.require_distinct_objects()

    # What the site asks

    def release(self) -> None:
        """Let go of the call's objects. Its parts refer to each other, so they would stay until a collection."""
        self._given = {}
        for each in self.prologue.objects:
            each.value = None

    @property
    def outputs(self) -> list[Any]:
        return list(self._builder.wanted.values())

    @property
    def scalar_slots(self) -> list[object]:
        return [each.slot for each in self.prologue.scalars]

    @property
    def is_whole_call(self) -> bool:
        return self._start.is_entry and self.exit.returns

    @property
    def longest_loop(self) -> CallSite | None:
        return self._interpreter.longest_loop[1]

    def segment(self, is_strict: bool) -> Segment:
        tape, wanted = self.recorder.tape, [state.number for state in self._builder.wanted]
        aliases = aliases_among(tape.written_inputs(), *self.recorder.input_arrays())
        scalars = [each.value for each in self.prologue.scalars]
        twins = {-1 - alias: -1 - first for alias, first in aliases.items()}
        return Segment(tape, wanted, scalars, self._interpreter.literals, twins, 20_000 if is_strict else 5_000)

    @property
    def gain(self) -> int:
        """What one run saves, against Python running the same steps."""
        if self.recorder.device is not None:
            return _GPU_GAIN
        forms = Counter(step.form for step in self.recorder.tape.steps)
        own = {form: count for form, count in forms.items() if not form.template.by_library}
        largest = max((form.elements for form in own), default=0)
        saved = sum(count * (_overhead(form) + _FUSED_PASS * form.elements) for form, count in own.items())
        saved -= (_FUSED_PASS - _FIRST_PASS) * largest
        cost = _LAUNCH + _GUARD * len(self.prologue.steps) + _OUTPUT * len(self._builder.wanted)
        cost += _LIBRARY_CALL * (forms.total() - sum(own.values())) + _SLOW_LAUNCH * bool(self.recorder.traps)
        cost += _CHECK * sum(count for form, count in own.items() if form.can_fail)
        return int(saved - cost) + self._heap.saved - self._builder.cost

    @property
    def pays(self) -> bool:
        """A call that is one segment is compiled unless it would lose more than its user could notice."""
        return self.gain > 0 or (self.is_whole_call and self.gain > -_WHOLE_CALL_SLACK)

    @property
    def could_grow(self) -> bool:
        """Whether larger arrays would give it more work."""
        forms = {step.form for step in self.recorder.tape.steps if type(step.form.template.function) is not Subscript}
        return any(each.shape for form in forms for each in (*form.operands, *(x.geometry for x in form.outcomes)))

    def size_limit(self) -> GuardProgram:
        """A program that misses once an array or a count is more than twice as large, or a dtype is another."""
        slots = {slot for step in self.prologue.steps for slot in step.results}
        counts = [x for x in self.prologue.pinned_scalars if type(x.value) is int and x.slot in slots]
        counts = counts if self.longest_loop or not self.arrays else []
        # An array that the prologue makes is not made here just to be measured.
        arrays = [each for each in self.arrays if each.slot not in self.prologue.sized_by]
        counts += [count for each in self.arrays for count in self.prologue.sized_by.get(each.slot, ())]
        program = self.prologue.slice_for(list(map(slot_of, (*arrays, *counts))))
        for array in arrays:
            program.require_alike(program.call(getattr, array.slot, "dtype"), array.value.dtype)
            size = program.call(getattr, array.slot, "size")
            program.require_within(size, range(2 * array.value.size + 16))
        for count in counts:
            program.require_within(count.slot, range(-_FARTHEST, min(2 * abs(count.value) + 16, _FARTHEST)))
        return program

    def exact_guards(self) -> GuardProgram:
        """A program that misses unless a call is like this one in all that has been looked at."""
        program = GuardProgram(self.prologue.steps)
        for array in self.arrays:
            program.require_alike(program.call(GEOMETRY, array.slot), GEOMETRY(array.value))
        return program


_RECEIVERS = {Member: "owner", Bound: "instance", MethodType: "__self__", BuiltinMethodType: "__self__"}


def _unread_temporaries(assigned: Collection[str], given: Mapping[str, object]) -> set[str]:
    return {name for name in assigned if given.get(name) is None and name.startswith(TEMPORARY)}


def _has_arrays(value: Any, depth: int = 2) -> bool:
    """An array of any library's, a method of one, or a container that has one among its first items."""
    value = value_in_this_call(value)
    kind = type(value)
    if kind in _RECEIVERS:
        return _has_arrays(getattr(value, _RECEIVERS[kind]), depth)
    if kind in (tuple, list, dict):
        items = itertools.islice(value.values() if kind is dict else value, 16 if depth else 0)
        return any(_has_arrays(each, depth - 1) for each in items)
    return (hasattr(kind, "__array__") or hasattr(kind, "__array_ufunc__")) and not issubclass(
        kind, np.generic | Opaque
    )


def _overhead(form: Form) -> int:
    is_on_scalars = form.elements == 1 and all(each.is_scalar for each in form.operands)
    return _NUMPY_SCALAR_CALL if is_on_scalars else _NUMPY_CALL if form.elements > 1 else _NUMPY_VIEW
