"""A graph's kernels, compiled for the settings that PyTorch has now."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....ir.errors import DeviceError
from ....ir.graph import Graph
from ....ir.passes.partition import has_foreign_op
from ....ir.types import UINT8, Shape, TensorType
from ....lowering.fusion.kernels import Slot, Space, slot_values
from ....lowering.triton.code import module_text
from ....lowering.triton.pipeline import lower
from ....lowering.triton.program import Call, Choice, KernelCall, Settings
from ....lowering.triton.target import Target
from ...arrays import new_tensor
from ...backend import BoundExecutable, Executable, Launch
from ..torch.foreign import plain_kernels
from ..torch.kernels import Function
from . import binaries
from .bound import Bound, Health, Loaded, settings_now
from .frame import Frame
from .library import Library, can_be_recorded
from .machine import Machine
from .tuning import Bench, pick_forms


class TritonExecutable(Executable):
    def __init__(
        self,
        graph: Graph,
        target: Target,
        machine: Machine | None,
        stored: Any = None,
        tune: bool = False,
        inner: bool = False,
    ) -> None:
        """With no machine it is only compiled. An `inner` graph runs in the middle of another."""
        self._graph, self._target, self._machine, self._is_inner = graph, target, machine, inner
        self._health = Health()
        self._build(settings_now(target, tune), stored or {})

    def _build(self, settings: Settings, stored: Any) -> None:
        graph, target, machine = self._graph, self._target, self._machine
        program, inner = lower(graph, settings), []

        def compile_inner(graph: Graph) -> Function:
            inner.append(
                TritonExecutable(graph, target, machine, stored, settings.tune, inner=True)
            )
            if machine is None:
                return list  # It is only compiled, and never called.
            bound = inner[-1].bind([], [])
            return lambda tensors: bound.run(tensors, ())

        library, picks = Library(compile_inner), stored.get("picks", {})
        forms = [form for x in program.steps if isinstance(x, Choice) for form in x.forms.values()]
        types = _types(graph, program.scratch_bytes(call for form in forms for call in form))
        constants: dict[Slot, Tensor] = {}
        if machine is not None:
            with torch.inference_mode(False), plain_kernels():
                for number, array in enumerate(program.constants):
                    constants[Space.CONSTANT, number] = new_tensor(array).to(machine.device)
                # Timings vary, and each form rounds in its own way.
                if forms and not stored and machine.identity and not settings.deterministic:
                    picks = pick_forms(program, machine, types, constants, library)
        calls = program.calls(picks)
        codes = [call.code for call in calls if isinstance(call, KernelCall)]
        if machine is None:
            kernels = binaries.build(codes, target)
        else:
            kernels = machine.load(codes, stored.get("kernels"))
        for call in calls:
            library.prepare(call)
        self.calls, self.kernels, self._picks, self._inner = calls, kernels, picks, inner
        self._stored, self.fallbacks = stored.get("kernels", {}), program.fallbacks
        self.launches = list(map(launch_of, calls))
        self.scratch_bytes = program.scratch_bytes(calls)
        shares_scratch = not (self._is_inner or any(map(has_foreign_op, graph.nodes)))
        types = _types(graph, self.scratch_bytes)
        self._loaded = Loaded(
            settings, graph, calls, kernels, library, types, constants, shares_scratch, self._health
        )

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        if self._machine is None:
            raise DeviceError(
                f"this code was only compiled for {self._target}. Load it on such a GPU to run it."
            )
        settings = settings_now(self._target, self._loaded.settings.tune)
        if settings != self._loaded.settings:
            self._build(settings, {})
        # The buffers may serve later calls outside inference mode, and on another stream.
        with self._machine.session(), torch.inference_mode(False), plain_kernels():
            return Bound(self._loaded, self._machine, state, orders)

    def listing(self) -> str:
        numbers: dict[str, int] = {}
        kernels, order = [], []
        for call in self.calls:
            if isinstance(call, KernelCall):
                if call.code.digest not in numbers:
                    numbers[call.code.digest] = len(numbers)
                    kernels.append(call.code)
                name = f"{kernels[numbers[call.code.digest]].name}_{numbers[call.code.digest]}"
                order.append(f"{name}, {call.programs} programs")
            else:
                order.append(f"library call {call.name!a}")
        named = [replace(code, name=f"{code.name}_{i}") for i, code in enumerate(kernels)]
        plan = "".join(f"# {number}. {line}\n" for number, line in enumerate(order, 1))
        return "\n\n".join([plan + module_text(named), *(x.listing() for x in self._inner)])

    def time_launches(self) -> list[float] | None:
        machine, loaded = self._machine, self._loaded
        if machine is None or machine.identity is None or not all(map(can_be_recorded, self.calls)):
            return None
        frame = Frame(machine, loaded.kernels, loaded.library, loaded.constants)
        bench = Bench(frame, machine, loaded.types)
        with machine.session(), plain_kernels():
            return [machine.time(bench.action([call])) for call in self.calls]

    def _parts(self) -> Iterator[TritonExecutable]:
        yield self
        for inner in self._inner:
            yield from inner._parts()

    def serialize(self) -> bytes | None:
        if self._machine is not None and self._machine.identity is None:
            return None
        picks: dict[str, str] = {}
        kernels: dict[str, Any] = {}
        for part in self._parts():
            built = {name: x for name, x in part.kernels.items() if name not in part._stored}
            picks |= part._picks
            kernels |= part._stored | binaries.store(built)
        return json.dumps({"picks": picks, "kernels": kernels}).encode()


def launch_of(call: Call) -> Launch:
    name = call.code.name if isinstance(call, KernelCall) else call.name
    return Launch(name, library=not isinstance(call, KernelCall), **call.work._asdict())


def _types(graph: Graph, scratch_bytes: int) -> dict[Slot, TensorType]:
    types = {slot: value.type for slot, value in slot_values(graph).items()}
    return types | {(Space.SCRATCH, 0): TensorType(UINT8, (scratch_bytes,))}
