"""What each NumPy function means, in terms of the graph.

A function is defined once, by a handler that `handlers.translates` registers. Handlers take and give `array.Symbolic`
values, which have NumPy's aliasing and (by `memory_order`) its strides. To decide dtypes and errors, a handler calls
NumPy itself on tiny samples (`operands`). Whatever it learns from a size or a stride becomes a guard in the `context`.

`dispatch.translate_call` is the way in. A routine that has no handler may run as a `library` call inside the plan, and
`traps` adds the tests that are needed where NumPy's warnings are errors. The other modules each hold a family of
handlers, and are imported here so that they register, or else `handlers.ON_DEMAND`.
"""

from fusewright.frontends.numpy import (  # noqa: F401
    byte_order,
    copies,
    creation,
    elementwise,
    indexing,
    layouts,
    operators,
    products,
    rearranging,
    reductions,
    views,
)
