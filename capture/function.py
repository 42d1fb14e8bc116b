"""Captures one call of a function or a module."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..ir.errors import PythonWriteError
from ..ir.program.effects import refillable
from ..ir.program.origins import Leaf
from . import internals
from .assemble import Boundary, assemble
from .autodiff.recording import BackwardRecording
from .binding.captured import CapturedGraph
from .binding.slots import contents
from .binding.trees import Flattened, map_leaves, split
from .context import suspended
from .frames import user_source
from .session import Session
from .shapes.named_sizes import NamedSizes


def capture_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    max_nodes: int,
    differentiable: bool = False,
    named_sizes: NamedSizes | None = None,
) -> CapturedGraph:
    """If `differentiable`, and a result needs a gradient, the graph comes with a backward pass."""
    call = Flattened(args, kwargs)
    session = Session(max_nodes, named_sizes)
    try:
        session.start()
        boundary = Boundary(call, {}, {})
        boundary.backward = BackwardRecording(session) if differentiable else None
        with internals.without_saved_tensor_hooks():
            return _record(session, function, boundary, args, kwargs)
    except (RuntimeError, IndexError) as error:
        session.recorder.explain(error)
        raise
    finally:
        session.stop()


def _record(
    session: Session,
    function: Callable[..., Any],
    boundary: Boundary,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> CapturedGraph:
    call, objects = boundary.call, session.trackers.objects
    objects.watch_function(function)
    for argument in call.objects:
        objects.watch(argument, type(argument).__name__, is_argument=True)
    given: dict[int, Tensor] = {}

    def stand_in(value: Any, name: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in given:
            position = call.position(value)
            if value.requires_grad and id(value) in objects.seen:
                # The step also reaches it as state, and a stand-in would be a second autograd leaf.
                boundary.pinned.append((position, value))
                given[id(value)] = value
            else:
                leaf = Leaf(position)
                external, captured = session.argument(value, leaf)
                given[id(value)] = captured
                if boundary.backward is not None:
                    given[id(value)] = boundary.backward.argument(external, captured)
                boundary.names[external] = name
                boundary.stand_ins[id(given[id(value)])] = leaf
        return given[id(value)]

    containers: list[Any] = []
    with suspended():
        labelled = [*zip(parameter_names(function, len(args)), args, strict=True), *kwargs.items()]
        values = [
            map_leaves(value, lambda leaf, name=name: stand_in(leaf, name), containers)  # type: ignore[misc]
            for name, value in labelled
        ]
        before = list(map(_entries, containers))
    result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    for position, (container, old) in enumerate(zip(containers, before, strict=True)):
        if _differs(old, _entries(container)):
            is_shared = id(call.containers[position]) in objects.seen
            boundary.refills[position] = _new_contents(container, is_shared)
    return assemble(session, boundary, result)


def _entries(container: Any) -> tuple[Any, list[Any]]:
    branch = split(container)
    assert branch is not None
    return branch.kind, list(branch.children)


def _differs(old: tuple[Any, list[Any]], new: tuple[Any, list[Any]]) -> bool:
    return (
        old[0] != new[0] or len(old[1]) != len(new[1]) or any(map(operator.is_not, old[1], new[1]))
    )


def _new_contents(container: Any, is_shared: bool) -> dict[Any, Any]:
    """What to store in an argument whose copy the step changed, if it cannot see the original."""
    table = refillable(container)
    if table is None or is_shared:
        raise PythonWriteError(
            f"the step changes a {type(container).__name__} that it was given as an argument. "
            "Return the value from the step instead, and store it outside.",
            user_source(),
        )
    return contents(table) if isinstance(table, dict) else dict(table)


def parameter_names(function: Callable[..., Any], count: int | None = None) -> list[str]:
    """The names of the first `count` positional arguments, or else of all the parameters."""
    try:
        target = function.forward if isinstance(function, nn.Module) else function
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):  # A builtin.
        parameters = []
    if count is None:
        return [x.name for x in parameters]
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"arg{index}" for index in range(count)]
