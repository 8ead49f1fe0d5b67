"""Places temporaries in one block of memory, where those that are never live together overlap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.algebra import dims
from fusewright.kernel.expr import Buffer
from fusewright.kernel.loops import Stage

ALIGNMENT = 64


def aligned(byte_count: int) -> int:
    return -(-byte_count // ALIGNMENT) * ALIGNMENT


def lifetimes(stages: Sequence[Stage]) -> dict[Buffer, range]:
    """The stages during which each temporary holds a value, in order of birth."""
    spans: dict[Buffer, range] = {}
    for step, stage in enumerate(stages):
        for buffer in stage.buffers:
            if buffer.kind == "temporary":
                spans[buffer] = range(spans[buffer].start if buffer in spans else step, step + 1)
    return spans


def place(spans: Mapping[Buffer, range], sizes: Mapping[str, int]) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset, in the first gap that fits it, and the size of the arena."""
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, and the first stage at which it is free
    total = 0
    for buffer, span in spans.items():
        live = sorted(block for block in live if block[2] > span.start)
        size, offset = aligned(dims.evaluate(buffer.nbytes, sizes)), 0
        for start, end, _ in live:
            if start - offset >= size:
                break
            offset = end
        offsets[buffer], total = offset, max(total, offset + size)
        live.append((offset, offset + size, span.stop))
    return offsets, total
