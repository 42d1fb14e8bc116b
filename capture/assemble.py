"""Turns what a session has recorded into a CapturedGraph, and completes the session."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..ir import ops
from ..ir.errors import CaptureError, SideEffectError, UndeclaredInputError
from ..ir.graph import Graph, Input, Role
from ..ir.ops.strided import Geometry
from ..ir.program.effects import Effect, Invoke, Refill, Store, WriteBack
from ..ir.program.guards import Conditions, Guard, HasGrad, HasOffset, HaveNoHooks, IsState
from ..ir.program.origins import (
    MISSING,
    Attribute,
    Entry,
    Fixed,
    Found,
    GradOf,
    IsFirstStep,
    Leaf,
    NumberOrigin,
    OptimizerNumber,
    OptimizerTensor,
    Origin,
    Slot,
    Target,
)
from ..ir.program.program import Program
from ..ir.program.signature import Signature
from ..ir.program.tensors import Metadata, TensorInput, TensorRecipe
from ..ir.value import Value, ancestors
from . import internals
from .autodiff.recording import BackwardRecording
from .binding.aliasing import Located, SpanIndex, overlaps
from .binding.captured import CapturedGraph
from .binding.fields import attribute
from .binding.guards import HOOK_TABLES, batched, metadata_of
from .binding.modules import outermost_modules, wrappers_by_part
from .binding.optimizers import OptimizerGuard
from .binding.slots import keeps_contents, keeps_value
from .binding.trees import Flattened
from .context import suspended
from .dtypes import torch_dtype
from .frames import user_source
from .outputs import Outputs
from .session import Session
from .tensors.captured import CapturedTensor
from .tensors.cells import External
from .tracking.gradients import GradRecord, get_grad
from .tracking.python_changes import changes_of
from .tracking.python_state import PythonState


@dataclass
class Boundary:
    """The arguments of a function, or the declared inputs of a block."""

    call: Flattened
    names: dict[External, str]
    stand_ins: dict[int, Leaf]
    """By the id of each tensor that the step was given in place of an argument."""
    given: list[Tensor] = field(default_factory=list)
    """Those tensors."""
    attributes: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By their ids, the attributes with which they started."""
    pinned: list[tuple[int, Tensor]] = field(default_factory=list)
    refills: dict[int, dict[Any, Any]] = field(default_factory=dict)
    """The new contents of each container among the arguments that the step changed."""
    declared: Container[int] | None = None
    """For a block: the ids of its inputs and outputs."""
    undeclared: dict[External, int] = field(default_factory=dict)
    """For a block: the inputs that it made and did not declare, with their capture ids."""
    backward: BackwardRecording | None = None


def assemble(session: Session, boundary: Boundary, result: Any) -> CapturedGraph:
    session.recorder.require_no_refusal()
    session.trackers.reducers.settle()
    session.trackers.collectives.settle()
    with suspended():
        captured = _Assembly(session, boundary).build(result)
    return captured if boundary.backward is None else boundary.backward.attach(captured)


class _Assembly:
    def __init__(self, session: Session, boundary: Boundary) -> None:
        self.session, self.boundary = session, boundary
        self.memory, self.trackers = session.memory, session.trackers
        self.call = boundary.call.fork()
        changes = changes_of(self.trackers.python)
        changes = (x for x in changes if not self.trackers.optimizers.replays(x))
        self.python = PythonState(
            session.tracer, self.memory, self.call, changes, boundary.declared
        )
        self.outputs = Outputs(self.memory, self.trackers, self.python, boundary.stand_ins)
        self.effects: list[Effect] = []
        self.rebound_entries: set[Entry] = set()
        self.moved: set[Origin] = set()
        self.only_read: set[Origin] = set()
        """The gradients that are arguments, since binding new state on each call costs more."""
        self.unversioned: set[External] = set()
        self.wrappers = wrappers_by_part(x.value for x in self.trackers.python.records())
        self.has_grad: list[tuple[External, bool]] = []
        self.fresh: dict[External, Value] = {}
        self.absent: dict[Value, Value] = {}
        """Zeros for the gradients that were carried in case a later call had them, needlessly."""

    def build(self, result: Any) -> CapturedGraph:
        memory, outputs, python, call = self.memory, self.outputs, self.python, self.call
        state = self.trackers.python
        entries = self._optimizer_writes()
        returned = outputs.tree(result)
        self.effects += [Refill(i, outputs.tree(x)) for i, x in self.boundary.refills.items()]
        for entry, value in entries:
            self._store(entry, value)
        self.effects += python.effects(outputs.kept_in)
        self._attribute_writes()
        self._gradient_writes()
        self._data_writes()
        recipes = outputs.recipes()
        if (backward := self.boundary.backward) is not None:
            backward.record(outputs.tensors, recipes)
            if backward.is_needed and self.trackers.collectives.count:
                raise SideEffectError(
                    "the call makes collectives, and its results need a backward pass, which may "
                    "have to run it again. Compile the step with its backward(), or use "
                    "torch.no_grad() if there is none.",
                    user_source(),
                )

        undeclared = self.boundary.undeclared
        externals = [x for x in memory.externals.all if x.placeholder not in self.absent]
        externals = [external for external in externals if external not in undeclared]
        if self.trackers.optimizers.has_eager_gradients:
            self.only_read = {x.origin for x in externals if not (x.changed or x in self.fresh)}
        self.unversioned = memory.externals.running_statistics()
        updates, write_backs = self._write_backs(externals)
        outputs.values += backward.reads if backward else []
        if undeclared:
            self._require_unused(undeclared, recipes)
        self.session.complete()
        fixed_objects = python.fixed_objects()
        number_origins = self.session.numbers.origins()
        graph, conditions = self._graphs(externals, updates, number_origins)
        in_graph = {entry.value for entry in graph.inputs}
        tensors = [self._tensor_input(x, x.placeholder in in_graph) for x in externals]
        numbers = graph.inputs_of(Role.NUMBER)
        numbers += [x for x in conditions.inputs_of(Role.NUMBER) if x not in in_graph]
        origins: dict[Value, Any] = {x.placeholder: x.origin for x in externals} | number_origins
        located = (Located(i, x.span, x.changed) for i, x in enumerate(externals) if x.span)
        shared = overlaps(located, SpanIndex())
        needs_strides = outputs.views_arguments or bool(shared or memory.externals.offset_matters)
        needs_strides |= memory.externals.strides_matter and not state.is_for_graph
        used: list[Any] = [x.origin.tensor for x in externals if isinstance(x.origin, Fixed)]
        used += filter(memory.externals.within, state.arrays)
        python_guards, kept = python.guards([*used, *(x.optimizer for x in self._optimizers())])
        program = Program(
            graph=graph,
            signature=Signature(
                call.structure, (), python.rebound, call.strides, needs_strides, fixed_objects
            ),
            tensors=tensors,
            numbers=[number_origins[placeholder] for placeholder in numbers],
            guards=[*self._guards(python_guards)],
            conditions=Conditions(conditions, [origins[x.value] for x in conditions.inputs]),
            overlaps=shared,
            recipes=recipes,
            write_backs=write_backs,
            effects=self.effects,
            result=returned,
            kept=kept,
        )
        python.apply_once()
        self.session.is_assembled = True
        modules = outermost_modules(state.modules, state.labels, used)
        fixed = self.session.numbers.fixed_ints()
        return CapturedGraph(program, batched(program.guards), modules, fixed_ints=fixed)

    def _store(self, target: Target, value: Any) -> None:
        self.effects.append(Store(target, self.outputs.tree(value)))

    def _require_unused(self, undeclared: dict[External, int], recipes: list[TensorRecipe]) -> None:
        used = {recipe.base for recipe in recipes}
        used |= {record.owner.origin for record in self.trackers.gradients.records.values()}
        for external, capture_id in undeclared.items():
            if external.was_read or external.changed or external.origin in used:
                raise UndeclaredInputError(
                    f"the graph uses capture tensor {capture_id}, which scope.input made but "
                    "which is not among the inputs of scope.complete. Add it to them.",
                    user_source(),
                )

    def _optimizer_writes(self) -> list[tuple[Entry, Any]]:
        writes = []
        for tracked in self.trackers.optimizers.tracked.values():
            if self.trackers.python.is_for_graph:
                tracked.require_groups_unchanged()
            tracked.require_same_form(self.trackers.python)
            tracked.guard_reads(self.trackers.python)
            writes += tracked.writes()
        self.rebound_entries.update(entry for entry, _ in writes)
        return writes

    def _gradient_writes(self) -> None:
        gradients = self.trackers.gradients
        owners = [id(record.owner.real) for record in gradients.records.values()]
        if len(set(owners)) < len(owners):
            raise CaptureError(
                "a tensor gets gradients both as an input and as part of the step's state. "
                "Use it in only one of these ways.",
                user_source(),
            )
        for record in gradients.records.values():
            self._gradient_write(record)
        for tensor, _ in gradients.flags_before.values():
            flag = Attribute(gradients.owner_of(tensor).origin, "requires_grad")
            self._store(flag, tensor.requires_grad)

    def _gradient_write(self, record: GradRecord) -> None:
        owner, final = record.owner, get_grad(record.tensor)
        kept = final is (record.before if record.carried is None else record.carried)
        must_agree = record.observed or (record.zeroed and record.carried is None)
        if record.carried is not None and not kept:
            placeholder = record.carried.place.cell.external.placeholder  # type: ignore[union-attr]
            self.absent[placeholder] = ops.full_like(placeholder, 0)
            must_agree = must_agree or not record.zeroed
        elif record.before is not None and self.memory.externals.find(record.before):
            must_agree = must_agree or not record.settled or (not kept and final is not None)
        if must_agree:
            self.has_grad.append((owner, record.before is not None))
        if kept and (final is not None or not record.settled):
            return
        is_new = isinstance(final, CapturedTensor) and final.place.cell.external is None
        if is_new and isinstance(owner.origin, Fixed) and not final.requires_grad:
            view = Geometry.contiguous(owner.view.shape, owner.order)
            memory = External(GradOf(owner.origin), view, owner.home.dtype, owner.home.device)
            self.fresh[memory] = ops.in_order(self.memory.read(final), memory.order)
            self.memory.externals.add(memory)
        else:
            self._store(GradOf(owner.origin), final)

    def _attribute_writes(self) -> None:
        """Replays what the step has noted on its arguments and on the tensors that leave it."""
        if self.trackers.python.is_for_graph:
            return
        given = self.boundary.given
        done: set[int] = set()
        while pending := [x for x in (*given, *self.outputs.tensors) if id(x) not in done]:
            done.update(map(id, pending))
            for tensor in (x for x in pending if isinstance(x, CapturedTensor)):
                before = self.boundary.attributes.get(id(tensor), {})
                for name, value in (tensor.noted() | self._own_gradient(tensor)).items():
                    if before.get(name, MISSING) is not value:
                        arguments = self.outputs.tree((tensor, name, value))
                        self.effects.append(Invoke(setattr, arguments, f"a tensor's {name} is set"))

    def _own_gradient(self, tensor: Tensor) -> dict[str, Tensor]:
        """The `.grad` of a tensor that the step has made, as for a saliency map."""
        is_given = id(tensor) in self.boundary.stand_ins
        is_observed = internals.has_hooks(tensor) or tensor.retains_grad
        if is_observed and (is_given or tensor.is_leaf):
            self.trackers.python.refuse(
                "the step leaves a hook or retain_grad() on an argument, or on a leaf that "
                "outlives it. Do that outside the step."
            )
        grad = get_grad(tensor) if internals.keeps_its_gradient(tensor) else None
        return {} if is_given or grad is None else {"grad": grad}

    def _data_writes(self) -> None:
        """`p.data = new` gives the tensor other memory, and leaves the old to whoever views it."""
        moved = [x for x in self.memory.externals.all if x.place is not x.home]
        data = [self.outputs.tree(self.memory.tensor_at(x.place)) for x in moved]
        for external, new in zip(moved, data, strict=True):
            if external.placeholder not in self.absent:
                self.effects.insert(0, Store(Attribute(external.origin, "data"), new))
                self.moved.add(external.origin)
            external.place = external.home

    def _is_per_call(self, origin: Origin) -> bool:
        if origin in self.moved:
            return True
        if isinstance(origin, GradOf):
            return origin in self.only_read or not isinstance(origin.owner, Fixed)
        if isinstance(origin, OptimizerTensor):
            return origin.entry in self.rebound_entries
        return isinstance(origin, Leaf)

    def _write_backs(
        self, externals: Sequence[External]
    ) -> tuple[dict[Value, Value], list[WriteBack]]:
        updates = {memory.placeholder: value for memory, value in self.fresh.items()}
        write_backs = []
        for index, external in enumerate(externals):
            if not external.changed:
                continue
            if self._is_per_call(external.origin):
                write_backs.append(WriteBack(index, self.outputs.add(external.final_value())))
            else:
                updates[external.placeholder] = external.final_value()
        return updates, write_backs

    def _graphs(
        self,
        externals: Sequence[External],
        updates: dict[Value, Value],
        numbers: dict[Value, NumberOrigin],
    ) -> tuple[Graph, Graph]:
        """The program and its conditions, cleaned up, each with only the inputs that it needs."""
        recorder = self.session.recorder
        inputs = [
            Input(x.placeholder, Role.ARGUMENT if self._is_per_call(x.origin) else Role.STATE, name)
            for x in externals
            for name in [self._name(x)]
        ]
        inputs += [Input(x, Role.NUMBER, _number_name(found)) for x, found in numbers.items()]
        inputs = _with_unique_names(inputs)
        graphs = []
        checks, gate = self.trackers.collectives.finish()
        for whole in (
            Graph(inputs, self.outputs.values, updates, checks),
            Graph(inputs, [], {}, recorder.host_values.conditions),
        ):
            graph = recorder.simplified(whole, self.absent | gate)
            # A write of the old contents is dropped here, but still counts as a write to Python.
            needed = {*ancestors(graph.roots), *whole.updates}
            kept = [entry for entry in inputs if entry.value in needed]
            graphs.append(Graph(kept, graph.outputs, graph.updates, graph.checks))
        return graphs[0], graphs[1]

    def _label(self, tensor: Any) -> str:
        return self.trackers.python.label_of(tensor) or "tensor"

    def _name(self, external: External) -> str:
        origin = external.origin
        if external in self.boundary.names:
            return self.boundary.names[external]
        if isinstance(origin, GradOf):
            is_fixed = isinstance(origin.owner, Fixed)
            return f"{self._label(origin.owner.fetch(())) if is_fixed else 'argument'}.grad"
        if isinstance(origin, OptimizerTensor):
            entry = origin.entry
            owner = self._label(entry.where) if entry.section == "state" else "optimizer"
            return f"{owner}.{entry.key}"
        return self._label(external.real)

    def _tensor_input(self, external: External, in_graph: bool) -> TensorInput:
        home, origin = external.home, external.origin
        assumed = Metadata(home.view.shape, torch_dtype(home.dtype), home.device)
        if isinstance(origin, Fixed | Leaf) and external.real is not None:
            assumed = metadata_of(external.real)
            if external.view.shape != assumed.shape or external.view.is_symbolic():
                assumed = assumed._replace(shape=external.view.shape, strides=external.view.strides)
        fresh = external in self.fresh
        return TensorInput(
            origin,
            self._name(external),
            assumed,
            external.order,
            self._is_per_call(origin),
            in_graph,
            external.changed or fresh,
            fresh,
            is_versioned=external not in self.unversioned,
            wrappers=self.wrappers.get(id(external.real), ()),
        )

    def _optimizers(self) -> list[OptimizerGuard]:
        return [tracked.guard for tracked in self.trackers.optimizers.tracked.values()]

    def _guards(self, on_python: Sequence[Guard]) -> Iterator[Guard]:
        """In the order in which they are checked, and so in which a cause is looked for."""
        leaves = self.trackers.gradients.leaves.values()
        yield self.session.modes_guard
        for leaf, name in itertools.product(
            filter(internals.has_hooks, leaves), internals.TENSOR_HOOKS
        ):
            slot = Slot(leaf, attribute(name), f"{self._label(leaf)}.{name}")
            yield from keeps_value(slot)
            if slot.fetch() is not None:
                yield from keeps_contents(slot.fetch(), slot.label)
        yield from on_python
        yield from (IsState(Leaf(position), tensor) for position, tensor in self.boundary.pinned)
        for external in self.memory.externals.offset_matters:
            if isinstance(external.origin, Fixed | Leaf):
                yield HasOffset(external.origin, external.view.offset, self._name(external))
        yield from (HasGrad(x.origin, present, self._name(x)) for x, present in self.has_grad)
        if hookless := [leaf for leaf in leaves if not internals.has_hooks(leaf)]:
            yield HaveNoHooks(hookless, HOOK_TABLES)
        yield from self._optimizers()


def _number_name(found: NumberOrigin) -> str:
    if isinstance(found, OptimizerNumber):
        return found.entry.key if found.item is None else f"{found.entry.key}{found.item}"
    if isinstance(found, Found):
        return found.label
    return "is_first_step" if isinstance(found, IsFirstStep) else "seed"


def _with_unique_names(inputs: Sequence[Input]) -> list[Input]:
    counts: collections.Counter[str] = collections.Counter()
    renamed = []
    for entry in inputs:
        name = re.sub(r"[^\w.]+", ".", entry.name).strip(".") or "tensor"
        counts[name] += 1
        renamed.append(
            Input(entry.value, entry.role, name + f"_{counts[name]}" * (counts[name] > 1))
        )
    return renamed
