"""State that XLA updates in place.

XLA writes in place only to memory that it owns. So a tensor is moved once into such memory, which
it then views for the rest of its life, and which keeps its address when it is donated to a call.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

from ....ir.types import Array, Order, TensorType
from ...arrays import array_at, state_array, tensor_at
from . import internals

if TYPE_CHECKING:
    from torch import Tensor


class Resident:
    """A buffer of XLA's. `array` is its latest handle: each call uses one up and gives another."""

    __slots__ = ("__weakref__", "address", "array", "type")

    def __init__(self, contents: Array, sharding: Any) -> None:
        self.array = internals.put(contents, sharding, copy=True).block_until_ready()
        self.address: int = self.array.unsafe_buffer_pointer()
        self.type = TensorType(contents.dtype, contents.shape)

    def contents(self) -> Array:
        return array_at(self.address, self.type, owner=self)


# Each lives as long as the storage that views it, whichever programs come and go.
_adopted: weakref.WeakValueDictionary[int, Resident] = weakref.WeakValueDictionary()


@functools.cache
def _sole_holders() -> tuple[int, int, int]:
    import torch

    return internals.memory_holders(torch.empty(1, device="cpu"))


def can_ever_move(tensor: Tensor, order: Order) -> bool:
    """False if its memory is shared, mapped, exported to NumPy, or holds more than this tensor."""
    storage = tensor.untyped_storage()
    return (
        storage.resizable()
        and not storage.is_shared()
        and not tensor.is_inference()
        and storage.nbytes() == tensor.nbytes
        and state_array(tensor, order).flags.c_contiguous
    )


def is_unaliased(tensor: Tensor) -> bool:
    """Whether it has no view or DLPack export, which a move would leave on the old memory."""
    return internals.memory_holders(tensor) == _sole_holders()


def resident_under(contents: Array) -> Resident | None:
    """The buffer that `contents` is the whole of, if it is one."""
    resident = _adopted.get(contents.ctypes.data)
    fits = resident is not None and resident.type == (contents.dtype, contents.shape)
    return resident if fits and contents.flags.c_contiguous else None


def adopted(contents: Array, sharding: Any) -> Resident:
    """Copies `contents` into a buffer of XLA's, which `resident_under` can then find."""
    resident = Resident(contents, sharding)
    _adopted[resident.address] = resident
    return resident


def move_if_safe(tensor: Tensor, order: Order, sharding: Any) -> None:
    if tensor.data_ptr() not in _adopted and can_ever_move(tensor, order) and is_unaliased(tensor):
        resident = adopted(state_array(tensor, order), sharding)
        moved = tensor_at(resident.address, resident.type, owner=resident)
        tensor.data = moved.as_strided(tensor.shape, tensor.stride())
