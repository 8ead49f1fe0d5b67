"""The kernel IR, which the scheduler produces and every target consumes.

`expr` says what a kernel computes, as scalar expressions and stores in no order. `loops` puts them in a loop nest,
which `printer` shows and `copying` copies. The arithmetic of an expression is a Python function over the values of
`builder`, so one definition emits both LLVM and CUDA C. `math` has the elementary functions, written that way.
"""
