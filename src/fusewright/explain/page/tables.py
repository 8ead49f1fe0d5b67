"""The table of kernels, and the chart of each plan's arena."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusewright.explain.page.markup import Content, Markup, percent, preformatted, tag
from fusewright.explain.page.steps import PlanStep, by_plan, chip, keys_of
from fusewright.explain.runs import ModelNode, PlanRun, places_text
from fusewright.explain.summary import bytes_text
from fusewright.schedule import plan
from fusewright.schedule.memory.liveness import lifetimes
from fusewright.schedule.plan import Kernel
from fusewright.support.text import counted
from fusewright.symbolic import dims
from fusewright.targets.common import binding


def kernel_table(steps: Sequence[PlanStep]) -> Markup:
    """A row for each step, which opens to show its loops and its generated code.

    Identical layers have the same code, which the page holds once. The script puts it in when it is asked for.
    """
    texts: dict[str, int] = {}
    most = max(step.bytes_moved for step in steps)
    rows = [
        tag(
            "details.step", _summary(step, most), _inside(step, texts), data_steps=step.key, data_bytes=step.bytes_moved
        )
        for step in steps
    ]
    by_bytes = tag("button.sort", "Moved in all ↕", title="Sort by bytes, or back by order of running")
    headings = tag("div.bar.columns", (tag("span", x) for x in ("", "Ops", "Reads", "Writes", "Runs")), by_bytes)
    templates = (tag("template", preformatted(text), id=f"text{number}") for text, number in texts.items())
    return tag("div.card.steps", tag("div.scrolls", headings, rows), templates)


def _summary(step: PlanStep, most: int) -> Markup:
    read, written = map(bytes_text, (step.kernel.bytes_read, step.kernel.bytes_written)) if step.kernel else ("", "")
    meter = tag(f"span.meter.{step.colour}", tag("i", style=f"width:{percent(step.bytes_moved, most)}"))
    return tag(
        "summary.columns",
        tag("span", chip(step)),
        tag("span", tag("code", step.work), tag("span.place", places_text(step.places))),
        (tag("span", text) for text in (read, written, f"{step.runs:,}")),
        tag("span.moved", meter, bytes_text(step.bytes_moved)) if step.planned else None,
    )


def _inside(step: PlanStep, texts: dict[str, int]) -> Content:
    nodes = [
        tag("div", tag("code", x.op), " ", tag("span.place", x.name)) for x in step.places if isinstance(x, ModelNode)
    ]
    if not (step.kernel and isinstance(step.planned, Kernel) and isinstance(step.part, PlanRun)):
        return tag("div.inside", nodes, tag("div.place", "NumPy runs this, so no code is generated."))
    listings = ("Loops", step.kernel.loops), step.part.planned.source(step.planned, step.part.sizes)
    return tag(
        "div.inside",
        nodes,
        (
            tag("details", tag("summary", title), data_text=f"text{texts.setdefault(x, len(texts))}")
            for title, x in listings
        ),
    )


# The memory plan


_MOST_LABELS = 16
_MOST_OPEN_ROWS = 6


class _ChartBlock(NamedTuple):
    name: str
    offset: int
    size: int
    moments: range
    writers: list[PlanStep]


class _ArenaChart(NamedTuple):
    size: int
    blocks: list[_ChartBlock]
    moments: list[PlanStep]
    """What runs at each moment. A kernel has a moment for each of its stages."""


def _arena_of(run: PlanRun, steps: Sequence[PlanStep]) -> _ArenaChart:
    spans = lifetimes(run.planned.plan.steps)
    offsets, size = binding.place(spans, run.sizes)
    running = list(_running(run.planned.plan.steps, {id(step.planned): step for step in steps}))
    shown = [0, *itertools.accumulate(step is not None for step in running)]
    writers = {buffer: [step] for step in reversed(steps) for buffer in step.writes}
    blocks = []
    for x, at in spans.items():
        if moments := range(shown[at.start], shown[at.stop]):
            blocks.append(
                _ChartBlock(x.name, offsets[x], dims.largest(x.nbytes, run.sizes), moments, writers.get(x, []))
            )
    return _ArenaChart(size, blocks, list(filter(None, running)))


def _running(planned: Sequence[plan.Step], steps: Mapping[int, PlanStep]) -> Iterator[PlanStep | None]:
    """The step at each of the arena's moments. The ends of a loop and the checks are moments too, but not steps."""
    for each in planned:
        if isinstance(each, plan.Repeat):
            yield from (None, *_running(each.steps, steps), None)
        else:
            yield from [steps.get(id(each))] * (len(each.stages) if isinstance(each, plan.Kernel) else 1)


def memory_plan(steps: Sequence[PlanStep]) -> Content:
    """Where each temporary lies, and for which steps. The largest arena comes first, since it sets the peak."""
    arenas = sorted((_arena_of(*pair) for pair in by_plan(steps)), key=lambda each: -each.size)
    cards = [_card(each) for each in arenas if each.blocks]
    if not cards:
        return tag("div.card.empty", "No arena is needed: no kernel leaves a temporary array for another.")
    others = tag("details.others", tag("summary", counted(len(cards) - 1, "smaller arena")), cards[1:])
    return cards[0], others if cards[1:] else None


def _card(of: _ArenaChart) -> Markup:
    total = sum(block.size for block in of.blocks)
    heading = (
        f"An arena of {bytes_text(of.size)} holds {counted(len(of.blocks), 'array')}, of {bytes_text(total)} in all"
    )
    headings = tag("tr", (tag("th", text) for text in ("Array", "Offset", "Bytes", "From", "To")))
    rows = (
        tag(
            "tr",
            (tag("td", cell) for cell in (each.name, f"{each.offset:,}", f"{each.size:,}")),
            (tag("td", chip(of.moments[each.moments[end]])) for end in (0, -1)),
        )
        for each in of.blocks
    )
    table = tag("div.scrolls", tag("table", headings, rows))
    is_open = "" if len(of.blocks) <= _MOST_OPEN_ROWS else None
    offsets = tag("details", tag("summary", "Offsets and lifetimes"), table, open=is_open)
    return tag("div.card.arena", tag("div.bar", heading), _chart(of), offsets)


def _chart(of: _ArenaChart) -> Markup:
    """Time runs to the right, and addresses downwards."""
    count, firsts = len(of.moments), {step: at for at, step in reversed([*enumerate(of.moments)])}
    labelled = sorted(firsts, key=firsts.__getitem__)[:: (len(firsts) // _MOST_LABELS + 1) | 1]
    return tag(
        "div.chart",
        tag("div.addresses", (tag("span", bytes_text(of.size * n // 2)) for n in range(3))),
        tag(
            "div.plot",
            (_block(each, of) for each in of.blocks),
            style=f"height:{min(110 + 10 * len(of.blocks), 320)}px",
        ),
        tag("div.moments", (tag("span", chip(x), style=f"left:{percent(firsts[x], count)}") for x in labelled)),
    )


def _block(block: _ChartBlock, of: _ArenaChart) -> Markup:
    count, size = len(of.moments), bytes_text(block.size)
    across = f"left:{percent(block.moments.start, count)};width:{percent(len(block.moments), count)}"
    down = f"top:{percent(block.offset, of.size)};height:{percent(block.size, of.size)}"
    has_room = block.size > of.size / 7 and len(block.moments) > count / 16
    return tag(
        f"div.block.{block.writers[0].colour if block.writers else ''}",
        size * has_room,
        style=f"{across};{down}",
        title=f"{block.name}: {size} at offset {block.offset:,}",
        data_steps=keys_of(block.writers),
    )
