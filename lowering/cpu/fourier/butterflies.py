"""Small transforms, unrolled on registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..emit.builder import Operand, Register
from .lengths import unit_roots


@dataclass(frozen=True)
class Complex:
    real: Register
    imag: Register

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        real = self.real.intrinsic("fmuladd", other.real, -(self.imag * other.imag))
        return Complex(real, self.real.intrinsic("fmuladd", other.imag, self.imag * other.real))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def turned(self, sign: int) -> Complex:
        """Times `sign` i."""
        return Complex(-self.imag, self.real) if sign > 0 else Complex(self.imag, -self.real)

    def scaled(self, factor: Operand, plus: Complex | None = None) -> Complex:
        if plus is None:
            return Complex(self.real * factor, self.imag * factor)
        real = self.real.intrinsic("fmuladd", factor, plus.real)
        return Complex(real, self.imag.intrinsic("fmuladd", factor, plus.imag))


def butterfly(points: Sequence[Complex], sign: int) -> list[Complex]:
    """The transform of an odd number of points, or of a power of two. It is not scaled."""
    count = len(points)
    if count % 2:
        return _odd(points, sign)
    even, odd = butterfly(points[::2], sign), butterfly(points[1::2], sign)
    for number, x in enumerate(odd[1:], 1):
        root = complex(unit_roots(sign * number, count))
        twiddle = Complex(x.real.like(root.real), x.real.like(root.imag))
        odd[number] = x * twiddle if root.real else x.turned(sign)
    return [*map(Complex.__add__, even, odd), *map(Complex.__sub__, even, odd)]


def _odd(points: Sequence[Complex], sign: int) -> list[Complex]:
    """Points and results come in mirrored pairs, which share their cosine and sine terms."""
    count, half = len(points), range(1, len(points) // 2 + 1)
    sums = [points[n] + points[-n] for n in half]
    differences = [points[n] - points[-n] for n in half]
    results = [sum(sums, points[0])] * count
    for mode in half:
        cosines, sines = points[0], None
        for n, total, difference in zip(half, sums, differences, strict=True):
            root = complex(unit_roots(mode * n, count))
            cosines, sines = total.scaled(root.real, cosines), difference.scaled(root.imag, sines)
        assert sines is not None
        results[mode], results[-mode] = cosines + sines.turned(sign), cosines - sines.turned(sign)
    return results
