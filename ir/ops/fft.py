"""The discrete Fourier transform along the last axis. The inverses divide by the length."""

from __future__ import annotations

import numpy as np

from ..registry import define, require
from ..types import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, Array, TensorType, real_dtype
from ..value import Value, apply
from .movement import move_axis

_COMPLEX_OF = {FLOAT32: COMPLEX64, FLOAT64: COMPLEX128}


def _infer_fft(x: TensorType, *, kind: str, length: int) -> TensorType:
    require(kind in ("fft", "ifft", "rfft", "irfft"), "no such transform")
    allowed = _COMPLEX_OF if kind == "rfft" else _COMPLEX_OF.values()
    require(x.dtype in allowed, "not defined on this element type")
    half = length // 2 + 1
    require(x.shape[-1:] == (half if kind == "irfft" else length,), "the length does not fit")
    if kind == "rfft":
        return TensorType(_COMPLEX_OF[x.dtype], (*x.shape[:-1], half))
    return TensorType(real_dtype(x.dtype), (*x.shape[:-1], length)) if kind == "irfft" else x


def _fft(x: Array, *, kind: str, length: int) -> Array:
    dtype = _infer_fft(TensorType(x.dtype, x.shape), kind=kind, length=length).dtype
    return getattr(np.fft, kind)(x, length).astype(dtype, copy=False)


define("fft", _infer_fft, _fft)


def fourier(kind: str, x: Value, axis: int, length: int) -> Value:
    """`kind` is the name in `numpy.fft`, and `length` that of the whole signal."""
    return move_axis(apply("fft", move_axis(x, axis, -1), kind=kind, length=length), -1, axis)
