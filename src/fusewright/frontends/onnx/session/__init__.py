"""Runs an ONNX model on generated kernels: what `fusewright.load` gives.

Loading optimizes the model and packs its weights. The rest waits for a run, since an ONNX shape may depend on anything.
A run traces the graph's steps, as `jit` traces a function, and each trace becomes an `Executable`. Most models are one
trace, and so one native call. No declared shape is believed: a trace takes its extents from the arrays.

    engine.py     a loaded model, and whether the disk cache or the compiler serves a run
    sources.py    what it is made from: a file that is hashed, and parsed only if need be
    signature.py  its inputs and outputs, and the check of what is fed; `interface.py` reads them from the message
    program.py    the run itself: executables, with host steps between them
    executable.py from a run's values to a launch
    shortcuts.py  a run without checks, for feeds of a geometry that has come before
    growing.py    the buffers of a decoder's keys and values, which runs extend in place
    cache.py      executables in the disk cache, so that a later process skips building and tracing

Those import neither onnx nor the compiler, and are all that a warm start needs. The others compile:

    variants.py   a program for each way in which runs differ, such as in the outputs that they want
    building.py   from a model to a program that compiles as it runs
    weights.py    what is settled on loading: packed weights, the order of steps, liveness; `slabs.py` has their memory
    tracing.py    lowers a stretch of steps, with symbols for the sizes of what a run has so far
    scopes.py     lowers one step to primitives, with guards for what it learns of those sizes
    appending.py  finds the caches among a trace's results, and has its kernels write only their new rows
    versioning.py gives a decoder's attention one version for its prompt and one for its steps
    control_flow.py, carrying.py
                  lower If, Loop and Scan to branches and loops of the plan
    paging.py     cuts a Loop into launches, if the length of its scan outputs is not known beforehand
    host.py       the steps that run in Python
    saving.py     from what was compiled to an entry of the cache
    reporting.py  watches a run, for `explain` and `fusewright bench`
"""
