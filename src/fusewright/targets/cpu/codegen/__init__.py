"""From loop nests to machine code.

`templates` finds the stages that can share code, and `cold_stages` those that need no optimizing. `vectorization` plans
a stage's vector loops for one of the `processors`. `stage` then writes it through the builder in `llvm` and `ssa`, with
`vector_memory` for its loads and stores and `microkernel` for products, and leaves out what `skipping` finds needless.
`machine` compiles and links the text, and `code` sees to it that each text is compiled once.
"""
