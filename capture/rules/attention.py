"""The fused kernel of `scaled_dot_product_attention`. Its unfused path consists of other ops."""

from __future__ import annotations

from typing import Any

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value, apply
from ..context import current
from .table import aten, rule


def _scale(query: Value, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _with_dropout(op: str, operands: list[Value], **attrs: Any) -> tuple[Value, ...]:
    """Reached through `patches/kernels/attention.py`, which gives both passes the same stream."""
    bits = current().randomness.bits(())
    return ops.results(apply(op, *bits.operands, *operands, stream=bits.attrs["stream"], **attrs))


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    out: list[TensorType],
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> tuple[Value, ...]:
    operands, scale = [query, key, value, *([] if mask is None else [mask])], _scale(query, scale)
    if dropout:
        return _with_dropout(
            "dropout_attention", operands, causal=causal, scale=scale, rate=dropout
        )
    return ops.attention(*operands, causal=causal, scale=scale)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    out: list[TensorType],
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    log_total: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: float | None,
) -> tuple[Value, ...]:
    operands = [grad, output, log_total, query, key, value, *([] if mask is None else [mask])]
    scale = _scale(query, scale)
    if dropout:
        op = "dropout_attention_grad"
        return _with_dropout(op, operands, causal=causal, scale=scale, rate=dropout)
    return ops.attention_grad(*operands, causal=causal, scale=scale)
