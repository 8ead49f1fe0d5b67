"""Einstein summation: products of tensors whose axes have labels, two at a time, as matrix products between views."""

from __future__ import annotations

import string
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fusewright.ops.broadcasting import renamed
from fusewright.ops.products import is_tiled
from fusewright.ops.tensor import Tensor
from fusewright.ops.views import compose_view
from fusewright.support.records import immutable
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Shape
from fusewright.symbolic.index_map import IndexMap, positions
from fusewright.symbolic.sizes import Sizes

Labels: TypeAlias = Sequence[Hashable]


def parse_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result. The subscripts must be well formed."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in inputs)[: max(spans)]
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    terms = [term.replace("...", spare[len(spare) - span :]) for term, span in zip(terms, spans, strict=True)]
    return terms, output.replace("...", spare)


def relabelling(shape: Shape, labels: Labels, wanted: Labels) -> IndexMap:
    """From axes with `labels` to axes with the `wanted` ones.

    A repeated label gives a diagonal. One that is not wanted is read at 0, and a new one has extent 1.
    """
    axes = list(zip(labels, shape, strict=True))
    extents = {label: extent for label, extent in reversed(axes) if extent != 1}
    result = tuple(extents.get(label, 1) for label in wanted)
    at = dict(zip(wanted, positions(result), strict=True))
    return IndexMap(result, tuple(0 if extent == 1 else at.get(label, 0) for label, extent in axes))


class Labelled(NamedTuple):
    """A tensor with a label for each axis. Among the factors of a product, axes of one label have equal extents."""

    tensor: Tensor
    labels: Labels

    def laid_out(self, labels: Labels) -> Tensor:
        return compose_view(self.tensor, relabelling(self.tensor.shape, self.labels, labels))

    def summed(self, kept: Collection[Hashable]) -> Labelled:
        """Over each axis that is not kept, in its own dtype."""
        x, axes = self.tensor, tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        if not axes:
            return self
        total = x.any(axes) if x.dtype.kind == "b" else x.sum(axes, x.dtype)
        return Labelled(total, [label for label in self.labels if label in kept])


@immutable
class Contractor:
    """Multiplies factors of one dtype, with a front end's own ways to reshape and to multiply stacks of matrices."""

    sizes: Sizes
    reshape: Callable[[Tensor, Shape], Tensor]
    matmul: Callable[[Tensor, Tensor], Tensor]
    as_numpy: bool
    """Whether to take the factors in NumPy's greedy order, to give `matmul` vectors and every dtype too, and to leave
    the axes of a plain sum in the operands' order. Otherwise factors go from left to right, and summed axes last."""

    def product(self, factors: Sequence[Labelled], output: Labels) -> Tensor:
        """Summed over each label that the output lacks."""
        while len(factors) > 1:
            first, second = self._cheapest_pair(factors, output) if self.as_numpy and len(factors) > 2 else (0, 1)
            others = [each for place, each in enumerate(factors) if place not in (first, second)]
            kept = {*output, *(label for each in others for label in each.labels)}
            result = self._contract(factors[first], factors[second], kept)
            factors = [*others, result] if self.as_numpy else [result, *others]
        return factors[0].summed(output).laid_out(output)

    def _cheapest_pair(self, factors: Sequence[Labelled], output: Labels) -> list[int]:
        """At this call's sizes. The order changes only the rounding, so it needs no guard. Labels must be letters."""
        *terms, result = ("".join(map(str, labels)) for labels in (*(each.labels for each in factors), output))
        dummies = (np.broadcast_to(0.0, self.sizes.peek_shape(each.tensor.shape)) for each in factors)
        path, _ = np.einsum_path(f"{','.join(terms)}->{result}", *dummies, optimize=("greedy", 2**62))
        return sorted(path[1][:2])

    def _contract(self, a: Labelled, b: Labelled, kept: Collection[Hashable]) -> Labelled:
        a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
        extents = dict(zip((*b.labels, *a.labels), (*b.tensor.shape, *a.tensor.shape), strict=True))
        b = Labelled(renamed(b.tensor, tuple(extents[label] for label in b.labels)), b.labels)
        rows, columns = [x for x in a.labels if x not in b.labels], [x for x in b.labels if x not in a.labels]
        shared = [x for x in a.labels if x in b.labels]
        batch, depth = [x for x in shared if x in kept], [x for x in shared if x not in kept]
        labels = [*batch, *rows, *columns]
        suits_matmul = (rows or columns) if self.as_numpy else (rows and columns and is_tiled(a.tensor.dtype))
        if not (depth and suits_matmul):
            labels = [*a.labels, *columns] if self.as_numpy else [*labels, *depth]
            return Labelled(a.laid_out(labels) * b.laid_out(labels), labels).summed(kept)

        def matrices(factor: Labelled, down: Labels, across: Labels) -> Tensor:
            merged = (dims.product(extents[label] for label in group) for group in (down, across))
            return self.reshape(factor.laid_out([*batch, *down, *across]), (*(extents[x] for x in batch), *merged))

        sums = self.matmul(matrices(a, rows, depth), matrices(b, depth, columns))
        return Labelled(self.reshape(sums, tuple(extents[label] for label in labels)), labels)
