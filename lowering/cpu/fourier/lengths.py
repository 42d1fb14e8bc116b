"""Builds a transform of any length from `fourier_lines`, the op that has a kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....ir import ops
from ....ir.registry import OPS, define
from ....ir.types import COMPLEX64, Array, TensorType, is_complex, real_dtype
from ....ir.value import Value, apply

# A butterfly is unrolled, and one of an odd radix has the square of that many terms.
_MAX_RADIX = 31
# The kernel holds a vector of lines twice over, and needs as many lines to fill its lanes.
_MAX_POINTS_BY_LINES = (16, 32768), (4, 8192), (0, 512)


def operand_size(kind: str, length: int) -> int:
    return length // 2 + 1 if kind == "irfft" else length


def points_of(kind: str, length: int) -> int:
    """The kernel takes two real numbers as one complex point."""
    return length // 2 if kind in ("rfft", "irfft") else length


def sign_of(kind: str) -> int:
    return 1 if kind.startswith("i") else -1


def _infer(x: TensorType, roots: TensorType, *, kind: str, kept: range, **_: int) -> TensorType:
    dtype = roots.dtype if kind == "irfft" else np.promote_types(x.dtype, COMPLEX64)
    return TensorType(dtype, (*x.shape[:-1], len(kept)))


def _evaluate(x: Array, roots: Array, *, kind: str, length: int, start: int, kept: range) -> Array:
    whole = np.zeros((*x.shape[:-1], operand_size(kind, length)), x.dtype)
    whole[..., start : start + x.shape[-1]] = x
    fft: Any = OPS["fft"].evaluate
    return fft(whole, kind=kind, length=length)[..., kept.start : kept.stop]


def _flops(result: TensorType, *_: TensorType, kind: str, length: int, **__: object) -> int:
    return 5 * math.prod(result.shape[:-1]) * points_of(kind, length) * (length - 1).bit_length()


# The `kept` elements of an `fft` of an operand that is zero except for `x`, which lies at `start`.
# `roots` has the cosine and the sine of each multiple of the transform's angle.
define("fourier_lines", _infer, _evaluate, flops=_flops)


def radices(points: int) -> list[int]:
    """The factors of `points`, one for each pass. The last, which has no twiddles, may be 8."""
    twos = (points & -points).bit_length() - 1
    odd, rest, factor = [], points >> twos, 3
    while factor * factor <= rest:
        if rest % factor:
            factor += 2
        else:
            odd.append(factor)
            rest //= factor
    last = [8 if twos > 1 else 2] * (twos % 2)
    fours = [4] * (twos // 2 - (last == [8]))
    return [*fours, *odd, *[rest] * (rest > 1), *last] or [1]


def unit_roots(steps: Any, length: int) -> Array:
    """exp(2 pi i steps / length), exact at each quarter turn."""
    quarters, rest = np.divmod(4 * (np.asarray(steps) % length), length)
    return np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / length)


def transform(kind: str, x: Value, length: int, start: int = 0, kept: range | None = None) -> Value:
    """What `fourier_lines` means, for any length."""
    kept = kept or range(length // 2 + 1 if kind == "rfft" else length)
    points, is_real = points_of(kind, length), kind in ("rfft", "irfft")
    lines = math.prod(x.shape[:-1])
    is_short = any(lines >= least and points <= most for least, most in _MAX_POINTS_BY_LINES)
    is_odd = is_real and length % 2 == 1
    if not is_odd and is_short and max(radices(points)) <= _MAX_RADIX:
        roots = unit_roots(sign_of(kind) * np.arange(length), length)
        table = ops.constant(np.stack([roots.real, roots.imag], 1), real_dtype(x.dtype))
        return apply("fourier_lines", x, table, kind=kind, length=length, start=start, kept=kept)
    if kind == "rfft":
        x = ops.cast(x, np.promote_types(x.dtype, COMPLEX64))
        return transform("fft", x, length, start, kept)
    if kind == "irfft":
        return ops.real(transform("ifft", weigh_mirrored(x, length, start, 2), length, start, kept))
    if max(radices(points)) > _MAX_RADIX:
        return _by_convolution(kind, x, length, start, kept)
    whole = _by_rows_and_columns(kind, ops.pad_axis(x, -1, start, length - start - x.shape[-1]))
    return ops.narrow(whole, -1, kept.start, len(kept))


def weigh_mirrored(x: Value, length: int, start: int, weight: float) -> Value:
    """Scales the modes of a half spectrum that have a mirror image, and makes the others real."""
    assert is_complex(x.dtype)
    is_mirrored = ops.constant(2 * (start + np.arange(x.shape[-1])) % length > 0)
    real, imag = ops.real(x), ops.imag(x)
    return ops.make_complex(
        ops.select(is_mirrored, real * weight, real), ops.select(is_mirrored, imag * weight, 0)
    )


def _by_rows_and_columns(kind: str, x: Value) -> Value:
    """Cooley and Tukey's split of a long line into a matrix, whose lines are many and short."""
    *lines, length = x.shape
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    columns = length // rows
    down = transform(kind, _turned(ops.reshape(x, (*lines, rows, columns))), rows)
    twiddles = unit_roots(sign_of(kind) * np.outer(range(columns), range(rows)), length)
    across = transform(kind, _turned(down * ops.constant(twiddles, x.dtype)), columns)
    return ops.reshape(_turned(across), x.shape)


def _turned(x: Value) -> Value:
    return ops.move_axis(x, -2, -1)


def _by_convolution(kind: str, x: Value, length: int, start: int, kept: range) -> Value:
    """Bluestein's form, for a length with a large prime factor: a convolution with a chirp."""

    def chirp(places: Array) -> Array:
        return unit_roots(sign_of(kind) * places**2, 2 * length)

    count = x.shape[-1]
    lags = np.arange(kept.start - start - count + 1, kept.stop - start)
    size = min(odd << (-(-lags.size // odd) - 1).bit_length() for odd in (1, 3, 5))
    response = np.fft.fft(chirp(lags).conj(), size) / (length if kind == "ifft" else 1)
    spectrum = transform("fft", x * ops.constant(chirp(start + np.arange(count)), x.dtype), size)
    # An "ifft" divides by the size only at its end, and so would overflow long before the result.
    filtered = ops.conj(spectrum * ops.constant(response / size, x.dtype))
    convolved = ops.conj(transform("fft", filtered, size, kept=range(count - 1, lags.size)))
    return convolved * ops.constant(chirp(np.array(kept)), x.dtype)
