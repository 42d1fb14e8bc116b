"""Keeps a graph's state bound between calls, but no tensor alive that eager would free."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from .captured import CapturedGraph
from .executable import Executable
from .gradient_buffers import GradientBuffer, GradientMemory
from .origins import GradOf
from .state import Memory, Names, StateLayout

_NO_GRADIENTS: tuple[list[Tensor], tuple[()]] = ([], ())
_holding: weakref.WeakSet[Binding] = weakref.WeakSet()
"""Those with references to tensors that the user can replace."""


class Binding:
    def __init__(self, captured: CapturedGraph, executable: Executable) -> None:
        self._captured, self._executable = captured, executable
        self._layout = StateLayout(captured)
        self.names: Names | None = None
        self._memory: Memory | None = None
        self._gradients: GradientMemory | None = None

    def look_up_names(self) -> Names:
        """May create an optimizer's state, which `end_first_step` then keeps or takes back."""
        self.names = self._memory = None
        names = self.names = Names(self._captured)
        if inputs := [self._captured.tensors[index] for index in self._layout.gradients]:
            owners = [x.origin.owner.fetch(()) for x in inputs if isinstance(x.origin, GradOf)]
            self._gradients = GradientMemory(owners, [x.fresh for x in inputs])
        if self._gradients or self._captured.assumptions.optimizers:
            _holding.add(self)
            _release_replaced()
        return names

    def memory(self, names: Names) -> tuple[Memory, Sequence[GradientBuffer]]:
        """The bound state, and the gradients to attach if the call succeeds."""
        gradients, to_attach = self._gradients.gather() if self._gradients else _NO_GRADIENTS
        if self._memory is not None and self._memory.holds(gradients):
            return self._memory, to_attach
        self._memory = None
        state = names.tensors | dict(zip(self._layout.gradients, gradients, strict=True))
        memory = Memory(self._layout, self._executable, state)
        # Held on to, eager's gradients would outlive zero_grad and lie beside the next ones.
        if not (self._gradients and self._gradients.are_fleeting(gradients)):
            memory.watch()
            self._memory = memory
            if self._gradients:
                _release_replaced()
        return memory, to_attach

    def release_if_replaced(self) -> None:
        if self.names is not None and not self.names.are_in_use():
            self.names = self._memory = None
        memory, gradients = self._memory, self._gradients
        if gradients and not (memory and gradients.are_in_use(memory.gradients)):
            self._memory = None
            gradients.forget()


def _release_replaced() -> None:
    """What one graph has found replaced, others may still hold, and they may never run again."""
    for binding in list(_holding):
        binding.release_if_replaced()
