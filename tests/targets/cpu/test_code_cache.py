"""Machine code on disk and in memory, and `fusewright cache`."""

import ctypes
import gc
import json
import os
import weakref
from dataclasses import replace

import llvmlite.binding
import numpy as np
import pytest
from oracle import agrees, normal
from processes import run_python

import fusewright as fw
from fusewright.cli import main
from fusewright.targets.cpu.codegen import code, machine, processors
from fusewright.targets.cpu.codegen.generator import CodeGenerator
from fusewright.targets.cpu.codegen.llvm import Module


def scaled(x):
    return x / x.max(-1, keepdims=True)


def compiles(function, *all_arguments):
    jitted = fw.jit(function)
    for arguments in all_arguments:
        agrees(jitted, *arguments)
    return jitted.cache_info().compiles


def test_a_second_process_never_runs_the_code_generator(cache_folder):
    """The function has a table, an outlined routine, a call to the C library, a tile and a reduction in stages."""
    source = """
import hashlib, llvmlite.binding
if os.environ["FORBIDDEN"]:
    del llvmlite.binding.TargetMachine.emit_object, llvmlite.binding.parse_assembly
f = fw.jit(lambda x: (np.sin(x * 1e22), np.fmod(x * 1e300, 3), np.tanh(x @ x.T), x.std()))
results = f(np.random.default_rng(0).standard_normal((90, 70)))
print(f.cache_info().compiles, hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest())
"""
    first = run_python(source, FORBIDDEN="", PYTHONHASHSEED="1").split()
    second = run_python(source, FORBIDDEN="yes", PYTHONHASHSEED="2", FUSEWRIGHT_NUM_THREADS="3").split()
    assert (first[0], second[0]) == ("1", "0") and first[1] == second[1]


def test_stages_are_found_in_whatever_order_they_are_met(cache_folder):
    def two_kernels(x, y):
        return x + 1, y * 3

    calls = [(normal(50), normal(40, dtype=dtype)) for dtype in (np.float32, np.float64)]
    assert compiles(two_kernels, *calls) == 2
    assert compiles(two_kernels, *reversed(calls)) == 0


def test_code_for_another_processor_is_not_used(cache_folder, monkeypatch):
    host = processors.host()
    assert compiles(lambda x: x + 1, [normal(50)]) == 1
    monkeypatch.setattr(processors, "host", lambda: replace(host, features=host.features.rpartition(",")[0]))
    assert compiles(lambda x: x + 1, [normal(50)]) == 1


def test_a_stage_is_known_by_the_routines_that_it_calls_and_no_others():
    def symbol(**routines):
        module = Module(processors.host())
        module.definitions |= {"outer.float64": "call @inner()", **routines}
        with machine.object_queue(module.target, helpers=0) as queue:
            return CodeGenerator(module, {}, queue).add("stage", "call @outer.float64()")

    assert symbol(inner="ret 1") == symbol(inner="ret 1", other="ret 3") != symbol(inner="ret 2")


@pytest.mark.parametrize("kind", ["module", "stage"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 40)], ids=["missing", "cut short"])
def test_damaged_or_missing_code_is_made_again(kind, damage, cache_folder):
    assert compiles(lambda x: x + 1, [normal(50)]) == 1
    for path in cache_folder.glob(f"{kind}.*"):
        damage(path)
    assert [compiles(lambda x: x + 1, [normal(50)]) for _ in range(2)] == [1, 0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_sixteen_processes_fill_it_at_once(cache_folder):
    source = """
def compiles(numbers):
    x = np.arange(50)
    functions = {number: fw.jit(eval(f"lambda x: x * {number}")) for number in numbers}
    assert all((f(x) == x * number).all() for number, f in functions.items())
    return sum(f.cache_info().compiles for f in functions.values())
fw.jit
children, (gate, opener) = [], os.pipe()
for number in range(16):
    if (child := os.fork()) == 0:
        os.read(gate, 1)
        compiles([3, 5, 100 + number])
        os._exit(0)
    children.append(child)
os.write(opener, bytes(16))
print({os.waitpid(child, 0)[1] for child in children}, compiles([3, 5, *range(100, 116)]), compiles([7]))
"""
    assert run_python(source) == "{0} 0 1\n"
    assert not list(cache_folder.glob("*.part"))


def test_the_command_shows_it_and_clears_it(cache_folder, capsys, monkeypatch):
    def said(*arguments, status=0):
        assert main(["cache", *arguments]) == status
        return "".join(capsys.readouterr())

    assert "0 B in 0 files" in said("info") and "0 files" in said("clear") and not cache_folder.exists()
    assert compiles(scaled, [normal(50, 60)]) == 1
    sizes = [each.stat().st_size for each in cache_folder.iterdir() if each.suffix != ".tally"]
    report = json.loads(said("info", "--json"))
    assert (report["folder"], report["files"], report["bytes"]) == (str(cache_folder), len(sizes), sum(sizes))
    assert f"{len(sizes)} files" in said("clear") and not os.listdir(cache_folder)
    assert compiles(scaled, [normal(50, 60)]) == 1
    if hasattr(os, "geteuid"):
        cache_folder.chmod(0o777)
        assert "may write to it" in said("info")
    monkeypatch.setenv("FUSEWRIGHT_CACHE_MB", "1GB")
    assert "'1GB'" in said("info", status=1)


def test_code_is_freed_with_its_function():
    jitted = fw.jit(scaled)
    jitted(normal(50, 60))
    (target,) = jitted._dispatcher.workspace.compiler._targets.values()
    (library,) = (weakref.ref(x) for x in {x for each in target._code._entries.values() for x in each.libraries})
    del target
    del jitted
    gc.collect()
    assert library() is None


class _HeapReport(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


@pytest.mark.skipif(os.name != "posix" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")
def test_the_linker_keeps_nothing_of_dropped_code_and_all_of_the_rest():
    heap = ctypes.CFUNCTYPE(_HeapReport)(("mallinfo2", ctypes.CDLL(None)))
    object_code = machine.object_code("define i32 @f() { ret i32 7 }", processors.host())
    kept, before = machine.Library(object_code, ["f"]), heap().in_use
    for _ in range(1000):
        machine.Library(object_code, ["f"])
    assert heap().in_use - before < 1_000_000 and ctypes.CFUNCTYPE(ctypes.c_int)(kept.address("f"))() == 7


def test_stages_that_differ_only_in_their_buffers_are_written_once(monkeypatch):
    written, write_stage = [], code.write_stage
    monkeypatch.setattr(code, "write_stage", lambda *given, **how: written.append(given) or write_stage(*given, **how))

    def layers(x):
        x = (x[::-1] * 2).cumsum(0)
        x = (x[::-1] * 3).cumsum(0)
        x = (x[::-1] * 3).cumsum(0)
        return (x[::-1] * 3).cumsum(0)

    agrees(jitted := fw.jit(layers), x := np.arange(1200).reshape(30, 40))
    assert len(written) == 3 and len(jitted.explain(x).kernels) == 4


def test_much_code_is_generated_on_several_threads(cache_folder, monkeypatch):
    def three_kernels(x, y, z):
        return np.sin(x), np.sin(y) + 1, z @ z.T

    monkeypatch.setattr("fusewright.targets.cpu.codegen.generator._TEXT_PER_MODULE", 1)
    monkeypatch.setattr(code, "allowed_here", lambda: 3)
    jitted, arguments = fw.jit(three_kernels), (normal(50), normal(60), normal(70, 80))
    for got, want in zip(jitted(*arguments), three_kernels(*arguments), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
    assert jitted.cache_info().compiles == 1 and len(list(cache_folder.glob("module.*"))) > 3


def test_threads_generate_the_same_code_outside_the_lock_of_llvmlite(monkeypatch):
    texts = [f"define i64 @f() {{\nret i64 {number}\n}}" for number in range(3)]
    expected = [machine.object_code(text, processors.host()) for text in texts]
    monkeypatch.delattr(llvmlite.binding.TargetMachine, "emit_object")
    with machine.object_queue(processors.host(), helpers=2) as queue:
        for text in texts:
            queue.add(text)
        assert queue.finish(None) == expected


def test_a_microkernel_is_compiled_once_and_outlives_the_function_that_it_was_compiled_for(cache_folder, monkeypatch):
    texts, object_code, x = [], machine.object_code, normal(70, 80)
    monkeypatch.setattr(
        machine, "object_code", lambda text, *rest, **options: texts.append(text) or object_code(text, *rest, **options)
    )
    monkeypatch.setattr(code, "allowed_here", lambda: 1)
    fw.jit(lambda x: x @ x.T + 1)(x)
    gc.collect()
    np.testing.assert_allclose(fw.jit(lambda x: np.tanh(x @ x.T))(x), np.tanh(x @ x.T), atol=1e-4)
    assert "define void @tile" in texts[-2] and "define void @tile" not in texts[-1]


def test_an_interrupted_compile_leaves_nothing_for_the_collector(monkeypatch):
    seen = []

    def interrupted(self, module):
        seen.append(module)
        raise KeyboardInterrupt

    monkeypatch.setattr(llvmlite.binding.TargetMachine, "emit_object", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fw.jit(lambda x: x + 1)(np.ones(3))
    assert seen[0].closed
