"""Plain Dask against `fw.jit`, on a local cluster whose workers cannot hold the array. Prints a Markdown table.

The array is read from a file, which is made in a temporary folder. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import functools
import logging
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import fusewright as fw

COLUMNS, CHUNK_BYTES = 1024, 32 << 20
CHUNK_ROWS = CHUNK_BYTES // (8 * COLUMNS)


def softmax_entropy(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    p = e / e.sum(-1, keepdims=True)
    return -(p * np.log(p)).sum(-1)


def layer_norm_gelu(x):
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y * y * y)))).mean(0)


def polynomial_sum(x):
    return (((2 * x + 3) * x - 1) * x + 0.5).sum()


def squared_deviations(x):
    return ((x - x.mean()) ** 2).sum()


def variance(x):
    return x.var()


PROGRAMS = (softmax_entropy, layer_norm_gelu, polynomial_sum, squared_deviations, variance)


def read_chunk(path, block_id):
    return np.fromfile(path, count=CHUNK_ROWS * COLUMNS, offset=block_id[0] * CHUNK_BYTES).reshape(-1, COLUMNS)


def array_in(path, chunks):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(chunks):
            rng.standard_normal(CHUNK_ROWS * COLUMNS).tofile(file)
    extents = (CHUNK_ROWS,) * chunks, (COLUMNS,)
    return da.map_blocks(functools.partial(read_chunk, str(path)), chunks=extents, meta=np.empty((0, 0)))


def timed(function, x):
    """From the call, which builds the tasks, to the answer."""
    start = time.perf_counter()
    answer = function(x).compute()
    return time.perf_counter() - start, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=2, help="the size of the array")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory-limit", default="768MiB", help="of each worker")
    parser.add_argument("--runs", type=int, default=2, help="the best counts")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(
            n_workers=options.workers,
            threads_per_worker=1,
            memory_limit=options.memory_limit,
            local_directory=folder,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster),
    ):
        x = array_in(Path(folder, "array"), (options.gib << 30) // CHUNK_BYTES)
        x.sum().compute()  # so that the first program does not pay for cold workers
        print("| Program | Dask, s | `fw.jit`, s | Speed-up |\n|---|---:|---:|---:|")
        for program in PROGRAMS:
            runs = [(timed(program, x), timed(fw.jit(program, strict=True), x)) for _ in range(options.runs)]
            for (_, wanted), (_, got) in runs:
                np.testing.assert_allclose(got, wanted, rtol=1e-9)
            plain, jitted = (min(seconds for seconds, _ in each) for each in zip(*runs, strict=True))
            name = program.__name__.replace("_", " ")
            print(f"| {name} | {plain:.2f} | {jitted:.2f} | {plain / jitted:.1f} |", flush=True)


if __name__ == "__main__":
    main()
