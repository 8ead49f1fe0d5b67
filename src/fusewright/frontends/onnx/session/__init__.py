"""Runs an ONNX model on generated kernels: what `fusewright.load` gives.

Loading optimizes the model and packs its weights. The rest waits for a run, since an ONNX shape may depend on anything.
A run traces the graph's steps, as `jit` traces a function, and each trace becomes an `Executable`. Most models are one
trace, and so one native call. No declared shape is believed: a trace takes its extents from the arrays.

    engine.py     a loaded model, and when its programs are built or deserialized
    signature.py  the model's inputs and outputs, and the check of what is fed
    building.py   from a model to a program that compiles as it runs
    weights.py    what is settled on loading: packed weights, the order of steps, liveness
    slabs.py      the memory of packed weights
    tracing.py    lowers a stretch of steps, with symbols for the sizes of what a run has so far
    scopes.py     lowers one step to primitives, with guards for what it learns of those sizes
    control_flow.py, carrying.py
                  lower If, Loop and Scan to branches and loops of the plan
    paging.py     cuts a Loop into launches, if the length of its scan outputs is not known beforehand
    program.py    the run itself: executables, with host steps between them
    host.py       the steps that run in Python
    cache.py      executables in the disk cache, so that a later process skips building and tracing
    reporting.py  watches a run, for `explain` and `fusewright bench`
"""
