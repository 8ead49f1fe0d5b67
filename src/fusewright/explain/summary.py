"""The figures of a report, and its text."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal, TypeAlias

from fusewright.errors import SourceLine
from fusewright.explain.runs import Locate, ModelNode, Place, PlanRun, gathered, places_text
from fusewright.ir.graph import Graph, Origin
from fusewright.ir.node import Node
from fusewright.kernel.expr import Buffer, Load, Store, axes_in
from fusewright.kernel.loops import ForLoop, Stage, access, microkernels_in, offsets_of, statements
from fusewright.kernel.printer import format_stage
from fusewright.ops import loops
from fusewright.ops.calls import Call, Check
from fusewright.ops.memory import Update
from fusewright.passes.decompose import decompose
from fusewright.pickling import stable
from fusewright.schedule.fusion.analysis import is_computed
from fusewright.schedule.memory.liveness import lifetimes
from fusewright.schedule.plan import HostCall, Kernel, all_steps
from fusewright.support.text import counted, printable, tally
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.common import binding

Status: TypeAlias = Literal["compiled", "partly", "python"]


@stable
@dataclass(frozen=True)
class KernelReport:
    ops: list[str]
    """The ops that were fused into it, in the order in which they are computed."""
    lines: list[Place]
    bytes_read: int
    bytes_written: int
    """Both are for one run."""
    loops: str
    """Its loop nests, as text."""
    runs: int = 1


@stable
@dataclass(frozen=True)
class CallReport:
    """A routine of NumPy's that the plan calls."""

    op: str
    line: Place | None
    runs: int


@stable
@dataclass(frozen=True)
class FiredRule:
    rule: str
    line: Place | None


@stable
@dataclass(frozen=True)
class NotFused:
    op: str
    line: Place | None
    reason: str


@stable
@dataclass(frozen=True)
class LineReport:
    """A line of the function, or of a helper."""

    file: str
    line: int
    text: str
    status: Status | None
    """None if it has no statement that the call reached."""
    reasons: list[str]
    """Why Python runs it. There are none if it only had no arithmetic on arrays."""


@dataclass
class LoopReport:
    """A `for` or a `while` that runs in machine code."""

    line: SourceLine
    is_parallel: bool
    """Whether its iterations are shared among threads."""
    is_vectorized: bool
    obstacle: str
    """The dependence, or whatever else keeps it from being both."""

    def __str__(self) -> str:
        ways = [name for name, holds in (("parallel", self.is_parallel), ("vectorized", self.is_vectorized)) if holds]
        lacking = f", not {'vectorized' if self.is_parallel else 'parallel'}" if len(ways) == 1 else ""
        because = f": {self.obstacle}" if self.obstacle else ""
        return f"loop{_at([self.line])}: {' and '.join(ways) or 'sequential'}{lacking}{because}"


@dataclass(repr=False)
class ReportData:
    """A report's fields. Bytes count an array once for each kernel, or NumPy operation, that reads or writes it."""

    function: str
    kernels: list[KernelReport] = field(default_factory=list)
    bytes_moved: int = 0
    numpy_bytes_moved: int = 0
    temporary_bytes: int = 0
    rules: list[FiredRule] = field(default_factory=list)
    refusals: list[NotFused] = field(default_factory=list)
    calls: list[CallReport] = field(default_factory=list)
    breaks: int = 0
    fallback: str | None = None
    source: Sequence[LineReport] = ()  # older pickles lack these three, and find the defaults on the class
    stopped_at: SourceLine | None = None
    loops: Sequence[LoopReport] = ()

    def __repr__(self) -> str:
        lines = [f"{self.function} runs in plain NumPy: {self.fallback}"] if self.fallback else self._summary()
        if self.stopped_at:
            lines.append(f"  stopped in a long loop{_at([self.stopped_at])}, so the counts are of its first turns")
        return "\n".join(map(printable, [*lines, *_listing(self.source)]))

    def _summary(self) -> list[str]:
        saving = f", {self.numpy_bytes_moved / self.bytes_moved:.1f} times as much" if self.bytes_moved else ""
        lines = [
            f"{self.function}: {counted(len(self.kernels), 'kernel')}, "
            f"{bytes_text(self.bytes_moved)} moved (NumPy moves {bytes_text(self.numpy_bytes_moved)}{saving})"
        ]
        for number, kernel in enumerate(self.kernels, start=1):
            traffic = f"reads {bytes_text(kernel.bytes_read)}, writes {bytes_text(kernel.bytes_written)}"
            lines.append(f"  kernel {number}{_at(kernel.lines)}: {traffic}{_times(kernel.runs)}")
            lines.append(f"    {tally(kernel.ops) or 'copy'}")
        if self.loops and not self.kernels:
            lines = [f"{self.function}: {counted(len(self.loops), 'loop')} in machine code"]
        lines += [f"  {each}" for each in self.loops]
        lines += [f"  NumPy runs {each.op}{_at([each.line])}{_times(each.runs)}" for each in self.calls]
        if self.breaks:
            lines.append(f"  graph breaks, where Python needs a value: {self.breaks}")
        if self.temporary_bytes:
            lines.append(f"  temporaries: {bytes_text(self.temporary_bytes)}")
        if self.rules:
            lines.append("  rules fired:")
            for rule, places in gathered((each.rule, each.line) for each in self.rules):
                lines.append(f"    {tally([rule] * len(places))}{_at(dict.fromkeys(places))}")
        if self.refusals:
            lines.append("  not fused:")
            for (op, reason), places in gathered(((each.op, each.reason), each.line) for each in self.refusals):
                lines.append(f"    {op}{_at(dict.fromkeys(places))}: {reason}")
        return lines


def _listing(source: Sequence[LineReport]) -> Iterator[str]:
    """Each stretch of lines under the name of its file, with each reason under its line."""
    for (file, _), pairs in itertools.groupby(enumerate(source), lambda pair: (pair[1].file, pair[1].line - pair[0])):
        stretch = [each for _, each in pairs]
        above: list[str] = []
        texts = textwrap.dedent("\n".join(each.text.expandtabs(4) for each in stretch)).split("\n")
        yield f"  {PurePath(file).name}"
        for each, text in zip(stretch, texts, strict=True):
            margin = f"  {each.line:>6}  {each.status or '':<8}  "
            yield (margin + text).rstrip()
            indent = " " * (len(margin) + len(text) - len(text.lstrip()))
            yield from (f"{indent}^ {'as above' if [reason] == above else reason}" for reason in each.reasons)
            above = each.reasons


def add_plan(made: ReportData, run: PlanRun) -> None:
    planned, sizes, count, locate = run.planned, run.sizes, run.runs, run.locate
    for step, times in all_steps(planned.plan.steps, count):
        runs = dims.evaluate(times, sizes)
        if isinstance(step, Kernel):
            kernel = kernel_report(step, sizes, runs, locate)
            made.kernels.append(kernel)
            made.bytes_moved += runs * (kernel.bytes_read + kernel.bytes_written)
        elif not isinstance(step.op, Check):
            made.calls.append(CallReport(step.op.name, locate(step.line), runs))
            made.bytes_moved += runs * call_bytes(step, sizes)
    made.numpy_bytes_moved += count * _unfused_bytes(planned.traced, sizes)
    made.temporary_bytes = max(made.temporary_bytes, binding.place(lifetimes(planned.plan.steps), sizes)[1])
    made.rules += [FiredRule(str(origin.rule), locate(origin.line)) for origin in _rewrites(planned.optimized)]
    made.refusals += [NotFused(each.op, locate(each.line), each.reason) for each in planned.plan.refusals]


def _rewrites(graph: Graph) -> list[Origin]:
    inside = (origin for node in graph.nodes if isinstance(node.op, loops.Loop) for origin in _rewrites(node.op.body))
    return [*graph.rewrites, *inside]


def kernel_report(kernel: Kernel, sizes: Values, runs: int, locate: Locate) -> KernelReport:
    nodes = [node for node in kernel.nodes if is_computed(node)]
    read, written = (sum(_stage_bytes(stage, sizes, kind) for stage in kernel.stages) for kind in (Load, Store))
    lines = sorted({line for node, line in kernel.nodes.items() if line and (is_computed(node) or node.op.bases)})
    places = list(dict.fromkeys(filter(None, map(locate, lines))))
    if not places:  # it only moves data
        moved = (locate(line) for node, line in kernel.nodes.items() if node.inputs)
        places = list(dict.fromkeys(each for each in moved if isinstance(each, ModelNode)))
    ops = [each.op for each in places if isinstance(each, ModelNode)] or [node.op.name for node in nodes]
    return KernelReport(ops, places, read, written, "\n".join(map(format_stage, kernel.stages)), runs)


def _times(runs: int) -> str:
    return f", {runs:,} times" if runs > 1 else ""


def bytes_text(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _at(places: Iterable[Place | None]) -> str:
    text = places_text(places)
    return f" ({text})" if text else ""


# Memory traffic, counted from shapes alone


def _stage_bytes(stage: Stage, sizes: Values, kind: type[Load | Store]) -> int:
    """Bytes stored or loaded: as many elements as the accesses reach, and no more than each buffer has."""
    extents = {each.axis.name: each.axis.extent for each in statements(stage.body) if isinstance(each, ForLoop)}
    at_start = {**sizes, **dict.fromkeys(extents, 0)}
    accesses = ((access(each), each) for each in statements(stage.body))
    touched = {(x.buffer, x.index, offsets_of(each)) for x, each in accesses if isinstance(x, kind)}
    reached: Counter[Buffer] = Counter()
    for tile in microkernels_in(stage.body) if kind is Load else ():
        reached.update({each.buffer: dims.largest(each.buffer.length, sizes) for each in (tile.left, tile.right)})
    for buffer, index, offsets in touched:
        if buffer.kind != "row" and (kind is Store or buffer.length != 1):
            axes = axes_in(index).union(*(each.free for each in offsets))
            reached[buffer] += dims.largest(dims.product(extents[name] for name in axes), at_start)
    return sum(min(n, dims.largest(buffer.length, sizes)) * buffer.dtype.itemsize for buffer, n in reached.items())


def _unfused_bytes(graph: Graph, sizes: Values) -> int:
    """What NumPy moves, with one pass over memory for each operation."""

    def moved(node: Node) -> int:
        if isinstance(node.op, loops.Loop):
            return dims.largest(node.op.trip_count, sizes) * _unfused_bytes(node.op.body, sizes)
        touched = (node, *node.inputs) if is_computed(node) or isinstance(node.op, Call) else ()
        touched = node.inputs[1:2] * 2 if isinstance(node.op, Update) else touched
        return sum(dims.largest(each.type.nbytes, sizes) for each in touched if each.shape)

    return sum(map(moved, decompose(graph).nodes))


def call_bytes(call: HostCall, sizes: Values) -> int:
    return sum(dims.largest(memref.type.nbytes, sizes) for memref in (*call.operands, *call.results))
