"""From a graph and one call's arrays to code for their whole class: dtypes, small extents and kinds of stride."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.algebra import dims
from fusewright.algebra.dims import Dim, Shape
from fusewright.algebra.strides import Order, order_by_stride
from fusewright.cpu import target
from fusewright.cpu.machine import Library
from fusewright.cpu.program import Program, Source, generate
from fusewright.ir.graph import Graph
from fusewright.ir.types import Array
from fusewright.kernel.expr import SMALL_EXTENT
from fusewright.kernel.printer import format_stage
from fusewright.pipeline import Debug, Options, optimize
from fusewright.schedule.plan import Plan, schedule
from fusewright.schedule.survey import Layout
from fusewright.support.bounded import BoundedDict

_MOST_VARIANTS = 256


class Variant(NamedTuple):
    """All that the generated code depends on."""

    graph: Graph
    small_extents: tuple[tuple[str, int], ...]
    layouts: tuple[Layout, ...]
    output_orders: tuple[Order, ...]


def classify(
    graph: Graph, arrays: Sequence[Array], orders: tuple[Order, ...], sizes: Mapping[str, int]
) -> tuple[Variant, dict[str, int]]:
    """The variant that serves these arrays, and the values of its symbols."""
    used = dims.symbols(*(extent for node in graph.inputs for extent in node.shape))
    small = {name: size for name, size in sizes.items() if size <= SMALL_EXTENT and name in used}
    values, layouts = dict(sizes), []
    for place, (node, array) in enumerate(zip(graph.inputs, arrays, strict=True)):
        layout, strides = _layout(array, node.type.substitute(small).shape, f"s{place}_")
        layouts.append(layout)
        values |= strides
    return Variant(graph, tuple(small.items()), tuple(layouts), orders), values


def _layout(array: Array, shape: Shape, prefix: str) -> tuple[Layout, dict[str, int]]:
    """Strides in terms of the extents where the array is dense, and as new symbols where it has gaps."""
    order = order_by_stride(array.strides, array.shape) if array.size else tuple(range(array.ndim))
    strides: list[Dim] = [0] * array.ndim
    symbols: dict[str, int] = {}
    dense: Dim = array.itemsize
    dense_value = array.itemsize
    for axis in reversed(order):
        stride = array.strides[axis]
        if stride and array.size and shape[axis] != 1:
            if abs(stride) != dense_value:
                dense, symbols[f"{prefix}{axis}"] = dims.symbol(f"{prefix}{axis}"), abs(stride)
            strides[axis] = dense if stride > 0 else -dense
            dense, dense_value = dense * shape[axis], abs(stride) * array.shape[axis]
    return Layout(tuple(strides), order), symbols


@dataclass
class Specialized:
    traced: Graph
    optimized: Graph
    plan: Plan
    program: Program | None = None

    @functools.cached_property
    def source(self) -> Source:
        return generate(self.plan, target.host())


class Compiler:
    """One function's plans and machine code."""

    def __init__(self, options: Options) -> None:
        self.compiles = 0
        self._options = options
        self._variants: BoundedDict[Variant, Specialized] = BoundedDict(_MOST_VARIANTS)
        self._libraries: BoundedDict[str, Library] = BoundedDict(_MOST_VARIANTS)
        self._lock = threading.RLock()

    def specialize(self, variant: Variant) -> Specialized:
        with self._lock:
            return self._variants.get(variant) or self._variants.put(variant, self._plan(variant))

    def program(self, specialized: Specialized) -> Program:
        with self._lock:
            specialized.program = specialized.program or Program(specialized.plan, specialized.source, self._compile)
            return specialized.program

    def _plan(self, variant: Variant) -> Specialized:
        debug = Debug.from_environment()
        traced = variant.graph.substitute(dict(variant.small_extents))
        optimized = optimize(traced, self._options, debug)
        plan = schedule(optimized, variant.layouts, variant.output_orders, self._options.fastmath)
        specialized = Specialized(traced, optimized, plan)
        debug.show("loops", lambda: "\n\n".join(map(format_stage, plan.stages)))
        if debug.prints_code:
            debug.show("LLVM", lambda: specialized.source.text)
        return specialized

    def _compile(self, source: Source) -> Library:
        if source.text not in self._libraries:
            self._libraries.put(source.text, source.compile())
            self.compiles += 1
        return self._libraries[source.text]
