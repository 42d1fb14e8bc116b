"""The callables that `ws.compile` returns. They join capture to the runtime."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import types
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .capture.autodiff.captured import DifferentiableGraph, no_gradient_error
from .capture.binding.captured import CapturedGraph
from .capture.binding.environment import LiveObjects
from .capture.binding.flattener import Flattener
from .capture.binding.results import no_backward_error
from .capture.binding.trees import Flattened
from .capture.context import active
from .capture.dynamic.cases import capture_dynamic
from .capture.dynamic.graph import DynamicGraph
from .capture.frames import user_source
from .capture.function import capture_call
from .capture.internals import is_transforming
from .differentiable import with_backward
from .global_batch import call_on_global_batch
from .ir.errors import CaptureError, DeviceError, GuardError, WholestepWarning
from .ir.graph import Graph
from .ir.options import Options
from .ir.passes.check_finite import check_finite
from .ir.program.guards import MismatchError
from .ir.program.origins import Leaf
from .ir.temporary import temporarily
from .runtime.cache.compiler import Compiler
from .runtime.call.caller import Caller
from .runtime.call.checked import CheckedExecutable
from .runtime.call.lock import call_lock
from .runtime.call.variants import Variants
from .runtime.devices import Device, host_device
from .runtime.progress import progress
from .runtime.sharding.device import ShardedDevice
from .settings import Settings

logger = logging.getLogger("wholestep")
MAX_CAPTURES_KEPT = 32
MAX_SHAPES_KEPT = 256
CAPTURES_BEFORE_WARNING = 12
_CAUSES_KEPT = 100


class _Thread(threading.local):
    runs_originals = False


_thread = _Thread()


def running_originals(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, on this thread, a compiled function or module runs its original eagerly."""
    return temporarily(_thread, "runs_originals", enabled)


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
        if place.type not in reachable:
            raise DeviceError(
                f"the '{device}' device cannot reach tensors on {place}. Move the model and its "
                f"inputs with .to('{reachable[-1]}'), or choose another device.",
                user_source(),
            )
    return device.using(device.backend.configured(settings.options))


def _compile(
    compiler: Compiler, device: Device, options: Options, graph: Graph
) -> CheckedExecutable:
    return compiler.compile(check_finite(graph) if options.check_nan else graph, device)


class Compiled(ABC):
    """What a compiled function and a compiled graph have in common."""

    def __init__(self, name: str, settings: Settings, is_dynamic: bool) -> None:
        self.name, self.settings, self.device = name, settings, settings.device
        self.compiler = Compiler()
        self.variants = Variants[DynamicGraph](MAX_SHAPES_KEPT if is_dynamic else MAX_CAPTURES_KEPT)
        self.captures = 0
        self.causes: list[str] = []
        self._flatten = Flattener().flatten

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.recorder is not None:
            return self._call_during_capture(args, kwargs)
        if _thread.runs_originals and isinstance(self, CompiledFunction):
            return self.captured_function()(*args, **kwargs)
        if is_transforming():
            raise _under_a_transform()
        if self.settings.shard is None:
            return self._call(args, kwargs)
        with call_lock:
            return call_on_global_batch(self._call, self.settings, args, kwargs)

    @abstractmethod
    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def _compiled(self, captured: CapturedGraph, any_strides: bool) -> Caller:
        self.device = _device_for(captured, self.settings)
        # It holds no reference to `self`, since a backward pass may be compiled long after.
        compile = functools.partial(_compile, self.compiler, self.device, self.settings.options)
        link = None
        if isinstance(captured, DifferentiableGraph):
            captured, link = with_backward(captured, self.settings.autodiff, compile)
        executable = compile(captured.ir)
        return Caller(
            captured.program, executable, LiveObjects(captured, executable, any_strides, link)
        )

    def _specialize(self, graph: DynamicGraph, call: Flattened) -> Caller:
        return self._compiled(graph.fit(call), any_strides=True)

    def _count_capture(self, cause: str) -> None:
        self.captures += 1
        self.causes = [*self.causes[1 - _CAUSES_KEPT :], cause]


class CompiledFunction(Compiled):
    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        name = getattr(function, "__qualname__", type(function).__name__)
        super().__init__(name, settings, is_dynamic=settings.dynamic is not None)
        self._function = function

    def captured_function(self) -> Callable[..., Any]:
        return self._function

    def copy_for(self, device: Device | None) -> CompiledFunction:
        """One that starts with these variants, if they are for that device, and adds none here."""
        copy = CompiledFunction(self._function, replace(self.settings, device=device))
        if device in (self.settings.device, self.device):
            copy.device, copy.variants.callers = self.device, list(self.variants.callers)
            copy.variants.templates = self.variants.templates
        return copy

    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function becomes part of the enclosing graph."""
        return self._function(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._flatten(args, kwargs)
        with call_lock:
            try:
                return self.variants.call(call, self._specialize)
            except MismatchError as mismatch:
                cause = str(mismatch)
            return self._capture_and_call(args, kwargs, cause)

    def _capture_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str) -> Any:
        name, variants = self.name, self.variants
        logger.info("capturing %s: %s", name, cause)
        if self.captures + 1 == CAPTURES_BEFORE_WARNING:
            warnings.warn(
                f"{name} is being captured for the {CAPTURES_BEFORE_WARNING}th time, now because "
                f"{cause}. Pad inputs to a few shapes, and pass changing numbers as tensors. "
                "ws.explain lists every cause.",
                WholestepWarning,
                stacklevel=4 if self.settings.shard is None else 5,
            )
        what = self._function, args, kwargs, self.settings.options.max_nodes
        dynamic = self.settings.dynamic
        try:
            with progress(f"capturing {name}"):
                if dynamic is None:
                    captured = capture_call(*what, differentiable=True)
                else:
                    graph = capture_dynamic(*what, dynamic, strict=False, differentiable=True)
                    variants.templates = [graph, *variants.templates[: MAX_CAPTURES_KEPT - 1]]
                    captured = graph.fit(Flattened(args, kwargs))
            caller = variants.add(self._compiled(captured, any_strides=dynamic is not None))
            self._count_capture(cause)
            return caller.call(Flattened(args, kwargs))
        except MismatchError as mismatch:
            raise CaptureError(
                f"capturing {name} changed what its own graph depends on: {mismatch}. "
                "Make that change before the step.",
                user_source(),
            ) from None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        if isinstance(self._function, types.FunctionType) and _is_named(self):
            return self._function.__qualname__
        return CompiledFunction, (self._function, self.settings)

    def __repr__(self) -> str:
        return f"<compiled {self._function!r}>"


def _is_named(compiled: CompiledFunction) -> bool:
    """Whether a decorator has put it in its function's place, where pickle finds it by name."""
    function = compiled.captured_function()
    first, *others = function.__qualname__.split(".")
    found = function.__globals__.get(first)
    return (
        functools.reduce(lambda owner, name: getattr(owner, name, None), others, found) is compiled
    )


class CompiledGraph(Compiled):
    def __init__(self, captured: CapturedGraph, settings: Settings) -> None:
        if active.recorder is not None:
            raise _inside_capture()
        super().__init__("graph", settings, is_dynamic=isinstance(captured, DynamicGraph))
        with call_lock:
            if isinstance(captured, DynamicGraph):
                self.variants.templates, captured = [captured], captured.at(captured.example_sizes)
            self.variants.add(self._compiled(captured, any_strides=True))
            self._count_capture("the given graph")
        self._captured = captured
        self._keywords = [name for name, _ in captured.program.signature.structure[1]]

    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise _inside_capture()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs and kwargs.keys() == set(self._keywords):
            kwargs = {name: kwargs[name] for name in self._keywords}
        call = self._flatten(args, kwargs)
        with call_lock:
            try:
                return self.variants.call(call, self._specialize)
            except MismatchError as mismatch:
                reason = str(mismatch)
        if name := _newly_differentiable(self._captured, call):
            raise no_backward_error(f"{name} requires grad, and the graph has no backward for it.")
        raise GuardError(
            f"this graph no longer fits: {reason}. Undo that change, capture the graph again, or "
            "give ws.compile a function, which it captures again by itself.",
            user_source(),
        )

    def __repr__(self) -> str:
        return f"<compiled {self._captured!r} on {self.device}>"


def _newly_differentiable(captured: CapturedGraph, call: Flattened) -> str | None:
    """The name of an argument that requires grad, and did not at capture."""
    wanting = {position for position, tensor in enumerate(call.tensors) if tensor.requires_grad}
    for entry in captured.program.tensors:
        origin = entry.origin
        if (
            isinstance(origin, Leaf)
            and origin.index in wanting
            and not entry.metadata.requires_grad
        ):
            return entry.name
    return None


def _inside_capture() -> CaptureError:
    return CaptureError(
        "a graph cannot be compiled or called during a capture. Do that after the with block, or "
        "call the original code here.",
        user_source(),
    )


def _under_a_transform() -> DeviceError:
    return no_gradient_error(
        "a compiled call is made under a torch.func transform or in forward mode, which cannot see "
        "into it. Put the transform inside: ws.compile(torch.func.grad(f))."
    )
