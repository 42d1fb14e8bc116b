"""The memory behind a program's places, with its kernels bound to it, and one run of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu

from ....ir.errors import OutOfMemoryError
from ....ir.ops.strided import Geometry
from ....ir.types import Array, TensorType, ceil_div, round_up
from ....lowering.fusion.kernels import HostCall, Place, PlacedView, Slot, Space, Step, slot_values
from ....lowering.wgsl.code import Code
from ....lowering.wgsl.pipeline import Program
from .gpu import Gpu
from .host import Function
from .memory import Commands, Region, allocate, new_buffer, upload

_TABLE_ALIGNMENT = 256


class _Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


class _HostStep(NamedTuple):
    function: Function
    operands: Sequence[PlacedView]
    results: Sequence[PlacedView]


class Frame:
    def __init__(
        self,
        gpu: Gpu,
        program: Program,
        functions: Mapping[int, Function],
        state: Sequence[Region] | None = None,
    ) -> None:
        """`functions` has the host calls by step. Without `state`, the frame makes room for it."""
        self.gpu, self.program, plan = gpu, program, program.plan
        self.regions = {(Space.STATE, number): x for number, x in enumerate(state or ())}
        constants = {(Space.CONSTANT, number): x for number, x in enumerate(plan.constants)}
        sizes = {slot: x.type.nbytes for slot, x in slot_values(program.graph).items()}
        sizes = {slot: nbytes for slot, nbytes in sizes.items() if slot not in self.regions}
        sizes |= {slot: array.nbytes for slot, array in constants.items()}
        self.regions |= dict(zip(sizes, allocate(gpu, list(sizes.values())), strict=True))
        for slot, array in constants.items():
            self.put(slot, array)
        page_bytes = gpu.target.page_bytes
        self._scratch = [
            new_buffer(gpu, min(page_bytes, plan.scratch_bytes - start))
            for start in range(0, plan.scratch_bytes + 1, page_bytes)
        ]
        self._steps = self._bind(functions)
        self.is_writing = False
        """Whether kernels that may write state have been submitted, and not seen to finish."""

    def _region(self, place: Place) -> Region:
        if place.space is Space.SCRATCH:
            number, offset = divmod(place.offset, self.gpu.target.page_bytes)
            return Region(self._scratch[number], offset)
        page, offset = self.regions[place[:2]]
        return Region(page, offset + place.offset)

    def _bind(self, functions: Mapping[int, Function]) -> list[_Dispatch | _HostStep]:
        steps, codes = self.program.plan.steps, self.program.codes
        sizes = [round_up(4 * (1 + len(x.places)), _TABLE_ALIGNMENT) for x in steps]
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        tables, start = new_buffer(self.gpu, sum(sizes), usage), 0
        words = np.zeros(sum(sizes) // 4, np.int32)
        bound: list[_Dispatch | _HostStep] = []
        for number, (step, code, size) in enumerate(zip(steps, codes, sizes, strict=True)):
            if isinstance(call := step.kernel, HostCall):
                views = step.placed(call.operands), step.placed(call.results)
                bound.append(_HostStep(functions[number], *views))
            else:
                assert code is not None
                regions = [*map(self._region, step.places)]
                for word, (x, parameter) in enumerate(
                    zip(regions, call.parameters, strict=True), 1
                ):
                    words[start // 4 + word] = x.offset // parameter.dtype.itemsize
                table = {"buffer": tables, "offset": start, "size": size}
                bound.append(self._dispatch(step, code, [x.page for x in regions], table))
            start += size
        upload(self.gpu, Region(tables, 0), words)
        return bound

    def _dispatch(self, step: Step, code: Code, pages: Sequence[Any], table: Any) -> _Dispatch:
        gpu, distinct = self.gpu, list(dict.fromkeys(pages))
        if len(distinct) > gpu.max_pages:
            raise OutOfMemoryError(
                f"this kernel's tensors lie in {len(distinct)} buffers of up to "
                f"{gpu.target.page_bytes:,} bytes, and the adapter lets a kernel bind "
                f"{gpu.max_pages}. Use a smaller batch or model, or choose another device.",
                next(iter(step.work.sources), None),
            )
        resources = enumerate([table, *({"buffer": page} for page in distinct)])
        bindings = gpu.device.create_bind_group(
            layout=gpu.layout(len(distinct)),
            entries=[{"binding": number, "resource": x} for number, x in resources],
        )
        pipeline = gpu.pipeline(code.module([*map(distinct.index, pages)]), len(distinct))
        height = ceil_div(code.workgroups, gpu.max_workgroups)
        return _Dispatch(pipeline, bindings, (ceil_div(code.workgroups, height), height))

    def put(self, slot: Slot, array: Array) -> None:
        upload(self.gpu, self.regions[slot], array)

    def run(self, wanted: Sequence[tuple[Slot, TensorType]]) -> list[Array]:
        """Runs the plan, as one command buffer unless a host call cuts it. Gives what is wanted."""
        commands = Commands(self.gpu)
        for step in self._steps:
            if isinstance(step, _Dispatch):
                commands.dispatch(*step)
            else:
                self._call_host(step, commands)
                commands = Commands(self.gpu)
        self.is_writing = True  # A plan writes no state before its last host call.
        arrays = commands.finish([(self.regions[slot], type) for slot, type in wanted])
        self.is_writing = False
        return arrays

    def _call_host(self, step: _HostStep, commands: Commands) -> None:
        spans = commands.finish([(self._region(x.place), _span(x)) for x in step.operands])
        found = step.function([*map(_strided, spans, step.operands)])
        for view, array in zip(step.results, found, strict=True):
            span = np.empty(_span(view).shape, view.dtype)
            _strided(span, view)[...] = array
            upload(self.gpu, self._region(view.place), span)


def _span(view: PlacedView) -> TensorType:
    """The memory from a view's first element to its last."""
    length = 0 if 0 in view.shape else Geometry(view.shape, view.strides).span
    return TensorType(view.dtype, (length,))


def _strided(span: Array, view: PlacedView) -> Array:
    strides = [step * view.dtype.itemsize for step in view.strides] if span.size else None
    return np.ndarray(view.shape, view.dtype, span.view(np.uint8), strides=strides)
