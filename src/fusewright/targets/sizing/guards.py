"""Guards that are checked for each new size, as one size program."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Values
from fusewright.symbolic.sizes import Guard, PredicateGuard, all_hold
from fusewright.targets.sizing.program import SizeProgram
from fusewright.targets.sizing.writer import SizeWriter

_LARGEST_NUMBER = 1 << 56  # a slice that ends at the largest int64 gives guards that would overflow


class GuardSet:
    """Guards that must all hold. Their program is written when they are first checked, or pickled."""

    def __init__(self, guards: Iterable[Guard | PredicateGuard], varying: Mapping[str, int]) -> None:
        """`varying` has the symbols that change with loops, each with the number of those."""
        self.guards, self._varying = tuple(guards), varying

    def hold(self, sizes: Values) -> bool:
        program, others = self._compiled
        return program.run(sizes) is not None and all_hold(others, sizes)

    def __getstate__(self) -> dict[str, object]:
        return {"_compiled": self._compiled}

    @functools.cached_property
    def _compiled(self) -> tuple[SizeProgram, list[Guard | PredicateGuard]]:
        """With the guards that only Python can check."""
        writer, others = SizeWriter(self._varying), []
        for guard in self.guards:
            if not isinstance(guard, Guard) or _has_huge_numbers(guard.size):
                others.append(guard)
            else:
                writer.require(writer.smallest(guard.size))
                writer.require(-writer.largest(guard.size) if guard.is_zero else 0)
        return writer.finished(), others


def _has_huge_numbers(size: Dim) -> bool:
    parts = size, *(side for each in dims.compounds(size) for side in (each.left, each.right))
    return any(abs(count) > _LARGEST_NUMBER for part in parts for _, count in dims.terms(part))
