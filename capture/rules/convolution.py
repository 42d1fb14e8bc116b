"""Convolution in any number of dimensions, plain and transposed."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value
from ..shapes.meta import Meta
from .layouts import channels_last_like
from .operands import per_axis
from .table import aten, equivalent, rule


class _Settings(NamedTuple):
    """The arguments that a convolution and its gradient have in common."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def window(self, weight: Value) -> ops.Window:
        stride, padding, dilation = (per_axis(x, weight.ndim - 2) for x in self[:3])
        return ops.Window(weight.shape[2:], stride, tuple((n, n) for n in padding), dilation)


def _forward_layout(described: Meta, x: Tensor, weight: Tensor, *_: Any) -> Meta | None:
    return channels_last_like(described, x, weight)


def _backward_layout(described: list[Any], grad: Tensor, x: Tensor, weight: Tensor, *_: Any) -> Any:
    return [*(channels_last_like(item, x, weight) for item in described[:2]), described[2]]


@rule(aten.convolution, layout=_forward_layout)
def convolution(out: TensorType, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    settings = _Settings(*rest)
    if x.dtype != weight.dtype:
        raise RuntimeError(
            f"Input type ({x.dtype}) and weight type ({weight.dtype}) should be the same"
        )
    if bias is not None and (bias.shape != out.shape[1:2] or bias.dtype != x.dtype):
        raise RuntimeError(f"a bias of type {bias.type} does not fit an output of type {out}")
    if min(settings.padding + settings.output_padding, default=0) < 0:
        raise RuntimeError("negative padding is not supported")
    window, groups = settings.window(weight), settings.groups
    if settings.transposed:
        y = ops.conv_input_grad(x, weight, out.shape, window, groups)
    else:
        y = ops.conv(x, weight, window, groups)
    return y if bias is None else y + ops.along(ops.cast(bias, y.dtype), 1, y.ndim)


def _without_spare_windows(
    grad: Value, window: ops.Window, output_padding: list[int]
) -> tuple[Value, ops.Window]:
    """With dilation, `output_padding` can make room for windows that no input has."""
    padding = list(window.padding)
    for axis, extra in enumerate(per_axis(output_padding, len(padding))):
        if extra >= window.stride[axis]:
            before, after = padding[axis]
            padding[axis] = before, max(after - extra, 0)
            grad = ops.narrow(grad, axis + 2, 0, grad.shape[axis + 2] - max(extra - after, 0))
    return grad, window._replace(padding=tuple(padding))


@rule(aten.convolution_backward, layout=_backward_layout)
def convolution_backward(
    out: list[TensorType], grad: Value, x: Value, weight: Value, bias_sizes: Any, *rest: Any
) -> list[Value | None]:
    settings, wanted = _Settings(*rest[:-1]), rest[-1]
    window, groups = settings.window(weight), settings.groups
    if settings.transposed:
        reached, window = _without_spare_windows(grad, window, settings.output_padding)
        x_grad = ops.conv(reached, weight, window, groups)
        weight_grad = ops.conv_weight_grad(x, reached, weight.shape, window, groups)
    else:
        x_grad = ops.conv_input_grad(grad, weight, x.shape, window, groups)
        weight_grad = ops.conv_weight_grad(grad, x, weight.shape, window, groups)
    grads = x_grad, weight_grad, ops.reduce_sum(ops.widen(grad), (0, *range(2, grad.ndim)))
    return [value if needed else None for value, needed in zip(grads, wanted, strict=True)]


@equivalent(aten._convolution.default)
def convolution_with_backend_flags(*arguments: Any) -> Tensor:
    return aten.convolution(*arguments[:9])


@equivalent(aten.conv_tbc)
def convolution_over_time(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """Takes [time, batch, channels], and weights as [taps, channels, out channels]."""
    y = aten.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, [1], [pad])
    return y.permute(2, 0, 1).contiguous()
