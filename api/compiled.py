"""The callables that `ws.compile` returns. They join capture to the runtime."""

from __future__ import annotations

import contextlib
import functools
import logging
import types
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from .capture.autodiff.captured import DifferentiableGraph, no_gradient_error
from .capture.binding.call import Replay
from .capture.binding.captured import CapturedGraph
from .capture.binding.flattener import Flattener
from .capture.binding.origins import Leaf
from .capture.binding.results import no_backward_error
from .capture.binding.slots import MismatchError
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
from .runtime.backend import Executable
from .runtime.cache.compiler import Compiler
from .runtime.call.lock import call_lock as _lock
from .runtime.devices import Device, host_device
from .runtime.progress import progress
from .runtime.sharding.device import ShardedDevice
from .settings import Settings

logger = logging.getLogger("wholestep")
MAX_CAPTURES_KEPT = 32
MAX_SHAPES_KEPT = 256
CAPTURES_BEFORE_WARNING = 12
_CAUSES_KEPT = 100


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
    return device.tuned() if settings.options.tune else device


def _compile(
    compiler: Compiler, device: Device, options: Options, fallbacks: dict[str, None], graph: Graph
) -> Executable:
    executable = compiler.compile(check_finite(graph) if options.check_nan else graph, device)
    fallbacks.update(dict.fromkeys(executable.fallbacks))
    return executable


class Compiled(ABC):
    """What a compiled function and a compiled graph have in common."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._compiler = Compiler()
        self._replays: list[Replay] = []
        """The most recently used first."""
        self._flatten = Flattener().flatten
        self._dynamic: list[DynamicGraph] = []
        """Captures with named dimensions. Each shape of theirs becomes one of `_replays`."""
        self._captures = 0
        self._causes: list[str] = []
        self._device = settings.device
        self._fallbacks: dict[str, None] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.recorder is not None:
            return self._call_during_capture(args, kwargs)
        if is_transforming():
            raise _under_a_transform()
        if self._settings.shard is None:
            return self._call(args, kwargs)
        with _lock:
            return call_on_global_batch(self._call, self._settings, args, kwargs)

    @abstractmethod
    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def _add(self, captured: CapturedGraph, any_strides: bool) -> Replay:
        self._device = _device_for(captured, self._settings)
        # It holds no reference to `self`, since a backward pass may be compiled long after.
        compile = functools.partial(
            _compile, self._compiler, self._device, self._settings.options, self._fallbacks
        )
        if isinstance(captured, DifferentiableGraph):
            captured = with_backward(captured, self._settings.autodiff, compile, _lock)
        replay = Replay(captured, compile(captured.ir), any_strides)
        kept = MAX_SHAPES_KEPT if self._dynamic else MAX_CAPTURES_KEPT
        self._replays = [replay, *self._replays[: kept - 1]]
        return replay

    def _count_capture(self, cause: str) -> None:
        self._captures += 1
        self._causes = [*self._causes[1 - _CAUSES_KEPT :], cause]

    def _call_dynamic(self, call: Flattened) -> Any:
        """Raises MismatchError if no capture with named dimensions serves the call."""
        causes = []
        for position, replay in enumerate(self._replays):
            if replay.captured.assumptions.arguments == call.structure:
                with contextlib.suppress(MismatchError):
                    result = replay(call)
                    self._replays.insert(0, self._replays.pop(position))
                    return result
        for graph in self._dynamic:
            before = self._replays
            try:
                return self._add(graph.fit(call), any_strides=True)(call)
            except MismatchError as mismatch:
                self._replays = before
                causes.append(str(mismatch))
        raise MismatchError(causes[0] if causes else "the first call")


class CompiledFunction(Compiled):
    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(settings)
        self._function = function

    def captured_function(self) -> Callable[..., Any]:
        return self._function

    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It becomes part of the enclosing graph."""
        return self._function(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self._flatten(args, kwargs)
        with _lock:
            if self._settings.dynamic is not None:
                try:
                    return self._call_dynamic(call)
                except MismatchError as mismatch:
                    reason = str(mismatch)
                return self._capture_and_call(args, kwargs, reason)
            cause = None
            for position, replay in enumerate(self._replays):
                try:
                    result = replay(call)
                except MismatchError as mismatch:
                    cause = cause or mismatch.with_traceback(None)  # Worded only if needed.
                    continue
                if position:
                    self._replays.insert(0, self._replays.pop(position))
                return result
            return self._capture_and_call(args, kwargs, str(cause or "the first call"))

    def _capture_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str) -> Any:
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        logger.info("capturing %s: %s", name, cause)
        if self._captures + 1 == CAPTURES_BEFORE_WARNING:
            warnings.warn(
                f"{name} is being captured for the {CAPTURES_BEFORE_WARNING}th time, now because "
                f"{cause}. Pad inputs to a few shapes, and pass changing numbers as tensors. "
                "ws.explain lists every cause.",
                WholestepWarning,
                stacklevel=4 if self._settings.shard is None else 5,
            )
        what = self._function, args, kwargs, self._settings.options.max_nodes
        dynamic = self._settings.dynamic
        try:
            with progress(f"capturing {name}"):
                if dynamic is None:
                    captured = capture_call(*what, differentiable=True)
                else:
                    graph = capture_dynamic(*what, dynamic, strict=False, differentiable=True)
                    self._dynamic = [graph, *self._dynamic[: MAX_CAPTURES_KEPT - 1]]
                    captured = graph.fit(Flattened(args, kwargs))
            replay = self._add(captured, any_strides=dynamic is not None)
            self._count_capture(cause)
            return replay(Flattened(args, kwargs))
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
        return CompiledFunction, (self._function, self._settings)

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
        super().__init__(settings)
        with _lock:
            if isinstance(captured, DynamicGraph):
                self._dynamic, captured = [captured], captured.bind(captured.example_sizes)
            self._replay = self._add(captured, any_strides=True)
            self._count_capture("the given graph")
        self._keywords = [name for name, _ in captured.assumptions.arguments[1]]

    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise _inside_capture()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs and kwargs.keys() == set(self._keywords):
            kwargs = {name: kwargs[name] for name in self._keywords}
        call = self._flatten(args, kwargs)
        with _lock:
            try:
                return self._call_dynamic(call) if self._dynamic else self._replay(call)
            except MismatchError as mismatch:
                reason = str(mismatch)
        if name := _newly_differentiable(self._replay.captured, call):
            raise no_backward_error(f"{name} requires grad, and the graph has no backward for it.")
        raise GuardError(
            f"this graph no longer fits: {reason}. Undo that change, capture the graph again, or "
            "give ws.compile a function, which it captures again by itself.",
            user_source(),
        )

    def __repr__(self) -> str:
        return f"<compiled {self._replay.captured!r} on {self._device}>"


def _newly_differentiable(captured: CapturedGraph, call: Flattened) -> str | None:
    """The name of an argument that requires grad, and did not at capture."""
    wanting = {position for position, tensor in enumerate(call.tensors) if tensor.requires_grad}
    for entry in captured.tensors:
        origin = entry.origin
        if isinstance(origin, Leaf) and origin.index in wanting and not entry.traits.requires_grad:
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
