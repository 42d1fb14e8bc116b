"""The callables that `ws.compile` returns."""

from __future__ import annotations

import functools
import types
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .capture.binding.captured import CapturedGraph
from .capture.binding.results import no_backward_error
from .capture.binding.trees import Flattened
from .capture.context import active
from .capture.dynamic.graph import DynamicGraph
from .capture.frames import user_source
from .capture.internals import is_transforming
from .compilation import Compilation
from .global_batch import call_on_global_batch
from .ir.errors import CaptureError, GuardError, WholestepWarning
from .ir.program.guards import MismatchError
from .ir.program.origins import Leaf
from .pieces import routing
from .pieces.call import Pieces
from .pieces.catalogue import share_variants
from .pieces.modes import require_plain_modes, transform_error
from .pieces.running import as_piece, call_whole, enclosing, run_original
from .recomputation import latest
from .runtime.call.lock import compiling
from .runtime.call.variants import Variants
from .runtime.devices import Device
from .settings import Settings
from .splits import Doubtful, NeedsEager, NotWhole, Split
from .whole import Whole

routing.install()


class Compiled(ABC):
    """What a compiled function and a compiled graph have in common."""

    def __init__(self, whole: Compilation) -> None:
        self.whole, self.settings = whole, whole.settings

    @property
    def variants(self) -> Variants[DynamicGraph]:
        return self.whole.variants

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active.recorder is not None:
            return self._call_during_capture(args, kwargs)
        if enclosing.runs_originals and isinstance(self, CompiledFunction):
            return self.captured_function()(*args, **kwargs)
        if self.settings.shard is None:
            return self._call(args, kwargs)
        with compiling():  # The processes must capture and call in the same order.
            return call_on_global_batch(self._call, self.settings, args, kwargs)

    @abstractmethod
    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class CompiledFunction(Compiled):
    whole: Whole

    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        name = getattr(function, "__qualname__", type(function).__name__)
        super().__init__(Whole(function, name, settings))
        self._function = function
        self.pieces = Pieces(self.whole)
        self._has_warned = False
        if isinstance(function, types.FunctionType):  # A scheduler marks the step that it wraps.
            vars(self).update(vars(function) | vars(self))

    @property
    def __self__(self) -> object:
        return self._function.__self__  # type: ignore[attr-defined]

    @property
    def __func__(self) -> Callable[..., Any]:
        """A scheduler, or a library that adds autocast, takes a method apart and wraps this."""
        function, own = self._function.__func__, self.__self__  # type: ignore[attr-defined]

        @functools.wraps(function)
        def unbound(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs) if instance is own else function(instance, *args, **kwargs)

        return unbound

    def captured_function(self) -> Callable[..., Any]:
        return self._function

    def copy_for(self, device: Device | None) -> CompiledFunction:
        """One that starts with these variants, if they are for that device, and adds none here."""
        copy = CompiledFunction(self._function, replace(self.settings, device=device))
        if device in (self.settings.device, self.whole.device):
            share_variants(self.whole, copy.whole)
        if device == self.settings.device:
            copy.pieces.catalogue.start_from(self.pieces.catalogue)
        return copy

    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function becomes part of the enclosing graph."""
        return self._function(*args, **kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.pieces.are_idle and enclosing.record is None and self.whole.refuse_if_settled():
            return self._function(*args, **kwargs)
        try:
            if enclosing.record is None:
                require_plain_modes(self.settings)
                result = self.whole.call(args, kwargs)
                if latest.call is not None:
                    latest.call.keep(functools.partial(run_original, self._function), args, kwargs)
            else:
                result = as_piece(enclosing.record, call_whole, self.whole, args, kwargs)
            self.pieces.last = None
            return result
        except NotWhole as refusal:
            split, needs_eager = refusal.split, isinstance(refusal, NeedsEager)
            settle = refusal.settle if isinstance(refusal, Doubtful) else None
        if settle is None:
            self._warn_once(split)
            return self.pieces.call(split, args, kwargs, needs_eager)
        try:
            result = self.pieces.call(split, args, kwargs, needs_eager=True)
        except Exception as error:
            if settle(error):
                self.pieces.last = None  # The step's own error is no split to report.
            raise
        settle(None)
        self._warn_once(split)
        return result

    def _warn_once(self, split: Split) -> None:
        if not self._has_warned:
            warnings.warn(
                f"{self.whole.name} is not one graph, so its Python runs on every call: {split}",
                WholestepWarning,
                stacklevel=4,
            )
            self._has_warned = True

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
        super().__init__(Compilation("graph", settings, isinstance(captured, DynamicGraph)))
        with compiling():
            if isinstance(captured, DynamicGraph):
                self.variants.templates, captured = [captured], captured.at(captured.example_sizes)
            self.variants.add(self.whole.compiled(captured, any_strides=True))
            self.whole.count_capture("the given graph")
        self._captured = captured
        self._keywords = [name for name, _ in captured.program.signature.structure[1]]

    def _call_during_capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise _inside_capture()

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_transforming():
            raise transform_error()
        if enclosing.record is None:
            return self._call_graph(args, kwargs)
        return as_piece(
            enclosing.record, lambda _, *x: self._call_graph(*x), self.whole, args, kwargs
        )

    def _call_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs and kwargs.keys() == set(self._keywords):
            kwargs = {name: kwargs[name] for name in self._keywords}
        call = self.whole.flatten(args, kwargs)
        try:
            return self.variants.call_compiled(call)
        except MismatchError:
            pass
        with compiling():
            try:
                return self.variants.call(call, self.whole.specialize)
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
        return f"<compiled {self._captured!r} on {self.whole.device}>"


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
