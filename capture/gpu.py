"""Patches for PyTorch code that takes another path when its tensors are on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import fused_attention, internals

if TYPE_CHECKING:
    from .recorder import Recorder


def install(patch: Callable[..., Callable[[Any], Any]]) -> None:
    @patch(torch.nn.functional, "scaled_dot_product_attention")
    def attention(_: Recorder, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        return fused_attention.attention(original, *args, **kwargs)

    @patch(internals.NATIVE_FUNCTIONS, "lstm", "gru", "rnn_tanh", "rnn_relu")
    def recurrent(_: Recorder, original: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        """cuDNN's path looks at the addresses of the weights."""
        if not input.is_cuda or not torch.backends.cudnn.enabled:
            return original(input, *args, **kwargs)
        torch.backends.cudnn.enabled = False
        try:
            return original(input, *args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = True

    # Checkpointing saves the generator of each device. In a graph, all draws share one seed.
    @patch(torch.cuda, "get_rng_state")
    def get_state(recorder: Recorder, *_: Any, **__: Any) -> Tensor:
        return recorder.randomness.get_state()

    @patch(torch.cuda, "set_rng_state")
    def set_state(recorder: Recorder, _: Any, new_state: Tensor, *__: Any, **___: Any) -> None:
        recorder.randomness.set_state(new_state)
