"""Where temporaries are placed."""

import numpy as np
import pytest

from fusewright.kernel.expr import Buffer
from fusewright.support.alignment import ALIGNMENT
from fusewright.targets.common.binding import place


@pytest.mark.parametrize("seed", range(20))
def test_each_temporary_takes_the_first_gap_that_fits(seed):
    rng = np.random.default_rng(seed)
    births = np.sort(rng.integers(0, 40, 60)).tolist()
    spans = {
        Buffer("temporary", "t", np.dtype("u1"), int(rng.choice([0, 1, 64, 65, 128, 300]))): range(birth, birth + life)
        for birth, life in zip(births, rng.integers(1, 15, len(births)).tolist(), strict=True)
    }
    offsets, total = place(spans, {})
    is_taken = np.zeros((60, 400), bool)  # by moment and cache line
    for buffer, span in spans.items():
        lines = -(-buffer.length // ALIGNMENT)
        first = next(at for at in range(400) if not is_taken[span, at : at + lines].any())
        assert offsets[buffer] == first * ALIGNMENT
        is_taken[span, first : first + lines] = True
    assert total == (np.flatnonzero(is_taken.any(0))[-1] + 1) * ALIGNMENT
