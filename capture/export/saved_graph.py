"""A capture's graph on new inputs: contiguous arguments, and state and numbers found by name."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ...ir import ops
from ...ir.errors import ArtifactError
from ...ir.graph import Graph, Input, Role
from ...ir.ops import strided
from ...ir.ops.strided import Geometry
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.program import origins
from ...ir.program.effects import Store, WriteBack
from ...ir.program.file_form.contents import SEED
from ...ir.program.guards import MismatchError
from ...ir.program.origins import Entry
from ...ir.program.program import Program
from ...ir.program.signature import difference
from ...ir.program.tensors import TensorInput
from ...ir.program.trees import ObjectAt, TensorAt
from ...ir.sizes import is_symbolic
from ...ir.types import FLOAT64, INT64, DType, Shape
from ...ir.value import Value, ancestors
from ..binding.guards import require_metadata
from ..binding.optimizers import optimizer_guards
from ..binding.trees import Flattened
from ..dtypes import ir_dtype, torch_dtype
from .named_state import NamedState, SavedTensor


def first_call_differs(what: str) -> ArtifactError:
    return ArtifactError(
        f"the step changes {what}, so its second call would differ from the one that was traced. "
        "Run one step first, and then trace it."
    )


def entry_key(entry: Entry, item: int | None) -> Hashable:
    return id(entry.optimizer), entry, item


def current_leaves(program: Program) -> Any:
    """What a call made now would look up, with None for each of its arguments."""
    call = Flattened.of_tensors([None for _ in program.signature.tensor_arguments()], None, [])  # type: ignore[misc]
    call = call.fork()
    for slot, expected in program.signature.rebound:
        describe = call.find if type(expected) is ObjectAt else call.describe
        if type(found := describe(slot.fetch(call.tensors))) is not type(expected):
            raise MismatchError(difference(slot.label, expected, found))
    return call.tensors


class SavedGraph:
    def __init__(self, program: Program, state: NamedState, arguments: list[Input]) -> None:
        self.program, self.state, self._arguments = program, state, arguments
        self.leaves = current_leaves(program)
        self._inputs: dict[str, Input] = {}
        self._replacements: dict[Value, Value] = {}
        self._outputs: list[Value] = []
        self._updates: dict[Value, Value] = {}
        self.write_backs: list[WriteBack] = []
        self.final: dict[int, Value] = {}
        """What each of the program's tensors holds after the call, by its index."""
        self.saved: dict[int, SavedTensor] = {}
        """The program's tensors that have become named state, by their index."""
        self._stored = {effect.target for effect in program.effects if isinstance(effect, Store)}
        graph, inputs = program.conditions
        self._in_conditions = {
            x: entry.value for x, entry in zip(inputs, graph.inputs, strict=True)
        }
        self._tensor_inputs()
        self._number_inputs()

    def graph(self) -> Graph:
        whole = self._rewired(self._outputs, self._updates, self.program.graph)
        return self._with_needed_inputs(whole, self._arguments)

    def conditions(self) -> Graph:
        return self._with_needed_inputs(self._rewired([], {}, self.program.conditions.graph), [])

    def _rewired(self, outputs: list[Value], updates: dict[Value, Value], old: Graph) -> Graph:
        graph = Graph([*self._arguments, *self._inputs.values()], outputs, updates, old.checks)
        return rewrite(graph, Rules(), self._replacements)

    def _with_needed_inputs(self, graph: Graph, arguments: Sequence[Input]) -> Graph:
        needed = {*ancestors(graph.roots), *graph.updates}
        named = [entry for entry in self._inputs.values() if entry.value in needed]
        return Graph([*arguments, *named], graph.outputs, graph.updates, graph.checks)

    def _input(self, name: str, role: Role, dtype: DType, shape: Shape = ()) -> Value:
        if name not in self._inputs:
            self._inputs[name] = Input(ops.placeholder(dtype, shape), role, name)
        return self._inputs[name].value

    def _read(self, saved: SavedTensor) -> Value:
        return ops.from_order(self._input(saved.name, Role.STATE, *saved.type), saved.order)

    def write(self, saved: SavedTensor, value: Value) -> None:
        if value.type != (saved.type.dtype, tuple(saved.tensor.shape)):
            raise first_call_differs(f"the shape or the type of {saved.name}")
        state = self._input(saved.name, Role.STATE, *saved.type)
        self._updates[state] = ops.in_order(value, saved.order)

    def output(self, value: Value) -> int:
        self._outputs.append(value)
        return len(self._outputs) - 1

    def _argument_of(self, origin: origins.Origin) -> int | None:
        is_argument = isinstance(origin, origins.Leaf) and origin.index < len(self._arguments)
        return origin.index if is_argument else None  # type: ignore[union-attr]

    def _tensor_inputs(self) -> None:
        program, graph = self.program, self.program.graph
        declared = iter(x.value for x in graph.inputs if x.role is not Role.NUMBER)
        written_back = {index: graph.outputs[output] for index, output in program.write_backs}
        for index, tensor in enumerate(program.tensors):
            old = next(declared) if tensor.in_graph else None
            new = written_back.get(index, None if old is None else graph.updates.get(old))
            if tensor.fresh:  # No one can see a saved program's gradients.
                continue
            self.final[index] = value = self._contents(index, tensor)
            for placeholder in (old, self._in_conditions.get(tensor.origin)):
                if placeholder is not None:
                    self._replacements[placeholder] = ops.in_order(value, tensor.order)
            if new is None:
                continue
            self.final[index] = new = ops.from_order(new, tensor.order)
            if (argument := self._argument_of(tensor.origin)) is not None:
                self.write_backs.append(WriteBack(argument, self.output(new)))
            elif index in self.saved:
                self.write(self.saved[index], new)

    def assign_data(self, origin: origins.Origin, new: TensorAt) -> None:
        """Nothing else can hold a saved tensor's old memory, so the new contents go there."""
        index = next(i for i, x in enumerate(self.program.tensors) if x.origin is origin)
        if (argument := self._argument_of(origin)) is not None:
            self.write_backs.append(WriteBack(argument, self.output(self.value(new))))
        elif index in self.saved:
            self.write(self.saved[index], self.value(new))

    def _contents(self, index: int, tensor: TensorInput) -> Value:
        """What the tensor holds before the call, with its axes as the user sees them."""
        origin, dtype, key = tensor.origin, ir_dtype(tensor.metadata.dtype), None
        if (argument := self._argument_of(origin)) is not None:
            return self._arguments[argument].value
        if isinstance(origin, origins.GradOf) and tensor.per_call:
            return ops.full(tensor.metadata.shape, 0, dtype)
        if isinstance(origin, origins.OptimizerTensor) and origin.entry.section == "group":
            if tensor.written or origin.entry in self._stored:
                self.state.note_written(origin.entry)
            elif all(size == 1 for size in tensor.metadata.shape):
                name = self.state.hyperparameter(origin.entry, origin.item)
                number = ops.cast(self._input(name, Role.NUMBER, FLOAT64), dtype)
                return ops.reshape(number, tensor.metadata.shape)
        real = origin.fetch(self.leaves)
        if isinstance(origin, origins.GradOf) and real is None:
            owner = origin.owner.fetch(self.leaves)
            real, key = torch.zeros_like(owner, requires_grad=False), ("grad", id(owner))
        assumed = tensor.metadata._replace(requires_grad=None, strides=None)
        require_metadata(real, assumed, tensor.name)
        self.saved[index] = saved = self.state.add(real, tensor.name, key)
        return self._read(saved)

    def _number_inputs(self) -> None:
        declared = iter(self.program.graph.inputs_of(Role.NUMBER))
        for origin in self.program.numbers:
            number = self._number(origin)
            for placeholder in (next(declared, None), self._in_conditions.get(origin)):
                if placeholder is not None:
                    self._replacements[placeholder] = number

    def _number(self, origin: origins.NumberOrigin) -> Value:
        if isinstance(origin, origins.Seed):
            return self._input(SEED, Role.NUMBER, INT64)
        if isinstance(origin, origins.IsFirstStep):
            guards = optimizer_guards(self.program)
            now = next(x.is_first_step for x in guards if x.optimizer is origin.optimizer)
            key = "is_first_step", id(origin.optimizer)
            saved = self._scalar(key, key[0], now, INT64)
            self.write(saved, ops.constant(0, INT64))
            return self._read(saved)
        assert isinstance(origin, origins.OptimizerNumber)
        entry, item = origin.entry, origin.item
        if entry.section == "group" and entry not in self._stored:
            name = self.state.hyperparameter(entry, item)
            return self._input(name, Role.NUMBER, origin.dtype)
        self.state.note_written(entry)
        name, value = f"optimizer.{entry.key}", origin.fetch(())
        return self._read(self._scalar(entry_key(entry, item), name, value, origin.dtype))

    def _scalar(self, key: Hashable, name: str, value: float, dtype: DType) -> SavedTensor:
        tensor = torch.tensor(value, dtype=torch_dtype(dtype), device="cpu")
        return self.state.add(tensor, name, key)

    def value(self, tensor: TensorAt) -> Value:
        """The contents of a tensor that a live call would build from a recipe."""
        recipe = self.program.recipes[tensor.position]
        if isinstance(recipe.base, int):
            value = self.program.graph.outputs[recipe.base]
        else:
            value = self._memory_of(recipe.base, recipe.view is not None)
        if recipe.view is None:
            return value
        dtype = ir_dtype(recipe.dtype)
        if dtype.itemsize != value.dtype.itemsize:
            raise ArtifactError(
                f"the step returns a {dtype} view of {value.dtype} memory that it also keeps. "
                "Return a .clone() of the view."
            )
        value = strided.read(value, recipe.view)
        value = value if dtype == value.dtype else ops.bitcast(value, dtype)
        return ops.conj(value) if recipe.conj else value

    def _memory_of(self, origin: origins.Origin, in_memory_order: bool) -> Value:
        """What an input holds after the call."""
        argument = self._argument_of(origin)
        index, tensor = next(
            (i, x)
            for i, x in enumerate(self.program.tensors)
            if x.origin is origin
            or (argument is not None and self._argument_of(x.origin) == argument)
        )
        value, strides = self.final[index], tensor.metadata.strides
        if not in_memory_order:
            return value
        is_known = strides is not None and not is_symbolic(value.shape)
        view = Geometry(value.shape, strides or ()) if is_known else None
        if view is None or view.is_dense():
            return ops.in_order(value, tensor.order)
        return strided.write(ops.full((view.span,), 0, value.dtype), view, value)
