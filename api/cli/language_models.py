"""The step that `wholestep compile --cache` saves: a language model with its cache as state."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from ..ir.errors import WholestepError
from .sources import Example


def with_cache(name: str, model: Any, positions: int) -> Example:
    """`step(input_ids, start)` puts tokens at `start` and gives the logits of the next one."""
    from transformers.cache_utils import Cache, StaticLayer

    if not model.can_generate() or model.config.is_encoder_decoder:
        raise WholestepError(
            f"--cache is for a decoder-only language model, and {name} is a "
            f"{type(model).__name__}. Compile it without that option."
        )
    # A layer with a sliding window gets every position too. Its mask hides the older ones.
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    layers: list[Any] = [StaticLayer(max_cache_len=positions) for _ in range(count)]
    is_renamed = "cache" in inspect.signature(model.forward).parameters  # In newer Transformers.
    cache = {"cache" if is_renamed else "past_key_values": Cache(layers=layers)}

    def step(input_ids: Tensor, start: Tensor) -> dict[str, Tensor]:
        for layer in layers:
            layer.cumulative_length.copy_(start)
        result = model(input_ids=input_ids, use_cache=True, **cache)
        return {"logits": result.logits[:, -1]}

    tokens, start = torch.ones(1, min(positions, 16), dtype=torch.int64), torch.tensor(0)
    with torch.no_grad():
        step(tokens, start)  # The cache is allocated at its first use.
    if not all(layer.is_initialized for layer in layers):
        raise WholestepError(
            f"{name} does not keep keys and values for each of its layers, so --cache cannot "
            "hold its state. Compile it without that option."
        )
    return Example(step, (), {"input_ids": tokens, "start": start})
