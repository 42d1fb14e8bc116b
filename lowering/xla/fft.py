"""The Fourier transform as `jax.lax`."""

from __future__ import annotations

from jax import Array, lax

from .primitives import lowers


@lowers("fft")
def _fft(x: Array, *, kind: str, length: int) -> Array:
    return lax.fft(x, lax.FftType[kind.upper()], (length,))
