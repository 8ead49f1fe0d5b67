"""The first call of a process, with the disk cache off, empty and filled. Run nothing else meanwhile.

Given pairs of a model and an .npz of its inputs, it times those instead: loading and one run, beside ONNX Runtime.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import importlib
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import programs

import fusewright as fw

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NAMES, ROUNDS, MODEL_ROUNDS = ["residual", "softmax", "black_scholes"], 5, 3
MEGABYTES = {"Off": "0", "Empty": "1024", "Filled": "1024"}  # in this order, on one folder
LATE_IMPORTS = [
    "fusewright.frontends.onnx.api",
    "fusewright.onnxruntime.session",
    "fusewright.frontends.onnx.session.building",
]


def first_call(name):
    program = next(each for each in programs.PROGRAMS if each.name == name)
    jitted, arguments = fw.jit(program.function), program.arguments(np.random.default_rng(0))
    start = time.perf_counter()
    jitted(*arguments)
    return time.perf_counter() - start


def first_result(path, inputs, is_ours=True):
    """Imports aside, those too that `load` would make."""
    modules = [importlib.import_module(name) for name in (LATE_IMPORTS if is_ours else ["onnxruntime"])]
    if not is_ours:
        modules[0].set_default_logger_severity(3)
    feeds, start = dict(np.load(inputs)), time.perf_counter()
    session = fw.load(path) if is_ours else modules[0].InferenceSession(path)
    session.run(None, feeds)
    return time.perf_counter() - start


def in_new_process(measure, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def with_each_cache(measure, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in MEGABYTES.values():
            os.environ.update(FUSEWRIGHT_CACHE_DIR=folder, FUSEWRIGHT_CACHE_MB=megabytes)
            yield in_new_process(measure, *arguments)


def time_programs():
    print(f"| Program | {' | '.join(MEGABYTES)} |\n|---{'|--:' * len(MEGABYTES)}|")
    for name in NAMES:
        medians = np.median([list(with_each_cache(first_call, name)) for _ in range(ROUNDS)], axis=0)
        print(f"| `{name}` | {' | '.join(f'{1e3 * each:.0f} ms' for each in medians)} |", flush=True)


def time_models(pairs, rounds):
    def one_round(*files):
        *ours, theirs = *with_each_cache(first_result, *files), in_new_process(first_result, *files, False)
        return *ours, theirs, ours[-1] / theirs

    def print_row(name, rows):
        *seconds, ratio = medians = np.median(rows, axis=0)
        print(f"| {name} | {' | '.join(f'{each:.2f} s' for each in seconds)} | {ratio:.2f}x |", flush=True)
        return medians

    print(f"| Inputs | {' | '.join(MEGABYTES)} | ONNX Runtime | Filled, over that |\n|---{'|--:' * 5}|")
    rows = [print_row(f"`{Path(x).stem}`", [one_round(path, x) for _ in range(rounds)]) for path, x in pairs]
    print_row("Median", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="MODEL INPUTS")
    parser.add_argument("--rounds", type=int, default=MODEL_ROUNDS, help="for each model")
    given = parser.parse_args()
    if len(given.files) % 2:
        parser.error("it needs inputs for each model")
    if given.files:
        time_models(zip(given.files[::2], given.files[1::2], strict=True), given.rounds)
    else:
        time_programs()


if __name__ == "__main__":
    main()
