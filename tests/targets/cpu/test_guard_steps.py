"""A guard program has two executors, Python and native code. They must agree on each kind of step."""

import collections
import operator
import typing

import numpy as np
import pytest
from leaks import assert_no_leak

from fusewright.support.guard_program import GuardProgram, Miss, StepName
from fusewright.targets.cpu.runtime import guard_steps
from fusewright.targets.cpu.runtime.fast_path import MISSED, FastPath

Pair = collections.namedtuple("Pair", "first second")
X, THING, NAN = np.arange(12.0).reshape(3, 4), object(), float("nan")
ROW, SWAPPED = X[0], X.dtype.newbyteorder()


class Evasive(tuple):
    __len__ = __iter__ = __getitem__ = None


class EvasiveDict(dict):
    get = __contains__ = __getitem__ = None


class Subarray(np.ndarray):
    pass


def refuse(*_):
    raise Miss


def laid_out(array):
    return type(array), array.dtype, array.shape, array.strides, array.flags.num


def new_array(*described):
    return lambda p, a, b: p.call(laid_out, p.new_array(*described))


def counted(p, a, b):
    counter = p.call(np.zeros, (), np.int64)
    p.count(counter)
    p.count(counter)
    return p.call(int, counter)


# How to write each step, and cases: two values for the variables, and the outcome. A requirement that holds gives None.
STEPS = {
    "variable": (lambda p, a, b: b, [(1, THING, THING)]),
    "call": (
        lambda p, a, b: p.call(operator.truediv, a, b, misses_on=(ArithmeticError,)),
        [(1, 4, 0.25), (1, 0, MISSED), (1, THING, TypeError)],
    ),
    "call of a variable": (lambda p, a, b: p.call(a), [(list, 0, []), (refuse, 0, MISSED), (THING, 0, TypeError)]),
    "pack": (lambda p, a, b: p.pack([a, 7, p.pack([]), b, a]), [(THING, None, (THING, 7, (), None, THING))]),
    "new_array": (new_array((3, 4), X.dtype, None), [(0, 0, laid_out(np.empty((3, 4))))]),
    "new_array with strides": (new_array((4, 3), X.dtype, (8, 32)), [(0, 0, laid_out(np.empty((4, 3), order="F")))]),
    "new_array of no axes": (new_array((), np.dtype("i2"), ()), [(0, 0, laid_out(np.empty((), "i2")))]),
    "new_array too large": (new_array((2**28, 2**28), X.dtype, None), [(0, 0, MemoryError)]),
    "new_scalar": (lambda p, a, b: p.call(repr, p.new_scalar(np.complex64)), [(0, 0, repr(np.complex64(0)))]),
    "count": (counted, [(0, 0, 2)]),
    "has_code": (
        lambda p, a, b: p.require_code(a, b),
        [(refuse, refuse.__code__, None), (laid_out, refuse.__code__, MISSED)],
    ),
    "unpack": (
        lambda p, a, b: p.unpack(a, 2)[1],
        [
            ((1, THING), 0, THING),
            (Pair(1, 2), 0, 2),
            (Evasive((1, 2)), 0, 2),
            ((1,), 0, MISSED),
            ((1, 2, 3), 0, MISSED),
        ],
    ),
    "scalar_array": (
        lambda p, a, b: p.call(repr, p.scalar_array(a)),
        [(x, 0, repr(np.asarray(x))) for x in (1.5, -0.0, 3, np.float32(2), 1j)],
    ),
    "within": (
        lambda p, a, b: p.require_within(a, range(-1, 3)),
        [(-1, 0, None), (2, 0, None), (-2, 0, MISSED), (3, 0, MISSED), (2**64, 0, MISSED), (-(2**64), 0, MISSED)],
    ),
    "same": (lambda p, a, b: p.require_same(a, b), [(THING, THING, None), ([], [], MISSED)]),
    "alike": (
        lambda p, a, b: p.require_alike(a, b),
        [([1], [1], None), (NAN, NAN, None), (NAN, -NAN, MISSED), (1, True, MISSED), (X, X.copy(), ValueError)],
    ),
    "of_type": (lambda p, a, b: p.require_type(a, float), [(NAN, 0, None), (np.float64(1), 0, MISSED)]),
    "item": (
        lambda p, a, b: p.require_item(a, "key", b),
        [({"key": X}, X, None), (EvasiveDict(key=X), X, None), ({"key": []}, [], MISSED), ({}, None, MISSED)],
    ),
    "no_item": (
        lambda p, a, b: p.require_no_item(a, "key"),
        [({"other": 1}, 0, None), ({"key": None}, 0, MISSED), (EvasiveDict(key=1), 0, MISSED)],
    ),
    "distinct": (
        lambda p, a, b: p.require_distinct([a, THING, b]),
        [([], [], None), (X, X, MISSED), (THING, X, MISSED), (X, THING, MISSED)],
    ),
    "geometry": (
        lambda p, a, b: p.require_geometry(a, X),
        [(X + 1, 0, None), (X.view(SWAPPED.newbyteorder()), 0, None)]
        + [
            (other, 0, MISSED)
            for other in (
                THING,
                X.view(Subarray),
                X.view("i8"),
                X.view(SWAPPED),
                X[:2],
                X[None],
                X[::-1],
            )
        ],
    ),
    "writeable": (
        lambda p, a, b: p.require_writeable(a),
        [(X, 0, None), (np.broadcast_to(X, X.shape), 0, MISSED), (np.broadcast_arrays(ROW, X)[0], 0, MISSED)],
    ),
    "apart": (
        lambda p, a, b: p.require_apart(a, b, range(-8, 16)),
        [(ROW[2:], ROW, None), (ROW[1:], ROW, MISSED), (ROW, ROW[1:], MISSED), (ROW, ROW[2:], None)],
    ),
}


def program_for(write):
    """It owns a value before the step, which a miss or an error must release."""
    program = GuardProgram()
    a, b = program.variable("a"), program.variable("b")
    program.pack([a, b])
    program.result = write(program, a, b)
    return program


def linked(*programs):
    fast = FastPath(("b", "a"))
    fast.link(programs)
    return lambda a, b: fast.follow(fast.tables, (b, a))


def in_python(program):
    def run(a, b):
        try:
            return program.run({"a": a, "b": b})
        except Miss:
            return MISSED

    return run


def outcome(execute, a, b):
    try:
        return execute(a, b)
    except MemoryError:  # NumPy's is of a private subclass
        return MemoryError
    except Exception as error:
        return type(error)


def test_each_kind_of_step_is_tried():
    assert {name.split()[0] for name in STEPS} == set(typing.get_args(StepName)) == {"variable", *guard_steps.STEPS}


@pytest.mark.parametrize("executor", [in_python, linked])
@pytest.mark.parametrize("name", STEPS)
def test_a_step(name, executor):
    write, cases = STEPS[name]
    execute = executor(program_for(write))
    assert [outcome(execute, a, b) for a, b, _ in cases] == [want for _, _, want in cases]


@pytest.mark.parametrize("name", STEPS)
def test_a_step_neither_loses_a_reference_nor_keeps_one(name):
    write, cases = STEPS[name]
    execute = linked(program_for(write))
    given = [each for case in cases for each in case[:2] if each is not None and type(each) not in (int, bool)]

    def many_runs():
        for a, b, _ in cases * 300:
            outcome(execute, a, b)

    assert_no_leak(many_runs, *given, THING, X.dtype, MISSED)


@pytest.mark.parametrize("kept", [lambda: THING, object], ids=["reference", "block"])
def test_a_leak_of_one_object_in_each_run_is_found(kept):
    held = []
    with pytest.raises(AssertionError, match="after each round"):
        assert_no_leak(lambda: held.extend(kept() for _ in range(200)), THING)


def test_the_first_program_that_does_not_miss_gives_the_result():
    def for_type(kind):
        return program_for(lambda p, a, b: p.require_type(a, kind) or p.call(kind, b))

    follow = linked(for_type(int), for_type(str), program_for(STEPS["call"][0]))
    assert [follow(1, 2.5), follow("", 2.5), follow(5.0, 2.5), follow(5.0, 0)] == [2, "2.5", 2.0, MISSED]


@pytest.mark.parametrize("slots", range(guard_steps.MOST_SLOTS - 5, guard_steps.MOST_SLOTS))
def test_a_program_with_about_as_many_slots_as_the_stack_has_room_for(slots):
    follow = linked(program_for(lambda p, a, b: p.unpack(a, slots)[-1]))
    assert follow(tuple(range(slots)), 0) == slots - 1 and follow((), 0) is MISSED
