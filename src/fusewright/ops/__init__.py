"""Every op of the graph, a file per family, and the functions that both front ends build graphs with.

Ops come in three tiers. Primitives (elementwise, reduce, scan, view, gather, chase, update, product, loop, call) go
into a plan. Composites have an expansion, and are decomposed after the first round of rules. Opaque ops have only a
type and perhaps a reference: they can be folded and worked around, but not compiled.

`registry` names the ops, and `tensor` gives graph values NumPy's syntax. `elementwise` and `composite` are the two ways
to declare one. `broadcasting`, `padding`, `einsum`, the layers in `nn` and the ensembles in `trees` register no ops,
but build graphs of them. Importing this package registers every family.
"""

from fusewright.ops import (  # noqa: F401
    arithmetic,
    comparison,
    floats,
    joining,
    loops,
    products,
    reductions,
    transcendental,
    views,
)
