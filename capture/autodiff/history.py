"""The autograd graph that a captured call has built, and one run of the engine over it."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any, TypeAlias

from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.ops.strided import Geometry
from ...ir.types import BOOL
from ...ir.value import Value
from .. import internals
from ..frames import user_source
from ..tensors.captured import CapturedTensor
from ..tensors.memory import TensorMemory
from .captured import no_gradient_error

Node: TypeAlias = Any
Edge: TypeAlias = tuple[Node, int]


class _FinishedError(Exception):
    """Stops the engine before it enters the caller's own graph."""


def _edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class History:
    """The nodes between some roots and the tensors that the call found.

    The reach of a node is the set of roots that lead to it, with the two bits of `BackwardPass`.
    """

    def __init__(
        self, memory: TensorMemory, roots: Mapping[int, Tensor], count: int, first_node: int
    ) -> None:
        """`roots` is keyed by position, of `count`. Nodes before `first_node` are the caller's."""
        self._memory, self._roots, self._first_node = memory, roots, first_node
        self._count, self._low = count, (1 << count) - 1
        self._root_at = {_edge_of(root): position for position, root in roots.items()}
        self.inflows: dict[int, Value] = {}
        """By a root's position, the gradient from its uses inside the call."""
        self.sources: dict[Edge, Tensor] = {}
        """Where gradients end: leaves, and tensors that came with a history of their own."""
        self.gates: dict[int, Value] = {}
        self.gradients: dict[Edge, Value] = {}
        self.reach_of_gradient: dict[Edge, int] = collections.defaultdict(int)
        self.at_fault = sum(1 << position for position in roots)
        """If recording has raised: the roots that need what failed."""
        self._reach: dict[Node, int] = {}
        self._reach_of_edge: dict[Edge, int] = collections.defaultdict(int)
        self._to_run = 0

    def fed_by(self, root: Tensor) -> int:
        """The roots that are computed from this one, by a path through no other root."""
        return self._reach_of_edge[_edge_of(root)] >> self._count

    def groups(self) -> list[int]:
        """The finest sets of roots such that no two sets lead to one node."""
        groups: list[int] = []
        for reach in dict.fromkeys(x & self._low for x in self._reach.values()):
            joined = reach | sum(group for group in groups if group & reach)
            groups = [*(group for group in groups if not group & reach), joined]
        return groups

    def run(self, tangents: Sequence[Tensor]) -> None:
        """Records the backward pass. No `.grad` changes, and nothing outside the call is run."""
        everything = self.at_fault
        self._spread_reach(self._walk())
        self._require_unobserved()
        sources = list(self.sources.values())
        with contextlib.ExitStack() as hooks, muted(sources), contextlib.suppress(_FinishedError):
            for node, reach in self._reach.items():
                edges = node.next_functions
                if len(self._roots) > 1:
                    blame = functools.partial(self._blame, reach)
                    hooks.enter_context(node.register_prehook(blame))
                if any(x in self.sources or self._reach.get(x[0], reach) != reach for x in edges):
                    after = functools.partial(self._after, edges, reach)
                    hooks.enter_context(node.register_hook(after))
                    self._to_run += 1
            internals.differentiate(list(self._roots.values()), tangents, sources)
        self.at_fault = everything

    def _walk(self) -> dict[Node, list[Node]]:
        """Finds the sources. Returns the call's own nodes, each with the nodes that lead to it."""
        externals = self._memory.externals
        outside = {
            _edge_of(x.real): x.real
            for x in externals.all
            if x.real is not None and x.had_history and not x.written
            if externals.find(x.real) is x
        }
        users: dict[Node, list[Node]] = {root.grad_fn: [] for root in self._roots.values()}
        pending: list[Node] = list(users)
        while pending:
            node = pending.pop()
            for edge in node.next_functions:
                child = edge[0]
                source = outside.get(edge, internals.accumulated_leaf(child))
                if source is not None:
                    self.sources[edge] = source
                elif child is None:
                    continue
                elif internals.sequence_number(child) < self._first_node:
                    raise no_gradient_error(
                        "the call computes a result from a tensor that has a grad_fn, is written "
                        "in place and is not an argument. Pass that tensor in."
                    )
                else:
                    pending += [child] if child not in users else []
                    users.setdefault(child, []).append(node)
        return users

    def _spread_reach(self, users: dict[Node, list[Node]]) -> None:
        reach = self._reach = dict.fromkeys(users, 0)
        for position, root in self._roots.items():
            reach[root.grad_fn] |= 1 << position | 1 << position + self._count
        for node in TopologicalSorter(users).static_order():
            for child, output in node.next_functions:
                if child in users:
                    self._reach_of_edge[child, output] |= reach[node]
                    is_root = (child, output) in self._root_at
                    reach[child] |= reach[node] & self._low if is_root else reach[node]

    def _require_unobserved(self) -> None:
        """Refuses hooks and `retain_grad` on stand-ins, which the caller's tensors would lack."""
        leaves = (x for x in self.sources.values() if isinstance(x, CapturedTensor))
        retains = any(root.retains_grad for root in self._roots.values())
        if retains or any(map(internals.has_hooks, leaves)):
            raise CaptureError(
                "the compiled code calls retain_grad() on a result, or puts a hook on an argument "
                "that is a leaf. Do that outside it, on the argument or on what the call returns.",
                user_source(),
            )

    def _blame(self, reach: int, _: Any) -> None:
        self.at_fault = reach & self._low

    def _after(
        self, edges: Sequence[Edge], reach: int, gradients: Sequence[Tensor | None], _: Any
    ) -> tuple[Tensor | None, ...]:
        passed = tuple(map(functools.partial(self._pass_on, reach), edges, gradients))
        self._to_run -= 1
        # The engine takes the newest nodes first, so the caller's come after all of ours.
        if not self._to_run and any(x.grad_fn is not None for x in self.sources.values()):
            raise _FinishedError
        return passed

    def _pass_on(self, reach: int, edge: Edge, gradient: Tensor | None) -> Tensor | None:
        """Eager skips a node whose results are all unused. A gate gives that effect exactly.

        A zero tangent would not: 0 * inf is NaN, and a hook need not be linear.
        """
        if gradient is None or (edge not in self.sources and self._reach.get(edge[0]) == reach):
            return gradient
        read = self._memory.read(gradient)
        if (position := self._root_at.get(edge)) is not None:
            if stopping := reach & ~self._low:
                _accumulate(self.inflows, position, self._gated(read, stopping))
            reach &= self._low
        value = self._gated(read, reach)
        if edge not in self.sources:
            view = Geometry.contiguous(value.shape)
            return self._memory.new_tensor(value, view, gradient.device)
        _accumulate(self.gradients, edge, value)
        self.reach_of_gradient[edge] |= reach
        return None

    def _gated(self, value: Value, reach: int) -> Value:
        if reach not in self.gates:
            self.gates[reach] = ops.placeholder(BOOL)
        return ops.select(self.gates[reach], value, 0)


def _accumulate(sums: dict[Any, Value], key: Any, value: Value) -> None:
    sums[key] = sums[key] + value if key in sums else value


@contextlib.contextmanager
def muted(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Disables the hooks of the caller's tensors, which run in the caller's own backward pass."""
    tables = [(x, dict(x)) for x in map(internals.gradient_hooks, tensors) if x]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
