"""The dispatch fast path of a model: a whole run without checks or look-ups, for feeds of a known geometry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusewright.frontends.onnx.session.executable import MAY_ASSUME
from fusewright.frontends.onnx.session.growing import is_cache, launch_growing
from fusewright.frontends.onnx.session.program import ModelProgram, dense

Shortcut: TypeAlias = Callable[[Mapping[str, Any]], list[Any] | None]
"""It gives None, and has done nothing, if it does not serve the values of the feeds."""


def shortcut_for(
    program: ModelProgram, feeds: Mapping[str, Any], outputs: Sequence[int], may_assume: bool
) -> Shortcut | None:
    """For feeds like those that the program has just run on, and the outputs at these places.

    None unless the run is one launch, and perhaps host steps after it. Those must have no bodies, which other values
    might have to trace.
    """
    frame = program.frame
    fed = {node: name for node, name in zip(frame.inputs, frame.names, strict=True) if name in feeds}
    if not frame.steps or len(fed) < len(frame.inputs):
        return None
    given = {MAY_ASSUME: np.array(may_assume)} | {node: feeds[name] for node, name in fed.items()}
    bound = program.binding(0, frame.constants | given)
    caches = {fed[node]: is_cache(given[node]) for each in bound.trace.caches for node in each.pasts}
    if any(dense(x) is not x for name, x in feeds.items() if name not in caches):
        return None
    traces, launch, wanted = [bound.trace], bound.launch, [frame.outputs[place] for place in outputs]
    while (place := traces[-1].end) < frame.steps:
        following = [each.trace for each in program.executables.get(place, ())]
        if len(following) != 1 or following[0].measured or following[0].known or following[0].results:
            return None
        traces += following
    steps = [each.on_host for each in traces if each.on_host]
    if not launch or any(step.op.bodies for step in steps):
        return None
    launch = functools.partial(launch_growing, launch, bound.growths) if caches else launch
    names, results = [fed[node] for node in bound.trace.arguments], bound.trace.results
    inspected = [(fed[node], feeds[fed[node]].tobytes()) for node in bound.trace.inspected if node in fed]
    constants = {**frame.constants, **bound.known}
    is_direct = not steps and len(set(wanted).intersection(results)) == len(wanted)
    places = list(map(results.index, wanted)) if is_direct else None

    def run(feeds: Mapping[str, Any]) -> list[Any] | None:
        for name, contents in inspected:
            if feeds[name].tobytes() != contents:
                return None
        for name, is_fed_back in caches.items():
            if is_cache(feeds[name]) != is_fed_back:
                return None
        made = launch([*map(feeds.__getitem__, names)])
        if places:
            return [*map(made.__getitem__, places)]
        values = constants | {node: feeds[name] for node, name in fed.items()}
        values.update(zip(results, made, strict=False))
        for step in steps:
            program.run_on_host(step, values, None)
        return unshared([*map(values.__getitem__, wanted)], feeds)

    return run


def unshared(results: list[Any], feeds: Mapping[str, Any]) -> list[Any]:
    """The caller may write to a result, so it must not be a feed, a weight or another result.

    A cache has seen to that itself.
    """
    taken = {id(item) for each in feeds.values() for item in (each if type(each) is list else (each,))}

    def own(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return list(map(own, value)) if type(value) is list and not (value and type(value[0]) is dict) else value
        is_own = (((flags := value.flags).owndata and flags.writeable) or is_cache(value)) and id(value) not in taken
        taken.add(id(value))
        return value if is_own else value.copy()

    return list(map(own, results))
