"""Matrix products in generated code and in NumPy's BLAS: the case for the rule in `ops/products.py`.

Prints a Markdown table of GFLOP/s. Both operands are arguments, so packing is counted, and both run under
`jit`. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import time
from unittest import mock

import numpy as np

import fusewright as fw
from fusewright.passes import decompose

SHAPES = [
    (1, 256, 256),
    (1, 1024, 1024),
    (1, 4096, 4096),
    (4, 1024, 1024),
    (16, 1024, 1024),
    (1024, 1024, 1),
    (1024, 1024, 4),
    (1024, 1024, 10),
    (200, 200, 200),
    (256, 784, 512),
    (1024, 1024, 1024),
    (2048, 4096, 2048),
    (100_000, 32, 32),
    (64, 100_000, 64),
]


def best_time(function, *arrays):
    time.sleep(0.2)  # for the other contestant's threads to stop spinning
    function(*arrays)
    times, end = [], time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        function(*arrays)
        times.append(time.perf_counter() - start)
    return min(times)


def forced(a, b, is_generated):
    strategy = "blas" if not is_generated else "sum" if 1 in (len(a), b.shape[1]) else "tiles"
    with mock.patch.object(decompose, "choose_strategy", return_value=strategy):
        return best_time(fw.jit(lambda a, b: a @ b), a, b)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32", "float64"])
    rng = np.random.default_rng(0)
    print("| Dtype | Rows x depth x columns | BLAS | Generated | Chosen |\n|---|---|--:|--:|---|")
    for dtype in parser.parse_args().dtypes:
        for rows, depth, columns in SHAPES:
            a, b = rng.random((rows, depth), dtype), rng.random((depth, columns), dtype)
            chosen = "BLAS" if fw.jit(lambda a, b: a @ b).explain(a, b).calls else "generated"
            seconds = (forced(a, b, is_generated) for is_generated in (False, True))
            blas, tile = (2e-9 * rows * depth * columns / each for each in seconds)
            print(f"| {dtype} | {rows:,} x {depth:,} x {columns:,} | {blas:.1f} | {tile:.1f} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
