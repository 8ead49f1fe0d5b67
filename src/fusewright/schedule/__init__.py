"""From a graph of primitives to a plan: what is fused, in which loops, and where its temporaries live.

`scheduler` runs the four parts, and `plan` is what it gives to a target. With `reuse`, kernels that are alike are
scheduled once.

- `memory` puts writes in an order that lets them be done in place, and finds how long each temporary lives.
- `fusion` groups nodes into kernels, and lowers each group to stores of scalar expressions.
- `loops` transforms those stores, and orders them into loop nests.
- `gemm` builds the loops of kernels that hold a matrix product or a convolution.
"""
