"""Fills in the listings of docs/tour.md, by compiling the function on that page. Run it after changing the compiler.

A listing is the block that follows a comment such as `<!-- listing: traced -->`. The code that is shown is generated
for AVX2 and bound for two threads, whatever the host, so the page is the same on any machine.
"""

import contextlib
import re
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from fusewright.driver import compiler
from fusewright.ir.printer import format_graph
from fusewright.kernel.expr import AXIS_MARK, ReductionExpr, at_first_iteration
from fusewright.kernel.loops import Stage, work
from fusewright.kernel.printer import _Printer, format_stage
from fusewright.passes.manager import PassManager
from fusewright.schedule import scheduler
from fusewright.schedule.loops.stores import expressions
from fusewright.schedule.plan import Kernel
from fusewright.targets.cpu.codegen import llvm, machine
from fusewright.targets.cpu.codegen.code import EntryPoint, StageCode
from fusewright.targets.cpu.codegen.processors import AVX2
from fusewright.targets.cpu.codegen.stage import write_stage
from fusewright.targets.cpu.codegen.vectorization import choose_vectors
from fusewright.targets.cpu.runtime import program
from fusewright.targets.cpu.runtime.binder import _CpuBinder

PAGE = Path(__file__).resolve().parents[1] / "docs/tour.md"
LISTING = re.compile(r"(<!-- listing: (.+?) -->\n```\w+\n)(.*?)(^```)", re.DOTALL | re.MULTILINE)
THREADS = 2


@contextlib.contextmanager
def recording(owner, name):
    """Gives a list that gets the arguments and the result of each call of that function."""
    calls, function = [], getattr(owner, name)

    def recorded(*arguments, **keywords):
        calls.append((arguments, function(*arguments, **keywords)))
        return calls[-1][1]

    with mock.patch.object(owner, name, recorded):
        yield calls


def listings(source):
    """Each listing's text, by its name."""
    with (
        tempfile.TemporaryDirectory() as folder,
        recording(compiler, "make_plan") as plans,
        recording(PassManager, "run") as pipelines,
        recording(scheduler, "lower") as lowerings,
        recording(scheduler, "build_loop_nest") as nests,
    ):
        (script := Path(folder) / "softmax.py").write_text(source, encoding="utf-8")
        runpy.run_path(str(script))
    [((key, _, _, sizes, _), planned)], [((_, given, passes), _)] = plans, pipelines
    [((group, *_), stores)], [((transformed,), stage)] = lowerings, nests
    return {
        "traced": format_graph(key.graph),
        "key": key_text(key, sizes),
        "specialized": format_graph(given),
        **after_each_pass(given, passes),
        "fused": group_text(group, planned.optimized),
        "stores": stores_text(stores),
        "transformed": stores_text(transformed),
        "loops": format_stage(stage),
        **code_of(stage, planned.plan, sizes),
    }


def key_text(key, sizes):
    strides = ", ".join(map(str, key.layouts[0].strides))
    return f"small extents: {dict(key.small_extents)}\nstrides in bytes: ({strides})\nthis call's sizes: {sizes}"


def after_each_pass(graph, passes):
    """The list of passes, and the graph after each one that changes it, as `pass 2`."""
    found, lines = {}, []
    for number, (name, run) in enumerate(passes, start=1):
        before, graph = graph, run(graph)
        fired = [each.rule for each in graph.rewrites[len(before.rewrites) :]]
        lines.append(f"{number:2}  {name:24}{', '.join(fired) or 'changes the graph' * (graph != before)}".rstrip())
        if graph != before:
            found[f"pass {number}"] = format_graph(graph)
    return {"passes": "\n".join(lines), **found}


def group_text(group, graph):
    names = {node: f"%{number}" for number, node in enumerate(dict.fromkeys((*graph.inputs, *graph.nodes)))}

    def element(node, index):
        return f"{names[node]}[{', '.join(map(str, index))}]"

    lines = []
    for site in reversed(group.sites):
        operands = ", ".join(element(*each) for each in site.reads)
        over = f" for {ranges(site.reduced)}" if site.reduced else ""
        lines.append(f"{element(site.node, site.index)} = {site.node.op.name}({operands}{over})")
    lines += [f"store {element(each.node, each.index)} for {ranges(each.nest)}" for each in group.writes]
    return "\n".join(lines).replace(AXIS_MARK, "")


def ranges(axes):
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes)


class UnorderedPrinter(_Printer):
    """Before there are loops, a reduction is an expression like any other."""

    def _formula(self, expr):
        if isinstance(expr.form, ReductionExpr):
            return f"{expr.form.reducer.name}({self._list(expr.operands)} for {ranges(expr.form.axes)})"
        return super()._formula(expr)


def stores_text(stores):
    (store,) = stores
    text = "\n".join(UnorderedPrinter(Stage([])).lines([*expressions(stores), store], ""))
    return f"{text} for {ranges(store.axes)}".replace(AXIS_MARK, "")


def code_of(stage, plan, sizes):
    module = llvm.Module(AVX2)
    function, interface = write_stage(module, stage)
    text = function.text("stage")
    assembly = machine.assembly(module.text([text, *module.definitions.values()]), AVX2).replace("\t", " ")
    vectors = choose_vectors(stage, AVX2)

    code = StageCode(EntryPoint("stage", 1, frozenset()), interface, at_first_iteration(work(stage.body)))
    binder = _CpuBinder(replace(plan, steps=(Kernel((stage,), {}),)), {stage: code})
    binder.write_rows(binder.plan.steps)
    _, tasks, _, *values = binder.writer.finished().words({**sizes, "stage": 1, program.THREADS: THREADS}).tolist()
    row = zip([tasks, *values], ["tasks", *map(parameter_text, interface.parameters)], strict=True)
    return {
        "vectors": "\n".join(f"for {ranges([x.axis])}: {each}" for x, each in vectors.items()).replace(AXIS_MARK, ""),
        "llvm": re.sub(r"(, i32 0){8,}", ", i32 0, ...", first_block(text, r"\w+:", "fdiv")),
        "assembly": first_block(assembly, r"\.LBB\w+:", "vdivps"),
        "table": "\n".join(f"{value:>9}  {meaning}" for value, meaning in row).replace(AXIS_MARK, ""),
    }


def parameter_text(parameter):
    return f"{type(parameter).__name__}({', '.join(str(getattr(each, 'name', each)) for each in parameter)})"


def first_block(text, label, instruction):
    """The first basic block that has the instruction, up to its branch."""
    block = next(each for each in re.split(f"^(?={label})", text, flags=re.MULTILINE) if instruction in each)
    return re.match(r".*?^ *(br|j\w+) [^\n]*", block, re.DOTALL | re.MULTILINE)[0]


def page():
    """Raises unless the page shows every listing, so that a pass which starts to matter gets its paragraph."""
    text = PAGE.read_text(encoding="utf-8")
    made = listings(re.search(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[1])
    shown = [name for _, name, _, _ in LISTING.findall(text)]
    if shown != list(made):
        raise ValueError(f"{PAGE.name} must have these listings, in this order: {', '.join(made)}")
    return LISTING.sub(lambda match: f"{match[1]}{made[match[2]]}\n{match[4]}", text)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
