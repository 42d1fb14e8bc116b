"""Records the backward pass of a call whose results need a gradient."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.graph import Graph, Input, Role
from ...ir.types import BOOL, Shape
from ...ir.value import Value, ancestors
from .. import internals
from ..externals import External
from ..frames import user_source
from ..geometry import Geometry
from ..recorder import Recorder
from ..replay.captured import CapturedGraph
from ..replay.origins import Fixed, Leaf
from ..replay.results import TensorRecipe
from ..replay.trees import plain_attributes
from ..tensor import CapturedTensor
from .captured import BackwardPass, DifferentiableGraph, Kind, Root, Target
from .history import History, is_plain_view
from .side_effects import recording_backward


class _FromOutside(torch.autograd.Function):
    """Gives a stand-in a history, so that it may be written in place as the argument may."""

    @staticmethod
    def forward(ctx: Any, leaf: CapturedTensor) -> Tensor:
        return CapturedTensor.at(leaf.place, leaf.recorder)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return gradients


class BackwardRecording:
    """Follows one capture. All methods run while it is suspended."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._first_node = internals.forward_sequence_number() + 1
        self._given: dict[External, tuple[Tensor, Any]] = {}
        """What the step got for each argument, and its `grad_fn` at that time."""
        self._stand_ins: dict[int, External] = {}
        self._recipes: list[TensorRecipe] = []
        self._roots: list[tuple[Tensor, Root]] = []
        self._returned_leaves: dict[int, int] = {}
        self._backward: BackwardPass | None = None
        self.reads: list[Value] = []
        """The values of the forward pass that the backward pass reads."""

    def argument(self, external: External, stand_in: CapturedTensor) -> Tensor:
        """What the step is given for an argument."""
        given = stand_in
        if external.had_history:
            assert external.real is not None
            with torch.inference_mode(False), torch.enable_grad():
                given = _FromOutside.apply(stand_in)
            vars(given).update(plain_attributes(external.real) | vars(given))
        self._given[external], self._stand_ins[id(stand_in)] = (given, given.grad_fn), external
        return given

    def record(self, results: Sequence[Tensor], recipes: Sequence[TensorRecipe]) -> None:
        self._recipes = list(recipes)
        self._find_results(results)
        self._find_written()
        if not self._roots:
            return
        try:
            self._backward = self._differentiate()
        except (
            Exception
        ) as error:  # The forward pass is of use by itself, and may be all that runs.
            self._backward = self._refused(error)

    def attach(self, captured: CapturedGraph) -> CapturedGraph:
        captured = dataclasses.replace(captured, recipes=self._recipes)
        if self._backward is None:
            return captured
        fields = {
            field.name: getattr(captured, field.name) for field in dataclasses.fields(captured)
        }
        return DifferentiableGraph(**fields, backward=self._backward)

    def _tensor_of(self, external: External) -> Tensor | None:
        """The tensor whose history autograd has followed."""
        return self._given[external][0] if external in self._given else external.real

    def _fetched(self, external: External) -> int:
        self._recipes.append(TensorRecipe(external.origin, autograd="base's"))
        return len(self._recipes) - 1

    def _find_results(self, results: Sequence[Tensor]) -> None:
        found = []
        for index, (tensor, recipe) in enumerate(zip(results, self._recipes, strict=True)):
            is_input = recipe.view is None and not isinstance(recipe.base, int)
            if recipe.autograd == "leaf":
                self._returned_leaves[id(tensor)] = index
            if is_input or recipe.autograd not in ("refuses", "base's"):
                continue
            place = self._recorder.place(tensor)
            base = None if isinstance(recipe.base, int) else place.cell.external
            owner = None if base is None else self._tensor_of(base)
            if owner is not None and is_plain_view(tensor, owner):
                self._recipes[index] = dataclasses.replace(recipe, autograd="base's")
            else:
                self._recipes[index] = dataclasses.replace(recipe, autograd="none")
                found.append((index, tensor, place))
        sharing = collections.Counter(place.cell for _, _, place in found)
        for index, tensor, place in found:
            is_alias = sharing[place.cell] > 1 or not isinstance(self._recipes[index].base, int)
            kind = Kind.ALIAS if is_alias else Kind.RESULT
            self._roots.append((tensor, Root(index, kind, place.view.memory_order())))

    def _find_written(self) -> None:
        """The inputs that an in-place op has given a new history. State comes last."""
        written = [x for x in self._recorder.externals.all if x.written]
        for external in sorted(written, key=lambda x: x not in self._given):
            tensor = self._tensor_of(external)
            if tensor is None or tensor.grad_fn is None:
                continue
            if external in self._given:
                kind, is_new = Kind.WRITTEN_ARGUMENT, tensor.grad_fn is not self._given[external][1]
            else:
                kind = Kind.WRITTEN_STATE
                is_new = internals.sequence_number(tensor.grad_fn) >= self._first_node
            if is_new and self._recorder.gradients.awaits_backward(tensor):
                self._roots.append((tensor, Root(self._fetched(external), kind, external.order)))

    def _differentiate(self) -> BackwardPass:
        recorder, externals = self._recorder, self._recorder.externals.all
        tensors = [tensor for tensor, root in self._roots if root.kind is not Kind.WRITTEN_STATE]
        history = History(recorder, tensors, self._first_node)
        self._require_recordable(tensors, history)
        # Values are numbered as they are made, so all of the forward pass lies below this one.
        start = ops.placeholder(BOOL).serial
        placeholders, tangents = zip(*(self._tangent(*x) for x in self._roots), strict=True)
        check_count, was_read = len(recorder.checks), [x for x in externals if x.was_read]
        for external in externals:
            external.was_read = False
        try:
            with recording_backward(recorder):
                if tensors:
                    history.run(tangents[: len(tensors)])
            saved_by_eager = {x for x in externals if x.was_read}
        finally:
            for external in was_read:
                external.was_read = True
        # Each gets a node of its own, since a root has to be one.
        checks = [
            dataclasses.replace(x, passed=x.passed & True) for x in recorder.checks[check_count:]
        ]
        del recorder.checks[check_count:]

        targets, gradients = [], []
        for edge, gradient in history.gradients.items():
            if (found := self._target(history.sources[edge])) is not None:
                recipe, order = found
                gradients.append(gradient if order is None else ops.transpose(gradient, order))
                inverse = None if order is None else tuple(ops.inverse_order(order))
                targets.append(Target(recipe, inverse, history.reach_of_gradient[edge]))
        own = [Input(x, Role.ARGUMENT, f"tangent{i}") for i, x in enumerate(placeholders)]
        own += [Input(x, Role.ARGUMENT, f"gate{i}") for i, x in enumerate(history.gates.values())]
        graph, self.reads = _detached(Graph(own, gradients, {}, checks), start)
        feeds = [*history.feeds(), *[0] * (len(self._roots) - len(tensors))]
        return BackwardPass(
            graph,
            [root._replace(feeds=fed) for (_, root), fed in zip(self._roots, feeds, strict=True)],
            list(history.gates),
            targets,
            [i for i, x in enumerate(externals) if _is_rereadable(x, x in saved_by_eager)],
        )

    def _tangent(self, tensor: Tensor, root: Root) -> tuple[Value, Tensor]:
        place, order = self._recorder.place(tensor), root.order
        shape = place.view.shape
        value = placeholder = ops.placeholder(
            place.dtype, shape if order is None else [shape[axis] for axis in order]
        )
        if order is not None:
            value = ops.transpose(value, ops.inverse_order(order))
        return placeholder, self._recorder.new_tensor(
            value, Geometry.contiguous(shape), place.device
        )

    def _target(self, source: Tensor) -> tuple[int, Shape | None] | None:
        """The recipe and the memory order of a tensor that wants its gradient."""
        if not source.requires_grad:  # The step has frozen it since.
            return None
        if id(source) in self._returned_leaves:
            return self._returned_leaves[id(source)], None
        if isinstance(source, CapturedTensor):
            external = self._stand_ins.get(id(source))
        else:
            external = self._recorder.external(source)
        return None if external is None else (self._fetched(external), external.order)

    def _require_recordable(self, roots: Sequence[Tensor], history: History) -> None:
        own_leaves = [x for x in history.sources.values() if isinstance(x, CapturedTensor)]
        if any(x.retains_grad for x in roots) or any(map(internals.has_hooks, own_leaves)):
            raise CaptureError(
                "the compiled code calls retain_grad() on a result, or puts a hook on an argument "
                "that is a leaf. Do that outside it, on the argument or on what the call returns.",
                user_source(),
            )
        externals = self._recorder.externals
        for external in [x for x in externals.all if x.written]:
            sharing = [external, *externals.note_write(external)]
            tensors = [x for x in map(self._tensor_of, sharing) if x is not None]
            if len(sharing) > 1 and any(x.grad_fn is not None for x in tensors):
                raise CaptureError(
                    "the compiled code writes to memory that two of its inputs share, and one of "
                    "them has a grad_fn. Pass in the base, and take the views inside.",
                    user_source(),
                )

    def _refused(self, error: Exception) -> BackwardPass:
        """Every input that may want a gradient stays connected, so that none silently gets none."""
        try:
            self._recorder.explain(error)
        except CaptureError as explained:
            error = explained
        # Its frames would keep the whole capture alive.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error.add_note("This was found while the backward pass of a compiled call was recorded.")
        wanting = [
            self._fetched(x)
            for x in self._recorder.externals.all
            if x.real is not None and self._tensor_of(x).requires_grad  # type: ignore[union-attr]
            if x.real.requires_grad or not x.written
        ]
        targets = [Target(x, None, 0) for x in (*wanting, *self._returned_leaves.values())]
        roots = [root for _, root in self._roots]
        unused = [Input(ops.placeholder(BOOL), Role.ARGUMENT, "tangent") for _ in roots]
        return BackwardPass(Graph(unused, []), roots, [], targets, [], error)


def _is_rereadable(external: External, saved_by_eager: bool) -> bool:
    """Eager forbids changing what it has saved, and nobody changes a parameter before backward."""
    real, cell = external.real, external.cell
    if real is None or external.changed or cell.contents is not cell.initial:
        return False
    if isinstance(external.origin, Fixed):
        return saved_by_eager or (real.requires_grad and real.is_leaf)
    return saved_by_eager and isinstance(external.origin, Leaf)


def _detached(graph: Graph, start: int) -> tuple[Graph, list[Value]]:
    """`graph` with a new input for each value of the forward pass that it reads, and those."""
    own = {entry.value for entry in graph.inputs}

    def is_forward(value: Value) -> bool:
        return value not in own and (value.serial < start or value.op == "input")

    later = [x for x in ancestors(graph.roots) if not is_forward(x)]
    used = [*graph.roots, *(operand for node in later for operand in node.operands)]
    stand_ins = {x: ops.placeholder(x.dtype, x.shape) for x in dict.fromkeys(used) if is_forward(x)}
    inputs = [Input(x, Role.ARGUMENT, f"read{i}") for i, x in enumerate(stand_ins.values())]
    done = {value: value for value in own} | stand_ins
    for node in later:
        if node not in own:
            done[node] = node.with_operands(tuple(done[x] for x in node.operands))
    detached = dataclasses.replace(graph, inputs=[*graph.inputs, *inputs])
    return detached.map_roots(done.__getitem__), list(stand_ins)
