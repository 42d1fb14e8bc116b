"""Activation functions and their gradients."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import DType, TensorType
from ...ir.value import Value
from ..context import current, suspended
from .operands import Operand, as_value, promoted
from .table import WithWrites, aten, equivalent, promoting, rule

_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@rule(aten.relu)
def relu(out: TensorType, x: Value) -> Value:
    return ops.maximum(x, 0)


@promoting(aten.threshold_backward)
def threshold_backward(grad: Value, x: Value, threshold: Value) -> Value:
    return ops.select(x <= threshold, 0, grad)


@promoting(aten.hardtanh_backward)
def hardtanh_backward(grad: Value, x: Value, low: Value, high: Value) -> Value:
    return ops.select((x <= low) | (x >= high), 0, grad)


@promoting(aten.sigmoid_backward)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * ops.conj((1 - y) * y)


@promoting(aten.tanh_backward)
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * ops.conj(1 - y * y)


@rule(aten.silu)
def silu(out: TensorType, x: Value) -> Value:
    return ops.widen(x) * ops.sigmoid(ops.widen(x))


@promoting(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = ops.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_gate(x: Value, approximate: str) -> Value:
    """2 * cdf(x) - 1, for the standard normal distribution."""
    if approximate == "tanh":
        return ops.tanh(_TANH_SCALE * (x + _TANH_CUBIC * (x * x * x)))
    return ops.erf(x * math.sqrt(0.5))


@rule(aten.gelu)
def gelu(out: TensorType, x: Value, approximate: str) -> Value:
    return 0.5 * ops.widen(x) * (1 + _gelu_gate(ops.widen(x), approximate))


@rule(aten.gelu_backward)
def gelu_backward(out: TensorType, grad: Value, x: Value, approximate: str) -> Value:
    grad, x = promoted(out.dtype, grad, x)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        density = 0.5 * _TANH_SCALE * (1 - gate * gate) * (1 + 3 * _TANH_CUBIC * (x * x))
    else:
        density = ops.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + gate) + x * density)


@functools.cache
def _softshrink_rounds_its_limit() -> bool:
    """Whether the CPU's kernel rounds it to a 16-bit input's type. Older torch does not."""
    with suspended():
        return not aten.softshrink(torch.tensor(0.3, dtype=torch.bfloat16, device="cpu"), 0.3)


@equivalent(aten.softshrink)
def softshrink_in_float32(x: Tensor, limit: Any = 0.5) -> Any:
    is_narrow = x.is_cpu and x.dtype in (torch.bfloat16, torch.float16)
    if not is_narrow or _softshrink_rounds_its_limit() or limit > torch.finfo(x.dtype).max:
        return NotImplemented
    return aten.softshrink(x.float(), limit).to(x.dtype)


@rule(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(out: TensorType, grad: Value, x: Value, limit: Operand) -> Value:
    return ops.select(ops.absolute(x) <= as_value(limit, x.dtype), 0, grad)


def _logit_bounds(eps: Operand, dtype: DType) -> tuple[Value, Value]:
    """`eps` and 1 - `eps`. The second is rounded to `dtype` only if the first has been."""
    (low,) = promoted(dtype, eps)
    is_rounded = isinstance(eps, Value) and eps.dtype == dtype
    return low, ops.widen(ops.cast(1 - low, dtype)) if is_rounded else 1 - low


@rule(aten.logit, rounded_on_host=(1,))
def logit(out: TensorType, x: Value, eps: Operand | None) -> Value:
    (x,) = promoted(out.dtype, x)
    if eps is not None:
        low, high = _logit_bounds(eps, out.dtype)
        x = ops.select(low < 0, x, ops.select(x < low, low, ops.select(x > high, high, x)))
    return ops.log(x / (1 - x))


@rule(aten.logit_backward, rounded_on_host=(2,))
def logit_backward(out: TensorType, grad: Value, x: Value, eps: Operand | None) -> Value:
    grad, x = promoted(out.dtype, grad, x)
    low, high = _logit_bounds(-1 if eps is None else eps, out.dtype)
    slope = grad / (x * (1 - x))
    unclamped = ops.select((x >= 0) & (x <= 1), slope, math.nan)
    return ops.select(low < 0, unclamped, ops.select((x >= low) & (x <= high), slope, 0))


@rule(aten.rrelu_with_noise, aten.rrelu_with_noise_)
def random_leaky_relu(
    out: TensorType, x: Value, noise: Value, low: Operand, high: Operand, training: bool
) -> Value | WithWrites:
    x, low, high = promoted(out.dtype, x, low, high)
    if not training:
        return ops.select(x > 0, x, x * ((low + high) / 2))
    draw = ops.unit_interval(current().randomness.bits(x.shape), x.dtype)
    slope = ops.cast(ops.select(x <= 0, low + draw * (high - low), 1), noise.dtype)
    return WithWrites(x * ops.widen(slope), {1: slope})
