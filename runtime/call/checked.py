"""Makes any back end raise for a failed check, with the state as it was."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...ir import cost
from ...ir.graph import Check, Graph, Role
from ...ir.interpreter import Interpreter
from ...ir.passes.checks import ALL_PASSED, gate_on_checks, split_checks, split_early_checks
from ...ir.program.environment import Run
from ...ir.sizes import bind
from ...ir.types import Array, Order
from ...ir.value import Value, ancestors
from ..arrays import to_array
from ..backend import BoundExecutable, Executable, Store
from .index_ranges import sufficient_bounds

if TYPE_CHECKING:
    from torch import Tensor


def without_checks(graph: Graph) -> Graph:
    """What a back end is given for `graph`, unless it `makes_checks`."""
    return graph_for(graph, makes_checks=False)


def graph_for(graph: Graph, makes_checks: bool) -> Graph:
    return _Shares.of(graph, makes_checks).graph


class _Shares(NamedTuple):
    """Who makes which of a graph's checks."""

    graph: Graph
    """The back end's."""
    on_device: Sequence[Check]
    on_host: Sequence[Check] = ()
    explained: Sequence[Check] = ()
    """Those of the device that the host can repeat after a failure, to name the bad index."""

    @staticmethod
    def of(graph: Graph, makes_checks: bool) -> _Shares:
        if not makes_checks:
            early, rest = split_checks(graph)
            return _Shares(gate_on_checks(rest) if rest.checks else rest, rest.checks, early)
        early, rest = split_early_checks(graph)
        read = set(ancestors([check.passed for check in early]))
        if any(x.value in read and x.role is not Role.NUMBER for x in graph.inputs):
            return _Shares(graph, graph.checks, explained=early)
        return _Shares(rest, rest.checks, early)


class Sizing(NamedTuple):
    """How code came from a graph with named dimensions."""

    graph: Graph | None = None
    sizes: Mapping[str, int] = {}
    numbers: Sequence[float] = ()
    """What a call has to pass after the graph's own numbers. A binding serves any sizes."""
    note: str = ""
    """For reports: which sizes the code serves."""


class CheckedExecutable:
    """`inner` is the back end's code for `graph`, which gives the outcome of its checks last."""

    sizing = Sizing()
    expiry: Callable[[object], str | None] | None = None
    """A guard that fails once its variant is to be compiled anew."""

    def __init__(
        self,
        graph: Graph,
        compile: Callable[[Graph], Executable],
        is_thread_safe: bool = False,
        makes_checks: bool = False,
    ) -> None:
        self.is_thread_safe = is_thread_safe
        self.graph, self._gated_checks, on_host, explained = _Shares.of(graph, makes_checks)
        self._host_checks = _HostChecks(on_host, graph) if on_host else None
        self._explained = _HostChecks(explained, graph) if explained else None
        self.inner = compile(self.graph)

    def at(self, sizing: Sizing) -> CheckedExecutable:
        """The same code, for the calls of one set of sizes."""
        sized = copy.copy(self)
        sized.sizing = sizing
        return sized

    @property
    def flops(self) -> int:
        """Those of one call. No padding counts."""
        return bind(cost.total_flops(self.sizing.graph or self.graph), self.sizing.sizes)

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        inner = self.inner.bind(state, orders)
        if self._host_checks is None and not self._gated_checks:
            return inner
        return _Checked(self._checked(inner.run, state.__getitem__, orders), inner)

    def bind_arrays(self, state: Sequence[Array]) -> Run:
        return self._checked(self.inner.bind_arrays(state), state.__getitem__, [None] * len(state))

    def bind_stored(self, store: Store, names: Sequence[str]) -> Run:
        run = store.bind(self.inner, names)
        return self._checked(run, lambda position: store.peek(names[position]), [None] * len(names))

    def _checked(self, run: Run, state: Callable[[int], Any], orders: Sequence[Order]) -> Run:
        host_checks, gated_checks, explained = (
            self._host_checks,
            self._gated_checks,
            self._explained,
        )

        def checked(arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
            if host_checks is not None:
                host_checks.require(arguments, numbers, state, orders)
            outputs = run(arguments, numbers)
            if gated_checks and (failed := outputs.pop().item()) != ALL_PASSED:
                if explained is not None:
                    explained.require(arguments, numbers, state, orders)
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


class _HostChecks:
    """The checks that the host makes before a call, on the IR's interpreter."""

    def __init__(self, checks: Sequence[Check], graph: Graph) -> None:
        self._checks = checks
        passed = [check.passed for check in checks]
        needed = set(ancestors(passed))
        self._inputs = places = {
            value: (role, position)
            for role in Role
            for position, value in enumerate(graph.inputs_of(role))
            if value in needed
        }
        self._evaluate = Interpreter([*places], passed)
        bounds = sufficient_bounds(checks)
        self._bounds = None
        """A quick proof that all checks pass. Only the interpreter decides that one has failed."""
        if bounds is not None and all(places[x.value][0] is not Role.NUMBER for x in bounds):
            self._bounds = [(x.hold, *places[x.value]) for x in bounds]

    def require(
        self,
        arguments: Sequence[Any],
        numbers: Sequence[float],
        state: Callable[[int], Any],
        orders: Sequence[Order],
    ) -> None:
        """Raises for the first check that fails. Takes tensors or arrays, and state by position."""
        if self._bounds is not None:
            for hold, role, position in self._bounds:
                if not hold(state(position) if role is Role.STATE else arguments[position]):
                    break
            else:
                return
        arrays: list[Any] = []
        for value, (role, position) in self._inputs.items():
            if role is Role.NUMBER:
                arrays.append(value.dtype.type(numbers[position]))
            elif role is Role.ARGUMENT:
                arrays.append(to_array(arguments[position]))
            else:
                array, order = to_array(state(position)), orders[position]
                arrays.append(array if order is None else array.transpose(order))
        for check, passed in zip(self._checks, self._evaluate(arrays), strict=True):
            if not passed:
                raise check.error(self._detail(check.passed, arrays))

    def _detail(self, failed: Value, arrays: list[Array]) -> str:
        if failed.op != "in_range":
            return ""
        (index,) = Interpreter([*self._inputs], failed.operands)(arrays)
        return f", but got {index.min() if index.min() < failed.attrs['low'] else index.max()}"
