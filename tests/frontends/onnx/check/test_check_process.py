"""ONNX Runtime's crash does not reach the caller, and the caller's death leaves no process and no file behind."""

import os
import signal
import subprocess
import sys
import time

import onnx
import psutil
import pytest
from onnx_oracle import parse, runtime

from fusewright.frontends.onnx import job
from fusewright.frontends.onnx.check import runners

ENDLESS = parse(
    """g (float[1] x) => (float[1] y) { y = Loop(most, yes, x) <
        body = step (int64 i, bool more, float[1] a) => (bool again, float[1] b) { again = Identity(more) b = Sin(a) }
    > }""",
    most=2**62,
    yes=True,
)
ON_POSIX = pytest.mark.skipif(os.name != "posix", reason="it sends signals")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("temporary")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError("it did not happen")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_other_sizes_are_tried_after_a_crash(monkeypatch):
    """The first run meets a child that is dead."""
    runtime()
    exchange, runs = runners._exchange, []

    def exchange_after_a_kill(child, request):
        if request[2] is not None:
            runs.append(request[2]["x"].shape)
            if len(runs) == 1:
                for each in [*psutil.Process(child.pid).children(), child]:  # on Windows, a launcher stands between
                    each.kill()
                child.wait()
        return exchange(child, request)

    monkeypatch.setattr(runners, "_exchange", exchange_after_a_kill)
    found = job.run(parse("g (float[N,T] x) => (float[N,T] y) { y = Sin(x) }"), job.OptimizeOptions()).verdict
    assert (found.status, len(found.shapes)) == ("checked", 2)
    assert {"x": runs[0]} not in found.shapes


def test_a_script_without_a_guard_outlives_a_division_by_zero(tmp_path):
    """At the first size the slice is empty, and some versions of ONNX Runtime die of that."""
    runtime()
    text = """g (float[N,T] x) => (float[?,?] y) {
        tail = Slice(x, start, end, axis)  y = Einsum<equation="ij,kj->ik">(tail, tail)
    }"""
    onnx.save(parse(text, start=[15], end=[10**6], axis=[1]), "in.onnx")
    (tmp_path / "script.py").write_text("import fusewright\nprint('once')\nfusewright.optimize('in.onnx')\n")
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "once\n", "")
    assert (sorted(os.listdir()), os.listdir("temporary")) == (["in.onnx", "script.py", "temporary"], [])


def test_large_weights_reach_the_child():
    """The result has one weight of the original's, and one of its own."""
    runtime()
    text = "g (float[N,99] x) => (float[N,99] y) { t = Transpose(u)  a = MatMul(x, t)  b = Sin(a)  y = MatMul(b, w) }"
    found = job.run(parse(text, u=(99, 99), w=(99, 99)), job.OptimizeOptions()).verdict
    assert found.detail == "the outputs agree under ONNX Runtime"


def test_a_frozen_application_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    found = job.run(parse("g (float[N] x) => (float[N] y) { y = Sin(x) }"), job.OptimizeOptions()).verdict
    assert found.detail == "the outputs agree under fusewright's interpreter"


@ON_POSIX
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_during_the_check(tmp_path, name):
    runtime()
    onnx.save(ENDLESS, "in.onnx")
    command = [sys.executable, "-m", "fusewright", "optimize", "in.onnx", "out.onnx"]
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("temporary/*/*.onnx")))
            helpers = psutil.Process(process.pid).children()
        finally:
            os.killpg(process.pid, getattr(signal, name))
    assert len(helpers) == 2 and process.returncode in (130, -signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, helpers)))
    assert (sorted(os.listdir()), os.listdir("temporary")) == (["in.onnx", "temporary"], [])


@pytest.mark.parametrize("setup", ["pass", "vars(os).pop('O_TMPFILE', None)"], ids=["as it is", "with named files"])
def test_a_kill_while_writing(tmp_path, setup):
    onnx.save(parse("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=(64, 64)), "in.onnx")
    (tmp_path / "out.onnx").write_bytes(b"what was there")
    kill = "os.killpg(0, 9)" if os.name == "posix" else "os.kill(os.getpid(), 9)"
    code = f"""import os, fusewright.cli, fusewright.frontends.onnx.job
{setup}; os.fsync = lambda file: {kill}
fusewright.cli.main("optimize in.onnx out.onnx --no-check --save-as-external-data".split())"""
    assert abs(subprocess.run([sys.executable, "-c", code], start_new_session=True).returncode) == 9
    wait_until(lambda: sorted(os.listdir()) == ["in.onnx", "out.onnx", "temporary"])
    assert (tmp_path / "out.onnx").read_bytes() == b"what was there"
