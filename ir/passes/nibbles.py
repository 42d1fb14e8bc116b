"""Holds int8 weights whose values fit four bits as eight to an int32."""

from __future__ import annotations

import numpy as np

from .. import ops
from ..types import INT8, INT32, Array
from ..value import Value

_SHIFTS = np.arange(0, 32, 4, dtype=INT32)


def to_nibbles(array: Array) -> Array:
    """The last axis becomes an eighth as long. Its first element has the lowest bits."""
    bits = array.view(np.uint8)
    return np.ascontiguousarray((bits[..., ::2] & 15) | (bits[..., 1::2] << 4)).view("<i4")


def from_nibbles(words: Value) -> Value:
    spread = ops.reshape(words, (*words.shape, 1))
    signed = ops.shift_right(ops.shift_left(spread, ops.constant(28 - _SHIFTS)), 28)
    return ops.reshape(ops.cast(signed, INT8), (*words.shape[:-1], words.shape[-1] * 8))
