"""The graph: types, ops, nodes, and the printer, verifier and interpreter that read them."""
