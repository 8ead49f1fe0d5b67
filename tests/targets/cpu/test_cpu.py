"""The back end: tails and strides at every width, other targets, threads and very large arrays."""

import functools
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import against_a_guard_page, agrees, assert_same, check, normal
from processes import run_python

import fusewright as fw
from fusewright.support.locks import COMPILING
from fusewright.support.threads import thread_count
from fusewright.targets.cpu.codegen import machine, processors
from fusewright.targets.cpu.codegen.llvm import Module
from fusewright.targets.cpu.codegen.stage import write_stage
from fusewright.targets.cpu.runtime import binder
from fusewright.targets.cpu.runtime.allocator import KEPT_BYTES, MOST_KEPT_BYTES
from fusewright.targets.cpu.runtime.entry import runtime, runtime_text


@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "float64"])
def test_no_tail_reads_past_its_array(dtype, each_width):
    jitted = fw.jit(lambda x, p: (x * x, x[::-1] * 2, x[::2] + 1, x.max(), p.max(1), p * p[0], p.max(0)))
    for length in [3, 13, *range(17, 84), 255, 257]:
        for at_end in (True, False):
            points = np.arange(3 * length).reshape(length, 3) % 5
            agrees(jitted, *(against_a_guard_page(each.astype(dtype), at_end) for each in (points[:, 0], points)))


def test_any_strides(each_width):
    record = np.zeros((20, 30), [("tag", "u1"), ("value", "f8")])
    record["value"] = base = normal(20, 30)
    windows = np.lib.stride_tricks.sliding_window_view(normal(49), 30)
    jitted = fw.jit(lambda a, b: (a * 1.5 - b, a.max(0), a.argmin(1)))
    for a in (normal(30, 20).T, normal(40, 90)[::-2, ::3], base[::-1, ::-1], record["value"], windows):
        agrees(jitted, a, base)


def test_loops_follow_the_strides():
    (kernel,) = fw.jit(lambda x: x + 1).explain(normal(30, 40, 50).transpose(1, 2, 0)).kernels
    assert kernel.loops.count("for ") == 1


def everything(x, flags):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True), np.sin(x).argmax(0), (flags // 3).sum(), x.astype("f2")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (processors.NEON, ["fmla", ".4s"]),
        (processors.AVX512, ["zmm", "{%k"]),
        (processors.AVX2, ["ymm"]),
        (processors.SSE, ["mulps"]),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_vector_code_is_generated_for_each_target(other, expected):
    jitted = fw.jit(everything)
    jitted(normal(50, 60, dtype=np.float32), np.arange(99, dtype=np.int8))
    ((planned,),) = jitted._dispatcher.workspace.compiler._plans.values()
    module = Module(other)
    for number, stage in enumerate(planned.plan.stages):
        module.definitions[f"stage{number}"] = write_stage(module, stage)[0].text(f"stage{number}")
    text = module.text()
    assembly = machine.assembly(text, other)
    assert all(word in assembly for word in expected)
    elf_machine = int.from_bytes(machine.object_code(runtime_text(other), other)[18:20], "little")
    assert elf_machine == (62 if other.is_x86 else 183)


def test_the_same_bits_at_any_thread_count():
    source = """
import hashlib
x = np.random.default_rng(0).standard_normal((3001, 333)).astype("f4")
f = fw.jit(lambda x: (x.sum(), x.std(0), np.exp(x).sum(1), np.sin(x), np.abs(x[:, :1] - x[:, 0]).mean(0)))
print({hashlib.sha256(b"".join(each.tobytes() for each in f(x))).hexdigest() for _ in range(20)})
"""
    printed = {run_python(source, FUSEWRIGHT_NUM_THREADS=count) for count in ("1", "2", "7")}
    assert len(printed) == 1 and "," not in printed.pop()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_the_work_then_sleep_and_come_back_after_a_fork():
    source = """
def threads(): return len(os.listdir("/proc/self/task"))
f, x = fw.jit(lambda x: np.sin(x).sum()), np.ones(4_000_000)
before = threads()
want = f(x)
assert threads() == before + 2
total, own = time.process_time(), time.thread_time()
for _ in range(30): f(x)
assert time.process_time() - total > 1.1 * (time.thread_time() - own)
time.sleep(0.2)
total = time.process_time()
time.sleep(0.5)
assert time.process_time() - total < 0.05
if (child := os.fork()) == 0:
    os._exit(0 if f(x) == want and threads() == 3 else 1)
assert os.waitpid(child, 0)[1] == 0
print("done")
"""
    assert run_python(source, FUSEWRIGHT_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1") == "done\n"


def test_calls_from_many_threads():
    def function(x):
        return np.floor(x * 3) / abs(x).max(-1, keepdims=True)

    jitted, inputs = fw.jit(function), [normal(300 + seed % 5, 400, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(jitted, inputs), strict=True):
            assert_same(result, function(x))


def test_python_runs_while_a_kernel_does():
    jitted, x = fw.jit(lambda x: np.sin(x[:, None] * x).sum()), normal(8000)
    jitted(x)
    interval, ticks = sys.getswitchinterval(), 0
    sys.setswitchinterval(1000)  # so that only a release of the GIL lets this thread go on
    try:
        (caller := threading.Thread(target=jitted, args=(x,))).start()
        while caller.is_alive():
            ticks += 1
            time.sleep(0)
    finally:
        sys.setswitchinterval(interval)
    assert ticks > 3


def test_more_than_two_to_the_31_elements():
    flags = np.zeros(2**31 + 70, np.uint8)
    flags[-3] = 5
    shifted, place, count = fw.jit(lambda x: (x + 1, x.argmax(), (x == 0).sum()))(flags)
    assert (place, count, shifted[0], shifted[-4:].tolist()) == (2**31 + 67, 2**31 + 69, 1, [1, 6, 1, 1])


def test_a_result_too_large_for_memory():
    with pytest.raises(MemoryError):
        fw.jit(lambda x: x[:, None] + x)(np.broadcast_to(1.0, 20_000_000))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
    ],
)
def test_the_pool_is_sized_from_affinity_and_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(tmp_path) == expected


@pytest.mark.parametrize("setting", ["0", "many", "-1", "99999"])
def test_a_bad_thread_count_is_named(setting, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_NUM_THREADS", setting)
    with pytest.raises(fw.Error, match=setting):
        thread_count()


def test_a_column_reduction_that_keeps_a_row_for_each_chunk():
    check(lambda a, b: (a < 3 / b).max(0), normal(131, 33, 17), normal(131, 1, 17))


def test_large_results_are_ordinary_arrays_whose_memory_is_reused_once_dropped():
    jitted, x = fw.jit(lambda x: x + 1), np.arange(100_000.0)
    first, second = jitted(x), jitted(2 * x)
    assert first.flags.owndata and first.base is None and not np.shares_memory(first, second)
    address = first.ctypes.data
    del first
    third = jitted(3 * x)
    assert third.ctypes.data == address
    third.resize(200_000, refcheck=False)
    assert_same((second, third), (2 * x + 1, np.concatenate([3 * x + 1, 0 * x])))


def test_kept_memory_is_bounded():
    jitted = fw.jit(lambda x: x + 1)
    for megabytes in (100, 90, 80, 300, 70, 60):
        assert jitted(np.broadcast_to(np.uint8(1), megabytes << 20))[-1] == 2
        assert 0 < runtime()._allocator._words[KEPT_BYTES] <= MOST_KEPT_BYTES


def test_rows_are_allocated_for_tasks_and_not_for_every_thread():
    source = """
import tracemalloc
f, x = fw.jit(lambda x: (e := np.exp(x)) / e.sum(1, keepdims=True)), np.zeros((2, 1_000_000))
f(x)
tracemalloc.start()
assert all((f(x) == 1e-6).all() for _ in range(20))
print(tracemalloc.get_traced_memory()[1] // x.nbytes)
"""
    assert run_python(source, FUSEWRIGHT_NUM_THREADS="32") == "2\n"


def test_a_call_at_a_new_size_does_not_wait_for_another_threads_compiling():
    jitted = check(lambda x: x + 1, normal(20))
    with COMPILING, ThreadPoolExecutor(1) as pool:
        assert pool.submit(jitted, np.zeros(30)).result(timeout=60).sum() == 30


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_compile_after_a_fork_in_the_middle_of_compiling():
    source = """
import signal, threading
def compile_many():
    for power in range(5, 25): fw.jit(lambda x: np.sin(x) ** power)(np.ones(20))
(thread := threading.Thread(target=compile_many)).start()
while thread.is_alive():
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(int(fw.jit(lambda x: x - 1)(np.ones(20)).sum()))
    assert os.waitpid(child, 0)[1] == 0
print("done")
"""
    assert run_python(source) == "done\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_compile_after_a_fork_in_the_middle_of_the_first_import():
    source = """
import signal, sys, threading
is_importing = threading.Event()
class Slow:
    def find_spec(self, name, *where):
        if name == "fusewright.frontends.python.jitted":
            is_importing.set()
            time.sleep(0.3)
sys.meta_path.insert(0, Slow())
threading.Thread(target=lambda: fw.jit).start()
is_importing.wait()
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(int(fw.jit(lambda x: x + 1)(np.ones(20)).sum()))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert run_python(source) == "40\n"


@fw.jit
def doubled(x):
    return 2 * x


def test_pickling():
    assert doubled(np.ones(1)) == 2 and pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(fw.jit(normal, fastmath=True))).__wrapped__ is normal


@pytest.mark.parametrize("threads", [2, 3, 4])
@pytest.mark.parametrize("extents", [(5, 33), (33, 6), (1, 17, 40), (3, 3, 44)])
def test_threads_get_equal_shares_of_an_awkward_grid(extents, threads):
    pieces, tasks = binder.cut(extents, 8 * threads, threads)
    lengths = [np.diff(np.arange(count + 1) * extent // count) for count, extent in zip(pieces, extents, strict=True)]
    boxes = functools.reduce(np.multiply.outer, lengths).ravel()
    assert len(boxes) == tasks and boxes.min() > 0
    assert max(share.sum() for share in np.array_split(boxes, threads)) <= 1.1 * boxes.sum() / threads


def test_eight_lines_are_transposed_in_registers_that_hold_sixteen():
    jitted = check(lambda x: x.transpose(0, 2, 1).copy(), normal(3, 8, 50, dtype=np.float32))
    ((planned,),) = jitted._dispatcher.workspace.compiler._plans.values()
    (stage,) = planned.plan.stages
    assert "extractelement" not in write_stage(Module(processors.AVX512), stage)[0].text("stage")
