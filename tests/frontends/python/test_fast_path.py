"""Calls that keep coming are served by native code, which must turn away all that Python would."""

import collections
import ctypes
import functools
import gc
import os
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from leaks import assert_no_leak
from oracle import agrees, agrees_in_effect, assert_same, normal
from processes import run_python
from sources import executed

import fusewright as fw
from fusewright.frontends.python import entry
from fusewright.frontends.python.segments.exits import GLOBALS
from fusewright.frontends.python.segments.site import WAIT, Site
from fusewright.frontends.python.segments.traces import Trace
from fusewright.support.locks import COMPILING
from fusewright.support.threads import allowed_here, limited_to
from fusewright.targets.cpu.runtime import allocator, fast_path, guard_steps
from fusewright.targets.cpu.runtime.entry import Runtime, runtime
from fusewright.targets.cpu.runtime.python_api import python_function

Pair = collections.namedtuple("Pair", "first second")
X, Y = normal(6), normal(6, seed=1)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __eq__(self, other):
        return np.array_equal(self.total, other.total) and np.array_equal(self.last, other.last)

    @fw.jit(strict=True)
    def scaled(self, x):
        return x * self.scale


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    """Gets an item whenever Python follows a guard program, or binds a launch for one."""
    calls, follow, launch = [], Site._run_in_python, Trace._launch
    monkeypatch.setattr(Site, "_run_in_python", lambda *given: calls.append(None) or follow(*given))
    monkeypatch.setattr(Trace, "_launch", lambda *given: calls.append(None) or launch(*given))
    return calls


@pytest.fixture
def linked(monkeypatch):
    """The fast paths that are alive and have been linked."""
    paths, link = [], Site._link
    monkeypatch.setattr(Site, "_link", lambda site: paths.append(weakref.ref(site)) or link(site))
    return lambda: list({site.fast for each in paths if (site := each())})


@pytest.fixture
def warm(in_python):
    def warm(function, make_arguments, **keywords):
        jitted = fw.jit(function)
        for _ in range(WAIT + 1):
            jitted(*make_arguments(), **keywords)
        in_python.clear()
        jitted(*make_arguments(), **keywords)
        assert jitted.cache_info().hits and not in_python
        return jitted

    return warm


def each_of(names, **cases):
    return pytest.mark.parametrize(names, cases.values(), ids=cases)


def add_to(x, y):
    x += y
    return x


def store(box, x):
    box.total = box.total + x
    box.last = x


def last_two(x):
    before = x
    for _ in range(20):
        before, x = x, x * 0.5 + 1
    return before, x


@each_of(
    "function, make",
    several_results=(lambda x, y: (x + y, (x * y).max(), x, None, 3), lambda x, s: (x, x[::-1].copy())),
    other_containers=(lambda x: [{"a": x + 1}, Pair(x[1:], x * 2)], lambda x, s: (x,)),
    floats=(lambda x, a, b: (x * (a / 2) + b if a > 0 else x, a + b), lambda x, s: (x, s, 1 - s)),
    a_default=(lambda x, y=2.25: x + y, lambda x, s: (x, s)[: 1 + (s < 2)]),
    sign_of_zero=(lambda x, a: x * np.copysign(1, float(a)), lambda x, s: (x, 0.0 * (2 - s))),
    attributes=(lambda x, a: x * a.a, lambda x, s: (x, types.SimpleNamespace(**{str(s): 0}, a=s))),
    ints=(lambda x, n: x * (n + 1), lambda x, s: (x, int(1000 * s))),
    numpy_scalars=(lambda x, a, n: x * (a + a) + n, lambda x, s: (x, np.float32(s), np.int8(s))),
    fixed_values=(lambda x, n, how, kind: (x * n).astype(kind), lambda x, s: (x, int("1000"), "a" * 50, np.float32)),
    one_array_twice=(lambda x, y: x * y, lambda x, s: (x, x)),
    fortran_order=(lambda x: x + 1, lambda x, s: (x.reshape(2, 3).T,)),
    no_elements=(add_to, lambda x, s: (x[:0], x[:0] + 1)),
    in_place=(add_to, lambda x, s: (x[:3], x[3:])),
    nothing_to_compute=(lambda x: x.T, lambda x, s: (x,)),
    a_library_call=(lambda x: np.sort(x * 2) + 1, lambda x, s: (np.tile(x, 1000),)),
    a_loop=(last_two, lambda x, s: (x,)),
    a_lookup_table=(lambda x, table: x * int(table[1]), lambda x, s: (x, np.arange(3))),
    large=(lambda x: x * 2 + 1, lambda x, s: (np.tile(x, 50_000),)),
    containers=(
        lambda a, b, c, d: a[0] * a[1][0] + b["x"] + c.first + d.x,
        lambda x, s: ([x, (s,)], {"x": x + 1}, Pair(x, None), types.SimpleNamespace(x=s)),
    ),
    stores=(store, lambda x, s: (Box(total=x + s, unread=3), x)),
)
def test_what_the_fast_path_serves(warm, in_python, function, make):
    jitted = warm(function, lambda: make(X.copy(), 1.5))
    before = jitted.cache_info()
    agrees_in_effect(jitted, lambda: make(Y.copy(), 2.25))
    assert not in_python and jitted.cache_info() == before._replace(hits=before.hits + 1)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


class Doubling(np.ndarray):
    def __add__(self, other):
        return 2 * np.asarray(self) + other


def add(x, y):
    return x + y


def add_items(x, items):
    for each in items.values() if isinstance(items, dict) else items:
        x = x * 2 + each
    return x


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
@each_of(
    "function, usual, other",
    dtype=(add, (X, Y), (X.view(np.int64), Y)),
    byte_order=(add, (X, Y), (X.astype(X.dtype.newbyteorder()), Y)),
    shape=(add, (X, 1), (X[:5], 1)),
    rank=(add, (X, 1), (X[:, None], 1)),
    strides=(add, (X, Y), (X, Y[::-1])),
    subclass=(add, (X, Y), (X.view(Doubling), Y)),
    no_longer_one_array=(add, (X, X), (X, Y)),
    now_one_array=(lambda x, y: x * (x is y), (X, Y), (X, X)),
    now_one_list=(lambda x, a, b: x * (a is b), (X, [1], [1]), (X, *[[1]] * 2)),
    an_int_in_a_shape=(lambda x, n: x + np.ones((n, 1)), (X, 1000), (X, 1001)),
    bool_for_int=(add, (X > 0, 1), (X > 0, True)),
    kind_of_scalar=(add, (X.astype(np.float32), 1.0), (X.astype(np.float32), np.float64(1))),
    a_branch=(lambda x, a: x + 1 if a > 0 else -x, (X, 1.0), (X, -1.0)),
    a_pinned_float=(lambda x, a: x * np.arange(a, 99)[:6], (X, 1.0), (X, 2.0)),
    sign_of_zero=(lambda x, a: x * len(a.hex()), (X, 0.0), (X, -0.0)),
    division_by_zero=(lambda x, a: x * (1 / a), (X, 1.0), (X, 0.0)),
    a_complex_power=(lambda x, a: x * a**0.5, (X, 1.0), (X, -1.0)),
    a_function=(lambda x, f: f(x), (X, np.abs), (X, np.negative)),
    a_lookup_table=(lambda x, table: np.roll(x, table[1]), (X, np.arange(3)), (X, np.arange(3) * 2)),
    length=(add_items, (X, [1, 2]), (X, [1, 2, 3])),
    list_for_tuple=(lambda x, a: x * isinstance(a, list), (X, (1,)), (X, [1])),
    keys=(lambda x, d: x * d.get("a", 5), (X, {"a": 1}), (X, {"b": 1})),
    more_keys=(add_items, (X, {"a": 1}), (X, {"a": 1, "b": 2})),
    an_attribute=(lambda x, box: x * box.a, (X, Box(a=1, b=2)), (X, Box(b=1, a=Y))),
)
def test_what_the_fast_path_turns_away(warm, in_python, function, usual, other):
    jitted = warm(function, lambda: usual)
    agrees(jitted, *other)
    assert in_python


def test_keywords(warm, in_python):
    jitted = warm(lambda x, a=0.0, b=0.0: x * a + b, lambda: (X,), a=2.0)
    agrees(jitted, X, a=3.0)
    assert not in_python
    for keywords in {"b": 2.0}, {"a": 2.0, "b": 1.0}, {}, {"c": 2.0}:
        agrees(jitted, X, **keywords)


def test_the_order_of_an_ordered_dict(warm):
    items = collections.OrderedDict(a=1, b=2)
    jitted = warm(add_items, lambda: (X, items))
    items.move_to_end("a")
    agrees(jitted, X, items)


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
@pytest.mark.parametrize("step", [1, -1])
def test_writes_at_every_distance(warm, in_python, step):
    def make(start):
        whole = normal(20)
        return whole[8:12], whole[start : start + 4][::step]

    jitted = warm(add_to, lambda: make(0))
    for start in range(17):
        for _ in range(WAIT + 1):  # after an overlap, its programs are linked anew
            jitted(*make(0))
        in_python.clear()
        agrees_in_effect(jitted, functools.partial(make, start))
        assert bool(in_python) == (4 < start < 12)


def test_a_write_to_a_read_only_array(warm):
    agrees_in_effect(warm(add_to, lambda: (X.copy(), Y)), lambda: (read_only(X), Y))


SURROUNDINGS = """
import types
import numpy as np
SCALE, WEIGHTS, TABLE, settings = 2, np.arange(6.0), {"gain": 1.5}, types.ModuleType("settings")
settings.shift = 1
class Units:
    length = 3
def helper(x, a=1, *, b=2):
    return abs(x) * a + b
def make(offset):
    return lambda x: np.abs(helper(x)) * SCALE + WEIGHTS * TABLE["gain"] + settings.shift + Units.length + offset + x
function = make(1)
"""


@each_of(
    "change, is_served",
    another_array=("WEIGHTS = WEIGHTS + 1", True),
    an_array_in_place=("WEIGHTS *= 2", True),
    a_float_in_a_dict=("TABLE['gain'] = 2.5", True),
    a_reshaped_array=("WEIGHTS = WEIGHTS.reshape(6, 1)", False),
    a_number_for_an_array=("WEIGHTS = 1", False),
    a_global=("SCALE = 3", True),
    a_deleted_global=("del SCALE", False),
    a_shadowed_builtin=("abs = np.negative", False),
    a_cell=("function.__closure__[0].cell_contents = 2", True),
    a_module=("np = types.ModuleType('other'); np.abs = lambda x: -x", False),
    a_modules_attribute=("settings.shift = 2", True),
    a_class_attribute=("Units.length = 4", True),
    a_callee=("helper = np.negative", False),
    its_code=("helper.__code__ = (lambda x, a, *, b: x).__code__", False),
    its_default=("helper.__defaults__ = (5,)", True),
    its_keyword_default=("helper.__kwdefaults__['b'] = 5", True),
)
@pytest.mark.parametrize("has_source", [True, False])
def test_a_change_in_the_surroundings(warm, in_python, change, is_served, has_source):
    scope = executed(SURROUNDINGS, has_source)
    jitted = warm(scope["function"], lambda: (X,))
    exec(change, scope)
    agrees(jitted, X)
    assert (not in_python) == is_served


def test_the_error_state(warm):
    jitted = warm(lambda x: 1 / x, lambda: (X,))
    with np.errstate(divide="raise"):
        with pytest.raises(FloatingPointError):
            jitted(X * 0)
        with pytest.warns(fw.FallbackWarning):
            assert_same(jitted(X), 1 / X)


def test_an_error_in_the_kernels(warm, in_python):
    jitted = warm(lambda x, index: x[index], lambda: (X, np.arange(300) % 6))
    with pytest.raises(IndexError):
        jitted(X, np.arange(300))
    in_python.clear()
    agrees(jitted, Y, np.arange(300) % 5)
    assert not in_python


def test_methods(in_python):
    for _ in range(WAIT + 1):
        Box(scale=2.0).scaled(X)
    in_python.clear()
    assert_same(Box(scale=3.0).scaled(Y), Y * 3.0)
    assert not in_python


def test_several_geometries_and_more_than_there_is_room_for(in_python):
    jitted = fw.jit(add)
    for lengths, are_all_served in (range(20, 25), True), (range(20, 60), False):
        arrays = [normal(length) for length in lengths]
        for x in arrays * 3 * WAIT:
            assert np.array_equal(jitted(x, 1), x + 1)
        in_python.clear()
        for x in arrays:
            jitted(x, 1)
        assert (not in_python) == are_all_served and len(in_python) < len(arrays)


def test_arguments_too_many_for_the_stack():
    jitted, many = fw.jit(lambda x, rows: x + rows[-1][-1]), [[1.0] * 250 for _ in range(5)]
    for _ in range(WAIT + 2):
        assert np.array_equal(jitted(X, many), X + 1)


def test_layouts_that_are_not_known(monkeypatch, in_python):
    assert guard_steps.knows_the_layouts()
    monkeypatch.setattr(guard_steps, "_DTYPE", guard_steps._BASE - 1)
    monkeypatch.setattr(fast_path, "_native", fast_path._native.__wrapped__)
    jitted = fw.jit(add)
    for _ in range(WAIT + 3):
        assert np.array_equal(jitted(X, Y), X + Y)
    assert len(in_python) >= WAIT + 3


def test_a_limit_on_threads_holds(warm, monkeypatch):
    allowed, entry = [], Runtime.entry_with_workers
    monkeypatch.setattr(Runtime, "entry_with_workers", lambda self: allowed.append(allowed_here()) or entry(self))
    x = normal(300_000)
    jitted = warm(lambda x: x * 2 + 1, lambda: (x,))
    with limited_to(1):
        jitted(x)
    assert allowed[-2:] == ([allowed_here(), 1] if allowed_here() > 1 else [])


def test_large_results_come_from_the_pool_unless_the_program_has_an_allocator(warm):
    name_of, x = np._core.multiarray.get_handler_name, normal(100_000)
    jitted = warm(add, lambda: (x, 1))
    with pytest.raises(MemoryError):
        jitted(np.broadcast_to(1.0, (2**28, 2**28)), 1)
    assert (name_of(jitted(x, 1)), name_of()) == ("fusewright", "default_allocator")

    set_handler = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(allocator.imports()["PyDataMem_SetHandler"])
    wrap = python_function("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    theirs = allocator._PyDataMemHandler(b"theirs", 1, runtime()._allocator._handler.allocator)
    previous = set_handler(wrap(ctypes.addressof(theirs), b"mem_handler", None))
    try:
        assert (name_of(jitted(x, 1)), name_of()) == ("theirs", "theirs")
    finally:
        set_handler(previous)


def test_no_reference_is_lost_or_kept(warm, linked):
    def function(x, index, a, box, *, name):
        return x[index] * (1 / a), (x + box.x).sum(), box, name, [x]

    x, box, a, name, index = X.copy(), Box(x=Y.copy()), float("2.5"), b"a" * 50, np.arange(300) % 6
    jitted = warm(function, lambda: (x, index, a, box), name=name)
    (fast,), beyond = linked(), index + 6
    usual = {GLOBALS: globals(), "x": x, "index": index, "a": a, "box": box, "name": name}

    def calls():
        for _ in range(200):
            jitted(x, index, a, box, name=name)
            for missing in usual | {"a": 0.0}, usual | {"box": None}:
                assert fast.follow(fast.tables, tuple(map(missing.get, fast.names))) is fast_path.MISSED
            with pytest.raises(IndexError):
                jitted(x, beyond, a, box, name=name)

    assert_no_leak(calls, x, x.dtype, box, box.x, a, name, fast_path.MISSED)


def test_it_holds_no_argument_and_goes_with_its_function(warm, linked):
    arguments = [X.copy(), Box(scale=Y.copy())]
    jitted = warm(lambda x, box: x * box.scale, lambda: arguments)
    held = [weakref.ref(each) for each in (*arguments, arguments[1].scale)]
    arguments.clear()
    gc.collect()
    assert not any(each() is not None for each in held)
    table = weakref.ref(linked()[0].tables[0].table)
    del jitted
    gc.collect()
    assert table() is None


def test_it_keeps_its_code_when_the_caches_drop_it(warm):
    jitted = warm(add, lambda: (X, Y))
    ((planned,),) = jitted._dispatcher.workspace.compiler._plans.values()
    libraries = [weakref.ref(x) for entry in planned.program()._entries.values() for x in entry.libraries]
    del planned
    jitted._dispatcher.workspace.compiler = jitted._dispatcher.workspace.executables = None
    gc.collect()
    assert libraries and all(each() for each in libraries) and np.array_equal(jitted(Y, X), X + Y)


def test_copies_see_their_own_surroundings(warm):
    def scaling(weights):
        return lambda x: x * weights

    for weights in X, Y:
        copy = pickle.loads(pickle.dumps(warm(scaling(weights), lambda: (X,))))
        for _ in range(WAIT + 3):
            assert np.array_equal(copy(X), X * weights)


def test_threads_use_guard_programs_while_others_replace_them():
    jitted = fw.jit(lambda x, a: x * a)
    jitted(normal(9000), 1.0)

    def work(number):
        arrays = [normal(9000 + 4 * number + n) for n in range(4)]
        return all(np.array_equal(jitted(x, float(n)), x * n) for n, x in enumerate(arrays * 200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_hit_does_not_wait_while_another_thread_compiles():
    jitted = fw.jit(add)
    jitted(X, Y)
    with ThreadPoolExecutor(1) as pool, COMPILING:
        pool.submit(lambda: [jitted(X, Y) for _ in range(2 * WAIT)]).result(timeout=30)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_of_a_fork_starts_workers_of_its_own():
    source = """
from fusewright.frontends.python.segments.site import Site
from fusewright.targets.cpu.runtime import entry, pool
f, x = fw.jit(lambda x: x * 2 + 1), np.arange(300_000.0)
for _ in range(50):
    f(x)
del Site._run_in_python
words = entry.runtime()._words
workers = int(words[pool.WORKERS])
if not os.fork():
    os._exit(int(not np.array_equal(f(x), x * 2 + 1) or words[pool.WORKERS] != workers))
print(os.wait()[1])
"""
    assert run_python(source) == "0\n"


def test_sizes_that_an_exact_program_has_folded_follow_each_shape():
    jitted = fw.jit(lambda x: (x.sum(0) / len(x), x.shape, np.ones(x.shape[1]) * x.size), strict=True)
    for shape in [(20, 30), (300, 30), (20, 31)] * 12:
        x = np.arange(shape[0] * shape[1], dtype=float).reshape(shape)
        np.testing.assert_equal(jitted(x), jitted.__wrapped__(x))


def test_the_native_entry_follows_all_that_the_residual_function_would():
    gain = 2.0

    def scale(x, shift=1.0, *, power=2):
        return (x * gain + shift) ** power

    jitted, x = fw.jit(scale, strict=True), np.arange(40.0)

    def agree(*arguments, **keywords):
        for _ in range(40):
            np.testing.assert_array_equal(jitted(*arguments, **keywords), scale(*arguments, **keywords))

    agree(x)
    assert type(jitted.__call__) is type(len) and jitted.cache_info()[:2] == (39, 1)
    agree(x, 3.0), agree(x, shift=5.0), agree(x[::2]), agree(x.astype(np.float32))
    gain = 3.0
    agree(x)
    scale.__defaults__ = (7.0,)
    agree(x)
    scale.__kwdefaults__["power"] = 1
    agree(x)
    scale.__code__ = (lambda x, shift, *, power: x - gain).__code__
    agree(x)
    for wrong in [(), (x, 1.0, 2)]:
        with pytest.raises(TypeError):
            jitted(*wrong)
    assert jitted.check(x)


def test_a_check_runs_a_function_plainly_that_has_a_native_entry():
    inner = fw.jit(lambda x: x + 1)
    for _ in range(40):
        inner(np.ones(3))
    hits = inner.cache_info().hits
    entry.call_uncompiled(inner, np.ones(3))
    assert inner.cache_info().hits == hits
