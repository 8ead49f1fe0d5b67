"""Fourier transforms. Kernels cut and weigh the frames, and NumPy's FFT is called from the plan."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusewright.frontends.onnx.nodes import axis_in
from fusewright.frontends.onnx.operator import Operator, defines
from fusewright.frontends.onnx.ops.common import in_float32_or_wider
from fusewright.ir.types import Array, TensorType
from fusewright.ops.dense_calls import call_dense
from fusewright.ops.fourier import fft
from fusewright.ops.joining import concatenate
from fusewright.ops.lowering import LoweringContext, NotLowered
from fusewright.ops.tensor import Tensor, as_tensor
from fusewright.ops.views import compose_view, move_axis
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Dim, Shape
from fusewright.symbolic.index_map import IndexMap, positions


@defines("DFT")
class FourierTransform(Operator):
    sizes_at, settings_at = (1,), (2,)

    def evaluate(self, x: Array, length: Array | None = None, given: Array | None = None) -> Any:
        axis = self._axis(x.ndim, given)
        rows = np.moveaxis(x, axis, -2)
        size = self._size(x.shape[axis], length)
        if size < 1 and length is not None and x.shape[axis]:
            raise ValueError("its dft_length must be positive")
        shape = dims.evaluate_all(self._result_shape(rows.shape, size), {})
        return np.moveaxis(_transformed(rows, [max(n, 0) for n in shape], size, bool(self["inverse"])), -2, axis)

    def lower(self, s: LoweringContext, x: Tensor, length: Array | None = None, given: Array | None = None) -> Tensor:
        axis = self._axis(x.ndim, given)
        rows, size = move_axis(_with_parts(s, x), axis, -2), self._size(x.shape[axis], length)
        if not s.is_at_least(size, 1):
            raise NotLowered
        shape = self._result_shape(rows.shape, size)
        if shape[-1] == 2:
            rows = _resized(s, rows, size)
        (result,) = call_dense(s, fft, [rows], [TensorType(x.dtype, shape)], None, bool(self["inverse"]))
        return move_axis(result, -2, axis)

    def _axis(self, rank: int, given: Array | None) -> int:
        axis = axis_in(self["axis"] if self.opset < 20 else -2 if given is None else given.item(), rank)
        if axis == rank - 1:
            raise ValueError("the last axis holds the parts of a number, and cannot be transformed")
        return axis

    def _size(self, extent: Dim, length: Array | None) -> Any:
        return length.item() if length is not None else 2 * (extent - 1) if self._gives_reals else extent

    @property
    def _gives_reals(self) -> bool:
        return bool(self["inverse"] and self["onesided"])

    def _result_shape(self, rows: Shape, size: Dim) -> Shape:
        return (*rows[:-2], size, 1) if self._gives_reals else _spectra(rows[:-2], size, self["onesided"])


@defines("STFT")
class ShortTimeFourierTransform(Operator):
    sizes_at, settings_at = (3,), (1,)

    def evaluate(self, x: Array, step: Array, window: Array | None = None, length: Array | None = None) -> Any:
        size, signal = _frame_length(x, step, window, length), x.astype(float).reshape(*x.shape[:2], -1)
        frames = sliding_window_view(signal, size, 1)[:, :: step.item()].swapaxes(2, 3)
        frames = frames if window is None else frames * window.astype(float)[:, None]
        return _transformed(frames, _spectra(frames.shape[:2], size, self["onesided"]), size, False).astype(x.dtype)

    def lower(
        self, s: LoweringContext, x: Tensor, step: Array, window: Tensor | None = None, length: Array | None = None
    ) -> Tensor:
        size, signal = _frame_length(x, step, window, length), _with_parts(s, x[..., None] if x.ndim == 2 else x)
        if signal.ndim != 3 or not (s.is_at_least(size, 1) and s.is_at_least(x.shape[1], size)):
            raise ValueError(f"a signal of the shape {s.shown(x.shape)} has no frame of {s.sizes.peek(size)}")
        batch, samples, parts = signal.shape
        shape = batch, (samples - size) // step.item() + 1, size, parts
        item, frame, sample, part = positions(shape)
        frames = compose_view(signal, IndexMap(shape, (item, frame * step.item() + sample, part)))
        frames = frames if window is None else frames * s.conform(window, (size,))[:, None]
        spectra = TensorType(x.dtype, _spectra(shape[:2], size, self["onesided"]))
        return call_dense(s, fft, [frames], [spectra], None, False)[0]


def _frame_length(x: Array | Tensor, step: Array, window: Array | Tensor | None, length: Array | None) -> Any:
    if step.item() < 1:
        raise ValueError("frame_step must be positive")
    return length.item() if length is not None else x.shape[1] if window is None else window.shape[0]


def _spectra(leading: Shape, size: Dim, is_onesided: bool) -> Shape:
    return *leading, size // 2 + 1 if is_onesided else size, 2


def _require_parts(count: int) -> None:
    if count not in (1, 2):
        raise ValueError(f"the last extent of a signal must be 1 or 2, not {count}")


def _with_parts(s: LoweringContext, x: Tensor) -> Tensor:
    """With a number for its last extent."""
    _require_parts(parts := s.sizes.pin(x.shape[-1]))
    return s.conform(x, (*x.shape[:-1], parts))


def _resized(s: LoweringContext, rows: Tensor, size: Dim) -> Tensor:
    """Cut, or padded with zeros."""
    *leading, extent, parts = rows.shape
    if s.is_at_least(extent, size):
        return s.slice(rows, len(leading), 0, size)
    zeros = s.expand(as_tensor(rows.dtype.type(0)), (*leading, size - extent, parts))
    return concatenate(rows, zeros, axis=-2)


def _transformed(rows: Array, shape: Any, size: int, is_inverse: bool) -> Array:
    _require_parts(rows.shape[-1])
    wide = np.ascontiguousarray(in_float32_or_wider(rows))
    result = np.zeros(shape, wide.dtype)
    if rows.size and size > 0:
        fft(wide, result, size, is_inverse)
    return result.astype(rows.dtype, copy=False)
