"""A recording, as guard programs that go from a frame's variables to what a segment hands back.

    prologue    reads variables, attributes and items, does the scalar arithmetic, and checks all that was relied on
    launch      runs the kernels
    epilogue    builds the results, and makes the stores to objects

A trace has one *general* program, whose launch is a Python call that binds any shapes. For the shapes that keep coming
it has *exact* programs too, which require that very geometry. On the CPU they never leave native code.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.frontends.python.segments.exits import GiveUp
from fusewright.frontends.python.segments.launching import Tables, TapeBinding, aliases_among
from fusewright.frontends.python.trace.recording import Recording
from fusewright.ir.types import Array
from fusewright.support.guard_program import GuardProgram, Miss, Slot
from fusewright.targets.common.aliasing import NeedsAnotherTrace

# Not just any error: one from a signal's handler, such as a timeout, may come after writes, and would not come again.
_ERRORS_IN_DATA = (LookupError, ValueError, ArithmeticError)


class Trace:
    """It keeps none of the arrays or objects that it was recorded on."""

    def __init__(
        self,
        recording: Recording,
        binding: TapeBinding,
        exit_number: int,
        on_general_launch: Callable[[Trace, TapeBinding, Sequence[Array], bool], None],
    ) -> None:
        """The callback is given the binding, the arrays that the trace has read, and whether it is yet to be linked."""
        recorder, tape = recording.recorder, recording.recorder.tape
        self.exit_number, self.gain, self.held_bytes = exit_number, recording.gain, recorder.held_bytes
        self._executable, self._on_general_launch = binding.executable, on_general_launch
        self._arrays = [each.slot for each in recording.arrays]
        self._kinds = [(each.value.dtype, each.value.ndim) for each in recording.arrays]
        self._inputs = [self._arrays.index(state.host.slot) for state in recorder.inputs]
        self._gives_up_on = _ERRORS_IN_DATA if recorder.may_give_up else ()
        self._runs = np.zeros((), np.int64)

        self._prologue = GuardProgram(recording.prologue.steps)
        self._prologue.require_distinct(self._arrays)
        find = functools.partial(aliases_among, tape.written_inputs())
        if aliases := find(*recorder.input_arrays()):
            self._prologue.require_alike(self._prologue.call(find, *self._input_slots()), aliases)
        self._tables = Tables(binding.translation, tape.data).write(self._prologue, recording.scalar_slots)
        self._outputs, self._epilogue = recording.outputs, GuardProgram(recording.epilogue.steps)
        self._epilogue.count(self._runs)
        self._epilogue.result = self._epilogue.pack([exit_number, *recording.results])

        self.general = GuardProgram(self._prologue.steps)
        made = self.general.call(self._launch, *self._arrays, *self._tables)
        self._finish(self.general, [self.general.call(operator.getitem, made, n) for n in range(len(self._outputs))])

    def runs(self) -> int:
        return int(self._runs)

    def exact(self, binding: TapeBinding, arrays: Sequence[Array]) -> GuardProgram | None:
        """For arrays with the geometry of these. None if only the general program can launch it."""
        inputs = [arrays[place] for place in self._inputs]
        if binding.translation.flag is not None:
            return None
        # Arguments are looked at first, since they are what mostly tells a site's programs apart.
        program = GuardProgram()
        examples = dict(zip(self._arrays, arrays, strict=True))
        for step in self._prologue.steps:
            if step.name == "of_type" and step.operands[0] in examples:
                program.require_geometry(step.operands[0], examples.pop(step.operands[0]))
            else:
                program.steps.append(step)
        launch_start = len(program.steps)
        made = binding.write(program, [*self._input_slots(), *self._tables], inputs)
        program.miss_on(self._gives_up_on, launch_start)  # the general program will then give up
        self._finish(program, made)
        shapes = {slot: array.shape for slot, array in zip(self._arrays, arrays, strict=True)}
        return _with_scalars_made_directly(_with_shapes_folded(program, shapes))

    def _input_slots(self) -> list[Slot]:
        return [self._arrays[place] for place in self._inputs]

    def _finish(self, program: GuardProgram, made: Sequence[Slot]) -> None:
        program.extend(self._epilogue, dict(zip(self._outputs, made, strict=False)))

    def _launch(self, *given: Any) -> Sequence[Array]:
        arrays = given[: len(self._kinds)]
        if [(each.dtype, each.ndim) for each in arrays] != self._kinds:
            raise Miss
        inputs = [*[arrays[place] for place in self._inputs], *given[len(arrays) :]]
        try:
            binding = self._executable.bind(inputs)
            if binding is None:
                raise Miss
            binding.check(inputs)
            self._on_general_launch(self, binding, arrays, binding.launch is None)
            binding.link()
        except (UnsupportedError, NeedsAnotherTrace):  # a new recording will find out why
            raise Miss from None
        try:
            return binding.run(inputs)
        except self._gives_up_on:  # Python will raise it, with the user's own traceback
            raise GiveUp from None


def _with_shapes_folded(program: GuardProgram, shapes: Mapping[Slot, tuple[int, ...]]) -> GuardProgram:
    """Without the steps that an array's geometry settles: reading its shape, and guarding or passing on its sizes."""
    known: dict[Slot, Any] = {}
    rest = GuardProgram()
    rest.result = program.result
    for step in program.steps:
        match step.name, step.operands:
            case "call", (_, function, Slot() as array, str("shape")) if function is getattr and array in shapes:
                known[step.results[0]] = shapes[array]
            case "unpack", (Slot() as shape,) if shape in known:
                known.update(zip(step.results, known[shape], strict=True))
            case "scalar_array", (Slot() as size, *_) if size in known:
                known[step.results[0]] = np.asarray(known[size])
            case (("alike" | "within"), (Slot() as size, *_)) if size in known:
                pass  # the general program has just passed it, for these very sizes
            case _:
                rest.steps.append(step)
    return _resolved(rest, known, program.kept)


def _with_scalars_made_directly(program: GuardProgram) -> GuardProgram:
    """An array of no axes that only a launch sees, before its element is taken out, is a scalar from the start."""
    uses = Counter(each for step in program.steps for each in step.operands if type(each) is Slot)
    dtypes = {x.results[0]: x.operands[1] for x in program.steps if x.name == "new_array" and x.numbers == (0,)}
    arrays = {slot for slot, dtype in dtypes.items() if uses[slot] == 2 and dtype.isnative and dtype.kind != "b"}
    taken: dict[Slot, Slot] = {}
    for step in program.steps:
        match step.name, step.operands:
            case "call", (_, function, Slot() as array, tuple(())) if function is operator.getitem and array in arrays:
                taken[array] = step.results[0]
    rest, known = GuardProgram(), dict[Slot, Slot]()
    rest.result = program.result
    for step in program.steps:
        if step.name == "new_array" and (array := step.results[0]) in taken:
            known[array] = known[taken[array]] = rest.new_scalar(dtypes[array].type)
        elif not (step.results and step.results[0] in known):
            rest.steps.append(step)
    return _resolved(rest, known, program.kept)


def _resolved(program: GuardProgram, known: Mapping[Slot, object], kept: list[object]) -> GuardProgram:
    resolved = GuardProgram()
    resolved.kept = kept
    resolved.extend(program, known)
    return resolved
