"""One call of a compiled graph: check, gather, run, and apply the effects."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from ...ir.graph import Role
from .. import internals
from .aliasing import Located, overlaps, span_of
from .binding import Memory, Names, is_buffered_gradient
from .captured import CapturedGraph
from .conditions import Conditions
from .executable import Executable
from .gradient_buffers import GradientMemory
from .guards import ambient_modes, mode_difference
from .interrupts import Uninterrupted
from .origins import Fixed, GradOf, Leaf, Seed
from .slots import MismatchError
from .trees import Flattened, argument_difference, difference

_HOOK_GETTERS = [operator.attrgetter(name) for name in internals.TENSOR_HOOKS]


class Replay:
    """A captured graph with its executable. Not thread-safe: the caller holds a lock."""

    def __init__(self, captured: CapturedGraph, executable: Executable, any_strides: bool) -> None:
        self.captured, self._executable = captured, executable
        self._assumptions = assumptions = captured.assumptions
        self._checks_strides = assumptions.views_arguments or not any_strides
        self._conditions = Conditions(assumptions) if assumptions.conditions.checks else None
        inputs = list(enumerate(captured.tensors))
        self._per_call = [(index, tensor) for index, tensor in inputs if tensor.per_call]
        self._gradient_inputs = [(i, x) for i, x in inputs if is_buffered_gradient(x)]
        self._writes = any(tensor.written for tensor in captured.tensors)
        self._reads_only_unshared = not any(
            tensor.written or any(index in overlap[:2] for overlap in assumptions.overlaps)
            for index, tensor in self._per_call
        )
        owners = (x.origin.owner for _, x in self._gradient_inputs if isinstance(x.origin, GradOf))
        self._owners = [owner.fetch(()) for owner in owners]
        self._state_ids = {id(x.origin.tensor) for _, x in inputs if isinstance(x.origin, Fixed)}
        self._number_count = len(captured.ir.inputs_of(Role.NUMBER))
        seeds = (i for i, x in enumerate(captured.numbers) if isinstance(x, Seed))
        self._seed_index = next(seeds, None)
        self._names: Names | None = None
        self._memory: Memory | None = None
        self._gradients = GradientMemory([], [])

    def __call__(self, call: Flattened) -> Any:
        """Raises MismatchError, having changed nothing, if the graph does not fit."""
        call = self._check_assumptions(call)
        # Even with no state of the user's: the back end has buffers of its own that it updates.
        with Uninterrupted():
            completed = False
            try:
                result = self._run(call)
                completed = True
            finally:
                for guard in self._assumptions.optimizers:
                    if guard.is_first_step:
                        guard.end_first_step(completed)
        return result

    def _check_assumptions(self, call: Flattened) -> Flattened:
        assumed = self._assumptions
        if call.structure != assumed.arguments:
            raise MismatchError(argument_difference(assumed.arguments, call.structure))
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
        for origin, present, name in assumed.has_grad:
            if (origin.fetch(leaves).grad is not None) != present:
                raise MismatchError(f"{name}.grad is {'now' if present else 'no longer'} None")
        for hooks_of in _HOOK_GETTERS:
            if any(map(hooks_of, assumed.hookless)):
                raise MismatchError("a hook was registered on a parameter")
        return call

    def _run(self, call: Flattened) -> Any:
        captured, leaves = self.captured, call.tensors
        names = self._names
        if names is None or not names.hold():
            self._names = self._memory = None
            names = self._names = Names(captured)
            fresh = [tensor.fresh for _, tensor in self._gradient_inputs]
            self._gradients = GradientMemory(self._owners, fresh)
        numbers = names.numbers()
        if self._conditions is not None:
            self._conditions.require(numbers, leaves)
        gradients, to_attach = self._gradients.gather() if self._owners else ([], [])
        memory = self._memory
        if memory is None or not memory.holds(gradients):
            self._memory = None
            found = {
                index: x for (index, _), x in zip(self._gradient_inputs, gradients, strict=True)
            }
            memory = self._memory = Memory(captured, self._executable, names.tensors | found)
        tensors, arguments, new_grads = self._arguments(leaves, memory)

        if self._seed_index is None:
            outputs = memory.executable.run(arguments, numbers[: self._number_count])
        else:
            outputs = self._run_seeded(memory, arguments, numbers)

        if memory.written:
            internals.bump_versions(memory.written)
        for index, output in captured.write_backs:
            _write_back(tensors[index], outputs[output], captured.tensors[index].order)
        for buffer in to_attach:
            buffer.attach()
        for owner, grad in new_grads:
            owner.grad = grad
        built = [recipe.build(outputs, leaves) for recipe in captured.recipes]
        result, *values = captured.build(built, outputs)
        for effect, value in zip(captured.effects, values, strict=True):
            effect.apply(call, value)
        return result

    def _run_seeded(
        self, memory: Memory, arguments: list[Tensor], numbers: list[Any]
    ) -> list[Tensor]:
        assert self._seed_index is not None
        before = torch.default_generator.get_state()
        try:
            numbers[self._seed_index] = (
                torch.empty((), dtype=torch.int64, device="cpu").random_().item()
            )
            return memory.executable.run(arguments, numbers[: self._number_count])
        except BaseException:
            torch.default_generator.set_state(before)
            raise

    def _arguments(
        self, leaves: list[Tensor], memory: Memory
    ) -> tuple[dict[int, Tensor], list[Tensor], list[tuple[Tensor, Tensor]]]:
        """The per-call tensors by index, the graph's arguments, and gradients to attach."""
        tensors, new_grads = {}, []
        for index, entry in self._per_call:
            origin = entry.origin
            tensor = origin.fetch(leaves)
            if isinstance(origin, Leaf):
                if entry.traits.requires_grad and id(tensor) in self._state_ids:
                    raise MismatchError(f"{entry.name} is now also part of the state")
            elif isinstance(origin, GradOf) and tensor is None:
                owner = origin.owner.fetch(leaves)
                tensor = torch.zeros_like(owner, requires_grad=False)
                new_grads.append((owner, tensor))
            else:
                entry.traits.require(tensor, entry.name)
            tensors[index] = tensor
        shared = self._shared_memory(tensors, memory) if self._writes else ()
        arguments = []
        for index, entry in self._per_call:
            if entry.in_graph:
                # The program may overwrite state before it has read an argument that lies in it.
                tensor = tensors[index].detach().clone() if index in shared else tensors[index]
                arguments.append(tensor if entry.order is None else tensor.permute(entry.order))
        return tensors, arguments, new_grads

    def _shared_memory(self, tensors: dict[int, Tensor], memory: Memory) -> set[int]:
        if self._reads_only_unshared and not any(map(memory.is_written, tensors.values())):
            return set()
        located = [Located(i, span_of(tensors[i]), entry.written) for i, entry in self._per_call]
        found = overlaps(located, memory.spans)
        if found | memory.overlaps != self._assumptions.overlaps:
            raise MismatchError("the way in which arguments and state share memory changed")
        return {index for overlap in found for index in overlap[:2]}


def _write_back(target: Tensor, value: Tensor, order: tuple[int, ...] | None) -> None:
    with torch.no_grad():
        (target if order is None else target.permute(order)).copy_(value)
