"""Chooses, over a whole graph, which images have their channels last (NHWC) and which have them in blocks (NCHWc).

A block is only another address for an element, so every kind of kernel reads and writes either form. If readers
disagree, and that is worth its cost, the kernel that makes a value writes it in both forms. With AVX2, blocks pay only
for depthwise layers, which go along a row of pixels with one register of channels, so their filter stays in registers.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from fusewright.ir.node import Node
from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Load, ReductionExpr, Store, axes_in
from fusewright.layouts.assignment import Choice, LayoutUser, assign_layouts
from fusewright.ops.memory import Empty, Update, is_memory
from fusewright.ops.narrow_products import NarrowProduct
from fusewright.ops.products import Product, rows_of
from fusewright.schedule.fusion.analysis import FusionAnalysis
from fusewright.schedule.fusion.groups import Group, Nest, Occurrence
from fusewright.schedule.loops.stores import expressions
from fusewright.schedule.memory.ordering import is_effect
from fusewright.schedule.memory.timeline import memory_operands
from fusewright.schedule.plan import MemRef, MemRefs
from fusewright.support.records import memoized
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim

Widths: TypeAlias = Mapping[Dim, int]
"""The width of a block, by the number of channels: that of the panels of a convolution which makes so many."""
_Role: TypeAlias = Literal["rows", "read", "write"]

_TYPICAL_EXTENT = 32
_FIRST_CACHE, _SECOND_CACHE = 32 << 10, 512 << 10


class Costs(NamedTuple):
    """What blocks change, in the time of one multiplication and addition on a tile. Negative is a gain."""

    tile_reading: float = 0.07
    """For each multiplication: its innermost loop is only one block long."""
    large_result: float = -3
    """For each element of a result that leaves the second cache: a tile's stores are then one run."""
    short_rows: float = 2.5
    """For each element of any other kernel, whose innermost loop is only one block long."""
    mixing: float = 2
    """For each element that such a kernel reads in one form and writes in the other."""
    window: float = -2.5
    """Instead of `short_rows`, if the taps of one pixel overflow the first cache. Those of one block never do."""
    filtering: float = -6
    """Instead of both, if it reads blocks and has a filter for each channel, which can then stay in registers."""
    second_copy: float = 10


COSTS = Costs()


class _ImageAccess(NamedTuple):
    root: Node
    role: _Role
    fits: bool
    """Whether the kernel's innermost loop runs along the whole of the value's fastest axis."""


_Accesses: TypeAlias = Mapping[Group, Sequence[_ImageAccess]]
_Forms: TypeAlias = Mapping[Group, Mapping[Any, Hashable]]


def block_images(
    groups: Sequence[Group], memrefs: MemRefs, analysis: FusionAnalysis, plain: Iterable[Group]
) -> dict[Group, MemRefs]:
    """For each kernel that touches blocks, the memrefs that it uses in place of the given ones. No `plain` one does."""
    panels = {
        node.op.columns: dims.evaluate(node.inputs[1].shape[-1], {})
        for node in (group.product.node for group in groups if group.product)
        if isinstance(node.op, Product) and node.op.depth > 1
    }
    if not panels:
        return {}
    width = defaultdict(partial(max, [*panels.values()]), panels)
    accesses = {group: list(_accesses(group, memrefs, analysis, width)) for group in groups}
    by_size = sorted(groups, key=lambda group: _typical(*(axis.extent for axis in group.nest)))
    makers = {each.root: group for group in by_size for each in accesses[group] if each.role == "write"}
    free = _free_values(accesses, makers, memrefs, analysis, width) - {x.root for each in plain for x in accesses[each]}
    accesses = {group: found for group in groups if (found := [x for x in accesses[group] if x.root in free])}
    steps = [_layout_choices(group, touches, makers) for group, touches in accesses.items()]
    chosen = assign_layouts(steps, (), False, lambda root, *_: COSTS.second_copy * _typical(*root.shape))
    choices = (step.choices[place] for step, place in zip(steps, chosen.choices, strict=True))
    chosen_forms = {
        group: dict(zip((*step.inputs, *step.outputs), (*choice.inputs, *choice.outputs), strict=True))
        for group, step, choice in zip(accesses, steps, choices, strict=True)
    }
    return _assigned_memrefs(accesses, chosen_forms, memrefs, analysis, width)


def _free_values(
    accesses: _Accesses, makers: Mapping[Node, Group], memrefs: MemRefs, analysis: FusionAnalysis, width: Widths
) -> set[Node]:
    """The values that may be blocked: only kernels touch them, along the channels, and read them once made."""
    own = (x for x in makers if x not in analysis.given and (isinstance(x.op, Empty) or not is_memory(x)))
    free = {root for root in own if _may_be_blocked(memrefs[root][0], analysis.layout(root).order, width)}
    made: set[Node] = set()
    for group, touches in accesses.items():
        free -= {x.root for x in touches if not x.fits or (x.role != "write" and x.root not in made)}
        made |= {x.root for x in touches if makers.get(x.root) is group}
    return free


def _assigned_memrefs(
    accesses: _Accesses, chosen_forms: _Forms, memrefs: MemRefs, analysis: FusionAnalysis, width: Widths
) -> dict[Group, MemRefs]:
    """Each kernel reads a value in the form chosen for that kernel, and writes it in every form chosen for any."""
    forms: dict[Node, dict[Hashable, MemRef]] = defaultdict(dict)
    for root, is_blocked in dict.fromkeys(form for each in chosen_forms.values() for form in each.items()):
        plain, order = memrefs[root][0], analysis.layout(root).order
        forms[root][is_blocked] = plain.blocked(order, width[root.shape[order[-1]]]) if is_blocked else plain
    versions = defaultdict(list)
    for node, root in analysis.roots.items():
        if node in memrefs:
            versions[root].append(node)

    def used(group: Group, access: _ImageAccess) -> list[MemRef]:
        made = forms[access.root]
        return list(made.values()) if access.role == "write" else [made[chosen_forms[group][access.root]]]

    return {
        group: {node: used(group, x) for x in touches if True in forms[x.root] for node in versions[x.root]}
        for group, touches in accesses.items()
        if any(True in forms[x.root] for x in touches)
    }


def by_blocks(stores: list[Store], width: int) -> list[Store]:
    """The stores with their innermost loop split into blocks, which become the outermost loop.

    If each channel has a filter, a few channels at a time go along a whole row of pixels instead.
    """
    (*outer, channels), is_filtering = stores[0].axes, has_filters(stores)
    blocks, within = Axis(channels.name + "b", channels.extent // width), Axis(channels.name + "w", width)
    stores = expr.shifted(stores, channels, blocks.index * width + within.index, [within])
    axes = (*outer[:-2], blocks, *outer[-2:-1], within, outer[-1]) if is_filtering else (blocks, *outer, within)
    return [replace(store, axes=axes) for store in stores]


def as_one_block(stores: list[Store]) -> list[Store]:
    """Treat the channels of a depthwise layer as one block, so that its filters stay in registers all the same."""
    nest = stores[0].axes
    channels = nest[-1].extent if len(nest) >= 3 else None
    if not isinstance(channels, int) or nest[-1].is_small:
        return stores
    is_filtering = all(store.axes == nest for store in stores) and has_filters(stores)
    return by_blocks(stores, channels) if is_filtering and not _is_reduced(stores, nest[-1]) else stores


def _is_reduced(stores: Sequence[Store], axis: Axis) -> bool:
    """Whether a reduction goes along the axis too. Stores that left its loop would compute all its work again."""
    return any(isinstance(x.form, ReductionExpr) and axis in x.form.axes for x in expressions(stores))


def has_filters(stores: Sequence[Store]) -> bool:
    return _reads_filters(stores[0].axes, (each.free for each in expressions(stores) if isinstance(each.form, Load)))


def _reads_filters(nest: Nest, reads: Iterable[Set[str]]) -> bool:
    """Whether something is read along the channels and a reduced axis, and is the same for every pixel."""
    names = {axis.name for axis in nest}
    return len(nest) > 1 and any(axes & names == {nest[-1].name} and axes - names for axes in reads)


def _may_be_blocked(memref: MemRef, order: Sequence[int], width: Widths) -> bool:
    channels = memref.type.shape[order[-1]] if len(order) > 2 else 0
    is_whole = isinstance(channels, int) and channels > width[channels] and channels % width[channels] == 0
    return is_whole and memref.buffer.kind == "temporary" and memref.buffer.dtype == memref.type.dtype


def _accesses(group: Group, memrefs: MemRefs, analysis: FusionAnalysis, width: Widths) -> Iterator[_ImageAccess]:
    lanes = _lane_axis(group, width)

    def access(node: Node, role: _Role, index: Sequence[Dim], axis: Axis | None) -> _ImageAccess:
        fastest = analysis.layout(node).order[-1:] if index else ()
        fits = axis is not None and [(index[n], node.shape[n]) for n in fastest] == [(axis.index, axis.extent)]
        return _ImageAccess(analysis.roots[node], role, fits and len(memrefs[node]) == 1)

    computed = {(site.node, site.index) for site in group.sites if not is_effect(site.node)}
    for site in group.sites:
        yield from (access(x, "read", at, lanes) for x, at in site.reads if (x, at) not in computed and x in memrefs)
        bases = () if isinstance(site.node.op, Update) else site.node.inputs[: site.node.op.bases]
        whole = memory_operands(site.node) + bases
        if site is group.product:
            (behind, rows), whole = rows_of(site.node, through_view=whole[0] not in memrefs), whole[1:]
            axes = [Axis.named(str(n), extent) for n, extent in enumerate(rows.shape)]
            along = None if isinstance(site.node.op, NarrowProduct) else axes[-1]  # a block would be too few steps
            yield access(behind, "rows", rows([axis.index for axis in axes]), along)
        yield from (access(x if x in memrefs else x.inputs[0], "read", (), None) for x in whole)
    for write in group.writes:
        op = write.node.op
        yield access(write.node, "write", op.index_map(write.index) if isinstance(op, Update) else write.index, lanes)


def _lane_axis(group: Group, width: Widths) -> Axis | None:
    if site := group.product:
        named = (axis for axis in group.nest if axis.index == site.index[-1])
        return next(named, None) if site.node.inputs[1].shape[-1] == width[site.node.shape[-1]] else None
    is_regular = not (group.is_ordered or group.facts.swept or group.facts.spanning)
    return group.nest[-1] if is_regular and group.nest and all(x.nest == group.nest for x in group.writes) else None


def _layout_choices(group: Group, accesses: Sequence[_ImageAccess], makers: Mapping[Node, Group]) -> LayoutUser:
    """The forms that a kernel can work in. A product may take its rows in one, and do its epilogue in the other."""
    inputs = {x.root: x.role for x in sorted(accesses, key=lambda x: x.role == "rows") if x.role != "write"}
    outputs = tuple(dict.fromkeys(x.root for x in accesses if x.role == "write" and makers[x.root] is group))
    choices: dict[object, Choice] = {}
    for reads, writes in itertools.product((False, True), repeat=2):
        given = tuple(writes if group.product and role == "read" else reads for role in inputs.values())
        if (forms := (given, (writes,) * len(outputs))) not in choices:
            choices[forms] = Choice(_cost(group, reads, writes), *forms)
    return LayoutUser(tuple(inputs), outputs, list(choices.values()))


def _cost(group: Group, reads_blocks: bool, writes_blocks: bool) -> float:
    elements = _typical(*(axis.extent for axis in group.nest))
    if site := group.product:
        op = site.node.op
        assert isinstance(op, Product)
        is_large = elements * site.node.dtype.itemsize > _SECOND_CACHE
        reading = COSTS.tile_reading * _typical(*op.index_map.shape[-op.depth :])
        return elements * (reads_blocks * reading + writes_blocks * is_large * COSTS.large_result)
    if reads_blocks and _reads_filters(group.nest, (axes_in(*at) for site in group.sites for _, at in site.reads)):
        return elements * COSTS.filtering
    is_wide = any(_bytes_of_a_pixel(site, group.nest[-1]) > _FIRST_CACHE for site in group.sites)
    looping = COSTS.window if is_wide else COSTS.short_rows
    return elements * ((reads_blocks or writes_blocks) * looping + (reads_blocks != writes_blocks) * COSTS.mixing)


def _bytes_of_a_pixel(site: Occurrence, channels: Axis) -> int:
    return _typical(*(axis.extent for axis in (*site.reduced, channels))) * site.node.dtype.itemsize


@memoized
def _typical(*extents: Dim) -> int:
    return math.prod(extent if isinstance(extent, int) else _TYPICAL_EXTENT for extent in extents)
