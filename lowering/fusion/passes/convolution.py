"""Convolution and its gradients as products with a sliding view of a channels-last image.

No im2col matrix is built, and the weights are read as PyTorch holds them.
"""

from __future__ import annotations

import math

from ....ir import ops, traits
from ....ir.ops.window import Window
from ....ir.passes.rewrite import Rules
from ....ir.types import Shape, is_float
from ....ir.value import Value
from ..ops import mosaic, padded_dot, stored, times_unless_padding, windows
from .images import channels_last, padded

rules = Rules()


def _patches(x: Value, window: Window) -> Value:
    """A view of every window of `x`, as [batch, *positions, *taps, channels]."""
    counts = window.output_shape(x.shape[2:])
    sliding = zip(counts, window.stride, window.size, window.dilation, strict=True)
    return windows(padded(channels_last(x), window.padding), 1, tuple(sliding))


def _in_groups(x: Value, axis: int, groups: int) -> Value:
    return ops.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _filtered(patches: Value, filters: Value, skips_padding: bool = False) -> Value:
    """`filters` are [groups, out channels, in channels, *taps]. The result is channels-last."""
    (groups, outputs, inputs), rank = filters.shape[:3], filters.ndim - 3
    taps = range(rank + 1, 2 * rank + 1)
    if outputs == inputs == 1:
        weights = stored(ops.move_axis(ops.reshape(filters, (groups, *filters.shape[3:])), 0, -1))
        multiply = times_unless_padding if skips_padding else ops.mul
        return ops.reduce_sum(multiply(patches, weights), taps)
    contract = (2 * rank + 2, *taps), tuple(range(2, rank + 3))
    grouped = _in_groups(patches, 2 * rank + 1, groups)
    dot = padded_dot if skips_padding else ops.dot
    product = ops.move_axis(dot(grouped, filters, contract, ((2 * rank + 1,), (0,))), 0, -2)
    return ops.reshape(product, (*patches.shape[: rank + 1], groups * outputs))


def _filters(weight: Value, groups: int) -> Value:
    return _in_groups(ops.widen(weight), 0, groups)


@rules(*traits.CONVOLUTION)
def _empty_convolution(node: Value) -> Value | None:
    return None if all(x.size for x in (node, *node.operands)) else ops.full_like(node, 0)


@rules("conv")
def _forward(node: Value) -> Value:
    x, weight = node.operands
    result = _filtered(_patches(x, node.attrs["window"]), _filters(weight, node.attrs["groups"]))
    return ops.move_axis(result, -1, 1)


@rules("conv_weight_grad")
def _weight_gradient(node: Value) -> Value:
    (grad, x), groups, rank = node.operands, node.attrs["groups"], node.ndim - 2
    grad, patches, summed = channels_last(grad), _patches(x, node.attrs["window"]), range(rank + 1)
    if node.shape[:2] == (groups, 1):
        spread = ops.reshape(grad, (*grad.shape[:-1], *[1] * rank, groups))
        sums = ops.reduce_sum(patches * spread, summed)
        return ops.reshape(ops.move_axis(sums, -1, 0), node.shape)
    grad, patches = _in_groups(grad, rank + 1, groups), _in_groups(patches, 2 * rank + 1, groups)
    # A weight has its channels before its taps. Transpose the smaller of patches and result.
    reorder_first = math.prod(grad.shape[:-2]) <= 1.5 * grad.shape[-1]
    if reorder_first:
        patches = ops.move_axis(patches, -1, rank + 1)
    product = ops.dot(grad, patches, (summed, summed), ([rank + 1], [2 * rank + 1 + reorder_first]))
    return ops.reshape(product if reorder_first else ops.move_axis(product, -1, 2), node.shape)


@rules("conv_input_grad")
def _input_gradient(node: Value) -> Value:
    """One convolution for each residue of the stride, so that no inserted zero is multiplied."""
    grad, window = channels_last(node.operands[0]), node.attrs["window"]
    filters = ops.move_axis(_filters(node.operands[1], node.attrs["groups"]), 1, 2)
    if window.size == window.stride and max(window.dilation) == 1 and filters.shape[0] == 1:
        return _tiled_gradient(grad, filters, window, node.shape)
    pieces = list(window.phases(node.shape[2:]))
    padding = []
    for axis, length in enumerate(grad.shape[1:-1]):
        reaching = [piece[axis] for piece in pieces if piece[axis].taps]
        lowest = min((x.window_of(x.taps[-1]) for x in reaching), default=0)
        highest = max((x.start + x.positions for x in reaching), default=0)
        padding.append((max(-lowest, 0), max(highest - length, 0)))
    # Unlike the padding of a convolution, this is no part of the op's meaning.
    skips_padding = is_float(node.dtype) and any(map(any, padding))
    source, parts = padded(grad, padding, skips_padding), {}
    for piece in pieces:
        if all(x.taps for x in piece):
            sliding = tuple((x.positions, 1, len(x.taps), x.gap) for x in piece)
            starts = tuple(x.start + before for x, (before, _) in zip(piece, padding, strict=True))
            taps = ((x.taps.start, len(x.taps), x.taps.step) for x in piece)
            chosen = ops.slice_region(filters, (*ops.whole_region(filters.shape[:3]), *taps))
            part = _filtered(windows(source, 1, sliding, starts), chosen, skips_padding)
        else:
            shape = (node.shape[0], *(x.positions for x in piece), node.shape[1])
            part = ops.full(shape, 0, node.dtype)
        parts[(0, 1), *((x.residue, x.stride) for x in piece), (0, 1)] = part
    return ops.move_axis(mosaic(parts, (node.shape[0], *node.shape[2:], node.shape[1])), -1, 1)


def _tiled_gradient(grad: Value, filters: Value, window: Window, shape: Shape) -> Value:
    """The input gradient where windows do not overlap: each output position gives one tile."""
    rank = len(window.size)
    weights = ops.move_axis(ops.reshape(filters, filters.shape[1:]), 0, -1)
    tiles = ops.dot(grad, weights, ([rank + 1], [0]))
    paired = (axis for first in range(1, rank + 1) for axis in (first, first + rank))
    covered = [count * size for count, size in zip(grad.shape[1:], window.size, strict=False)]
    tiles = ops.transpose(tiles, (0, *paired, 2 * rank + 1))
    image = ops.reshape(tiles, (shape[0], *covered, shape[1]))
    margins = zip(window.padding, shape[2:], covered, strict=True)
    amounts = [(-before, length + before - reach, 0) for (before, _), length, reach in margins]
    return ops.move_axis(ops.pad(image, [(0, 0, 0), *amounts, (0, 0, 0)]), -1, 1)
