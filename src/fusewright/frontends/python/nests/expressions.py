"""Captures the expressions of a nest."""

from __future__ import annotations

import abc
import ast
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from fusewright.frontends.numpy.elementwise import op_for
from fusewright.frontends.numpy.handlers import name_of, unsupported
from fusewright.frontends.python.nests import arrays, control, lists, numbers, operators, sequences, storage
from fusewright.frontends.python.nests.frames import InlinedFrame
from fusewright.frontends.python.nests.inputs import NestInputs, entry, in_closure
from fusewright.frontends.python.nests.library import ARRAY_METHODS, FUNCTIONS, Substitute, algebra, call_handler
from fusewright.frontends.python.nests.library.draws import DRAWS
from fusewright.frontends.python.nests.objects import ITEM, Objects, Property
from fusewright.frontends.python.nests.values import (
    MOST_CELLS,
    UNBOUND,
    Array,
    BoundMethod,
    Generator,
    Host,
    Iterable,
    ListDisplay,
    NumberList,
    Scalar,
    Union,
    boolean,
    integer,
    is_complex,
    is_python,
    literal,
)
from fusewright.frontends.python.nests.writer import NestWriter, Span
from fusewright.frontends.python.residual.blocks import TEMPORARY
from fusewright.frontends.python.residual.source import bound_names
from fusewright.frontends.python.trace.known import is_scipys
from fusewright.kernel import terms
from fusewright.kernel.terms import FALSE, TRUE, Term

UFUNCS: dict[type, np.ufunc] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.true_divide, ast.Mod: np.remainder,
    ast.FloorDiv: np.floor_divide, ast.Pow: np.power, ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or,
    ast.BitXor: np.bitwise_xor, ast.LShift: np.left_shift, ast.RShift: np.right_shift, ast.USub: np.negative,
    ast.UAdd: np.positive, ast.Invert: np.invert, ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Lt: np.less,
    ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
}  # fmt: skip
_FOLDS = {ast.GeneratorExp: (sum, min, max, any, all), ast.ListComp: (sum, min, max)}  # a list is not cut short


class Expressions(abc.ABC):
    """`Capture` completes it with statements."""

    def __init__(self, writer: NestWriter, inputs: NestInputs, objects: Objects) -> None:
        self.writer, self.inputs, self.objects = writer, inputs, objects
        self.frames: list[InlinedFrame] = []
        self.assigned: frozenset[str] = frozenset()
        """The variables of the outermost frame that the nest may assign."""
        self.has_element_access = False

    @property
    def frame(self) -> InlinedFrame:
        return self.frames[-1]

    @abc.abstractmethod
    def inline(self, function: Host, arguments: Sequence[Any], keywords: dict[str, Any], node: ast.AST) -> Any: ...

    @abc.abstractmethod
    def substitute(self, call: Substitute) -> Any: ...

    def at(self, node: Any) -> None:
        self.writer.site = Span(self.frame.code, node.lineno, node.col_offset, node.end_col_offset)

    def evaluate(self, node: ast.expr) -> Any:
        method = getattr(self, f"on_{type(node).__name__}", None)
        if method is None:
            raise unsupported(
                "an f-string" if isinstance(node, ast.JoinedStr) else "this kind of expression, in a loop"
            )
        return method(node)

    def test(self, node: ast.expr) -> Term:
        if isinstance(node, ast.BoolOp):
            result = self.test(node.values[0])
            for each in node.values[1:]:
                result = self._short_circuit(result, each, isinstance(node.op, ast.And))
            return result
        value = self.evaluate(node)
        self.at(node)
        return operators.truth(self.writer, value)

    def _short_circuit(self, so_far: Term, node: ast.expr, is_and: bool) -> Term:
        sides = (lambda: boolean(self.test(node))), (lambda: boolean(FALSE if is_and else TRUE))
        return control.conditional(self.writer, so_far, *(sides if is_and else sides[::-1])).term  # type: ignore[no-any-return]

    # Variables

    def on_Constant(self, node: ast.Constant) -> Any:
        if node.value is None or node.value is ... or type(node.value) is str:
            return node.value
        if (number := literal(node.value)) is None:
            raise unsupported("this constant in a loop")
        return number

    def on_Name(self, node: ast.Name) -> Any:
        self.at(node)
        return operators.bound(self.writer, self._variable(node.id))

    def _variable(self, name: str) -> Any:
        frame = self.frame
        key = frame.targets.get(name, (frame.depth, name))
        if key in self.writer.variables:
            return self.writer.variables[key]
        if name in frame.scope.locals or name.startswith(TEMPORARY):
            is_given = not frame.depth and name not in self.assigned
            return self.inputs.fetch(entry, self.inputs.frame, name) if is_given else UNBOUND
        if name in frame.code.co_freevars:
            return self.inputs.fetch(in_closure, frame.function, frame.code.co_freevars.index(name))
        return self.objects.global_(frame.function, name)

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(id=name):
                self._bind(name, value)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for part, item in zip(parts, operators.unpacked(self.writer, value, len(parts)), strict=True):
                    self.assign(part, item)
            case ast.Subscript():
                owner, key = self.evaluate(target.value), self.evaluate(target.slice)
                self.at(target)
                if _is_a_table(owner, key):
                    self.objects.write(ITEM, owner, key, value)
                else:
                    operators.store_item(self.writer, owner, key, value)
            case ast.Attribute():
                self.objects.set_attribute(self.evaluate(target.value), target.attr, value)
            case _:
                raise unsupported("a starred target in a loop")

    def _bind(self, name: str, value: Any) -> None:
        frame = self.frame
        if not name.startswith(TEMPORARY):
            if isinstance(value, Iterable) and value.description[0] != "range":
                raise unsupported("an iterator that is kept in a variable")
            value = storage.settled(self.writer, value, name)
        if name in frame.scope.globals and name not in frame.targets:
            self.objects.set_global(frame.function, name, value)
        elif name in frame.scope.nonlocals and name not in frame.targets:
            raise unsupported(f"a store to the outer variable {name}")
        else:
            self.writer.variables[frame.targets.get(name, (frame.depth, name))] = value

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if self.frame.targets:
            raise unsupported(":= in a generator expression")
        self._bind(node.target.id, value := storage.settled(self.writer, self.evaluate(node.value)))
        return value

    # Operators

    def on_BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        self.at(node)
        if isinstance(node.op, ast.MatMult):
            if not any(isinstance(each, Array) for each in (left, right)):
                raise unsupported("@ of other things than arrays")
            return algebra.matmul(self.writer, left, right)
        return operators.operate(self.writer, UFUNCS[type(node.op)], left, right)

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return boolean(~self.test(node.operand))
        operand = self.evaluate(node.operand)
        self.at(node)
        return operators.operate(self.writer, UFUNCS[type(node.op)], operand)

    def on_BoolOp(self, node: ast.BoolOp, first: int = 0) -> Any:
        value = self.evaluate(node.values[first])
        if first + 1 == len(node.values):
            return value
        sides = (lambda: self.on_BoolOp(node, first + 1)), (lambda: value)
        is_true = operators.truth(self.writer, value)
        return control.conditional(self.writer, is_true, *(sides if isinstance(node.op, ast.And) else sides[::-1]))

    def on_IfExp(self, node: ast.IfExp) -> Any:
        sides = (lambda: self.evaluate(node.body)), (lambda: self.evaluate(node.orelse))
        return control.conditional(self.writer, self.test(node.test), *sides)

    def on_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, place: int) -> Any:
            relation, right = node.ops[place], self.evaluate(node.comparators[place])
            self.at(node)
            result = self._compare(relation, left, right)
            if place + 1 == len(node.ops):
                return result
            holds = operators.truth(self.writer, result)
            failed = numbers.distribute(self.writer, lambda each: Scalar(each.kind, (FALSE,)), result)
            return control.conditional(self.writer, holds, lambda: chain(right, place + 1), lambda: failed)

        return chain(self.evaluate(node.left), 0)

    def _compare(self, relation: ast.cmpop, left: Any, right: Any) -> Any:
        if type(relation) in UFUNCS:
            return operators.operate(self.writer, UFUNCS[type(relation)], left, right)
        if isinstance(relation, ast.Is | ast.IsNot):
            holds = operators.identical(self.writer, left, right)
        else:
            holds = operators.contains(self.writer, right, left)
        return boolean(holds if isinstance(relation, ast.Is | ast.In) else ~holds)

    # Containers and attributes

    def on_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return self._items(node.elts)

    def on_List(self, node: ast.List) -> ListDisplay | NumberList:
        return self._list(node, self._items(node.elts))

    def _list(self, node: ast.expr, items: Sequence[Any]) -> ListDisplay | NumberList:
        self.at(node)
        site = self.writer.site
        return (
            lists.new(self.writer, site, items)
            if lists.is_changed(self.writer, site)
            else ListDisplay(tuple(items), site)
        )

    def _gathered(self, node: ast.ListComp) -> NumberList:
        writer, key = self.writer, (object(), "nothing")
        self.at(node)
        made = lists.new(writer, writer.site, ())

        def take(item: Any) -> bool:
            with writer.on_scratch():
                lists.append(writer, made, item)
            return True

        storage.settle_variables(writer)
        self._generator(node).each(key, take)
        writer.variables.pop(key, None)
        return made

    def on_ListComp(self, node: ast.ListComp) -> ListDisplay | NumberList:
        """A short one of fixed length is unrolled."""
        writer, frame, (clause, *others) = self.writer, self.frame, node.generators
        go_back = writer.bookmark()
        description = sequences.described(writer, self.evaluate(clause.iter))
        count, outside, items = sequences.length(writer, description).number, frame.targets, []
        if others or clause.ifs or count is None or count > MOST_CELLS:
            go_back()
            return self._gathered(node)
        keys = {name: (object(), name) for name in bound_names([clause.target])}
        frame.targets = outside | keys
        try:
            for place in range(count):
                self.assign(clause.target, sequences.item(writer, description, terms.constant(place)))
                items.append(storage.settled(writer, self.evaluate(node.elt)))
        finally:
            frame.targets = outside
        for key in keys.values():
            writer.variables.pop(key, None)
        return self._list(node, items)

    def _items(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            value = self.evaluate(node.value if isinstance(node, ast.Starred) else node)
            if isinstance(node, ast.Starred) and not isinstance(value, tuple | ListDisplay):
                raise unsupported("* before something other than a tuple")
            items += getattr(value, "items", value) if isinstance(node, ast.Starred) else [value]
        return tuple(items)

    def on_Slice(self, node: ast.Slice) -> slice:
        return slice(*[part and self.evaluate(part) for part in (node.lower, node.upper, node.step)])

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.at(node)
        if _is_a_table(owner, key):
            return operators.bound(self.writer, self.objects.read(ITEM, owner, key))
        item = operators.item_of(self.writer, owner, key)
        self.has_element_access |= isinstance(owner, Array) and isinstance(item, Scalar)
        return item

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = operators.present(self.writer, self.evaluate(node.value)), node.attr
        self.at(node)
        if isinstance(owner, Host) and type(owner.value) not in DRAWS:
            found = self.objects.attribute(owner, name)
            if isinstance(found, Property):
                return self.call(found.getter, (), {}, node)
            return operators.bound(self.writer, found)
        if isinstance(owner, Scalar | Union) and name in ("real", "imag"):
            return numbers.distribute(self.writer, lambda each: _component(numbers.as_scalar(each), name), owner)
        if isinstance(owner, Scalar) and name == "dtype" and not is_python(owner.kind):
            return Host(None, np.dtype(owner.kind))
        if isinstance(owner, Array) and name in _OF_ARRAYS:
            return _OF_ARRAYS[name](self.writer, owner)
        if isinstance(owner, Union) and all(isinstance(each, Host) for each in owner.options):
            return numbers.distribute(self.writer, lambda each: self._field(each, name), owner)
        if not _has_method(owner, name):
            raise unsupported(f".{name}, in a loop")
        return BoundMethod(owner, name)

    def _field(self, owner: Host, name: str) -> Any:
        found = self.objects.attribute(owner, name)
        if isinstance(found, Property | BoundMethod):
            raise unsupported("a method of an object that is chosen in a loop")
        return operators.bound(self.writer, found)

    # Calls

    def on_Call(self, node: ast.Call) -> Any:
        callee = self.evaluate(node.func)
        match node.args:
            case [ast.GeneratorExp() | ast.ListComp() as items] if isinstance(callee, Host) and any(
                callee.value is x for x in _FOLDS[type(items)]
            ):
                arguments: tuple[Any, ...] = (self._generator(items),)
            case _:
                arguments = self._items(node.args)
        if not all(each.arg for each in node.keywords):
            raise unsupported("** in a call, in a loop")
        keywords = {str(each.arg): self.evaluate(each.value) for each in node.keywords}
        self.at(node)
        result = self.call(callee, arguments, keywords, node)
        return self.substitute(result) if type(result) is Substitute else result

    def call(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any], node: ast.AST) -> Any:
        if isinstance(callee, BoundMethod):
            if callee.function:
                return self.call(callee.function, (callee.receiver, *arguments), keywords, node)
            return self._call_method(callee.receiver, callee.name, arguments, keywords)
        if not isinstance(callee, Host):
            raise unsupported("a call of this value")
        function = callee.value
        if id(function) in FUNCTIONS:
            return call_handler(name_of(function), FUNCTIONS[id(function)], (self.writer, *arguments), keywords)
        if type(function) is np.ufunc and not keywords and op_for(function):
            return arrays.apply_ufunc(self.writer, callee.value, *arguments)
        if type(function) is FunctionType and is_scipys(function):
            from fusewright.frontends.python.nests.library.distributions import substitute_for

            if substitute := substitute_for(function, arguments, keywords):
                return substitute
        if type(function) is FunctionType:
            return self.inline(callee, arguments, keywords, node)
        raise unsupported(f"a call of {name_of(function)}, in a loop")

    def _call_method(self, receiver: Any, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(receiver, Array) and name in ARRAY_METHODS:
            return call_handler(f".{name}", ARRAY_METHODS[name], (self.writer, receiver, *arguments), keywords)
        if isinstance(receiver, Scalar | Union) and name == "conjugate" and not arguments:
            return numbers.distribute(self.writer, lambda each: _conjugate(numbers.as_scalar(each)), receiver)
        if isinstance(receiver, Scalar | Union) and name == "item" and not (arguments or keywords):
            return numbers.distribute(self.writer, lambda each: _as_python(self.writer, each), receiver)
        if isinstance(receiver, NumberList | ListDisplay) and name in lists.METHODS:
            return call_handler(f".{name}", lists.METHODS[name], (self.writer, receiver, *arguments), keywords)
        draws = DRAWS.get(type(receiver.value)) if isinstance(receiver, Host) else None
        if draws and not name.startswith("_") and hasattr(draws, name):
            return draws(self.writer, self.inputs, self.objects, receiver)(name, arguments, keywords)
        raise unsupported(f".{name}, in a loop")

    def _generator(self, node: ast.GeneratorExp | ast.ListComp) -> Generator:
        """A list is the same to a fold, so long as its items have no effects, which is required of them anyway."""
        writer, frame = self.writer, self.frame

        def each(carried: Hashable, take: Callable[[Any], bool], depth: int = 0) -> bool:
            if depth == len(node.generators):
                return take(self.evaluate(node.elt))
            clause, outside = node.generators[depth], frame.targets
            sequence = self.evaluate(clause.iter)

            def with_item(item: Any) -> bool:
                self.assign(clause.target, item)
                wanted = self.test(ast.copy_location(ast.BoolOp(ast.And(), clause.ifs), node)) if clause.ifs else TRUE
                return control.branch(
                    writer, wanted, lambda: each(carried, take, depth + 1), lambda: True, lambda _: True
                )

            frame.targets = outside | {name: (object(), name) for name in bound_names([clause.target])}
            try:
                self.at(clause.iter)
                return sequences.each(writer, sequence, carried, with_item)
            finally:
                frame.targets = outside

        return Generator(each)


def _has_method(owner: Any, name: str) -> bool:
    match owner:
        case Array():
            return name in ARRAY_METHODS
        case NumberList() | ListDisplay():
            return name in lists.METHODS
        case Host():
            return not name.startswith("_") and hasattr(DRAWS[type(owner.value)], name)
    options = owner.options if isinstance(owner, Union) else [owner]
    return name in ("conjugate", "item") and all(isinstance(x, Scalar) and hasattr(x.kind, name) for x in options)


def _is_a_table(owner: Any, key: Any) -> bool:
    """A dict of settings, whose entries are as an object's attributes."""
    return isinstance(owner, Host) and type(owner.value) is dict and type(key) is str


def _component(number: Scalar, name: str) -> Scalar:
    if number.kind is bool or number.is_exact is not TRUE:
        raise unsupported(f".{name} of this number")
    if not is_complex(number.kind):
        return number if name == "real" else Scalar(number.kind, (number.term.like(0),))
    return Scalar(float if is_python(number.kind) else number.term.dtype.type, (number.parts[name == "imag"],))


def _as_python(writer: NestWriter, value: Any) -> Scalar:
    kind = numbers.as_scalar(value).kind
    if is_python(kind):
        raise unsupported(".item of one of Python's numbers")
    return numbers.convert(writer, value, type(kind().item()))


def _conjugate(number: Scalar) -> Scalar:
    return (
        Scalar(number.kind, (number.term, -number.parts[1])) if is_complex(number.kind) else _component(number, "real")
    )


_OF_ARRAYS: dict[str, Callable[[NestWriter, Array], Any]] = {
    "shape": lambda writer, array: tuple(map(integer, array.shape)),
    "size": lambda writer, array: integer(writer.countable(terms.product(array.shape))),
    "ndim": lambda writer, array: integer(array.ndim),
    "dtype": lambda writer, array: Host(None, array.dtype),
    "T": arrays.transposed,
}
