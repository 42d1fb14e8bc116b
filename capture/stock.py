"""Equivalents for PyTorch's own Python code, where it reads a value that a graph must not fix."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import swa_utils

from . import internals
from .context import current
from .rules.operands import require_at_run_time

if TYPE_CHECKING:
    from .recorder import Recorder


def batch_norm(original: Callable[..., Tensor], module: Any, input: Tensor) -> Tensor:
    """With `momentum=None`, the original calls `float()` on the count of batches."""
    cumulative = module.momentum is None and module.training and module.track_running_stats
    if not cumulative or module.num_batches_tracked is None:
        return original(module, input)
    internals.check_batch_norm_input(module, input)
    mean, variance = torch.zeros_like(module.running_mean), torch.zeros_like(module.running_var)
    output = F.batch_norm(input, mean, variance, module.weight, module.bias, True, 1.0, module.eps)
    share = 1 / module.num_batches_tracked.add_(1).item()
    module.running_mean.data.lerp_(mean, share)
    module.running_var.data.lerp_(variance, share)
    return output


@torch.no_grad()
def update_average(average: swa_utils.AveragedModel, model: nn.Module) -> None:
    """The original branches on whether this is its first update."""
    pairs = list(zip(average.module.parameters(), model.parameters(), strict=False))
    buffers = list(zip(average.module.buffers(), model.buffers(), strict=True))
    groups = collections.defaultdict(list)
    for ours, theirs in pairs + (buffers if average.use_buffers else []):
        groups[ours.device, ours.dtype].append((ours.detach(), theirs.detach().to(ours.device)))
    for (device, _), group in groups.items():
        count = average.n_averaged.to(device)
        if average.multi_avg_fn is not None:
            average.multi_avg_fn([x for x, _ in group], [x for _, x in group], count)
        else:
            for ours, theirs in group:
                ours.copy_((average.avg_fn or swa_utils.get_swa_avg_fn())(ours, theirs, count))
        for ours, theirs in group:
            ours.copy_(torch.where(count == 0, theirs, ours))
    for ours, theirs in [] if average.use_buffers else buffers:
        ours.copy_(theirs)
    average.n_averaged.add_(1)


def validate(valid: Tensor) -> bool:
    """A distribution's look at its arguments becomes a check on every call."""
    message = "a distribution was given a parameter or a sample outside its constraint"
    require_at_run_time(current().read(valid), message)
    return True


def one_hot(original: Callable[..., Tensor], tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Under a dispatch mode, the original skips its range check and gives a row of zeros."""
    if num_classes >= 0:
        in_range = current().read((tensor >= 0) & (tensor < num_classes))
        require_at_run_time(in_range, "one_hot's class values must be from 0 to num_classes - 1")
    return original(tensor, num_classes)


def matrix_rank(
    original: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """Under a dispatch mode and with `hermitian=True`, the original leaves `out` unwritten."""
    rank = original(*args, **kwargs)
    return rank if out is None else out.resize_(rank.shape).copy_(rank)


def checking(message: str) -> Callable[..., Any]:
    """For a function whose every branch on data has the form `if bad: raise`."""

    def call(recorder: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, recorder.raises_if_true = recorder.raises_if_true, message
        try:
            return original(*args, **kwargs)
        finally:
            recorder.raises_if_true = outer

    return call


def last_rates(scheduler: Any) -> list[Any]:
    """The original returns the scheduler's own copy, which capture would fix."""
    return [group["lr"] for group in scheduler.optimizer.param_groups]
