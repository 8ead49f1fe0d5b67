"""What the compiler made of a call, for a person to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from fusewright.algebra import dims
from fusewright.errors import SourceLine
from fusewright.ir.graph import Graph
from fusewright.kernel.expr import Buffer, Load, Store, axes_in
from fusewright.kernel.loops import Loop, Stage, accesses, statements
from fusewright.kernel.printer import format_stage
from fusewright.passes.decompose import decompose
from fusewright.schedule import arena
from fusewright.schedule.plan import Kernel, Plan
from fusewright.schedule.survey import is_computed


@dataclass(frozen=True)
class KernelReport:
    ops: list[str]
    """What went into it, in the order of computing."""
    lines: list[SourceLine]
    bytes_read: int
    bytes_written: int
    loops: str
    """Its loop nests, as text."""


@dataclass(frozen=True)
class FiredRule:
    rule: str
    line: SourceLine | None


@dataclass(frozen=True)
class Refusal:
    """An intermediate that is stored rather than fused into its readers."""

    op: str
    line: SourceLine | None
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """Bytes count each array once for each kernel, or each NumPy operation, that reads or writes it."""

    function: str
    kernels: list[KernelReport]
    bytes_moved: int
    numpy_bytes_moved: int
    temporary_bytes: int
    rules: list[FiredRule]
    refusals: list[Refusal]

    def __repr__(self) -> str:
        saving = f", {self.numpy_bytes_moved / self.bytes_moved:.1f} times as much" if self.bytes_moved else ""
        lines = [
            f"{self.function}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}, "
            f"{_bytes(self.bytes_moved)} moved (NumPy moves {_bytes(self.numpy_bytes_moved)}{saving})"
        ]
        for number, kernel in enumerate(self.kernels, start=1):
            traffic = f"reads {_bytes(kernel.bytes_read)}, writes {_bytes(kernel.bytes_written)}"
            lines += [f"  kernel {number}{_at(kernel.lines)}: {traffic}", f"    {_tally(kernel.ops) or 'copy'}"]
        if self.temporary_bytes:
            lines.append(f"  temporaries: {_bytes(self.temporary_bytes)}")
        if self.rules:
            lines.append("  rules fired:")
            lines += [f"    {_tally([each.rule] * n)}{_at([each.line])}" for each, n in Counter(self.rules).items()]
        if self.refusals:
            lines.append("  not fused:")
            lines += [f"    {each.op}{_at([each.line])}: {each.reason}" for each in dict.fromkeys(self.refusals)]
        return "\n".join(lines)


def report(function: str, traced: Graph, optimized: Graph, plan: Plan, sizes: Mapping[str, int]) -> Report:
    kernels = [_kernel_report(kernel, optimized, sizes) for kernel in plan.kernels]
    unfused = [node for node in decompose(traced).nodes if is_computed(node)]
    return Report(
        function,
        kernels,
        sum(kernel.bytes_read + kernel.bytes_written for kernel in kernels),
        sum(dims.evaluate(each.type.nbytes, sizes) for node in unfused for each in (node, *node.inputs) if each.shape),
        arena.place(arena.lifetimes(plan.stages), sizes)[1],
        [FiredRule(str(origin.rule), origin.line) for origin in optimized.rewrites],
        [
            Refusal(node.op.name, optimized.origin(node).line, reason)
            for node, reason in reversed(plan.refusals.items())
        ],
    )


def _kernel_report(kernel: Kernel, graph: Graph, sizes: Mapping[str, int]) -> KernelReport:
    nodes = [node for node in kernel.nodes if is_computed(node)]
    read, written = (sum(_traffic(stage, sizes, kind) for stage in kernel.stages) for kind in (Load, Store))
    lines = sorted({line for node in nodes if (line := graph.origin(node).line)})
    loops = "\n".join(map(format_stage, kernel.stages))
    return KernelReport([node.op.name for node in nodes], lines, read, written, loops)


def _traffic(stage: Stage, sizes: Mapping[str, int], kind: type[Load | Store]) -> int:
    """Bytes stored or loaded: as many elements as the accesses reach, and no more than each buffer has."""
    extents = {each.axis.name: each.axis.extent for each in statements(stage.body) if isinstance(each, Loop)}
    at_start = {**sizes, **dict.fromkeys(extents, 0)}
    reached: Counter[Buffer] = Counter()
    for buffer, index in {(each.buffer, each.index) for each in accesses(stage.body) if isinstance(each, kind)}:
        if buffer.kind != "row" and (kind is Store or buffer.length != 1):
            reached[buffer] += dims.element_count(tuple(extents[name] for name in axes_in(index)), at_start)
    return sum(min(n, dims.evaluate(buffer.length, sizes)) * buffer.dtype.itemsize for buffer, n in reached.items())


def _bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in Counter(names).items())


def _at(lines: Iterable[SourceLine | None]) -> str:
    by_file: dict[str, list[int]] = {}
    for line in filter(None, lines):
        by_file.setdefault(PurePath(line.file).name, []).append(line.line)
    spans = [f"{file}:{min(at)}" + (f"-{max(at)}" if len(at) > 1 else "") for file, at in by_file.items()]
    return f" ({', '.join(spans)})" if spans else ""
