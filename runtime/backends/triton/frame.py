"""The memory behind a program's places, and the issuing of its calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....ir.types import TensorType
from ....lowering.fusion.kernels import Place, PlacedView, Slot
from ....lowering.triton.program import Call, KernelCall, Offset, Repeat, Table, with_bodies
from ...arrays import torch_dtype
from .library import Library
from .machine import Machine, Span


@dataclass(eq=False)
class Frame:
    machine: Machine
    kernels: Mapping[str, Any]
    library: Library
    types: Mapping[Slot, TensorType]
    constants: Mapping[Slot, Tensor]

    def __post_init__(self) -> None:
        self.tensors = dict(self.constants)
        self.addresses = {slot: tensor.data_ptr() for slot, tensor in self.tensors.items()}
        self.tables: dict[Table, Tensor] = {}

    def empty(self, slot: Slot, shape: Sequence[int] | None = None) -> Tensor:
        dtype, whole = self.types[slot]
        shape = whole if shape is None else shape
        return torch.empty(shape, dtype=torch_dtype(dtype), device=self.machine.device)

    def put(self, slot: Slot, tensor: Tensor) -> None:
        """Gives a slot its memory, which is dense, aligned and in the graph's order of axes."""
        self.tensors[slot], self.addresses[slot] = tensor, tensor.data_ptr()

    def address(self, place: Place) -> int:
        return self.addresses[place[:2]] + place.offset

    def held(self) -> list[Tensor]:
        return [*self.tensors.values(), *self.tables.values()]

    def issue(self, call: Call) -> None:
        if isinstance(call, KernelCall):
            kernel, addresses = (
                self.kernels[call.code.digest],
                [*map(self._pointer, call.arguments)],
            )
            self.machine.launch(kernel, call.programs, addresses, lambda: self._spans(call))
        elif isinstance(call, Repeat):
            self._repeat(call)
        else:
            self.library.run(
                call, *(list(map(self._view, x)) for x in (call.operands, call.results))
            )

    def _pointer(self, argument: Place | Table) -> int:
        if isinstance(argument, Table):
            return self.tables[argument].data_ptr()
        if isinstance(argument, Offset):
            return self.address(argument) - self.tensors[argument[:2]].data_ptr()
        return self.address(argument)

    def _repeat(self, loop: Repeat) -> None:
        trips = loop.trips if isinstance(loop.trips, int) else int(self._view(loop.trips))
        rows = [(row[:2], self.address(start), nbytes) for row, start, nbytes in loop.rows]
        self.tensors |= {row[:2]: self.tensors[start[:2]] for row, start, _ in loop.rows}
        try:
            for number in range(min(trips, loop.length))[:: -1 if loop.reverse else 1]:
                self.addresses |= {slot: first + number * nbytes for slot, first, nbytes in rows}
                for call in loop.calls:
                    self.issue(call)
        finally:
            for slot, _, _ in rows:  # They would keep this call's arguments and results alive.
                del self.tensors[slot]

    def _spans(self, call: KernelCall) -> list[Span]:
        tensors = [
            self.tensors[slot] for slot in self.tensors.keys() & {x[:2] for x in call.places}
        ]
        tensors += [self.tables[x] for x in call.arguments if isinstance(x, Table)]
        return [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]

    def _view(self, placed: PlacedView) -> Tensor:
        place, dtype, shape, strides = placed
        view = torch.empty(0, dtype=torch_dtype(dtype), device=self.machine.device)
        if 0 in shape:
            return view.reshape(shape)
        storage = self.tensors[place[:2]].untyped_storage()
        offset = (self.address(place) - storage.data_ptr()) // dtype.itemsize
        return view.set_(storage, offset, shape, strides)


def tables_of(calls: Iterable[Call]) -> list[Table]:
    kernels = (call for call in with_bodies(calls) if isinstance(call, KernelCall))
    return [x for call in kernels for x in call.arguments if isinstance(x, Table)]
