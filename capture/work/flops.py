"""The FLOPs of an eager op, by the rules by which `ir/cost.py` counts those of a graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..internals import Op
from ..schemas import signature
from .internals import stored_values

Count = Callable[[Sequence[Any], Any], int]
"""From an op's positional arguments and its result."""

# An op with one of these words in its name only makes or moves data.
_MOVEMENT = {"empty", "zero", "zeros", "ones", "full", "fill", "copy", "clone", "cat", "stack"}
_MOVEMENT |= {"view", "pad", "flip", "roll", "repeat", "split", "slice", "select", "lift", "set"}
_MOVEMENT |= {"gather", "index", "embedding", "resize", "detach", "alias", "scalar", "is"}


def _elements(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_elements, value))
    if not isinstance(value, Tensor) or value.is_nested:
        return 0
    return value.numel() if value.layout is torch.strided else _stored(value)


def _stored(tensor: Tensor) -> int:
    return tensor.numel() if tensor.is_mkldnn else stored_values(tensor)


def _product(first: int) -> Count:
    """For a product whose factors are the arguments from `first` on."""

    def count(args: Sequence[Any], _: Any) -> int:
        left, right = args[first : first + 2]
        if left.is_nested or right.is_nested:
            return 0
        if right.layout is not torch.strided:
            return 2 * _elements(right) * left.shape[-2]
        return 2 * _elements(left) * (right.shape[-1] if right.dim() > 1 else 1)

    return count


def _convolution(image: Tensor, weight: Tensor, result: Tensor, is_transposed: bool) -> int:
    return 2 * (image if is_transposed else result).numel() * math.prod(weight.shape[1:])


def _attention(first: int, products: int) -> Count:
    return lambda args, _: 2 * products * _elements(args[first]) * args[first + 1].size(-2)


def _recurrence(passes: int) -> Count:
    def count(args: Sequence[Any], _: Any) -> int:
        return 2 * passes * math.prod(args[0].shape[:-1]) * _elements(args[1:3])

    return count


_COUNTS: dict[str, Count] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "int_mm", "scaled_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "sparse_addmm"), _product(1)),
    "convolution": lambda args, result: _convolution(args[0], args[1], result, args[6]),
    "convolution_backward": lambda args, _: (
        sum(args[10][:2]) * _convolution(args[1], args[2], args[0], args[7])
    ),
    "mkldnn_rnn_layer": _recurrence(1),
    "mkldnn_rnn_layer_backward": _recurrence(2),
}


@functools.cache
def counter_for(op: Op) -> Count | None:
    """None if the op does no arithmetic."""
    name = op.overloadpacket.__name__.strip("_")
    if name in _COUNTS:
        return _COUNTS[name]
    if name.startswith("scaled_dot_product"):
        return _attention(1, 5) if name.endswith("backward") else _attention(0, 2)
    is_free = op.namespace in ("prim", "profiler") or signature(op).is_view
    if is_free or not _MOVEMENT.isdisjoint(name.split("_")):
        return None
    return lambda args, result: max(map(_elements, (result, *args)))
