"""One function's plans and machine code, each made once."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fusewright.algebra.dims import Values
from fusewright.algebra.sizes import all_hold
from fusewright.cpu import target
from fusewright.cpu.code import CodeStore
from fusewright.cpu.program import Program
from fusewright.pipeline import Options, Planned, make_plan
from fusewright.support.bounded import BoundedDict, Candidates
from fusewright.support.debug import Debug
from fusewright.variants import Variant

_MOST_VARIANTS = 256


class CacheInfo(NamedTuple):
    hits: int
    """Calls that needed no tracing."""
    traces: int
    compiles: int
    """Runs of the machine-code generator."""


class Compiler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.code = CodeStore()
        self._plans: Candidates[Variant, Planned] = Candidates(_MOST_VARIANTS)
        self._programs: BoundedDict[Planned, Program] = BoundedDict(_MOST_VARIANTS)

    def plan(self, variant: Variant, sizes: Values) -> Planned:
        fitting = (each for each in self._plans.get(variant, ()) if all_hold(each.guards, sizes))
        options = replace(self.options, tile=target.host().tile)
        return next(fitting, None) or self._plans.add(variant, make_plan(variant, options, sizes))

    def program(self, planned: Planned) -> Program:
        if program := self._programs.get(planned):
            return program
        code = self.code.code_for(planned.plan.stages, target.host(), _show_code)
        return self._programs.put(planned, Program(planned.plan, code))


def _show_code(text: str) -> None:
    if (debug := Debug.from_environment()).prints_code:
        debug.show("LLVM", lambda: text)
