"""Handlers for `torch.optim`: optimizers, learning-rate schedulers and weight averaging."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, swa_utils

from ...ir.errors import PythonWriteError
from ..context import active
from ..frames import user_source
from ..tracking.trackers import current_trackers


def tracking_property(_: Any, name: str) -> property:
    def get(optimizer: Optimizer) -> Any:
        if name not in vars(optimizer):
            raise AttributeError(name)
        if active.recorder is not None:
            current_trackers().optimizers.track(optimizer)
        return vars(optimizer)[name]

    return property(get, lambda optimizer, value: vars(optimizer).update({name: value}))


def create(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    current_trackers().optimizers.temporary[id(optimizer)] = optimizer
    original(optimizer, *args, **kwargs)


def set_scheduler_attribute(original: Any, scheduler: Any, name: str, value: Any) -> None:
    optimizer = value if name == "optimizer" else getattr(scheduler, "optimizer", None)
    if optimizer is not None and id(optimizer) not in current_trackers().optimizers.temporary:
        raise PythonWriteError(
            "a learning-rate scheduler is stepped inside the captured code, where it would move "
            "only once. Call scheduler.step() after the compiled step, which reads the new "
            "values on every call.",
            user_source(),
        )
    original(scheduler, name, value)


def last_rates(_: Any, scheduler: Any) -> list[Any]:
    return [group["lr"] for group in scheduler.optimizer.param_groups]


@torch.no_grad()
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
