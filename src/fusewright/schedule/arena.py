"""Places temporaries in one block of memory, where those that are never live together overlap."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fusewright.algebra import dims
from fusewright.algebra.dims import Values
from fusewright.kernel.expr import Buffer
from fusewright.schedule.plan import Kernel, Repeat, Step

ALIGNMENT = 64


def aligned(byte_count: int) -> int:
    return -(-byte_count // ALIGNMENT) * ALIGNMENT


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, range]:
    """The moments during which each temporary holds a value, in order of birth."""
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


def place(spans: Mapping[Buffer, range], sizes: Values) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, in the first gap that fits it, and the size of the arena."""
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, and the first stage at which it is free
    total = 0
    for buffer, span in spans.items():
        live = sorted(block for block in live if block[2] > span.start)
        size, offset = aligned(dims.largest(buffer.nbytes, sizes)), 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        offsets[buffer], total = offset, max(total, offset + size)
        live.append((offset, offset + size, span.stop))
    return offsets, total
