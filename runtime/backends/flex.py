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
from ...ir.types import Order
from ...ir.value import Value
from ..backend import Backend, BoundExecutable, Executable
from ..call.bindings import Bindings
from .cpu.backend import CpuBackend
from .torch.kernels import host_function, kernel_for
from .torch.tch import Replayed

Compile = Callable[[Graph], Executable]
_warned: set[str] = set()


class FlexBackend(CpuBackend):
    def compile(self, graph: Graph) -> Executable:
        return with_fallbacks(graph, self._compile)

    def _compile_with_xla(self, graph: Graph, call: Value) -> Executable:
        xla = functools.partial(super()._compile_with_xla, call=call)
        return around_foreign_ops(graph, xla)


def with_fallbacks(graph: Graph, compile: Compile) -> Executable:
    """Compiles `graph`, warns of its foreign ops, and lists them in the result."""
    foreign = list(ops.fallback_nodes(graph.nodes))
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
    """Compiles a whole graph with `xla`, except its foreign ops, which PyTorch runs."""
    split = split_at_foreign_ops(graph)
    return _HostCallsThenXla(split, xla) if host_calls(split) else xla(graph)


class _HostCallsThenXla(Executable):
    """Makes the host calls in order, and then runs the rest, which alone writes the state."""

    def __init__(self, graph: Graph, xla: Compile) -> None:
        kept = {x.value: x for x in graph.inputs if x.role is not Role.ARGUMENT}
        cut = Cut((x for x in graph.nodes if producer(x).op != "host_call"), kept.__contains__)
        rest = graph.map_roots(cut.copy_of)
        self._rest = xla(Graph([*cut.inputs("value"), *kept.values()], rest.outputs, rest.updates))
        self._listings: list[Callable[[], str]] = []

        def kernel(node: Value) -> Kernel:
            if node.op != "host_call":
                return kernel_for(node)
            if node.attrs["executor"] is Executor.PYTORCH:
                function = host_function(node.attrs["graph"])
                self._listings.append(lambda: f"# PyTorch runs {node.attrs['target']}")
                return lambda *operands: function(operands)
            compiled = xla(node.attrs["graph"])
            bindings = Bindings(lambda: compiled.bind([], []).run)
            self._listings.append(compiled.listing)
            return lambda *operands: bindings.run(operands, ())

        evaluate: Any = Interpreter(graph.call_inputs(), cut.arguments, kernel)
        self._calls = Replayed(Graph(graph.inputs, cut.arguments), evaluate)

    def listing(self) -> str:
        return "\n\n".join(listing() for listing in (*self._listings, self._rest.listing))

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return _Bound(self._calls.bind(state, orders), self._rest.bind(state, orders))


class _Bound(BoundExecutable):
    def __init__(self, calls: BoundExecutable, rest: BoundExecutable) -> None:
        self._calls, self._rest = calls, rest

    def wants_rebinding(self) -> bool:
        return self._rest.wants_rebinding()

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        return self._rest.run(self._calls.run(arguments, numbers), numbers)


def create(name: str) -> Backend:
    return FlexBackend(name)
