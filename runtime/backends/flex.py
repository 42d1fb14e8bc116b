"""The `flex` back end: `cpu`, with PyTorch's kernel for each op that has no lowering."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.errors import WholestepWarning
from ...ir.graph import Graph, Role
from ...ir.interpreter import Interpreter, Kernel
from ...ir.passes.partition import Executor, host_calls, split_at_foreign_ops
from ...ir.patterns import producer
from ...ir.slicing import Cut
from ...ir.source import Source
from ...ir.types import Shape
from ...ir.value import Value
from ..arrays import number_tensor, state_tensor
from ..backend import Backend, BoundExecutable, Executable
from .cpu.backend import CpuBackend
from .torch.kernels import kernel_for
from .torch.tch import TchBackend

Compile = Callable[[Graph], Executable]
_warned: set[str] = set()


class FlexBackend(CpuBackend):
    def compile(self, graph: Graph) -> Executable:
        return with_fallbacks(graph, self._compile)

    def _compile_with_xla(self, graph: Graph, target: str) -> Executable:
        return around_foreign_ops(
            graph, functools.partial(super()._compile_with_xla, target=target)
        )


def with_fallbacks(graph: Graph, compile: Compile) -> Executable:
    """Compiles `graph`, warns of its foreign ops, and lists them in the result."""
    foreign = list(ops.foreign_nodes(graph.nodes))
    for node in foreign:
        _warn_once(node.attrs["target"], node.source)
    executable = compile(graph)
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


def around_foreign_ops(graph: Graph, xla: Compile) -> Executable:
    """For a whole graph that `xla` is to compile, and that may hold foreign ops."""
    split = split_at_foreign_ops(graph)
    return _HostCallsThenXla(split, xla) if host_calls(split) else xla(graph)


class _HostCallsThenXla(Executable):
    """Makes the host calls in order, and then runs the rest, which alone writes the state."""

    def __init__(self, graph: Graph, xla: Compile) -> None:
        kept = {x.value: x for x in graph.inputs if x.role is not Role.ARGUMENT}
        cut = Cut((x for x in graph.nodes if producer(x).op != "host_call"), kept.__contains__)
        rest = graph.map_roots(cut.copy_of)
        self.rest = xla(Graph([*cut.inputs("value"), *kept.values()], rest.outputs, rest.updates))
        executors = {Executor.XLA: xla, Executor.PYTORCH: TchBackend().compile}
        self._calls = {
            x: executors[x.attrs["executor"]](x.attrs["graph"]) for x in host_calls(graph)
        }
        read = {x for call in self._calls for x in call.operands}
        self.graph, self.inputs = (
            graph,
            [x.value for x in graph.inputs if x.value in read or x.value not in kept],
        )
        self.arguments_of_rest: Any = Interpreter(self.inputs, cut.arguments, self._kernel_for)

    def _kernel_for(self, node: Value) -> Kernel:
        if node not in self._calls:
            return kernel_for(node)
        bound = self._calls[node].bind([], [])
        return lambda *operands: bound.run(operands, ())

    def listing(self) -> str:
        parts = [
            x.listing() or f"# PyTorch runs {n.attrs['target']}" for n, x in self._calls.items()
        ]
        return "\n\n".join([*parts, self.rest.listing()])

    def bind(self, state: Sequence[Tensor], orders: Sequence[Shape | None]) -> BoundExecutable:
        return _Bound(self, state, orders)


class _Bound(BoundExecutable):
    def __init__(
        self, executable: _HostCallsThenXla, state: Sequence[Tensor], orders: Sequence[Shape | None]
    ) -> None:
        graph, read = executable.graph, set(executable.inputs)
        self._executable, self._rest = executable, executable.rest.bind(state, orders)
        self._arguments, self._numbers = map(graph.inputs_of, (Role.ARGUMENT, Role.NUMBER))
        found = zip(graph.inputs_of(Role.STATE), state, orders, strict=True)
        self._state = [entry for entry in found if entry[0] in read]
        self._read = read

    def wants_rebinding(self) -> bool:
        return self._rest.wants_rebinding()

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        given = {x: tensor.detach() for x, tensor in zip(self._arguments, arguments, strict=True)}
        given |= {x: state_tensor(tensor, order) for x, tensor, order in self._state}
        pairs = zip(self._numbers, numbers, strict=True)
        given |= {x: number_tensor(number, x.dtype) for x, number in pairs if x in self._read}
        inputs = [given[x] for x in self._executable.inputs]
        return self._rest.run(self._executable.arguments_of_rest(inputs), numbers)


def create(name: str) -> Backend:
    return FlexBackend(name)
