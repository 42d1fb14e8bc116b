"""Scaled dot-product attention and its gradient, as composites.

Queries are [batch, heads, length, width]. Keys and values may have fewer heads, each shared by a
group of neighbouring query heads. An optional `bias` is added to the scores. A row whose scores
are all -inf gives zeros.

The forms with dropout take a seed as their first operand. They drop the probabilities that
`native_dropout` would, given that seed and stream.

In a padded graph, the attribute `extents` has the real batch size and numbers of queries and keys.
It changes no result inside those, since the operands are masked, but a kernel may stop there.
One with dropout has to, and counts its draws by those sizes: such a node is never expanded.

The bias's gradient is an op apart, which only a back end that names it has a kernel for.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..registry import define, require
from ..traits import ATTENTION
from ..types import FLOAT32, DType, Shape, TensorType, widened
from ..value import Value, apply, results
from .contraction import matmul
from .elementwise import cast, eq, exp, log, select
from .movement import positions, reshape
from .random import random_bits, unit_interval
from .reduction import reduce, reduce_sum

_Dropout = tuple[Value, int, float]
"""The seed, the stream and the rate."""
BIAS_GRADS = "attention_bias_grad", "dropout_attention_bias_grad"
DRAW_BITS = 24
"""How many of a score's random bits, from the top, decide whether it is dropped."""


def least_kept_draw(rate: float) -> int:
    """For a kernel that compares those bits as an integer, and not as a float32 in [0, 1)."""
    return math.ceil(float(np.float32(rate)) * 2**DRAW_BITS)


def kept_factor(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0


def all_operand_names(op: str) -> list[str]:
    names = ["seed"] if op.startswith("dropout") else []
    names += ["grad", "output", "log_total"] if op.endswith("grad") else []
    return [*names, "query", "key", "value", "bias"]


def operand_names(node: Value) -> list[str]:
    return all_operand_names(node.op)[: len(node.operands)]


def _infer_attention(
    query: TensorType, key: TensorType, value: TensorType, *bias: TensorType, **_: object
) -> list[TensorType]:
    require(query.ndim == key.ndim == value.ndim == 4, "operands are not 4-d")
    require(key.shape[:3] == value.shape[:3], "keys and values do not line up")
    require(query.shape[1] % key.shape[1] == 0, "the heads do not divide into groups")
    rows = query.shape[:3]
    return [
        TensorType(query.dtype, (*rows, value.shape[3])),
        TensorType(widened(query.dtype), rows),
    ]


def _grouped(x: Value, key: Value) -> Value:
    """Stacks the rows of the query heads that share a key head, so that no key is repeated."""
    batch, heads, length, width = x.shape
    return reshape(x, (batch, key.shape[1], heads // key.shape[1] * length, width))


def _probabilities(
    query: Value, key: Value, bias: list[Value], causal: bool, scale: float
) -> tuple[Value, Value]:
    shape = (*query.shape[:3], key.shape[2])
    scores = reshape(matmul(_grouped(query, key), key, transpose_b=True), shape) * scale
    if bias:
        scores = scores + cast(bias[0], scores.dtype)
    if causal:
        scores = select(positions(shape[2:], 1) <= positions(shape[2:], 0), scores, -math.inf)
    peak = reduce("max", scores, [3], keep=True)
    peak = select(eq(peak, -math.inf), 0, peak)
    weights = exp(scores - peak)
    total = reduce_sum(weights, [3], keep=True)
    total = select(eq(total, 0), 1, total)
    return weights * (1 / total), reshape(peak + log(total), shape[:3])


def _dropped(x: Value, dropout: _Dropout | None) -> Value:
    if dropout is None:
        return x
    seed, stream, rate = dropout
    kept = unit_interval(random_bits(seed, stream, x.shape), FLOAT32) >= rate
    return x * (cast(kept, x.dtype) * kept_factor(rate))


def _attention(
    *operands: Value, causal: bool, scale: float, dropout: _Dropout | None = None, **_: object
) -> tuple[Value, Value]:
    query, key, value, *bias = operands
    key, value = cast(key, query.dtype), cast(value, query.dtype)
    probabilities, log_total = _probabilities(query, key, bias, causal, scale)
    probabilities = _dropped(_grouped(probabilities, key), dropout)
    output = matmul(cast(probabilities, value.dtype), value)
    return cast(reshape(output, (*query.shape[:3], value.shape[3])), query.dtype), log_total


def _score_grads(
    operands: tuple[Value, ...], causal: bool, scale: float, dropout: _Dropout | None
) -> tuple[Value, Value]:
    """The probabilities and the gradient of the scores, both grouped."""
    grad, output, _log_total, query, key, value, *bias = operands
    # Written as in the forward pass, so that the two merge and nothing is computed twice.
    probabilities = _grouped(_probabilities(query, key, bias, causal, scale)[0], key)
    wide, grad = probabilities.dtype, _grouped(grad, key)
    expected = reduce_sum(cast(grad, wide) * cast(_grouped(output, key), wide), [3], keep=True)
    weight_grad = _dropped(matmul(grad, value, transpose_b=True), dropout)
    return probabilities, probabilities * (weight_grad - expected)


def _attention_grad(
    *operands: Value, causal: bool, scale: float, dropout: _Dropout | None = None, **_: object
) -> tuple[Value, ...]:
    probabilities, score_grad = _score_grads(operands, causal, scale, dropout)
    query, key = operands[3:5]
    grad, score_grad = _grouped(operands[0], key), cast(score_grad * scale, query.dtype)
    value_grad = matmul(cast(_dropped(probabilities, dropout), grad.dtype), grad, transpose_a=True)
    query_grad = reshape(matmul(score_grad, key), query.shape)
    key_grad = matmul(score_grad, _grouped(query, key), transpose_a=True)
    return tuple(cast(x, query.dtype) for x in (query_grad, key_grad, value_grad))


def _bias_grad(
    *operands: Value,
    causal: bool,
    scale: float,
    shape: Shape,
    dtype: DType,
    dropout: _Dropout | None = None,
) -> Value:
    query, key = operands[3:5]
    scores = (*query.shape[:3], key.shape[2])
    grads = reshape(_score_grads(operands, causal, scale, dropout)[1], scores)
    summed = [axis for axis, size in enumerate(shape) if type(size) is int and size == 1]
    return cast(reduce_sum(grads, summed, keep=True), dtype)


def _infer_bias_grad(*operands: TensorType, shape: Shape, dtype: DType, **_: object) -> TensorType:
    query, key = operands[3:5]
    scores = (*query.shape[:3], key.shape[2])
    fits = len(shape) == 4 and all(a == b or a == 1 for a, b in zip(shape, scores, strict=True))
    require(fits, "the gradient's shape does not broadcast to that of the scores")
    return TensorType(dtype, tuple(shape))


def _define(op: str, infer: Callable[..., Any], expand: Callable[..., Any]) -> None:
    def flops(result: TensorType, *operands: TensorType, **_: object) -> int:
        query, key, value = operands[all_operand_names(op).index("query") :][:3]
        forward = 2 * math.prod(query.shape[:3]) * key.shape[2] * (query.shape[3] + value.shape[3])
        return 2 * forward if op.endswith("attention_grad") else forward

    define(op, infer, expand=expand, traits=[] if op in BIAS_GRADS else [ATTENTION], flops=flops)


def _define_both(op: str, infer: Callable[..., Any], expand: Callable[..., Any]) -> None:
    """Defines the op and its form with dropout, which has a seed before the same operands."""

    def with_dropout(seed: Value, *operands: Value, stream: int, rate: float, **attrs: Any) -> Any:
        return expand(*operands, dropout=(seed, stream, rate), **attrs)

    _define(op, infer, expand)
    _define(
        f"dropout_{op}", lambda seed, *operands, **attrs: infer(*operands, **attrs), with_dropout
    )


_define_both("attention", _infer_attention, _attention)
_define_both("attention_grad", lambda *operands, **_: list(operands[3:6]), _attention_grad)
# The gradient of the scores, summed to a 4-d `shape`. It has the operands of `attention_grad`.
_define_both("attention_bias_grad", _infer_bias_grad, _bias_grad)


def attention(*operands: Value, causal: bool, scale: float) -> tuple[Value, ...]:
    """(query, key, value[, bias]) to the output and each row's log-sum-exp."""
    return results(apply("attention", *operands, causal=causal, scale=scale))


def attention_grad(*operands: Value, causal: bool, scale: float) -> tuple[Value, ...]:
    """(grad, output, log-sum-exp, query, key, value[, bias]) to the three gradients."""
    return results(apply("attention_grad", *operands, causal=causal, scale=scale))
