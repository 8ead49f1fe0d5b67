"""Fourier transforms. They run in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.onnx import facts
from fusewright.onnx.operands import optional
from fusewright.onnx.operator import Operator, defines


@defines("STFT")
class ShortTimeFourierTransform(Operator):
    def evaluate(self, *arrays: Any) -> Any:
        (x, step), window, length = arrays[:2], optional(arrays, 2), optional(arrays, 3)
        if x.dtype not in facts.FLOATS or (window is None and length is None):
            return super().evaluate(*arrays)
        if step.item() < 1:
            raise ValueError("frame_step must be positive")
        wide = x.astype(float).reshape(*x.shape[:2], -1)
        signal = wide[..., 0] if wide.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]
        size = len(window) if length is None else length.item()
        frames = sliding_window_view(signal, size, 1)[:, :: step.item()]
        spectra = np.fft.fft(frames if window is None else frames * window)
        spectra = spectra[..., : size // 2 + 1] if self["onesided"] else spectra
        return np.stack([spectra.real, spectra.imag], -1).astype(x.dtype)
