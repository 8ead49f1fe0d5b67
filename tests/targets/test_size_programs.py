"""Size programs, against Python's own arithmetic."""

import numpy as np
import pytest

from fusewright.symbolic import dims
from fusewright.symbolic.sizes import Guard
from fusewright.targets.sizing.guards import GuardSet
from fusewright.targets.sizing.writer import SizeWriter

N, M, T, V = map(dims.symbol, "nmtv")


def random_size(rng, leaves, depth=3):
    if not depth:
        return leaves[rng.integers(len(leaves))] if rng.random() < 0.7 else int(rng.integers(-9, 10))
    a, b = (random_size(rng, leaves, depth - 1) for _ in range(2))
    return [a + b, a - b, a * b, a // (dims.maximum(b, 0) + 1), dims.minimum(a, b)][rng.integers(5)]


@pytest.mark.parametrize("seed", range(20))
def test_sizes_in_and_around_two_loops(seed):
    rng = np.random.default_rng(seed)
    outside, inside = random_size(rng, [N, M, T]), random_size(rng, [N, M, T, V])
    writer = SizeWriter({"t": 1, "v": 2})
    with writer.loop(writer.size(N)):
        writer.emit([writer.size(outside)])
        with writer.loop(writer.size(M)):
            writer.emit([writer.size(inside), writer.largest(inside)])
    program = writer.finished()
    for n, m in (1, 1), (3, 5), (7, 2):
        sizes = {"n": n, "m": m, "t": np.arange(n), "v": rng.integers(0, 20, (m, n))}
        rows, cells = np.broadcast_to(dims.evaluate(outside, sizes), n), dims.evaluate(inside, sizes) + 0 * sizes["v"]
        wanted = [[rows[t], *(word for x in cells[:, t] for word in (x, cells.max()))] for t in range(n)]
        assert program.words(sizes).reshape(n, -1).tolist() == wanted


@pytest.mark.parametrize("seed", range(20))
def test_guards_hold_where_python_says_so(seed):
    rng = np.random.default_rng(seed)
    guard = Guard(random_size(rng, [N, M, T], 2), is_zero=bool(seed % 2))
    compiled = GuardSet([guard], {"t": 1})
    for n, m in np.ndindex(6, 6):
        sizes = {"n": n, "m": m, "t": np.arange(n + 1)}
        assert compiled.hold(sizes) == guard.holds(sizes)


def test_overflow_fails_and_does_not_wrap():
    writer = SizeWriter({})
    writer.emit([writer.size(N * N)])
    assert writer.finished().words({"n": 1 << 31}).tolist() == [1 << 62]
    with pytest.raises(MemoryError):
        writer.finished().words({"n": 1 << 32})
    assert not GuardSet([Guard(N * N, is_zero=True)], {}).hold({"n": 1 << 32})
    assert GuardSet([Guard((1 << 70) - N, is_zero=False)], {}).hold({"n": 1 << 62})
