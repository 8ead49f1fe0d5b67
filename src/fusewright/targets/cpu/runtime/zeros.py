"""Finds the stages that only clear a result. Fresh pages are zero already, and cost nothing until they are touched."""

from __future__ import annotations

import itertools

from fusewright.kernel.expr import Buffer, Expr, Number
from fusewright.kernel.loops import Stage, expressions_in
from fusewright.schedule.plan import Kernel, Plan, Repeat


def clearing_stages(plan: Plan) -> dict[Stage, Buffer]:
    """Those before any loop that store nothing but zeros, to an output in C order that nothing else has touched yet."""
    outputs = zip(reversed(plan.arrays), reversed(plan.outputs), strict=False)
    untouched = {buffer for buffer, output in outputs if list(output.order) == sorted(output.order)}
    found: dict[Stage, Buffer] = {}
    for step in itertools.takewhile(lambda step: untouched and not isinstance(step, Repeat), plan.steps):
        for part in step.stages if isinstance(step, Kernel) else [step]:
            buffers = part.buffers
            is_first = len(buffers) == 1 and buffers[0] in untouched
            if is_first and isinstance(part, Stage) and all(map(_is_zero, expressions_in(part.body))):
                found[part] = buffers[0]
            else:
                untouched.difference_update(buffers)
    return found


def _is_zero(value: Expr) -> bool:
    return isinstance(value.form, Number) and not any(value.form.bits)
