"""Convolution and its two gradients, as composites that expand to matrix products.

Inputs are [batch, channels, *spatial] and weights [out channels, channels / groups, *window].
As with `dot`, 16-bit floats give a float32 result. With the attribute `direct=True`, each product
has to be taken by itself, as the expansions do, and not by a method such as Winograd's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeVar

from ..registry import define, require
from ..traits import CONVOLUTION
from ..types import Shape, TensorType, widened
from ..value import Value, apply
from .contraction import matmul
from .elementwise import add, mul, widen
from .movement import along, move_axis, narrow, reshape, slice_at, stack
from .reduction import reduce_sum
from .window import Window as Window

_MAX_DEPTHWISE_TAPS = 49
T = TypeVar("T", Value, TensorType)
R = TypeVar("R")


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


# The expansions work on [channels, *spatial, batch]. In that layout a weight is a matrix with no
# transpose, and each tap is made of long contiguous runs even when the image is small.


def _rows(x: Value, groups: int) -> Value:
    """[groups, channels of a group, positions]."""
    positions = x.shape[0] * math.prod(x.shape[2:])
    return reshape(move_axis(x, 0, -1), (groups, x.shape[1] // groups, positions))


def _patches(x: Value, window: Window, groups: int) -> Value:
    """[groups, channels of a group * taps, positions]: the im2col matrix."""
    taps = stack(window.taps(move_axis(x, 0, -1), 1), 1)
    return reshape(taps, (groups, math.prod(taps.shape[:2]) // groups, math.prod(taps.shape[2:])))


def _filters(weight: Value, groups: int) -> Value:
    """[groups, out channels of a group, channels of a group * taps]."""
    return reshape(weight, (groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))


def _product(a: Value, b: Value, **transposes: bool) -> Value:
    if a.shape[0] == 1:
        a, b = reshape(a, a.shape[1:]), reshape(b, b.shape[1:])
    return matmul(a, b, **transposes)


def _is_depthwise(weight_shape: Shape, groups: int) -> bool:
    """Whether each channel is a weighted sum of a few of its own taps, and so needs no product."""
    return weight_shape[:2] == (groups, 1) and math.prod(weight_shape[2:]) <= _MAX_DEPTHWISE_TAPS


def _tap_weights(weight: Value) -> list[Value]:
    flat = reshape(widen(weight), (weight.shape[0], weight.size // weight.shape[0]))
    return [along(narrow(flat, 1, tap, 1), 0, weight.ndim) for tap in range(flat.shape[1])]


def _wide_batch_last(x: Value) -> Value:
    return widen(move_axis(x, 0, -1))


def _conv(x: Value, weight: Value, *, window: Window, groups: int) -> Value:
    if _is_depthwise(weight.shape, groups):
        terms = map(mul, window.taps(_wide_batch_last(x), 1), _tap_weights(weight))
        return move_axis(functools.reduce(add, terms), -1, 0)
    rows = _product(_filters(weight, groups), _patches(x, window, groups))
    batch, *rest = _infer_conv(x.type, weight.type, window=window, groups=groups).shape
    return move_axis(reshape(rows, (*rest, batch)), -1, 0)


def _input_grad(grad: Value, weight: Value, *, shape: Shape, window: Window, groups: int) -> Value:
    if _is_depthwise(weight.shape, groups):
        taps = [_wide_batch_last(grad) * factor for factor in _tap_weights(weight)]
        return move_axis(window.spread(taps, 1, shape[2:]), -1, 0)
    patches = _product(_filters(weight, groups), _rows(grad, groups), transpose_a=True)
    count, image = math.prod(window.size), (*grad.shape[2:], shape[0])
    patches = reshape(patches, (shape[1], count, *image))
    taps = [slice_at(patches, 1, tap) for tap in range(count)]
    return move_axis(window.spread(taps, 1, shape[2:]), -1, 0)


def _weight_grad(grad: Value, x: Value, *, shape: Shape, window: Window, groups: int) -> Value:
    if _is_depthwise(shape, groups):
        grad, taps = _wide_batch_last(grad), window.taps(_wide_batch_last(x), 1)
        return reshape(stack([reduce_sum(grad * tap, range(1, x.ndim)) for tap in taps], 1), shape)
    patches = _patches(x, window, groups)
    return reshape(_product(_rows(grad, groups), patches, transpose_b=True), shape)


def forward_roles(op: str, result: T, a: T, b: T) -> tuple[T, T, T]:
    """Orders an op's result and operands as the forward convolution's input, weight and output."""
    if op == "conv":
        return a, b, result
    return (result, b, a) if op == "conv_input_grad" else (b, result, a)


def for_any_method(function: Callable[..., R]) -> Callable[..., R]:
    """Lets a function of a convolution's operands and attributes take `direct`, and ignore it."""
    return lambda *operands, direct=False, **attrs: function(*operands, **attrs)


def _define(op: str, infer: Callable[..., TensorType], expand: Callable[..., Value]) -> None:
    def flops(*types: TensorType, **_: object) -> int:
        _image, weight, output = forward_roles(op, *types)
        return 2 * output.size * math.prod(weight.shape[1:])

    define(
        op, for_any_method(infer), expand=for_any_method(expand), traits=[CONVOLUTION], flops=flops
    )


_define("conv", _infer_conv, _conv)
_define("conv_input_grad", _infer_gradient, _input_grad)
_define("conv_weight_grad", _infer_gradient, _weight_grad)


def conv(x: Value, weight: Value, window: Window, groups: int) -> Value:
    return apply("conv", x, weight, window=window, groups=groups)


def conv_input_grad(grad: Value, weight: Value, shape: Shape, window: Window, groups: int) -> Value:
    """The gradient for an input of `shape`. This is also the transposed convolution."""
    return apply("conv_input_grad", grad, weight, shape=shape, window=window, groups=groups)


def conv_weight_grad(grad: Value, x: Value, shape: Shape, window: Window, groups: int) -> Value:
    return apply("conv_weight_grad", grad, x, shape=shape, window=window, groups=groups)
