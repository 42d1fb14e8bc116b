"""The adjoint of a strided window, as one dense piece for each residue of the stride."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....ir.ops.window import Window
from ....ir.types import Shape


class Phase(NamedTuple):
    """Every `stride`th input position along one axis, and the taps that reach those."""

    residue: int
    stride: int
    positions: int
    taps: range
    start: int
    """The window from which the first tap reaches the first position."""
    gap: int
    """How far that window moves with each further tap."""

    def window_of(self, tap: int) -> int:
        return self.start + self.taps.index(tap) * self.gap


def phases(window: Window, spatial: Shape) -> Iterator[tuple[Phase, ...]]:
    return itertools.product(*map(_along_one_axis, spatial, *window))


def _along_one_axis(
    length: int, size: int, stride: int, padding: tuple[int, int], dilation: int
) -> list[Phase]:
    found, common = [], math.gcd(stride, dilation)
    for residue in range(min(stride, length)):
        shifted = residue + padding[0]
        first = next((tap for tap in range(size) if (shifted - tap * dilation) % stride == 0), size)
        taps, start = range(first, size, stride // common), (shifted - first * dilation) // stride
        positions = len(range(residue, length, stride))
        found.append(Phase(residue, stride, positions, taps, start, -dilation // common))
    return found
