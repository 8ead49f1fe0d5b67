"""Runs two models on the same inputs, and gives a verdict."""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from onnx import NodeProto, helper

from fusewright.errors import MismatchError
from fusewright.onnx.check.feeds import made_up
from fusewright.onnx.check.runners import CannotLoad, CannotRun, Runner, TookTooLong, Values, runners
from fusewright.onnx.check.steps import Pair, compare_steps
from fusewright.onnx.files.model import STANDARD_DOMAINS, Model
from fusewright.onnx.operator import OPERATORS
from fusewright.onnx.ops.random import Random

_SETS = 2


@dataclass(frozen=True)
class Verdict:
    status: Literal["checked", "not checked", "skipped"]
    detail: str = ""
    shapes: Sequence[Mapping[str, Sequence[int]]] = ()
    """Of the inputs of each run."""


def compare(pair: Pair, given: Values, tell: Callable[[str], None]) -> Verdict:
    """Raises `MismatchError`. The interpreter takes a model that ONNX Runtime does not."""
    pair, reasons = _seeded(pair), []
    with runners() as available:
        for runner in available:
            tell("Checking: running the original")
            try:
                if pair.converted is not pair.original:
                    runner.load(pair.converted)
                cases = _expected(runner, pair.original, given)
            except CannotRun as error:
                reasons.append(f"{runner.name} cannot run the original: {error}")
                if isinstance(error, CannotLoad):
                    continue
                break
            try:
                return _verdict(pair, runner, cases, tell)
            except CannotRun as error:
                raise MismatchError(f"{runner.name} runs the original, but not the result: {error}") from None
    return Verdict("not checked", reasons[0])


def can_run(model: Model) -> bool:
    with runners() as available, contextlib.suppress(CannotRun):
        return bool(_expected(available[0], model, {}))
    return False


def _verdict(pair: Pair, runner: Runner, cases: list[tuple[Values, Values]], tell: Callable[[str], None]) -> Verdict:
    tell("Checking: running the result")
    detail = f"the outputs agree under {runner.name}"
    outputs = list(map(_repeatable(runner, pair.result), (feeds for feeds, _ in cases)))
    for (feeds, want), got in zip(cases, outputs, strict=True):
        if fault := pair.first_difference(want, got, want):
            tell("Checking: comparing step by step")
            compare_steps(pair, runner, feeds, want)
            detail = (
                f"every step agrees under {runner.name}, on equal inputs; the original itself amplifies "
                f"last-bit changes, so {fault[0]!r} as a whole has {fault[1]}"
            )
    return Verdict(
        "checked", detail, [{name: getattr(x, "shape", ()) for name, x in each.items()} for each, _ in cases]
    )


def _expected(runner: Runner, model: Model, given: Values) -> list[tuple[Values, Values]]:
    """Inputs that the original takes, with its outputs: the user's first."""
    run, failures = _repeatable(runner, model), list[str]()

    def taken(fixed: Values) -> Iterator[tuple[Values, Values]]:
        for choices in made_up(model, fixed):
            for feeds in choices:
                try:
                    outputs = run(feeds)
                except TookTooLong:
                    raise
                except CannotRun as error:
                    failures.append(str(error))
                    continue
                if not any(map(_is_all_nan, outputs.values())) or (feeds is choices[-1] and _tells_something(outputs)):
                    yield feeds, outputs
                    break
                failures.append("its outputs are all NaN")

    if not (cases := list(itertools.islice(taken(given), 1 if given else _SETS))):
        reason = failures[0] if failures else "its inputs are too large to make up"
        raise CannotRun(f"{reason} (on the given inputs)" if given else f"{reason} (real inputs may help)")
    with contextlib.suppress(CannotRun):
        cases += itertools.islice(taken({}), _SETS - 1 if given else 0)
    return cases


def _is_all_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0 and bool(np.isnan(value).all())


def _tells_something(outputs: Values) -> bool:
    return not all(map(_is_all_nan, outputs.values()))


def _repeatable(runner: Runner, model: Model) -> Callable[[Values], Values]:
    """Every run has the first draws of a new session."""
    session = runner.load(model)
    return (lambda feeds: runner.load(model)(feeds)) if any(_random_nodes(model)) else session


def _random_nodes(model: Model) -> Iterator[NodeProto]:
    for node in model.nodes():
        is_random = issubclass(OPERATORS.get(node.op_type, object), Random) and node.domain in STANDARD_DOMAINS
        if is_random and node.output and (node.op_type != "Dropout" or len(node.input) > 2):
            yield node


def _seeded(pair: Pair) -> Pair:
    """Each node gets a seed of its own if it can be told in both models, so that two draws cannot cancel."""
    first, second = ({node.output[0] for node in _random_nodes(each)} for each in (pair.original, pair.result))
    if not first:
        return pair
    known, copies = first & second, {id(x): x.copy() for x in (pair.original, pair.flat, pair.converted, pair.result)}
    for node in (node for model in copies.values() for node in _random_nodes(model)):
        if all(each.name != "seed" for each in node.attribute):
            seed = 1 + (zlib.crc32(node.output[0].encode()) >> 12 if node.output[0] in known else 0)
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return replace(pair, **{name: copies[id(x)] for name, x in vars(pair).items() if isinstance(x, Model)})  # type: ignore[arg-type]
