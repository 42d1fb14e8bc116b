"""Handlers for `torch.optim`: optimizers, learning-rate schedulers and weight averaging."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, swa_utils

from ...ir.errors import PythonWriteError
from ..frames import user_source
from ..tracing.code_kinds import followed
from ..tracking.trackers import current_trackers


def create(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    current_trackers().optimizers.temporary[id(optimizer)] = optimizer
    original(optimizer, *args, **kwargs)


def step_scheduler(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    trackers = current_trackers()
    optimizer = vars(scheduler).get("optimizer") or kwargs.get("optimizer") or args[0]
    if trackers.python.is_for_graph and id(optimizer) not in trackers.optimizers.temporary:
        raise PythonWriteError(
            "a learning-rate scheduler is stepped inside the captured code, where it would move "
            "only once. Call scheduler.step() after the compiled step, which reads the new "
            "values on every call.",
            user_source(),
        )
    return original(scheduler, *args, **kwargs)


def last_rates(original: Any, scheduler: Any) -> list[Any]:
    return (_rates_of if current_trackers().python.is_for_graph else original)(scheduler)


@followed
def _rates_of(scheduler: Any) -> list[Any]:
    return [group["lr"] for group in scheduler.optimizer.param_groups]


@torch.no_grad()
@followed
def update_average(_: Any, average: swa_utils.AveragedModel, model: nn.Module) -> None:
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
