"""`ws.compile` and `ws.trace`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, Never

from torch import nn

from .autodiff_device import Autodiff
from .capture.binding.captured import CapturedGraph
from .capture.binding.trees import map_leaves
from .capture.dynamic import declaration
from .capture.dynamic.cases import capture_dynamic
from .capture.function import capture_call
from .capture.spec import Spec
from .compiled import CompiledFunction, CompiledGraph
from .compiled_module import compiled_module
from .ir.errors import CaptureError, WholestepError
from .ir.options import Options
from .runtime.call.lock import compiling
from .runtime.devices import Device, requested_device
from .runtime.sharding.device import checked_strategy
from .settings import Settings


def compile(
    target: Callable[..., Any] | CapturedGraph | None = None,
    device: str | Device | Autodiff | None = None,
    *,
    shard: str | None = None,
    dynamic: declaration.Declaration | Literal[False] | None = None,
    options: Options | None = None,
    **unknown: Never,
) -> Any:
    """Compiles a function, an `nn.Module` or a captured graph. Also works as a decorator.

    A function or a module is captured at its first call, and again whenever something that the
    graph assumed has changed. A graph is compiled now, and raises GuardError for such a change.
    `shard="data"` splits the batch over all devices, and `shard="fsdp"` the state too.
    A size that is seen to change becomes a named dimension, and then needs no new capture.
    `dynamic={0: {0: "batch"}}` names axes of arguments from the start, and `dynamic=False` none.
    """
    if unknown:
        raise WholestepError(
            f"ws.compile takes no {_listed(unknown)}. Its settings are device=, shard=, dynamic= "
            "and options=. It needs none of torch.compile's: Options(whole=True) asks for one "
            "graph, and device= chooses the back end."
        )
    autodiff = device if isinstance(device, Autodiff) else None
    chosen = requested_device(device if autodiff is None else autodiff.device)
    shard = checked_strategy(shard, chosen)
    settings = Settings(
        device=chosen,
        options=_checked(options),
        shard=shard,
        autodiff=autodiff,
        dynamic=None if dynamic is False else declaration.checked(dynamic),
        names_sizes=dynamic is not False,
    )
    if target is None:
        return functools.partial(_compile, settings=settings)
    return _compile(target, settings)


def _compile(target: Callable[..., Any] | CapturedGraph, settings: Settings) -> Any:
    if isinstance(target, CapturedGraph):
        if settings.dynamic is not None:
            raise CaptureError(
                "a graph's dimensions are named at capture. Give dynamic= to ws.trace."
            )
        return CompiledGraph(target, settings)
    _require_callable(target)
    if isinstance(target, nn.Module):
        return compiled_module(target, settings)
    return CompiledFunction(target, settings)


def trace(
    function: Callable[..., Any],
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    dynamic: declaration.Declaration | None = None,
    options: Options | None = None,
    **unknown: Never,
) -> CapturedGraph:
    """Captures one call without running it. A `Spec` may stand for any tensor argument.

    With `dynamic={0: {0: "batch"}}` (argument -> axis -> name), the graph serves other sizes too.
    """
    if unknown:
        raise WholestepError(
            f"ws.trace takes no {_listed(unknown)}. Give the function's own keyword arguments as "
            f"kwargs={{{next(iter(unknown))!r}: ...}}."
        )
    _require_callable(function)
    args, keywords = map_leaves(
        (args, kwargs or {}), lambda x: x.example() if isinstance(x, Spec) else x
    )
    dynamic, options = declaration.checked(dynamic), _checked(options)
    call = function, args, keywords, options.max_nodes
    with compiling():
        captured = capture_call(*call) if dynamic is None else capture_dynamic(*call, dynamic)
    return captured.with_options(options)


def _listed(keywords: Iterable[str]) -> str:
    return ", ".join(f"{name}=" for name in keywords)


def _checked(options: Options | None) -> Options:
    if options is not None and not isinstance(options, Options):
        raise WholestepError(f"options is {options!r}. Write it as ws.Options(max_nodes=...).")
    return options or Options()


def _require_callable(target: object) -> None:
    if not callable(target):
        hint = f" For a device, write device={target!r}." if isinstance(target, str) else ""
        raise CaptureError(
            f"{type(target).__name__} cannot be captured. Give a function or an nn.Module, "
            f"without calling it.{hint}"
        )
