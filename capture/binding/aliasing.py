"""Which tensors share memory."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.program.tensors import Overlap

T = TypeVar("T")


class Span(NamedTuple):
    """The addresses from a tensor's first byte up to its last."""

    start: int
    end: int


def extent_of(tensor: Tensor) -> int:
    """How many bytes lie from its first element to the end of its last, gaps included."""
    return tensor.nbytes if tensor.is_contiguous() else Geometry.of(tensor).span * tensor.itemsize


def span_of(tensor: Tensor) -> Span:
    start = tensor.data_ptr()
    return Span(start, start + extent_of(tensor))


class SpanIndex(Generic[T]):
    """Finds the items whose spans overlap a given one, by bisection."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._entries: list[tuple[Span, T]] = []
        self._longest = 0

    def add(self, span: Span, item: T) -> None:
        if span.end > span.start:
            position = bisect.bisect(self._starts, span.start)
            self._starts.insert(position, span.start)
            self._entries.insert(position, (span, item))
            self._longest = max(self._longest, span.end - span.start)

    def overlapping(self, span: Span) -> list[T]:
        first = bisect.bisect(self._starts, span.start - self._longest)
        last = bisect.bisect_left(self._starts, span.end) if span.end > span.start else 0
        return [item for other, item in self._entries[first:last] if other.end > span.start]


class Located(NamedTuple):
    index: int  # type: ignore[assignment]
    span: Span
    written: bool


def overlaps(tensors: Iterable[Located], earlier: SpanIndex[Located]) -> set[Overlap]:
    """Overlaps that involve a write, of `tensors` with each other and with those in `earlier`."""
    found, seen = set(), SpanIndex[Located]()
    for tensor in tensors:
        for other in earlier.overlapping(tensor.span) + seen.overlapping(tensor.span):
            if tensor.written or other.written:
                low, high = sorted((tensor, other))
                found.add((low.index, high.index, high.span.start - low.span.start))
        seen.add(tensor.span, tensor)
    return found
