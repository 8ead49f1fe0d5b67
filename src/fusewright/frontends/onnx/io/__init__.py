"""Models on disk. Their large tensors stay there, and are only ever copied piece by piece.

    file --loading--> Model --edits--> Model --reader--> graph --writer--> Model --saving--> file

A `Model` (in `model`) is a ModelProto whose large tensors refer to `blobs`. `wire` finds those tensors in the bytes of
a file. The reader starts from `source`, which resolves a graph's names and sorts its nodes. `encoding` turns tensors
and attributes into Python's values and back. `values` has the files of inputs and outputs.
"""
