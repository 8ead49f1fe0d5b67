"""What the loop transformations all ask of a kernel's stores, and the temporaries that they add."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Buffer, Expr, Load, Position, ReductionExpr, Store
from fusewright.layouts.strides import flat_position
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim


def expressions(stores: Iterable[Store]) -> list[Expr]:
    """Those that the stored values are computed from, each after its operands."""
    return expr.walk([store.value for store in stores])


def indices_in(stores: Iterable[Store], exprs: Iterable[Expr]) -> list[Dim]:
    return [store.index for store in stores] + [x.form.index for x in exprs if isinstance(x.form, (Load, Position))]


def nests_in(stores: Iterable[Store], exprs: Iterable[Expr]) -> list[tuple[Axis, ...]]:
    return [store.axes for store in stores] + [x.form.axes for x in exprs if isinstance(x.form, ReductionExpr)]


def replaced(stores: list[Store], replacements: Mapping[Expr, Expr]) -> list[Store]:
    return expr.with_values(stores, lambda each: replacements.get(each, each)) if replacements else stores


def is_contiguous(index: Dim, outer: Axis, inner: Axis) -> bool:
    """Whether an affine index carries on, at each step of `outer`, from where `inner` ends."""
    return dims.coefficient(index, outer.name) == dims.coefficient(index, inner.name) * inner.extent


def temporary(name: str, nest: tuple[Axis, ...], value: Expr, extents: Sequence[Dim] = ()) -> Store:
    """A store of `value` to a new dense buffer, which has the extents of `nest` unless larger ones are given."""
    extents = extents or [axis.extent for axis in nest]
    index = flat_position([axis.index for axis in nest], extents) * value.dtype.itemsize
    return Store(Buffer("temporary", name, value.dtype, dims.product(extents)), nest, index, value)
