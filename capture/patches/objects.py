"""Handlers for the modules whose own code cannot be captured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.errors import CaptureError
from .. import internals
from ..frames import user_source
from ..tracing.code_kinds import followed, invoke


def refuse_lazy_module(*_: Any, **__: Any) -> None:
    raise CaptureError(
        "a lazy module would create its parameters during capture. "
        "Run one eager forward pass first.",
        user_source(),
    )


@followed
def batch_norm(original: Callable[..., Tensor], module: Any, input: Tensor) -> Tensor:
    cumulative = module.momentum is None and module.training and module.track_running_stats
    if not cumulative or module.num_batches_tracked is None:
        return invoke(original, module, input)
    internals.check_batch_norm_input(module, input)
    mean, variance = torch.zeros_like(module.running_mean), torch.zeros_like(module.running_var)
    output = F.batch_norm(input, mean, variance, module.weight, module.bias, True, 1.0, module.eps)
    share = 1 / module.num_batches_tracked.add_(1).item()
    if 0 not in input.shape:  # An empty batch is counted, but has no statistics.
        module.running_mean.data.lerp_(mean, share)
        module.running_var.data.lerp_(variance, share)
    return output


def keep_weights_apart(*_: Any) -> None:
    """Where the weights lie changes no result."""
