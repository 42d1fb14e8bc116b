"""Memory for `.grad` that is used again from call to call.

Eager makes new gradients after `zero_grad`, so one that the user has kept must not be overwritten.
The user gets an alias of the buffer, and the buffer is reused only if nothing else holds either.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, is_

import torch
from torch import Tensor

from .. import internals

_alias, _address, _grad, _memory, _storage = map(
    attrgetter, ("alias", "address", "owner.grad", "memory", "storage")
)


class GradientBuffer:
    def __init__(self, owner: Tensor) -> None:
        self.owner = owner
        self.address = self.storage = 0
        self._allocate()

    def _allocate(self) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty_like(self.owner, requires_grad=False)
        self.alias: Tensor | None = None

    def is_attached(self) -> bool:
        alias = self.alias
        return self.owner.grad is alias is not None and alias.data_ptr() == self.address

    def reclaim(self, zeroed: bool) -> Tensor:
        """Memory that the call may overwrite."""
        if self.alias is not None and not _unshared([self], self.owner.grad is self.alias):
            self._allocate()
        if zeroed:
            with torch.inference_mode(False):
                self.memory.zero_()
        return self.memory

    def renew_if_unfit(self) -> None:
        owner, memory = self.owner, self.memory
        if (memory.shape, memory.dtype, memory.device) != (owner.shape, owner.dtype, owner.device):
            self._allocate()

    def attach(self) -> None:
        # The alias comes only now, after the back end has had its chance to adopt the memory.
        if self.alias is None or self.memory.data_ptr() != self.address:
            with torch.inference_mode(False):
                self.alias = self.memory.detach()
            self.address = self.memory.data_ptr()
            self.storage = internals.storage_handle(self.memory)
        self.owner.grad = self.alias


def _holders(buffers: Sequence[GradientBuffer]) -> int:
    """The references to the aliases, from Python and from C++, and to their storages."""
    return (
        sum(map(sys.getrefcount, map(_alias, buffers)))
        + sum(map(internals.tensor_use_count, map(_alias, buffers)))
        + sum(map(internals.storage_use_count, map(_storage, buffers)))
    )


@functools.cache
def _sole_holders(attached: bool) -> int:
    """Measured, since how torch counts references differs between its releases."""
    buffer = GradientBuffer(torch.empty(1, device="cpu"))
    buffer.attach()
    if not attached:
        buffer.owner.grad = None
    return _holders([buffer])


def _unshared(buffers: Sequence[GradientBuffer], attached: bool) -> bool:
    addresses = map(internals.TensorBase.data_ptr, map(_alias, buffers))
    if list(addresses) != list(map(_address, buffers)):
        return False  # The user has assigned to `.grad.data`.
    return _holders(buffers) == len(buffers) * _sole_holders(attached)


_buffers: weakref.WeakValueDictionary[int, GradientBuffer] = weakref.WeakValueDictionary()


def _buffer_for(owner: Tensor) -> GradientBuffer:
    """All graphs share one buffer per tensor, which lives as long as any of them."""
    buffer = _buffers.get(id(owner))
    if buffer is None:
        buffer = _buffers[id(owner)] = GradientBuffer(owner)
    buffer.renew_if_unfit()
    return buffer


class GradientMemory:
    """The gradients of one graph. A `fresh` one is overwritten, and any other is added to."""

    def __init__(self, owners: Sequence[Tensor], fresh: Sequence[bool]) -> None:
        self._buffers, self._fresh = list(map(_buffer_for, owners)), fresh
        self._all_fresh = all(fresh)

    def gather(self) -> tuple[list[Tensor], list[GradientBuffer]]:
        """Each gradient's memory, and the buffers to attach if the call succeeds."""
        buffers = self._buffers
        if self._all_fresh and self._as_last_call_left_them():
            return list(map(_memory, buffers)), []
        tensors, to_attach = [], []
        for buffer, fresh in zip(buffers, self._fresh, strict=True):
            if fresh or buffer.owner.grad is None:
                tensors.append(buffer.reclaim(zeroed=not fresh))
                to_attach.append(buffer)
            else:
                tensors.append(buffer.memory if buffer.is_attached() else buffer.owner.grad)
        return tensors, to_attach

    def _as_last_call_left_them(self) -> bool:
        buffers = self._buffers
        return (
            not any(map(is_, map(_alias, buffers), repeat(None)))
            and all(map(is_, map(_grad, buffers), map(_alias, buffers)))
            and _unshared(buffers, attached=True)
        )
