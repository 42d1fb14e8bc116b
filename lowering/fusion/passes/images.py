"""Images as the convolution kernels read them: channels last, and padded once in memory."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir import ops
from ....ir.value import Value
from ..ops import marked_pad, stored

# Pixels a multiple of this many channels apart compete for the same few sets of the cache.
_CONFLICTING_CHANNELS = 128
_SPARE_CHANNELS = 16


def channels_last(x: Value) -> Value:
    return ops.move_axis(ops.widen(x), 1, -1)


def padded(image: Value, padding: Sequence[tuple[int, int]], is_marked: bool = False) -> Value:
    if not any(map(any, padding)):
        return image
    channels = image.shape[-1]
    spare = _SPARE_CHANNELS * (channels % _CONFLICTING_CHANNELS == 0)
    amounts = [(0, 0, 0), *((before, after, 0) for before, after in padding), (0, spare, 0)]
    pad = marked_pad if is_marked else ops.pad
    return ops.narrow(stored(pad(image, amounts)), image.ndim - 1, 0, channels)
