"""A graph's kernels for one GPU, and the part of a call that is the same wherever its state is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import wgpu

from ....ir.errors import DeviceError
from ....ir.graph import Graph, Role
from ....ir.interpreter import Interpreter
from ....ir.program.environment import Run
from ....ir.types import Array, TensorType
from ....ir.value import ancestors
from ....lowering.fusion.kernels import HostCall, Slot, Space, slot_values
from ....lowering.ranges.ops import output_shapes
from ....lowering.wgsl.pipeline import lower
from ....lowering.wgsl.target import Target
from ...call.bindings import Bindings
from .frame import Frame
from .gpu import Gpu
from .host import Function, fallbacks_of, host_function
from .memory import Region


@contextlib.contextmanager
def failures_explained(gpu: Gpu) -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError as error:
        raise DeviceError(f"{gpu.name} failed: {error}") from error


class Kernels:
    def __init__(self, graph: Graph, gpu: Gpu, target: Target) -> None:
        self.gpu, self.target, self.program = gpu, target, lower(graph, target)
        self.inner: list[Kernels] = []
        """Those of its branches and loops."""
        self._functions: dict[int, Function] = {}
        self.fallbacks: list[str] = []
        for number, step in enumerate(self.program.plan.steps):
            if isinstance(step.kernel, HostCall):
                self._functions[number] = host_function(step.kernel.graph, self._compile_inner)
                self.fallbacks += fallbacks_of(step.kernel.graph)
        slots = {x: slot for slot, x in slot_values(graph).items() if slot[0] is not Space.OUTPUT}
        inputs = [x for x in ancestors(self.program.scalars.outputs) if x.op == "input"]
        self._scalars = Interpreter(inputs, self.program.scalars.outputs)
        self._scalar_slots = [slots[x] for x in inputs]
        self._read = {place[:2] for step in self.program.plan.steps for place in step.places}
        needed = set(ancestors(self.program.graph.roots))
        self.state_types = [x.type for x in graph.inputs_of(Role.STATE)]
        self.read = [n for n, x in enumerate(graph.inputs_of(Role.STATE)) if x in needed]
        self.written = graph.updated_positions()
        self._number_types = [x.dtype for x in graph.inputs_of(Role.NUMBER)]
        self._outputs, self._output_shapes = graph.outputs, output_shapes(graph)

    def _compile_inner(self, graph: Graph) -> Function:
        self.inner.append(inner := Kernels(graph, self.gpu, self.target))
        self.fallbacks += inner.fallbacks

        def bind() -> Run:
            frame, no_state = inner.new_frame(), list[Array]().__getitem__
            return lambda arrays, numbers: inner.call(frame, arrays, numbers, no_state, ())[0]

        bindings = Bindings(bind)  # A custom op in the graph may call this program again.
        return lambda arrays: bindings.run(arrays, ())

    def new_frame(self, state: Sequence[Region] | None = None) -> Frame:
        with failures_explained(self.gpu):
            return Frame(self.gpu, self.program, self._functions, state)

    def call(
        self,
        frame: Frame,
        arguments: Sequence[Array],
        numbers: Sequence[float],
        peek: Callable[[int], Array],
        wanted: Sequence[int],
    ) -> tuple[list[Array], list[Array]]:
        """The outputs, and the new contents of the `wanted` state. `peek` gives its old ones."""
        typed = [*map(np.array, numbers, self._number_types)]
        given = {Space.ARGUMENT: arguments.__getitem__, Space.NUMBER: typed.__getitem__}
        scalars = self._scalars([given.get(space, peek)(n) for space, n in self._scalar_slots])
        shapes = [x.shape for x in self._outputs]
        shapes = self._output_shapes(numbers) if self._output_shapes else shapes
        results: list[tuple[Slot, TensorType]] = [
            ((Space.OUTPUT, number), TensorType(x.dtype, shape))
            for number, (x, shape) in enumerate(zip(self._outputs, shapes, strict=True))
        ]
        results += [((Space.STATE, number), self.state_types[number]) for number in wanted]
        with failures_explained(self.gpu):
            for space, arrays in ((Space.ARGUMENT, [*arguments, *scalars]), (Space.NUMBER, typed)):
                for number, array in enumerate(arrays):
                    if (space, number) in self._read:
                        frame.put((space, number), np.asarray(array))
            found = frame.run(results)
        return found[: len(shapes)], found[len(shapes) :]
