"""The three transforms that all of `torch.fft` and `torch.stft` are made of."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from ...ir import ops
from ...ir.types import FLOAT64, TensorType, is_complex, widened
from ...ir.value import Value
from .layouts import fourier_layout
from .table import aten, rule


def _normalized(x: Value, sizes: list[int], code: int, inverse: bool) -> Value:
    """torch's `code` of 0, 1 or 2 divides by 1, by the square root of the size, or by the size."""
    factor = math.prod(sizes) ** (inverse - code / 2)
    if is_complex(x.dtype) and factor != 1:
        return ops.make_complex(ops.real(x) * factor, ops.imag(x) * factor)
    return x if factor == 1 else x * factor


def _along(kind: str, x: Value, axes: list[int]) -> Value:
    for axis in axes:
        x = ops.fourier(kind, x, axis, x.shape[axis])
    return x


@rule(aten._fft_c2c, layout=partial(fourier_layout, False))
def complex_to_complex(
    out: TensorType, x: Value, axes: list[int], code: int, forward: bool
) -> Value:
    y = _along("fft" if forward else "ifft", x, axes)
    return _normalized(y, [x.shape[axis] for axis in axes], code, not forward)


@rule(aten._fft_r2c, layout=partial(fourier_layout, True))
def real_to_complex(out: TensorType, x: Value, axes: list[int], code: int, half: bool) -> Value:
    y = _along("rfft", x, axes[-1:]) if half else _along("fft", ops.cast(x, out.dtype), axes[-1:])
    return _normalized(_along("fft", y, axes[:-1]), [x.shape[axis] for axis in axes], code, False)


@rule(aten._fft_c2r, layout=partial(fourier_layout, True))
def complex_to_real(out: TensorType, x: Value, axes: list[int], code: int, length: int) -> Value:
    half = _along("ifft", ops.narrow(x, axes[-1], 0, length // 2 + 1), axes[:-1])
    y = ops.fourier("irfft", half, axes[-1], length)
    return _normalized(y, [y.shape[axis] for axis in axes], code, True)


@rule(aten.fft_rfftfreq)
def half_frequencies(out: TensorType, size: int, spacing: float, *_: Any) -> Value:
    return ops.cast(ops.iota(out.size), widened(out.dtype)) / (size * spacing)


@rule(aten.fft_fftfreq)
def frequencies(out: TensorType, size: int, spacing: float, *_: Any) -> Value:
    index = ops.iota(size)
    signed = ops.select(index < (size + 1) // 2, index, index - size)
    return ops.cast(signed, widened(out.dtype)) / (size * spacing)


@rule(aten.hann_window)
def hann_window(out: TensorType, length: int, *options: Any) -> Value:
    """`options` is the dtype, after `periodic` if that is given."""
    if length == 1:
        return ops.constant(1, out.dtype)
    period = length - 1 if options[0] is False else length
    turns = ops.cast(ops.iota(length), FLOAT64) / period
    return 0.5 - 0.5 * ops.cos(2 * math.pi * turns)
