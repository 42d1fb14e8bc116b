"""The memory behind a program's places, and the issuing of its calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ir.types import INT64, Array, TensorType, round_up
from ....lowering.fusion.kernels import Place, PlacedView, Slot, Space
from ....lowering.triton.program import ALIGNMENT, Call, KernelCall, Repeat, Table
from ...arrays import as_array, torch_dtype
from .library import Library
from .machine import Machine, Span

_LARGE = 1 << 15


@dataclass(eq=False)
class Frame:
    machine: Machine
    kernels: Mapping[str, Any]
    library: Library
    types: Mapping[Slot, TensorType]
    constants: Mapping[Slot, Tensor]

    def __post_init__(self) -> None:
        self.tensors = dict(self.constants)
        self._addresses = {slot: tensor.data_ptr() for slot, tensor in self.tensors.items()}
        self._tables: dict[Table, tuple[list[int], Tensor]] = {}

    def empty(self, slot: Slot, shape: Sequence[int] | None = None) -> Tensor:
        dtype, whole = self.types[slot]
        shape = whole if shape is None else shape
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.machine.device)

    def put(self, slot: Slot, tensor: Tensor) -> None:
        """Gives a slot its memory, which is dense, aligned and in the graph's order of axes."""
        self.tensors[slot], self._addresses[slot] = tensor, tensor.data_ptr()

    def _address(self, place: Place) -> int:
        return self._addresses[place[:2]] + place.offset

    def fill_tables(self, tables: Iterable[Table]) -> None:
        """Uploads the tables' addresses. Call it after a buffer moves, before the next launch."""
        for table in tables:
            entries = [self._address(x) if isinstance(x, Place) else x for x in table.entries]
            if table not in self._tables or entries != self._tables[table][0]:
                on_host = torch.from_numpy(np.array(entries, np.int64))
                self._tables[table] = entries, on_host.to(self.machine.device, non_blocking=True)

    def held(self) -> list[Tensor]:
        return [*self.tensors.values(), *(tensor for _, tensor in self._tables.values())]

    def time(self, calls: Sequence[Call]) -> float:
        """Times the calls on zeros. Any data will do, since kernels clamp computed indices.

        Whole numbers are large instead, so that sizes at run time are the greatest of their range.
        """
        for slot in {place[:2] for call in calls for place in call.places} - self.tensors.keys():
            is_size = slot[0] is Space.NUMBER and self.types[slot].dtype == INT64
            self.put(slot, self.empty(slot).fill_(_LARGE * is_size))
        self.fill_tables(tables_of(calls))

        def run() -> None:
            for call in calls:
                self.issue(call)

        return self.machine.time(run)

    def issue(self, call: Call) -> None:
        if isinstance(call, KernelCall):
            addresses = [
                self._tables[x][1].data_ptr() if isinstance(x, Table) else self._address(x)
                for x in call.arguments
            ]
            kernel = self.kernels[call.code.digest]
            self.machine.launch(kernel, call.programs, addresses, lambda: self._spans(call))
        elif isinstance(call, Repeat):
            self._repeat(call)
        else:
            self.library.run(
                call, *(list(map(self._view, x)) for x in (call.operands, call.results))
            )

    def _repeat(self, loop: Repeat) -> None:
        for held, first in loop.carried:
            self._view(held).copy_(self._view(first))
        trips = loop.trips if isinstance(loop.trips, int) else int(self._view(loop.trips))
        rows = [(row[:2], self._address(start), nbytes) for row, start, nbytes in loop.rows]
        self.tensors |= {row[:2]: self.tensors[start[:2]] for row, start, _ in loop.rows}
        try:
            for number in range(min(trips, loop.length))[:: -1 if loop.reverse else 1]:
                self._addresses |= {slot: first + number * nbytes for slot, first, nbytes in rows}
                for call in loop.calls:
                    self.issue(call)
        finally:
            for slot, _, _ in rows:  # They would keep this call's arguments and results alive.
                del self.tensors[slot]

    def _spans(self, call: KernelCall) -> list[Span]:
        tensors = [self.tensors[slot] for slot in {place[:2] for place in call.places}]
        tensors += [self._tables[x][1] for x in call.arguments if isinstance(x, Table)]
        return [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

    def _view(self, placed: PlacedView) -> Tensor:
        place, dtype, shape, strides = placed
        view = torch.empty(0, dtype=torch_dtype(dtype), device=self.machine.device)
        if 0 in shape:
            return view.reshape(shape)
        storage = self.tensors[place[:2]].untyped_storage()
        offset = (self._address(place) - storage.data_ptr()) // dtype.itemsize
        return view.set_(storage, offset, shape, strides)


def tables_of(calls: Iterable[Call]) -> list[Table]:
    arguments = (x for call in calls if isinstance(call, KernelCall) for x in call.arguments)
    return [x for x in arguments if isinstance(x, Table)]


class HostPack:
    """Numbers and host state, such as an optimizer's step counters, cross in one copy each way."""

    def __init__(self, frame: Frame, slots: Sequence[Slot]) -> None:
        types = [frame.types[slot] for slot in slots]
        *starts, size = accumulate((round_up(x.nbytes, ALIGNMENT) for x in types), initial=0)
        self._host = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._device = torch.empty(size, dtype=torch.uint8, device=frame.machine.device)
        self.arrays: dict[Slot, Array] = {}
        memory = as_array(self._host)
        for slot, type, start in zip(slots, types, starts, strict=True):
            self.arrays[slot] = np.ndarray(type.shape, type.dtype, memory, start)
            frame.put(slot, self._device[start : start + type.nbytes].view(torch_dtype(type.dtype)))

    def upload(self) -> None:
        # From pageable memory this returns once the bytes are read, and does not wait for the GPU.
        if self.arrays:
            self._device.copy_(self._host, non_blocking=True)

    def download(self) -> None:
        self._host.copy_(self._device)
