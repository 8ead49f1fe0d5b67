"""How time and memory grow with ten times the nodes, for compiling, and with ten times the data, for running.

Each measurement has a process of its own, with the disk cache off. Prints Markdown tables. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import multiprocessing
import os
import resource
import sys
import time

import numpy as np
from onnx import helper, numpy_helper

import fusewright as fw

os.environ["FUSEWRIGHT_CACHE_MB"] = "0"

ROUNDS, WIDTH, MEGABYTES_PER_SAMPLE = 3, 32, 1280
UNARY = ["Tanh", "Abs", "Neg", "Sin"]


# Each graph is a list of steps (op, result, *operands), from "x" and constants to the last result.


def chain(count):
    """In no repeating order, so that it cannot become a loop."""
    ops = np.random.default_rng(0).choice(["Add", "Mul", "Sub", "Max", "Min"], count)
    return [(op, f"v{n}", f"v{n - 1}" if n else "x", "x") for n, op in enumerate(ops)]


def wide(count):
    """Many branches, each with a constant of its own, which are added up."""
    ops = np.random.default_rng(0).choice(["Add", "Mul", "Sub", "Max", "Min"], count // 3)
    steps = [(op, f"a{n}", "x", f"bias{n}") for n, op in enumerate(ops)]
    steps += [("Abs", f"b{n}", f"a{n}") for n in range(len(ops))]
    return steps + [("Add", f"c{n}", f"c{n - 1}" if n else "x", f"b{n}") for n in range(len(ops))]


def layers(count):
    steps, last = [], "x"
    for n, op in enumerate(np.random.default_rng(0).choice(UNARY, count // 5)):
        steps += [("MatMul", f"a{n}", last, f"weight{n}"), ("Add", f"b{n}", f"a{n}", f"bias{n}")]
        steps += [(op, f"c{n}", f"b{n}"), ("Add", f"d{n}", f"c{n}", last), ("Softmax", last := f"e{n}", f"d{n}")]
    return steps


def constants_of(steps):
    rng, names = np.random.default_rng(0), dict.fromkeys(name for step in steps for name in step[2:])
    shapes = {name: (WIDTH,) * (1 + name.startswith("weight")) for name in names if name.startswith(("bias", "weight"))}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def as_function(steps):
    spelled = {"Mul": "np.multiply", "Sub": "np.subtract", "Max": "np.maximum", "Min": "np.minimum"}
    spelled |= {"Neg": "np.negative", "Softmax": "softmax"}
    lines = [f"{to} = {spelled.get(op, 'np.' + op.lower())}({', '.join(operands)})" for op, to, *operands in steps]
    scope = {"np": np, "softmax": softmax, "__name__": __name__, **constants_of(steps)}
    exec("\n    ".join(["def f(x):", *lines, f"return {steps[-1][1]}"]), scope)
    return lambda x: fw.jit(scope["f"], strict=True)(x)


def as_model(steps):
    nodes = [helper.make_node(op, operands, [to]) for op, to, *operands in steps]
    x, y = ([helper.make_tensor_value_info(name, 1, ["rows", WIDTH])] for name in ("x", steps[-1][1]))
    weights = [numpy_helper.from_array(array, name) for name, array in constants_of(steps).items()]
    graph = helper.make_graph(nodes, "graph", x, y, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return lambda x: fw.load(model).run(None, {"x": x})


GRAPHS = {each.__name__: each for each in (chain, wide, layers)}
FRONT_ENDS = {"jit": as_function, "load": as_model}
PROGRAMS = {
    "elementwise": lambda x: 2 * x + x * x,
    "softmax": softmax,
    "column sums": lambda x: (x * x).sum(0),
    "stencil": lambda x: x[1:-1, 1:-1] - (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4,
    "transpose": lambda x: x.T.copy(),
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def compiling(front_end, graph, count):
    """The seconds to the first result, and by how much that raised the peak of memory."""
    x = np.ones((40, WIDTH), np.float32)
    FRONT_ENDS[front_end](chain(2))(x)  # imports, and the runtime
    first_result, before = FRONT_ENDS[front_end](GRAPHS[graph](count)), peak_megabytes()
    start = time.perf_counter()
    first_result(x)
    return time.perf_counter() - start, peak_megabytes() - before


def running(program, megabytes):
    """The seconds of a call, and the peak of memory with its argument and its result.

    A sample covers as much data at either size, since the best of short samples would escape more of the noise.
    """
    jitted = fw.jit(PROGRAMS[program])
    jitted(np.ones((100, 1000), np.float32))
    before, times = peak_megabytes(), []
    x = np.ones(((megabytes << 20) // 4000, 1000), np.float32)
    calls = max(1, MEGABYTES_PER_SAMPLE // megabytes)
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(calls):
            jitted(x)
        times.append((time.perf_counter() - start) / calls)
    return min(times), peak_megabytes() - before


def print_row(name, measure, arguments, size, rounds):
    """The two sizes take turns, since a shared machine's speed drifts. The round with the median ratio is shown."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pairs = [[pool.apply(measure, (*arguments, each)) for each in (size, 10 * size)] for _ in range(rounds)]
    (time_1, memory_1), (time_10, memory_10) = sorted(pairs, key=lambda pair: pair[1][0] / pair[0][0])[rounds // 2]
    times = f"{time_1:.3g} | {time_10:.3g} | {time_10 / time_1:.1f}x"
    print(f"| {name} | {times} | {memory_1:.0f} | {memory_10:.0f} | {memory_10 / max(memory_1, 1):.1f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=500, help="in the smaller graphs; 0 for none")
    parser.add_argument("--megabytes", type=int, default=128, help="of the smaller data, beyond the caches; 0 for none")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    columns = "Seconds | Tenfold | Ratio | MiB | Tenfold | Ratio |\n|---" + "|--:" * 6 + "|"
    if given.nodes:
        print(f"| Compiling {given.nodes:,} nodes | {columns}")
        for front_end in FRONT_ENDS:
            for graph in GRAPHS:
                print_row(f"`{front_end}`, {graph}", compiling, (front_end, graph), given.nodes, given.rounds)
    if given.megabytes:
        print(f"\n| Running on {given.megabytes:,} MiB | {columns}")
        for program in PROGRAMS:
            print_row(program, running, (program,), given.megabytes, given.rounds)


if __name__ == "__main__":
    main()
