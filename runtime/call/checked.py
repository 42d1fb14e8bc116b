"""Makes any back end raise for a failed check, with the state as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...ir.graph import Graph
from ...ir.passes.checks import ALL_PASSED, gate_on_checks, split_checks
from ...ir.program.environment import Run
from ...ir.types import Array, Shape
from ..backend import BoundExecutable, Executable
from .host_checks import HostChecks

if TYPE_CHECKING:
    from torch import Tensor


def without_checks(graph: Graph) -> Graph:
    """What a back end is given for `graph`."""
    return _gated(split_checks(graph)[1])


def _gated(graph: Graph) -> Graph:
    return gate_on_checks(graph) if graph.checks else graph


class CheckedExecutable:
    """`inner` is the back end's code for `graph`, in which the checks are ordinary values."""

    def __init__(self, graph: Graph, compile: Callable[[Graph], Executable]) -> None:
        on_host, rest = split_checks(graph)
        self._host_checks = HostChecks(on_host, graph) if on_host else None
        self._gated_checks = rest.checks
        self.graph = _gated(rest)
        self.inner = compile(self.graph)

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        inner = self.inner.bind(state, orders)
        if self._host_checks is None and not self._gated_checks:
            return inner
        return _Checked(self._checked(inner.run, state, orders), inner)

    def bind_arrays(self, state: Sequence[Array]) -> Run:
        return self._checked(self.inner.bind_arrays(state), state, [None] * len(state))

    def _checked(self, run: Run, state: Sequence[Any], orders: Sequence[Shape | None]) -> Run:
        host_checks, gated_checks = self._host_checks, self._gated_checks

        def checked(arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
            if host_checks is not None:
                host_checks.require(arguments, numbers, state, orders)
            outputs = run(arguments, numbers)
            if gated_checks and (failed := outputs.pop().item()) != ALL_PASSED:
                raise gated_checks[failed].error()
            return outputs

        return checked


class _Checked(BoundExecutable):
    def __init__(self, run: Run, inner: BoundExecutable) -> None:
        self._run, self._inner = run, inner

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        return self._run(arguments, numbers)

    def wants_rebinding(self) -> bool:
        return self._inner.wants_rebinding()
