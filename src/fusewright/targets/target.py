"""The interface between the compiler and a back end.

The driver asks a `Target` how to optimize and schedule a graph, and then takes the plan through three steps:

    program = target.compile(plan, host_scalars)    once for each plan, whatever the sizes
    launch = program.bind(sizes, device)            once for each set of sizes
    outputs = launch(inputs)                        on every call

A plan (`schedule/plan.py`) is a list of kernels, library calls and loops over those. A kernel's stages are loop nests
of scalar expressions (`kernel/`), which name no size and no address. So a back end must generate code for a stage, and
have a way to pass it its parameters. `common/binding.py` works out their values, and runs through the loops.
A model's loop on a condition comes as `BoundJump` rows, which a back end that runs models must follow.

`cpu/target.py` is the shorter example. `tests/targets/test_target.py` plugs in a third back end, an interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from fusewright.ir.types import Array
from fusewright.ops.products import TileShape
from fusewright.passes.manager import Pass
from fusewright.schedule.plan import Kernel, Plan
from fusewright.schedule.scheduler import Capabilities
from fusewright.support.debug import Debug
from fusewright.support.guard_program import GuardProgram, Slot
from fusewright.symbolic.dims import Values

if TYPE_CHECKING:
    from fusewright.kernel.statements import Nest, SideExit

T = TypeVar("T")

Launch: TypeAlias = Callable[[Sequence[Array]], list[Array]]
"""Runs a plan, from any thread, on inputs with the sizes and strides that it was bound to.

It returns a new array for each of the plan's outputs. Scratch arrays may follow them.
"""


WriteCheck: TypeAlias = Callable[[Sequence[Array]], None]


class Program(Protocol):
    """A plan with its machine code."""

    def bind(self, sizes: Values, device: int | None) -> Launch:
        """`sizes` gives each symbol's value. `device` is the number of the accelerator with the inputs, if any."""


class Target(Protocol):
    """One function's or one model's use of a back end. It owns their machine code, which is freed with it.

    It is made with no arguments. If the machine cannot run its code, that raises `UnsupportedError`, upon which a
    function falls back to NumPy, or `DeviceError`.
    """

    @property
    def passes(self) -> Sequence[Pass]:
        """Graph passes of its own, which run before all others."""

    @property
    def tile(self) -> TileShape:
        """The register tile of its matrix microkernel, or `WHOLE` to leave matrix products to library calls."""

    @property
    def capabilities(self) -> Capabilities:
        """Which loop transformations the scheduler should apply."""

    @property
    def compiles(self) -> int:
        """How often it has run its code generator, for `cache_info`."""

    def compile(self, plan: Plan, host_scalars: Collection[int]) -> Program:
        """`host_scalars` are the places of the inputs that have no axes and are always NumPy's, as a float is."""

    def write_check(self, examples: Sequence[Array], written: Collection[int], used: Collection[int]) -> WriteCheck:
        """A function that raises unless a launch may write to its inputs, which have the examples' shapes and strides.

        `written` and `used` are places among them. `common/aliasing.py` has the check itself, and its exceptions.
        """

    def source(self, kernel: Kernel, plan: Plan, host_scalars: Collection[int], sizes: Values) -> tuple[str, str]:
        """The language and the text of the code for one of the plan's kernels, for a report."""


@runtime_checkable
class InlineLaunch(Protocol):
    """Optional: a launch on NumPy arrays that the dispatch fast path can make without entering Python."""

    def emit(self, guards: GuardProgram, inputs: Sequence[Array | Slot]) -> list[Slot]:
        """Append the steps of a call to the guard program, and give the slots of its results."""


TimedLaunch: TypeAlias = Callable[[Sequence[Array]], tuple[list[Array], list[tuple[int, float]]]]
"""A launch that also gives each kernel and call that ran, as its place in `binding.unrolled` and its seconds."""


@runtime_checkable
class ProfilingLaunch(Protocol):
    """Optional: a launch that `fusewright bench` can time step by step."""

    def timed(self, lengths: Sequence[int]) -> TimedLaunch:
        """`lengths` has the number of rows of each step in `binding.unrolled`."""


class NestOutcome(NamedTuple):
    """How a run of a loop nest has ended."""

    exit: SideExit
    values: Sequence[Any]
    buffers: Sequence[int]
    """The address and then the capacity of each."""
    blamed: Hashable
    """The site of the assumption that failed, if that is the reason."""
    iterations: int
    interruption: BaseException | None
    """What a signal's handler has raised."""


class NestProgram(Protocol):
    def run(self, parameters: Sequence[float], watch: Callable[[], bool], take: Callable[[NestOutcome], T]) -> T:
        """`watch` is asked now and then whether to leave. The buffers are freed once `take` returns."""


@runtime_checkable
class CompilesNests(Protocol):
    """Optional: a target that runs loop nests with control flow of their own (`kernel/statements.py`)."""

    def compile_nest(self, nest: Nest) -> NestProgram: ...


def show_code(language: str, text: str) -> None:
    """A target calls this with the code that it generates, for `FUSEWRIGHT_DEBUG=code`."""
    debug = Debug.from_environment()
    if debug.prints_code:
        debug.show(language, lambda: text)
