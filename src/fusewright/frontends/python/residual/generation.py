"""Writes the code of a residual function. It has the user's file, lines and names, so Python's frame is the user's.

A step comes in one of two forms. While it is being *learned*, a hook runs before it, which may record a segment that
begins there. The hook's answer says which steps that segment has done, and has their results:

    done = visit(7, done)
    if done.end > 7:
        if "y" in done.values: y = done.values["y"]
    else:
        y = t1 * x

Once the segments are known the form is *final*. Each segment is one native call, and all else is the user's own code:

    result = follow(programs, (module, x))
    if result[0] == 0:              # which of its exits it took
        _, y = result
    else:
        y = np.exp(x) * x

Either way Python runs the steps that a segment did not, so a segment may always decline. A loop that is left to Python
is first offered to a nest (`nests/`), which may decline too.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType

from fusewright.frontends.python.residual.blocks import HIDDEN, Statement, Step, Suite, all_blocks, changed, with_bodies
from fusewright.frontends.python.residual.source import FunctionNode, compile_like, parse, scope_of
from fusewright.frontends.python.segments.exits import RAISED, RESULT, Exit
from fusewright.support.records import immutable


@immutable
class KnownSite:
    """What the final form needs to know of a step at which segments begin."""

    variables: Sequence[str]
    exits: Sequence[Exit]


@immutable
class Knowledge:
    """All that decides the form of a residual function. Steps are known by their numbers."""

    sites: Mapping[int, KnownSite]
    learned_from: Mapping[Suite, int]
    """For each block that is not yet final throughout, its first step that is still being learned."""
    helper_calls: Collection[int]
    """The steps that call a Python function with segments of its own."""
    checks_types: bool


def residual_code(
    function: FunctionNode,
    code: CodeType,
    block: Suite,
    knowledge: Knowledge | None,
    free_variables: Collection[str],
    is_root: bool,
) -> CodeType:
    """Without `knowledge`, every step is learned. Its closure has those of `free_variables` that it uses."""
    top = function if isinstance(function, ast.FunctionDef) else function.body
    if knowledge:
        body = _Writer(knowledge).final_function(block, function, top)
    else:
        first_steps = {each: each.steps[0].number for each in all_blocks(block)}
        body = _Writer(Knowledge({}, first_steps, (), checks_types=False)).block(block)
    if is_root:
        body = _with_a_verdict(body, top, is_learning=not knowledge)
    if not knowledge:
        body = [changed(quote(f"with _fw_learning({_types_of(function)}): pass", top)[0], body=body)]
    return function_code(function, code, _bare(function.args), body, free_variables)


def function_code(
    function: FunctionNode,
    code: CodeType,
    parameters: ast.arguments,
    body: list[ast.stmt],
    free_variables: Collection[str],
) -> CodeType:
    """With the name, the file and the declarations of the function whose code is given."""
    scope, top = scope_of(function), function if isinstance(function, ast.FunctionDef) else function.body
    for keyword, names in (("global", scope.globals), ("nonlocal", scope.nonlocals)):
        if names:
            body = [*quote(f"{keyword} {', '.join(sorted(names))}", top), *body]

    # The parameters of a function around it become its free variables.
    (outer,) = quote(f"def _fw_outer({', '.join(dict.fromkeys(free_variables))}): pass", top)
    inner = changed(quote("def _fw_function(): pass", top)[0], args=parameters, body=body)
    inner = changed(inner, lineno=code.co_firstlineno)  # that of its first decorator, from which lines are counted
    (outer_code,) = _inner_code(compile_like(code, [changed(outer, body=[inner])]))
    (made,) = _inner_code(outer_code)
    made = _renamed(made, made.co_qualname, code.co_qualname)
    return made.replace(co_name=code.co_name)


class _Writer:
    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge

    def final_function(self, block: Suite, function: FunctionNode, top: ast.AST) -> list[ast.stmt]:
        """New types of arguments start the call again, in the learning form. That must come before any effect."""
        type_check = quote(_type_check(function), top) if self._knowledge.checks_types else []
        site = self._knowledge.sites.get(0) if self._knowledge.learned_from.get(block) != 0 else None
        if site and all(each.returns or each.end == 0 for each in site.exits):
            return self.block(block, type_check)  # a call that is one segment need not pay for it
        return [*type_check, *self.block(block)]

    def block(self, block: Suite, on_first_decline: Sequence[ast.stmt] = ()) -> list[ast.stmt]:
        """Its final steps, and then those that are still being learned.

        The final steps are cut into runs wherever a segment begins or ends. If a segment may reach over more than
        one, it leaves the step at which it ended in `_fw_at`, and the runs before that step are skipped.
        """
        known, end = self._knowledge.sites, block.steps[-1].end
        boundary = self._knowledge.learned_from.get(block, end)
        final = [step for step in block.steps if step.number < boundary]
        sites = {step.number: known[step.number] for step in final if step.number in known}
        spans = [(start, exit_.end) for start, site in sites.items() for exit_ in site.exits]
        cuts = {boundary, *itertools.chain.from_iterable(spans), *sites}
        skippable = {cut for cut in cuts if any(start < cut < stop for start, stop in spans)}

        written = quote("_fw_at = 0", block.steps[0].node) if skippable else []
        for run in _runs(final, cuts):
            first, body = run[0], self._final_steps(block, run)
            if first is block.steps[0]:
                body = [*on_first_decline, *body]
            if first.number in sites:
                body = _segment_call(first, sites[first.number], body, notes_its_end=bool(skippable))
            if first.number in skippable:
                body = _under(f"_fw_at <= {first.number}", body, first.node)
            written += body
        if boundary < end:
            done = "_fw_past(_fw_at)" if boundary in skippable else "_fw_START"
            written += self._learning_steps(block, boundary, done)
        return written

    def _final_steps(self, block: Suite, steps: list[Step]) -> list[ast.stmt]:
        written: list[ast.stmt] = []
        for statement in block.statements:
            own = [step for step in statement.steps if steps[0].number <= step.number <= steps[-1].number]
            calls = [step.number in self._knowledge.helper_calls for step in own]
            if len(own) == len(statement.steps) and not any(calls):
                written += self._original(statement)
                continue
            for step, calls_a_helper in zip(own, calls, strict=True):
                written += [*self._python_for(step, calls_a_helper), *_released(step.spent, step.node)]
        return written

    def _learning_steps(self, block: Suite, first: int, start: str) -> list[ast.stmt]:
        written = quote(f"_fw_done = {start}", block.steps[0].node)
        for statement in block.statements:
            steps = [step for step in statement.steps if step.number >= first]
            hooked = [line for step in steps for line in self._hooked(step)]
            if steps == statement.steps and not steps[0].blocks:  # so that a long loop of plain Python stays quick
                test = f"_fw_done.end > {steps[0].number} or _fw_busy[{steps[0].number}]"
                hooked = _under(test, hooked, statement.node, otherwise=[statement.node])
            written += hooked
        return [*written, *quote("_fw_done = _fw_START", block.steps[-1].node)]

    def _hooked(self, step: Step) -> list[ast.stmt]:
        node, number = step.node, step.number
        visit = quote(f"_fw_done = _fw_visit({number}, _fw_done)", node)
        if step.blocks:  # it has no test of its own for whether it is worth a visit
            visit = _under(f"_fw_busy[{number}]", visit, node)
        names = sorted({*step.stores, *step.spent})
        lines = [f"if {name!r} in _fw_done.values: {name} = _fw_done.values.pop({name!r})" for name in names]
        if any(isinstance(each, ast.Return) for each in ast.walk(node)):
            lines.append(f"if _fw_done.returns_at == {step.end}: return _fw_done.values[{RESULT!r}]")
        by_segment = quote("\n".join(lines) or "pass", node)
        by_python = [*self._python_for(step, calls_a_helper=True), *_released(step.spent, node)]
        return [*visit, *_under(f"_fw_done.end > {number}", by_segment, node, otherwise=by_python)]

    def _original(self, statement: Statement) -> list[ast.stmt]:
        return self._python_for(statement.steps[0], False) if statement.steps[0].blocks else [statement.node]

    def _python_for(self, step: Step, calls_a_helper: bool) -> list[ast.stmt]:
        if step.blocks:
            python = with_bodies(step.node, [self.block(block) for block in step.blocks])
            return offered_to_a_nest(step, python) if isinstance(python, ast.For | ast.While) else [python]
        if calls_a_helper and (call := call_in(step)):
            (hook,) = quote(f"_fw_callee{step.number}()", call)
            assert isinstance(hook, ast.Expr)
            return [changed(step.node, value=changed(call, func=changed(hook.value, args=[call.func])))]
        return [step.node]


def call_in(step: Step) -> ast.Call | None:
    node = step.node
    if isinstance(node, ast.Expr | ast.Assign | ast.Return) and isinstance(node.value, ast.Call):
        return node.value
    return None


def _runs(steps: Sequence[Step], cuts: Collection[int]) -> list[list[Step]]:
    runs: list[list[Step]] = []
    for step in steps:
        if not runs or step.number in cuts:
            runs.append([])
        runs[-1].append(step)
    return runs


def _segment_call(step: Step, site: KnownSite, otherwise: list[ast.stmt], notes_its_end: bool) -> list[ast.stmt]:
    """A variable that is unbound makes the segment decline, and Python then raises if it does read that one."""
    values = "".join(f"{name}, " for name in site.variables)
    fast = f"_fw_fast{step.number}"
    attempt = f"""
try:
    _fw_r = {fast}.follow({fast}.tables, ({values}))
    if _fw_r is _fw_MISSED:
        _fw_r = _fw_site{step.number}.on_miss({len(site.exits)})
except _fw_DECLINES:
    _fw_r = _fw_NOT_RUN
"""
    choice = otherwise
    for number, exit_ in reversed(list(enumerate(site.exits))):
        if exit_.end > step.number:
            taken = quote(_taking(exit_, notes_its_end), step.node)
            choice = _under(f"_fw_r[0] == {number}", taken, step.node, otherwise=choice)
    return [*quote(attempt, step.node), *choice]


def offered_to_a_nest(step: Step, loop: ast.For | ast.While) -> list[ast.stmt]:
    """The nest is shown how long a `for` is, and takes a `while` over once Python has found that it is not short."""
    names = sorted(name for name in step.stores if not name.startswith(HIDDEN))
    lines = [f"if {name!r} in _fw_r: {name} = _fw_r.pop({name!r})" for name in names]
    lines += [f"if {RAISED!r} in _fw_r: raise _fw_r.pop({RAISED!r})", f"if _fw_r: return _fw_r.pop({RESULT!r})"]
    taken, nest, wait = quote("\n".join(lines), loop), f"_fw_nest{step.number}", f"_fw_wait{step.number}"
    if isinstance(loop, ast.While) and not loop.orelse:
        offer = _under(f"not {wait} and (_fw_r := {nest}(_fw_self)) is not None", [*taken, *quote("break", loop)], loop)
        test = ast.copy_location(ast.If(loop.test, quote(f"{wait} -= 1", loop), quote("break", loop)), loop)
        (endless,) = quote("while True: pass", loop)
        return [*quote(f"{wait} = {nest}.payoff.patience", loop), changed(endless, body=[*offer, test, *loop.body])]
    (keeping,) = quote("_fw_items = None", loop)
    match loop:
        case ast.For() if is_measurable(loop.iter):
            kept = ast.copy_location(ast.Name("_fw_items", ast.Load()), loop.iter)
            keeping, loop = changed(keeping, value=loop.iter), changed(loop, iter=kept)
        case ast.For(iter=ast.Call(ast.Name("enumerate" | "zip" | "reversed"), [ast.Name() as first, *_])):
            keeping = changed(keeping, value=first)
    offer = _under(f"(_fw_r := {nest}(_fw_self, _fw_items)) is None", [loop], loop, otherwise=taken)
    return [keeping, *offer, *quote("_fw_items = None", loop)]


def is_measurable(items: ast.expr) -> bool:
    """Whether Python evaluates it before a nest does so again. The nest must check that it has no effects."""
    calls = (each for each in ast.walk(items) if isinstance(each, ast.Call | ast.NamedExpr | ast.comprehension))
    return all(isinstance(each, ast.Call) and getattr(each.func, "id", "") in ("range", "len") for each in calls)


def _taking(exit_: Exit, notes_its_end: bool) -> str:
    if exit_.names == (RESULT,):
        return "return _fw_r[1]"
    lines = [f"{', '.join(['_fw_r', *exit_.names])}, = _fw_r", *(f"{name} = None" for name in exit_.dead)]
    if exit_.returns:
        lines.append(f"return {RESULT}")
    elif notes_its_end:
        lines.append(f"_fw_at = {exit_.end}")
    return "\n".join(lines)


def _with_a_verdict(body: list[ast.stmt], at: ast.AST, is_learning: bool) -> list[ast.stmt]:
    """If the call has left array work to Python, the workspace finds out at its end whether any was compiled."""
    count, attempt = quote(
        "_fw_before = _fw_next(_fw_launches)\ntry: pass\n"
        f"finally:\n if _fw_refusals: _fw_conclude(_fw_before, {int(is_learning)})",
        at,
    )
    return [count, changed(attempt, body=body)]


def _types_of(function: FunctionNode) -> str:
    given = function.args
    types = [f"_fw_type({each.arg})" for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    types += [f"*_fw_map(_fw_type, {given.vararg.arg})"] if given.vararg else []
    types += [f"*_fw_map(_fw_type, {given.kwarg.arg}.values())"] if given.kwarg else []
    return f"({''.join(each + ', ' for each in types)})"


def _type_check(function: FunctionNode) -> str:
    given = function.args
    passed = [each.arg for each in (*given.posonlyargs, *given.args)]
    passed += [f"*{given.vararg.arg}"] if given.vararg else []
    passed += [f"{each.arg}={each.arg}" for each in given.kwonlyargs]
    passed += [f"**{given.kwarg.arg}"] if given.kwarg else []
    return f"if {_types_of(function)} not in _fw_types: return _fw_relearn(_fw_self)({', '.join(passed)})"


def _bare(given: ast.arguments) -> ast.arguments:
    """Without defaults and annotations, which belong to the function and not to its code."""

    def bare(each: ast.arg | None) -> ast.arg | None:
        return each and changed(each, annotation=None)

    lists = {name: list(map(bare, getattr(given, name))) for name in ("posonlyargs", "args", "kwonlyargs")}
    no_defaults = {"defaults": [], "kw_defaults": [None] * len(given.kwonlyargs)}
    return changed(given, vararg=bare(given.vararg), kwarg=bare(given.kwarg), **lists, **no_defaults)


def _released(temporaries: Sequence[str], at: ast.AST) -> list[ast.stmt]:
    """A temporary must not keep an array alive."""
    return quote(" = ".join([*temporaries, "None"]), at) if temporaries else []


def _under(test: str, body: list[ast.stmt], at: ast.AST, otherwise: Sequence[ast.stmt] = ()) -> list[ast.stmt]:
    return [changed(quote(f"if {test}: pass", at)[0], body=body, orelse=list(otherwise))]


def quote(text: str, at: ast.AST) -> list[ast.stmt]:
    return _located(parse(text), at)


def _located(statements: Sequence[ast.stmt], at: ast.AST) -> list[ast.stmt]:
    """On the first line of `at`, so that tracebacks and debuggers show the user's statement."""
    place = {"lineno": at.lineno, "end_lineno": at.lineno, "col_offset": 0, "end_col_offset": 0}  # type: ignore[attr-defined]
    pending: list[object] = list(statements)
    for node in pending:
        if isinstance(node, ast.AST):
            fields = vars(node)
            pending += fields.values()
            if node._attributes:
                fields.update(place)
        elif type(node) is list:
            pending += node
    return list(statements)


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    return (each for each in code.co_consts if isinstance(each, CodeType))


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    """Its inner functions and classes have the qualified names that the original gives them."""

    def renamed(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _renamed(constant, old, new)
        return constant.replace(old, new, 1) if type(constant) is str else constant  # a class's name is a constant

    return code.replace(
        co_qualname=code.co_qualname.replace(old, new, 1), co_consts=tuple(map(renamed, code.co_consts))
    )
