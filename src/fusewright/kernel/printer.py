"""The loop IR as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fusewright.kernel import expr
from fusewright.kernel.expr import AXIS_MARK, Buffer, Expr, Store, axes_in
from fusewright.kernel.loops import ForLoop, Microkernel, Reload, Stage, Statement, loops_in
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Compound, Dim


def format_stage(stage: Stage) -> str:
    """Long size expressions are given names, which are defined in the first lines."""
    text = "\n".join(_Printer(stage).lines(stage.body, ""))
    extents = (loop.axis.extent for loop in loops_in(stage.body))
    legend: list[tuple[str, str]] = []
    for size in sorted({str(each) for extent in extents for each in _compound_sizes(extent)}, key=len):
        for name, meaning in legend:
            size = size.replace(meaning, name)
        legend.append((f"m{len(legend)}", size))
        text = text.replace(size, legend[-1][0])
    return "".join(f"{name} = {meaning}\n" for name, meaning in legend) + text.replace(AXIS_MARK, "")


def _compound_sizes(size: Dim) -> Iterator[Compound]:
    """Those that are long enough to deserve a name: the lengths and counts of chunks."""
    return (each for each in dims.compounds(size) if not axes_in(each.left, each.right))


class _Printer:
    def __init__(self, stage: Stage) -> None:
        self._names: dict[Expr, str] = {}
        self._grid = stage.grid

    def lines(self, body: list[Statement], indent: str) -> Iterator[str]:
        for statement in body:
            match statement:
                case ForLoop(axis, inner, accumulators):
                    yield f"{indent}{'parallel ' * (statement in self._grid)}for {axis.name} < {axis.extent}:"
                    yield from self.lines(inner, indent + "    ")
                    for each in accumulators:
                        yield f"{indent}    {self._name(each.result)} {each.reducer.name}= {self._list(each.item)}"
                case Store(buffer, _, index, value):
                    yield f"{indent}{self._element(buffer, index, statement.operands[1:])} = {self._name(value)}"
                case Microkernel(sums, depth, left, right):
                    factors = " * ".join(self._element(each.buffer, each.index, ()) for each in (left, right))
                    ranges = ", ".join(f"{each.name} < {each.extent}" for each in depth)
                    yield f"{indent}{sums.name} = sum({factors} for {ranges})"
                case Reload(reloaded, source):
                    yield f"{indent}{self._name(reloaded)} = {source.buffer.name}[{source.index}]"
                case Expr():
                    yield f"{indent}{self._name(statement)}: {statement.dtype} = {self._formula(statement)}"

    def _formula(self, scalar: Expr) -> str:
        match scalar.form:
            case expr.Number(value):
                return str(value)
            case expr.SymbolicNumber(bits):
                return f"bits({bits})"
            case expr.Position(index):
                return f"{index} >= 0" if scalar.dtype.kind == "b" else str(index)
            case expr.TableRef(buffer, index, stride):
                return f"{buffer.name}[{index}::{stride}]"
            case expr.Load(buffer, index):
                return self._element(buffer, index, scalar.operands)
            case expr.Apply(function) | expr.ChaseExpr(function) | expr.Combine(function) | expr.ScanExpr(function):
                return f"{function.name}({self._list(scalar.operands)})"
            case expr.StateField(place):
                return f"{self._list(scalar.operands)}.{place}"
        raise AssertionError("a reduction is printed as its loop")

    def _element(self, buffer: Buffer, index: Dim, offsets: Iterable[Expr]) -> str:
        return f"{buffer.name}[{' + '.join([str(index), *map(self._name, offsets)])}]"

    def _name(self, scalar: Expr) -> str:
        return self._names.setdefault(scalar, f"v{len(self._names)}")

    def _list(self, exprs: Iterable[Expr]) -> str:
        return ", ".join(map(self._name, exprs))
