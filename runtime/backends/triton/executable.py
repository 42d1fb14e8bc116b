"""A graph's kernels, compiled for the settings that PyTorch has now."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....ir.errors import DeviceError
from ....ir.graph import Graph
from ....ir.passes.partition import has_foreign_op
from ....ir.types import INT32, UINT8, Order, TensorType
from ....lowering.fusion.kernels import SCRATCH, Slot, Space, slot_values
from ....lowering.triton.code import Code, module_text
from ....lowering.triton.pipeline import lower
from ....lowering.triton.program import (
    EARLY_STATUS,
    LATE_STATUS,
    Choice,
    KernelCall,
    LibraryCall,
    Repeat,
    Settings,
    with_bodies,
)
from ....lowering.triton.target import Target
from ...arrays import new_tensor
from ...backend import BoundExecutable, Executable, Launch
from ..torch.foreign import plain_kernels
from ..torch.kernels import Function
from . import binaries
from .bound import Bound, Health, Loaded, settings_now
from .frame import Frame
from .host_scalars import HostScalars
from .library import Library
from .machine import Machine
from .runs import may_wait, runs_of
from .tuning import pick_forms, time_calls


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
        constants: dict[Slot, Tensor] = {}
        if machine is not None:
            with torch.inference_mode(False), plain_kernels():
                for number, array in enumerate(program.constants):
                    constants[Space.CONSTANT, number] = new_tensor(array).to(machine.device)
                # Timings vary, and each form rounds in its own way.
                if forms and not stored and machine.identity and not settings.deterministic:
                    types = _types(graph, program.scratch_bytes(itertools.chain(*forms)))
                    picks = pick_forms(program, Frame(machine, {}, library, types, constants))
        calls = program.calls(picks)
        codes = [call.code for call in with_bodies(calls) if isinstance(call, KernelCall)]
        if machine is None:
            kernels = binaries.build(codes, target)
        else:
            kernels = machine.load(codes, stored.get("kernels"))
        for call in calls:
            library.prepare(call)
        self.calls, self.kernels, self._picks, self._inner = calls, kernels, picks, inner
        self._stored, self.fallbacks = stored.get("kernels", {}), program.fallbacks
        self.launches = [
            Launch(x.name, library=isinstance(x, LibraryCall), **x.work._asdict()) for x in calls
        ]
        self.scratch_bytes = program.scratch_bytes(calls)
        shares_scratch = not (self._is_inner or any(map(has_foreign_op, graph.nodes)))
        types = _types(graph, self.scratch_bytes)
        self._loaded = Loaded(
            settings,
            graph,
            calls,
            runs_of(calls, bool(graph.updates), [x for x, y in program.statuses.items() if y]),
            program.statuses,
            functools.cache(functools.partial(HostScalars, graph)),
            kernels,
            library,
            types,
            constants,
            shares_scratch,
            self._health,
        )

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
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
        named: dict[str, Code] = {}
        order = []
        for call in with_bodies(self.calls):
            if isinstance(call, KernelCall):
                numbered = replace(call.code, name=f"{call.name}_{len(named)}")
                code = named.setdefault(call.code.digest, numbered)
                order.append(f"{code.name}, {call.programs} programs")
            elif isinstance(call, Repeat):
                count = len([*with_bodies(call.calls)])
                order.append(f"loop over up to {call.length} rows, of the next {count} calls")
            else:
                order.append(f"library call {call.name!a}")
        plan = "".join(f"# {number}. {line}\n" for number, line in enumerate(order, 1))
        source = module_text(list(named.values()))
        return "\n\n".join([plan + source, *(x.listing() for x in self._inner)])

    def time_launches(self) -> list[float] | None:
        machine = self._machine
        if machine is None or machine.identity is None or any(map(may_wait, self.calls)):
            return None
        frame = self._loaded.new_frame(machine)
        with machine.session(), plain_kernels():
            return [time_calls(frame, [call]) for call in self.calls]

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


def _types(graph: Graph, scratch_bytes: int) -> dict[Slot, TensorType]:
    types = {slot: value.type for slot, value in slot_values(graph).items()}
    types |= dict.fromkeys([EARLY_STATUS, LATE_STATUS], TensorType(INT32, ()))
    return types | {SCRATCH: TensorType(UINT8, (scratch_bytes,))}
