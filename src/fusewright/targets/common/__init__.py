"""What the back ends share.

To generate code: `lanes` picks the loops to run side by side, `emitter` walks a stage's statements, `chains` writes its
pointer chasing, and `parameters` computes its indices and addresses. To launch it: `binding` writes the program that
fills in a `table` of the parameters for the sizes of one call, and `aliasing` checks the arrays that a plan writes.
"""
