"""Chooses the inputs of the check, by running the original.

The usual cases are at the first sizes that it accepts. Further ones reach its other branches, hit the constants that it
compares with, and let extents differ that share a name.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from fusewright.frontends.onnx.check import coverage
from fusewright.frontends.onnx.check.comparands import Comparands, Guess
from fusewright.frontends.onnx.check.coverage import Subgraph
from fusewright.frontends.onnx.check.feeds import FeedRecipe, Inputs, Knob, Pin, extent_key
from fusewright.frontends.onnx.check.runners import CannotRun, Crashed, Runnable, TookTooLong, Values
from fusewright.frontends.onnx.io.edits import inlined
from fusewright.frontends.onnx.io.model import Model
from fusewright.ir.types import Array
from fusewright.support.records import immutable

USUAL_SETS = 2

_MOST_TRIES, _MOST_FURTHER_RUNS = 96, 24  # for all branches: a try that the model rejects costs little
_MOST_TRIES_FOR_ONE = 16
_MOST_KNOBS = 4  # that are varied together
_MOST_FOR_CONSTANTS = 4
_MOST_FOR_NAMES = 6


@immutable
class Request:
    """What the user asks of the check's inputs."""

    inputs: Inputs
    given: Values = field(default_factory=dict)
    sets: int = USUAL_SETS
    trust_names: bool = False


@immutable(eq=False)
class Case:
    """One set of inputs, with the outputs that the original gave and the subgraphs that it ran."""

    recipe: FeedRecipe
    feeds: Values
    outputs: Values
    reached: frozenset[Subgraph]


class CaseSearch:
    """Finds cases. It raises `CannotRun` if the original cannot be loaded, or takes none of the usual inputs."""

    def __init__(self, load: Callable[[Model], Runnable], original: Model, request: Request) -> None:
        self._load, self._original, self._flat, self._request = load, original, inlined(original), request
        self.subgraphs = coverage.subgraphs_of(self._flat)
        self._run = load(coverage.instrumented(self._flat) if self.subgraphs else original)
        self._inputs = request.inputs
        self._failures: list[str] = []
        self._slowest = 0.0
        self._limit: float | None = None
        self._tries = self._runs = 0

    def usual_cases(self) -> list[Case]:
        """The user's inputs first."""
        given, sets = self._request.given, self._request.sets
        cases = list(itertools.islice(self._at_each_size(given), 1 if given else min(sets, USUAL_SETS)))
        if not cases:
            reason = self._failures[0] if self._failures else "its inputs are too large to make up"
            raise CannotRun(f"{reason} (on the given inputs)" if given else f"{reason} (real inputs may help)")
        with contextlib.suppress(CannotRun):
            cases += itertools.islice(self._at_each_size({}), 1 if given and sets > 1 else 0)
            recipes = itertools.cycle([each.recipe for each in cases if not each.recipe.given])
            seeds = range(100, 100 + sets - len(cases)) if sets > USUAL_SETS else ()
            cases += self._taken(replace(recipe, seed=seed) for recipe, seed in zip(recipes, seeds, strict=False))
        return cases

    def all_cases(self) -> list[Case]:
        cases = self.usual_cases()
        self._limit = 5 + 20 * self._slowest  # a guess may well make a loop endless
        comparands = Comparands(self._flat, self.subgraphs, self._inputs.declared)
        searches = self._for_branches(cases, comparands), self._for_constants(cases, comparands), self._for_names(cases)
        for search in searches:
            with contextlib.suppress(CannotRun):
                for case in search:
                    cases.append(case)  # at once, since the search goes on from it
        if self.subgraphs and self._flat is not self._original:  # inlining is to be checked too
            run = self._load(self._original)
            return [replace(each, outputs=run(each.feeds)) for each in cases]
        return cases

    def _for_branches(self, cases: Sequence[Case], comparands: Comparands) -> Iterator[Case]:
        """Cases that reach the subgraphs which none has reached yet."""
        self._tries = self._runs = 0
        tried: set[object] = set()
        for subgraph in self.subgraphs:
            start = next((x for x in cases if subgraph.parent is None or subgraph.parent in x.reached), None)
            if start is None or any(subgraph in each.reached for each in cases):
                continue
            for pins in _combinations(comparands.for_subgraph(subgraph)):
                if self._tries >= _MOST_TRIES or self._runs >= _MOST_FURTHER_RUNS:
                    return
                attempt = start, frozenset(pins.items())
                case = None if attempt in tried else self._with_pins(start.recipe, pins)
                tried.add(attempt)
                if case and case.reached.difference(*(each.reached for each in cases)):
                    yield case
                    if subgraph in case.reached:
                        break

    def _with_pins(self, start: FeedRecipe, pins: Mapping[Knob, Pin]) -> Case | None:
        """A case with these values pinned. Other sizes are tried too, since another branch may need them."""
        has_extents = any(knob.is_extent for knob in pins)
        given, pins = {} if has_extents else start.given, {**start.pins, **pins}
        others = itertools.chain.from_iterable(self._inputs.recipes(given)) if self._tries < _MOST_TRIES / 2 else ()
        return next(self._taken(replace(x, given=given, pins=pins) for x in itertools.chain([start], others)), None)

    def _for_constants(self, cases: Sequence[Case], comparands: Comparands) -> Iterator[Case]:
        """Cases that make each comparison of an input with a constant come out the other way."""
        wanted: dict[Knob, dict[object, None]] = defaultdict(dict)
        for guess in dict.fromkeys(comparands.direct()):
            wanted[guess.knob] |= dict.fromkeys(_untried(guess, self._values_of(guess.knob, cases)))
        start = _made_up_among(cases)
        for place in range(min(max(map(len, wanted.values()), default=0), _MOST_FOR_CONSTANTS)):
            pins = {knob: Pin(list(values)[place], "some") for knob, values in wanted.items() if place < len(values)}
            yield from self._taken([replace(start.recipe, pins=pins)])

    def _for_names(self, cases: Sequence[Case]) -> Iterator[Case]:
        """Cases where one extent differs from the others of its name. It is never 1, which would only be broadcast."""
        start, recipes = _made_up_among(cases), []
        if self._request.trust_names or start.recipe.given:
            return
        names = {x.dim_param for each in self._inputs.declared for x in each.type.tensor_type.shape.dim}
        for key, places in self._places().items():
            if key in names and len(places) > 1:
                knob = Knob(key, is_extent=True)
                shared = max(2, int(self._values_of(knob, [start])[0]))
                pinned = replace(start.recipe, pins={knob: Pin(shared)})
                apart = shared + max(1, start.recipe.sizes[2])
                recipes.append([replace(pinned, apart={place: apart}) for place in reversed(places)])
        interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*recipes)))
        yield from self._taken(itertools.islice(interleaved, _MOST_FOR_NAMES))

    def _places(self) -> dict[str, list[tuple[str, int]]]:
        """For the key of each dynamic extent, the inputs and axes that have it."""
        places = defaultdict(list)
        for each in self._inputs.declared:
            for axis, dimension in enumerate(each.type.tensor_type.shape.dim):
                if key := extent_key(dimension, axis):
                    places[key].append((each.name, axis))
        return places

    def _values_of(self, knob: Knob, cases: Sequence[Case]) -> Array:
        if knob.is_extent:
            name, axis = self._places()[knob.name][0]
            return np.array([each.feeds[name].shape[axis] for each in cases])
        arrays = [each.feeds[knob.name] for each in cases]
        return np.concatenate([each.ravel() for each in arrays if isinstance(each, np.ndarray)] or [np.empty(0)])

    def _at_each_size(self, given: Values) -> Iterator[Case]:
        for choices in self._inputs.recipes(given):
            for recipe in choices:
                try:
                    case = self._case(recipe)
                except TookTooLong:
                    raise
                except CannotRun as error:
                    self._failures.append(str(error))
                    if isinstance(error, Crashed):
                        break  # mostly of the sizes, and a new process is slow to start
                    continue
                if case is None:
                    break
                is_nan = list(map(_is_all_nan, case.outputs.values()))
                if not any(is_nan) or (recipe is choices[-1] and not all(is_nan)):
                    yield case
                    break
                self._failures.append("its outputs are all NaN")

    def _taken(self, recipes: Iterable[FeedRecipe]) -> Iterator[Case]:
        """The cases that the original runs, and answers with more than NaN."""
        for recipe in recipes:
            try:
                case = self._case(recipe)
            except TookTooLong:
                raise
            except CannotRun:
                continue
            if case and not all(map(_is_all_nan, case.outputs.values())):
                yield case

    def _case(self, recipe: FeedRecipe) -> Case | None:
        """None if the inputs would be too large."""
        feeds = self._inputs.make(recipe)
        if feeds is None:
            return None
        self._tries += 1
        started = time.monotonic()
        outputs = self._run(feeds, self._limit)
        self._slowest = max(self._slowest, time.monotonic() - started)
        self._runs += 1
        reached = itertools.compress(self.subgraphs, outputs.pop(coverage.FLAGS, ()))
        return Case(recipe, feeds, outputs, frozenset(reached))


def _made_up_among(cases: Sequence[Case]) -> Case:
    return next((each for each in cases if not each.recipe.given), cases[0])


def _combinations(guesses: Iterable[Guess]) -> Iterator[dict[Knob, Pin]]:
    """Sets of pins to try, the likeliest first. A knob may also be left alone."""
    pins: dict[Knob, dict[Pin, None]] = defaultdict(dict)
    for guess in sorted(guesses, key=lambda each: not each.is_direct):
        pins[guess.knob] |= dict.fromkeys(Pin(x, "all" if guess.is_equality else "around") for x in guess.values)
    options = {knob: list(each)[:8] for knob, each in itertools.islice(pins.items(), _MOST_KNOBS)}
    choices = sorted(itertools.product(*(range(len(each) + 1) for each in options.values())), key=sum)
    for choice in choices[:-1][:_MOST_TRIES_FOR_ONE]:
        yield {knob: each[at] for (knob, each), at in zip(options.items(), choice, strict=True) if at < len(each)}


def _untried(guess: Guess, tried: Array) -> list[object]:
    """The values that it takes for the comparison to have come out both ways. An empty tensor would show nothing."""
    if not tried.size or (tried.dtype.kind == "O") != isinstance(guess.values[0], str):
        return []
    if guess.is_equality:
        missing = [] if (tried == guess.values[0]).any() else [guess.values[0]]
    else:
        below, above = min(guess.values[:2]), max(guess.values[:2])
        threshold = (below + above) / 2
        missing = [below] * bool(tried.min() > threshold) + [above] * bool(tried.max() < threshold)
    return [each for each in missing if not guess.knob.is_extent or each > 0]


def _is_all_nan(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0 and bool(np.isnan(value).all())
