"""What importing, calling, tracing, graph breaks and falling back cost, as a Markdown table. Run nothing else."""

import blas_defaults  # noqa: F401

# isort: split
import functools
import subprocess
import sys
import time
import timeit
import warnings

import numpy as np

import fusewright as fw

STEPS, TRACED_STEPS, OPERATIONS_PER_STEP, BREAKS = 5000, 500, 10, 200


def smooth(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def halve_while_large(x):
    while x.max() > 1:
        x = x * 0.5
        id(x)  # which keeps the loop out of a nest
    return x


def running_total(x):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


def double(x):
    return x * 2


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def best(function, *arguments):
    return min(timeit.repeat(functools.partial(function, *arguments), number=2000, repeat=15)) / 2000


def in_a_new_process(before, statement):
    program = f"import time; {before}; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(7))


def main():
    importing = in_a_new_process("import numpy", "import fusewright")
    first_use = in_a_new_process("import numpy, fusewright", "fusewright.jit")
    warnings.simplefilter("ignore", fw.FallbackWarning)
    stencil, grid = fw.jit(smooth), np.ones((64, 64))
    first = seconds(stencil, grid, STEPS)
    stencil, wide = fw.jit(smooth), np.ones((200, 200))
    seconds(stencil, wide, TRACED_STEPS - 1)
    retrace = seconds(stencil, wide, TRACED_STEPS) - seconds(stencil, wide, TRACED_STEPS)
    entry = best(fw.jit(running_total), np.zeros(300))
    branching, large = fw.jit(halve_while_large, strict=True), np.full(100, 2.0**BREAKS)
    per_break = min(seconds(branching, large) for _ in range(5)) / BREAKS
    small = best(fw.jit(double), np.ones(10))
    unsupported = np.ones(10, np.longdouble)
    fallback = best(fw.jit(double), unsupported) - best(double, unsupported)
    print("| What | Cost |\n|---|--:|")
    print(f"| `import fusewright`, after NumPy | {1e3 * importing:.1f} ms |")
    print(f"| The first use of `fw.jit`, which imports the compiler | {first_use:.2f} s |")
    print(f"| A call that doubles ten numbers, on the dispatch fast path | {1e6 * small:.2f} µs |")
    print(f"| First result of {STEPS:,} steps of a 64 x 64 stencil | {first:.2f} s |")
    per_operation = retrace / TRACED_STEPS / OPERATIONS_PER_STEP
    print(f"| Tracing, for each operation of a loop over large arrays | {1e6 * per_operation:.0f} µs |")
    print(f"| A call that is one nest of 300 turns | {1e6 * entry:.0f} µs |")
    print(f"| A graph break in a loop, with the segment before it | {1e6 * per_break:.1f} µs |")
    print(f"| A call of one argument that has fallen back, beyond the plain function | {1e6 * fallback:.1f} µs |")


if __name__ == "__main__":
    main()
