"""Loop-invariant code motion and loop fusion: orders a stage's stores into a loop nest.

Each expression goes in the outermost loop that has all its axes. Reductions and stores over one axis share a *sweep*,
that is one loop, unless one needs the other's result. A costly value that a later sweep needs again, or that an
unrelated loop would repeat, is kept in a *row*, a buffer that stays in cache. That is how a softmax computes each
exponential once, with no pattern for it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusewright.kernel import expr
from fusewright.kernel.expr import Axis, Buffer, Expr, Load, ReductionExpr, Store
from fusewright.kernel.loops import Accumulator, ForLoop, Reload, Stage, Statement, overwrites_loads
from fusewright.schedule.loops.stores import nests_in
from fusewright.support.dag import postorder

_WORTH_KEEPING = 8  # additions; a row costs a store and a load


class _Row(NamedTuple):
    """The task of computing a value along its one remaining axis, ahead of the loops that read it."""

    value: Expr
    axis: Axis


_Task: TypeAlias = Expr | Store | _Row


def build_loop_nest(stores: Sequence[Store], inside: Sequence[Axis] = ()) -> Stage:
    """The loops around the stores, except those that they are `inside`, which the caller provides."""
    exprs = expr.walk(operand for store in stores for operand in store.operands)
    axes = {axis.name: axis for nest in nests_in(stores, exprs) for axis in nest}
    stores_go_last = overwrites_loads([*stores, *(each.form for each in exprs if isinstance(each.form, Load))])
    around = tuple(axis.name for axis in inside)
    return Stage(_LoopScope(axes, stores_go_last, around, (), {}).statements(stores, ()))


class _LoopScope:
    """The inside of the loops named `around`, where `ready` has been computed and `rows` has been kept."""

    def __init__(
        self,
        axes: dict[str, Axis],
        stores_go_last: bool,
        around: tuple[str, ...],
        ready: Iterable[Expr],
        rows: Mapping[Expr, Load],
    ) -> None:
        self._axes, self._around, self._bound = axes, around, frozenset(around)
        self._stores_go_last = stores_go_last
        self._ready, self._rows = set(ready), dict(rows)
        self._computed_in: dict[Expr, ForLoop] = {}

    def statements(self, stores: Sequence[Store], needed: Iterable[Expr]) -> list[Statement]:
        """Code that does the stores and leaves `needed` computed."""
        levels: dict[_Task, int] = {}
        sweeps: dict[int, dict[Axis, list[_Task]]] = {}
        plain: dict[int, list[Expr | Store]] = {}
        found: dict[_Task, tuple[Axis | None, list[_Task]]] = {}

        def prerequisites(task: _Task) -> list[_Task]:
            axis = self._sweep_axis(task)
            found[task] = axis, self._prerequisites(task, axis)
            return found[task][1]

        goals: list[_Task] = [*stores, *[each for each in needed if each not in self._ready]]
        for task in postorder(goals, prerequisites):
            axis, earlier = found[task]
            levels[task] = max([0, *map(levels.__getitem__, earlier)]) + (axis is not None)
        if self._stores_go_last:
            last = max(levels.values(), default=0)
            levels = {task: level for task, level in levels.items() if not isinstance(task, Store)}
            levels.update(dict.fromkeys(stores, last))
        for task, level in levels.items():
            if (axis := found[task][0]) is not None:
                sweeps.setdefault(level, {}).setdefault(axis, []).append(task)
            elif not isinstance(task, _Row):
                plain.setdefault(level, []).append(task)
        body: list[Statement] = []
        for level in sorted({*sweeps, *plain}):
            for axis, tasks in sweeps.get(level, {}).items():
                body.append(self._sweep(axis, tasks))
            body += [self._compute(each) if isinstance(each, Expr) else each for each in plain.get(level, ())]
        return body

    def _compute(self, value: Expr) -> Statement:
        self._ready.add(value)
        return Reload(value, self._rows[value]) if value in self._rows else value

    def _sweep_axis(self, task: _Task) -> Axis | None:
        """The axis of the loop that the task needs in this scope, if it needs one."""
        if isinstance(task, _Row):
            return task.axis
        if isinstance(task, Store):
            return task.axes[len(self._around)] if len(task.axes) > len(self._around) else None
        if not isinstance(task.form, ReductionExpr):
            return None
        (axis,) = task.form.axes
        if axis.name in self._bound:  # it would hide an outer loop's axis
            axis = Axis(f"{axis.name}_{len(self._around)}", axis.extent)
            self._axes[axis.name] = axis
        return axis

    def _values(self, task: _Task, axis: Axis | None) -> Sequence[Expr]:
        """The expressions that the task reads, in its loop over `axis`."""
        if not isinstance(task, Expr):
            return task.operands if isinstance(task, Store) else [task.value]
        if isinstance(task.form, ReductionExpr) and axis is not None and axis not in task.form.axes:
            return expr.substitute(task.operands, task.form.axes[0], axis.index)
        return () if task in self._rows else task.operands

    def _prerequisites(self, task: _Task, axis: Axis | None) -> list[_Task]:
        """What must be computed in this scope before the task, whose loop is over `axis`."""
        if axis is None:
            return [each for each in self._values(task, axis) if each not in self._ready]
        found: list[_Task] = []

        def look_inside(each: Expr) -> Sequence[Expr]:
            inner = each.free - self._bound
            if each in self._ready or (inner and each in self._rows):
                return ()
            if not inner:
                found.append(each)
            elif axis.name not in inner and len(inner) == 1 and self._is_worth_keeping(each):
                found.append(_Row(each, self._axes[min(inner)]))
            else:
                return each.operands
            return ()

        postorder(self._values(task, axis), look_inside)
        return found

    def _is_worth_keeping(self, value: Expr) -> bool:
        is_costly = value.cost >= _WORTH_KEEPING and bool(self._around)
        return is_costly and not isinstance(value.form, ReductionExpr | expr.Combine)

    def _sweep(self, axis: Axis, tasks: Sequence[_Task]) -> ForLoop:
        if self._computed_in:
            self._keep_from_earlier_sweeps([value for task in tasks for value in self._values(task, axis)])
        accumulators = [Accumulator(task, tuple(self._values(task, axis))) for task in tasks if isinstance(task, Expr)]
        rows = [task.value for task in tasks if isinstance(task, _Row) and task.value not in self._rows]
        inside = _LoopScope(self._axes, self._stores_go_last, (*self._around, axis.name), self._ready, self._rows)
        needed = [*(value for each in accumulators for value in each.item), *rows]
        stores = [task for task in tasks if isinstance(task, Store)]
        loop = ForLoop(axis, inside.statements(stores, needed), accumulators)
        for value in rows:
            self._keep(value, loop)
        self._computed_in |= {each: loop for each in loop.body if isinstance(each, Expr)}
        self._ready.update(each.result for each in accumulators)
        return loop

    def _keep_from_earlier_sweeps(self, values: Sequence[Expr]) -> None:
        def look_inside(each: Expr) -> Sequence[Expr]:
            if each in self._computed_in and each not in self._rows and self._is_worth_keeping(each):
                self._keep(each, self._computed_in[each])
            return () if each in self._ready or each in self._rows else each.operands

        postorder(values, look_inside)

    def _keep(self, value: Expr, loop: ForLoop) -> None:
        row = Load(Buffer("row", "row", value.dtype, loop.axis.extent), loop.axis.index * value.dtype.itemsize)
        loop.body.append(Store(row.buffer, (loop.axis,), row.index, value))
        self._rows[value] = row
