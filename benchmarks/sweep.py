"""Time each function of docs/compiled.md through `jit` against NumPy, and print the worst rows first.

Every call is tried in each family of dtypes that NumPy takes, small and large, contiguous and strided. A large row
misses if it has less than 0.9 of NumPy's speed and loses two microseconds, which spares views. A small one misses if
it takes more than a quarter and two microseconds longer. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import fnmatch
import itertools
import linecache
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.special
from floors import least_seconds

import fusewright as fw

DTYPES = ["float64", "float32", "float16", "complex128", "int64", "uint8", "bool"]
SIDES = {"small": 6, "large": 600}
LAYOUTS = ["contiguous", "strided"]
SLACK_SECONDS = 2e-6
BRIEF_SECONDS, BRIEF_CALLS = 1e-4, 50  # so brief a call is timed in batches, once it is on the fast path

# `x` and `y` are square matrices, `v` is a row, `m` is a mask, and `i` holds positions in a row. A function that is not
# listed here gets the first of the usual arguments that NumPy takes.
USUAL = ["x", "x, y", "[x, y]", "v"]
ARGUMENTS = {
    "all any argmax argmin count_nonzero cumprod cumsum max mean min prod std sum var": ["x", "x, 0", "x, 1"],
    "append linalg.cross": ["x[:, :3], y[:, :3]"],
    "arange": ["x.size, dtype=x.dtype"],
    "argpartition array_split hsplit partition repeat split tile vsplit": ["x, 2"],
    "astype": ["x, np.float32"],
    ".astype": ["np.float32"],
    "bincount": ["x.ravel()"],
    "block column_stack concatenate dstack hstack linalg.multi_dot stack vstack": ["[x, y]"],
    "broadcast_to resize": ["v, x.shape"],
    "choose": ["m, [x, y]"],
    "clip": ["x, 1, 2"],
    "convolve correlate outer polyval": ["v[:5], x.ravel()"],
    "cross": ["x.reshape(-1, 3), y.reshape(-1, 3)"],
    "delete expand_dims linalg.matrix_power percentile quantile nanpercentile nanquantile roll rollaxis": ["x, 1"],
    "diag": ["x", "v"],
    "diag_indices eye identity": ["len(x)"],
    "diagflat vander": ["v"],
    "digitize": ["x, np.arange(8)"],
    "dot matmul": ["x, y", "x, v"],
    "dsplit": ["x[None], 2"],
    "einsum": ["'ij,ij->i', x, y"],
    "empty ones zeros": ["x.shape, x.dtype"],
    "fill_diagonal full_like": ["x, 1"],
    "full": ["x.shape, 1, x.dtype"],
    "gaussian_filter": ["x, 1"],
    "geomspace linspace logspace": ["1, 2, x.size"],
    "insert": ["x, 1, v, 0"],
    "interp": ["x, np.arange(len(v)), v"],
    "ix_": ["i, i"],
    "kron": ["x, y[:2, :2]"],
    "lib.stride_tricks.sliding_window_view": ["x, 3, 1"],
    "linalg.cholesky": ["x @ x.T + np.eye(len(x))"],
    "linalg.tensorinv": ["x, 1"],
    "linalg.tensorsolve": ["x, v"],
    "linalg.outer meshgrid subtract.outer": ["v, v"],
    "moveaxis swapaxes": ["x, 0, 1"],
    "pad": ["x, 2", "x, 2, 'reflect'"],
    "piecewise": ["x, [m], [np.square, 1]"],
    "place putmask": ["x, m, y"],
    "put_along_axis": ["x, i[None], v[None], 0"],
    "ravel_multi_index": ["(i, i), x.shape"],
    "reshape": ["x, -1"],
    ".reshape": ["-1"],
    "scipy.ndimage.convolve scipy.ndimage.correlate convolve2d": ["x, y[:3, :3]"],
    "searchsorted": ["np.arange(100), x"],
    "select": ["[m], [x], y"],
    "take": ["x, i, 0", "x, i, 1"],
    "take_along_axis": ["x, i[None], 1"],
    "unravel_index": ["i, x.shape"],
    "where": ["m, x, y"],
}
GIVEN = {name: arguments for names, arguments in ARGUMENTS.items() for name in names.split()}


class Row(NamedTuple):
    call: str
    dtype: str
    size: str
    layout: str
    plain: float
    ours: float

    @property
    def excess(self):
        """Its time over what it is allowed."""
        if self.size == "small":
            return self.ours / (1.25 * self.plain + SLACK_SECONDS)
        return self.ours / max(self.plain / 0.9, self.plain + SLACK_SECONDS)

    def __str__(self):
        times = f"{1e6 * self.plain:.1f} | {1e6 * self.ours:.1f} | {self.plain / self.ours:.2f}x"
        return f"| `{self.call}` | {self.dtype} | {self.size} | {self.layout} | {times} |"


def documented():
    """Each name, with its module."""
    page = (Path(__file__).parents[1] / "docs/compiled.md").read_text()
    kernels, calls = page.partition("### Idioms")[0], page.partition("## As calls")[2].partition("## Left")[0]
    lines = (line for line in (kernels + calls).splitlines() if line.startswith(("|", "`")))
    found = {}
    for line in lines:
        heading, _, names = line.rstrip("|").rpartition("|")
        module = re.search(r"`(scipy[\w.]*)`", heading)
        for name in re.findall(r"`([\w.]+)`", names.replace("<ufunc>", "subtract")):
            found[module[1] if module else "np", name] = None
    return list(found)


def operands(dtype, side, layout):
    rng, step = np.random.default_rng(0), 2 if layout == "strided" else 1
    shape, kind = (3, side, side * step), np.dtype(dtype).kind
    values = rng.uniform(0.1, 0.9, shape) if kind in "fc" else rng.integers(kind != "b", 2 if kind == "b" else 9, shape)
    x, y, _ = (values + 1j * values[::-1] if kind == "c" else values).astype(dtype)[..., ::step]
    return x, y, y[0].copy(), rng.random(x.shape) < 0.5, rng.permutation(side)


def defined(call):
    """A function whose source `jit` can find."""
    source, scope = f"def swept(x, y, v, m, i):\n    return {call}\n", {"np": np, "scipy": scipy}
    linecache.cache[f"<{call}>"] = len(source), None, source.splitlines(True), f"<{call}>"
    exec(compile(source, f"<{call}>", "exec"), scope)
    return scope["swept"]


def is_taken(call, dtype):
    try:
        defined(call)(*operands(dtype, SIDES["small"], "contiguous"))
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError):
        return False
    return True


def calls_of(module, name, dtype):
    called, given = f"x{name}" if name.startswith(".") else f"{module}.{name}", GIVEN.get(name)
    if isinstance(ufunc := getattr(np if module == "np" else scipy.special, name, None), np.ufunc) and not given:
        given = [", ".join("xy"[: ufunc.nin])]  # one more would be `out`
    given = GIVEN.get(called, given)
    calls = [f"{called}({each})" for each in given or ([""] if name.startswith(".") else USUAL)]
    taken = [call for call in calls if is_taken(call, dtype)]
    return taken if given else taken[:1]


def without_a_call():
    return [name for module, name in documented() if not any(calls_of(module, name, each) for each in DTYPES)]


def seconds(function, arguments):
    once = least_seconds(lambda: function(*arguments), 1)
    if once > BRIEF_SECONDS:
        return min(once, least_seconds(lambda: function(*arguments), 4)) if once < 0.01 else once

    def batch():
        for _ in range(BRIEF_CALLS):
            function(*arguments)

    return least_seconds(batch, 3) / BRIEF_CALLS


def measured(call, dtype, size, layout):
    """A miss is timed again, since it may be noise."""
    function, arguments = defined(call), operands(dtype, SIDES[size], layout)
    jitted = fw.jit(function)
    for _ in range(BRIEF_CALLS if size == "small" else 0):
        jitted(*arguments)
    plain = ours = np.inf
    for _ in range(3):
        plain, ours = min(plain, seconds(function, arguments)), min(ours, seconds(jitted, arguments))
        if (row := Row(call, dtype, size, layout, plain, ours)).excess <= 1:
            break
    return row


def sweep(patterns, dtypes, sizes, layouts):
    for (module, name), dtype in itertools.product(documented(), dtypes):
        if any(fnmatch.fnmatchcase(name, each) for each in patterns):
            for call, size, layout in itertools.product(calls_of(module, name, dtype), sizes, layouts):
                try:
                    yield measured(call, dtype, size, layout)
                except np.linalg.LinAlgError:  # these data do not suit it
                    continue


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="such as `sum` or `linalg.*`; default: all")
    for option, choices in {"--dtypes": DTYPES, "--sizes": list(SIDES), "--layouts": LAYOUTS}.items():
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--all", action="store_true", help="also print the rows that do not miss")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if left_out := without_a_call():
        print(f"There is no call for {', '.join(left_out)}.\n")
    rows = sorted(sweep(options.names, options.dtypes, options.sizes, options.layouts), key=lambda row: -row.excess)
    if not rows:
        parser.error("no function of those names takes those dtypes")
    misses = [row for row in rows if row.excess > 1]
    print("| Call | Dtype | Size | Layout | NumPy, µs | Ours, µs | Speedup |\n|---|---|---|---|--:|--:|--:|")
    print(*(rows if options.all else misses), f"\n{len(misses)} of {len(rows)} rows miss.", sep="\n")


if __name__ == "__main__":
    main()
