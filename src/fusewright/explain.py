"""What the compiler made of a call, for a person to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from fusewright.algebra import dims
from fusewright.algebra.dims import Values
from fusewright.errors import SourceLine, UnsupportedError
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Node
from fusewright.kernel.expr import Buffer, Load, Store, axes_in
from fusewright.kernel.loops import Loop, Stage, access, offsets_of, statements, tiles_in
from fusewright.kernel.printer import format_stage
from fusewright.ops import loops
from fusewright.ops.calls import Call, Check
from fusewright.ops.memory import Update
from fusewright.passes.decompose import decompose
from fusewright.schedule import arena
from fusewright.schedule.plan import HostCall, Kernel, Refusal, all_steps
from fusewright.schedule.survey import is_computed
from fusewright.segments import Binding


@dataclass(frozen=True)
class KernelReport:
    ops: list[str]
    """What went into it, in the order of computing."""
    lines: list[SourceLine]
    bytes_read: int
    bytes_written: int
    """Both are for one run."""
    loops: str
    """Its loop nests, as text."""
    runs: int = 1


@dataclass(frozen=True)
class CallReport:
    """A routine of NumPy's that the plan calls."""

    op: str
    line: SourceLine | None
    runs: int


@dataclass(frozen=True)
class FiredRule:
    rule: str
    line: SourceLine | None


@dataclass(repr=False)
class Report:
    """Bytes count each array once for each kernel, or each NumPy operation, that reads or writes it."""

    function: str
    kernels: list[KernelReport] = field(default_factory=list)
    bytes_moved: int = 0
    numpy_bytes_moved: int = 0
    temporary_bytes: int = 0
    rules: list[FiredRule] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    calls: list[CallReport] = field(default_factory=list)
    breaks: int = 0
    fallback: str | None = None

    def __repr__(self) -> str:
        if self.fallback:
            return f"{self.function} runs in plain NumPy: {self.fallback}"
        saving = f", {self.numpy_bytes_moved / self.bytes_moved:.1f} times as much" if self.bytes_moved else ""
        lines = [
            f"{self.function}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}, "
            f"{_bytes(self.bytes_moved)} moved (NumPy moves {_bytes(self.numpy_bytes_moved)}{saving})"
        ]
        for number, kernel in enumerate(self.kernels, start=1):
            traffic = f"reads {_bytes(kernel.bytes_read)}, writes {_bytes(kernel.bytes_written)}{_times(kernel.runs)}"
            lines += [f"  kernel {number}{_at(kernel.lines)}: {traffic}", f"    {_tally(kernel.ops) or 'copy'}"]
        lines += [f"  NumPy runs {each.op}{_at([each.line])}{_times(each.runs)}" for each in self.calls]
        if self.breaks:
            lines.append(f"  graph breaks, where Python needs a value: {self.breaks}")
        if self.temporary_bytes:
            lines.append(f"  temporaries: {_bytes(self.temporary_bytes)}")
        if self.rules:
            lines.append("  rules fired:")
            lines += [f"    {_tally([each.rule] * n)}{_at([each.line])}" for each, n in Counter(self.rules).items()]
        if self.refusals:
            lines.append("  not fused:")
            lines += [f"    {each.op}{_at([each.line])}: {each.reason}" for each in dict.fromkeys(self.refusals)]
        return "\n".join(lines)


def report(function: str, bindings: Iterable[Binding], fallback: UnsupportedError | None = None) -> Report:
    counts = Counter(bindings)
    made = Report(function, breaks=max(0, counts.total() - 1), fallback=str(fallback) if fallback else None)
    for binding, count in counts.items():
        planned, sizes = binding.planned, binding.sizes
        for step, times in all_steps(planned.plan.steps, count):
            runs = dims.evaluate(times, sizes)
            if isinstance(step, Kernel):
                made.kernels.append(kernel := _kernel_report(step, sizes, runs))
                made.bytes_moved += runs * (kernel.bytes_read + kernel.bytes_written)
            elif not isinstance(step.op, Check):
                made.calls.append(CallReport(step.op.name, step.line, runs))
                made.bytes_moved += runs * _call_bytes(step, sizes)
        made.numpy_bytes_moved += count * _unfused_bytes(planned.traced, sizes)
        made.temporary_bytes = max(made.temporary_bytes, arena.place(arena.lifetimes(planned.plan.steps), sizes)[1])
        made.rules += [FiredRule(str(origin.rule), origin.line) for origin in _rewrites(planned.optimized)]
        made.refusals += planned.plan.refusals
    return made


def _rewrites(graph: Graph) -> list[Origin]:
    inside = (origin for node in graph.nodes if isinstance(node.op, loops.Loop) for origin in _rewrites(node.op.turn))
    return [*graph.rewrites, *inside]


def _unfused_bytes(graph: Graph, sizes: Values) -> int:
    def moved(node: Node) -> int:
        if isinstance(node.op, loops.Loop):
            return dims.largest(node.op.turns, sizes) * _unfused_bytes(node.op.turn, sizes)
        touched = (node, *node.inputs) if is_computed(node) or isinstance(node.op, Call) else ()
        touched = node.inputs[1:2] * 2 if isinstance(node.op, Update) else touched
        return sum(dims.largest(each.type.nbytes, sizes) for each in touched if each.shape)

    return sum(map(moved, decompose(graph).nodes))


def _call_bytes(call: HostCall, sizes: Values) -> int:
    return sum(dims.largest(home.type.nbytes, sizes) for home in (*call.operands, *call.results))


def _kernel_report(kernel: Kernel, sizes: Values, runs: int) -> KernelReport:
    nodes = [node for node in kernel.nodes if is_computed(node)]
    read, written = (sum(_traffic(stage, sizes, kind) for stage in kernel.stages) for kind in (Load, Store))
    lines = sorted({line for node, line in kernel.nodes.items() if line and (is_computed(node) or node.op.bases)})
    return KernelReport(
        [node.op.name for node in nodes], lines, read, written, "\n".join(map(format_stage, kernel.stages)), runs
    )


def _traffic(stage: Stage, sizes: Values, kind: type[Load | Store]) -> int:
    """Bytes stored or loaded: as many elements as the accesses reach, and no more than each buffer has."""
    extents = {each.axis.name: each.axis.extent for each in statements(stage.body) if isinstance(each, Loop)}
    at_start = {**sizes, **dict.fromkeys(extents, 0)}
    touched = {
        (x.buffer, x.index, offsets_of(each)) for each in statements(stage.body) if isinstance(x := access(each), kind)
    }
    reached: Counter[Buffer] = Counter()
    for tile in tiles_in(stage.body) if kind is Load else ():
        reached.update({each.buffer: dims.largest(each.buffer.length, sizes) for each in (tile.left, tile.right)})
    for buffer, index, offsets in touched:
        if buffer.kind != "row" and (kind is Store or buffer.length != 1):
            axes = axes_in(index).union(*(each.free for each in offsets))
            reached[buffer] += dims.largest(dims.product(extents[name] for name in axes), at_start)
    return sum(min(n, dims.largest(buffer.length, sizes)) * buffer.dtype.itemsize for buffer, n in reached.items())


def _times(runs: int) -> str:
    return f", {runs:,} times" if runs > 1 else ""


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
