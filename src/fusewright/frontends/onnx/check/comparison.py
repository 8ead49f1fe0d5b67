"""Runs two models on the same inputs, and gives a verdict. Where their outputs differ, it asks three things in order.

Is the difference within the tolerance? If not, is it noise near zero? What is left of a cancellation, or of a saturated
Sigmoid, has no digits to compare; but a small output may as well be exact, so being small alone excuses nothing.

If not, is some step wrong? A model may amplify a change in a last bit, as one that rounds or takes a phase does. So the
original is run with the optimized model's value in place of each of its own, which compares every step on equal inputs.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeGuard

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from fusewright.errors import MismatchError, ModelError
from fusewright.frontends.onnx.check import coverage
from fusewright.frontends.onnx.check.cases import Case, CaseSearch, Request
from fusewright.frontends.onnx.check.feeds import Inputs
from fusewright.frontends.onnx.check.runners import CannotLoad, CannotRun, Evaluator, Runnable, Values
from fusewright.frontends.onnx.facts import code_for
from fusewright.frontends.onnx.io.model import STANDARD_DOMAINS, Model, bodies_of
from fusewright.frontends.onnx.operator import OPERATORS
from fusewright.frontends.onnx.ops.creation import Random
from fusewright.ir.types import Array
from fusewright.support.records import immutable

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""Relative to an element's magnitude plus its tensor's typical one. Every other dtype must match exactly."""

_MASKED = {"float16": 6e4}  # beyond this a value stands for minus infinity, and says nothing of the others' scale
_NEAR_ZERO = 0.1  # of the tolerance: 1e-5 in float32
_JITTER = 0.125  # of the tolerance
_MARGIN = 4
_RECOMPUTED = "/recomputed by the check"


class MismatchInBody(MismatchError):
    """The step that differs runs a subgraph."""


@immutable
class ModelPair:
    """The two models, and the stages between them."""

    original: Model
    flat: Model
    """The original, with the same functions inlined as in the result, so that it has the same values."""
    converted: Model
    """The original, in the result's opset."""
    result: Model
    rules: Mapping[str, Sequence[str]]
    """The rules that changed or removed each value, by its name."""
    allowed: Mapping[str, float]
    absolute: float = 0
    """A difference of floats that is allowed whatever their magnitude."""

    def first_difference(
        self, names: Iterable[str], got: Values, want: Values, floors: Mapping[str, float] | None = None
    ) -> tuple[str, str] | None:
        """The name of the value, and how it differs. `floors` has a further absolute allowance for each."""
        for name in names:
            fault = difference(got[name], want[name], self.allowed, max(self.absolute, floors[name] if floors else 0))
            if fault:
                return name, fault
        return None


@immutable
class CheckVerdict:
    status: Literal["checked", "not checked", "skipped"]
    detail: str = ""
    shapes: Sequence[Mapping[str, Sequence[int]]] = ()
    """The shapes of the inputs of each run."""
    unreached: Sequence[str] = ()
    """The branches and bodies that no run went through."""


def compare(
    pair: ModelPair, request: Request, runners: Sequence[Evaluator], tell: Callable[[str], None]
) -> CheckVerdict:
    """Raises `MismatchError`. The interpreter takes a model that ONNX Runtime does not."""
    pair, reasons = _seeded(pair), []
    for runner in runners:
        tell("Checking: running the original")
        try:
            if pair.converted is not pair.original:
                runner.load(pair.converted)
            search = CaseSearch(functools.partial(_repeatable, runner), pair.original, request)
            cases = search.all_cases()
        except CannotRun as error:
            reasons.append(f"{runner.name} cannot run the original: {error}")
            if isinstance(error, CannotLoad):
                continue
            break
        try:
            detail = _agreement(pair, runner, cases, tell)
        except CannotRun as error:
            raise MismatchError(f"{runner.name} runs the original, but not the result: {error}") from None
        reached = {subgraph for each in cases for subgraph in each.reached}
        unreached = list(map(str, coverage.unreached(search.subgraphs, reached, pair.result)))
        shapes = [{name: getattr(x, "shape", ()) for name, x in each.feeds.items()} for each in cases]
        detail += f", but {coverage.unreached_text(unreached)}" if unreached else ""
        return CheckVerdict("checked", detail, shapes, unreached)
    return CheckVerdict("not checked", reasons[0])


def can_run(model: Model, runner: Evaluator) -> bool:
    with contextlib.suppress(CannotRun):
        return bool(CaseSearch(runner.load, model, Request(Inputs(model), sets=1)).usual_cases())
    return False


def _agreement(pair: ModelPair, runner: Evaluator, cases: Sequence[Case], tell: Callable[[str], None]) -> str:
    """How well the models agree, in words."""
    tell("Checking: running the result")
    detail = f"the outputs agree under {runner.name}"
    run = _repeatable(runner, pair.result)
    for case in cases:
        want, got = case.outputs, run(case.feeds)
        if not pair.first_difference(want, got, want):
            continue
        fault = _beyond_near_zero(pair, got, want)
        if not fault and _is_rounding_noise(pair, runner, case.feeds, got, want):
            continue
        tell("Checking: comparing step by step")
        _compare_steps(pair, runner, case.feeds, want)
        if fault:
            detail = (
                f"every step agrees under {runner.name}, on equal inputs; the original itself amplifies "
                f"last-bit changes, so {fault[0]!r} as a whole has {fault[1]}"
            )
    return detail


def _repeatable(runner: Evaluator, model: Model) -> Runnable:
    """A model that draws random numbers is loaded anew for each run, so that it draws the same ones."""
    session = runner.load(model)
    return (lambda feeds, seconds=None: runner.load(model)(feeds, seconds)) if any(_random_nodes(model)) else session


def _random_nodes(model: Model) -> Iterator[NodeProto]:
    for node in model.nodes():
        is_random = issubclass(OPERATORS.get(node.op_type, object), Random) and node.domain in STANDARD_DOMAINS
        if is_random and node.output and (node.op_type != "Dropout" or len(node.input) > 2):
            yield node


def _seeded(pair: ModelPair) -> ModelPair:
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


# Tolerance


def tolerances(given: float | Mapping[str, float] | None) -> dict[str, float]:
    chosen = dict(given) if isinstance(given, Mapping) else {} if given is None else dict.fromkeys(TOLERANCES, given)
    if unknown := chosen.keys() - TOLERANCES.keys():
        raise ModelError(f"there is no tolerance for {min(unknown)!r}, only for {', '.join(TOLERANCES)}")
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) < np.inf for each in chosen.values()):
        raise ModelError("a tolerance must be a finite number, and not negative")
    return TOLERANCES | chosen


def difference(got: Any, want: Any, allowed: Mapping[str, float], absolute: float = 0) -> str | None:
    """How two values differ, if they do. Floats that are no further apart than `absolute` are the same."""
    if isinstance(want, list | dict):
        if type(got) is not type(want) or len(got) != len(want) or (isinstance(want, dict) and set(got) != set(want)):
            return "other items"
        keys = want if isinstance(want, dict) else range(len(want))
        return next(filter(None, (difference(got[key], want[key], allowed, absolute) for key in keys)), None)
    got, want = (np.asarray(each, np.float32 if type(each) is float else None) for each in (got, want))
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
    if (name := want.real.dtype.name) not in allowed:
        count = np.count_nonzero((got != want) & ((got == got) | (want == want)))
        return f"{count:,} of {want.size:,} elements differ" if count else None
    with np.errstate(all="ignore"):
        got, want = (each.astype(complex if each.dtype.kind == "c" else float) for each in (got, want))
        ordinary = abs(want[abs(want) < _MASKED.get(name, 1e30)])
        typical = np.sqrt(np.square(ordinary).mean()) if ordinary.size else 0
        is_same = (got == want) | (abs(got - want) <= absolute) | (np.isnan(got) & np.isnan(want))
        errors = np.nan_to_num(abs(got - want) / (abs(want) + typical), nan=np.inf, posinf=np.inf)[~is_same]
    worst = errors.max(initial=0)
    return f"a relative error of {worst:.2g}, where {allowed[name]:g} is allowed" if worst > allowed[name] else None


# Noise near zero


def _beyond_near_zero(pair: ModelPair, got: Values, want: Values) -> tuple[str, str] | None:
    """The first output that differs by more than could be noise, and how."""
    floors = {name: _NEAR_ZERO * _tolerance_for(value, pair.allowed) for name, value in want.items()}
    return pair.first_difference(want, got, want, floors)


def _is_rounding_noise(pair: ModelPair, runner: Evaluator, feeds: Values, got: Values, want: Values) -> bool:
    """Whether the original's own outputs move about as far, when the last digits of its inputs change."""
    rng = np.random.default_rng(0)
    jittered = dict(feeds)
    for name, value in feeds.items():
        if _is_float_array(value):
            factors = 1 + _JITTER * _tolerance_for(value, pair.allowed) * rng.uniform(-1, 1, value.shape)
            jittered[name] = np.asarray(value * factors, value.dtype)
    try:
        moved = runner.load(pair.original)(jittered)
    except CannotRun:
        return False
    floors = {name: _MARGIN * _distance(moved[name], value) for name, value in want.items()}
    return pair.first_difference(want, got, want, floors) is None


def _distance(first: Array, second: object) -> float:
    if not _is_float_array(second) or np.shape(first) != second.shape:
        return 0
    with np.errstate(all="ignore"):
        distances = abs(first - second)
    return float(distances.max(initial=0, where=np.isfinite(distances)))


def _is_float_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _tolerance_for(value: object, allowed: Mapping[str, float]) -> float:
    """The numbers in a sequence or a map count as float32."""
    return allowed.get(value.dtype.name if isinstance(value, np.ndarray) else "float32", 0)


# Step by step


def _compare_steps(pair: ModelPair, runner: Evaluator, feeds: Values, outputs: Values) -> None:
    """`outputs` are the original's. Raises `MismatchError` if some step is wrong."""
    is_inlined = pair.flat is not pair.original
    wrong = pair.first_difference(outputs, runner.load(pair.flat)(feeds), outputs) if is_inlined else None
    if wrong:
        raise MismatchError(f"inlining the local functions changed {wrong[0]!r}: {wrong[1]}")
    producers = {name: node for node in pair.flat.proto.graph.node for name in node.output if name}
    common = [name for node in pair.result.proto.graph.node for name in node.output if name in producers]
    # Most values come from untouched nodes, and keeping them all may take much memory.
    for names in [name for name in common if name in pair.rules or name in outputs], common:
        wrong = _first_wrong(pair, runner, feeds, list(dict.fromkeys((*names, *outputs))), producers)
        if not wrong:
            return
    assert wrong
    behind = _step_of(wrong[0], producers, set(common))
    rules = list(dict.fromkeys(rule for name in behind for rule in pair.rules.get(name, ())))
    cause = f"made by {', '.join(rules)}; try --skip {rules[0]}" if rules else "no rule touched it"
    kind = MismatchInBody if any(bodies_of(producers[x]) for x in behind if x in producers) else MismatchError
    raise kind(f"the result differs from the original, first at {wrong[0]!r}: {wrong[1]} ({cause})")


def _first_wrong(
    pair: ModelPair, runner: Evaluator, feeds: Values, names: list[str], computed: Collection[str]
) -> tuple[str, str] | None:
    got = runner.load(_exposing(pair.result, names))(feeds)
    cuts = {name: value for name, value in got.items() if name in computed and isinstance(value, np.ndarray)}
    try:
        want = runner.load(_cut(_exposing(pair.flat, names), cuts))({**feeds, **cuts})
    except CannotRun:  # the optimized model's values do not even fit
        want = runner.load(_exposing(pair.flat, names))(feeds)
    return pair.first_difference(names, got, {name.removesuffix(_RECOMPUTED): value for name, value in want.items()})


def _step_of(name: str, producers: Mapping[str, NodeProto], surviving: Collection[str]) -> list[str]:
    """The value, and those behind it that were removed or folded."""
    behind, seen = [name], {name}
    for each in behind:
        operands = producers[each].input if each in producers else ()
        found = [x for x in operands if x not in surviving and x not in seen]
        behind += found
        seen.update(found)
    return behind


def _exposing(model: Model, names: Iterable[str]) -> Model:
    """A copy that also has these values as outputs."""
    model = model.copy()
    outputs = {each.name for each in model.proto.graph.output}
    model.proto.graph.output.extend(ValueInfoProto(name=name) for name in names if name not in outputs)
    return model


def _cut(model: Model, values: Mapping[str, Array]) -> Model:
    """Each of these becomes an input, and what the model computes in its place an output."""
    graph = model.proto.graph
    for node in graph.node:
        node.output[:] = [name + _RECOMPUTED if name in values else name for name in node.output]
    for output in graph.output:
        output.name += _RECOMPUTED if output.name in values else ""
    graph.ClearField("value_info")
    graph.input.extend(helper.make_tensor_value_info(name, code_for(x.dtype), x.shape) for name, x in values.items())
    return model
