"""Algorithms that branch on their data, and so cannot be kernels. A plan calls them as it would call a library.

They are written with the same LLVM builder as kernels, compiled for the dtypes at hand, and run on the same threads.
Each takes dense arrays of any size, so a new size needs no new code.

    launching.py    `run`, which compiles a routine at its first use and divides its work
    arrays.py       how a routine sees an array
    heaps.py        a binary heap of ranked positions, for the next two
    selection.py    the k best elements of each row
    suppression.py  non-maximum suppression of boxes
    regions.py      RoI align
    scattering.py   a scatter that combines what it writes with what is there

Only `linking.py` imports LLVM, and only when a routine is first run.
"""
