"""The fused kernels that `nn.MultiheadAttention` and `nn.TransformerEncoder` pick for inference."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.errors import DataDependentShapeError
from ..frames import user_source
from .table import aten, equivalent

_KEY_PADDING = 1
"""torch's `mask_type` for a mask of shape [batch, keys]."""
_PADDING = "_wholestep_padding"
"""The encoder packs a padded batch into a nested tensor. Here it stays padded, and this attribute
of the tensor holds the mask."""


@equivalent(aten._masked_softmax)
def masked_softmax(
    x: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None
) -> Tensor:
    if mask_type == _KEY_PADDING and mask.ndim == 2 and x.ndim == 4:
        mask = mask[:, None, None, :]
    return x.masked_fill(mask, -math.inf).softmax(-1 if dim is None else dim)


@equivalent(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    query, key, value = (
        F.linear(x, weight, bias).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for x, weight, bias in zip(
            (query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True
        )
    )
    weights = None
    if mask is None and not need_weights and query.numel():
        # Below autograd, `scaled_dot_product_attention` would pick one of a GPU's own kernels.
        mixed = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    else:
        scores = (query * (width // heads) ** -0.5) @ key.mT
        weights = (
            scores.softmax(-1)
            if mask is None
            else masked_softmax(scores, mask.bool(), -1, mask_type)
        )
        mixed = weights @ value
    output = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    if weights is None or not need_weights:
        return output, None
    return output, weights.mean(1) if average_attn_weights else weights


@equivalent(aten._transformer_encoder_layer_fwd)
def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = arguments[:4], arguments[4:7]
    norms, linears = (arguments[7:9], arguments[9:11]), (arguments[11:13], arguments[13:15])
    mask, mask_type = (*arguments[15:], None, None)[:2]
    if (padding := getattr(x, _PADDING, None)) is not None:
        mask, mask_type = padding, _KEY_PADDING

    def attend(x: Tensor) -> Tensor:
        options: dict[str, Any] = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return multi_head_attention(x, x, x, width, heads, *projections, **options)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *linears[0])), *linears[1])

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    if padding is not None:
        setattr(x, _PADDING, padding)
    return x


@equivalent(aten._nested_tensor_from_mask_left_aligned)
def may_pack(x: Tensor, kept: Tensor) -> bool:
    """Whether all padding is at the end depends on data, so `_filled` tests that at run time."""
    return True


def _filled(x: Tensor, padding: Tensor, fill: float) -> Tensor:
    """Fills the padding if it is all at the ends of the sequences: only then does eager pack."""
    is_packed = (padding[:, :-1] <= padding[:, 1:]).all()
    return x.masked_fill((padding & is_packed)[..., None], fill)


@equivalent(aten._nested_tensor_from_mask)
def pack(x: Tensor, kept: Tensor, mask_check: bool = True) -> Tensor:
    packed = _filled(x, ~kept, 0)
    setattr(packed, _PADDING, ~kept)
    return packed


@equivalent(aten.to_padded_tensor)
def unpack(x: Tensor, padding: float, output_size: list[int] | None = None) -> Tensor:
    if not hasattr(x, _PADDING) or output_size is None or x.shape != torch.Size(output_size):
        raise DataDependentShapeError(
            "the shape of a nested tensor depends on tensor data. "
            "Build the nn.TransformerEncoder with enable_nested_tensor=False.",
            user_source(),
        )
    return _filled(x, getattr(x, _PADDING), padding)
