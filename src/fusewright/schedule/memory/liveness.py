"""Liveness analysis for the arena, in which temporaries that are never live together overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright.kernel.expr import Buffer
from fusewright.schedule.plan import Kernel, Repeat, Step


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, range]:
    """The live range of each temporary, counted in stages and calls, in order of first use."""
    spans: dict[Buffer, range] = {}
    for moment, buffers in enumerate(_touched(steps)):
        for buffer in buffers:
            if buffer.kind == "temporary":
                spans[buffer] = range(spans[buffer].start if buffer in spans else moment, moment + 1)
    return spans


def _touched(steps: Sequence[Step]) -> Iterator[Sequence[Buffer]]:
    for step in steps:
        if isinstance(step, Kernel):
            yield from (stage.buffers for stage in step.stages)
        elif isinstance(step, Repeat):
            yield from (step.buffers, *_touched(step.steps), step.buffers)
        else:
            yield step.buffers
