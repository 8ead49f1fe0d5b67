"""Race fusewright on a GPU against CuPy, `cupy.fuse`, and whichever of JAX and torch.compile are installed.

Each contestant has a process of its own and its arrays on the card. They compile side by side and are timed in turn.
Prints a Markdown table, with each program's share of the bandwidth of a plain copy. That counts only the bytes which
the program cannot avoid moving. Why a contestant could not run a program is told on standard error.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import importlib.util
import math
import os
import statistics
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

from all_programs import PROGRAMS
from workers import Worker
from workloads import agree, listed, with_module

PACKAGES = {"cupy": "cupy", "cupy.fuse": "cupy", "jax": "jax", "torch": "torch", "fusewright": "cupy"}
COMPILERS = ("cupy.fuse", "jax", "torch")
ROUNDS, ROUND_SECONDS, SAMPLES = 3, 0.02, 100_003

entered = {}  # in a contestant's process, the call that is being timed


def make_call(contestant, program, arguments):
    """A call that gives its results without waiting. Products are in full float32 for everyone."""
    import cupy

    if contestant == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        function = jax.jit(with_module(program.pure or program.function, jax.numpy))
        arguments = [jax.numpy.from_dlpack(each, copy=True) for each in arguments]
    elif contestant == "torch":
        import torch

        torch.set_default_device("cuda")
        function = torch.compile(torch.compiler.wrap_numpy(program.function), fullgraph=True)
        arguments = list(map(torch.from_dlpack, arguments))
    else:
        import fusewright

        function = with_module(program.function, cupy)
        if contestant != "cupy":
            function = cupy.fuse(function) if contestant == "cupy.fuse" else fusewright.jit(function, strict=True)
    return lambda: function(*arguments)


def arguments_of(program, scale):
    import cupy

    return program.arguments(cupy.random.default_rng(0), scale)


def wait(contestant, made):
    import cupy

    if contestant == "jax":
        importlib.import_module("jax").block_until_ready(made)
    cupy.cuda.get_current_stream().synchronize()


def enter(contestant, name, scale):
    """Samples of the first call's results, or a dash if the contestant cannot take the program."""
    import cupy

    warnings.simplefilter("ignore")
    arguments = arguments_of(PROGRAMS[name], scale)
    try:
        entered[contestant] = make_call(contestant, PROGRAMS[name], arguments)
        wait(contestant, made := entered[contestant]())
    except Exception as error:
        if contestant not in COMPILERS:
            raise
        print(f"{contestant} cannot take {name}: {error!r:.300}", file=sys.stderr, flush=True)
        return "-"
    arrays = (x if isinstance(x, cupy.ndarray) else cupy.from_dlpack(x) for x in listed(made) or arguments)
    return [each.ravel()[:: each.size // SAMPLES | 1].get() for each in arrays]


def seconds_per_call(contestant):
    """The calls of a round follow one another without waiting, as they would in a program."""

    def one_round(calls):
        start = time.perf_counter()
        for _ in range(calls):
            made = entered[contestant]()
        wait(contestant, made)
        return (time.perf_counter() - start) / calls

    one_round(2)  # the pool must hold two sets of results
    calls = 2 + int(ROUND_SECONDS / one_round(2))
    return min(one_round(calls) for _ in range(ROUNDS))


def leave(contestant):
    """Give the card's memory back."""
    import cupy

    entered.pop(contestant, None)
    if contestant == "torch":
        importlib.import_module("torch").cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


def copy_bandwidth(byte_count):
    """Bytes read and written in a second."""
    import cupy

    source, target = (cupy.random.default_rng(0).random(byte_count // 8) for _ in range(2))
    entered["cupy"] = lambda: cupy.copyto(target, source)
    return 2 * source.nbytes / seconds_per_call("cupy")


def least_bytes(name, scale):
    """Each argument is read once, and each result or changed argument is written once."""
    import cupy

    arguments, before = (arguments_of(PROGRAMS[name], scale) for _ in range(2))
    results = listed(with_module(PROGRAMS[name].function, cupy)(*arguments))
    changed = [new for new, old in zip(arguments, before, strict=True) if bool((new != old).any())]
    return sum(each.nbytes for each in (*arguments, *results, *changed))


def race(workers, name, scale, limit):
    """Seconds for each contestant, or why there are none. Plain CuPy's answers are the right ones."""

    def entry(contestant):
        try:
            return workers[contestant].run(
                enter, contestant, name, scale, limit=limit if contestant in COMPILERS else None
            )
        except TimeoutError:
            return "timed out"

    def outcome(contestant, found):
        if isinstance(found, str):
            return found
        is_right = all(map(agree, found, samples["cupy"]))
        return workers[contestant].run(seconds_per_call, contestant) if is_right else "wrong"

    with ThreadPoolExecutor(len(workers)) as threads:
        samples = dict(zip(workers, threads.map(entry, workers), strict=True))
    times = {contestant: outcome(contestant, found) for contestant, found in samples.items()}
    for contestant, worker in workers.items():
        worker.run(leave, contestant)
    return times


def report_race(workers, name, options, bandwidth):
    """Prints the program's row, and gives our speed over the fastest other's. None if we were wrong."""
    byte_count = workers["cupy"].run(least_bytes, name, options.scale)
    times = race(workers, name, options.scale, options.limit)
    cells = " | ".join(each if isinstance(each, str) else f"{1e3 * each:.3g}" for each in times.values())
    ours = times.pop("fusewright")
    if isinstance(ours, str):
        print(f"| `{name}` | {cells} | | |", flush=True)
        return None
    ratio = min(each for each in times.values() if not isinstance(each, str)) / ours
    print(f"| `{name}` | {cells} | {ratio:.2f}x | {byte_count / ours / bandwidth:.0%} |", flush=True)
    return ratio


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help="default: all")
    parser.add_argument("--scale", type=float, default=32, help="times the CPU's sizes; 32 takes up to 40 GB")
    parser.add_argument("--limit", type=float, default=120, help="seconds that a peer may take to compile")
    parser.add_argument("--budget", type=float, default=math.inf, help="seconds after which no program is begun")
    parser.add_argument("--contestants", default=",".join(x for x in PACKAGES if importlib.util.find_spec(PACKAGES[x])))
    options = parser.parse_args(arguments)
    options.contestants = options.contestants.split(",")
    if not {"cupy", "fusewright"} <= set(options.contestants):
        parser.error("CuPy is needed: install fusewright with its extra `cuda`")
    return options


def main(arguments=None, new_worker=Worker):
    options, start = parse_options(arguments), time.monotonic()
    workers, names, ratios = {each: new_worker() for each in options.contestants}, options.programs or PROGRAMS, {}
    bandwidth = workers["cupy"].run(copy_bandwidth, int(options.scale * 2**25))
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Times are in milliseconds.\n")
    print(f"| Program | {' | '.join(workers)} | Over the fastest other | Share of a copy's bandwidth |")
    print("|---" + "|--:" * (len(workers) + 2) + "|")
    for name in names:
        if time.monotonic() - start >= options.budget:
            break
        try:
            ratios[name] = report_race(workers, name, options, bandwidth)
        except Exception:
            ratios[name] = None
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            close(workers)  # a fault on the GPU spoils all later work in its process
    close(workers)
    if measured := list(filter(None, ratios.values())):
        print(f"\nGeometric mean {statistics.geometric_mean(measured):.2f}x over {len(measured)} programs.")
    if not_begun := [name for name in names if name not in ratios]:
        print(f"\nThere was no time for {', '.join(not_begun)}.")
    if failed := [name for name, ratio in ratios.items() if ratio is None]:
        raise SystemExit(f"wrong or failed: {', '.join(failed)}")


def close(workers):
    """One that is used again starts a new process."""
    for worker in workers.values():
        worker.close()


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    main()
