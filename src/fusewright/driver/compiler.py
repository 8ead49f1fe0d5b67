"""One function's or one model's targets and plans, each made once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from fusewright.driver.pipeline import Options, Planned, make_plan
from fusewright.driver.specialization import SpecializationKey
from fusewright.support.bounded import Candidates
from fusewright.symbolic.dims import Values
from fusewright.targets.lookup import TargetFactory
from fusewright.targets.target import Target

_MOST_KEYS = 256


class Planner(Protocol):
    def __call__(self, key: SpecializationKey, sizes: Values, probes: Sequence[Values] = ()) -> Planned:
        """A plan whose own guards hold for the sizes. A new one is made to serve the `probes` too, if it can."""


class Compiler:
    """Nodes are interned, so equal graphs share a plan: a retraced function's, or a model's repeated layers."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._targets: dict[TargetFactory, Target] = {}
        self._plans: Candidates[tuple[Target, SpecializationKey], Planned] = Candidates(_MOST_KEYS)

    @property
    def compiles(self) -> int:
        return sum(target.compiles for target in list(self._targets.values()))

    def target(self, factory: TargetFactory) -> Target:
        return self._targets.get(factory) or self._targets.setdefault(factory, factory())

    def planner(self, factory: TargetFactory) -> Planner:
        return functools.partial(self._plan, self.target(factory))

    def _plan(self, target: Target, key: SpecializationKey, sizes: Values, probes: Sequence[Values] = ()) -> Planned:
        for planned in self._plans.get((target, key), ()):
            if planned.guards.hold(sizes):
                return planned
        return self._plans.add((target, key), make_plan(key, target, self.options, sizes, probes))
