"""Size programs: all the arithmetic that a new size takes, done in native code.

Guards, strides, the arena and the split into tasks are each written once as a program over integer registers. A call
with new sizes then only runs it, which takes microseconds. A program is plain numbers, so it is quick to store too.

    instructions.py  the instruction set
    writer.py        builds a program from size expressions, with CSE and loop-invariant code motion
    program.py       runs one
    guards.py        guards as a program

The interpreter is part of the CPU's runtime, since the host does this work for every back end.
"""
