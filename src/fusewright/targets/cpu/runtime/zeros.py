"""Finds the stages that only clear a result. Fresh pages are zero already, and cost nothing until they are touched."""

from __future__ import annotations

from fusewright.kernel.expr import Buffer, Expr, Number
from fusewright.kernel.loops import Stage, statements
from fusewright.schedule.plan import HostCall, Kernel, Plan, Repeat


def clearing_stages(plan: Plan) -> dict[Stage, Buffer]:
    """Those before any loop that store nothing but zeros, to an output in C order that nothing else has touched yet."""
    parts: list[Stage | HostCall] = []
    for step in plan.steps:
        if isinstance(step, Repeat):
            break
        parts += step.stages if isinstance(step, Kernel) else [step]
    outputs = zip(reversed(plan.arrays), reversed(plan.outputs), strict=False)
    untouched = {buffer for buffer, output in outputs if list(output.order) == sorted(output.order)}
    found: dict[Stage, Buffer] = {}
    for part in parts:
        buffers = part.buffers
        if isinstance(part, Stage) and len(buffers) == 1 and buffers[0] in untouched and _stores_zeros(part):
            found[part] = buffers[0]
        else:
            untouched.difference_update(buffers)
    return found


def _stores_zeros(stage: Stage) -> bool:
    forms = (each.form for each in statements(stage.body) if isinstance(each, Expr))
    return all(isinstance(each, Number) and not any(each.bits) for each in forms)
