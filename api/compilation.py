"""Joins capture to the runtime: the variants that are compiled for one function or graph."""

from __future__ import annotations

import functools
import weakref

import torch

from .capture.autodiff.captured import DifferentiableGraph
from .capture.binding.captured import CapturedGraph
from .capture.binding.environment import IdleStates, LiveObjects, SharingStates
from .capture.binding.flattener import Flattener
from .capture.binding.trees import Flattened
from .capture.dynamic.graph import DynamicGraph
from .capture.frames import user_source
from .differentiable import with_backward
from .ir.errors import DeviceError, GuardError
from .ir.graph import Graph
from .ir.options import Options
from .ir.passes.check_finite import check_finite
from .ir.passes.direct_convolutions import direct_convolutions
from .ir.program.guards import MismatchError
from .ir.program.sized import SizedProgram
from .runtime.cache.compiler import Compiler
from .runtime.cache.ranges import Compile, RangeCompiler
from .runtime.call.caller import Caller
from .runtime.call.checked import CheckedExecutable
from .runtime.call.variants import Variants
from .runtime.devices import Device, host_device
from .runtime.sharding.device import ShardedDevice
from .settings import Settings

MAX_CAPTURES_KEPT = 32
MAX_SHAPES_KEPT = 256
_CAUSES_KEPT = 100


class Compilation:
    """The compiled variants of one function or graph, and a record of their captures."""

    def __init__(
        self, name: str, settings: Settings, is_dynamic: bool, compiler: Compiler | None = None
    ) -> None:
        """Compilations that are given one `compiler` share the code of equal graphs."""
        self.name, self.settings, self.device = name, settings, settings.device
        self.compiler = compiler or Compiler()
        self.variants = Variants[DynamicGraph](MAX_SHAPES_KEPT if is_dynamic else MAX_CAPTURES_KEPT)
        self._ranges = RangeCompiler(settings.options)
        self._states = weakref.WeakValueDictionary[object, IdleStates]()
        self._devices: dict[Device, Device] = {}
        """All variants get one back end, which may hold what they share."""
        self.captures = 0
        self.causes: list[str] = []
        flattener = Flattener()
        self.flatten, self.loose_arguments = flattener.flatten, flattener.loose

    def compiled(self, captured: CapturedGraph, any_strides: bool) -> Caller:
        device = _device_for(captured, self.settings)
        self.device = self._devices.setdefault(device, device)
        # It holds no reference to `self`, since a backward pass may be compiled long after.
        compile: Compile = functools.partial(
            _compile, self.compiler, self.device, self.settings.options
        )
        program, link = captured.program, None
        if isinstance(program, SizedProgram):
            compile = self._ranges.for_sizes(program, self.device.backend, compile)
        if isinstance(captured, DifferentiableGraph):
            captured, link = with_backward(captured, self.settings, compile)
        try:
            executable = compile(captured.ir)
        except GuardError as error:  # The graph is not valid at these sizes.
            raise MismatchError(str(error).removesuffix(".")) from None
        if link is not None:
            executable.inner.recycle_outputs("forward")
        objects, idle = LiveObjects(captured, executable, any_strides, link), None
        if executable.sizing.numbers:
            states = self._states.setdefault((captured.ir, executable.inner), IdleStates())
            idle = SharingStates(objects, states)
        like = next((x for x in self.variants.callers if x.program.guards is program.guards), None)
        return Caller(captured.program, executable, objects, idle=idle, like=like)

    def specialize(self, graph: DynamicGraph, call: Flattened) -> Caller:
        caller = self.compiled(graph.fit(call), graph.any_strides)
        caller.slot_shapes = graph.slot_shapes(call)
        return caller

    def count_capture(self, cause: str) -> None:
        self.captures += 1
        self.causes = [*self.causes[1 - _CAUSES_KEPT :], cause]


def _device_for(captured: CapturedGraph, settings: Settings) -> Device:
    places = captured.tensor_devices
    gpus = sorted(place.index or 0 for place in places if place.type == "cuda")
    device = settings.device
    if device is None and gpus:
        device = Device(f"{'rocm' if torch.version.hip else 'cuda'}{f':{gpus[0]}' * (gpus[0] > 0)}")
    device = device or host_device()
    if settings.shard is not None:
        device = ShardedDevice(device, settings.shard)
    reachable = device.backend.tensor_devices
    for place in places:
        is_moved_by_step = place.type == "cpu" and bool(gpus)
        if place.type not in reachable and not is_moved_by_step:
            raise DeviceError(
                f"the '{device}' device cannot reach tensors on {place}. Move the model and its "
                f"inputs with .to('{reachable[-1]}'), or choose another device.",
                user_source(),
            )
    return device.using(device.backend.configured(settings.options))


def _compile(
    compiler: Compiler, device: Device, options: Options, graph: Graph
) -> CheckedExecutable:
    graph = graph if options.winograd else direct_convolutions(graph)
    return compiler.compile(check_finite(graph) if options.check_nan else graph, device)
