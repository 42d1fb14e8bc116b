"""Convolutions of an image that is smaller than the window, as the last stages of a network have.

Most taps would multiply padding. Every output depends on every pixel, so this is a dense layer,
whose matrix is a sliding view of the weights.
"""

from __future__ import annotations

import math

from ....ir import ops
from ....ir.ops.window import Window
from ....ir.passes.rewrite import Rules
from ....ir.types import Shape
from ....ir.value import Value, apply
from ..ops import stored, windows
from .images import channels_last

rules = Rules()


def _used_taps(window: Window, spatial: Shape) -> list[range]:
    """For each axis, the taps that cover a pixel, and not only padding, in some window."""
    axes = zip(spatial, window.output_shape(spatial), window.stride, window.padding, strict=True)
    return [
        range(before - (count - 1) * stride, before + length)
        for length, count, stride, (before, _) in axes
    ]


def _is_dense(node: Value, spatial: Shape) -> bool:
    window = node.attrs["window"]
    is_smaller = math.prod(spatial) < math.prod(window.size)
    if not is_smaller or max(*window.dilation, node.attrs["groups"]) > 1:
        return False
    fits = zip(_used_taps(window, spatial), window.size, strict=True)
    is_inside = all(taps.start >= 0 and taps.stop <= size for taps, size in fits)
    return is_inside and all(x.size for x in (node, *node.operands))


@rules("conv", "conv_input_grad")
def _dense_layer(node: Value) -> Value | None:
    (x, weight), window, is_forward = node.operands, node.attrs["window"], node.op == "conv"
    spatial, rank = (x if is_forward else node).shape[2:], node.ndim - 2
    if not _is_dense(node, spatial):
        return None
    axes = zip(window.output_shape(spatial), window.stride, spatial, strict=True)
    sliding = tuple((count, -stride, length, 1) for count, stride, length in axes)
    starts = tuple(before for before, _ in window.padding)
    matrix = windows(ops.widen(weight), 2, sliding, starts)
    summed = (1, *range(2 + rank, 2 + 2 * rank)) if is_forward else (0, *range(2, 2 + rank))
    product = ops.dot(ops.cast(x, matrix.dtype), matrix, (range(1, 2 + rank), summed))
    return ops.move_axis(stored(channels_last(product)), -1, 1)


@rules("conv_weight_grad")
def _only_used_taps(node: Value) -> Value | None:
    (grad, x), window = node.operands, node.attrs["window"]
    if not _is_dense(node, x.shape[2:]):
        return None
    used = _used_taps(window, x.shape[2:])
    size = tuple(map(len, used))
    if size == window.size:
        return None
    padding = tuple((len(taps) - n,) * 2 for taps, n in zip(used, x.shape[2:], strict=True))
    window = window._replace(size=size, padding=padding)
    attrs = {**node.attrs, "shape": (*node.shape[:2], *size), "window": window}
    part = apply(node.op, grad, x, **attrs)
    region = (*ops.whole_region(node.shape[:2]), *((taps.start, len(taps), 1) for taps in used))
    return ops.update_slice(ops.full_like(node, 0), part, region)
