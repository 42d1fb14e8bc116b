"""Keeps `scaled_dot_product_attention` one op on a GPU, and with dropout.

Left alone, it picks among several kernels on a GPU, by the card and the build. With dropout on a
CPU it falls apart into products and a softmax, which no back end could join again.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....ir.ops.strided import Geometry
from ....ir.source import built_at
from ....ir.temporary import temporarily
from ... import internals
from ...context import current
from ...rules.attention import bias_grad
from ...rules.table import aten
from ...tensors.memory import current_memory


def attention(
    original: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    operands, settings = (query, key, value, attn_mask), (dropout_p, is_causal)
    if not query.is_cuda and not dropout_p:
        return NotImplemented
    tensors: list[Any] = [_autocast(x) for x in operands]
    if not _fits(tensors, *settings, options):
        with sdpa_kernel(SDPBackend.MATH) if query.is_cuda else contextlib.nullcontext():
            return original(*operands, *settings, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        tensors[3] = torch.where(attn_mask, 0.0, -math.inf).to(tensors[0].dtype)
    return _Attention.apply(*tensors, dropout_p, is_causal, options.get("scale"))


def _autocast(x: Any) -> Any:
    eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    if eligible and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _may_fuse(query: Tensor) -> bool:
    """Ours stands for whichever fused kernel `sdpa_kernel` allows. A CPU has only the first."""
    cuda = torch.backends.cuda
    others = query.is_cuda and (cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())
    return cuda.flash_sdp_enabled() or others


def _fits(operands: list[Any], rate: float, causal: bool, options: dict[str, Any]) -> bool:
    """Anything else, a mistake included, is for PyTorch's own definition."""
    query, key, value, mask = operands
    tensors = operands[:3] if mask is None else operands
    if (
        not all(x.device == query.device for x in tensors)
        or not 0 <= rate <= 1
        or not _may_fuse(query)
        or internals.any_transform_active()
        or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
        or not (query.ndim == key.ndim == value.ndim == 4 and key.shape == value.shape)
        or not (query.dtype == key.dtype == value.dtype and query.is_floating_point())
        or not (query.numel() and key.numel() and query.shape[::3] == key.shape[::3])
    ):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    if heads % key_heads if options.get("enable_gqa") else heads != key_heads:
        return False
    if mask is None:
        return True
    scores = (*query.shape[:3], key.shape[2])
    return (
        not (causal or (mask.requires_grad and not query.is_cuda))
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and 2 <= mask.ndim <= 4
        and all(a == b or a == 1 for a, b in zip(mask.shape[::-1], scores[::-1], strict=False))
    )


class _Attention(torch.autograd.Function):
    """Records the CPU's fused op wherever the tensors live, since no kernel runs."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        mask, ctx.rate, ctx.causal, ctx.scale = rest
        ctx.stream = current().randomness.stream
        output, log_total = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, ctx.rate, ctx.causal, attn_mask=mask, scale=ctx.scale
        )
        ctx.source = output.made_at and output.made_at._replace(backward=True)
        ctx.save_for_backward(query, key, value, output, log_total, mask)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        *saved, mask = ctx.saved_tensors
        with temporarily(current().randomness, "stream", ctx.stream):  # The same dropout again.
            if torch.is_grad_enabled():
                return *_differentiable_grads(ctx, grad, saved[:3], mask), None, None, None
            grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad, *saved, ctx.rate, ctx.causal, attn_mask=mask, scale=ctx.scale
            )
        mask_grad = _mask_grad(ctx, grad, saved, mask) if ctx.needs_input_grad[3] else None
        return *grads, mask_grad, None, None, None


def _mask_grad(ctx: Any, grad: Tensor, saved: list[Tensor], mask: Tensor) -> Tensor:
    memory = current_memory()
    with temporarily(current().randomness, "stream", ctx.stream), built_at(ctx.source):
        operands = [*map(memory.read, (grad, *saved[3:], *saved[:3], mask))]
        value = bias_grad(operands, ctx.rate, ctx.causal, ctx.scale)
        return memory.new_tensor(value, Geometry.contiguous(value.shape), mask.device)


def _differentiable_grads(ctx: Any, grad: Tensor, saved: list[Tensor], mask: Tensor | None) -> Any:
    # Views, so that a tensor that is given twice gets each of its gradients once.
    inputs, mask = [x.view_as(x) for x in saved], None if mask is None else mask.view_as(mask)
    query, key, value = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[3] ** -0.5 if ctx.scale is None else ctx.scale)
    if ctx.causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = aten._safe_softmax(scores if mask is None else scores + mask, -1)
    if ctx.rate:
        weights = torch.native_dropout(weights, ctx.rate, True)[0]
    output = (weights.to(value.dtype) @ value).to(grad.dtype)
    wanted = [x is not None and x.requires_grad for x in (*inputs, mask)]
    needed: list[Any] = [*itertools.compress((*inputs, mask), wanted)]
    grads = iter(torch.autograd.grad(output, needed, grad, create_graph=True))
    return [next(grads) if is_wanted else None for is_wanted in wanted]
