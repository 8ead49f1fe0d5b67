"""A function's body in A-normal form: blocks of steps, each of which does one operation on names and constants.

`y = np.exp(f(x) * 2)` becomes four steps with temporaries between them, so that a segment can begin or end at any call
or operator. An expression that Python may evaluate only in part, such as `a and b` or a comprehension, stays whole.
"""

from __future__ import annotations

import ast
import copy
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from fusewright.frontends.python.residual.source import (
    NESTED_SCOPES,
    FunctionNode,
    bound_names,
    scope_of,
    walk_scope,
)
from fusewright.support.records import immutable

N = TypeVar("N", bound=ast.AST)

HIDDEN = "_fw_"
"""How the residual function's own variables begin."""
TEMPORARY = HIDDEN + "t"

# Whatever has one of these names may look at its caller's variables.
_FRAME_READERS = "locals vars dir eval exec evaluate query breakpoint set_trace _getframe currentframe"
_NOTHING: frozenset[str] = frozenset()
_RUN_LATER = (*NESTED_SCOPES, ast.GeneratorExp, getattr(ast, "TypeAlias", ast.Lambda))  # `type` is from Python 3.12


@dataclass(eq=False)
class Step:
    node: ast.stmt
    number: int
    """Steps are numbered as they stand in the source, each before those that it contains."""
    end: int = 0
    """The number that follows those of all the steps that it contains."""
    blocks: list[Suite] = field(default_factory=list)
    """Of a compound statement, in the order of `bodies_of`."""
    stores: frozenset[str] = _NOTHING
    """The variables of the frame that it may assign."""
    spent: tuple[str, ...] = ()
    """The temporaries that it is the last to read."""
    live_after: frozenset[str] = _NOTHING
    exposed: frozenset[str] = _NOTHING
    """The variables that can still be seen if it raises or returns: by a handler, a closure or a frame reader."""


@dataclass(eq=False)
class Statement:
    """One of the source, with the steps that do the same."""

    node: ast.stmt
    steps: list[Step]


@dataclass(eq=False)
class Suite:
    statements: list[Statement]

    def __post_init__(self) -> None:
        self.steps = [step for statement in self.statements for step in statement.steps]


def bodies_of(node: ast.stmt) -> list[tuple[Any, str]]:
    """Where a compound statement keeps each of its lists of statements, as an object and the name of a field."""
    if isinstance(node, NESTED_SCOPES):
        return []
    clauses = [(clause, "body") for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))]
    return [*((node, name) for name in ("body", "orelse", "finalbody") if getattr(node, name, None)), *clauses]


def with_bodies(node: ast.stmt, bodies: Sequence[list[ast.stmt]]) -> ast.stmt:
    clauses = {name: list(map(copy.copy, getattr(node, name))) for name in ("handlers", "cases") if hasattr(node, name)}
    new = changed(node, **clauses)
    for (holder, name), body in zip(bodies_of(new), bodies, strict=True):
        setattr(holder, name, body)
    return new


def changed(node: N, **fields: object) -> N:
    new = copy.copy(node)
    vars(new).update(fields)
    return new


def all_blocks(block: Suite) -> Iterator[Suite]:
    yield block
    for step in block.steps:
        for inner in step.blocks:
            yield from all_blocks(inner)


def normalized(
    function: FunctionNode, free_variables: Sequence[str], for_a_nest: bool = False, loops_may_be_empty: bool = True
) -> Suite:
    """`for_a_nest`, a step stores to one item at most. Unless `loops_may_be_empty`, a `for` always sets its target."""
    scope = scope_of(function)
    everything = [node for statement in scope.body for node in ast.walk(statement)]
    rebound = {name for node in everything if isinstance(node, ast.Nonlocal) for name in node.names}
    rebound |= {node.target.id for node in everything if isinstance(node, ast.NamedExpr)}
    in_frame = scope.locals | frozenset(free_variables)
    ending = [] if isinstance(scope.body[-1], ast.Return) else [ast.copy_location(ast.Return(None), scope.body[-1])]
    block = _Flattener(scope.locals - rebound, in_frame, for_a_nest).block([*scope.body, *ending])
    exposed = (_seen_by_others(function, everything) | scope.nonlocals) & in_frame
    _mark_live(block, _NOTHING, _Jumps(exposed, loops_may_be_empty))
    never_read = scope.locals - _reads(scope.body) - {"_"}  # so perhaps a library will read it from the frame
    if for_a_nest:
        never_read -= _assigned([each.target for each in everything if isinstance(each, ast.For)])
    for step in (step for each in all_blocks(block) for step in each.steps):
        step.live_after |= never_read
    return block


# Flattening


class _Flattener:
    def __init__(self, steady: frozenset[str], in_frame: frozenset[str], for_a_nest: bool) -> None:
        """`steady` are the variables that no expression can rebind, which therefore need no temporary."""
        self._steady, self._in_frame, self._for_a_nest = steady, in_frame, for_a_nest
        self._count = 0
        self._emitted: list[ast.stmt] = []

    def block(self, body: list[ast.stmt]) -> Suite:
        return Suite([self._statement(part) for node in body for part in _simplified(node)])

    def _statement(self, node: ast.stmt) -> Statement:
        self._emitted = []
        self._flatten(node)
        parts, steps = self._emitted, []
        last_reads = {name: part for part in parts for name in _reads([part]) if name.startswith(TEMPORARY)}
        for part in parts:
            step = Step(part, self._count)
            self._count += 1
            step.blocks = [self.block(getattr(*place)) for place in bodies_of(part)]
            step.end = self._count
            step.stores = frozenset(x for x in bound_names([part]) if x in self._in_frame or x.startswith(TEMPORARY))
            step.spent = tuple(x for x, last in last_reads.items() if last is part and not step.blocks)
            steps.append(step)
        return Statement(node, steps)

    def _flatten(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                self._emitted.append(changed(node, value=self._operation(value)))
            case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target]):
                value = self._atom(node.value)
                self._emitted.append(changed(node, value=value, targets=[self._place(target)]))
            case ast.Assign() if self._for_a_nest and any(map(_has_an_item, node.targets)):
                value = self._temporary(self._operation(node.value))
                for each in node.targets:
                    self._store(each, value)
            case ast.Assign():
                self._emitted.append(changed(node, value=self._operation(node.value)))
            case ast.AugAssign(target=ast.Name(id=name)) if name in self._steady:
                self._emitted.append(changed(node, value=self._atom(node.value)))
            case ast.AugAssign():
                place = self._place(node.target)
                current = self._temporary(changed(place, ctx=ast.Load()))
                operand = self._atom(node.value)
                self._emitted.append(changed(node, target=changed(current, ctx=ast.Store()), value=operand))
                self._emitted.append(ast.copy_location(ast.Assign([place], current), node.target))
            case _:
                self._emitted.append(node)

    def _store(self, target: ast.expr, value: ast.Name) -> None:
        if isinstance(target, ast.Tuple | ast.List) and not any(isinstance(x, ast.Starred) for x in target.elts):
            names = [changed(value, id=f"{TEMPORARY}{len(self._emitted)}_{n}") for n in range(len(target.elts))]
            unpacking = changed(target, elts=[changed(each, ctx=ast.Store()) for each in names])
            self._emitted.append(ast.copy_location(ast.Assign([unpacking], value), target))
            for part, name in zip(target.elts, names, strict=True):
                self._store(part, name)
        else:
            place = target if isinstance(target, ast.Tuple | ast.List) else self._place(target)
            self._emitted.append(ast.copy_location(ast.Assign([place], value), target))

    def _place(self, target: Any) -> Any:
        """An attribute or an item, of operands that are evaluated only once."""
        if isinstance(target, ast.Name):
            return target
        owner = self._atom(target.value)
        if isinstance(target, ast.Attribute):
            return changed(target, value=owner)
        return changed(target, value=owner, slice=self._key(target.slice))

    def _key(self, key: ast.expr) -> ast.expr:
        if isinstance(key, ast.Slice):
            return changed(key, **{name: part and self._atom(part) for name, part in ast.iter_fields(key)})
        if isinstance(key, ast.Tuple) and not any(isinstance(each, ast.Starred) for each in key.elts):
            return changed(key, elts=list(map(self._key, key.elts)))
        return self._atom(key)

    def _operation(self, node: ast.expr) -> ast.expr:
        """The same, with atoms for operands."""
        match node:
            case ast.BinOp():
                return changed(node, left=self._atom(node.left), right=self._atom(node.right))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Invert()):
                return changed(node, operand=self._atom(node.operand))
            case ast.Compare(comparators=[right]):
                return changed(node, left=self._atom(node.left), comparators=[self._atom(right)])
            case ast.Attribute(value=ast.Name() | ast.Attribute()):
                return changed(node, value=self._operation(node.value))
            case ast.Attribute() | ast.Subscript():
                return self._place(node)  # type: ignore[no-any-return]
            case ast.Tuple() | ast.List() if self._keeps_its_order(node.elts):
                return changed(node, elts=list(map(self._operand, node.elts)))
            case ast.Dict() if all(node.keys):
                items: list[Any] = list(zip(node.keys, node.values, strict=True))
                pairs = [(self._atom(key), self._atom(value)) for key, value in items]
                return changed(node, keys=[key for key, _ in pairs], values=[value for _, value in pairs])
            case ast.Call(args=[ast.GeneratorExp() | ast.ListComp()], keywords=[]) if self._for_a_nest:
                return changed(node, func=self._atom(node.func))  # it is a loop, if the function is one like `sum`
            case ast.Call() if self._keeps_its_order([*node.args, *node.keywords]):
                function, arguments = self._atom(node.func), list(map(self._operand, node.args))
                return changed(node, func=function, args=arguments, keywords=list(map(self._operand, node.keywords)))
        return node

    def _keeps_its_order(self, operands: Sequence[ast.expr | ast.keyword]) -> bool:
        """`*items` is iterated before what follows it is evaluated, which a temporary would reverse."""
        after = itertools.dropwhile(
            lambda each: not (isinstance(each, ast.Starred) or _is_double_starred(each)), operands
        )
        return all(
            self._is_atom(getattr(each, "value", None) if _is_wrapped(each) else each) for each in list(after)[1:]
        )

    def _operand(self, node: Any) -> Any:
        return changed(node, value=self._atom(node.value)) if _is_wrapped(node) else self._atom(node)

    def _atom(self, node: ast.expr) -> ast.expr:
        return node if self._is_atom(node) else self._temporary(self._operation(node))

    def _is_atom(self, node: object) -> bool:
        match node:
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant()):
                return True
            case ast.Tuple():
                return all(isinstance(each, ast.Constant) for each in node.elts)
        return isinstance(node, ast.Name) and node.id in self._steady

    def _temporary(self, value: ast.expr) -> ast.Name:
        name = ast.copy_location(ast.Name(f"{TEMPORARY}{len(self._emitted)}", ast.Load()), value)
        self._emitted.append(ast.copy_location(ast.Assign([changed(name, ctx=ast.Store())], value), value))
        return name


def _has_an_item(target: ast.expr) -> bool:
    return any(isinstance(each, ast.Subscript) for each in ast.walk(target))


def _is_wrapped(node: object) -> bool:
    return isinstance(node, ast.Starred | ast.keyword)


def _is_double_starred(node: object) -> bool:
    return isinstance(node, ast.keyword) and node.arg is None


def _simplified(node: ast.stmt) -> list[ast.stmt]:
    """Statements that do the same, and have no call in a condition, where no segment could compute it."""

    def here(new: N) -> N:
        return ast.copy_location(new, getattr(node, "test", node))

    match node:
        case ast.Global() | ast.Nonlocal():  # the residual function declares them once, at its top
            return [here(ast.Pass())]
        case ast.AnnAssign(value=ast.expr() as value):
            return [ast.copy_location(ast.Assign([node.target], value), node)]
        case ast.While(orelse=[]) if _has_a_call(node.test):
            leave = here(ast.If(node.test, [here(ast.Pass())], [here(ast.Break())]))
            return [changed(node, test=here(ast.Constant(True)), body=[leave, *node.body])]
        case ast.Assign(value=ast.IfExp() as choice) | ast.Return(value=ast.IfExp() as choice):
            sides: list[list[ast.stmt]] = [[changed(node, value=each)] for each in (choice.body, choice.orelse)]
            return _simplified(ast.copy_location(ast.If(choice.test, *sides), node)) if _has_a_call(choice) else [node]
        case ast.If(test=test) | ast.Assert(test=test) if _has_a_call(test) and (__debug__ or type(node) is ast.If):
            before, condition = _computed(test)
            return [*before, changed(node, test=condition)]
    return [node]


def _computed(test: ast.expr) -> tuple[list[ast.stmt], ast.expr]:
    """Statements that compute a condition, and what to test after them. Each operand's truth is asked for once."""
    name = ast.copy_location(ast.Name(TEMPORARY, ast.Load()), test)

    def keep(value: ast.expr | bool) -> list[ast.stmt]:
        value = ast.copy_location(ast.Constant(value), test) if isinstance(value, bool) else value
        return [ast.copy_location(ast.Assign([changed(name, ctx=ast.Store())], value), test)]

    match test:
        case ast.UnaryOp(op=ast.Not()):
            before, condition = _computed(test.operand)
            return before, changed(test, operand=condition)
        case ast.BoolOp():
            is_and = isinstance(test.op, ast.And)
            rest = keep(is_and)
            for operand in reversed(test.values):
                sides = (rest, keep(False)) if is_and else (keep(True), rest)
                rest = [ast.copy_location(ast.If(operand, *sides), operand)]
            return _simplified(rest[0]), name
        case ast.IfExp() | ast.Compare(ops=[_, _, *_]):
            return [], test
    return keep(test), name


def _has_a_call(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


# Liveness


@immutable
class _Jumps:
    """What is live where control may leave a block."""

    exposed: frozenset[str]
    loops_may_be_empty: bool
    after_break: frozenset[str] = _NOTHING
    after_continue: frozenset[str] = _NOTHING


def _reads(nodes: Sequence[ast.AST]) -> frozenset[str]:
    """A deletion counts, since it needs the variable to be bound."""
    names = set()
    for node in itertools.chain.from_iterable(map(ast.walk, nodes)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
    return frozenset(names)


def _seen_by_others(function: FunctionNode, everything: list[ast.AST]) -> frozenset[str]:
    """The variables that closures capture, and those that a library such as numexpr may read from the frame."""
    scope = scope_of(function)
    called = [node.func for node in everything if isinstance(node, ast.Call)]
    if not set(_FRAME_READERS.split()).isdisjoint(
        getattr(each, "id", None) or getattr(each, "attr", "") for each in called
    ):
        return scope.locals
    closures = [node for node in walk_scope(scope.body) if isinstance(node, _RUN_LATER)]
    texts = [node.value for node in everything if isinstance(node, ast.Constant) and type(node.value) is str]
    in_formulas = re.findall(r"\w+", " ".join(text for text in texts if "~" in text))  # patsy's `y ~ gap`
    return _reads(closures).union(in_formulas)


def _mark_live(block: Suite, live: frozenset[str], jumps: _Jumps) -> frozenset[str]:
    """From what is live after a block to what is live before it. Each step is told on the way."""
    for step in reversed(block.steps):
        step.live_after, step.exposed = live | jumps.exposed, jumps.exposed
        live = _live_before(step, live, jumps)
    return live


def _live_before(step: Step, live: frozenset[str], jumps: _Jumps) -> frozenset[str]:
    node, blocks = step.node, step.blocks
    match node:
        case ast.Break():
            return jumps.after_break
        case ast.Continue():
            return jumps.after_continue
        case ast.Return() | ast.Raise():
            return _reads([node])
        case ast.Assign():
            return live - _assigned(node.targets) | _reads([node])
        case ast.If():
            branches = [_mark_live(each, live, jumps) for each in blocks]
            return _reads([node.test]).union(*branches, _NOTHING if node.orelse else live)
        case ast.For() | ast.While():
            targets = [node.target] if isinstance(node, ast.For) else []
            at_top = _mark_live(blocks[1], live, jumps) if node.orelse else live
            at_top |= _reads(targets or [node.test])  # type: ignore[union-attr]
            for _ in range(2):  # the second round sees what one iteration leaves to the next
                inside = replace(jumps, after_break=live, after_continue=at_top)
                at_top |= _mark_live(blocks[0], at_top, inside) - _assigned(targets)
            at_top -= _NOTHING if jumps.loops_may_be_empty else _assigned(targets) - _reads(targets)
            return at_top | _reads([node.iter] if isinstance(node, ast.For) else [])
    if blocks:  # `try`, `with` or `match`: control may go from anywhere in it to anywhere later
        first = getattr(node, "body", [])
        later = _reads([child for child in ast.iter_child_nodes(node) if child not in first])
        inside = replace(jumps, exposed=jumps.exposed | later | live | jumps.after_break | jumps.after_continue)
        return inside.exposed.union(*(_mark_live(each, _NOTHING, inside) for each in blocks))
    return live | _reads([node])


def _assigned(targets: Sequence[ast.expr]) -> frozenset[str]:
    parts = (node for target in targets for node in ast.walk(target))
    return frozenset(node.id for node in parts if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
