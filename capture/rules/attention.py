"""The fused kernel of `scaled_dot_product_attention`. Its unfused path consists of other ops."""

from __future__ import annotations

from typing import Any

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value, apply
from ..context import current
from .table import aten, rule


def _fused(
    op: str,
    operands: list[Value],
    rate: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
    **attrs: Any,
) -> Value:
    """`operands` end with the query, the key and the value."""
    scale = operands[-3].shape[-1] ** -0.5 if scale is None else scale
    operands = operands if mask is None else [*operands, mask]
    if not rate:
        return apply(op, *operands, causal=causal, scale=scale, **attrs)
    # Reached through `patches/kernels/attention.py`, which gives both passes the same stream.
    bits = current().randomness.bits(())
    attrs |= {"stream": bits.attrs["stream"], "causal": causal, "scale": scale, "rate": rate}
    return apply(f"dropout_{op}", *bits.operands, *operands, **attrs)


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    out: list[TensorType], query: Value, key: Value, value: Value, *settings: Any
) -> tuple[Value, ...]:
    return ops.results(_fused("attention", [query, key, value], *settings))


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(out: list[TensorType], grad: Value, *arguments: Any) -> tuple[Value, ...]:
    query, key, value, output, log_total, *settings = arguments
    operands = [grad, output, log_total, query, key, value]
    return ops.results(_fused("attention_grad", operands, *settings))


def bias_grad(operands: list[Value], rate: float, causal: bool, scale: float | None) -> Value:
    """The result that ATen's backward op lacks. `operands` are those of `attention_grad`."""
    *operands, bias = operands
    shape = (*[1] * (4 - bias.ndim), *bias.shape)
    settings = rate, causal, bias, scale
    grad = _fused("attention_bias_grad", operands, *settings, shape=shape, dtype=bias.dtype)
    return ops.reshape(grad, bias.shape)
