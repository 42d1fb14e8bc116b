"""The `flex` back end: `cpu`, with PyTorch's kernel for each op that has no lowering."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...ir import ops
from ...ir.errors import WholestepWarning
from ...ir.graph import Graph, Role
from ...ir.interpreter import Interpreter
from ...ir.passes.partition import Segment, is_literal, partition
from ...ir.source import Source
from ...ir.types import Shape
from ...ir.value import Value
from ..arrays import number_tensor, state_tensor
from ..backend import Backend, BoundExecutable, Executable
from .cpu.backend import CpuBackend
from .torch.foreign import copy_of, plain_kernels
from .torch.kernels import kernel_for

_warned: set[str] = set()


class FlexBackend(CpuBackend):
    def compile(self, graph: Graph) -> Executable:
        return with_fallbacks(graph, super().compile)


def with_fallbacks(graph: Graph, compile: Callable[[Graph], Executable]) -> Executable:
    """`compile` gets all of the graph but its foreign ops."""
    foreign = list(ops.foreign_nodes(graph.nodes))
    if not foreign:
        return compile(graph)
    for node in foreign:
        _warn_once(node.attrs["target"], node.source)
    executable = _Partitioned(graph, compile)
    executable.fallbacks = list(dict.fromkeys(node.attrs["target"] for node in foreign))
    return executable


def _warn_once(target: str, source: Source | None) -> None:
    if target not in _warned:
        file, line, *_ = source or Source("<unknown>", 0)
        warnings.warn_explicit(
            f"{target} has no lowering, so it runs on PyTorch's kernel, and nothing is fused "
            "across it. ws.explain lists all such ops, and device='cpu' makes them errors.",
            WholestepWarning,
            file,
            line,
        )
        _warned.add(target)


class _Step(NamedTuple):
    run: Callable[[list[Tensor]], Sequence[Any]]
    reads: Sequence[Value]
    gives: Sequence[Value | None]
    """None for a result that nothing uses."""
    listing: Callable[[], str]


class _Partitioned(Executable):
    """Only the last segment writes state, so a kernel that raises leaves all of it as it was."""

    def __init__(self, graph: Graph, compile: Callable[[Graph], Executable]) -> None:
        outside = {x for x in graph.nodes if x.parts and any(True for _ in ops.foreign_nodes([x]))}
        results: dict[Value, dict[int, Value]] = collections.defaultdict(dict)
        for node in graph.nodes:
            if node.op == "result":
                results[node.operands[0]][node.attrs["index"]] = node
        steps, last = partition(graph, outside)
        self.graph, self.last, self.last_reads = graph, compile(last.graph), last.arguments
        self.steps = [
            _compiled_step(x, compile) if isinstance(x, Segment) else _torch_step(x, results[x])
            for x in steps
        ]
        last_reader = {value: i for i, step in enumerate(self.steps) for value in step.reads}
        self.dead_after: list[list[Value]] = [[] for _ in self.steps]
        for value in last_reader.keys() - set(self.last_reads):
            self.dead_after[last_reader[value]].append(value)
        self.read_early = set(last_reader)

    def listing(self) -> str:
        parts = [*(step.listing() for step in self.steps), self.last.listing()]
        return "\n\n".join(filter(None, parts))

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        return _Bound(self, state, orders)


def _compiled_step(segment: Segment, compile: Callable[[Graph], Executable]) -> _Step:
    executable = compile(segment.graph)
    run = functools.partial(executable.bind([], []).run, numbers=())
    return _Step(run, segment.arguments, segment.outputs, executable.listing)


def _torch_step(node: Value, results: dict[int, Value]) -> _Step:
    """A foreign node, or a branch or loop that holds one."""
    reads = list(dict.fromkeys(x for x in node.operands if not is_literal(x)))
    inputs = {x: ops.placeholder(x.dtype, x.shape) for x in reads}
    alone = node.with_operands(tuple(inputs.get(x, x) for x in node.operands))
    evaluate: Any = Interpreter(list(inputs.values()), [alone], kernel_for)

    def run(tensors: list[Tensor]) -> list[Tensor]:
        (computed,) = evaluate(tensors)
        # A branch may return a view of state, which the last segment must not be given.
        return computed if node.op == "foreign" else list(map(copy_of, computed))

    gives = [results.get(index) for index in range(len(node.parts))]
    return _Step(run, reads, gives, lambda: f"# PyTorch runs {node.attrs.get('target', node.op)}")


class _Bound(BoundExecutable):
    def __init__(
        self, executable: _Partitioned, state: Sequence[Tensor], orders: Sequence[Shape | None]
    ) -> None:
        graph = executable.graph
        self._executable, self._last = executable, executable.last.bind(state, orders)
        self._arguments, self._numbers = map(graph.inputs_of, (Role.ARGUMENT, Role.NUMBER))
        found = zip(graph.inputs_of(Role.STATE), state, orders, strict=True)
        self._state = [entry for entry in found if entry[0] in executable.read_early]

    def wants_rebinding(self) -> bool:
        return self._last.wants_rebinding()

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        executable = self._executable
        held: dict[Value | None, Tensor] = {
            value: tensor.detach() for value, tensor in zip(self._arguments, arguments, strict=True)
        }
        held |= {value: state_tensor(tensor, order) for value, tensor, order in self._state}
        for value, number in zip(self._numbers, numbers, strict=True):
            if value in executable.read_early:
                held[value] = number_tensor(number, value.dtype)
        with plain_kernels():
            for step, dead in zip(executable.steps, executable.dead_after, strict=True):
                held.update(zip(step.gives, step.run([held[x] for x in step.reads]), strict=True))
                for value in dead:
                    del held[value]
        return self._last.run([held[value] for value in executable.last_reads], numbers)


def create(name: str) -> Backend:
    return FlexBackend(name)
