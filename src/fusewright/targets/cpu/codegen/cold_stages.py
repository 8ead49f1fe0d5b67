"""Which stages LLVM need not optimize. That halves its time on them, and costs a model up to 3% of its speed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from fusewright.kernel.expr import at_first_iteration
from fusewright.kernel.loops import ForLoop, Microkernel, Stage, Statement, work
from fusewright.symbolic import dims
from fusewright.symbolic.dims import SMALL_EXTENT, Dim

_MOSTLY = 0.8  # of a plan's work
_COLD_SHARE = 1 / 64


def cold_stages(uses: Mapping[Stage, int]) -> set[Stage]:
    """Those that are not worth optimizing: the lighter ones of a plan whose work is mostly done by microkernels."""

    def in_microkernels(part: Statement) -> int:
        if isinstance(part, ForLoop):
            return _supposed(part.axis.extent) * sum(map(in_microkernels, part.body))
        return cast(int, work([part], _supposed)) if isinstance(part, Microkernel) else 0

    each = {stage: cast(int, work(stage.body, _supposed)) for stage in uses}
    own = {stage: count * (each[stage] - sum(map(in_microkernels, stage.body))) for stage, count in uses.items()}
    total = sum(count * each[stage] for stage, count in uses.items())
    is_mostly_products = sum(own.values()) < (1 - _MOSTLY) * total
    return {stage for stage in uses if is_mostly_products and own[stage] < _COLD_SHARE * total}


def _supposed(size: Dim) -> int:
    """Code serves all sizes, so they are taken to be small, where products count for least.

    They may be too small for the plan's guards, and then a size can be negative or have no value.
    """
    with suppress(ZeroDivisionError):
        value: int = dims.evaluate(at_first_iteration(size), defaultdict(lambda: SMALL_EXTENT))
        if value >= 0:
            return value
    return SMALL_EXTENT
