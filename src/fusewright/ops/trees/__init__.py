"""Ensembles of decision trees.

`forest` describes one as a file does, with every kind of test. `tables` turns all tests into one comparison of
integers, and packs the nodes. `ensemble` descends those tables without a branch, and combines what the leaves hold.
"""
