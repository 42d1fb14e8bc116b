"""The step that `wholestep compile --cache` saves: a language model with its cache as state."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir.errors import WholestepError
from .sources import Example

_TOLERANCE = 0.01
"""The share of the largest logit that rounding may account for. It is more in bfloat16."""


def with_cache(name: str, model: Any, positions: int) -> Example:
    """`step(input_ids, start)` puts tokens at `start` and gives the logits of the next one."""
    from transformers.cache_utils import Cache, StaticLayer

    if not model.can_generate() or model.config.is_encoder_decoder:
        raise WholestepError(
            f"--cache is for a decoder-only language model, and {name} is a "
            f"{type(model).__name__}. Compile it without that option."
        )
    # A layer with a sliding window gets every position too. Its mask hides the older ones.
    config = model.config.get_text_config(decoder=True)
    layers: list[Any] = [
        StaticLayer(max_cache_len=positions) for _ in range(config.num_hidden_layers)
    ]
    is_renamed = "cache" in inspect.signature(model.forward).parameters  # In newer Transformers.
    cache = {"cache" if is_renamed else "past_key_values": Cache(layers=layers)}

    def step(input_ids: Tensor, start: Tensor) -> dict[str, Tensor]:
        for layer in layers:
            layer.cumulative_length.copy_(start)
        result = model(input_ids=input_ids, use_cache=True, **cache)
        return {"logits": result.logits[:, -1]}

    tokens = torch.arange(1, 1 + min(positions, 16))[None] % config.vocab_size
    if (problem := _difference(model, step, tokens)) or not all(x.is_initialized for x in layers):
        raise WholestepError(
            f"--cache cannot hold the state of {name}: with a static cache of keys and values, "
            f"{problem or 'some of its layers keep none'}. Compile it without that option."
        )
    return Example(step, (), {"input_ids": tokens, "start": torch.tensor(0)})


@torch.no_grad()
def _difference(model: Any, step: Callable[..., dict[str, Tensor]], tokens: Tensor) -> str | None:
    """Some models take the cache's capacity for its length, and give wrong logits with no error.

    This also allocates the cache, which happens at its first use.
    """
    expected = model(input_ids=tokens, use_cache=False).logits.float()
    tolerance = max(_TOLERANCE, 16 * torch.finfo(model.dtype).eps) * expected.abs().max()
    middle = (tokens.shape[1] + 1) // 2
    for start, end in (0, middle), (tokens.shape[1] - middle, tokens.shape[1]):
        try:
            found = step(tokens[:, start:end], torch.tensor(start))["logits"]
        except Exception as error:
            return f"it raises {error!r}"
        if (found - expected[:, end - 1]).abs().max() > tolerance:
            return "its logits are not those that it gives without one"
    return None
