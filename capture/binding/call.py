"""One call of a compiled graph: check, gather, run, and apply the effects.

This is the cost of every call. So whatever can be decided is decided once, and a check of many
things is a `map` over C functions, with a slower twin that only words the difference.
"""

from __future__ import annotations

from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from ...ir.graph import Role
from ...ir.interrupts import Uninterrupted
from .. import internals
from .arguments import Arguments
from .binding import Binding
from .captured import CapturedGraph
from .conditions import Conditions
from .executable import Executable
from .guards import ambient_modes, mode_difference
from .origins import Fixed, Seed
from .slots import MismatchError
from .state import Memory, Names
from .trees import ArgumentMismatchError, Flattened, difference

_HOOK_GETTERS = [attrgetter(name) for name in internals.TENSOR_HOOKS]
_grad = attrgetter("grad")


class Replay:
    """A captured graph with its executable. Not thread-safe: the caller holds a lock."""

    def __init__(self, captured: CapturedGraph, executable: Executable, any_strides: bool) -> None:
        self.captured, self._executable = captured, executable
        self._assumptions = assumed = captured.assumptions
        self._checks_strides = assumed.views_arguments or not any_strides
        self._conditions = Conditions(assumed) if assumed.conditions.checks else None
        self._arguments = Arguments(captured)
        fixed = [(x.tensor, has) for x, has, _ in assumed.has_grad if isinstance(x, Fixed)]
        self._grad_owners, self._have_grad = [x for x, _ in fixed], [has for _, has in fixed]
        self._all_grad_owners_fixed = len(fixed) == len(assumed.has_grad)
        self._number_count = len(captured.ir.inputs_of(Role.NUMBER))
        seeds = (i for i, x in enumerate(captured.numbers) if isinstance(x, Seed))
        self._seed_index = next(seeds, None)
        with torch.inference_mode(False):
            self._seed = torch.empty((), dtype=torch.int64, device="cpu")
        self._fitting_structure = assumed.arguments
        self._binding = Binding(captured, executable)

    def __call__(self, call: Flattened) -> Any:
        """Raises MismatchError, having changed nothing, if the graph does not fit."""
        call = self._check_assumptions(call)
        # Even with no state of the user's: the back end has buffers of its own that it updates.
        with Uninterrupted():
            names = self._binding.names
            if names is not None and names.hold():
                return self._run(call, names)
            completed = False
            try:
                result = self._run(call, self._binding.look_up_names())
                completed = True
            finally:
                for guard in self._assumptions.optimizers:
                    guard.end_first_step(completed)
        return result

    def _check_assumptions(self, call: Flattened) -> Flattened:
        assumed = self._assumptions
        if call.structure is not self._fitting_structure:
            if call.structure != assumed.arguments:
                raise ArgumentMismatchError(assumed.arguments, call.structure)
            self._fitting_structure = call.structure
        if (modes := ambient_modes()) != assumed.modes:
            raise MismatchError(mode_difference(assumed.modes, modes))
        if not assumed.objects.holds():
            assumed.objects.require()
        if assumed.rebound:
            call = call.fork()
            for rebound in assumed.rebound:
                now = call.describe(rebound.slot.get())
                if now != rebound.structure:
                    raise MismatchError(difference(rebound.slot.label, rebound.structure, now))
        if self._checks_strides and call.strides != assumed.strides:
            raise MismatchError("the strides of an argument changed")
        leaves = call.tensors
        for index, tensor in assumed.pinned:
            if leaves[index] is not tensor:
                raise MismatchError("an argument that was also part of the state is another tensor")
        for origin, offset in assumed.offsets:
            if origin.fetch(leaves).storage_offset() != offset:
                raise MismatchError("the storage offset of a tensor under as_strided changed")
        if assumed.has_grad and not (
            self._all_grad_owners_fixed
            and [*map(is_not, map(_grad, self._grad_owners), repeat(None))] == self._have_grad
        ):
            for origin, present, name in assumed.has_grad:
                if (origin.fetch(leaves).grad is not None) != present:
                    raise MismatchError(f"{name}.grad is {'now' if present else 'no longer'} None")
        if assumed.hookless:
            for hooks_of in _HOOK_GETTERS:
                if any(map(hooks_of, assumed.hookless)):
                    raise MismatchError("a hook was registered on a parameter")
        return call

    def _run(self, call: Flattened, names: Names) -> Any:
        captured, leaves = self.captured, call.tensors
        numbers = names.numbers()
        if self._conditions is not None:
            self._conditions.require(numbers, leaves)
        memory, to_attach = self._binding.memory(names)
        arguments, gathered = self._arguments.plain(call, memory), None
        if arguments is None:
            gathered = self._arguments.gather(leaves, memory)
            arguments = gathered.arguments

        if self._seed_index is None:
            outputs = memory.executable.run(arguments, numbers[: self._number_count])
        else:
            outputs = self._run_seeded(memory, arguments, numbers)

        if memory.written:
            internals.bump_versions(memory.written)
        for buffer in to_attach:
            buffer.attach()
        if gathered is not None:
            self._arguments.write_back(gathered, outputs)
        built = [recipe.build(outputs, leaves) for recipe in captured.recipes]
        values = captured.build(built, outputs)
        for position, effect in enumerate(captured.effects, 1):
            effect.apply(call, values[position])
        return values[0]

    def _run_seeded(
        self, memory: Memory, arguments: list[Tensor], numbers: list[Any]
    ) -> list[Tensor]:
        assert self._seed_index is not None
        before = torch.default_generator.get_state()
        try:
            numbers[self._seed_index] = self._seed.random_().item()
            return memory.executable.run(arguments, numbers[: self._number_count])
        except BaseException:
            torch.default_generator.set_state(before)
            raise
