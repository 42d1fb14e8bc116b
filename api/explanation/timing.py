"""Measures where a call's time goes. It runs on made-up data, and touches none of the user's."""

from __future__ import annotations

import collections
import functools
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..ir import cost, traits
from ..ir.fingerprint import attr_key
from ..ir.graph import Graph, Role
from ..ir.interpreter import Interpreter
from ..ir.ops import may_never_end
from ..ir.slicing import neighbourhood
from ..ir.source import Source
from ..ir.types import Array, TensorType, kind
from ..ir.value import Value
from ..lowering.ranges.ops import RANGE_OPS
from ..runtime.arrays import new_tensor
from ..runtime.backend import Executable, Launch

K = TypeVar("K")
OUTSIDE_MODULES = "(outside any module)"
NO_LINE = "(added by the compiler)"
# Never timed: on made-up data a loop may not end, and a foreign kernel may do anything.
_NOT_RUN = (*traits.CONTROL_FLOW, "foreign", *RANGE_OPS)
_REPEATS, _ENOUGH_SECONDS = 3, 0.02


class Share(NamedTuple):
    source: Source | None
    seconds: float


class Timing(NamedTuple):
    method: str
    shares: Sequence[Share]
    seconds: Sequence[float]
    """For each launch if `is_by_launch`, and otherwise for each node of the graph."""
    is_by_launch: bool


def totals(timings: Sequence[Timing], key: Callable[[Source | None], K]) -> dict[K, float]:
    """The seconds summed by `key`, the slowest first."""
    found: collections.defaultdict[K, float] = collections.defaultdict(float)
    for source, seconds in (share for timing in timings for share in timing.shares):
        found[key(source)] += seconds
    return {name: x for name, x in sorted(found.items(), key=lambda item: -item[1]) if x}


def line_of(source: Source | None) -> str:
    return NO_LINE if source is None else f"{source.file}:{source.line}"


def module_of(source: Source | None) -> str:
    return (source and source.module) or OUTSIDE_MODULES


def measure(graph: Graph, executable: Executable) -> Timing:
    may_run = bool(executable.launches) and not any(map(may_never_end, graph.nodes))
    if may_run and (seconds := executable.time_launches()) is not None:
        shares = [
            x for pair in zip(executable.launches, seconds, strict=True) for x in _split(*pair)
        ]
        return Timing("measured for each kernel on this device", shares, seconds, True)
    library, seconds = _time_each_op(graph)
    method = f"measured op by op on {library}'s CPU kernels, since its own could not be timed"
    if skipped := sorted({node.op for node in graph.nodes if node.op in _NOT_RUN}):
        method += f"; leaves out {', '.join(skipped)} ops"
    shares = [Share(node.source, x) for node, x in zip(graph.nodes, seconds, strict=True)]
    return Timing(method, shares, seconds, False)


def _split(launch: Launch, seconds: float) -> list[Share]:
    """A fused kernel's time goes to its ops by their arithmetic."""
    nodes = launch.nodes
    weights = list(map(cost.flops, nodes))
    if not (total := sum(weights)):
        return [Share(next(iter(launch.sources), None), seconds)]
    return [Share(x.source, seconds * w / total) for x, w in zip(nodes, weights, strict=True)]


def _time_each_op(graph: Graph) -> tuple[str, list[float]]:
    has_torch = "torch" in sys.modules
    kernel_for = _torch_kernel if has_torch else _numpy_kernel

    @functools.lru_cache(maxsize=8)
    def operand(type: TensorType, position: int) -> Any:
        return new_tensor(_made_up(type)) if has_torch else _made_up(type)

    known: dict[Hashable, float] = {}

    def seconds(node: Value) -> float:
        if node.op in _NOT_RUN or not cost.bytes_moved(node):
            return 0
        if (key := (node.op, tuple(x.type for x in node.operands), attr_key(node))) not in known:
            alone, arguments = neighbourhood(node, 1)
            operands = [operand(x.type, position) for position, x in enumerate(arguments)]
            known[key] = _best_time(functools.partial(kernel_for(alone), operands))
        return known[key]

    return "PyTorch" if has_torch else "NumPy", list(map(seconds, graph.nodes))


def _numpy_kernel(graph: Graph) -> Callable[[Sequence[Any]], object]:
    return Interpreter(graph.inputs_of(Role.ARGUMENT), graph.outputs)


def _torch_kernel(graph: Graph) -> Callable[[Sequence[Any]], object]:
    from ..runtime.backends.torch.kernels import torch_interpreter

    return torch_interpreter(graph, graph.inputs_of(Role.ARGUMENT))


def _made_up(type: TensorType) -> Array:
    """An input for timing: zeros, which are valid indices, or floats in most functions' domain."""
    if kind(type.dtype) not in "fc":
        return np.zeros(type.shape, type.dtype)
    return np.resize(np.random.default_rng(0).uniform(0.5, 1, 4099).astype(type.dtype), type.shape)


def _best_time(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _REPEATS and sum(times[1:]) < _ENOUGH_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
