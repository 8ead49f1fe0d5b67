"""One run of the optimizer, from the user's options to a checked model."""

from __future__ import annotations

import difflib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fusewright.errors import ModelError
from fusewright.ir.graph import Graph
from fusewright.onnx import interface
from fusewright.onnx.check import feeds
from fusewright.onnx.check.comparison import Verdict, compare
from fusewright.onnx.check.tolerance import tolerances
from fusewright.onnx.files.loading import Source, load
from fusewright.onnx.files.model import Model
from fusewright.onnx.files.saving import size_in_one_file
from fusewright.onnx.functions import can_inline
from fusewright.onnx.passes.folding import FOLDING
from fusewright.onnx.pipeline import STEPS, Settings, could_fold_more, optimize
from fusewright.onnx.reader import read
from fusewright.onnx.writer import write

DEFAULT_GROWTH = 2048

_SHARE_TO_SPEND = 0.005  # of the file: so much of what was saved may go to folding masks and tables
_SLACK = 2048  # for the names of new nodes and constants
_MAY_COPY_WEIGHTS = (FOLDING, "fold_batch_norm", "fold_scale", "fold_bias", "fold_scale_of_input", "cancel_transposes")


@dataclass(frozen=True)
class Options:
    input_shapes: Mapping[str, Sequence[interface.Extent]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    keep: Collection[str] = ()
    fold_shared: bool = True
    skip: Collection[str] = ()
    max_growth: int | None = None
    opset: int | None = None
    check: bool = True
    check_inputs: str | os.PathLike[str] | Mapping[str, Any] | None = None
    tolerance: float | Mapping[str, float] | None = None


@dataclass(frozen=True)
class Outcome:
    original: Model
    result: Model
    fired: Counter[str]
    verdict: Verdict


def run(source: Source, options: Options, tell: Callable[[str], None] = lambda text: None) -> Outcome:
    for name in set(options.skip) - STEPS.keys():
        hint = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, STEPS, 1))
        raise ModelError(f"there is no rule named {name!r}{hint}")
    if options.max_growth is not None and options.max_growth < 0:
        raise ModelError("the growth that is allowed cannot be negative")
    allowed = tolerances(options.tolerance)
    tell("Reading")
    wanted = original = load(source)
    if options.input_shapes:
        wanted = interface.with_input_shapes(wanted, options.input_shapes)
    if options.outputs:
        wanted = interface.with_outputs(wanted, options.outputs)
    given = {} if options.check_inputs is None else feeds.from_user(wanted, options.check_inputs)
    converted = wanted if options.opset is None else interface.with_opset(wanted, options.opset)
    as_declared = set() if options.input_shapes else {each.name for each in original.proto.graph.output}
    result, history = _smallest(converted, options, {x.name for x in wanted.proto.graph.output} - as_declared, tell)

    rules: dict[str, list[str]] = defaultdict(list)
    for name, rule in history:
        rules[name].append(rule)
    verdict = compare(wanted, result, rules, given, allowed, tell) if options.check else Verdict("skipped")
    return Outcome(original, result, Counter(rule for _, rule in history), verdict)


def _smallest(
    model: Model, options: Options, retyped: Collection[str], tell: Callable[[str], None]
) -> tuple[Model, list[tuple[str, str]]]:
    """Inlining, and many small copies of shared weights, may outgrow the file. If so, it does without them."""
    budget = DEFAULT_GROWTH if options.max_growth is None else options.max_growth
    size = size_in_one_file(model)
    inlinings = (True, False) if can_inline(model) else (False,)
    attempts = [(inline, skip) for skip in ((), _MAY_COPY_WEIGHTS) for inline in inlinings]
    for inline, skip in [*attempts, (False, tuple(STEPS))]:
        imported = read(model, inline, options.keep)
        settings = Settings(budget, options.fold_shared, {*options.skip, *skip})
        graph = optimize(imported, settings, tell)
        new_size = size_in_one_file(result := write(imported, graph, retyped))
        spare = min(size - new_size, int(new_size * _SHARE_TO_SPEND)) if options.max_growth is None else 0
        if spare > budget and could_fold_more(imported, graph):
            graph = optimize(replace(imported, graph=graph), replace(settings, budget=spare), tell)
            new_size = size_in_one_file(result := write(imported, graph, retyped))
        if new_size <= size + budget + _SLACK:
            break
    return result, _history(graph)


def _history(graph: Graph, owner: str | None = None) -> list[tuple[str, str]]:
    """Each change, as the name of a value of the main graph and that of a rule."""
    history = [(owner or (each.value.name if each.value else ""), str(each.rule)) for each in graph.rewrites]
    for node in graph.nodes:
        source = getattr(node.op, "source", None)
        for body in getattr(node.op, "bodies", ()):
            history += _history(body.graph, owner or (source.outputs[0].name if source and source.outputs else ""))
    return history
