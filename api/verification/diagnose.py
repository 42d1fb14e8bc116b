"""Given a step that went wrong, finds the cause: stale Python state, a pass, or one op."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.binding.trees import Flattened
from ..capture.internals import Op
from ..ir.errors import CaptureError, UnsupportedOpError
from ..ir.fingerprint import attr_key
from ..ir.graph import Graph, Role
from ..ir.passes.pipeline import as_recorded
from ..ir.patterns import under_broadcast
from ..ir.source import Source
from ..ir.types import Order
from ..ir.value import Value
from ..pieces.draws import HostCopies, run_alone
from ..runtime.arrays import number_tensor, state_tensor
from ..runtime.backend import Backend, BoundExecutable, Executable
from ..runtime.devices import Device
from ..whole import Whole
from . import reproducer
from .compare import BLUR_SHARES, Values, mismatches
from .eager_modes import EachOp, blur, computed_by
from .shrink import Case, Shrinker, reference_for
from .snapshot import Snapshot
from .trial import Outcome, Trial


class Diagnosis(NamedTuple):
    cause: str
    source: Source | None = None
    reproducer: Path | None = None


class Failure(NamedTuple):
    trial: Trial
    before: Snapshot
    step: int
    expected: Outcome
    device: Device
    graph: Graph
    """The graph that the compiled function ran in this step."""


def diagnose(failure: Failure) -> Diagnosis:
    return (
        _stale_python_state(failure)
        or _faulty_back_end(failure)
        or _faulty_capture_rule(failure)
        or Diagnosis(
            "no single op or pass differs. The step may have an effect on Python objects, or on "
            "memory that tensors share, that capture has missed."
        )
    )


def _stale_python_state(failure: Failure) -> Diagnosis | None:
    """Blames Python state if a fresh capture agrees with eager, or if two eager runs differ."""
    trial, before, step, expected, _, old = failure
    fresh = Whole(trial.function, "the step", trial.settings)
    if trial.mismatches(before, step, expected, trial.compiled(fresh, before, step)):
        if not mismatches(expected.values, trial.eager(before, step).values):
            return None
        cause = (
            "two eager runs from the same state differ too. The step reads something, such as a "
            "clock or an iterator, that capture fixes. Read it outside, and pass it as a tensor."
        )
    else:
        cause = (
            "Python state was fixed at capture, and has changed since: a new capture agrees with "
            "eager. Pass it as an argument, keep it in a tensor, or move it out of the step."
        )
    known = set(map(_with_constants, old.nodes))
    changed = (
        x for x in fresh.variants.callers[0].program.graph.nodes if _with_constants(x) not in known
    )
    users = (x.source for x in changed if x.op not in ("constant", "broadcast"))
    return Diagnosis(cause, next(users, None))


def _with_constants(node: Value) -> Hashable:
    """A key that is equal for a node of two captures, unless one of its constants changed."""
    operands = map(under_broadcast, node.operands)
    constants = tuple(attr_key(x) for x in operands if x.op == "constant")
    return node.source, node.op, node.type, attr_key(node), constants


def _faulty_back_end(failure: Failure) -> Diagnosis | None:
    """Runs the step again, and compares each graph that the device gets with the interpreter."""
    trial, device = failure.trial, failure.device
    recording_device = copy.copy(device)
    recording_device.backend = backend = _RecordingBackend(device.backend)
    with as_recorded():
        settings = replace(trial.settings, device=recording_device)
        compiled = Whole(trial.function, "the step", settings)
        trial.compiled(compiled, failure.before, failure.step)
    for case, place in backend.cases:
        if (fault := Shrinker(device, place).fault_in(case)) is None:
            continue
        node, source = fault.node, None if fault.node is None else fault.node.source
        what = "the whole graph with its updates" if node is None else f"the IR op {node.op}"
        if source is not None and source.op:
            what += f", from {source.describe_op('')}"
        if fault.failing_pass is None:
            cause = f"the '{device}' device gives wrong results for {what} ({fault.mismatch})."
        else:
            cause = f"the pass '{fault.failing_pass}' changes {what} ({fault.mismatch})."
        return Diagnosis(cause, source, reproducer.for_graph(fault.case, device, place, cause))
    return None


class _RecordingBackend(Backend):
    """Wraps a back end, and keeps each graph that it runs with a copy of its inputs."""

    def __init__(self, real: Backend) -> None:
        self.cases: list[tuple[Case, torch.device]] = []
        self.real, self.tensor_devices = real, real.tensor_devices

    def compile(self, graph: Graph) -> Executable:
        return _RecordingExecutable(graph, self)


class _RecordingExecutable(Executable, BoundExecutable):
    def __init__(self, graph: Graph, backend: _RecordingBackend) -> None:
        self._graph, self._backend = graph, backend
        self._executable = backend.real.compile(graph)

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        self._bound, self._state = self._executable.bind(state, orders), (state, orders)
        return self

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        graph = self._graph
        types = (value.dtype for value in graph.inputs_of(Role.NUMBER))
        tensors = [
            *arguments,
            *map(state_tensor, *self._state),
            *map(number_tensor, numbers, types),
        ]
        given = dict(zip(graph.call_inputs(), tensors, strict=True))
        copies = [
            given[x.value].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for x in graph.inputs
        ]
        place = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        self._backend.cases.append((Case(graph, copies), place))
        return self._bound.run(arguments, numbers)


def _faulty_capture_rule(failure: Failure) -> Diagnosis | None:
    """Captures each op of an eager run by itself, on eager's operands, and compares results."""
    reference, found = reference_for(failure.device), list[Diagnosis]()

    def inspect(op: Op, args: Any, kwargs: dict[str, Any], source: Source | None) -> None:
        if found:
            return
        captured = functools.partial(run_alone, device=reference)
        # Some ops, such as `.item()`, cannot be captured by themselves.
        with contextlib.suppress(CaptureError, UnsupportedOpError), as_recorded():
            actual = _run_op(captured, op, args, kwargs)
            eager = functools.partial(_run_op, lambda f, *x: f(*x), op, args, kwargs)
            for mismatch in mismatches(eager(), actual, map(eager, BLUR_SHARES))[:1]:
                where = f", in {source.describe_op('')}" if source and source.backward else ""
                cause = f"{op} is captured wrongly{where} ({mismatch})."
                copies = HostCopies(args, kwargs)
                script = reproducer.for_op(op, copies.args, copies.kwargs, reference, cause)
                found.append(Diagnosis(cause, source, script))

    failure.before.restore()
    mode = functools.partial(EachOp, failure.before.labels, inspect)
    failure.trial.under(mode, failure.before, failure.step)
    return next(iter(found), None)


def _run_op(
    run: Callable[..., Any], op: Op, args: Any, kwargs: dict[str, Any], share: float | None = None
) -> Values:
    copies = HostCopies(args, kwargs)
    if share is not None:
        for tensor in Flattened(copies.args, copies.kwargs).tensors:
            blur(tensor, share)
    result = run(lambda args, kwargs: op(*args, **kwargs), copies.args, copies.kwargs)
    tensors = computed_by(op, copies.args, copies.kwargs, result)
    return {f"result {index}": tensor for index, tensor in enumerate(tensors)}
