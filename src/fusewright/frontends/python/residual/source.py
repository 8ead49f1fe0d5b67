"""A function's syntax tree, and the scopes of its names.

A text is believed only if it compiles to the very code that the function has. So a file that was edited after it was
imported gives no tree, and neither does a function that an import hook has rewritten.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import dis
import functools
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, TypeAlias

from fusewright.support.bounded import BoundedDict
from fusewright.support.interpreter import ignoring_warnings
from fusewright.support.locks import BOOKKEEPING
from fusewright.support.records import immutable

FunctionNode: TypeAlias = ast.FunctionDef | ast.Lambda
NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_trees: BoundedDict[int, tuple[FunctionNode | None, CodeType]] = BoundedDict(4096)  # the code keeps its id its own
_offered: BoundedDict[CodeType, str] = BoundedDict(4096)


@immutable
class Scope:
    """A function's body, and where the names that it binds live."""

    body: list[ast.stmt]
    locals: frozenset[str]
    globals: frozenset[str]
    nonlocals: frozenset[str]


def tree_of(code: CodeType, module_globals: dict[str, Any]) -> FunctionNode | None:
    """With private names mangled, as they are in the code. The tree is shared, and must not be changed."""
    if id(code) not in _trees:
        found = (_definition(code, text) for text in _texts(code, module_globals))
        return _trees.put(id(code), (next(filter(None, found), None), code))[0]
    return _trees[id(code)][0]


def offer_text(code: CodeType, text: str) -> None:
    """For code whose file cannot be found, and the functions in it. It is checked like any other text."""
    for each in (code, *nested_code(code)):
        _offered.put(each, text)


def excerpt_for(code: CodeType, module_globals: dict[str, Any]) -> str:
    """As little text as gives the same tree in another process: the statement around it, and the imports."""
    for text in _texts(code, module_globals):
        if statement := _statement_with(code, text):
            skipped = _first_line(statement) - 1
            lines = [""] * skipped + text.split("\n")[skipped : statement.end_lineno]
            return "\n".join([*lines, *sorted(set(map(ast.unparse, _imports(_parsed(text)))))])
    return ""


@functools.lru_cache(maxsize=4096)
def scope_of(node: FunctionNode) -> Scope:
    body: Any = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
    inside = list(walk_scope(body))
    globals_ = frozenset(name for each in inside if isinstance(each, ast.Global) for name in each.names)
    nonlocals = frozenset(name for each in inside if isinstance(each, ast.Nonlocal) for name in each.names)
    bound = {each.arg for each in parameters_of(node)} | bound_names(body)
    return Scope(body, frozenset(bound - globals_ - nonlocals), globals_, nonlocals)


def parameters_of(node: FunctionNode) -> list[ast.arg]:
    given = node.args
    return [
        *given.posonlyargs,
        *given.args,
        *filter(None, [given.vararg]),
        *given.kwonlyargs,
        *filter(None, [given.kwarg]),
    ]


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All that runs in the same scope as these nodes. Of a comprehension, that is all but its targets."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, NESTED_SCOPES):
            inner = node.body if isinstance(node.body, list) else [node.body]
            pending += [child for child in ast.iter_child_nodes(node) if child not in inner]
        elif isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        else:
            pending += ast.iter_child_nodes(node)


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these nodes may assign or delete."""
    names: set[str] = set()
    for node in walk_scope(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.alias(name=path, asname=alias):
                names.add(alias or path.partition(".")[0])
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
                names.add(name)
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
    return names


def parse(text: str) -> list[ast.stmt]:
    with BOOKKEEPING:  # Python 3.11 raises SystemError if two threads are in its parser
        return ast.parse(text).body


def compile_like(code: CodeType, statements: list[ast.stmt]) -> CodeType:
    """As a module in the same file, with the same `__future__` features. Its warnings were given the first time."""
    with ignoring_warnings():
        module: CodeType = compile(
            ast.Module(statements, []), code.co_filename, "exec", code.co_flags & _FUTURE_FLAGS, dont_inherit=True
        )
    return module


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def numbers_in(code: CodeType) -> frozenset[complex]:
    """Those that it spells out. From Python 3.14 some have instructions of their own, or lie in constant slices."""
    constants = [each for inner in (code, *nested_code(code)) for each in inner.co_consts]
    if sys.version_info >= (3, 14):
        instructions = (each for inner in (code, *nested_code(code)) for each in dis.get_instructions(inner))
        constants += [x.argval for x in instructions if x.opname in ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")]
    for each in constants:
        constants += each if type(each) is tuple else (each.start, each.stop, each.step) if type(each) is slice else ()
    return frozenset(each for each in constants if isinstance(each, int | float | complex))


def _texts(code: CodeType, module_globals: dict[str, Any]) -> Iterator[str]:
    """Those that may hold the function: its file or notebook cell, that file as it is now, and `python -c`."""
    yield _offered.get(code, "")
    yield "".join(linecache.getlines(code.co_filename, module_globals))
    linecache.checkcache(code.co_filename)
    yield "".join(linecache.getlines(code.co_filename, module_globals))
    if hasattr(linecache, "_getlines_from_code"):  # the interactive prompt, from Python 3.13
        yield "".join(linecache._getlines_from_code(code))
    if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        yield from sys.orig_argv[1:]


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), ignoring_warnings():
        return parse(text)
    return []


def _definition(code: CodeType, text: str) -> FunctionNode | None:
    statement = _statement_with(code, text)
    found = [(node, owner) for node, owner in _functions(statement) if _could_be(code, node)] if statement else []
    if not found or (len(found) > 1 and not _spans(code)):  # then lambdas on one line cannot be told apart
        return None
    node, owner = found[-1]
    return _mangled(node, owner) if owner else node


@functools.lru_cache(maxsize=64)
def _statement_with(code: CodeType, text: str) -> ast.stmt | None:
    """The outermost one that compiles to this very code, among others."""
    module, line = _parsed(text), code.co_firstlineno
    for statement in module:
        if _first_line(statement) <= line <= (statement.end_lineno or line):
            # A call to a module's function compiles otherwise if the import is in sight, as it is not in a notebook.
            for imports in _imports(module), []:
                with contextlib.suppress(SyntaxError, RecursionError):
                    if code in nested_code(compile_like(code, [*imports, statement])):
                        return statement
    return None


def _imports(module: list[ast.stmt]) -> list[ast.stmt]:
    outermost = walk_scope(each for each in module if not isinstance(each, NESTED_SCOPES))
    return [
        each
        for each in outermost
        if isinstance(each, ast.Import) or (isinstance(each, ast.ImportFrom) and each.module != "__future__")
    ]


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _functions(root: ast.AST) -> Iterator[tuple[FunctionNode, str]]:
    """Outer ones first, each with the name of the class around it."""
    pending = [(root, "")]
    while pending:
        node, owner = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            yield node, owner
        owner = node.name.lstrip("_") if isinstance(node, ast.ClassDef) else owner
        pending += [(child, owner) for child in ast.iter_child_nodes(node)]


def _could_be(code: CodeType, node: FunctionNode) -> bool:
    if (getattr(node, "name", "<lambda>"), _first_line(node)) != (code.co_name, code.co_firstlineno):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    spans = _spans(code)
    return not spans or (all(_is_within(x, node) for x in spans) and any(_is_within(x, node.body) for x in spans))


def _spans(code: CodeType) -> list[tuple[Any, Any]]:
    """There are none under `-X no_debug_ranges`, nor in Python 3.12 for a lambda that only returns a constant."""
    return [((line, column), (last, after)) for line, last, column, after in code.co_positions() if after]


def _is_within(span: tuple[Any, Any], node: ast.expr) -> bool:
    return bool((node.lineno, node.col_offset) <= span[0] and span[1] <= (node.end_lineno, node.end_col_offset))


def _mangled(function: FunctionNode, owner: str) -> FunctionNode | None:
    """In place, which does no harm: the result compiles to the same code.

    None if a `def`, an import or a clause binds a private name, since its spelling has other uses there.
    """

    def mangled(name: str) -> str:
        return f"_{owner}{name}" if name.startswith("__") and not name.endswith("__") else name

    inner = [node for node in ast.walk(function) if node is not function]
    spelled = [getattr(node, field, None) for node in inner for field in ("name", "asname", "rest")]
    if any(type(name) is str and mangled(name) != name for name in spelled):
        return None
    pending: list[ast.AST] = [function]
    while pending:
        match node := pending.pop():
            case ast.Name():
                node.id = mangled(node.id)
            case ast.Attribute():
                node.attr = mangled(node.attr)
            case ast.arg():
                node.arg = mangled(node.arg)
            case ast.Global() | ast.Nonlocal():
                node.names = list(map(mangled, node.names))
        if not isinstance(node, ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return function
