"""Keeps a graph's state bound between calls, but no tensor alive that eager would free."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from ...ir.program.environment import Executable
from ...ir.program.origins import GradOf
from ...ir.program.program import Program
from .gradient_buffers import GradientBuffer, GradientMemory
from .optimizers import optimizer_guards
from .state import BoundState, ResolvedState, StateLayout

_NO_GRADIENTS: tuple[list[Tensor], tuple[()]] = ([], ())
_holding: weakref.WeakValueDictionary[int, StateCache] = weakref.WeakValueDictionary()
"""The caches that refer to tensors which the user can replace: gradients and optimizer state."""


class StateCache:
    def __init__(self, program: Program, executable: Executable) -> None:
        self._program, self._executable = program, executable
        self._layout, self.optimizers = StateLayout(program), optimizer_guards(program)
        self.resolved: ResolvedState | None = None
        self._bound: BoundState | None = None
        self._gradients: GradientMemory | None = None

    def resolve(self) -> ResolvedState:
        """May create an optimizer's state, which `end_first_step` then keeps or takes back."""
        self.resolved = self._bound = None
        resolved = self.resolved = ResolvedState(self._program, self.optimizers)
        if inputs := [self._program.tensors[index] for index in self._layout.gradients]:
            owners = [x.origin.owner.fetch(()) for x in inputs if isinstance(x.origin, GradOf)]
            self._gradients = GradientMemory(owners, [x.fresh for x in inputs])
        if self._gradients or self.optimizers:
            _holding[id(self)] = self
            _release_replaced()
        return resolved

    def bound(self, resolved: ResolvedState) -> tuple[BoundState, Sequence[GradientBuffer]]:
        """The bound state, and the gradients to attach if the call succeeds."""
        gradients, to_attach = self._gradients.gather() if self._gradients else _NO_GRADIENTS
        if (bound := self._bound) is not None and bound.holds(gradients):
            return bound, to_attach
        self._bound = bound = None
        state = resolved.tensors | dict(zip(self._layout.gradients, gradients, strict=True))
        bound = BoundState(self._layout, self._executable, state)
        # Keeping eager's own gradients bound would keep them alive after zero_grad.
        if not (self._gradients and self._gradients.are_fleeting(gradients)):
            bound.watch()
            self._bound = bound
            if self._gradients:
                _release_replaced()
        return bound, to_attach

    def release_if_replaced(self) -> None:
        """Any thread may do this, even during a call, which has its own references."""
        if (resolved := self.resolved) is not None and not resolved.unchanged.holds():
            self.resolved = self._bound = None
        bound, gradients = self._bound, self._gradients
        if gradients and not (bound and gradients.are_in_use(bound.gradients)):
            self._bound = None
            gradients.forget()


def _release_replaced() -> None:
    """Another program may still hold the replaced tensors, and may never run again to notice."""
    for reference in _holding.valuerefs():  # A copy, as other threads may add to it.
        if (cache := reference()) is not None:
            cache.release_if_replaced()
