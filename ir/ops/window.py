"""The sliding window that convolution and pooling share."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..types import Shape, ceil_div
from ..value import Operand, Value
from .creation import full
from .elementwise import add
from .movement import narrow, pad, pad_axis, reshape, slice_region, stack, whole_region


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


class Window(NamedTuple):
    """One entry per spatial axis in each field."""

    size: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    dilation: Shape

    def output_shape(self, spatial: Shape) -> Shape:
        return tuple(
            (length + sum(padding) - dilation * (size - 1) - 1) // stride + 1
            for length, size, stride, padding, dilation in zip(spatial, *self, strict=True)
        )

    def along(self, axis: int) -> Window:
        """The window that slides as this one does along `axis`, and leaves the others alone."""
        neutral = (1, 1, (0, 0), 1)
        fields: list[Any] = [
            tuple(setting if i == axis else other for i, setting in enumerate(field))
            for field, other in zip(self, neutral, strict=True)
        ]
        return Window(*fields)

    def offsets(self) -> Iterator[Shape]:
        """Where each tap of the first window lies in the padded input, in row-major order."""
        steps = zip(self.size, self.dilation, strict=True)
        return itertools.product(*(range(0, size * step, step) for size, step in steps))

    def taps(self, x: Value, first_axis: int, fill: Operand = 0) -> list[Value]:
        """For each tap, the element that it covers in every window."""
        last_axis = first_axis + len(self.size)
        counts = self.output_shape(x.shape[first_axis:last_axis])
        padding = [(0, 0, 0)] * x.ndim
        padding[first_axis:last_axis] = [(before, after, 0) for before, after in self.padding]
        padded = pad(x, padding, fill)
        region = list(whole_region(padded.shape))
        taps = []
        for offset in self.offsets():
            region[first_axis:last_axis] = zip(offset, counts, self.stride, strict=True)
            taps.append(slice_region(padded, region))
        return taps

    def spread(self, taps: Sequence[Value], first_axis: int, spatial: Shape) -> Value:
        """The adjoint of `taps`: adds each element into the place that its tap covers."""
        for index, size in reversed(list(enumerate(self.size))):
            starts = [tap * self.dilation[index] - self.padding[index][0] for tap in range(size)]
            settings = starts, self.stride[index], first_axis + index, spatial[index]
            taps = [_spread(taps[i : i + size], *settings) for i in range(0, len(taps), size)]
        return taps[0]

    def phases(self, spatial: Shape) -> Iterator[tuple[Phase, ...]]:
        """The adjoint of `taps`, as one dense piece for each residue of the stride."""
        return itertools.product(*map(_phases, spatial, *self))

    def __str__(self) -> str:
        return f"{self.size} stride {self.stride} padding {self.padding} dilation {self.dilation}"


def _spread(taps: Sequence[Value], starts: list[int], stride: int, axis: int, length: int) -> Value:
    """`Window.spread` on one axis. Each residue of the stride is summed apart, to add no zeros."""
    shape, rows = taps[0].shape, ceil_div(length, stride)
    before, after = shape[:axis], shape[axis + 1 :]
    phases: list[list[Value]] = [[] for _ in range(stride)]
    for tap, start in zip(taps, starts, strict=True):
        row, phase = divmod(start, stride)
        phases[phase].append(pad_axis(tap, axis, row, rows - row - shape[axis]))
    nothing = full((*before, rows, *after), 0, taps[0].dtype)
    sums = [functools.reduce(add, phase or [nothing]) for phase in phases]
    return narrow(reshape(stack(sums, axis + 1), (*before, rows * stride, *after)), axis, 0, length)


def _phases(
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
