"""One function's plans and machine code, each made once."""

from __future__ import annotations

from fusewright.cpu import target
from fusewright.cpu.machine import Library
from fusewright.cpu.program import Program, Source, generate
from fusewright.pipeline import Debug, Options, Planned, make_plan
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING
from fusewright.variants import Variant

_MOST_VARIANTS = 256


class Compiler:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.compiles = 0
        self._plans: BoundedDict[Variant, Planned] = BoundedDict(_MOST_VARIANTS)
        self._programs: BoundedDict[Variant, Program] = BoundedDict(_MOST_VARIANTS)
        self._libraries: BoundedDict[str, Library] = BoundedDict(_MOST_VARIANTS)

    def plan(self, variant: Variant) -> Planned:
        return self._plans.get(variant) or self._plans.put(variant, make_plan(variant, self.options))

    def program(self, variant: Variant) -> Program:
        if program := self._programs.get(variant):
            return program
        plan = self.plan(variant).plan
        source = generate(plan, target.host())
        return self._programs.put(variant, Program(plan, source, self._library(source) if source.steps else None))

    def _library(self, source: Source) -> Library:
        with COMPILING:
            if source.text not in self._libraries:
                if (debug := Debug.from_environment()).prints_code:
                    debug.show("LLVM", lambda: source.text)
                self._libraries.put(source.text, source.compile())
                self.compiles += 1
            return self._libraries[source.text]
