"""Routines give the same answers with the registers of any processor."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from fusewright.targets.cpu.codegen import processors
from fusewright.targets.cpu.routines import launching, linking
from fusewright.targets.cpu.routines.selection import top_k
from fusewright.targets.cpu.routines.suppression import suppress


@pytest.fixture(params=[128, 512])
def other_registers(request, monkeypatch):
    monkeypatch.setattr(linking, "host", lambda: replace(processors.host(), vector_bits=request.param))
    monkeypatch.setattr(launching, "_linked", functools.cache(launching._linked.__wrapped__))


@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_top_k(other_registers, dtype):
    for length, k in (1, 1), (63, 40), (64, 64), (512, 512), (1001, 3):
        x = np.random.default_rng(k).integers(-128, 128, (3, length)).astype(dtype)
        top_k(x, values := np.empty((3, k), dtype), places := np.empty((3, k), np.int64), wants_largest=False)
        np.testing.assert_array_equal(places, np.argsort(x, kind="stable")[:, :k])
        np.testing.assert_array_equal(values, np.sort(x)[:, :k])


def test_suppression(other_registers):
    """Forty boxes side by side, and then each of them again with a lower score."""
    boxes = np.float32([[[0, n % 40, 1, n % 40 + 1] for n in range(80)]])
    rows = suppress(boxes, -np.arange(80, dtype=np.float32)[None, None], 99, 0.5, -70.0, are_centered=False)
    assert rows.tolist() == [[0, 0, n] for n in range(40)]
