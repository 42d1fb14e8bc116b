"""All the small things that cross between the host and the GPU in a call, in one buffer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from ....ir.types import INT64, Array, TensorType, round_up
from ....lowering.fusion.kernels import Place, Slot
from ....lowering.triton.program import ALIGNMENT, PER_CALL, Table
from ...arrays import as_array, torch_dtype
from .frame import Frame
from .machine import Action


class HostPack:
    """Numbers, host state and tables of addresses go up in one copy, which waits for nothing."""

    def __init__(
        self,
        frame: Frame,
        tables: Sequence[Table],
        sent: Sequence[Slot] = (),
        returned: Sequence[Slot] = (),
    ) -> None:
        """Gives the slots and the tables their memory. Other slots that stay must have theirs."""
        self._frame, self._machine = frame, frame.machine
        slots = list(dict.fromkeys([*returned, *sent]))
        types = [frame.types[slot] for slot in slots]
        types += [TensorType(INT64, (len(table.entries),)) for table in tables]
        starts = [*accumulate((round_up(x.nbytes, ALIGNMENT) for x in types), initial=0)]
        self._host = torch.zeros(starts[-1], dtype=torch.uint8, device="cpu")
        self._device = torch.empty(starts[-1], dtype=torch.uint8, device=frame.machine.device)
        self._mirror = frame.machine.download_buffer(starts[len(returned)])
        self._ends = dict(zip(returned, starts[1:], strict=False))
        self._arrival: Action | None = None
        parts = [
            self._device[start : start + type.nbytes].view(torch_dtype(type.dtype))
            for type, start in zip(types, starts, strict=False)
        ]
        for slot, part in zip(slots, parts, strict=False):
            frame.put(slot, part)
        frame.tables.update(zip(tables, parts[len(slots) :], strict=True))

        def arrays(slots: Sequence[Slot], memory: Array) -> dict[Slot, Array]:
            found = zip(slots, types, starts, strict=False)
            return {slot: np.ndarray(x.shape, x.dtype, memory, start) for slot, x, start in found}

        self.sent = arrays(slots, as_array(self._host))
        """What `upload` sends."""
        self._received = arrays(returned, as_array(self._mirror))
        self._fill(tables, starts[len(slots) : -1])

    def _fill(self, tables: Sequence[Table], starts: Sequence[int]) -> None:
        """Writes the tables' entries, and notes those that each call has to write again."""
        self._words = words = as_array(self._host).view(INT64)
        self._moving: dict[Slot, int] = {}
        moving = []
        for table, start in zip(tables, starts, strict=True):
            for position, x in enumerate(table.entries, start // INT64.itemsize):
                if isinstance(x, Place) and x.space in PER_CALL:
                    number = self._moving.setdefault(x[:2], len(self._moving))
                    moving.append((position, number, x.offset))
                else:
                    words[position] = self._frame.address(x) if isinstance(x, Place) else x
        self._positions, self._numbers, self._offsets = np.array(moving, INT64).reshape(-1, 3).T

    def upload(self) -> None:
        if self._moving:
            bases = np.array([*map(self._frame.addresses.__getitem__, self._moving)], INT64)
            self._words[self._positions] = bases[self._numbers] + self._offsets
        if len(self._words):
            self._machine.upload(self._device, self._host)

    def download(self, last: Slot) -> None:
        """Queues a copy of the returned slots up to this one, as they are at this point."""
        end = self._ends[last]
        self._arrival = self._machine.download(self._mirror[:end], self._device[:end])

    def received(self, slot: Slot) -> Array:
        """Waits for the latest download, if nothing has yet, and not for the work behind it."""
        if (arrival := self._arrival) is not None:
            arrival()
            self._arrival = None
        return self._received[slot]
