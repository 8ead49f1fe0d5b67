"""The sweep finds the functions that the manual lists, and calls for them."""

import pytest
import sweep

pytestmark = pytest.mark.filterwarnings("ignore")


def test_nearly_every_function_has_a_call():
    assert len(sweep.documented()) > 300 and len(sweep.without_a_call()) < 30


def test_a_name_gives_a_row_for_each_dtype_that_numpy_takes():
    rows = sweep.sweep(["left_shift"], ["float64", "uint8"], ["small"], sweep.LAYOUTS)
    assert [row[:4] for row in rows] == [("np.left_shift(x, y)", "uint8", "small", each) for each in sweep.LAYOUTS]
