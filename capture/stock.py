"""Equivalents for PyTorch's own Python code, where it reads a value that a graph must not fix."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import swa_utils
from torch.optim.lr_scheduler import LRScheduler

from . import composites, internals, selections, windows  # noqa: F401  # They register overrides.
from .tracking import loss_scaling

if TYPE_CHECKING:
    from .recorder import Recorder

_RAISE_IF_TRUE = {
    ("torch.nn.functional", "gaussian_nll_loss"): "var has negative entry/entries",
    ("torch.nn.utils.clip_grad", internals.TOTAL_NORM): (
        "the total norm of the gradients is non-finite"
    ),
}
"""Functions whose every branch on data has the form `if bad: raise`."""
_CONSTRAINT = ("torch.distributions.constraints", "check")
"""Its branches have the form `if not valid: return valid`."""


def install(patch: Callable[..., Any]) -> None:
    """`patch(owner, name)` decorates a `handler(recorder, original, ...)`."""
    patch(internals.BatchNorm, "forward")(lambda _, *args, **kwargs: batch_norm(*args, **kwargs))
    patch(LRScheduler, "get_last_lr")(lambda _, __, scheduler: last_rates(scheduler))
    patch(swa_utils.AveragedModel, "update_parameters")(
        lambda _, __, *args, **kwargs: update_average(*args, **kwargs)
    )
    loss_scaling.install(patch)

    @patch(Tensor, "__bool__")
    def truth(recorder: Recorder, original: Any, flag: Tensor) -> bool:
        # By the caller, since the function may have been imported by name before any patch.
        caller = None if internals.is_transformed(flag) else _caller()
        if caller == _CONSTRAINT:
            return validate(flag)
        if caller not in _RAISE_IF_TRUE:
            return original(flag)
        composites.require(~flag, _RAISE_IF_TRUE[caller])
        return False

    @patch(torch, internals.IS_ALL_TRUE)
    def is_all_true(recorder: Recorder, original: Any, valid: Tensor) -> Any:
        is_validation = _caller()[0].startswith("torch.distributions.")
        return validate(valid) if is_validation else original(valid)

    @patch(torch.compiler, "is_compiling")
    def is_compiling(recorder: Recorder, original: Any) -> bool:
        # Libraries take it to mean "do not branch on data". To torch it means "Dynamo is here".
        return original() if _caller()[0].partition(".")[0] == "torch" else True

    @patch(Tensor, "new_tensor")
    def new_tensor(_: Recorder, __: Any, like: Tensor, data: Any, **options: Any) -> Tensor:
        given = {name: x for name, x in options.items() if x is not None}
        return torch.tensor(data, **{"dtype": like.dtype, "device": like.device, **given})

    for owner in (torch, Tensor):
        patch(owner, "equal")(lambda _, __, *args, **kwargs: equal(*args, **kwargs))
        patch(owner, "allclose")(lambda _, __, *args, **kwargs: allclose(*args, **kwargs))


def _caller() -> tuple[str, str]:
    """The module and the name of the function that has called a patched one."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def equal(input: Tensor, other: Tensor) -> Any:
    """A symbolic bool, like `.item()`. The original can only return a plain one."""
    return input.shape == other.shape and (input == other).all().item()


def allclose(*args: Any, **kwargs: Any) -> Any:
    return torch.isclose(*args, **kwargs).all().item()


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
    composites.require(valid, message)
    return True


def last_rates(scheduler: Any) -> list[Any]:
    """The original returns the scheduler's own copy, which capture would fix."""
    return [group["lr"] for group in scheduler.optimizer.param_groups]
