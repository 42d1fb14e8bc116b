"""Captures one call of a function or a module."""

from __future__ import annotations

import collections
import inspect
import itertools
import operator
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..ir.errors import CaptureError, PythonWriteError
from ..ir.program.effects import refillable
from ..ir.program.guards import is_plain
from ..ir.program.origins import Found, Leaf
from ..ir.program.trees import Container, ObjectAt, TensorArgument, TensorAt, Tree
from . import internals
from .assemble import Boundary, assemble
from .autodiff.recording import BackwardRecording
from .binding.captured import CapturedGraph
from .binding.slots import contents
from .binding.trees import LooselyFlattened, is_number, plain_attributes, split, split_object
from .context import suspended
from .frames import user_source
from .session import Adaptation, Session
from .shapes.named_sizes import NamedSizes
from .sized_slots import SizedSlots
from .tracing.held import reachable
from .tracing.history import History, child
from .tracing.natives import has_hidden_state
from .tracing.state import has_state
from .tracking.python_changes import changes_of
from .tracking.python_state import learn_counters


class _StartAgain(Exception):
    """The capture has learned that something varies, which it had to know from its start."""


def capture_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    max_nodes: int,
    differentiable: bool = False,
    named_sizes: NamedSizes | None = None,
    adaptation: Adaptation | None = None,
) -> CapturedGraph:
    """If `differentiable`, and a result needs a gradient, the graph comes with a backward pass."""
    pinned: set[int] = set()
    while True:
        call = _flattened(args, kwargs, adaptation and adaptation.history)
        session = Session(max_nodes, named_sizes, adaptation)
        try:
            session.start()
            boundary = Boundary(call, {}, {})
            boundary.backward = BackwardRecording(session) if differentiable else None
            with internals.without_saved_tensor_hooks():
                return _Recording(session, boundary, call, pinned).record(function, args, kwargs)
        except _StartAgain:
            continue
        except Exception as error:
            if adaptation is not None:
                adaptation.on_failure(session)
            if error is not session.recorder.refusal:
                session.recorder.require_no_refusal()
            session.recorder.explain(error)
            raise
        finally:
            session.stop()


def _argument_path(ordinal: int) -> int:
    return child(0, ordinal)


def _flattened(args: Any, kwargs: dict[str, Any], history: History | None) -> LooselyFlattened:
    """Flattens a call, once `history` has learned from it which parts of the arguments vary."""
    if history is None:
        return LooselyFlattened(args, kwargs, ())
    history.symbolic.clear()
    history.has_looked_up = False
    loose = history.loose_arguments
    call = LooselyFlattened(args, kwargs, loose)
    compared = {*map(id, call.objects), *map(id, call.found)}
    for ordinal, part in enumerate(call.parts):
        if is_number(part):
            (loose.add if history.varies(_argument_path(ordinal), part) else loose.discard)(ordinal)
        elif type(part) is list and part and all(map(_is_name, part)):
            if history.varies(_argument_path(ordinal), tuple(map(str, part))):
                loose.add(ordinal)  # A batch's file names matter only if the step reads them.
        # Looking up an array or a handle costs no more than comparing it.
        elif (id(part) in compared or isinstance(part, np.ndarray | set | types.MethodType)) and (
            history.varies(_argument_path(ordinal), part) or _is_handle(part)
        ):
            loose.add(ordinal)
    return LooselyFlattened(args, kwargs, loose)


def _is_name(value: Any) -> bool:
    return isinstance(value, str | PurePath)


def _is_handle(value: Any) -> bool:
    return has_hidden_state(type(value)) and not callable(value)


class _Recording:
    def __init__(
        self, session: Session, boundary: Boundary, call: LooselyFlattened, pinned: set[int]
    ) -> None:
        """`pinned` has the positions of the tensors that the step also reaches by itself."""
        self._pinned = pinned
        self._session, self._boundary, self._call = session, boundary, call
        self._state = session.tracer.state
        self._given: dict[int, Tensor] = {}
        self._parts = itertools.count()
        self._copies: list[tuple[int, Any, Any]] = []
        """For each container that the step gets a copy of: its number, the copy, its entries."""

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> CapturedGraph:
        session, state, tracer = self._session, self._state, self._session.tracer
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        tracer.own_package = package
        if (sizes := session.memory.named_sizes) is not None:
            state.sized = SizedSlots(session, sizes, self._argument)
        with suspended():
            state.root(function, type(function).__name__ if isinstance(function, nn.Module) else "")
            positional, keywords = self._call.structure
            names = [*parameter_names(function, len(args)), *kwargs]
            trees = [*positional, *(tree for _, tree in keywords)]
            values = [*map(self._stand_in, (*args, *kwargs.values()), trees, names)]
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        with tracer.following():
            result = tracer.calls.call(function, *values[: len(args)], **named)
        session.recorder.require_no_refusal()
        session.require_nothing_left()
        self._note_changed_arguments(result)
        self._pin_arguments_in_state()
        if not state.is_for_graph and learn_counters(tracer):
            raise _StartAgain
        captured = assemble(session, self._boundary, result)
        if isinstance(state.sized, SizedSlots):
            state.sized.require_one_route(captured.program.signature)
        return captured

    def _stand_in(self, value: Any, tree: Tree, name: str) -> Any:
        """What the step gets for a part of its arguments."""
        if isinstance(tree, TensorArgument | TensorAt):
            if id(value) not in self._given:
                self._given[id(value)] = self._tensor(value, Leaf(tree.position), name)
            return self._given[id(value)]
        ordinal, state = next(self._parts), self._state
        if isinstance(tree, ObjectAt):
            place, path = Found(tree.position, label=name), _argument_path(ordinal)
            if is_number(value):
                size = state.sized and state.sized.int_argument(value, place)
                return state.symbolic(value, place, path) if size is None else size
            return state.loose_argument(value, name, path, place)
        if not isinstance(tree, Container):
            if has_state(value) and not is_plain(value) and not isinstance(value, np.ndarray):
                label = type(value).__name__ if isinstance(value, nn.Module) else name
                state.root(value, label, _argument_path(ordinal))
            return value
        branch, position = split(value), len(self._copies)
        assert branch is not None
        self._copies.append((ordinal, None, None))
        names = itertools.repeat(name)
        copy = branch.rebuild([*map(self._stand_in, branch.children, tree.children, names)])
        self._copies[position] = ordinal, copy, _entries(copy)
        return copy

    def _tensor(self, tensor: Tensor, leaf: Leaf, name: str) -> Tensor:
        session, boundary, state = self._session, self._boundary, self._state
        if not state.is_for_graph and type(tensor) not in (Tensor, nn.Parameter):
            raise CaptureError(
                f"{name} is a {type(tensor).__name__}, and eager would give results of that "
                "class. Pass .as_subclass(torch.Tensor) of it.",
                user_source(),
            )
        if leaf.index in self._pinned:
            # The step also reaches it as state, and a stand-in would be a second autograd leaf.
            boundary.pinned.append((leaf.index, tensor))
            state.root(tensor, name)
            return tensor
        if not state.is_for_graph and vars(tensor).keys() - plain_attributes(tensor):
            session.memory.locate(tensor, leaf)  # A stand-in would lack those attributes.
            return state.loose_argument(tensor, name, child(1, leaf.index), leaf)
        return self._argument(tensor, leaf, name)

    def _argument(self, tensor: Tensor, leaf: Leaf, name: str) -> Tensor:
        session, boundary = self._session, self._boundary
        external, given = session.argument(tensor, leaf, name)
        if boundary.backward is not None:
            given = boundary.backward.argument(external, given)  # type: ignore[assignment]
        boundary.names[external], boundary.stand_ins[id(given)] = name, leaf
        boundary.given.append(given)
        boundary.attributes[id(given)] = dict(vars(given))
        session.tracer.arguments[id(given)] = leaf, tensor
        return given

    def _pin_arguments_in_state(self) -> None:
        for leaf, tensor in self._session.tracer.arguments.values():
            is_used = self._session.memory.externals.find(tensor) is not None
            if tensor.requires_grad and is_used:
                self._pinned.add(leaf.index)
        if len(self._pinned) > len(self._boundary.pinned):
            raise _StartAgain

    def _kept_objects(self, result: Any) -> set[int]:
        """The ids of all that the step has returned or stored. A graph keeps copies."""
        state = self._state
        if state.is_for_graph or all(isinstance(copy, tuple) for _, copy, _ in self._copies):
            return set()
        stored = [change.new for change in changes_of(state)]
        return {*map(id, reachable([result, stored], state.known))}

    def _note_changed_arguments(self, result: Any) -> None:
        history, kept = self._state.history, self._kept_objects(result)
        uses = collections.Counter(map(id, self._call.containers))
        named = self._session.memory.named_sizes
        for position, (ordinal, copy, before) in enumerate(self._copies):
            original = self._call.containers[position]
            outer = self._state.known.get(id(original))
            is_changed = _differs(before, _entries(copy))
            is_changed |= outer is not None and self._state.is_changed(outer)
            is_kept = id(copy) in kept and not isinstance(copy, tuple)
            if not is_changed and not is_kept:
                continue
            is_shared = is_kept or outer is not None or uses[id(original)] > 1
            if (table := refillable(copy)) is not None and not is_shared:
                stored = contents(table) if isinstance(table, dict) else dict(table)
                self._boundary.refills[position] = stored
            elif history is not None and not (named is not None and named.is_declared):
                # The step gets the container itself, and so each other that it may be.
                alike = (x for x, other, _ in self._copies if type(other) is type(copy))
                history.loose_arguments.update(alike if is_changed else [ordinal])
                raise _StartAgain
            else:
                raise PythonWriteError(
                    f"the step {'changes' if is_changed else 'keeps'} a {type(copy).__name__} that "
                    "it was given as an argument. Return the value from the step instead, and "
                    "store it outside.",
                    user_source(),
                )


def _entries(container: Any) -> tuple[Any, list[Any]]:
    branch = split(container) or split_object(container)  # A batch may have lost its last tensor.
    return branch.kind, list(branch.children)


def _differs(old: tuple[Any, list[Any]], new: tuple[Any, list[Any]]) -> bool:
    return (
        old[0] != new[0] or len(old[1]) != len(new[1]) or any(map(operator.is_not, old[1], new[1]))
    )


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
