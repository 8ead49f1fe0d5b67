"""If, Loop and Scan as branches and loops of the plan, and what is still steered from Python.

RANDOM_CONTROL=first:last runs other random models.
"""

import _thread
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from control_models import (
    ENDLESS,
    GROWTH,
    INNER,
    IS_POSITIVE,
    LOOK_UP,
    NATIVE,
    PAGED,
    SIGNS,
    STEP,
    branches,
    choice,
    counts,
    for_each_row,
    loop,
    loop_with_rows,
    scan,
    sequences,
)  # fmt: skip
from onnx_oracle import assert_close, normal, run
from random_control import RandomControl

import fusewright as fw
from fusewright.frontends.onnx.operator import OPERATORS
from fusewright.frontends.onnx.session.program import Runner
from fusewright.frontends.onnx.session.reporting import Profiler
from fusewright.ir.node import Node
from fusewright.onnxruntime.session import run_watched
from fusewright.ops.calls import LibraryCall
from fusewright.ops.memory import Result
from fusewright.ops.tensor import Tensor

FIRST, LAST = map(int, os.environ.get("RANDOM_CONTROL", "0:8").split(":"))


class Counting(Runner):
    def __init__(self):
        self.launches = self.host_steps = 0

    def kernels(self, *arguments):
        self.launches += 1
        return super().kernels(*arguments)

    def on_host(self, *arguments):
        self.host_steps += 1
        return super().on_host(*arguments)


def steps_of(proto, all_feeds):
    """The launches and the host steps of each run, once it has been seen to give ONNX Runtime's answers."""
    loaded, steps = fw.load(proto), []
    for feeds in all_feeds:
        assert_close(run_watched(loaded, counting := Counting(), feeds), run(proto, feeds))
        steps.append((counting.launches, counting.host_steps))
    return steps


@pytest.mark.parametrize("name", NATIVE)
def test_a_run_is_one_launch(name):
    assert set(steps_of(*NATIVE[name])) == {(1, 0)}


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_random_nests(seed):
    case = RandomControl(seed)
    steps_of(case.model, case.feeds)


def test_rows_of_unknown_number_take_a_launch_for_each_page():
    assert steps_of(*PAGED) == [(1, 1), (1, 1), (1, 1), (1, 1), (2, 1), (4, 1)]


def test_a_trip_count_stops_a_loop_within_a_page():
    steps_of(loop_with_rows(GROWTH.replace("half", "nought") + "  r = Sin(t)"), counts(70, 64, 1, 0, -1))


def test_branches_of_different_shapes_take_two_launches():
    assert set(steps_of(choice(IS_POSITIVE.format("x"), otherwise="v = Concat<axis=0>(x, x)"), SIGNS)) == {(2, 0)}


def test_a_library_call_does_not_part_a_loop():
    sorting = loop("d = Identity(c)  a = Sin(s)  t, places = TopK(a, eight)", before="eight = Shape<start=1>(x)")
    assert set(steps_of(sorting, counts(3, 0))) == {(1, 0)}


ON_HOST = "top = ReduceMax({0})  square = Mul(w, top)  volume = Det(square)  {1} = Add({0}, volume)"
STEERED = {
    "growing state": (loop("d = Identity(c)  t = Concat<axis=0>(s, x)"), counts(3, 0, 1)),
    "host op": (loop(f"d = Identity(c)  {ON_HOST.format('s', 't')}"), counts(3, 0)),
    "host op in pages": (
        loop_with_rows(f"t = Add(s, half)  {ON_HOST.format('t', 'r')}  d = Less(i, n)", "endless, yes"),
        counts(2, 70),
    ),
    "growing slice": (
        loop("""d = Identity(c)  at = Unsqueeze(i, first)  to = Add(at, one)  part = Slice(table, first, to)
            sum = ReduceSum(part, first)  t = Add(s, sum)"""),
        counts(4, 7),
    ),
    "no rows": (loop_with_rows(STEP + "  r = Neg(s)"), counts(0)),
    "empty state": (loop("d = Identity(c)  t = Sin(s)"), counts(2, rows=0)),
}  # fmt: skip


@pytest.mark.parametrize("name", STEERED)
def test_what_does_not_fit_is_steered_from_python(name):
    assert all(host_steps for _, host_steps in steps_of(*STEERED[name]))


def test_a_run_that_is_steered_does_not_keep_later_ones_from_the_plan():
    assert steps_of(loop_with_rows(STEP + "  r = Neg(s)"), counts(0, 4))[1] == (1, 0)
    assert steps_of(loop("d = Identity(c)  t = Sin(s)"), counts(2, rows=0) + counts(2))[1] == (1, 0)


@pytest.mark.parametrize("proto", [loop(STEP), loop_with_rows(STEP + "  r = Neg(s)"), PAGED[0]])
def test_a_new_trip_count_compiles_nothing(proto):
    loaded = fw.load(proto)
    loaded.run(None, *counts(4))
    before = loaded.cache_info()[1:]
    for feeds in counts(2, 100, 5000):
        loaded.run(None, feeds)
    assert loaded.cache_info()[1:] == before


@pytest.mark.parametrize("bounds", ["n, yes", "million, yes"])
def test_a_million_iterations_take_no_memory(bounds):
    loaded = fw.load(loop("d = Identity(c)  t = Add(s, half)", bounds, "million = Constant<value_int=1000000>()"))
    tracemalloc.start()
    try:
        (y,) = loaded.run(None, {"n": np.array(10**6), "x": np.zeros((3, 8), "f")})
        assert tracemalloc.get_traced_memory()[1] < 7_000_000 and (y == 500_000).all()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "proto",
    [
        loop(LOOK_UP),
        loop(LOOK_UP, "endless, yes"),
        for_each_row(LOOK_UP),
        loop_with_rows(LOOK_UP.replace("Identity(c)", "Less(i, n)") + "  r = Sin(t)"),
        loop("d = Identity(c)  t = " + INNER.format("n", "d2 = Identity(c2)  r = Gather(table, j)  t2 = Add(s2, r)")),
        loop(f"d = Identity(c)  p = Less(i, n)  t = {branches('r = Gather(table, i)  u = Add(s, r)', 'v = Neg(s)')}"),
    ],
)
def test_the_first_bad_index_is_reported(proto):
    with pytest.raises(fw.InputError, match=r"the index 5 for the Gather node .* must be from -5 to 4"):
        fw.load(proto).run(None, *counts(9, rows=9))


def test_no_loop_starts_after_a_bad_index():
    forever = INNER.format("endless", "d2 = Identity(c2)  a = Add(s2, r)  t2 = MatMul(a, w)")
    proto = loop(f"d = Identity(c)  r = Gather(table, n)  t = {forever}", "two, yes")
    with pytest.raises(fw.InputError, match="the index 7"):
        fw.load(proto).run(None, *counts(7))


@pytest.mark.parametrize(
    ("proto", "spared", "struck"),
    [
        (loop("d = Identity(c)  t = Add(s, table)"), *counts(0, 2)),
        (choice("p = Less(n, two)", "u = Add(x, table)"), *counts(2, 0)),
    ],
)
def test_a_body_that_makes_no_sense_is_an_error_only_if_it_runs(proto, spared, struck):
    loaded = fw.load(proto)
    for _ in range(2):
        assert_close(loaded.run(None, spared), run(proto, spared))
        with pytest.raises(fw.InputError, match=r"^the Add node '.' cannot run: the shapes \[3, 8\] and \[5, 8\]"):
            loaded.run(None, struck)


def test_a_branch_that_is_not_taken_is_given_no_memory():
    vast = "wide = Constant<value_ints=[1000000,1000000,1,1]>()  e = Expand(x, wide)  f = CumSum(e, zero)"
    then = vast + "  u = ReduceMax<keepdims=0>(f, outer)"
    steps_of(choice("outer = Constant<value_ints=[0,1]>()  p = Less(n, two)", then), counts(5))


def test_a_scan_of_inputs_that_differ_in_length_is_an_error():
    with pytest.raises(fw.InputError, match="the Scan node"):
        fw.load(scan()).run(None, sequences(4)[0] | {"z": normal(2, 3, 8)})


def test_a_library_call_between_jumps_is_made_in_each_iteration(monkeypatch):
    """No standard op is such a call on the CPU, but a plan may have one anywhere."""

    def as_call(self, s, x):
        return Tensor(Node(Result(0), Node(LibraryCall("sin", lambda x: [np.sin(x)], (x.node.type,)), x.node)))

    monkeypatch.setitem(OPERATORS, "Sin", type("Sin", (OPERATORS["Sin"],), {"lower": as_call}))
    steps_of(proto := loop("d = Identity(c)  a = Add(s, x)  t = Sin(a)"), counts(3, 0, 1))
    assert fw.load(proto).explain(*counts(3)).calls


def test_a_long_loop_hears_an_interruption(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    loaded = fw.load(loop(STEP))
    loaded.run(None, *counts(2))
    threading.Timer(0.05, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        loaded.run(None, *counts(ENDLESS))


def test_threads_share_a_loop():
    loaded, all_feeds = fw.load(proto := loop(STEP)), counts(*range(300, 316))
    with ThreadPoolExecutor(4) as pool:
        for got, feeds in zip(pool.map(lambda x: loaded.run(None, x), all_feeds), all_feeds, strict=True):
            assert_close(got, run(proto, feeds))


@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("name", ["no limit", "counter as a bound", "scan backwards", "if in a loop", "paged"])
def test_the_disk_cache_serves_them(name):
    proto, all_feeds = NATIVE.get(name, PAGED)
    for is_cached in False, True:
        loaded = fw.load(proto)
        for feeds in all_feeds:
            assert_close(loaded.run(None, feeds), run(proto, feeds))
        assert is_cached == (not loaded.cache_info().traces)


def test_reports_name_the_nodes_of_a_body():
    proto, (feeds, *_) = NATIVE["if in a loop"]
    loaded, profiler = fw.load(proto), Profiler()
    report = loaded.explain(feeds)
    assert not report.calls and {"Sub", "MatMul", "ReduceSum"} <= {op for each in report.kernels for op in each.ops}
    assert "ReduceSum" in report._repr_html_()
    assert_close(run_watched(loaded, profiler, feeds), run(proto, feeds))
    profiler.end_run()
    assert sum(each.calls for each in profiler.costs() if {"Sub", "MatMul"} & {*each.work.ops}) >= feeds["n"]
