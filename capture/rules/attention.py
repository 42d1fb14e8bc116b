"""The fused kernel that `scaled_dot_product_attention` picks. Its other path needs no rule."""

from __future__ import annotations

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value
from .table import aten, rule


def _scale(query: Value, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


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
    bias = [] if mask is None else [mask]
    return ops.attention(query, key, value, *bias, causal=causal, scale=_scale(query, scale))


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
    return ops.attention_grad(*operands, causal=causal, scale=_scale(query, scale))
