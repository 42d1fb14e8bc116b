"""Arithmetic on boxes. Where no box has just the positions in question, it gives a larger one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from ...ir.sizes import maximum, minimum
from ...ir.sizes.arithmetic import compute, content
from ...ir.types import Shape, strides_of
from .ops import Box, Limit

_MAX_CHOICES = 16
"""The most `min`s and `max`es in the extent of a union. Each union could double their number."""


def _rounded_up(extent: int, unit: int) -> int:
    return (extent + (unit - 1)) // unit


def limit(axis: int, unit: int, size: int, extent: int) -> Box:
    """In the coarsest unit, so that equal limits compare equal. Empty if it limits nothing."""
    if isinstance(extent, int):
        extent = max(extent, 1)
        if extent >= size:
            return ()
    step = math.gcd(content(extent), size)
    return (Limit(axis, unit * step, size // step, extent // step),) if step < size else ()


def _by_place(box: Box) -> dict[tuple[int, int], Limit]:
    return {(x.axis, x.period): x for x in box}


def _in_one_unit(a: Limit, b: Limit) -> tuple[int, int, int]:
    """The unit, and both extents in it."""
    unit = math.gcd(a.unit, b.unit)
    return unit, a.extent * (a.unit // unit), b.extent * (b.unit // unit)


def union(first: Box, second: Box) -> Box:
    if first == second:
        return first
    found: Box = ()
    others = _by_place(second)
    for a in first:
        if (b := others.get((a.axis, a.period))) is not None:
            unit, *extents = _in_one_unit(a, b)
            text = str(extent := maximum(*extents))
            if text.count("min(") + text.count("max(") <= _MAX_CHOICES:
                found += limit(a.axis, unit, a.period // unit, extent)
    return found


def intersection(first: Box, second: Box) -> Box:
    found = _by_place(first)
    for b in second:
        a = found.setdefault((b.axis, b.period), b)
        if a != b:
            unit, *extents = _in_one_unit(a, b)
            for both in limit(a.axis, unit, a.period // unit, minimum(*extents)):
                found[b.axis, b.period] = both
    return tuple(found[place] for place in sorted(found))


def implies(box: Box, wanted: Limit) -> bool:
    """Whether `wanted` holds throughout `box`."""
    own = _by_place(box).get((wanted.axis, wanted.period))
    return own is not None and compute("le", *_in_one_unit(own, wanted)[1:]) is True


def moved(box: Box, axes: Mapping[int, int]) -> Box:
    """The limits of the axes that are keys of `axes`, on the axes that those stand for."""
    return in_order(x._replace(axis=axes[x.axis]) for x in box if x.axis in axes)


def in_order(limits: Iterable[Limit]) -> Box:
    return tuple(sorted(limits, key=lambda x: (x.axis, x.period)))


def reshaped(box: Box, old: Shape, new: Shape) -> Box:
    found: Box = ()
    steps = strides_of(old)
    for axis, unit, size, extent in box:
        low, high = unit * steps[axis], unit * size * steps[axis]
        # The new axis that holds the limit's most significant part takes it.
        for target, (length, step) in enumerate(zip(new, strides_of(new), strict=True)):
            if step < high <= step * length and step * length % high == 0 and high % step == 0:
                common = math.gcd(low, step) if low < step else low if low % step == 0 else 0
                if common:
                    start = max(low, step)
                    count = _rounded_up(extent * (low // common), start // common)
                    found += limit(target, start // step, high // start, count)
    return in_order(found)


def extent_along(box: Box, axis: int, length: int) -> int:
    """How far the box reaches along a whole axis."""
    return next((x.extent * x.unit for x in box if (x.axis, x.period) == (axis, length)), length)


def of_slice(box: Box, axis: int, count: int, start: int, step: int, length: int) -> Box:
    """From a box in `count` evenly spaced positions of an axis to a box in all its `length`."""
    reach = start + (extent_along(box, axis, count) - 1) * step + 1
    return (*_inner(box, axis, count, start, step, length), *limit(axis, 1, length, reach))


def in_slice(box: Box, axis: int, count: int, start: int, step: int, length: int) -> Box:
    """The inverse of `of_slice`."""
    reach = _rounded_up(extent_along(box, axis, length) - start, step)
    return (*_inner(box, axis, length, start, step, count), *limit(axis, 1, count, reach))


def _inner(box: Box, axis: int, whole: int, start: int, step: int, other: int) -> Box:
    """The limits that repeat along the axis, if the slice keeps to their period."""
    own = (x for x in box if x.axis == axis and x.period < whole and step == 1)
    return tuple(x for x in own if start % x.period == other % x.period == 0 and x.period < other)
