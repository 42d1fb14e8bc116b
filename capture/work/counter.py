"""A dispatch mode that adds up eager's FLOPs, and that compiled code tells of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..internals import DispatchMode, Op
from . import internals
from .flops import counter_for

_MOST_OPS = 50_000
"""One call may be a whole training run, whose beginning then has to stand for the rest."""


class WorkCounter(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.eager = self.compiled = self._ops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or else torch.compile would leave the user's own functions uncompiled.

    @property
    def is_full(self) -> bool:
        return self._ops >= _MOST_OPS

    def start(self) -> None:
        internals.push_mode(self)

    def stop(self) -> None:
        """Ends the count. A mode that the user has entered since and left open keeps its place."""
        self._ops, above = _MOST_OPS, []
        while internals.mode_count():
            mode = internals.innermost_mode()
            internals.pop_mode()
            if mode is self:
                break
            above.append(mode)
        for mode in reversed(above):
            internals.push_mode(mode)

    def add_compiled(self, flops: int) -> None:
        if not self.is_full:
            self.compiled += flops

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hides the ops of a compiled call. Only for the `running` counter."""
        internals.pop_mode()
        try:
            yield
        finally:
            internals.push_mode(self)

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_full or not isinstance(op, Op):
            return op(*args, **kwargs)
        self._ops += 1
        count = counter_for(op)
        # Inference mode skips autograd, which otherwise splits `linear` and its like for us.
        if count is not None and not types and internals.is_only_composite(op):
            internals.push_mode(self)
            try:
                return internals.call_composite(op, args, kwargs)
            finally:
                internals.pop_mode()
        result = op(*args, **kwargs)
        if count is not None:
            self.eager += count(args, result)
        return result


def running() -> WorkCounter | None:
    """The counter that the next op would reach first. Autograd's own threads inherit it."""
    mode = internals.innermost_mode()
    return mode if isinstance(mode, WorkCounter) else None
