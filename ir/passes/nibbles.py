"""Holds int8 weights whose values fit four bits as eight to an int32, the first in the lowest."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import numpy as np

from .. import ops
from ..graph import Graph, Role
from ..types import INT8, INT32, UINT8, Array, TensorType
from ..value import Value
from .rewrite import Rules, rewrite

_PER_WORD = 8
_MIN_ELEMENTS = 4096
_TO_THE_TOP = np.arange(28, -1, -4, dtype=INT32)


def could_be_nibbles(type: TensorType) -> bool:
    is_large = type.ndim > 1 and type.size >= _MIN_ELEMENTS
    return type.dtype == INT8 and is_large and type.shape[-1] % _PER_WORD == 0


def are_nibbles(array: Array) -> bool:
    return bool(array.min() >= -8 and array.max() < 8)


def packed_type(type: TensorType) -> TensorType:
    return TensorType(INT32, (*type.shape[:-1], type.shape[-1] // _PER_WORD))


def to_nibbles(array: Array) -> Array:
    bits = array.view(UINT8)
    return np.ascontiguousarray((bits[..., ::2] & 15) | (bits[..., 1::2] << 4)).view(INT32)


def from_nibbles(words: Value) -> Value:
    spread = ops.reshape(words, (*words.shape, 1))
    signed = ops.shift_right(ops.shift_left(spread, ops.constant(_TO_THE_TOP)), 28)
    return ops.reshape(ops.cast(signed, INT8), (*words.shape[:-1], words.shape[-1] * _PER_WORD))


def with_nibbles(graph: Graph, positions: Container[int]) -> Graph:
    """The state at these positions, which it must not write, becomes `to_nibbles` of it."""
    state = enumerate(graph.inputs_of(Role.STATE))
    words = {x: ops.placeholder(*packed_type(x.type)) for n, x in state if n in positions}
    inputs = [replace(x, value=words.get(x.value, x.value)) for x in graph.inputs]
    unpacked = {x: from_nibbles(own) for x, own in words.items()}
    return rewrite(replace(graph, inputs=inputs), Rules(), unpacked)
