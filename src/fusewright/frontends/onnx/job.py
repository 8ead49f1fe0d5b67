"""One run of the optimizer, from the user's options to a checked model."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import NamedTuple, TypeAlias

from fusewright.errors import ModelError
from fusewright.frontends.onnx.check import comparison
from fusewright.frontends.onnx.check.cases import USUAL_SETS, Request
from fusewright.frontends.onnx.check.comparison import CheckVerdict, MismatchInBody, ModelPair
from fusewright.frontends.onnx.check.feeds import Inputs, at_shapes, from_user
from fusewright.frontends.onnx.check.runners import Evaluator, runners
from fusewright.frontends.onnx.io import edits
from fusewright.frontends.onnx.io.loading import Source, load
from fusewright.frontends.onnx.io.model import Model
from fusewright.frontends.onnx.io.reader import read
from fusewright.frontends.onnx.io.saving import size_in_one_file
from fusewright.frontends.onnx.io.writer import write
from fusewright.frontends.onnx.operator import bodies_in
from fusewright.frontends.onnx.passes.folding import FOLDING
from fusewright.frontends.onnx.passes.pipeline import ROUNDING, STEPS, Settings, could_fold_more, optimize
from fusewright.ir.graph import Graph
from fusewright.support.records import immutable

Tell: TypeAlias = Callable[[str], None]
"""A callback that is given each line of progress."""

_DEFAULT_GROWTH = 2048
_SHARE_TO_SPEND = 0.005  # of the file: so much of what was saved may go to folding masks and tables
_SLACK = 2048  # for new names, and copies of small shared weights


@immutable
class OptimizeOptions:
    """The arguments of `fusewright.optimize`, which describes them."""

    input_shapes: Mapping[str, Sequence[edits.Extent]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    keep: Collection[str] = ()
    fold_shared: bool = True
    skip: Collection[str] = ()
    max_growth: int | None = None
    opset: int | None = None
    trust_names: bool = False
    check: bool = True
    check_inputs: str | os.PathLike[str] | Mapping[str, object] | None = None
    tolerance: float | Mapping[str, float] | None = None

    # Only the command has these, for onnxsim's flags.
    dropped_outputs: Sequence[str] = ()
    check_sets: int = USUAL_SETS
    check_shapes: Mapping[str, Sequence[edits.Extent]] = field(default_factory=dict)
    absolute_tolerance: float = 0

    def __post_init__(self) -> None:
        shapes = self.input_shapes
        if not isinstance(shapes, Mapping) or any(isinstance(each, str | int) for each in shapes.values()):
            raise TypeError("input_shapes has a sequence for each name, as in {'x': (1, 3, 'height', None)}")
        for name in ("max_growth", "opset"):
            if not isinstance(getattr(self, name), numbers.Integral | None):
                raise TypeError(f"{name} must be an int, not {getattr(self, name)!r}")
        if self.max_growth is not None and self.max_growth < 0:
            raise ModelError("the growth that is allowed cannot be negative")
        if not 0 <= self.absolute_tolerance < math.inf:
            raise ModelError("a tolerance must be a finite number, and not negative")
        for name in set(self.skip) - STEPS.keys():
            hint = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, STEPS, 1))
            raise ModelError(f"there is no rule named {name!r}{hint}")


@immutable
class JobResult:
    original: Model
    result: Model
    fired: Counter[str]
    verdict: CheckVerdict
    notes: Sequence[str]
    """What was left undone, and why, for the user to read."""


def run(source: Source, options: OptimizeOptions, tell: Tell = lambda text: None) -> JobResult:
    with contextlib.ExitStack() as stack:
        available = stack.enter_context(runners()) if options.check else []
        tell("Reading")
        original = load(source)
        try:
            return _optimized_and_checked(original, options, available, tell)
        except MismatchInBody:
            # The check cannot look inside a body, to tell a fault there from a change of rounding that is amplified.
            if set(ROUNDING) <= set(options.skip):
                raise
        outcome = _optimized_and_checked(original, replace(options, skip={*options.skip, *ROUNDING}), available, tell)
    note = "Rules that change rounding were left out, since they changed the result of a subgraph too much."
    return replace(outcome, notes=[*outcome.notes, note])


def _optimized_and_checked(
    original: Model, options: OptimizeOptions, available: Sequence[Evaluator], tell: Tell
) -> JobResult:
    allowed, wanted = comparison.tolerances(options.tolerance), _with_interface(original, options)
    given = {} if options.check_inputs is None else from_user(wanted, options.check_inputs)
    fed = at_shapes(wanted, options.check_shapes)
    converted = wanted if options.opset is None else edits.with_opset(wanted, int(options.opset))

    as_declared = set() if options.input_shapes else {each.name for each in original.proto.graph.output}
    retyped = {each.name for each in wanted.proto.graph.output} - as_declared
    made = _optimized_within_size(converted, options, _value_names(original, options.keep), retyped, tell)

    history, rules = _history(made.graph), defaultdict(list)
    for name, rule in history:
        rules[name].append(rule)
    verdict = CheckVerdict("skipped")
    if options.check:
        flat = edits.inlined(wanted) if made.is_inlined or converted is not wanted else wanted
        pair = ModelPair(wanted, flat, converted, made.model, rules, allowed, options.absolute_tolerance)
        request = Request(Inputs(fed), given, options.check_sets, options.trust_names)
        verdict = comparison.compare(pair, request, available, tell)
    has_shapes = options.input_shapes or options.check_shapes
    if verdict.status == "not checked" and has_shapes and not given and comparison.can_run(original, available[0]):
        raise ModelError(f"the model runs as it is, but not at the shapes that were given: {verdict.detail}")
    return JobResult(original, made.model, Counter(rule for _, rule in history), verdict, made.notes)


class _WrittenModel(NamedTuple):
    model: Model
    graph: Graph
    is_inlined: bool
    notes: list[str]


def _optimized_within_size(
    model: Model, options: OptimizeOptions, keep: Collection[str], retyped: Collection[str], tell: Tell
) -> _WrittenModel:
    """A file must not grow. Only writing a model tells its size, so each attempt gives up more than the last."""
    size, flat = size_in_one_file(model), edits.inlined(model)
    budget = _DEFAULT_GROWTH if options.max_growth is None else options.max_growth
    attempts: list[tuple[Model, Collection[str], str]] = [
        (flat, (), ""),
        *[(model, (), "Local functions were not inlined")] * (flat is not model),
        (model, (FOLDING, *ROUNDING), "Nothing was folded, into constants or into weights"),
        (model, STEPS, "No rule was applied"),
    ]
    for source, skipped, sacrifice in attempts:
        imported = read(source, keep, options.trust_names)
        settings = Settings(budget, options.fold_shared, {*options.skip, *skipped})
        graph = optimize(imported, settings, tell)
        result = write(imported, graph, retyped)
        new_size = size_in_one_file(result)
        spare = min(size - new_size, int(new_size * _SHARE_TO_SPEND)) if options.max_growth is None else 0
        if spare > budget and could_fold_more(imported, graph):
            graph = optimize(replace(imported, graph=graph), replace(settings, budget=spare), tell)
            result = write(imported, graph, retyped)
            new_size = size_in_one_file(result)
        notes = [f"{sacrifice}, since the file would have grown; --max-growth allows that."] if sacrifice else []
        if new_size <= size + budget + _SLACK:
            break
    return _WrittenModel(result, graph, source is not model, notes)


def _with_interface(model: Model, options: OptimizeOptions) -> Model:
    """The inputs and outputs that the user asks for."""
    if options.input_shapes:
        model = edits.with_input_shapes(model, options.input_shapes)
    if options.outputs:
        model = edits.with_outputs(model, _value_names(model, options.outputs))
    if options.dropped_outputs:
        names, dropped = [each.name for each in model.proto.graph.output], _value_names(model, options.dropped_outputs)
        for name in dropped:
            if name not in names:
                raise ModelError(f"there is no output named {name!r}; the outputs are {', '.join(map(repr, names))}")
        if set(names) <= set(dropped):
            raise ModelError("no output would be left")
        model = edits.with_outputs(model, [name for name in names if name not in dropped])
    return model


def _value_names(model: Model, given: Iterable[str]) -> list[str]:
    """Several may be joined by commas, though a name may have commas of its own."""
    known = edits.value_names(model)
    return [name for each in given for name in ([each] if each in known else each.split(","))]


def _history(graph: Graph, owner: str | None = None) -> list[tuple[str, str]]:
    """Each change, as the name of a value of the main graph and that of a rule."""
    history = [(owner or (each.value.name if each.value else ""), str(each.rule)) for each in graph.rewrites]
    for node in graph.nodes:
        source = getattr(node.op, "source", None)
        for body in bodies_in(node):
            history += _history(body.graph, owner or (source.outputs[0].name if source and source.outputs else ""))
    return history
