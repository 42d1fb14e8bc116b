"""Runs a compiled call again in eager PyTorch, for a backward pass that is beyond compiled code.

That is one with `create_graph=True`, or with batched gradients. It happens only for the calls that
were already made: the capture is not used again. Nor is one whose backward pass was refused.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .capture import internals
from .capture.autodiff.bridge import gradients_through
from .capture.autodiff.captured import BackwardPass, DifferentiableGraph, no_gradient_error
from .capture.autodiff.internals import any_saved_tensor_hooks
from .capture.binding.trees import map_leaves, split, split_object
from .capture.frames import user_source
from .ir.errors import WholestepError
from .ir.program.effects import Store
from .ir.program.guards import Guard, first_violation
from .ir.program.origins import Leaves, Seed
from .ir.program.trees import Container, TensorAt, Tree
from .ir.value import ancestors
from .splits import NeedsEager, NotWhole, Split

Run = Callable[[tuple[Any, ...], dict[str, Any], bool], Any]
"""Calls the original eagerly. If told that it draws, it draws the numbers that the graph would."""
_ATOMS = frozenset({Tensor, type(None), bool, int, float, str})


class _Latest(threading.local):
    call: OriginalCall | None = None
    """The differentiable call that this thread has just made. Whoever made it has to `keep` it."""


latest = _Latest()
_stopped: weakref.WeakKeyDictionary[BackwardPass, Split] = weakref.WeakKeyDictionary()
"""The captures, at all their sizes, for which a backward pass has needed the original."""


def latest_call() -> OriginalCall | None:
    return latest.call


class Recomputation(Guard):
    """Checked last, so that it sees each call of its variant just before that changes anything."""

    is_about_objects = False

    def __init__(self, captured: DifferentiableGraph) -> None:
        self.program, self.guards = captured.program, captured.batched_guards
        self.backward, self._unrecorded = captured.backward, _unrecorded(captured.backward)
        program, graph = self.program, captured.ir
        self.draws = any(isinstance(x, Seed) for x in program.numbers)
        in_graph = [x for x in program.tensors if x.in_graph]
        needed = set(ancestors(graph.outputs if graph.updates else []))
        self.read = [x.origin for x in in_graph if not x.written]
        self.written = [x.origin for x in in_graph if x.written]
        pairs = zip(in_graph, graph.inputs, strict=False)
        self.overwritten = [x.origin for x, entry in pairs if x.written and entry.value in needed]
        """The state whose old contents the results depend on, as in spectral normalization."""
        self.is_repeatable = not (
            program.signature.rebound
            or program.write_backs
            or len(program.numbers) > self.draws
            or not all(type(x) is Store for x in program.effects)
        )
        self.autocast = [
            (name, torch.get_autocast_dtype(name), torch.is_autocast_enabled(name))
            for name in {"cpu", *(x.type for x in captured.tensor_devices)}
        ]

    def violation(self, leaves: Leaves) -> None:
        if self._unrecorded is not None:
            raise NotWhole(self._unrecorded)
        if _stopped and self.backward in _stopped:
            raise NeedsEager(_stopped[self.backward])
        latest.call = OriginalCall(self, leaves)

    def __str__(self) -> str:
        return "no backward pass has needed eager PyTorch"


def _unrecorded(backward: BackwardPass) -> Split | None:
    """Why the backward pass of a result is missing, unless eager has none either."""
    if backward.written_state:
        return Split(
            "the call writes a value that needs a gradient into a buffer, in place. Write a "
            "detached value, rebind the buffer, or pass it as an argument.",
            user_source(),
        )
    for _, error in backward.refusals:
        if isinstance(error, WholestepError):
            return Split.of(error)
        if not isinstance(error, NotImplementedError):
            return Split(f"its backward pass cannot be recorded: {error}", user_source())
    return None


class OriginalCall:
    """What one call read, as it was then."""

    _run: Run | None = None

    def __init__(self, variant: Recomputation, leaves: Leaves) -> None:
        self._variant, self._leaves = variant, leaves
        # Under such hooks, holding the arguments would undo what `checkpoint` saves.
        if not variant.is_repeatable or any_saved_tensor_hooks():
            self._leaves = ()
            self._versions = None
            return
        self._versions = self._versions_now()
        self._old = [x.fetch(leaves).detach().clone() for x in variant.overwritten]
        self._random_state = torch.default_generator.get_state() if variant.draws else None

    def keep(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        latest.call = None
        if self._versions is not None:
            self._run, self._arguments = run, (args, kwargs)
            if not _ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
                self._arguments = map_leaves((args, kwargs), lambda x: x)  # They may be changed.

    def _versions_now(self) -> list[int | None]:
        return [internals.version(x.fetch(self._leaves)) for x in self._variant.read]

    def gradients(
        self, problem: str, tangents: dict[int, Tensor], targets: Sequence[Tensor]
    ) -> list[Tensor | None]:
        variant = self._variant
        _stopped.setdefault(variant.backward, Split(problem, user_source()))

        def refuse(reason: str) -> NoReturn:
            raise no_gradient_error(f"{problem} It cannot be run again eagerly, since {reason}.")

        if self._run is None:
            refuse("it changes its arguments or Python state, or ran under checkpoint")
        if self._versions != self._versions_now():
            refuse("a tensor that it read has been modified by an in-place operation")
        copies = {id(x): x.detach().requires_grad_() for x in targets if not x.is_leaf}
        given: set[int] = set()

        def copied(value: Any) -> Any:
            given.add(id(value))
            return copies.get(id(value), value)

        args, kwargs = map_leaves(self._arguments, copied)
        inputs = given | {id(x.origin.fetch(self._leaves)) for x in variant.program.tensors}
        if not (given >= copies.keys() and inputs.issuperset(map(id, targets))):
            refuse("a tensor that needs its gradient is neither a parameter nor an argument")
        with self._in_its_modes():
            if (change := first_violation(variant.guards, self._leaves)) is not None:
                refuse(change)
            with self._as_it_was():
                results = self._by_recipe(self._run(args, kwargs, variant.draws))
        leaves = [copies.get(id(x), x) for x in targets]
        roots = [results[recipe] for recipe in tangents]
        return gradients_through(roots, [*tangents.values()], leaves, targets)

    @contextlib.contextmanager
    def _in_its_modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes, torch.enable_grad():
            for name, dtype, is_enabled in self._variant.autocast:
                modes.enter_context(torch.autocast(name, dtype, is_enabled))
            yield

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        """Rewinds what the call overwrote. Afterwards, undoes all that it has done again."""
        variant, leaves = self._variant, self._leaves
        with contextlib.ExitStack() as undo:
            undo.callback(torch.default_generator.set_state, torch.default_generator.get_state())
            for tensor in (origin.fetch(leaves) for origin in variant.written):
                undo.callback(tensor.data.copy_, tensor.detach().clone())
            for target in (x.target for x in variant.program.effects if isinstance(x, Store)):
                undo.callback(target.store, leaves, target.fetch(leaves))
            for origin, old in zip(variant.overwritten, self._old, strict=True):
                origin.fetch(leaves).data.copy_(old)
            if self._random_state is not None:
                torch.default_generator.set_state(self._random_state)
            yield

    def _by_recipe(self, result: Any) -> dict[int, Tensor]:
        """The tensors that the call has returned or stored."""
        program = self._variant.program
        found = dict(_tensors_in(program.result, result))
        for effect in (x for x in program.effects if isinstance(x, Store)):
            found.update(_tensors_in(effect.value, effect.target.fetch(self._leaves)))
        for index, base in self._variant.backward.views:
            found.setdefault(base, internals.base_of(found[index]))
        return found


def _tensors_in(tree: Tree, value: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(tree, TensorAt):
        yield tree.position, value
    elif isinstance(tree, Container):
        branch = split(value) or split_object(value)
        for child, part in zip(tree.children, branch.children, strict=True):
            yield from _tensors_in(child, part)
