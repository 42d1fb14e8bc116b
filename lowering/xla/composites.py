"""Where XLA does better with a composite than with its reference expansion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ir import ops, traits, types
from ...ir.ops import Window
from ...ir.ops.convolution import for_any_method, forward_roles
from ...ir.passes.rewrite import Rules
from ...ir.registry import OPS
from ...ir.types import Shape
from ...ir.value import Value
from .primitives import barrier, lowers

# Up to this many taps, a pooling's expansion fuses into one loop with its neighbours.
_MAX_EXPANDED_TAPS = 27
_MAX_CONVOLUTION_TAPS = 49
_MAX_PATCH_BYTES = 256 << 20
_MIN_COPIED_ELEMENTS = 1 << 16


def is_claimed(node: Value) -> bool:
    if node.op == "loop":
        return node.attrs["length"] > 0
    if node.op == "sum_pool":
        return math.prod(node.attrs["window"].size) > _MAX_EXPANDED_TAPS
    return is_float_convolution(node) and _is_too_large_to_expand(node)


def is_float_convolution(node: Value) -> bool:
    return node.op in traits.CONVOLUTION and types.is_float(node.dtype)


def _is_too_large_to_expand(node: Value) -> bool:
    """XLA's own convolution is slower, but needs no im2col matrix and no code for each tap."""
    taps = math.prod(node.attrs["window"].size)
    image, _, output = forward_roles(node.op, node, *node.operands)
    patches = taps * output.size // max(output.shape[1], 1) * image.shape[1]
    return taps > _MAX_CONVOLUTION_TAPS or patches * node.dtype.itemsize > _MAX_PATCH_BYTES


rules = Rules()


@rules("reshape")
def _interleave_by_copying(node: Value) -> Value | None:
    """Keeps a large interleaving out of fused loops, where its branches stop vectorization."""
    (x,) = node.operands
    if x.op != "concat" or x.shape[x.attrs["axis"]] != len(x.operands) or x.ndim < 4:
        return None
    if x.size < _MIN_COPIED_ELEMENTS:
        return None
    (joined,) = barrier(x.with_operands(barrier(*x.operands)))
    return ops.reshape(joined, node.shape)


@rules("conv_weight_grad")
def _make_patches_again(node: Value) -> Value | None:
    """Rebuilds the im2col matrix: kept from the forward pass, it is nine times the activations."""
    if is_claimed(node) or math.prod(node.attrs["window"].size) == 1:
        return None
    operands = [ops.move_axis(x, 0, -1) for x in node.operands]
    grad, x = (ops.move_axis(x, -1, 0) for x in barrier(*operands))
    return OPS[node.op].expand(grad, x, **node.attrs)  # type: ignore[misc]


@for_any_method
def _conv(x: Array, weight: Array, *, window: Window, groups: int) -> Array:
    return lax.conv_general_dilated(
        x,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
        preferred_element_type=types.widened(x.dtype),
    )


lowers("conv")(_conv)


def _transposed(linear: Callable[[Array], Array], shape: Shape, grad: Array) -> Array:
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, grad.dtype))(grad)[0]


def _wide(x: Array) -> Array:
    return lax.convert_element_type(x, types.widened(x.dtype))


@lowers("conv_input_grad")
def _conv_input_grad(grad: Array, weight: Array, *, shape: Shape, **settings: Any) -> Array:
    """XLA puts zeros around and between the elements of `grad`: only finite weights allow that."""

    def spread(grad: Array, weight: Array) -> Array:
        def forward(x: Array) -> Array:
            # A transposed convolution's output padding can leave room for windows that it lacks.
            return lax.slice(_conv(x, weight, **settings), (0,) * grad.ndim, grad.shape)

        return _transposed(forward, shape, grad)

    def spread_any_weights(grad: Array, weight: Array) -> Array:
        # The terms with an infinite or NaN weight give an infinity if they all agree, and else NaN.
        count = spread(jnp.ones_like(grad), (~jnp.isfinite(weight)).astype(weight.dtype))
        signs = spread(jnp.sign(grad), jnp.where(jnp.isinf(weight), jnp.sign(weight), 0))
        odd_sum = jnp.where(abs(abs(signs) - count) < 0.5, signs * np.inf, np.nan)
        rest = spread(grad, jnp.nan_to_num(weight, posinf=1, neginf=-1))
        return jnp.where(count < 0.5, rest, rest + odd_sum)

    is_finite = jnp.isfinite(weight).all()
    return lax.cond(is_finite, spread, spread_any_weights, _wide(grad), _wide(weight))


@lowers("conv_weight_grad")
def _conv_weight_grad(grad: Array, x: Array, *, shape: Shape, **settings: Any) -> Array:
    return _transposed(lambda weight: _conv(_wide(x), weight, **settings), shape, _wide(grad))


@lowers("sum_pool")
def _sum_pool(x: Array, *, window: Window) -> Array:
    leading = x.ndim - len(window.size)
    ones, zero = (1,) * leading, np.zeros((), x.dtype)
    size, stride, dilation = ones + window.size, ones + window.stride, ones + window.dilation
    padding = ((0, 0),) * leading + window.padding
    return lax.reduce_window(x, zero, lax.add, size, stride, padding, None, dilation)
