"""Race fusewright against NumPy and whichever of numexpr, Numba, JAX and torch.compile are installed.

Each contestant has a process of its own and they take turns, so that drift in the machine's speed hits all alike.
Prints a Markdown table. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import contextlib
import importlib.util
import inspect
import os
import statistics
import tempfile
import time
import types
import warnings

import floors
import numpy as np
from all_programs import LOOPS, PROGRAMS, SETS
from workers import Worker
from workloads import agree, listed, with_module

ROUNDS, ROUND_SECONDS, SETTLE_SECONDS = 3, 0.15, 0.15
PEERS = ["numexpr", "numba", "jax", "torch"]
CONTESTANTS = ["numpy", *PEERS, "fusewright"]

entered = {}  # in a contestant's process: the call that is being timed


def with_helpers(function, decorate):
    """Numba needs its decorator on every function that is called."""
    named = ((name, function.__globals__.get(name)) for name in function.__code__.co_names)
    helpers = {name: with_helpers(each, decorate) for name, each in named if inspect.isfunction(each)}
    return decorate(types.FunctionType(function.__code__, function.__globals__ | helpers))


def make_call(contestant, program, arguments):
    """Each peer gets its best ordinary setting: all cores unless the work is tiny, and JAX its own arrays."""
    module, function = importlib.import_module(contestant), program.function
    if contestant == "numexpr":
        scope = dict(zip(inspect.signature(function).parameters, arguments, strict=True))
        return lambda: module.evaluate(program.expression, scope)
    if contestant == "jax":
        module.config.update("jax_enable_x64", True)
        jitted = module.jit(with_module(program.pure or function, module.numpy))
        resident = module.block_until_ready([module.numpy.asarray(each) for each in arguments])
        return lambda: module.block_until_ready(jitted(*resident))
    if contestant == "numba" and program.name in LOOPS:  # they have no `prange`
        function = with_helpers(function, module.njit)
    elif contestant == "numba":
        function = module.njit(function, parallel=arguments[0].size > 1000)
    elif contestant == "torch":
        function = module.compile(function, fullgraph=True)
    elif contestant == "fusewright":
        function = module.jit(function)
    return lambda: function(*arguments)


def enter(contestant, name):
    """Seconds to the first result, or None if the contestant cannot take the program or gets it wrong."""
    warnings.simplefilter("ignore")
    program = (PROGRAMS | LOOPS)[name]
    ours, theirs = (program.arguments(np.random.default_rng(0)) for _ in range(2))
    try:
        entered["call"] = make_call(contestant, program, ours)
        start = time.perf_counter()
        got = entered["call"]()
    except Exception:
        if contestant == "fusewright":
            raise
        return None
    first = time.perf_counter() - start
    pairs = zip(listed(got) or ours, listed(program.function(*theirs)) or theirs, strict=False)
    return first if all(agree(np.asarray(got), want) for got, want in pairs) else None


def time_one_round():
    time.sleep(SETTLE_SECONDS)  # the previous contestant's threads may still be spinning
    call, samples, deadline, batch = entered["call"], [], time.perf_counter() + ROUND_SECONDS, 1
    while len(samples) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        samples.append((time.perf_counter() - start) / batch)
        batch = 100 if samples[-1] < 1e-4 else 1  # or the clock itself would count
    return statistics.median(samples)


def race(workers, name, limit):
    """Each finisher's best round, and the first result of each contestant that kept to the limit, in seconds."""
    first = {}
    for contestant, worker in workers.items():
        with contextlib.suppress(TimeoutError):
            first[contestant] = worker.run(enter, contestant, name, limit=limit if contestant in PEERS else None)
    best = {contestant: np.inf for contestant, seconds in first.items() if seconds is not None}
    for _ in range(ROUNDS):
        for contestant in best:
            best[contestant] = min(best[contestant], workers[contestant].run(time_one_round))
    return best, first


def cell(contestant, best, first):
    return f"{1e3 * best[contestant]:.3g}" if contestant in best else "-" if contestant in first else "timed out"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help="default: the sets `first` and `second`; or the set `loops`")
    parser.add_argument(
        "--limit", type=float, default=120, help="seconds that a peer has for its first result: 120, or 0 for no limit"
    )
    options = parser.parse_args()
    sets = SETS | {"loops": list(LOOPS)}
    names = [name for each in options.programs or SETS for name in sets.get(each, [each])]
    if unknown := [name for name in names if name not in PROGRAMS | LOOPS]:
        parser.error(f"there is no program {unknown[0]}; choose from {', '.join([*sets, *PROGRAMS, *LOOPS])}")
    if not options.limit >= 0:
        parser.error("the limit must be 0 or more")
    able = ["numpy", "numba", "fusewright"] if LOOPS.keys() >= set(names) else CONTESTANTS
    contestants = [each for each in able if importlib.util.find_spec(each)]
    workers = {each: Worker() for each in contestants}
    print(f"| Program | {' | '.join(contestants)} | Over the fastest other | Share of floor | First result |")
    print("|---" + "|--:" * (len(contestants) + 3) + "|")
    ratios, firsts, late = [], [], []
    for name in names:
        best, first = race(workers, name, options.limit or None)
        cells = [cell(each, best, first) for each in contestants]
        late += [f"{each} on `{name}`" for each in contestants if each not in first]
        ours = best.pop("fusewright")
        ratios.append(min(best.values()) / ours)
        firsts.append(first["fusewright"])
        share = floors.share_text(floors.floor_of_program(PROGRAMS[name]), ours) if name in PROGRAMS else "-"
        print(f"| `{name}` | {' | '.join(cells)} | {ratios[-1]:.2f}x | {share} | {firsts[-1]:.2f} s |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x; median first result {np.median(firsts):.2f} s.")
    if late:
        print(f"No first result in {options.limit:g} s, so left out of the ratios: {', '.join(late)}.")
    print(floors.machine_text())
    for worker in workers.values():
        worker.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:  # so that a first result includes compiling
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty, FUSEWRIGHT_CACHE_DIR=empty)
        main()
