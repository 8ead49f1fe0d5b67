"""LLVM IR as text: the CPU's `Builder`, with the calls and memory access that whole functions need.

A kernel comes out in SSA form with explicit vectors, so it goes to instruction selection with no LLVM pass before it.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fusewright.ir.types import Array, DType
from fusewright.kernel.builder import BOOL, INT, POINTER, Primitive, State, Value
from fusewright.kernel.math import floats
from fusewright.targets.cpu.codegen.processors import Processor
from fusewright.targets.cpu.codegen.ssa import SsaWriter, type_text, typed

# Each primitive's instruction for floats, signed integers and unsigned integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "remainder": ("frem", "srem", "urem"),
    "negate": ("fneg", "", ""),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INSTRUCTION_FOR_KIND = {"f": 0, "i": 1}
_ON_INDICES: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "and": operator.and_,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
}
_MAY_TRAP = ("divide", "remainder")
_INTRINSICS = {"abs": "fabs", "rint": "roundeven", "count_ones": "ctpop"}


class Module:
    """Functions, with the declarations and tables that they use."""

    def __init__(self, target: Processor) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.definitions: dict[str, str] = {}

    def table(self, contents: bytes) -> str:
        """Named by its contents, so that a function's text is the same in any module."""
        name, escaped = f"@table{hashlib.sha256(contents).hexdigest()[:16]}", "\\" + contents.hex("\\")
        self.declarations[name] = f'{name} = private constant [{len(contents)} x i8] c"{escaped}", align 64'
        return name

    @contextmanager
    def function(self, name: str, parameters: Sequence[DType], result: DType | None = None) -> Iterator[Function]:
        function = Function(self, parameters, result)
        yield function
        self.definitions[name] = function.text(name)

    def define(self, name: str, body: Callable[..., None], types: Sequence[DType], result: DType | None = None) -> None:
        """`body` is given the function, and its parameters, which have these `types`."""
        with self.function(name, types, result) as function:
            body(function, *function.parameters)

    def text(self, functions: Sequence[str] | None = None) -> str:
        """With these functions, if they are given, in place of its own."""
        imports = (text for name, text in self.declarations.items() if name not in self.definitions)
        return "\n".join([*imports, *(functions or self.definitions.values()), ""])


class Function(SsaWriter):
    """One LLVM function under construction.

    One that `is_cold` gets registers but no optimization. It compiles in half the time, and may run a tenth slower.
    """

    def __init__(self, module: Module, parameters: Sequence[DType], result: DType | None, is_cold: bool = False):
        super().__init__()
        self._is_cold = is_cold
        self.module, self._result, self.has_fma = module, result, module.target.has_fma
        self.parameters = tuple(Value(self, dtype, f"%p{index}") for index, dtype in enumerate(parameters))

    def text(self, name: str) -> str:
        result, ending = ("void", "ret void") if self._result is None else (type_text(self._result), "unreachable")
        attributes = "nounwind" + " noinline optnone" * self._is_cold
        header = f"define {result} @{name}({', '.join(map(typed, self.parameters))}) {attributes} {{"
        return "\n".join([header, *self.lines(ending), "}"])

    # Calls

    def call(self, callee: str | Value, result: DType, *arguments: Value, lanes: int = 1) -> Value:
        """Call a symbol, which is declared on first use, or a function pointer."""
        return self.emit(result, lanes, self.call_text(callee, type_text(result, lanes), arguments))

    def call_void(self, callee: str | Value, *arguments: Value) -> None:
        self.statement(self.call_text(callee, "void", arguments))

    def address_of(self, function: str) -> Value:
        """Of a function that the module defines."""
        return Value(self, POINTER, f"@{function}")

    def call_text(self, callee: str | Value, result: str, arguments: Sequence[Value]) -> str:
        if isinstance(callee, str):
            types = ", ".join(type_text(argument.dtype, argument.lanes) for argument in arguments)
            self.module.declarations[callee] = f"declare {result} @{callee}({types})"
        name = f"@{callee}" if isinstance(callee, str) else callee.text
        return f"call {result} {name}({', '.join(map(typed, arguments))})"

    @staticmethod
    def suffix(value: Value) -> str:
        """The value's type as the names of intrinsics spell it."""
        element = "i1" if value.is_bool else f"{'f' if value.is_float and value.bits > 16 else 'i'}{value.bits}"
        return element if value.lanes == 1 else f"v{value.lanes}{element}"

    # Lanes

    def undefined(self, dtype: DType, lanes: int) -> Value:
        return Value(self, dtype, "poison", lanes)

    def lane_numbers(self, lanes: int, dtype: DType = INT) -> Value:
        return Value(self, dtype, f"<{', '.join(f'{type_text(dtype)} {lane}' for lane in range(lanes))}>", lanes)

    def insert(self, vector: Value, element: Value, lane: int) -> Value:
        return self._pure(vector.dtype, vector.lanes, f"insertelement {typed(vector)}, {typed(element)}, i32 {lane}")

    def extract(self, vector: Value, lane: int) -> Value:
        if vector.lanes == 1:
            return vector
        return self._pure(vector.dtype, 1, f"extractelement {typed(vector)}, i32 {lane}")

    def assemble(self, elements: Sequence[Value]) -> Value:
        if len(elements) == 1:
            return elements[0]
        vector = self.undefined(elements[0].dtype, len(elements))
        for lane, element in enumerate(elements):
            vector = self.insert(vector, element, lane)
        return vector

    def shuffle(self, vector: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """The given lanes of `vector` followed by `second`."""
        if len(lanes) == 1 and second is None:
            return self.extract(vector, lanes[0])
        second = self.undefined(vector.dtype, vector.lanes) if second is None else second
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self._pure(vector.dtype, len(lanes), f"shufflevector {typed(vector)}, {typed(second)}, {mask}")

    def any_lane(self, mask: Value) -> Value:
        return mask if mask.lanes == 1 else self.call(f"llvm.vector.reduce.or.{self.suffix(mask)}", BOOL, mask)

    def lane_bits(self, mask: Value) -> Value:
        """An integer with a bit for each of at most 64 lanes, the first one lowest."""
        bits = self._pure(INT, 1, f"bitcast {typed(mask)} to i{mask.lanes}")
        return bits if mask.lanes == 64 else self._pure(INT, 1, f"zext i{mask.lanes} {bits.text} to i64")

    def rarely(self, needed: Value, repair: Callable[[], State], otherwise: State) -> State:
        lanes = max(value.lanes for value in (needed, *otherwise))
        otherwise = tuple(self.spread(value, lanes) for value in otherwise)
        return self.branch(self.any_lane(needed), repair, otherwise, rare=True)

    def repeat(self, unfinished: Callable[[State], Value], step: Callable[[State], State], state: State) -> State:
        lanes = max(value.lanes for value in state)
        state = tuple(self.spread(value, lanes) for value in state)
        return self.loop(lambda current: self.any_lane(unfinished(current)), step, state)

    # Arithmetic

    def primitive(self, name: Primitive, dtype: DType, *operands: Value) -> Value:
        if (lanes := max([operand.lanes for operand in operands])) > 1:
            operands = tuple([self.spread(operand, lanes) for operand in operands])
        first, last = operands[0], operands[-1]
        has_number = lanes == 1 and (first.number is not None or last.number is not None)
        if has_number and (folded := self._fold_index(name, dtype, operands)) is not None:
            return folded
        # Hoisting anything else would tie up vector registers, or run what a branch was there to skip.
        hoisted = operands if lanes == 1 and not last.is_float and name not in _MAY_TRAP else ()
        if instructions := _INSTRUCTIONS.get(name):
            assert first.dtype == last.dtype, f"{name} of {first.dtype} and {last.dtype}"
            instruction = instructions[_INSTRUCTION_FOR_KIND.get(first.dtype.kind, 2)]
            rest = f", {last.text}" if len(operands) > 1 else ""
            return self._pure(dtype, lanes, f"{instruction} {typed(first)}{rest}", *hoisted)
        if name == "select":
            return self._pure(dtype, lanes, f"select {', '.join(map(typed, operands))}", *hoisted)
        if name == "cast" and lanes > 1 and first.is_float and dtype == INT and not self.module.target.rounds_to_int64:
            narrow = self._convert(self._convert(first, np.dtype(np.int32)), INT)
            return self.rarely(~(abs(first) < 2.0**31), lambda: (self._convert(first, INT),), (narrow,))[0]
        if name == "cast":
            return self._convert(first, dtype)
        if name == "bitcast":
            return self._reinterpret(first, dtype)
        intrinsic = f"llvm.{_INTRINSICS.get(name, name)}.{self.suffix(first)}"
        return self._pure(dtype, lanes, self.call_text(intrinsic, type_text(dtype, lanes), operands))

    def _fold_index(self, name: Primitive, dtype: DType, operands: State) -> Value | None:
        """Constant folding of the index arithmetic of small extents, so that dead branches are never written."""
        first, last = operands[0], operands[-1]
        if name == "select" and first.number is not None:
            return operands[1 if first.number else 2]
        if first.dtype != INT or name not in _ON_INDICES:
            return None
        if first.number is not None and last.number is not None and max(abs(first.number), abs(last.number)) < 2**31:
            return self.constant(_ON_INDICES[name](first.number, last.number), dtype)
        if name == "multiply" and 0 in (first.number, last.number):
            return self.constant(0)
        neutral = {"add": 0, "multiply": 1}.get(name)
        if neutral is not None and neutral in (first.number, last.number):
            return first if last.number == neutral else last
        return None

    def _reinterpret(self, value: Value, dtype: DType) -> Value:
        target = type_text(dtype, value.lanes)
        if target == type_text(value.dtype, value.lanes):
            return Value(self, dtype, value.text, value.lanes)
        instruction = "inttoptr" if dtype == POINTER else "ptrtoint" if value.dtype == POINTER else "bitcast"
        return self._pure(dtype, value.lanes, f"{instruction} {typed(value)} to {target}")

    def _convert(self, value: Value, dtype: DType) -> Value:
        widens = dtype.itemsize > value.dtype.itemsize or value.is_bool
        if value.is_float and dtype.kind == "f":
            instruction = "fpext" if widens else "fptrunc"
        elif value.is_float:
            instruction = "fptosi" if dtype.kind == "i" else "fptoui"
        elif dtype.kind == "f":
            instruction = "sitofp" if value.is_signed else "uitofp"
        elif widens:
            instruction = "sext" if value.is_signed else "zext"
        elif dtype.itemsize == value.dtype.itemsize:
            return self._reinterpret(value, dtype)
        else:
            instruction = "trunc"
        result = self._pure(dtype, value.lanes, f"{instruction} {typed(value)} to {type_text(dtype, value.lanes)}")
        if instruction.startswith("fpto"):  # out of range it is poison, which would spread to all that it touches
            return self._pure(dtype, value.lanes, f"freeze {typed(result)}")
        return result

    def opaque(self, index: Value) -> Value:
        """The same number at no cost, but LLVM no longer sees that it is an induction variable.

        That spares it strength reduction of the loop's addresses, which can take half of its time.
        """
        if index.number is not None:
            return index
        if self._is_cold:  # which no pass then sees through
            return self.emit(INT, 1, f"freeze {typed(index)}")
        return self.emit(INT, 1, f'call i64 asm "", "=r,0"({typed(index)}) memory(none)')

    def widen_half(self, value: Value) -> Value:
        """As `floats.widen`, in one instruction where there is one."""
        if not (floats.is_half(value) and self.module.target.widens_half):
            return floats.widen(value)
        single, halves = np.dtype(np.float32), type_text(value.dtype, value.lanes).replace("i16", "half")
        bits = self._pure(value.dtype, value.lanes, f"bitcast {typed(value)} to {halves}")
        return self._pure(single, value.lanes, f"fpext {halves} {bits.text} to {type_text(single, value.lanes)}")

    # Memory

    def advance(self, address: Value, count: Value | int, dtype: DType = INT) -> Value:
        count = self.constant(count) if isinstance(count, int) else count
        if count.number == 0:
            return address
        hoisted = (address, count) if count.number is None else ()  # a constant is free as part of an instruction
        return self._pure(POINTER, 1, f"getelementptr {type_text(dtype)}, {typed(address)}, {typed(count)}", *hoisted)

    def load(self, address: Value, dtype: DType = INT, lanes: int = 1, tag: str = "") -> Value:
        """`tag` is metadata, here and in `store`."""
        return self.emit(dtype, lanes, f"load {type_text(dtype, lanes)}, {typed(address)}, align 1{tag}")

    def load_word(self, base: Value, number: Value | int, dtype: DType = INT) -> Value:
        """What lies at the start of the 64-bit word with that number."""
        return self.load(self.advance(base, number), dtype)

    def store(self, address: Value, value: Value, tag: str = "") -> None:
        self.statement(f"store {typed(value)}, {typed(address)}, align 1{tag}")

    def atomic_load(self, address: Value) -> Value:
        """Like the two methods below, it works on a 64-bit word and is sequentially consistent."""
        return self.emit(INT, 1, f"load atomic i64, {typed(address)} seq_cst, align 8")

    def atomic_update(self, operation: str, address: Value, operand: Value | int) -> Value:
        """The word's value before the operation."""
        operand = self.constant(operand) if isinstance(operand, int) else operand
        return self.emit(INT, 1, f"atomicrmw {operation} {typed(address)}, {typed(operand)} seq_cst")

    def compare_and_swap(self, address: Value, expected: Value, new: Value) -> Value:
        pair = self.emit(INT, 1, f"cmpxchg {typed(address)}, {typed(expected)}, {typed(new)} seq_cst seq_cst")
        return self.emit(BOOL, 1, f"extractvalue {{i64, i1}} {pair.text}, 1")

    def copy_bytes(self, destination: Value, source: Value, count: Value) -> None:
        self.call("memcpy", POINTER, destination, source, count)

    def stack_slot(self, byte_count: int) -> Value:
        name = "%" + self.label("slot")
        self._prologue.append(f"{name} = alloca [{byte_count} x i8], align 16")
        return Value(self, POINTER, name)

    def variable(self, dtype: DType, lanes: int = 1) -> Value:
        """A stack slot that LLVM's passes will turn into a register."""
        name = "%" + self.label("variable")
        self._prologue.append(f"{name} = alloca {type_text(dtype, lanes)}")
        return Value(self, POINTER, name)

    def spill(self, value: Value) -> Value:
        """The address of a copy of `value` on the stack."""
        slot = self.stack_slot(value.dtype.itemsize * value.lanes)
        self.store(slot, value)
        return slot

    def lookup(self, table: Array, index: Value) -> Value:
        base = Value(self, POINTER, self.module.table(table.tobytes()))
        places = (self.advance(base, self.extract(index, lane).cast(INT), table.dtype) for lane in range(index.lanes))
        return self.assemble([self.load(place, table.dtype) for place in places])

    # Calls, a lane at a time

    def call_library(self, name: str, *operands: Value) -> Value:
        return self._call_each_lane(name + "f" * (operands[0].bits == 32), operands)

    def call_pure(self, symbol: str, *operands: Value) -> Value:
        """As `call_library`, for code that LLVM optimizes. It may move or drop the call, but not rewrite it."""
        result = self._call_each_lane(symbol, operands)
        self.module.declarations[symbol] += " nobuiltin nounwind willreturn memory(none)"
        return result

    def call_outlined(self, body: Callable[..., Value], *operands: Value) -> Value:
        name = f"{body.__name__}.{operands[0].dtype}"
        if name not in self.module.definitions:
            with self.module.function(name, [each.dtype for each in operands], operands[0].dtype) as function:
                function.leave(body(*function.parameters))
        return self._call_each_lane(name, operands)

    def call_shared(self, body: Callable[..., None], *operands: Value) -> None:
        """`body(function, *operands)`, from one copy of its code for each set of types. It gives nothing."""
        name = ".".join([body.__name__, *(self.suffix(each) for each in operands)])
        if name not in self.module.definitions:
            with self.module.function(name, [each.dtype for each in operands]) as function:
                for parameter, operand in zip(function.parameters, operands, strict=True):
                    parameter.lanes = operand.lanes
                body(function, *function.parameters)
        self.call_void(name, *operands)

    def _call_each_lane(self, symbol: str, operands: Sequence[Value]) -> Value:
        dtype, lanes = operands[0].dtype, max(operand.lanes for operand in operands)
        if lanes == 1:
            return self.call(symbol, dtype, *operands)
        slots = [self.spill(self.spread(operand, lanes)) for operand in operands]
        with self.each(lanes) as lane:
            places = [self.advance(slot, lane, each.dtype) for slot, each in zip(slots, operands, strict=True)]
            arguments = (self.load(place, each.dtype) for place, each in zip(places, operands, strict=True))
            self.store(places[0], self.call(symbol, dtype, *arguments))
        return self.load(slots[0], dtype, lanes)
