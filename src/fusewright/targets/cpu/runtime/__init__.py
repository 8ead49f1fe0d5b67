"""What runs the machine code.

`binder` writes the size program with which a `program` makes a launch table, and `size_interpreter` runs it. The native
function in `entry` walks that table, on the threads of `pool` and with memory from `allocator`.
`zeros` finds the results that need no clearing. `fast_path` dispatches a repeated call without Python, by the steps in
`guard_steps`.

The native parts are written with the same LLVM builder as kernels, so no C compiler is needed. They reach CPython and
NumPy through `python_api`.
"""
