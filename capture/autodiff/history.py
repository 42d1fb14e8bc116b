"""The autograd graph that a captured call has built, and one run of the engine over it."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...ir import ops
from ...ir.types import BOOL
from ...ir.value import Value
from .. import internals
from ..geometry import Geometry
from ..recorder import Recorder
from .captured import no_gradient_error

Node: TypeAlias = Any
Edge: TypeAlias = tuple[Node, int]


class _FinishedError(Exception):
    """Stops the engine before it enters the caller's own graph."""


def edge_of(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


class History:
    """The nodes between `roots` and the tensors that the call found."""

    def __init__(self, recorder: Recorder, roots: Sequence[Tensor], first_node: int) -> None:
        self._recorder, self._roots = recorder, roots
        self._outside = {
            edge_of(x.real): x.real
            for x in recorder.externals.all
            if x.real is not None and x.had_history and not x.written
            if recorder.externals.find(x.real) is x
        }
        self.sources: dict[Edge, Tensor] = {}
        """Where gradients end: leaves, and tensors that came with a history of their own."""
        self._reach = self._walk(first_node)
        self.gates: dict[int, Value] = {}
        self.gradients: dict[Edge, Value] = {}
        self.reach_of_gradient: dict[Edge, int] = collections.defaultdict(int)
        self._to_run = 0

    def _walk(self, first_node: int) -> dict[Node, int]:
        """For each node, the roots that lead to it."""
        users: dict[Node, int] = dict.fromkeys((root.grad_fn for root in self._roots), 0)
        pending = list(users)
        while pending:
            for edge in pending.pop().next_functions:
                child = edge[0]
                if child is None:
                    continue
                if (
                    source := self._outside.get(edge, internals.accumulated_leaf(child))
                ) is not None:
                    self.sources[edge] = source
                    continue
                if internals.sequence_number(child) < first_node:
                    raise no_gradient_error(
                        "the call writes in place to a tensor that has a grad_fn and is not an "
                        "argument, and then computes a result from it. Pass that tensor in."
                    )
                if child not in users:
                    pending.append(child)
                users[child] = users.get(child, 0) + 1

        reach = dict.fromkeys(users, 0)
        for position, root in enumerate(self._roots):
            reach[root.grad_fn] |= 1 << position
        ready = [node for node, count in users.items() if not count]
        while ready:
            node = ready.pop()
            for child, _ in node.next_functions:
                if child in users:
                    reach[child] |= reach[node]
                    users[child] -= 1
                    if not users[child]:
                        ready.append(child)
        return reach

    def feeds(self) -> list[int]:
        """For each root, the roots that are computed from it."""
        found = dict.fromkeys(map(edge_of, self._roots), 0)
        for node, reach in self._reach.items():
            for edge in node.next_functions:
                if edge in found:
                    found[edge] |= reach
        return [found[edge_of(root)] for root in self._roots]

    def run(self, tangents: Sequence[Tensor]) -> None:
        """Records the backward pass. No `.grad` changes, and nothing outside the call is run."""
        for node, reach in self._reach.items():
            edges = node.next_functions
            if any(x in self.sources or self._reach.get(x[0], reach) != reach for x in edges):
                node.register_hook(functools.partial(self._after, edges, reach))
                self._to_run += 1
        sources = list(self.sources.values())
        with _hooks_muted(sources), contextlib.suppress(_FinishedError):
            internals.differentiate(self._roots, tangents, sources)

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
        if reach not in self.gates:
            self.gates[reach] = ops.placeholder(BOOL)
        value = ops.select(self.gates[reach], self._recorder.read(gradient), 0)
        if edge not in self.sources:
            return self._recorder.new_tensor(
                value, Geometry.contiguous(value.shape), gradient.device
            )
        self.gradients[edge] = self.gradients[edge] + value if edge in self.gradients else value
        self.reach_of_gradient[edge] |= reach
        return None


@contextlib.contextmanager
def _hooks_muted(tensors: Sequence[Tensor]) -> Iterator[None]:
    """The hooks of the caller's tensors run in the caller's own backward pass, and only there."""
    tables = [(x, dict(x)) for x in map(internals.gradient_hooks, tensors) if x]
    for table, _ in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)


def is_plain_view(tensor: Tensor, base: Tensor) -> bool:
    """Whether its gradient is that of a view of `base`, with no custom function or hook between."""
    if internals.base_of(tensor) is not base or internals.gradient_hooks(tensor):
        return False
    node: Node = tensor.grad_fn
    while node is not base.grad_fn and internals.accumulated_leaf(node) is not base:
        if isinstance(node, torch.autograd.function.BackwardCFunction) or not node.next_functions:
            return False
        node = node.next_functions[0][0]
    return not tensor.retains_grad
