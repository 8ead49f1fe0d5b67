"""Discrete Fourier transforms along the last axis but one. The last holds a real number, or a complex one's parts."""

from __future__ import annotations

import numpy as np

from fusewright.ir.types import Array


def fft(x: Array, result: Array, size: int | None, is_inverse: bool) -> None:
    """Of `size` points, to which the signal is cut or padded. None means the signal's length.

    `result` is dense, and has the dtype of `x`. Its shape says what is wanted: real numbers, from half of a spectrum;
    half of a spectrum; or all of it.
    """
    signal, spectrum = _as_numbers(x), _as_numbers(result)
    size, count = size or signal.shape[-1], spectrum.shape[-1]
    if result.shape[-1] == 1:
        np.fft.irfft(signal, count, out=spectrum)
    elif count == size:
        (np.fft.ifft if is_inverse else np.fft.fft)(signal, size, out=spectrum)
    elif x.shape[-1] == 1:
        np.fft.rfft(signal, size, out=spectrum)
    else:
        spectrum[...] = np.fft.fft(signal, size)[..., :count]


def _as_numbers(x: Array) -> Array:
    return (x if x.shape[-1] == 1 else x.view(np.promote_types(x.dtype, np.complex64)))[..., 0]
