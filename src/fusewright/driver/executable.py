"""The way from a call to a launch, which is the same for a function, a model and a Dask task.

    guards   do the trace's assumptions hold for these sizes?
    plan     find or make the plan for their specialization key
    bind     generate the plan's code if it has none, and work out its parameters for these sizes
    launch   run it

A call like an earlier one finds its binding in a cache, and goes straight to the last step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

from fusewright.pickling import stable
from fusewright.support.bounded import BoundedDict
from fusewright.symbolic.dims import Values
from fusewright.targets.sizing.guards import GuardSet

if TYPE_CHECKING:
    from fusewright.targets.target import Launch, Program

Inputs = TypeVar("Inputs")
B = TypeVar("B")


@stable
class CacheInfo(NamedTuple):
    hits: int
    """Calls that needed no tracing."""
    traces: int
    compiles: int
    """Runs of the machine-code generator."""


class Compiled(Protocol):
    """A plan that this process has made (`Planned`), or one that it has read from the disk cache (`StoredPlan`)."""

    @property
    def guards(self) -> GuardSet: ...

    def program(self) -> Program: ...


C = TypeVar("C", bound=Compiled)


class Binding(Generic[C]):
    """A plan at the sizes of one call. Its code is not generated until it is to run, since a report needs none."""

    def __init__(self, planned: C, sizes: Values, device: int | None = None) -> None:
        self.planned, self.sizes, self._device = planned, sizes, device
        self.launch: Launch | None = None

    def link(self) -> Launch:
        if self.launch is None:
            self.launch = self.planned.program().bind(self.sizes, self._device)
        return self.launch


class Executable(ABC, Generic[Inputs, B]):
    """A traced graph, which serves every call that passes its guards.

    Each front end has a subclass that says how to read its `Inputs`, and what it keeps with a binding, in a `B`.
    """

    most_bindings = 1024

    def __init__(self, guards: GuardSet) -> None:
        self._guards = guards
        self._bindings: BoundedDict[Hashable, B] = BoundedDict(self.most_bindings)

    @abstractmethod
    def signature(self, inputs: Inputs) -> Hashable:
        """All that a binding depends on, such as exact shapes and strides. It must be quick."""

    @abstractmethod
    def measure(self, inputs: Inputs) -> Values | None:
        """The values of the graph's symbols, or None if the inputs do not even have the graph's form."""

    @abstractmethod
    def specialize(self, inputs: Inputs, sizes: Values) -> B | None:
        """For inputs that passed the guards: make their specialization key, and a `Binding` of the planner's answer."""

    def cached(self, inputs: Inputs) -> B | None:
        return self._bindings.get(self.signature(inputs))

    def bind(self, inputs: Inputs, is_traced_on: bool = False) -> B | None:
        """None if it does not serve these inputs. Those that it `is_traced_on` are known to pass its guards."""
        signature = self.signature(inputs)
        if (binding := self._bindings.get(signature)) is not None:
            return binding
        sizes = self.measure(inputs)
        if sizes is None or not (is_traced_on or self._guards.hold(sizes)):
            return None
        binding = self.specialize(inputs, sizes)
        return None if binding is None else self._bindings.put(signature, binding)
