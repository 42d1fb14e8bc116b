"""Runs a plan's host calls between its kernels, on the memory that the plan has given them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ....ir.ops.strided import Geometry
from ....ir.passes.partition import Executor
from ....ir.types import Array, TensorType
from ....ir.value import Value
from ....lowering.cpu.emit.scheduler import Call
from ....lowering.fusion.kernels import HostCall, Place, PlacedView, Plan, Space, Step
from ...arrays import array_at, as_array, new_tensor, tensor_at
from ...backend import Executable
from ...call.bindings import Bindings
from .code import Code
from .loaded import Frame, Loaded

if TYPE_CHECKING:
    from torch import Tensor

_TIMESPEC_BYTES = 16


class HostStep:
    """A host call, ready to run. `compiled` is XLA's code for it, or None if PyTorch runs it."""

    def __init__(self, step: Step, call: HostCall, compiled: Executable | None) -> None:
        self.operands, self.results = step.placed(call.operands), step.placed(call.results)
        self.compiled, self.collective = compiled, None
        if compiled is None:
            # A saved program is loaded without torch.
            from ...distributed.collectives import in_place
            from ..torch.foreign import plain_kernels
            from ..torch.kernels import host_function

            if (collective := in_place(call.graph)) is not None:
                self.collective = plain_kernels()(collective)
            else:
                self._on_pytorch = host_function(call.graph)
        else:
            self._on_xla = Bindings(lambda: compiled.bind_arrays([]))

    def run(
        self, operands: Sequence[Array], inputs: Mapping[Space, Sequence[Tensor]]
    ) -> list[Array]:
        if self.compiled is None:
            tensors = [_tensor(*pair, inputs) for pair in zip(self.operands, operands, strict=True)]
            return [*map(as_array, self._on_pytorch(tensors))]
        return self._on_xla.run(operands, ())


def host_steps(plan: Plan, code: Code, xla: Callable[[Value], Executable]) -> dict[int, HostStep]:
    """The plan's host calls, by the number of their step. `xla` is given a call's node."""
    found = {}
    for number, step in enumerate(plan.steps):
        if isinstance(call := step.kernel, HostCall):
            # The code has the places with all constants in one buffer.
            places = tuple(Place(Space(space), *rest) for space, *rest in code.steps[number][2])
            compiled = xla(step.work.nodes[0]) if call.executor is Executor.XLA else None
            found[number] = HostStep(step._replace(places=places), call, compiled)
    return found


def _tensor(view: PlacedView, array: Array, inputs: Mapping[Space, Sequence[Tensor]]) -> Tensor:
    """A custom op may keep its operands, so it gets a view of the caller's tensor or a copy."""
    (space, number, offset), dtype, shape, strides = view
    base = inputs[space][number] if inputs.get(space) and array.size else None
    if base is None or base.data_ptr() + offset != array.ctypes.data:
        return new_tensor(array)
    start = base.storage_offset() + offset // dtype.itemsize
    return base.detach().as_strided(shape, strides, start)


class FrameWithHostCalls(Frame):
    """Runs the kernels up to each host call in one native call, and then the host call."""

    def __init__(
        self,
        loaded: Loaded,
        state: Sequence[int],
        tensors: Sequence[Tensor],
        steps: Mapping[int, HostStep],
    ) -> None:
        super().__init__(loaded, state)
        self._state, self._steps = tensors, steps
        self._bounds = sorted({0, *(number + 1 for number in steps), len(loaded.code.steps)})

    def _run(self, arguments: Sequence[Tensor]) -> None:
        words, loaded = self.words, self._loaded
        times = words[Call.TIMES]
        for start, end in itertools.pairwise(self._bounds):
            words[Call.STEPS] = loaded.step_addresses[start]
            words[Call.STEP_COUNT] = end - start
            words[Call.TIMES] = times and times + start * _TIMESPEC_BYTES
            super()._run(arguments)
            words[Call.TIMES] = times
            if end - 1 in self._steps:
                self._run_host_step(self._steps[end - 1], arguments)

    def _run_host_step(self, step: HostStep, arguments: Sequence[Tensor]) -> None:
        if step.collective is not None:
            step.collective([*map(self._view, step.operands)], [*map(self._view, step.results)])
            return
        operands, results = ([*map(self._array, x)] for x in (step.operands, step.results))
        found = step.run(operands, {Space.ARGUMENT: arguments, Space.STATE: self._state})
        for result, array in zip(results, found, strict=True):
            np.copyto(result, array)

    def _address_of(self, place: Place) -> int:
        return self.words[self._loaded.first[place.space] + place.number] + place.offset

    def _array(self, view: PlacedView) -> Array:
        place, dtype, shape, strides = view
        return array_at(self._address_of(place), TensorType(dtype, shape), None, strides)

    def _view(self, view: PlacedView) -> Tensor:
        place, dtype, shape, strides = view
        span = TensorType(dtype, (Geometry(shape, strides).span,))
        return tensor_at(self._address_of(place), span, None).as_strided_(shape, strides)
