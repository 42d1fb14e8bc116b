"""The memory behind a program's places, and the issuing of its calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ir.types import TensorType
from ....lowering.fusion.kernels import Place, PlacedView, Slot
from ....lowering.triton.program import Call, KernelCall, Table
from ...arrays import torch_dtype
from .library import Library
from .machine import Machine, Span


def empty(type: TensorType, machine: Machine) -> Tensor:
    return torch.empty(type.shape, dtype=torch_dtype(type.dtype), device=machine.device)


class Frame:
    def __init__(
        self,
        machine: Machine,
        kernels: Mapping[str, Any],
        library: Library,
        constants: Mapping[Slot, Tensor],
    ) -> None:
        self._machine, self._kernels, self._library = machine, kernels, library
        self.tensors = dict(constants)
        self._addresses = {slot: tensor.data_ptr() for slot, tensor in constants.items()}
        self._tables: dict[Table, tuple[list[int], Tensor]] = {}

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
                self._tables[table] = entries, on_host.to(self._machine.device, non_blocking=True)

    def held(self) -> list[Tensor]:
        return [*self.tensors.values(), *(tensor for _, tensor in self._tables.values())]

    def issue(self, call: Call) -> None:
        if isinstance(call, KernelCall):
            addresses = [
                self._tables[x][1].data_ptr() if isinstance(x, Table) else self._address(x)
                for x in call.arguments
            ]
            kernel = self._kernels[call.code.digest]
            self._machine.launch(kernel, call.programs, addresses, lambda: self._spans(call))
        else:
            self._library.run(
                call, *(list(map(self._view, x)) for x in (call.operands, call.results))
            )

    def _spans(self, call: KernelCall) -> list[Span]:
        tensors = [self.tensors[slot] for slot in {place[:2] for place in call.places}]
        tensors += [self._tables[x][1] for x in call.arguments if isinstance(x, Table)]
        return [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

    def _view(self, placed: PlacedView) -> Tensor:
        place, dtype, shape, strides = placed
        view = torch.empty(0, dtype=torch_dtype(dtype), device=self._machine.device)
        if 0 in shape:
            return view.reshape(shape)
        storage = self.tensors[place[:2]].untyped_storage()
        offset = (self._address(place) - storage.data_ptr()) // dtype.itemsize
        return view.set_(storage, offset, shape, strides)


def tables_of(calls: Iterable[Call]) -> list[Table]:
    arguments = (x for call in calls if isinstance(call, KernelCall) for x in call.arguments)
    return [x for x in arguments if isinstance(x, Table)]
