"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2016), where it is faster.

A tile of the image and the filter are each evaluated at a few points, multiplied there, and
interpolated back. That takes up to four times fewer multiplications, and rounds a few times more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....ir import ops
from ....ir.passes.rewrite import Rules
from ....ir.types import FLOAT32, Array, Shape, ceil_div
from ....ir.value import Value
from ...fusion.ops import mix, windows
from ...fusion.passes.images import channels_last, padded

rules = Rules()
# Interpolation points by the side of an output tile. Points near 1 round less than 0, 1, 2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_PANEL = 16
_MIN_CHANNELS = 32
# Costs in multiply-adds: to transform an element of an image, or of a filter, and to pack one.
_IMAGE_COST, _FILTER_COST, _PACKING_COST = 12, 18, 12
# Transformed filters with more elements leave the caches before they are used.
_CACHED_FILTER, _UNCACHED_FILTER_COST = 3 << 20, 60
_MIN_GAIN = 1.2


class _Transforms(NamedTuple):
    image: Array
    filter: Array
    result: Array


@functools.cache
def _transforms(side: int) -> _Transforms:
    """The Toom-Cook matrices for an output tile of this side, with infinity as the last point."""
    points = np.array(_POINTS[side], float)
    others = [np.delete(points, number) for number in range(len(points))]
    image = [*(np.append(np.poly(x)[::-1], 0) for x in others), np.poly(points)[::-1]]
    scales = np.array([np.prod(point - x) for point, x in zip(points, others, strict=True)])
    filter = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])
    result = np.vstack([np.vander(points, side, increasing=True), np.eye(side)[-1]])
    return _Transforms(np.array(image), filter, result.T)


def _tile_side(node: Value, weight: Shape, result: Shape) -> int | None:
    """The side of the cheapest output tile, or None if the direct convolution is to be used."""
    window, (outputs, inputs, *taps) = node.attrs["window"], weight
    if node.attrs.get("direct"):
        return None
    if taps != [3, 3] or max(*window.stride, *window.dilation, node.attrs["groups"]) > 1:
        return None
    has_usual_padding = all(0 <= n <= 2 for pair in window.padding for n in pair)
    if node.operands[0].dtype != FLOAT32 or not has_usual_padding:
        return None
    if min(outputs, inputs) < _MIN_CHANNELS or outputs % _PANEL or inputs % _PANEL:
        return None

    def cost(side: int) -> int:
        tiles = result[0] * math.prod(ceil_div(size, side) for size in result[2:])
        points = (side + 2) ** 2
        filters = points * inputs * outputs
        per_filter = _FILTER_COST if filters <= _CACHED_FILTER else _UNCACHED_FILTER_COST
        return points * tiles * _IMAGE_COST * (inputs + outputs) + filters * (tiles + per_filter)

    direct = 9 * inputs * outputs * (result[0] * math.prod(result[2:]) + _PACKING_COST)
    side = min(_POINTS, key=cost)
    return side if cost(side) * _MIN_GAIN < direct else None


def _at_points(image: Value, padding: Sequence[tuple[int, int]], side: int, matrix: Array) -> Value:
    """Tiles that start `side` apart, times `matrix`: [point, point, batch, tile, tile, channel]."""
    width = matrix.shape[1]
    sizes = zip(image.shape[1:3], padding, strict=True)
    lengths = [size + sum(pair) - (width - side) for size, pair in sizes]
    whole = [(low, high + -n % side) for (low, high), n in zip(padding, lengths, strict=True)]
    sliding = tuple((ceil_div(n, side), side, width, 1) for n in lengths)
    tiles = windows(padded(image, whole), 1, sliding)
    return mix(ops.transpose(tiles, (3, 4, 0, 1, 2, 5)), (0, 1), matrix)


def _convolve(
    image: Value, weight: Value, padding: Sequence[tuple[int, int]], side: int, shape: Shape
) -> Value:
    transforms, (outputs, inputs, _, _) = _transforms(side), weight.shape
    # The transformed filters are stored as panels, so that the product need not pack them.
    panels = ops.reshape(weight, (outputs // _PANEL, _PANEL, inputs, 3, 3))
    filters = mix(ops.transpose(panels, (3, 4, 0, 2, 1)), (0, 1), transforms.filter)
    images = _at_points(image, padding, side, transforms.image)
    products = ops.dot(images, filters, ([5], [3]), ([0, 1], [0, 1]))
    products = ops.reshape(products, (*products.shape[:5], outputs))
    tiles = mix(ops.transpose(products, (2, 3, 0, 4, 1, 5)), (2, 4), transforms.result)
    whole = ops.reshape(tiles, (shape[0], tiles.shape[1] * side, tiles.shape[3] * side, outputs))
    return ops.slice_region(ops.move_axis(whole, -1, 1), ops.whole_region(shape))


@rules("conv")
def _forward(node: Value) -> Value | None:
    x, weight = node.operands
    if (side := _tile_side(node, weight.shape, node.shape)) is None:
        return None
    return _convolve(channels_last(x), weight, node.attrs["window"].padding, side, node.shape)


@rules("conv_input_grad")
def _input_gradient(node: Value) -> Value | None:
    grad, weight = node.operands
    if not grad.size or (side := _tile_side(node, weight.shape, node.shape)) is None:
        return None
    sizes = zip(node.attrs["window"].padding, node.shape[2:], grad.shape[2:], strict=True)
    padding = [(2 - before, length + before - count) for (before, _), length, count in sizes]
    if min(after for _, after in padding) < 0:
        return None
    flipped = ops.reverse(ops.move_axis(weight, 0, 1), (2, 3))
    return _convolve(channels_last(grad), flipped, padding, side, node.shape)


@rules("conv_weight_grad")
def _weight_gradient(node: Value) -> Value | None:
    grad, x = node.operands
    if (side := _tile_side(node, node.shape, grad.shape)) is None:
        return None
    transforms = _transforms(side)
    grads = _at_points(channels_last(grad), [(0, 0), (0, 0)], side, transforms.result.T)
    images = _at_points(channels_last(x), node.attrs["window"].padding, side, transforms.image)
    products = ops.dot(grads, images, ([2, 3, 4], [2, 3, 4]), ([0, 1], [0, 1]))
    return mix(ops.transpose(products, (2, 3, 0, 1)), (2, 3), transforms.filter.T)
