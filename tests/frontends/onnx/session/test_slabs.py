"""Packed weights are copied exactly, whatever their strides, into memory that no other shares."""

import numpy as np

from fusewright.frontends.onnx.session.slabs import Slabs


def test_copies_are_exact_and_aligned():
    rng, slabs = np.random.default_rng(0), Slabs()
    shapes = [(0, 4, 512), (1, 1, 512), (3, 13, 512), (9, 64, 1024), (2, 3, 20, 512), (5, 7, 333), (70, 512)] * 2
    values = [np.swapaxes(rng.standard_normal(shape, np.float32), -1, -2) for shape in shapes]
    for copy, value in zip(list(map(slabs.copy_of, values)), values, strict=True):
        np.testing.assert_array_equal(copy, value, strict=True)
        assert copy.flags.c_contiguous and copy.ctypes.data % 64 == 0
