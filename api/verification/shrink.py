"""Cuts a graph that a back end gets wrong down to the first op that shows it."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir import ops
from ..ir.graph import Graph, Role
from ..ir.passes import simplify
from ..ir.passes.watch import stages_of
from ..ir.slicing import neighbourhood, prefix
from ..ir.value import Value
from ..runtime.backend import Executable
from ..runtime.devices import Device
from .compare import BLUR_SHARES, Mismatch, mismatches
from .eager_modes import blur

Compile = Callable[[Graph], Executable]
_DEPTHS = (1, 2, 4, 8, 16, 64)
_FIRST_CUT = 16


class Case(NamedTuple):
    """A graph, and a host tensor for each of its inputs."""

    graph: Graph
    inputs: Sequence[Tensor]

    def run(self, compile: Compile, place: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Its outputs and its updated state, by name."""
        graph = self.graph
        pairs = zip(graph.inputs, self.inputs, strict=True)
        given = {entry.value: tensor.to(place, copy=True) for entry, tensor in pairs}
        arguments, state, numbers = ([given[x] for x in graph.inputs_of(role)] for role in Role)
        with torch.no_grad():
            bound = compile(graph).bind(state, [None] * len(state))
            outputs = bound.run(arguments, [number.item() for number in numbers])
        named = {f"result {index}": output for index, output in enumerate(outputs)}
        return named | {x.name: given[x.value] for x in graph.inputs if x.value in graph.updates}

    def blurred(self, share: float) -> Case:
        inputs = [tensor.clone() for tensor in self.inputs]
        for tensor in inputs:
            blur(tensor, share)
        return Case(self.graph, inputs)


class Fault(NamedTuple):
    case: Case
    node: Value | None
    """None if only the whole graph, with its updates in place, shows it."""
    mismatch: Mismatch
    failing_pass: str | None


def reference_for(device: Device) -> Device:
    """The IR's definition, which runs no pass, unless that is what is under test."""
    return Device("tch" if device.name == "ndarray" else "ndarray")


def _interpreter(device: Device, graph: Graph) -> Executable:
    is_foreign = any(True for _ in ops.foreign_nodes(graph.nodes))
    return (Device("tch") if is_foreign else device).backend.compile(graph)


class Shrinker:
    def __init__(self, device: Device, place: torch.device) -> None:
        """`place` is where the device wants its tensors."""
        self._backend, self._place = device.backend, place
        self._reference = functools.partial(_interpreter, reference_for(device))

    def _compile(self, graph: Graph) -> Executable:
        return self._backend.compile(simplify(graph))

    def fault_in(self, whole: Case) -> Fault | None:
        """`whole` is as it was recorded, so that `simplify` is under test too."""
        if (mismatch := self.mismatch(whole)) is None:
            return None
        case, node = whole, None
        if (count := self._shortest_failing_prefix(whole)) is not None:
            case, node = (
                Case(prefix(whole.graph, count), whole.inputs),
                whole.graph.nodes[count - 1],
            )
            candidates = itertools.chain((self._around(node, x, whole) for x in _DEPTHS), [case])
            failing = ((x, found) for x in candidates if (found := self.mismatch(x)))
            case, mismatch = next(failing, (whole, mismatch))
        return Fault(case, node, mismatch, self._failing_pass(case))

    def mismatch(self, case: Case) -> Mismatch | None:
        return _differs(case, self._reference, case.run(self._compile, self._place))

    def _shortest_failing_prefix(self, whole: Case) -> int | None:
        def fails(count: int) -> bool:
            return self.mismatch(Case(prefix(whole.graph, count), whole.inputs)) is not None

        # From the front, where graphs are small and quick to compile.
        total, passes, cut = len(whole.graph.nodes), 0, _FIRST_CUT
        while not fails(cut := min(cut, total)):
            if cut == total:
                return None
            passes, cut = cut, 4 * cut
        return bisect.bisect_left(range(cut), True, passes + 1, key=fails)

    def _around(self, node: Value, depth: int, whole: Case) -> Case:
        graph, arguments = neighbourhood(node, depth)
        values = Case(Graph(whole.graph.inputs, arguments), whole.inputs).run(self._reference)
        return Case(graph, list(values.values()))

    def _failing_pass(self, case: Case) -> str | None:
        # Only NumPy runs the ops that a back end has of its own.
        interpret = functools.partial(_interpreter, Device("ndarray"))
        for name, graph in stages_of(self._compile, case.graph):
            # A back end may also compile pieces of the graph, which cannot be compared with it.
            if _signature(graph) == _signature(case.graph):
                staged = Case(graph, case.inputs)
                if _differs(case, interpret, staged.run(interpret)):
                    return name
        return None


def _signature(graph: Graph) -> Any:
    return [x.value.type for x in graph.inputs], [x.type for x in graph.outputs]


def _differs(case: Case, reference: Compile, actual: dict[str, Tensor]) -> Mismatch | None:
    reruns = (case.blurred(share).run(reference) for share in BLUR_SHARES)
    # `simplify` drops a write that changes nothing.
    pairs = zip(case.graph.inputs, case.inputs, strict=True)
    unwritten = {x.name: tensor for x, tensor in pairs if x.value in case.graph.updates}
    return next(iter(mismatches(case.run(reference), unwritten | actual, reruns, unwritten)), None)
