"""The positions of an axis that a call needs, numbered without gaps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ....ir.types import Shape
from ...fusion.index import Axis
from ...fusion.kernels import Extent
from .builder import Register, digits, product


class Span(NamedTuple):
    """Nested runs, the outermost first. A batch of sentences has one for each of its two sizes."""

    periods: Shape
    """How many of the axis's positions each run covers with its padding. The first is all."""
    runs: Sequence[Register | int]
    """How many of the next run, or of single positions, each one has."""

    @staticmethod
    def whole(axis: Axis) -> Span:
        return Span((axis.size,), (axis.size,))

    @staticmethod
    def of(axis: Axis, extents: Sequence[Extent], values: Mapping[Extent, Register | int]) -> Span:
        """`extents` are as `nested` gives them."""
        periods, runs, below = [], list[Register | int](), 1
        for extent in reversed(extents):
            runs.append(values[extent] * (extent.unit // below))
            periods.append(below := extent.unit * extent.size)
        if below < axis.size or not runs:
            periods.append(axis.size)
            runs.append(axis.size // below)
        return Span(tuple(reversed(periods)), runs[::-1])

    @property
    def is_ragged(self) -> bool:
        """Whether it has gaps, so that a position differs from its number."""
        return len(self.periods) > 1

    def count(self) -> Register | int:  # type: ignore[override]
        return product(self.runs)

    def position(self, number: Register) -> Register:
        first, *others = map(Register.__mul__, digits(number, self.runs), (*self.periods[1:], 1))
        return sum(others, first)


def nested(extents: Iterable[Extent], axis: Axis, has_gaps: bool) -> tuple[Extent, ...]:
    """The extents of `axis` that one span can keep to, the outermost first."""
    kept, room = [], axis.size
    for extent in sorted((x for x in extents if x.axis == axis), key=lambda x: -x.unit * x.size):
        period = extent.unit * extent.size
        if room % period == 0 and (has_gaps or period == axis.size):
            kept.append(extent)
            room = extent.unit
    return tuple(kept)
