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
from operator import attrgetter, call, is_
from typing import Any

import torch
from torch import Tensor

from .. import internals
from .guards import form_of

_alias, _grad, _data_ptr = attrgetter("alias"), attrgetter("grad"), internals.TensorBase.data_ptr


class GradientBuffer:
    def __init__(self, owner: Tensor) -> None:
        self.owner = owner
        self.address = self.storage = 0
        self._renew(torch.empty(0, device="meta"))  # No memory until a call needs some.

    def _renew(self, memory: Tensor) -> None:
        self.memory = memory
        self.alias: Tensor | None = None

    def is_intact(self) -> bool:
        """Whether the alias still shows the memory: the user can reshape it or set its `.data`."""
        alias, memory = self.alias, self.memory
        return (
            alias is not None
            and alias.data_ptr() == memory.data_ptr() == self.address
            and (alias.shape, alias.stride(), alias.dtype, alias.requires_grad)
            == (memory.shape, memory.stride(), memory.dtype, False)
        )

    def reclaim(self, zeroed: bool) -> Tensor:
        """Memory that the call may overwrite."""
        if self.memory.is_meta or (self.alias is not None and not self._is_unshared()):
            with torch.inference_mode(False):
                self._renew(torch.empty_like(self.owner, requires_grad=False))
        if zeroed:
            self.memory.zero_()
        return self.memory

    def _is_unshared(self) -> bool:
        sole = _sole_holders(self.owner.grad is self.alias)
        return self.is_intact() and _holders([self.alias], [self.storage]) == sole

    def release_if_unfit(self) -> None:
        if form_of(self.memory) != form_of(self.owner):
            self._renew(torch.empty(0, device="meta"))

    def attach(self) -> None:
        # The alias comes only now, after the back end has had its chance to adopt the memory.
        if self.alias is None or self.memory.data_ptr() != self.address:
            with torch.inference_mode(False):
                self.alias = self.memory.detach()
            self.address = self.memory.data_ptr()
            self.storage = internals.storage_handle(self.memory)
        self.owner.grad = self.alias


def _holders(aliases: list[Any], storages: Sequence[int]) -> int:
    """The references to the aliases, from Python and from C++, and to their storages."""
    return (
        sum(map(sys.getrefcount, aliases))
        + sum(map(internals.tensor_use_count, aliases))
        + sum(map(internals.storage_use_count, storages))
    )


@functools.cache
def _sole_holders(attached: bool) -> int:
    """What `_holders` gives for an unshared buffer. Measured, as it differs between releases."""
    buffer = GradientBuffer(torch.empty(1, device="cpu"))
    buffer.reclaim(zeroed=False)
    buffer.attach()
    if not attached:
        buffer.owner.grad = None
    return _holders([buffer.alias], [buffer.storage])


_buffers: weakref.WeakValueDictionary[int, GradientBuffer] = weakref.WeakValueDictionary()


def _buffer_for(owner: Tensor) -> GradientBuffer:
    """All graphs share one buffer per tensor, which lives as long as any of them."""
    buffer = _buffers.get(id(owner))
    if buffer is None:
        buffer = _buffers[id(owner)] = GradientBuffer(owner)
    buffer.release_if_unfit()
    return buffer


class _Intact:
    """Buffers that were found intact, laid out so that checking them again runs in C."""

    def __init__(self, buffers: Sequence[GradientBuffer], fresh: Sequence[bool]) -> None:
        self.memory = [buffer.memory for buffer in buffers]
        self.added_to = [x for x, is_fresh in zip(self.memory, fresh, strict=True) if not is_fresh]
        self.storages = [buffer.storage for buffer in buffers]
        self.addresses = [buffer.address for buffer in buffers]
        self.same_metadata = internals.metadata_check(self.memory)


class GradientMemory:
    """The gradients of one graph. A `fresh` one is overwritten, and any other is added to."""

    def __init__(self, owners: Sequence[Tensor], fresh: Sequence[bool]) -> None:
        self._owners, self._buffers, self._fresh = owners, [*map(_buffer_for, owners)], fresh
        self._any_fresh = any(fresh)
        self._intact: _Intact | None = None
        self._last_foreign: list[weakref.ref[Any]] = []
        self._sole_holders = [len(owners) * _sole_holders(attached) for attached in (False, True)]

    def gather(self) -> tuple[list[Tensor], Sequence[GradientBuffer]]:
        """Each gradient's memory, and the buffers to attach if the call succeeds."""
        return self._gather_all() or self._gather_each()

    def are_fleeting(self, gradients: Sequence[Tensor]) -> bool:
        """Whether some were made by eager since the last call, and so will soon be replaced."""
        pairs = zip(gradients, self._buffers, strict=True)
        foreign = [x.untyped_storage() for x, buffer in pairs if x is not buffer.memory]
        last, self._last_foreign = self._last_foreign, [*map(weakref.ref, foreign)]
        stayed = len(last) == len(foreign) and all(map(is_, map(call, last), foreign))
        return bool(foreign) and not stayed

    def are_in_use(self, gradients: Sequence[Tensor]) -> bool:
        pairs = zip(gradients, self._buffers, strict=True)
        return all(x is buffer.memory or x is buffer.owner.grad for x, buffer in pairs)

    def forget(self) -> None:
        self._intact = None

    def _gather_all(self) -> tuple[list[Tensor], Sequence[GradientBuffer]] | None:
        """The fast path: all gradients are as the last call left them, or all are None."""
        buffers, intact = self._buffers, self._intact
        aliases = [*map(_alias, buffers)]
        if not (
            intact is not None
            and intact.same_metadata(*aliases)
            and [*map(_data_ptr, aliases)] == intact.addresses
        ):
            self._intact = None
            if not all(buffer.is_intact() for buffer in buffers):
                return None
            intact = self._intact = _Intact(buffers, self._fresh)
        if all(map(is_, map(_grad, self._owners), aliases)):
            if not self._any_fresh or _holders(aliases, intact.storages) == self._sole_holders[1]:
                return intact.memory, ()
        elif (
            all(map(is_, map(_grad, self._owners), repeat(None)))
            and _holders(aliases, intact.storages) == self._sole_holders[0]
        ):
            if intact.added_to:
                internals.zero_all(intact.added_to)
            return intact.memory, buffers
        return None

    def _gather_each(self) -> tuple[list[Tensor], list[GradientBuffer]]:
        tensors, to_attach = [], []
        for buffer, fresh in zip(self._buffers, self._fresh, strict=True):
            if fresh or buffer.owner.grad is None:
                tensors.append(buffer.reclaim(zeroed=not fresh))
                to_attach.append(buffer)
            elif buffer.owner.grad is buffer.alias and buffer.is_intact():
                tensors.append(buffer.memory)
            else:
                tensors.append(buffer.owner.grad)
        if not all(map(is_, tensors, self._intact.memory if self._intact else ())):
            self._intact = None  # It would keep memory alive that only the user still wants.
        return tensors, to_attach
