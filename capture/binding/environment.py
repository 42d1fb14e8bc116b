"""The user's live objects as the environment of a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from ...ir.program.effects import Refill
from ...ir.program.environment import Executable, Run
from ...ir.program.guards import MismatchError
from ...ir.program.origins import Origin
from ...ir.program.signature import ArgumentMismatchError, Signature, difference
from ...ir.program.tensors import require_memory
from ...ir.program.trees import ObjectAt
from .. import internals
from .arguments import Arguments, Gathered
from .captured import CapturedGraph
from .optimizers import OptimizerGuard
from .results import tensor_builder
from .state_cache import StateCache
from .trees import Flattened


class BackwardLink(Protocol):
    def attach(self, built: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The built tensors, with a `grad_fn` that runs the compiled backward pass."""


class LiveObjects:
    # Even a step with no state of the user's may update buffers of the back end's own.
    is_interruptible = False

    def __init__(
        self,
        captured: CapturedGraph,
        executable: Executable,
        any_strides: bool,
        link: BackwardLink | None = None,
    ) -> None:
        """With `any_strides`, arguments may lie in any order in memory, where that is safe."""
        program = captured.program
        self.guards, self._signature = captured.batched_guards, program.signature
        self._captured, self.structure = captured, program.signature.structure
        self.another = functools.partial(LiveObjects, captured, executable, any_strides, link)
        self._any_strides = any_strides
        self._refilled = [x.position for x in program.effects if isinstance(x, Refill)]
        self._executable, self.arguments = executable, Arguments(program)
        self.builders, self.link = [*map(tensor_builder, program.recipes)], link
        with torch.inference_mode(False):
            self.seed = torch.empty((), dtype=torch.int64, device="cpu")

    @functools.cached_property
    def state(self) -> StateCache:
        return StateCache(self._captured.program, self._executable)

    def admit(self, call: Flattened) -> Flattened:
        if call.structure is not self.structure:
            if call.structure != self.structure:
                raise ArgumentMismatchError(self.structure, call.structure)
            self.structure = call.structure  # `Flattener` gives the next call this same object.
        signature = self._signature
        if signature.rebound or call.found:
            try:
                call = with_slots(call, signature)
            except MismatchError as mismatch:
                self._reject(str(mismatch))
            if call.found and not signature.fixed_objects.keys().isdisjoint(map(id, call.found)):  # type: ignore[union-attr]
                self._reject("an object that the step looks up is one that it also reaches itself")
        if self._refilled and len(call.containers) > 1:
            for position in self._refilled:
                if sum(x is call.containers[position] for x in call.containers) > 1:
                    self._reject("a container that the step changes is passed twice")
        if call.strides != signature.strides:
            try:
                signature.require_strides(call.tensors, call.strides, self._any_strides)
            except MismatchError as mismatch:
                self._reject(str(mismatch))
        return call

    def _reject(self, problem: str) -> NoReturn:
        """A changed mode or object is reported first, since it is often the cause of `problem`."""
        self._captured.require_modes_and_objects()
        raise MismatchError(problem)

    def begin(self) -> _Transaction:
        return _Transaction(self)


def with_slots(call: Flattened, signature: Signature) -> Flattened:
    """The call with what the step finds in slots. Raises MismatchError if that does not fit."""
    call = call.fork()
    for slot, expected in signature.rebound:
        describe = call.find if type(expected) is ObjectAt else call.describe
        if (found := describe(slot.fetch(call.tensors))) != expected:
            raise MismatchError(difference(slot.label, expected, found))
    return call


class IdleStates(list[StateCache]):
    """Bindings of one piece of code that no call is using. A plain list has no weak references."""


class SharingStates:
    """The idle environments of one shape, where its code serves others too.

    They take their state from a pool, so that a new shape need not bind it or allocate gradients.
    """

    def __init__(self, objects: LiveObjects, states: IdleStates) -> None:
        self._objects, self._states = objects, states

    def pop(self) -> LiveObjects:
        state, objects = self._states.pop(), LiveObjects.__new__(LiveObjects)
        vars(objects).update(vars(self._objects), state=state)
        return objects

    def append(self, objects: LiveObjects, /) -> None:
        self._objects.structure = objects.structure
        self._states.append(objects.state)


class _Transaction:
    _begun: Sequence[OptimizerGuard] = ()
    """The optimizers whose state this call may have created."""
    _gathered: Gathered | None = None
    _random_state: Tensor | None = None

    def __init__(self, objects: LiveObjects) -> None:
        self._objects = objects

    def numbers(self) -> list[Any]:
        state = self._objects.state
        resolved = state.resolved
        if resolved is None or not resolved.is_current():
            self._begun = state.optimizers
            resolved = state.resolve()
        self._resolved = resolved
        return resolved.numbers()

    def read(self, call: Flattened, origin: Origin) -> Tensor:
        require_memory(tensor := origin.fetch(call.tensors), str(origin))
        return tensor

    def inputs(self, call: Flattened) -> tuple[Run, Sequence[Tensor]]:
        objects = self._objects
        bound, self._new_gradients = objects.state.bound(self._resolved)
        self._bound = bound  # Keeps its memory alive, though another thread may clear the cache.
        arguments = objects.arguments.plain(call, bound)
        if arguments is None:
            self._gathered = objects.arguments.gather(call.tensors, bound)
            arguments = self._gathered.arguments
        return bound.executable.run, arguments

    def draw_seed(self) -> int:
        self._random_state = torch.default_generator.get_state()
        return self._objects.seed.random_().item()  # type: ignore[return-value]

    def commit(self, call: Flattened, outputs: list[Tensor]) -> Sequence[Tensor]:
        objects, leaves = self._objects, call.tensors
        for guard in self._begun:
            guard.end_first_step(completed=True)
        if written := self._bound.written:
            internals.bump_versions(written)
        for buffer in self._new_gradients:
            buffer.attach()
        if self._gathered is not None:
            objects.arguments.write_back(self._gathered, outputs)
        built = [build(outputs, leaves) for build in objects.builders]
        return built if objects.link is None else objects.link.attach(built, outputs)

    def roll_back(self) -> None:
        for guard in self._begun:
            guard.end_first_step(completed=False)
        if self._random_state is not None:
            # If another thread has drawn since, going back would repeat its numbers.
            replay = torch.Generator().set_state(self._random_state)
            self._objects.seed.random_(generator=replay)
            if torch.equal(replay.get_state(), torch.default_generator.get_state()):
                torch.default_generator.set_state(self._random_state)
