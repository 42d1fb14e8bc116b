"""Gives a pass of a compiled module the memory of the pass before, if nothing holds that now.

The C library returns a step's activations and gradients to the system, and touching fresh pages
can take a sixth of the next step.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ....ir.types import Shape
from .internals import can_move_memory, holders, with_memory_of

if TYPE_CHECKING:
    import torch

_MIN_BYTES = 128 << 10
"""Below this, the C library keeps the memory by itself."""


class Spares:
    """The large results of the latest pass of one kind, by their position among its outputs."""

    def __init__(self) -> None:
        self._latest: deque[dict[int, torch.UntypedStorage]] = deque(maxlen=1)

    def outputs(
        self,
        shapes: Sequence[Shape],
        dtypes: Sequence[torch.dtype],
        allocators: Sequence[Callable[[], torch.Tensor]],
    ) -> list[torch.Tensor]:
        try:
            earlier = self._latest.pop()  # So no other thread gets them too.
        except IndexError:
            earlier = {}
        tensors, kept = [], {}
        for position, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
            nbytes = math.prod(shape) * dtype.itemsize
            if position in earlier and _is_free(earlier, position, nbytes):
                tensor = with_memory_of(earlier[position], shape, dtype)
            else:
                earlier.pop(position, None)  # One at a time, so that malloc can use the gap.
                tensor = allocators[position]()
            if nbytes >= _MIN_BYTES:
                kept[position] = tensor.untyped_storage()
            tensors.append(tensor)
        self._latest.append(kept)
        return tensors


def _is_free(storages: dict[int, torch.UntypedStorage], position: int, nbytes: int) -> bool:
    if holders(storages, position) != _sole_holders():
        return False
    storage = storages[position]
    return storage.nbytes() == nbytes and storage.resizable() and not storage.is_shared()


@functools.cache
def _sole_holders() -> tuple[int, int]:
    """Measured, as it differs between releases."""
    import torch

    return holders({0: torch.empty(1, device="cpu").untyped_storage()}, 0)


_by_kind: weakref.WeakValueDictionary[str, Spares] = weakref.WeakValueDictionary()


def spares_for(kind: str, output_bytes: Sequence[int]) -> Spares | None:
    """All code shares one for each kind, so that a process keeps no more than one pass's."""
    if max(output_bytes, default=0) < _MIN_BYTES or not can_move_memory():
        return None
    return _by_kind.setdefault(kind, Spares())
