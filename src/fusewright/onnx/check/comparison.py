"""Compares two models' outputs and, if they differ, finds out whose fault that is.

A model may amplify a change in a last bit, as one that rounds or takes a phase does. So the original is then run
with the optimized model's value in place of each of its own. Every step is thus compared on equal inputs.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from onnx import ValueInfoProto, helper

from fusewright.errors import MismatchError
from fusewright.onnx.check import feeds as inputs
from fusewright.onnx.check.runners import CannotRun, Runner, Values, best_runner
from fusewright.onnx.check.tolerance import difference
from fusewright.onnx.files.model import STANDARD_DOMAINS, Model
from fusewright.onnx.operator import OPERATORS
from fusewright.onnx.ops.special import Random
from fusewright.onnx.protos import code_for

_SETS = 2
_RECOMPUTED = "/recomputed by the check"


@dataclass(frozen=True)
class Verdict:
    status: Literal["checked", "not checked", "skipped"]
    detail: str = ""
    shapes: Sequence[Mapping[str, Sequence[int]]] = ()
    """Of the inputs of each run."""


def compare(
    original: Model,
    result: Model,
    rules: Mapping[str, Sequence[str]],
    given: Values,
    allowed: Mapping[str, float],
    tell: Callable[[str], None],
) -> Verdict:
    """`rules` are those that changed or removed each value, by its name. Raises `MismatchError`."""
    (original, is_random), (result, _) = _seeded(original), _seeded(result)
    with best_runner() as runner:
        tell("Checking: running the original")
        try:
            cases = _expected(runner, original, given, is_random)
        except CannotRun as error:
            return Verdict("not checked", f"{runner.name} cannot run the original: {error}")
        tell("Checking: running the result")
        detail = f"the outputs agree under {runner.name}"
        try:
            session = None if is_random else runner.load(result)
            outputs = [(session or runner.load(result))(feeds) for feeds, _ in cases]
            del session
            for (feeds, want), got in zip(cases, outputs, strict=True):
                if fault := _first_difference(want, got, want, allowed):
                    tell("Checking: comparing step by step")
                    _Steps(runner, original, result, rules, feeds, allowed).compare()
                    detail = (
                        f"every step agrees under {runner.name}, on equal inputs; the original itself amplifies "
                        f"last-bit changes, so {fault[0]!r} as a whole has {fault[1]}"
                    )
        except CannotRun as error:
            raise MismatchError(f"{runner.name} runs the original, but not the result: {error}") from None
    shapes = [{name: getattr(value, "shape", ()) for name, value in feeds.items()} for feeds, _ in cases]
    return Verdict("checked", detail, shapes)


def _expected(runner: Runner, model: Model, given: Values, is_random: bool) -> list[tuple[Values, Values]]:
    """Inputs that the original takes, with its outputs: the user's first. Every run has a session's first draws."""
    session, failures = runner.load(model), list[str]()

    def taken(fixed: Values) -> Iterator[tuple[Values, Values]]:
        for feeds in inputs.made_up(model, fixed):
            try:
                yield feeds, (runner.load(model) if is_random else session)(feeds)
            except CannotRun as error:
                failures.append(str(error))

    if not (cases := list(itertools.islice(taken(given), 1 if given else _SETS))):
        reason = failures[0] if failures else "its inputs are too large to make up"
        raise CannotRun(f"{reason} (on the given inputs)" if given else f"{reason} (real inputs may help)")
    with contextlib.suppress(CannotRun):
        cases += itertools.islice(taken({}), _SETS - 1 if given else 0)
    return cases


def _seeded(model: Model) -> tuple[Model, bool]:
    model, is_random = model.copy(), False
    for node in model.nodes():
        has_seed = node.op_type != "Dropout" or len(node.input) > 2
        if OPERATORS.get(node.op_type) is Random and node.domain in STANDARD_DOMAINS and has_seed:
            is_random = True
            if all(each.name != "seed" for each in node.attribute):
                node.attribute.append(helper.make_attribute("seed", 1 if node.op_type == "Dropout" else 1.0))
    return model, is_random


def _first_difference(
    names: Iterable[str], got: Values, want: Values, allowed: Mapping[str, float]
) -> tuple[str, str] | None:
    return next(((name, fault) for name in names if (fault := difference(got[name], want[name], allowed))), None)


@dataclass(frozen=True)
class _Steps:
    runner: Runner
    original: Model
    result: Model
    rules: Mapping[str, Sequence[str]]
    feeds: Values
    allowed: Mapping[str, float]

    def compare(self) -> None:
        """Raises `MismatchError` if some step is wrong."""
        own = {name for node in self.original.proto.graph.node for name in node.output}
        graph = self.result.proto.graph
        outputs = [each.name for each in graph.output]
        common = [name for node in graph.node for name in node.output if name and name in own]
        # Most values come from untouched nodes, and keeping them all may take much memory.
        for names in [name for name in common if name in self.rules or name in outputs], common:
            names = list(dict.fromkeys((*names, *outputs)))
            got = self.runner.load(_exposing(self.result, names))(self.feeds)
            cuts = {name: x for name, x in got.items() if name in own and isinstance(x, np.ndarray)}
            try:
                want = self.runner.load(_cut(_exposing(self.original, names), cuts))({**self.feeds, **cuts})
            except CannotRun:  # the optimized model's values do not even fit
                want = self.runner.load(_exposing(self.original, names))(self.feeds)
            want = {name.removesuffix(_RECOMPUTED): value for name, value in want.items()}
            if not (wrong := _first_difference(names, got, want, self.allowed)):
                return
        assert wrong
        rules = self._rules_behind(wrong[0], set(common))
        cause = f"made by {', '.join(rules)}; try --skip {rules[0]}" if rules else "no rule touched it"
        raise MismatchError(f"the result differs from the original, first at {wrong[0]!r}: {wrong[1]} ({cause})")

    def _rules_behind(self, name: str, surviving: Collection[str]) -> list[str]:
        """Those that made it, or that removed or folded a value from which it came."""
        operands = {output: node.input for node in self.original.proto.graph.node for output in node.output}
        behind = [name]
        for each in behind:
            behind += [x for x in operands.pop(each, ()) if x not in surviving]
        return list(dict.fromkeys(rule for each in behind for rule in self.rules.get(each, ())))


def _exposing(model: Model, names: Iterable[str]) -> Model:
    model = model.copy()
    outputs = {each.name for each in model.proto.graph.output}
    model.proto.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in outputs)
    return model


def _cut(model: Model, values: Mapping[str, Any]) -> Model:
    """Each of these becomes an input, and what the model computes in its place an output."""
    graph = model.proto.graph
    for node in graph.node:
        node.output[:] = [name + _RECOMPUTED if name in values else name for name in node.output]
    for output in graph.output:
        output.name += _RECOMPUTED if output.name in values else ""
    graph.ClearField("value_info")
    graph.input.extend(helper.make_tensor_value_info(name, code_for(x.dtype), x.shape) for name, x in values.items())
    return model
