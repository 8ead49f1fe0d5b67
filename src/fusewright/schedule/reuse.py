"""Schedules one of each set of like kernels: those that differ only in their buffers, as a model's layers do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.kernel.copying import copied
from fusewright.kernel.expr import Buffer
from fusewright.kernel.loops import Stage, Statement
from fusewright.ops.views import View
from fusewright.schedule.fusion.groups import Group
from fusewright.schedule.plan import MemRefs


class StageCopy(Stage):
    """Another stage, on other buffers. A target can run that one's code, so the loops are copied only if asked for."""

    def __init__(self, original: Stage, renaming: Mapping[Buffer, Buffer]) -> None:
        """`renaming` has all the original's buffers, in their order."""
        self.original, self.renaming = original, renaming

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.renaming.values())

    @functools.cached_property
    def body(self) -> list[Statement]:
        return copied(self.original.body, lambda _: {}, lambda x: self.renaming[x] if isinstance(x, Buffer) else x)


class _Original(NamedTuple):
    stages: tuple[Stage, ...]
    given: list[Buffer]
    touched: dict[Stage, list[Buffer]]
    """Filled when the first copy is made. Besides given buffers, these are the kernel's own rows and temporaries."""


class KernelCache:
    """The kernels of one plan. What the first of a set has learnt about the sizes is guarded, and holds for all."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, _Original] = {}

    def stages(
        self, groups: Sequence[Group], memrefs: MemRefs, make: Callable[..., Iterable[Stage]], *settings: Hashable
    ) -> tuple[Stage, ...]:
        """`make(groups, memrefs, *settings)`, or copies of what that gave for like groups."""
        computed = dict.fromkeys(site.node for group in groups for site in group.sites)
        computed |= {x: None for node in computed for x in node.inputs if x not in memrefs and isinstance(x.op, View)}
        nodes = dict.fromkeys([*computed, *[operand for node in computed for operand in node.inputs]])
        own = {node: memrefs[node] for node in nodes if node in memrefs}
        given = list(dict.fromkeys([memref.buffer for each in own.values() for memref in each]))
        numbers = {each: number for number, each in enumerate([*nodes, *given])}
        key = (
            tuple([(node.op.identity, *map(numbers.get, node.inputs)) for node in computed]),
            tuple([(node.dtype, node.shape) for node in nodes]),
            tuple([(numbers[node], numbers[x.buffer], x.geometry) for node, each in own.items() for x in each]),
            tuple([_loops_of(group, numbers) for group in groups]),
            settings,
        )
        if original := self._originals.get(key):
            return _copies(original, given)
        stages = tuple(make(groups, own, *settings))
        self._originals[key] = _Original(stages, given, {})
        return stages


def _loops_of(group: Group, numbers: Mapping[object, int]) -> Hashable:
    sites = [(numbers[site.node], site.index, site.operands, site.reduced) for site in group.sites]
    writes = [(numbers[write.node], write.index, write.nest) for write in group.writes]
    return group.nest, group.facts.spanning, group.is_ordered, tuple(sites), tuple(writes)


def _copies(original: _Original, given: Sequence[Buffer]) -> tuple[Stage, ...]:
    if not original.touched:
        original.touched.update({stage: stage.buffers for stage in original.stages})
    renaming = dict(zip(original.given, given, strict=True))
    renaming |= {x: replace(x) for buffers in original.touched.values() for x in buffers if x not in renaming}
    return tuple(StageCopy(stage, {x: renaming[x] for x in buffers}) for stage, buffers in original.touched.items())
