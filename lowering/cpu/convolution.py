"""Convolution and its gradients as products with a sliding view of a channels-last image.

No im2col matrix is built, and the weights are read as PyTorch holds them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.ops.window import Window
from ...ir.passes.rewrite import Rules
from ...ir.types import Shape, widened
from ...ir.value import Value
from ..fusion.ops import stored, windows

rules = Rules()
# Pixels a multiple of this many channels apart compete for the same few sets of the cache.
_CONFLICTING_CHANNELS = 128
_SPARE_CHANNELS = 16


def channels_last(x: Value) -> Value:
    return ops.move_axis(ops.cast(x, widened(x.dtype)), 1, -1)


def padded(image: Value, padding: Sequence[tuple[int, int]]) -> Value:
    if not any(map(any, padding)):
        return image
    channels = image.shape[-1]
    spare = _SPARE_CHANNELS * (channels % _CONFLICTING_CHANNELS == 0)
    amounts = [(0, 0, 0), *((before, after, 0) for before, after in padding), (0, spare, 0)]
    return ops.narrow(stored(ops.pad(image, amounts)), image.ndim - 1, 0, channels)


def _patches(x: Value, window: Window) -> Value:
    """[batch, *positions, *taps, channels]."""
    sliding = zip(
        window.output_shape(x.shape[2:]), window.stride, window.size, window.dilation, strict=True
    )
    return windows(padded(channels_last(x), window.padding), 1, tuple(sliding))


def _in_groups(x: Value, axis: int, groups: int) -> Value:
    return ops.reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))


def _filtered(patches: Value, filters: Value) -> Value:
    """`filters` are [groups, out channels, in channels, *taps]. The result is channels-last."""
    (groups, outputs, inputs), rank = filters.shape[:3], filters.ndim - 3
    taps = range(rank + 1, 2 * rank + 1)
    if outputs == inputs == 1:
        weights = stored(ops.move_axis(ops.reshape(filters, (groups, *filters.shape[3:])), 0, -1))
        return ops.reduce_sum(patches * weights, taps)
    contract = (2 * rank + 2, *taps), range(2, rank + 3)
    product = ops.dot(
        _in_groups(patches, 2 * rank + 1, groups), filters, contract, ([2 * rank + 1], [0])
    )
    return ops.reshape(
        ops.move_axis(product, 0, -2), (*patches.shape[: rank + 1], groups * outputs)
    )


def _filters(weight: Value, groups: int) -> Value:
    return _in_groups(ops.cast(weight, widened(weight.dtype)), 0, groups)


@rules("conv", "conv_input_grad", "conv_weight_grad")
def _of_nothing(node: Value) -> Value | None:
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
        return ops.reshape(
            ops.move_axis(ops.reduce_sum(patches * spread, summed), -1, 0), node.shape
        )
    grad, patches = _in_groups(grad, rank + 1, groups), _in_groups(patches, 2 * rank + 1, groups)
    # Channels have to come before taps. That is done to the smaller of the patches and the result.
    reorder_first = math.prod(grad.shape[:-2]) <= 1.5 * grad.shape[-1]
    if reorder_first:
        patches = ops.move_axis(patches, -1, rank + 1)
    product = ops.dot(grad, patches, (summed, summed), ([rank + 1], [2 * rank + 1 + reorder_first]))
    return ops.reshape(product if reorder_first else ops.move_axis(product, -1, 2), node.shape)


class _Phase(NamedTuple):
    """The taps that reach every `stride`th input position, from one of the first `stride` on."""

    taps: tuple[int, int, int]
    """The first, their number, and the step between them."""
    start: int
    """The output position from which the first tap reaches the phase's first position."""
    gap: int
    """How far that position moves with each further tap."""


def _phases(size: int, stride: int, before: int, dilation: int) -> list[_Phase | None]:
    phases: list[_Phase | None] = []
    common = math.gcd(stride, dilation)
    for residue in range(stride):
        taps = [tap for tap in range(size) if (residue + before - tap * dilation) % stride == 0]
        start = (residue + before - taps[0] * dilation) // stride if taps else 0
        phases.append(
            _Phase((taps[0], len(taps), stride // common), start, -dilation // common)
            if taps
            else None
        )
    return phases


@rules("conv_input_grad")
def _input_gradient(node: Value) -> Value:
    """One convolution for each residue of the stride, so that no inserted zero is multiplied."""
    grad, window, rank = channels_last(node.operands[0]), node.attrs["window"], node.ndim - 2
    filters = ops.move_axis(_filters(node.operands[1], node.attrs["groups"]), 1, 2)
    if window.size == window.stride and max(window.dilation) == 1 and filters.shape[0] == 1:
        return _tiled_gradient(grad, filters, window, node.shape)
    counts = [
        -(-length // stride) for length, stride in zip(node.shape[2:], window.stride, strict=True)
    ]
    phases = [
        _phases(size, stride, before, gap)
        for size, stride, (before, _), gap in zip(*window, strict=True)
    ]
    padding = []
    for own, count, length in zip(phases, counts, grad.shape[1:], strict=False):
        lowest = min(x.start + (x.taps[1] - 1) * x.gap for x in own if x)
        padding.append((max(-lowest, 0), max(max(x.start for x in own if x) + count - length, 0)))
    source, parts = padded(grad, padding), []
    for combination in itertools.product(*phases):
        chosen = [phase for phase in combination if phase is not None]
        if len(chosen) < rank:
            parts.append(ops.full((node.shape[0], *counts, node.shape[1]), 0, node.dtype))
            continue
        sliding = tuple(
            (count, 1, x.taps[1], x.gap) for count, x in zip(counts, chosen, strict=True)
        )
        starts = tuple(x.start + before for x, (before, _) in zip(chosen, padding, strict=True))
        region = (*ops.whole_region(filters.shape[:3]), *(x.taps for x in chosen))
        parts.append(
            _filtered(windows(source, 1, sliding, starts), ops.slice_region(filters, region))
        )
    for axis, stride in reversed(list(enumerate(window.stride, 1))):
        parts = [
            _interleaved(parts[i : i + stride], axis, node.shape[axis + 1])
            for i in range(0, len(parts), stride)
        ]
    return ops.move_axis(parts[0], -1, 1)


def _interleaved(parts: Sequence[Value], axis: int, length: int) -> Value:
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    return ops.narrow(ops.reshape(ops.stack(parts, axis + 1), shape), axis, 0, length)


def _tiled_gradient(grad: Value, filters: Value, window: Window, shape: Shape) -> Value:
    """The windows lie side by side, so each output position gives one whole tile."""
    rank = len(window.size)
    weights = ops.move_axis(ops.reshape(filters, filters.shape[1:]), 0, -1)
    tiles = ops.dot(grad, weights, ([rank + 1], [0]))
    paired = (axis for first in range(1, rank + 1) for axis in (first, first + rank))
    covered = [count * size for count, size in zip(grad.shape[1:], window.size, strict=False)]
    image = ops.reshape(
        ops.transpose(tiles, (0, *paired, 2 * rank + 1)), (shape[0], *covered, shape[1])
    )
    margins = zip(window.padding, shape[2:], covered, strict=True)
    amounts = [(-before, length + before - reach, 0) for (before, _), length, reach in margins]
    return ops.move_axis(ops.pad(image, [(0, 0, 0), *amounts, (0, 0, 0)]), -1, 1)
