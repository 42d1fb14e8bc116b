"""Which sizes share a piece of code."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

from ...ir.graph import Graph
from ...ir.sizes import bind, is_symbolic
from ...ir.sizes.dimensions import Dimensions, Ranges

# Small sizes cost little whatever their range, so one range reaches this far.
_FIRST_END = 32
# So many sizes from each end of a range stand for all of it.
_EDGE = 8


def _doubling(size: int) -> tuple[int, int]:
    """Up to each power of two."""
    high = 1 << (size - 1).bit_length()
    return high // 2 + 1, high


def _wide(size: int) -> tuple[int, int]:
    """1, then 2 to 32, and from there up to each power of two."""
    return (2, _FIRST_END) if 1 < size <= _FIRST_END else _doubling(size)


def _narrow(size: int) -> tuple[int, int]:
    """Up to each power of two, and to the middle between two of them."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return (size - 1) // step * step + 1, (size + step - 1) // step * step


# Each way to divide the sizes, and the largest padded value that it is used for. With larger ones,
# narrower ranges leave less memory unused, and a compilation is short beside the calls.
_DIVISIONS = (_wide, 16 << 20), (_doubling, 128 << 20), (_narrow, math.inf)


def end_of_range(size: int) -> int:
    return _wide(size)[1]


class Buckets:
    """The ranges depend on no earlier call, so a file can hold the code for each."""

    def __init__(self, graph: Graph, dimensions: Dimensions, stated: Ranges) -> None:
        """No range reaches across an end of those that the user has `stated`."""
        self._types = [*{x.type: None for x in graph.nodes if is_symbolic(x.shape)}]
        self._assumed, self._stated = dimensions.limits(), stated

    def around(self, sizes: Mapping[str, int], is_narrow: bool) -> Ranges:
        for divide, most_bytes in _DIVISIONS[-1:] if is_narrow else _DIVISIONS:
            ranges = {name: self._cut(name, n, *divide(n)) for name, n in sorted(sizes.items())}
            if (
                self._largest_bytes({name: high for name, (_, high) in ranges.items()})
                <= most_bytes
            ):
                break
        return ranges

    def _cut(self, name: str, size: int, low: int, high: int) -> tuple[int, int]:
        for ends in (self._assumed.get(name), self._stated.get(name)):
            if ends is not None and ends[0] <= size <= ends[1]:
                low, high = max(low, ends[0]), min(high, ends[1])
        return low, high

    def _largest_bytes(self, sizes: Mapping[str, int]) -> int:
        try:
            found = [math.prod(bind(x.shape, sizes)) * x.dtype.itemsize for x in self._types]
        except (ArithmeticError, ValueError):
            return 0
        return max(found, default=0)


def samples(ranges: Ranges) -> Iterator[dict[str, int]]:
    """Sizes within `ranges` that meet every bucket, with both of its ends."""
    edge = _EDGE if len(ranges) <= 2 else 1

    def along(low: int, high: int) -> Iterator[int]:
        while low <= high:
            whole = range(low, min(_narrow(low)[1], high) + 1)
            yield from sorted({*whole[:edge], *whole[-edge:]})
            low = whole.stop

    points = itertools.product(*(along(*ends) for ends in ranges.values()))
    return (dict(zip(ranges, point, strict=True)) for point in points)


def describe_ranges(ranges: Ranges) -> str:
    return " and ".join(
        f"{name} {low}" if low == high else f"{name} {low} to {high}"
        for name, (low, high) in ranges.items()
    )
