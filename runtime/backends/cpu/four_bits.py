"""Frozen int8 weights whose values fit four bits, as torchao holds those, are read at that width.

Only their contents tell, so the code for them is made when they are bound.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from ....ir.graph import Graph, Role
from ....ir.passes.nibbles import are_nibbles, could_be_nibbles, to_nibbles, with_nibbles
from ....ir.types import Array, Order
from ...arrays import new_tensor, overlapping, state_array
from ...backend import ArrayCall, BoundExecutable, Executable, Launch
from ...internals import version_of
from ...stamps import Stamps
from .kept import Shelf, shelved

if TYPE_CHECKING:
    from torch import Tensor


def candidates(graph: Graph) -> list[int]:
    state = enumerate(graph.inputs_of(Role.STATE))
    return [n for n, x in state if could_be_nibbles(x.type) and x not in graph.updates]


class _Words:
    def __init__(self, array: Array) -> None:
        import torch

        with torch.inference_mode(False):  # Without a version counter it would not be frozen.
            self.tensor = new_tensor(to_nibbles(array)) if are_nibbles(array) else None


class FourBitExecutable(Executable):
    """Reports describe the code that was bound last."""

    def __init__(
        self, graph: Graph, plain: Executable, compile: Callable[[Graph], Executable], shelf: Shelf
    ) -> None:
        self._graph, self._plain, self._latest, self._shelf = graph, plain, plain, shelf
        self._narrowed = functools.cache(lambda chosen: compile(with_nibbles(graph, chosen)))
        self.scratch_bytes = plain.scratch_bytes

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        changing = overlapping(state, set(self._graph.updated_positions()))
        frozen = [
            n
            for n in candidates(self._graph)
            if n not in changing and version_of(state[n]) is not None
        ]
        stamps = Stamps([state[n] for n in frozen])
        seen = stamps.now()
        words = {n: self._words(state[n], orders[n], x) for n, x in zip(frozen, seen, strict=True)}
        packed = {n: x.tensor for n, x in words.items() if x.tensor is not None}
        self._latest = code = self._narrowed(frozenset(packed)) if packed else self._plain
        inner = code.bind(
            [packed.get(n, x) for n, x in enumerate(state)],
            [None if n in packed else x for n, x in enumerate(orders)],
        )
        again = functools.partial(self.bind, state, orders)
        return _Bound(inner, lambda: not packed or stamps.now() is seen, words, again)

    def _words(self, tensor: Tensor, order: Order, stamp: Hashable) -> _Words:
        source = tensor, order, stamp
        return shelved(self._shelf, "words", [source], lambda: _Words(state_array(tensor, order)))

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        return self._plain.bind_arrays(state)

    def serialize(self) -> bytes | None:
        return self._plain.serialize()

    @property
    def launches(self) -> Sequence[Launch]:  # type: ignore[override]
        return self._latest.launches

    def listing(self) -> str:
        return self._latest.listing()

    def time_launches(self) -> list[float] | None:
        self._latest.timed_sizes = self.timed_sizes
        return self._latest.time_launches()


class _Bound(BoundExecutable):
    def __init__(
        self,
        inner: BoundExecutable,
        is_current: Callable[[], bool],
        kept_alive: object,
        again: Callable[[], BoundExecutable],
    ) -> None:
        self._inner, self._kept_alive, self._again = inner, kept_alive, again
        self._is_current = is_current

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        if not self._is_current():
            vars(self).update(vars(self._again()))
        return self._inner.run(arguments, numbers)
