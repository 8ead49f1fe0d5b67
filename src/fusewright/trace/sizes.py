"""Each axis of an argument is a symbol with a known value. Whatever tracing learns from the value becomes a guard."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape


class Guard(NamedTuple):
    """That a size expression is zero, or that it is at least zero."""

    size: Dim
    is_zero: bool

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = dims.evaluate(self.size, sizes)
        return value == 0 if self.is_zero else value >= 0


def size_name(number: int) -> str:
    """Axes are numbered through all arrays, in order."""
    return f"n{number}"


class Sizes:
    def __init__(self) -> None:
        self.guards: dict[Guard, None] = {}
        self.solved: dict[str, Dim] = {}
        """Symbols that the guards give in terms of the others."""
        self._values: dict[str, int] = {}

    def symbols_for(self, shape: Sequence[int]) -> Shape:
        names = [size_name(len(self._values) + axis) for axis in range(len(shape))]
        self._values |= zip(names, shape, strict=True)
        return tuple(map(dims.symbol, names))

    def peek(self, size: Dim) -> int:
        """The value, with no guard: only for what cannot affect the graph."""
        return dims.evaluate(size, self._values)

    def pin(self, size: Dim) -> int:
        """The value, for Python to use. The graph keeps the symbol, so that other sizes share its kernels."""
        self._guard(size - self.peek(size), is_zero=True)
        return self.peek(size)

    def is_nonnegative(self, size: Dim) -> bool:
        answer = self.peek(size) >= 0
        self._guard(size if answer else -size - 1, is_zero=False)
        return answer

    def is_empty(self, shape: Shape) -> bool:
        return not all(self.is_nonnegative(extent - 1) for extent in shape)

    def resolve(self, size: Dim) -> Dim:
        return dims.substitute(size, self.solved)

    def equate(self, a: Dim, b: Dim) -> None:
        """Require that two sizes, which are equal now, always are."""
        difference = self.resolve(a - b)
        self._guard(difference, is_zero=True)
        for name in sorted(dims.symbols(difference), key=list(self._values).index, reverse=True):
            sign = dims.coefficient(difference, name)
            rest = difference - sign * dims.symbol(name)
            if sign in (1, -1) and name not in dims.symbols(rest):
                solution = {name: -sign * rest}
                self.solved = {key: dims.substitute(size, solution) for key, size in self.solved.items()} | solution
                return

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        """NumPy's broadcasting: each extent must stay equal to the result's, or stay 1."""
        rank = max(map(len, shapes))
        result = []
        for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            open_extents = [extent for extent in extents if self.resolve(extent) != 1] or [1]
            chosen = next((extent for extent in open_extents if self.peek(extent) != 1), open_extents[0])
            if any(self.peek(extent) not in (1, self.peek(chosen)) for extent in open_extents):
                listed = " ".join(str(tuple(map(self.peek, shape))).replace(" ", "") for shape in shapes if shape)
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
            for extent in open_extents:
                self.equate(extent, chosen if self.peek(extent) == self.peek(chosen) else 1)
            result.append(chosen)
        return tuple(map(self.resolve, result))

    def _guard(self, size: Dim, is_zero: bool) -> None:
        if not isinstance(size, int) and (is_zero or not dims.is_nonnegative(size)):
            self.guards[Guard(size, is_zero)] = None
