"""The guards that need torch, and the batching that makes thousands of guards cheap to check."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from ...ir.program.guards import (
    Guard,
    HasGrad,
    HasLength,
    Holds,
    InModes,
    MismatchError,
    first_violation,
)
from ...ir.program.origins import Fixed, Leaves
from ...ir.program.tensors import Metadata
from .. import internals
from .fields import METADATA
from .optimizers import OptimizerGuard
from .slots import Unchanged

_MODE_NAMES = ("grad mode", "inference mode", "the default dtype", "autocast")
HOOK_TABLES = [*map(attrgetter, internals.TENSOR_HOOKS)]
_grad = attrgetter("grad")
form_of = attrgetter("shape", "dtype", "device")


def _modes() -> tuple[Any, ...]:
    autocast = internals.any_autocast_enabled() and [
        (device, torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    ]
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        autocast,
    )


def in_present_modes() -> InModes:
    return InModes(_MODE_NAMES, _modes, _modes())


def restore_modes(guard: InModes) -> None:
    """For a step that has switched a mode and not switched it back."""
    if _modes() != guard.expected:
        has_grad, _, dtype, autocast = guard.expected
        torch.set_grad_enabled(has_grad)
        torch.set_default_dtype(dtype)
        for device in ("cpu", "cuda"):
            torch.set_autocast_enabled(device, device in dict(autocast or ()))


def metadata_of(tensor: Tensor) -> Metadata:
    shape = tuple(tensor.shape)
    return Metadata(shape, tensor.dtype, tensor.device, tensor.requires_grad, tensor.stride())


def require_metadata(tensor: Tensor, assumed: Metadata, label: str) -> None:
    for name, old, new in zip(Metadata._fields, assumed, metadata_of(tensor), strict=True):
        if old is not None and old != new:
            raise MismatchError(f"the {name} of {label} changed from {old} to {new}")


def batched(guards: Sequence[Guard]) -> list[Guard]:
    """Equivalent guards, with each numerous kind joined into one that is checked in C.

    An optimizer's guard is left out: `ResolvedState` checks it whenever the optimizer has changed.
    """
    kinds: dict[Any, list[Any]] = {}
    for guard in guards:
        is_fixed = isinstance(guard, Holds) and not guard.slot.is_per_call
        if isinstance(guard, Holds) and is_fixed and guard.slot.key is METADATA:
            kinds.setdefault(_KeepMetadata, []).append(guard)
        elif is_fixed or isinstance(guard, HasLength):
            kinds.setdefault(Unchanged, []).append(guard)
        elif isinstance(guard, HasGrad) and isinstance(guard.tensor, Fixed):
            kinds.setdefault(_HaveGrads, []).append(guard)
        elif not isinstance(guard, OptimizerGuard):
            kinds[guard] = []
    return [kind(members) if members else kind for kind, members in kinds.items()]


class _KeepMetadata(Guard):
    """Asks in C++, since a quantized weight runs Python to tell each of its properties."""

    def __init__(self, guards: Sequence[Holds]) -> None:
        self._guards = guards
        self._tensors = [guard.slot.container for guard in guards]
        self._as_last_seen: Callable[..., bool] = lambda *_: False

    def violation(self, leaves: Leaves) -> str | None:
        if self._as_last_seen(*self._tensors):
            return None
        problem = first_violation(self._guards, leaves)
        if problem is None and all(x.layout is torch.strided for x in self._tensors):
            self._as_last_seen = internals.metadata_check(self._tensors)
        return problem

    def __str__(self) -> str:
        return " and ".join(map(str, self._guards))


class _HaveGrads(Guard):
    is_about_objects = False

    def __init__(self, guards: Sequence[HasGrad]) -> None:
        self._guards = guards
        self._owners = [guard.tensor.fetch(()) for guard in guards]
        self._present = [guard.present for guard in guards]

    def violation(self, leaves: Leaves) -> str | None:
        if [*map(is_not, map(_grad, self._owners), repeat(None))] == self._present:
            return None
        return first_violation(self._guards, leaves)

    def __str__(self) -> str:
        return " and ".join(map(str, self._guards))
