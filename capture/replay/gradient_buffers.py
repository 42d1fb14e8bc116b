"""Memory for `.grad` that is used again from call to call.

Eager makes new gradients after `zero_grad`, so one that the user has kept must not be overwritten.
The user gets an alias of the buffer, and the buffer is reused only if nothing else holds either.
"""

from __future__ import annotations

import functools
import sys
import weakref

import torch
from torch import Tensor

from .. import internals


class GradientBuffer:
    def __init__(self, owner: Tensor) -> None:
        self.owner = owner
        self._allocate()

    def _allocate(self) -> None:
        with torch.inference_mode(False):
            self.memory = torch.empty_like(self.owner, requires_grad=False)
        self._alias: Tensor | None = None

    def _holders(self) -> int:
        assert self._alias is not None
        references = sys.getrefcount(self._alias) + internals.tensor_use_count(self._alias)
        return references + internals.storage_use_count(self._storage)

    def is_attached(self) -> bool:
        alias = self._alias
        return self.owner.grad is alias is not None and alias.data_ptr() == self._address

    def reclaim(self) -> Tensor:
        """Memory that the call may overwrite."""
        if self._alias is None:
            return self.memory
        attached = self.owner.grad is self._alias
        if self._holders() != _sole_holders(attached) or self._alias.data_ptr() != self._address:
            self._allocate()
        return self.memory

    def reclaim_zeroed(self) -> Tensor:
        with torch.inference_mode(False):
            return self.reclaim().zero_()

    def renew_if_unfit(self) -> None:
        owner, memory = self.owner, self.memory
        if (memory.shape, memory.dtype, memory.device) != (owner.shape, owner.dtype, owner.device):
            self._allocate()

    def attach(self) -> None:
        # The alias comes only now, after the back end has had its chance to adopt the memory.
        if self._alias is None or self.memory.data_ptr() != self._address:
            with torch.inference_mode(False):
                self._alias = self.memory.detach()
            self._address = self.memory.data_ptr()
            self._storage = internals.storage_handle(self.memory)
        self.owner.grad = self._alias


@functools.cache
def _sole_holders(attached: bool) -> int:
    """Measured, since how torch counts references differs between its releases."""
    buffer = GradientBuffer(torch.empty(1, device="cpu"))
    buffer.attach()
    if not attached:
        buffer.owner.grad = None
    return buffer._holders()


_buffers: weakref.WeakValueDictionary[int, GradientBuffer] = weakref.WeakValueDictionary()


def buffer_for(owner: Tensor) -> GradientBuffer:
    """All graphs share one buffer per tensor, which lives as long as any of them."""
    buffer = _buffers.get(id(owner))
    if buffer is None:
        buffer = _buffers[id(owner)] = GradientBuffer(owner)
    buffer.renew_if_unfit()
    return buffer
