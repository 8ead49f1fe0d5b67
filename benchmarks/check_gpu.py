"""Run the CUDA tests and a race on this machine's GPU, in under ten minutes and with no network.

Each step has a time limit, and writes to files as it goes, so one that hangs or crashes costs only itself. The folder
gets each step's output and a summary. The exit status is 0 if every step passed.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("cuda", "cupy", "llvmlite", "numpy", "nvidia", "onnx", "psutil", "pytest", "torch", "triton")


class Step(NamedTuple):
    output: str
    """The name of the file for its standard output. Its standard error goes to a `.log` beside that."""
    seconds: float
    arguments: list[str]  # for Python
    is_needed_by_the_rest: bool = False


def steps(folder, scale):
    tests = [
        "-m",
        "pytest",
        "tests/targets/cuda",
        "-vv",
        "-ra",
        "--tb=short",
        "-n",
        "auto",
        f"--junitxml={folder}/tests.xml",
    ]
    # The last program to be begun may use the whole limit, and must still be timed.
    race = ["benchmarks/race_gpu.py", f"--scale={scale}", "--limit=60", "--budget=250"]
    return [
        Step("machine.txt", 30, ["benchmarks/check_gpu.py", "--describe"], is_needed_by_the_rest=True),
        Step("tests.txt", 210, tests),
        Step("race.md", 330, [*race, "--contestants=cupy,cupy.fuse,torch,fusewright"]),
    ]


def describe():
    """Raises if there is no GPU. The tests would pass without one, on their emulator."""
    print(platform.platform(), f"with {os.cpu_count()} processors, Python", sys.version)
    for name, version in sorted({(each.name, each.version) for each in importlib.metadata.distributions()}):
        if name.startswith(PACKAGES):
            print(name, version)
    import cupy

    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    print(f"{card['name'].decode()}, sm_{card['major']}{card['minor']}, {card['totalGlobalMem'] / 2**30:.0f} GiB")
    print("driver for CUDA", cupy.cuda.runtime.driverGetVersion())


def run(step, folder):
    """Its outcome, in words. All the processes that it started are gone by then."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    output = folder / step.output
    with output.open("w") as out, output.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *step.arguments], cwd=ROOT, env=environment, stdout=out, stderr=log, process_group=0
        )
    try:
        status = process.wait(step.seconds)
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else "passed"


def run_all(steps, folder):
    """Whether they all passed."""
    outcomes = []
    with (folder / "summary.txt").open("w") as summary:
        for step in steps:
            start = time.monotonic()
            outcomes.append(run(step, folder))
            for file in (sys.stdout, summary):
                print(f"{step.output}: {outcomes[-1]} after {time.monotonic() - start:.0f} s", file=file, flush=True)
            if step.is_needed_by_the_rest and outcomes[-1] != "passed":
                print((folder / step.output).with_suffix(".log").read_text(), file=sys.stderr)
                break
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("gpu-results"), help="default: gpu-results")
    parser.add_argument("--scale", type=float, default=8, help="of the raced arrays, as in race_gpu.py; default: 8")
    parser.add_argument("--describe", action="store_true", help="only name the GPU and the packages")
    options = parser.parse_args()
    if options.describe:
        return describe()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    return 0 if run_all(steps(folder, options.scale), folder) else 1


if __name__ == "__main__":
    sys.exit(main())
