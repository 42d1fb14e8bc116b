"""Tells when a frozen tensor has been written, without reading all of it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..ir.ops.strided import Geometry
from ..ir.program import writes
from .arrays import memory_at
from .internals import versions_of

if TYPE_CHECKING:
    from torch import Tensor

# Each sample misses the cache on every call, so there are few. They lie this far into a tensor.
_PLACES = (0.1327, 0.3819, 0.6529, 0.8861)
_SAMPLE_BYTES = 32
_MAX_WHOLE_BYTES, _MAX_WHOLE_VECTOR_BYTES = 256, 64 << 10


class Stamps:
    """A stamp for each tensor, which changes with a write that torch or `writes` has counted.

    No counter shows a write through `.data`, by a collective or by another process, or a batch
    norm's update of its statistics. So a stamp also has a few samples, or all of a short vector.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """They have version counters, and keep their addresses while this is used."""
        self._tensors = tensors
        self._counts = [writes.counts_of(x.untyped_storage()) for x in tensors]
        whole, sampled = {}, {}
        for number, x in enumerate(tensors):
            nbytes = x.nbytes if x.is_contiguous() else Geometry.of(x).span * x.itemsize
            if nbytes <= (_MAX_WHOLE_BYTES if x.ndim > 1 else _MAX_WHOLE_VECTOR_BYTES):
                whole[number] = memory_at(x.data_ptr(), nbytes, x)
            else:
                sampled[number] = _sample_rows(x, nbytes)
        self._positions, self._whole = [*whole, *sampled], [*whole.values()]
        # One array covers all samples and the gaps between them, so that one `take` reads them.
        rows = np.array([*sampled.values()], np.intp)
        first, stop = (int(rows.min()), int(rows.max()) + 1) if sampled else (0, 0)
        memory = memory_at(first * _SAMPLE_BYTES, (stop - first) * _SAMPLE_BYTES, tensors)
        self._memory = np.frombuffer(memory, f"V{_SAMPLE_BYTES}")
        self._rows = rows - first
        self._seen: object = None
        self._stamps: list[Hashable] = []

    def now(self) -> list[Hashable]:
        """Gives the same list again until a stamp changes."""
        latest, versions = writes.latest, versions_of(self._tensors)
        samples = self._memory.take(self._rows)
        seen = latest, versions, b"".join(self._whole), samples.tobytes()
        if seen != self._seen:
            found = [*map(bytes, self._whole), *(x.tobytes() for x in samples)]
            contents = dict(zip(self._positions, found, strict=True))
            stamps: list[Hashable] = [
                (version, tuple(self._counts[n].items()), contents[n])
                for n, version in enumerate(versions)
            ]
            self._stamps, self._seen = self._stamps if stamps == self._stamps else stamps, seen
        return self._stamps


def _sample_rows(x: Tensor, nbytes: int) -> list[int]:
    """The addresses of its samples, over `_SAMPLE_BYTES`. Each lies within its `nbytes`."""
    offsets = [int(x.numel() * place) for place in _PLACES]
    if not x.is_contiguous():
        offsets = np.dot(x.stride(), np.unravel_index(offsets, x.shape)).tolist()
    start, itemsize = x.data_ptr(), x.itemsize
    first, last = -(-start // _SAMPLE_BYTES), (start + nbytes) // _SAMPLE_BYTES - 1
    return [min(max((start + n * itemsize) // _SAMPLE_BYTES, first), last) for n in offsets]
