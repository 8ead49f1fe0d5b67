"""Runs a NumPy function on stand-ins for its arrays, to record a graph and the conditions under which it holds."""
