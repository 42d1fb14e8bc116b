"""Runs generated code on tensors or arrays where they lie. State is never moved or copied."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from itertools import starmap
from operator import call
from typing import TYPE_CHECKING, Any

import numpy as np

from ....ir.graph import Graph, Role
from ....ir.types import Array, Order
from ....lowering.cpu.emit.scheduler import Call
from ....lowering.fusion.kernels import Job, Plan
from ....lowering.ranges.ops import output_shapes
from ...arrays import as_array, overlapping, state_array, state_tensor, torch_dtype
from ...backend import ArrayCall, BoundExecutable, Executable, Launch
from ...cores import default_threads
from .code import Code, plan_of, to_bytes
from .host_calls import FrameWithHostCalls, HostStep
from .internals import allocator
from .kept import FrozenTensors, Results, Shelf
from .loaded import Frame, Loaded
from .spares import Spares, spares_for

if TYPE_CHECKING:
    from torch import Tensor

GENERATED = b"wholestep kernels\n"
"""The prefix of our stored code, which tells it from XLA's."""
_TIMED_CALLS = 5


def _threads() -> int:
    torch = sys.modules.get("torch")
    return default_threads() if torch is None else torch.get_num_threads()


class CpuExecutable(Executable):
    spares: Spares | None = None

    def __init__(
        self,
        graph: Graph,
        code: Code,
        host_steps: Mapping[int, HostStep],
        spare: float | None,
        shelf: Shelf,
    ) -> None:
        """`spare` is what the code was planned with."""
        self._spare, self.shelf = spare, shelf
        self.graph, self.loaded = graph, Loaded(graph, code)
        self.scratch_bytes, self._host_steps = code.scratch_bytes, host_steps
        self._xla = [x.compiled for x in self._host_steps.values() if x.compiled is not None]
        self._output_forms = [(x.shape, x.dtype) for x in graph.outputs]
        self.output_shapes = output_shapes(graph)
        self._calls_pytorch = len(self._xla) < len(self._host_steps)

    def recycle_outputs(self, kind: str) -> None:
        self.spares = spares_for(kind, [x.type.nbytes for x in self.graph.outputs])

    def frame(self, state: Sequence[int], tensors: Sequence[Tensor] = ()) -> Frame:
        """Takes the addresses of the state, and any tensors that they are of."""
        if self._host_steps:
            return FrameWithHostCalls(self.loaded, state, tensors, self._host_steps)
        return Frame(self.loaded, state)

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return _Bound(self, state, orders)

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        frame = self.frame([x.ctypes.data for x in state])
        return functools.partial(self.call_on_arrays, frame, [*state], self.loaded.code.jobs)

    def run_job(self, job: Job, sources: Sequence[Array]) -> Results:
        return Results(self.loaded, job, [x.ctypes.data for x in sources], _threads())

    def call_on_arrays(
        self,
        frame: Frame,
        state: Sequence[Any],
        jobs: Sequence[Job],
        arguments: Sequence[Array],
        numbers: Sequence[float],
    ) -> list[Array]:
        """`jobs` are those whose sources may have changed."""
        for job in jobs:
            self.run_job(job, [state[number] for number in job.sources]).lend(frame, job)
        dense = [*map(np.ascontiguousarray, arguments)]
        forms = self._output_forms
        if self.output_shapes is not None:
            forms = [*zip(self.output_shapes(numbers), (x for _, x in forms), strict=True)]
        outputs = [*starmap(np.empty, forms)]
        for start, arrays in ((frame.arguments, dense), (frame.outputs, outputs)):
            for word, array in enumerate(arrays, start):
                frame.words[word] = array.ctypes.data
        frame.call(numbers, _threads())
        return outputs

    def serialize(self) -> bytes | None:
        if any(x.compiled is None and x.collective is None for x in self._host_steps.values()):
            return None
        host_calls = [x.serialize() or b"" for x in self._xla]
        if not all(host_calls):
            return None
        return GENERATED + to_bytes([self.loaded.code._replace(host_calls=host_calls)])

    @functools.cached_property
    def _plan(self) -> Plan:
        """Planned again when a report asks, so that stored code need not hold the plan."""
        return plan_of(self.graph, self.loaded.code, self._spare)

    @property
    def launches(self) -> Sequence[Launch]:  # type: ignore[override]
        steps = zip(self._plan.steps, self.loaded.code.steps, strict=False)
        return [Launch(name, **step.work._asdict()) for step, (name, _, _) in steps]

    def listing(self) -> str:
        from ....lowering.fusion.printer import format_kernel

        named = {
            x.name: step.kernel for x, step in zip(self.launches, self._plan.steps, strict=True)
        }
        texts = [name + format_kernel(kernel) for name, kernel in named.items()]
        return "\n\n".join([*texts, *(x.listing() for x in self._xla)])

    def time_launches(self) -> list[float] | None:
        if self._calls_pytorch:  # A custom op may have side effects.
            return None
        arguments, state, numbers = (
            [np.ones(x.shape, x.dtype) for x in self.graph.inputs_of(role)] for role in Role
        )
        frame = self.frame([x.ctypes.data for x in state])
        ends, runs = np.zeros((len(self.loaded.code.steps) + 1, 2), np.int64), []
        frame.words[Call.TIMES] = ends.ctypes.data
        own = [x.item() for x in numbers[: len(numbers) - len(self.timed_sizes)]]
        for jobs in (self.loaded.code.jobs, *[()] * (_TIMED_CALLS - 1)):
            self.call_on_arrays(frame, state, jobs, arguments, [*own, *self.timed_sizes])
            runs.append(np.diff(ends @ (10**9, 1)))
        return (np.median(runs, 0) / 1e9).tolist()


class _Bound(BoundExecutable):
    def __init__(
        self, executable: CpuExecutable, state: Sequence[Tensor], orders: Sequence[Order]
    ) -> None:
        import torch

        graph, dense = executable.graph, []
        self._staged: list[tuple[Tensor, Order, Tensor, bool]] = []
        """State that kernels cannot use in place, a dense twin of each, and if it is written."""
        values, written = graph.inputs_of(Role.STATE), set(graph.updated_positions())
        # The plan assumes that inputs do not overlap, and may write one before it reads another.
        aliased = overlapping(state, written)
        shared = aliased & written
        for number, (value, tensor, order) in enumerate(zip(values, state, orders, strict=True)):
            is_dense = (tensor if order is None else state_tensor(tensor, order)).is_contiguous()
            if number in shared or not is_dense:
                twin = torch.empty(value.shape, dtype=tensor.dtype, device="cpu")
                self._staged.append((tensor, order, twin, number in written))
                tensor = twin
            dense.append(tensor)
        self._frame = executable.frame([x.data_ptr() for x in dense], dense)
        self._frozen: FrozenTensors | None = None
        if executable.loaded.code.jobs:
            code = executable.loaded, self._frame, executable.shelf
            self._frozen = FrozenTensors(*code, state, orders, dense, aliased)
        self._shapes, self._shapes_at = [x.shape for x in graph.outputs], executable.output_shapes
        self._dtypes = [torch_dtype(x.dtype) for x in graph.outputs]
        self._outputs = [*map(allocator, self._shapes, self._dtypes)]
        self._threads, self._spares = torch.get_num_threads, executable.spares

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        if self._shapes_at is not None and (shapes := self._shapes_at(numbers)) != self._shapes:
            self._outputs, self._shapes = [*map(allocator, shapes, self._dtypes)], shapes
        if self._spares is None:
            outputs = [*map(call, self._outputs)]
        else:
            outputs = self._spares.outputs(self._shapes, self._dtypes, self._outputs)
        frame = self._frame
        copies = []  # Keeps them alive during the call.
        words, word = frame.words, frame.arguments
        for tensor in arguments:
            if not tensor.is_contiguous():
                copies.append(tensor := tensor.detach().contiguous())
            words[word] = tensor.data_ptr()
            word += 1
        for word, tensor in enumerate(outputs, frame.outputs):
            words[word] = tensor.data_ptr()
        (self._call_staged if self._staged or self._frozen else frame.call)(
            numbers, self._threads(), arguments
        )
        return outputs

    def _call_staged(
        self, numbers: Sequence[float], threads: int, arguments: Sequence[Tensor]
    ) -> None:
        for tensor, order, twin, _ in self._staged:
            np.copyto(as_array(twin), state_array(tensor, order))
        if self._frozen is not None:
            self._frozen.refresh(threads)
        self._frame.call(numbers, threads, arguments)
        for tensor, order, twin, is_written in self._staged:
            if is_written:
                np.copyto(state_array(tensor, order), as_array(twin))
