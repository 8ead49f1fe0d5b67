"""From a graph of primitives to a plan: what is fused, in which loops, and where its temporaries live."""
