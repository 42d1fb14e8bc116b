"""Convolution and its two gradients, as composites that expand to matrix products.

Inputs are [batch, channels, *spatial] and weights [out channels, channels / groups, *window].
As with `dot`, 16-bit floats give a float32 result.
"""

from __future__ import annotations

import math

from ..registry import define, require
from ..types import Shape, TensorType, widened
from ..value import Value, apply
from .contraction import dot
from .movement import concat, move_axis, narrow, reshape, transpose
from .window import Window as Window


def _infer_conv(x: TensorType, weight: TensorType, *, window: Window, groups: int) -> TensorType:
    require(x.dtype == weight.dtype, "the operands differ in type")
    require(weight.shape[2:] == window.size, "the weight does not fit the window")
    require(x.shape[1] == weight.shape[1] * groups, "the channels do not fit the groups")
    spatial = window.output_shape(x.shape[2:])
    return TensorType(widened(x.dtype), (x.shape[0], weight.shape[0], *spatial))


def _infer_gradient(
    grad: TensorType, other: TensorType, *, shape: Shape, **_: object
) -> TensorType:
    require(grad.dtype == other.dtype, "the operands differ in type")
    return TensorType(widened(grad.dtype), shape)


def _rows(x: Value, groups: int) -> Value:
    """Channels-last `x` as [positions, groups, channels of a group]."""
    return reshape(x, (math.prod(x.shape[:-1]), groups, x.shape[-1] // groups))


def _patches(x: Value, window: Window, groups: int) -> Value:
    """[positions, groups, taps * channels of a group]: the im2col matrix."""
    return concat([_rows(tap, groups) for tap in window.taps(move_axis(x, 1, -1), 1)], 2)


def _filters(weight: Value, groups: int) -> Value:
    """[groups, out channels of a group, taps * channels of a group]."""
    shape = (groups, weight.shape[0] // groups, math.prod(weight.shape[1:]))
    return reshape(move_axis(weight, 1, -1), shape)


def _image(rows: Value, shape: Shape) -> Value:
    """[groups, positions, channels of a group] as a channels-last tensor for `shape`."""
    return reshape(transpose(rows, (1, 0, 2)), (shape[0], *shape[2:], shape[1]))


def _conv(x: Value, weight: Value, *, window: Window, groups: int) -> Value:
    rows = dot(_patches(x, window, groups), _filters(weight, groups), ([2], [2]), ([1], [0]))
    shape = _infer_conv(x.type, weight.type, window=window, groups=groups).shape
    return move_axis(_image(rows, shape), -1, 1)


def _input_grad(grad: Value, weight: Value, *, shape: Shape, window: Window, groups: int) -> Value:
    rows = _rows(move_axis(grad, 1, -1), groups)
    patches = dot(rows, _filters(weight, groups), ([2], [1]), ([1], [0]))
    width, tap_shape = weight.shape[1], (*shape[:2], *grad.shape[2:])
    taps = [
        _image(narrow(patches, 2, tap * width, width), tap_shape)
        for tap in range(math.prod(window.size))
    ]
    return move_axis(window.spread(taps, 1, shape[2:]), -1, 1)


def _weight_grad(grad: Value, x: Value, *, shape: Shape, window: Window, groups: int) -> Value:
    rows = _rows(move_axis(grad, 1, -1), groups)
    filters = dot(rows, _patches(x, window, groups), ([0], [0]), ([1], [1]))
    return move_axis(reshape(filters, (shape[0], *shape[2:], shape[1])), -1, 1)


define("conv", _infer_conv, expand=_conv)
define("conv_input_grad", _infer_gradient, expand=_input_grad)
define("conv_weight_grad", _infer_gradient, expand=_weight_grad)


def conv(x: Value, weight: Value, window: Window, groups: int) -> Value:
    return apply("conv", x, weight, window=window, groups=groups)


def conv_input_grad(grad: Value, weight: Value, shape: Shape, window: Window, groups: int) -> Value:
    """The gradient for an input of `shape`. This is also the transposed convolution."""
    return apply("conv_input_grad", grad, weight, shape=shape, window=window, groups=groups)


def conv_weight_grad(grad: Value, x: Value, shape: Shape, window: Window, groups: int) -> Value:
    return apply("conv_weight_grad", grad, x, shape=shape, window=window, groups=groups)
