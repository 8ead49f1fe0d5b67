"""`explain` marks each line of the user's source, with reasons that are true and remedies that work."""

import dataclasses
import json
import math
import pickle
import threading
from collections import deque

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from fusewright.frontends.python import explaining

X = np.linspace(1, 2, 50_000)
rng = np.random.default_rng(0)


def marks(report):
    """By the text of each line that has one."""
    return {each.text.strip(): (each.status, *each.reasons) for each in report.source if each.status}


def inlined(y):
    return y * 2 + 1


def noisy(y):
    """A docstring."""
    z = y * y + 1
    print(end="")
    return np.sqrt(z) - y


def mixed(x):
    y = inlined(np.exp(x))
    if y.sum() > 0:
        y = scipy.special.factorial(y * 2 + x) + y * y
    else:
        y = -y
        y += 1
    few = x[:3] * 2
    rng.shuffle(y)
    for _ in range(3):
        y = noisy(y)
    return y, few


def test_each_line_is_marked_helpers_included():
    report = fw.jit(mixed).explain(X)
    because = f"because of line {noisy.__code__.co_firstlineno + 3}"
    shown = marks(report)
    assert "branch" in shown["if y.sum() > 0:"][1] and shown.pop("if y.sum() > 0:")[0] == "partly"
    assert "strict=True" in shown["few = x[:3] * 2"][1] and shown.pop("few = x[:3] * 2")[0] == "python"
    assert shown == {
        "return y * 2 + 1": ("compiled",),
        "z = y * y + 1": ("compiled",),
        'print(end="")': ("python", "cannot compile the call to print"),
        "return np.sqrt(z) - y": ("compiled",),
        "y = inlined(np.exp(x))": ("compiled",),
        "y = scipy.special.factorial(y * 2 + x) + y * y": (
            "partly",
            "cannot compile the call to scipy.special.factorial",
        ),
        "rng.shuffle(y)": ("python", "cannot compile the call to numpy.random.Generator.shuffle"),
        "for _ in range(3):": ("python", because),
        "y = noisy(y)": ("python", because),
        "return y, few": ("python",),
    }
    assert (report.fallback, report.stopped_at, report.breaks, report.kernels[-1].runs) == (None, None, 8, 3)
    assert marks(fw.jit(mixed, strict=True).explain(X))["few = x[:3] * 2"] == ("compiled",)


def test_the_text_has_each_reason_under_its_line():
    first = noisy.__code__.co_firstlineno
    assert repr(fw.jit(noisy).explain(X)).splitlines()[-7:] == [
        "  test_explain_source.py",
        f"  {first:>6}            def noisy(y):",
        f'  {first + 1:>6}                """A docstring."""',
        f"  {first + 2:>6}  compiled      z = y * y + 1",
        f'  {first + 3:>6}  python        print(end="")',
        "                        ^ cannot compile the call to print",
        f"  {first + 4:>6}  compiled      return np.sqrt(z) - y",
    ]


def test_the_marks_are_plain_data():
    report = fw.jit(noisy).explain(X)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["source"][3] == {
        "file": __file__,
        "line": noisy.__code__.co_firstlineno + 3,
        "text": '    print(end="")',
        "status": "python",
        "reasons": ["cannot compile the call to print"],
    }
    assert pickle.loads(pickle.dumps(report)).source == report.source


# Causes and their remedies


def by_element(x):
    return sum(x[place] * 2 for place in range(len(x)))


def irregular(x):
    for turn in range(9000):
        x = x + 1 if turn * turn % 7919 < 4000 else -x
    return x


def regular(x):
    for _ in range(9000):
        x = -x + 1
    return x


def raising(x):
    with np.errstate(divide="raise"):
        return 1 / x + x


def with_a_test(x):
    y = 1 / x + x
    return y, np.isfinite(y).all()


def add_to(target, source):
    target += source * 2


def generator(x):
    yield x * 2


def formatted_later(x):
    energy = (x * x).sum()
    return f"{energy}"


def without_source(text):
    exec(text, names := {})
    return names["f"]


def assign(x, places):
    x[places] = 5


MASKED, NUMBERS, OVERLAPPED = np.ma.masked_less(X, 1.5), X.tolist(), X.copy()
DURATIONS, PLACES = np.arange(50_000).astype("m8[s]"), np.arange(0, 50_000, 2)

# What the reason says; a call that has it; and that call with the remedy applied, or None if it names none.
CAUSES = {
    "single elements (write it on whole arrays)": ((by_element, X), (lambda x: (x * 2).sum(), X)),
    "(have each turn do the same operations)": ((irregular, X), (regular, X)),
    "(test the result with np.isfinite instead)": ((raising, X), (with_a_test, X)),
    "partly overlaps another (pass a copy": ((add_to, OVERLAPPED[1:], OVERLAPPED[:-1]), (add_to, X[1:].copy(), X[:-1])),
    "a generator or a coroutine (jit a function that it calls": ((generator, X), (inlined, X)),
    "print, in a function without source (define it in a file)": (
        (without_source("def f(y):\n z = y * y + 1\n print(end='')\n return z - y"), X),
        (noisy, X),
    ),
    "a masked array (pass its .data and .mask)": ((inlined, MASKED), (inlined, MASKED.data)),
    "a masked array": ((lambda x: x.sum(), MASKED), (lambda x, mask: (x * ~mask).sum(), MASKED.data, MASKED.mask)),
    "an array of object (pass its .astype(float))": (
        (inlined, X.astype(object)),
        (inlined, X.astype(object).astype(float)),
    ),
    "an array of object (": ((lambda x: x.sum(), X.astype(object)), None),
    "timedelta64[s] (pass its .view(np.int64))": (
        (lambda x: x + x, DURATIONS),
        (lambda x: x + x, DURATIONS.view(np.int64)),
    ),
    "an array of strings": ((lambda x: x == "a", np.array(["a"])), None),
    "the dtype object": ((lambda x: x.astype(object), X), None),
    "np.frompyfunc (write the function on whole arrays)": (
        (lambda x: np.vectorize(math.sin)(x), X),
        (lambda x: np.sin(x), X),
    ),
    "a function as an argument (write it on whole arrays)": (
        (lambda x: np.apply_along_axis(lambda row: row * 2, 0, x), X),
        (lambda x: x * 2, X),
    ),
    "more than 256 items (make it an array)": ((lambda x, y: x + y, X, NUMBERS), (lambda x, y: x + y, X, X * 1)),
    "a branch (np.where": ((lambda x: x if x.sum() > 0 else -x, X), (lambda x: np.where(x.sum() > 0, x, -x), X)),
    "x[mask] (np.where keeps the shape)": (
        (lambda x: np.sort(x[x * x > 2]), X),
        (lambda x: np.sort(np.where(x * x > 2, x, np.inf)), X),
    ),
    "np.unique, which": ((lambda x: np.unique(x), X), None),
    "(pass it as an argument)": ((lambda x: x * np.hanning(2_100_000)[: len(x)], X), (lambda x, y: x * y, X, X * 1)),
    "(use np.concatenate)": ((lambda x: np.r_[x, 0:2] * 2, X), (lambda x: np.concatenate([x, np.arange(2)]) * 2, X)),
    "x[indices] instead)": ((lambda x, at: np.put(x, at, 5), X, PLACES), (assign, X.copy(), PLACES)),
    "no arithmetic beside it": (
        (lambda x: np.sort(scipy.special.factorial(x)), X),
        (lambda x: np.sort(scipy.special.factorial(x) * 2 + x), X),
    ),
}


def reasons_of(function, *arguments):
    report = fw.jit(function).explain(*arguments)
    return report, " ".join(reason for line in report.source for reason in line.reasons)


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_is_named_and_its_remedy_works(cause):
    refused, remedied = CAUSES[cause]
    assert cause in reasons_of(*refused)[1]
    if remedied:
        report, reasons = reasons_of(*remedied)
        assert (report.kernels or report.calls) and cause not in reasons


def test_an_f_string_takes_its_arithmetic_with_it():
    assert "(compute its values on an earlier line)" in fw.jit(lambda x: f"{(x * x).sum()}").explain(X).fallback
    assert marks(fw.jit(formatted_later).explain(X))["energy = (x * x).sum()"] == ("compiled",)


def test_a_value_that_has_kept_changing_is_named():
    jitted = fw.jit(lambda x, name: x * len(name) + x, strict=True)
    for n in range(12):
        jitted(X, "a" * n)
    assert "keeps changing" in repr(jitted.explain(X, "b"))


# What it runs


def test_arguments_and_captured_state_are_left_as_they_are():
    @dataclasses.dataclass(slots=True)
    class State:
        u: np.ndarray

    class Shared:
        total = np.zeros(3)

    state, history, outer = State(first := X.copy()), [], np.ones(3)

    @fw.jit
    def step(x, default=np.zeros(3)):  # noqa: B008
        global X
        nonlocal outer
        x *= x + 1
        print(end="")
        state.u *= 2
        state.u, X, outer = state.u + x, X + 1, outer * 2
        Shared.total += 1
        default += 1
        history.append(x)

    step.explain(x := X.copy())
    assert state.u is first and not history and outer.tolist() == [1, 1, 1]
    assert not Shared.total.any() and not step.__wrapped__.__defaults__[0].any()
    assert all(np.array_equal(each, np.linspace(1, 2, 50_000)) for each in (x, first, X))


def test_a_later_call_finds_the_compiled_code():
    jitted = fw.jit(noisy)
    jitted.explain(X)
    assert jitted.cache_info() == (0, 0, 2)
    np.testing.assert_array_equal(jitted(X), noisy(X))
    assert jitted.cache_info() == (0, 1, 2)


def test_objects_that_cannot_be_copied():
    class Unique:
        def __init__(self):
            self.u, self.count = X.copy(), 0

        def __reduce__(self):
            raise RuntimeError("there is only one")

    class Solver:
        def __init__(self):
            self.part, self.queue, self.ready = Unique(), deque(), threading.Condition()
            self.names = (name for name in "ab")

        @fw.jit
        def step(self):
            self.part.u *= self.part.u + 1
            self.queue.append(1)
            self.part.count += 1

    solver = Solver()
    assert solver.step.explain().kernels
    assert np.array_equal(solver.part.u, X) and not solver.part.count and not solver.queue


@pytest.mark.parametrize("turn", [inlined, lambda x: x])
def test_a_long_loop_is_cut_short(turn, monkeypatch):
    def forever(x):
        while True:
            try:
                x = turn(x % 1)
                rng.random()
            except BaseException:
                pass

    monkeypatch.setattr(explaining, "_PATIENCE", 0.05)
    report = fw.jit(forever).explain(X if turn is inlined else 1.5)
    assert report.stopped_at.file == __file__ and "stopped in a long loop" in repr(report)
    assert marks(report)["rng.random()"][0] == "python" and bool(report.kernels) == (turn is inlined)
