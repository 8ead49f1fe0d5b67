"""Writes docs/compiled.md from the tables that the compiler itself reads. Run it from the repository's root."""

import importlib
import operator
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import scipy.special

import fusewright.frontends.numpy.searching
import fusewright.frontends.python.jitted  # noqa: F401 (fills the tables)
from fusewright.frontends.numpy.elementwise import op_for
from fusewright.frontends.numpy.handlers import HANDLERS, Method, name_of
from fusewright.frontends.numpy.library import DATA_DEPENDENT, FIXED_SHAPE
from fusewright.frontends.python.trace.decompositions import DECOMPOSITIONS
from fusewright.frontends.python.trace.idioms import IDIOMS
from fusewright.frontends.scipy import ROUTINES, SUBPACKAGES
from fusewright.ops.complex_formulas import FORMULAS
from fusewright.ops.registry import OPS
from fusewright.ops.special import SPECIAL

PAGE = """# What is compiled

<!-- Written by tools/list_compiled.py. -->

Arrays may be bool, any integer, float16, float32, float64, complex64 or complex128, with any strides. All but the
complex ones may have either byte order. Operators, subscripts and assignments are compiled, and so are the methods that
do what these functions do. Loops over elements have [a table of their own](loops.md#what-a-nest-may-do).

## In kernels

| Family | Functions |
|---|---|
{kernels}

[A page of its own](scipy.md) has the arguments and the accuracy of SciPy's functions.
A form that a kernel cannot take, such as `sum(where=...)` or `pad(mode="median")`, becomes a call or is left to Python.
Matrix products run as generated tiles, or are fused as sums if they are small or have a vector. NumPy's BLAS takes
those that are complex, deeper than 4,096, of 2 or 3 rows or a few columns, or of a vector and a large matrix.

### Idioms

| Idiom | Compiled when |
|---|---|
| `np.uint8(x)` and the other scalar types | `x` is not a CuPy array |
| `x[mask]`, `x[np.where(mask)]` | it meets only numbers and selections by that mask, and ends in a sum, mean or store |
| `x.flat[i]` | `i` is an int or a slice, or for reading an array of ints |
| `x.view(dtype)` | the dtypes are the same, or are integers, float32 or float64 of one size |
| `x.shape = ...` | the same segment made `x` |
| `x.strides`, `as_strided` | the result lies inside `x`. NumPy does any write to one whose elements may overlap |
| `insert`, `delete` | there are at most 16 places, or one slice without a step to delete, and no kernel computes them |
| `piecewise` | each piece is a number, or an elementwise function without effects |
| `np.polynomial` | it is `polyval`, `chebval` or the like, in 1 to 3 variables, or a call of a series or a `poly1d` |
| `searchsorted`, `digitize`, `interp` | there are as many real values as points, or more; no `sorter` or `period` |
| `histogram` | it is given floats, a smaller number of `bins`, and at most a `range` |
| `x.__array_namespace__()` | always |

### Python's functions on computed scalars

`abs`, `float`, `.item()`, `min`, `max`, `math.fabs`, `math.tanh` and `math.atan` of a scalar such as `x.sum()` stay in
the segment, and so does `math.sqrt` of a norm, a variance or a sum of squares. The result may be returned, stored,
added, multiplied, divided by a known number, or used with arrays. Python gets whatever could raise, such as
`math.log(x.sum())`, or whose dtype depends on the data, such as `min(0.1, x.sum())` times a float32 array. That costs
one more launch, which `np.log` and `np.minimum` avoid.

## As calls inside the plan

NumPy runs these between kernels. The code around them is still fused, and the trace is still reused. At each new shape
the routine is first tried once on made-up data, to learn the shape of its result. NumPy's other ufuncs, and their
methods, run this way too. The exception is `at`, which Python runs in place between two segments.

{calls}

## Left to Python

Any other call ends a [segment](jit.md#segments). Python makes that call, and the code on both sides stays compiled.
These of NumPy's are among them, because the shape or type of their results depends on the data:

{breaks}
"""

HEADINGS = {
    "Element by element": ("elementwise",),
    "Reductions and scans": ("reductions",),
    "Views": ("views", "several_results"),
    "Rearranging": ("rearranging",),
    "By index": ("indexing", "idioms"),
    "Searching": ("searching",),
    "Products": ("products",),
    "Making and copying": ("creation", "copies"),
}
"""For the modules in which functions are translated."""


def short_name(function):
    if isinstance(function, type):
        return None
    for prefix in ("", "linalg.", "fft.", "lib.stride_tricks."):
        home = operator.attrgetter(prefix[:-1])(np) if prefix else np
        if getattr(home, getattr(function, "__name__", ""), None) is function:
            return prefix + function.__name__
    is_method = type(function) is Method or isinstance(getattr(function, "__self__", None), np.ufunc)
    return name_of(function).removeprefix("np.") if is_method else None


def compiled_ufuncs(module):
    named = {name: getattr(module, name, None) for name in (*OPS, *SPECIAL)}
    return {name for name, ufunc in named.items() if isinstance(ufunc, np.ufunc) and op_for(ufunc)}


def families():
    found = defaultdict(set)
    found["Ufuncs on real numbers"] = compiled_ufuncs(np)
    found["Ufuncs on complex numbers"] = set(FORMULAS)
    homes = {function: handler.family for function, handler in HANDLERS.items()}
    homes = {
        function: getattr(x, "func", x).__module__.rpartition(".")[2]
        for function, x in (DECOMPOSITIONS | IDIOMS).items()
    } | homes
    for heading, modules in HEADINGS.items():
        names = (short_name(function) for function, module in homes.items() if module in modules)
        found[heading] = {re.sub(r"^(?!linalg).+\.outer", "<ufunc>.outer", name) for name in names if name}
    for subpackage in SUBPACKAGES:
        importlib.import_module(f"fusewright.frontends.scipy.{subpackage}")
    for _, subpackage, name in sorted(routine.__name__.split(".", 2) for routine in ROUTINES.values()):
        found[f"From `scipy.{subpackage}`"].add(name)
    found["From `scipy.special`"] |= compiled_ufuncs(scipy.special)
    return found


def page():
    def listed(names):
        return ", ".join(f"`{name}`" for name in sorted(names))

    return PAGE.format(
        kernels="\n".join(f"| {family} | {listed(names)} |" for family, names in families().items()),
        calls=listed(name for function, name in FIXED_SHAPE.items() if function not in HANDLERS),
        breaks=listed(name for function, name in DATA_DEPENDENT.items() if function not in HANDLERS),
    )


if __name__ == "__main__":
    Path("docs/compiled.md").write_text(page())
