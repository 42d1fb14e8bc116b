"""Records the backward pass of a call whose results need a gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.graph import Check, Graph, Input, Role
from ...ir.ops.strided import Geometry
from ...ir.program.origins import Fixed, Leaf
from ...ir.program.tensors import TensorRecipe
from ...ir.slicing import Cut
from ...ir.types import BOOL, Order
from ...ir.value import Value
from ..binding.captured import CapturedGraph
from ..session import Session
from ..tensors.captured import CapturedTensor
from ..tensors.cells import External
from .boundary import GradientBoundary
from .captured import BackwardPass, DifferentiableGraph, Refusal, Root, Target
from .history import History
from .side_effects import recording_backward


class BackwardRecording:
    """Adds a backward pass to one capture. All methods run while the capture is suspended."""

    def __init__(self, session: Session) -> None:
        self._session, self._memory = session, session.memory
        self._boundary = GradientBoundary(session.memory, session.trackers.gradients)
        self._backward: BackwardPass | None = None
        self._refusals: list[Refusal] = []
        self._checks: list[Check] = []
        self._saved_by_eager: set[External] = set()
        self.reads: list[Value] = []
        """The values of the forward pass that the backward pass reads."""

    @property
    def is_needed(self) -> bool:
        return self._backward is not None

    def argument(self, external: External, stand_in: CapturedTensor) -> Tensor:
        """What the step is given for an argument."""
        return self._boundary.argument(external, stand_in)

    def record(self, results: Sequence[Tensor], recipes: Sequence[TensorRecipe]) -> None:
        boundary = self._boundary
        boundary.find_roots(results, recipes)
        if not boundary.roots and not boundary.written_state:
            return
        # Values are numbered as they are made, so all of the forward pass lies below this one.
        start = ops.placeholder(BOOL).serial
        tangents = [self._tangent(tensor, root) for tensor, root in boundary.roots]
        history = self._run_all_that_can([tensor for _, tensor in tangents])
        roots = [root._replace(feeds=history.fed_by(tensor)) for tensor, root in boundary.roots]
        targets, gradients = self._gradients(history)
        inflows = []
        for position, inflow in history.inflows.items():
            root = roots[position]
            gradients.append(ops.in_order(inflow, root.order))
            inflows.append(Target(root.recipe, _inverse(root.order), root.feeds << len(roots)))
        own = [Input(x, Role.ARGUMENT, f"tangent{i}") for i, (x, _) in enumerate(tangents)]
        own += [Input(x, Role.ARGUMENT, f"gate{i}") for i, x in enumerate(history.gates.values())]
        graph = Graph(own, gradients, {}, self._checks)
        # Each value of the forward pass that the backward pass reads becomes an input of it.
        cut = Cut((x for x in graph.nodes if x.serial > start), {x.value for x in own}.__contains__)
        graph = graph.map_roots(cut.copy_of)
        self.reads = cut.arguments
        externals = enumerate(self._memory.externals.all)
        self._backward = BackwardPass(
            dataclasses.replace(graph, inputs=[*own, *cut.inputs("read")]),
            roots,
            boundary.views,
            [(1 << len(roots)) - 1] if self._refusals else history.groups(),
            list(history.gates),
            targets,
            inflows,
            [i for i, x in externals if _is_rereadable(x, x in self._saved_by_eager)],
            self._refusals,
            boundary.written_state,
            boundary.all_that_require_grad() if self._refusals or boundary.written_state else [],
        )

    def attach(self, captured: CapturedGraph) -> CapturedGraph:
        captured.program = dataclasses.replace(captured.program, recipes=self._boundary.recipes)
        if self._backward is None:
            return captured
        return DifferentiableGraph(**vars(captured), backward=self._backward)

    def _tangent(self, tensor: Tensor, root: Root) -> tuple[Value, Tensor]:
        place, order = self._memory.place(tensor), root.order
        view = Geometry.contiguous(place.view.shape)
        shape = view.shape if order is None else [view.shape[axis] for axis in order]
        placeholder = ops.placeholder(place.dtype, shape)
        value = ops.from_order(placeholder, order)
        return placeholder, self._memory.new_tensor(value, view, place.device)

    def _run_all_that_can(self, tangents: Sequence[Tensor]) -> History:
        """Drops the roots whose backward pass fails. As in eager, they raise only when used."""
        roots = {i: tensor for i, (tensor, _) in enumerate(self._boundary.roots)}
        count, first_node = len(roots), self._boundary.first_node
        while roots:
            history = History(self._memory, roots, count, first_node)
            try:
                self._run(history, [tangents[position] for position in roots])
                return history
            except Exception as error:
                self._refusals.append(Refusal(history.at_fault, self._to_keep(error)))
                roots = {i: x for i, x in roots.items() if not history.at_fault >> i & 1}
        return History(self._memory, {}, count, first_node)

    def _run(self, history: History, tangents: Sequence[Tensor]) -> None:
        recorder, externals = self._session.recorder, self._memory.externals.all
        self._boundary.require_separate_writes()
        check_count, was_read = len(recorder.checks), [x for x in externals if x.was_read]
        for external in was_read:
            external.was_read = False
        try:
            with recording_backward(self._session):
                history.run(tangents)
            self._saved_by_eager = {x for x in externals if x.was_read}
        finally:
            for external in was_read:
                external.was_read = True
        # `& True` makes a node in the backward pass, even if the forward pass computed the flag.
        checks = recorder.checks[check_count:]
        self._checks = [dataclasses.replace(x, passed=x.passed & True) for x in checks]
        del recorder.checks[check_count:]

    def _gradients(self, history: History) -> tuple[list[Target], list[Value]]:
        targets, gradients = [], []
        for edge, gradient in history.gradients.items():
            if (found := self._boundary.target(history.sources[edge])) is not None:
                recipe, order = found
                gradients.append(ops.in_order(gradient, order))
                targets.append(Target(recipe, _inverse(order), history.reach_of_gradient[edge]))
        return targets, gradients

    def _to_keep(self, error: Exception) -> Exception:
        try:
            self._session.recorder.explain(error)
        except CaptureError as explained:
            error = explained
        # Its frames would keep the whole capture alive.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error.add_note("This was found while the backward pass of a compiled call was recorded.")
        return error


def _inverse(order: Order) -> Order:
    return None if order is None else tuple(ops.inverse_order(order))


def _is_rereadable(external: External, saved_by_eager: bool) -> bool:
    """Whether backward may read the input again: it is a parameter, or eager saves it too."""
    real, cell = external.real, external.cell
    if real is None or external.changed or cell.contents is not cell.initial:
        return False
    if isinstance(external.origin, Fixed):
        return saved_by_eager or (real.requires_grad and real.is_leaf)
    return saved_by_eager and isinstance(external.origin, Leaf)
