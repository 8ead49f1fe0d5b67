"""What kernels are made of, on any target: loop nests, scalar expressions and the builder that emits them."""
