"""Cuts a graph that a back end gets wrong down to the first op that shows it."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir import ops
from ..ir.graph import Graph, Role
from ..ir.passes import simplify
from ..ir.passes.watch import stages_of
from ..ir.slicing import neighbourhood, prefix
from ..ir.types import TensorType
from ..ir.value import Value
from ..runtime.backend import Executable
from ..runtime.devices import Device
from .compare import BLUR_SHARES, Mismatch, mismatches
from .eager_modes import blur

Compile = Callable[[Graph], Executable]
_NEIGHBOURHOOD_DEPTHS = (1, 2, 4, 8, 16, 64)
_FIRST_PREFIX_LENGTH = 16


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

    def first_nodes(self, count: int) -> Case:
        return Case(prefix(self.graph, count), self.inputs)

    def blurred(self, share: float) -> Case:
        inputs = [tensor.clone() for tensor in self.inputs]
        for tensor in inputs:
            blur(tensor, share)
        return Case(self.graph, inputs)


class Fault(NamedTuple):
    case: Case
    node: Value | None
    """The first wrong op. None if the fault needs the whole graph with its in-place updates."""
    mismatch: Mismatch
    failing_pass: str | None


def reference_for(device: Device) -> Device:
    """The device to compare with: `ndarray`, which runs no pass, or `tch` to test `ndarray`."""
    return Device("tch" if device.name == "ndarray" else "ndarray")


def _interpreter(device: Device, graph: Graph) -> Executable:
    has_foreign_ops = any(True for _ in ops.foreign_nodes(graph.nodes))
    return (Device("tch") if has_foreign_ops else device).backend.compile(graph)


class Shrinker:
    def __init__(self, device: Device, place: torch.device) -> None:
        """`place` is the torch device on which `device` takes its tensors."""
        self._backend, self._place = device.backend, place
        self._reference = functools.partial(_interpreter, reference_for(device))

    def _compile(self, graph: Graph) -> Executable:
        return self._backend.compile(simplify(graph))

    def fault_in(self, whole: Case) -> Fault | None:
        """The smallest failing part of `whole`, which is unsimplified to test `simplify` too."""
        if (mismatch := self.mismatch(whole)) is None:
            return None
        case, node = whole, None
        if (count := self._shortest_failing_prefix(whole)) is not None:
            node = whole.graph.nodes[count - 1]
            around = (self._around(node, depth, whole) for depth in _NEIGHBOURHOOD_DEPTHS)
            candidates = itertools.chain(around, [whole.first_nodes(count)])
            failing = ((x, found) for x in candidates if (found := self.mismatch(x)))
            case, mismatch = next(failing, (whole, mismatch))
        return Fault(case, node, mismatch, self._failing_pass(case))

    def mismatch(self, case: Case) -> Mismatch | None:
        return _first_mismatch(case, self._reference, case.run(self._compile, self._place))

    def _shortest_failing_prefix(self, whole: Case) -> int | None:
        def fails(count: int) -> bool:
            return self.mismatch(whole.first_nodes(count)) is not None

        # Short prefixes compile quickly, so grow one until it fails, and only then bisect.
        total, longest_correct, length = len(whole.graph.nodes), 0, _FIRST_PREFIX_LENGTH
        while not fails(length := min(length, total)):
            if length == total:
                return None
            longest_correct, length = length, 4 * length
        return bisect.bisect_left(range(length), True, longest_correct + 1, key=fails)

    def _around(self, node: Value, depth: int, whole: Case) -> Case:
        graph, arguments = neighbourhood(node, depth)
        values = Case(Graph(whole.graph.inputs, arguments), whole.inputs).run(self._reference)
        return Case(graph, list(values.values()))

    def _failing_pass(self, case: Case) -> str | None:
        # A back end's passes may add ops of its own, which `tch` cannot run.
        interpret = functools.partial(_interpreter, Device("ndarray"))
        for name, graph in stages_of(self._compile, case.graph):
            # A back end may also compile pieces of the graph, which cannot be compared with it.
            if _signature(graph) == _signature(case.graph):
                staged = Case(graph, case.inputs)
                if _first_mismatch(case, interpret, staged.run(interpret)):
                    return name
        return None


def _signature(graph: Graph) -> tuple[list[TensorType], list[TensorType]]:
    return [x.value.type for x in graph.inputs], [x.type for x in graph.outputs]


def _first_mismatch(case: Case, reference: Compile, actual: dict[str, Tensor]) -> Mismatch | None:
    reruns = (case.blurred(share).run(reference) for share in BLUR_SHARES)
    # `simplify` drops an update that changes nothing, so state defaults to its old contents.
    pairs = zip(case.graph.inputs, case.inputs, strict=True)
    old_state = {x.name: tensor for x, tensor in pairs if x.value in case.graph.updates}
    return next(iter(mismatches(case.run(reference), old_state | actual, reruns, old_state)), None)
