"""Handlers for modules and iterators, which hold Python state that a step reads and writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ir.errors import CaptureError, PythonWriteError
from .. import internals
from ..binding.trees import Flattened
from ..context import active, suspended
from ..frames import user_source
from ..tracking.trackers import current_trackers
from .kinds import while_capturing


def attribute_reader(*_: Any) -> Callable[[nn.Module, str], Any]:
    def get_attribute(module: nn.Module, name: str) -> Any:
        # Checked inline, since every attribute of every module on every thread comes this way.
        if active.recorder is not None:
            current_trackers.part.objects.note_read(module, name)
        return object.__getattribute__(module, name)

    return get_attribute


def set_attribute(original: Any, module: nn.Module, name: str, value: Any) -> None:
    current_trackers().objects.note_write(module, name)
    original(module, name, value)


def refuse_lazy_module(*_: Any, **__: Any) -> None:
    raise CaptureError(
        "a lazy module would create its parameters during capture. "
        "Run one eager forward pass first.",
        user_source(),
    )


def batch_norm(original: Callable[..., Tensor], module: Any, input: Tensor) -> Tensor:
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


def checked_next(*_: Any) -> Callable[..., Any]:
    return while_capturing(next, _next_item)


def _next_item(original: Any, iterator: Any, *default: Any) -> Any:
    if id(iterator) not in current_trackers().objects.seen:
        return original(iterator, *default)
    with suspended():
        item = original(iterator, *default)
        is_data = Flattened((item,), {}).tensors or isinstance(item, np.ndarray)
    if is_data:
        raise PythonWriteError(
            "the step takes its data from an iterator, and every call would use this one item. "
            "Call next() outside the step, and pass the batch in.",
            user_source(),
        )
    return item
