"""A capture's graph on new inputs: contiguous arguments, and state and numbers found by name."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import ArtifactError
from ...ir.graph import Graph, Input, Role
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.program.file_form.contents import SEED
from ...ir.sizes import is_symbolic
from ...ir.types import FLOAT64, INT64, DType, Shape
from ...ir.value import Value, ancestors
from .. import geometry
from ..binding import origins
from ..binding.captured import CapturedGraph, TensorInput
from ..binding.optimizers import Entry
from ..binding.results import TensorRecipe
from ..binding.trees import Flattened
from ..dtypes import ir_dtype, torch_dtype
from ..geometry import Geometry
from .holdings import Held, Holdings


def _permuted(value: Value, order: Shape | None) -> Value:
    return value if order is None else ops.transpose(value, order)


def _unpermuted(value: Value, order: Shape | None) -> Value:
    return value if order is None else ops.transpose(value, ops.inverse_order(order))


def first_call_differs(what: str) -> ArtifactError:
    return ArtifactError(
        f"the step changes {what}, so its second call would differ from the one that was traced. "
        "Run one step first, and then trace it."
    )


def entry_key(entry: Entry, item: int | None) -> Hashable:
    return id(entry.optimizer), entry, item


class Wiring:
    def __init__(self, captured: CapturedGraph, holdings: Holdings, arguments: list[Input]) -> None:
        self.captured, self.holdings, self._arguments = captured, holdings, arguments
        held_now = Flattened(tuple(x.slot.get() for x in captured.assumptions.rebound), {})
        self._leaves: list[Any] = [None] * len(arguments) + held_now.tensors
        self._inputs: dict[str, Input] = {}
        self._replacements: dict[Value, Value] = {}
        self._outputs: list[Value] = []
        self._updates: dict[Value, Value] = {}
        self.written: list[tuple[int, int]] = []
        self.final: dict[int, Value] = {}
        """By index, what each of the capture's tensors holds after the call."""
        self.state: dict[int, Held] = {}
        self.stand_ins = [torch.empty(0, device="cpu") for _ in captured.recipes]
        """One for each tensor that a call builds."""
        self.recipes = dict(zip(map(id, self.stand_ins), captured.recipes, strict=True))
        self._written_entries = {e.entry for e in captured.effects if hasattr(e, "entry")}
        self._tensor_inputs()
        self._number_inputs()

    def graph(self) -> Graph:
        whole = self._rewired(self._outputs, self._updates, self.captured.ir)
        return self._with_needed_inputs(whole, self._arguments)

    def conditions(self) -> Graph:
        whole = self._rewired([], {}, self.captured.assumptions.conditions)
        return self._with_needed_inputs(whole, [])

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

    def _read(self, held: Held) -> Value:
        return _unpermuted(self._input(held.name, Role.STATE, *held.type), held.order)

    def write(self, held: Held, value: Value) -> None:
        if value.type != (held.type.dtype, tuple(held.tensor.shape)):
            raise first_call_differs(f"the shape or the type of {held.name}")
        self._updates[self._input(held.name, Role.STATE, *held.type)] = _permuted(value, held.order)

    def output(self, value: Value) -> int:
        self._outputs.append(value)
        return len(self._outputs) - 1

    def _argument_of(self, origin: origins.Origin) -> int | None:
        is_argument = isinstance(origin, origins.Leaf) and origin.index < len(self._arguments)
        return origin.index if is_argument else None  # type: ignore[union-attr]

    def _tensor_inputs(self) -> None:
        captured, graph = self.captured, self.captured.ir
        declared = iter(x.value for x in graph.inputs if x.role is not Role.NUMBER)
        written_back = {index: graph.outputs[output] for index, output in captured.write_backs}
        conditions = captured.assumptions.conditions
        pairs = zip(captured.assumptions.condition_inputs, conditions.inputs, strict=True)
        in_conditions = {id(origin): entry.value for origin, entry in pairs}
        for index, tensor in enumerate(captured.tensors):
            old = next(declared) if tensor.in_graph else None
            new = written_back.get(index, None if old is None else graph.updates.get(old))
            if tensor.fresh:  # No one can see a saved program's gradients.
                continue
            self.final[index] = value = self._contents(index, tensor)
            for placeholder in (old, in_conditions.get(id(tensor.origin))):
                if placeholder is not None:
                    self._replacements[placeholder] = _permuted(value, tensor.order)
            if new is None:
                continue
            self.final[index] = new = _unpermuted(new, tensor.order)
            if (argument := self._argument_of(tensor.origin)) is not None:
                self.written.append((argument, self.output(new)))
            elif index in self.state:
                self.write(self.state[index], new)

    def _contents(self, index: int, tensor: TensorInput) -> Value:
        """What it holds before the call, with its axes in their own order."""
        origin, dtype, key = tensor.origin, ir_dtype(tensor.traits.dtype), None
        if (argument := self._argument_of(origin)) is not None:
            return self._arguments[argument].value
        if isinstance(origin, origins.GradOf) and tensor.per_call:
            return ops.full(tensor.traits.shape, 0, dtype)
        if isinstance(origin, origins.OptimizerTensor) and origin.entry.section == "group":
            if tensor.written or origin.entry in self._written_entries:
                self.holdings.note_written(origin.entry)
            elif all(size == 1 for size in tensor.traits.shape):
                name = self.holdings.hyperparameter(origin.entry, origin.item)
                number = ops.cast(self._input(name, Role.NUMBER, FLOAT64), dtype)
                return ops.reshape(number, tensor.traits.shape)
        real = origin.fetch(self._leaves)
        if isinstance(origin, origins.GradOf) and real is None:
            owner = origin.owner.fetch(())
            real, key = torch.zeros_like(owner, requires_grad=False), ("grad", id(owner))
        tensor.traits._replace(requires_grad=None, strides=None).require(real, tensor.name)
        self.state[index] = held = self.holdings.hold(real, tensor.name, key)
        return self._read(held)

    def _number_inputs(self) -> None:
        captured, conditions = self.captured, self.captured.assumptions.conditions
        pairs = zip(captured.assumptions.condition_inputs, conditions.inputs, strict=True)
        numbered = [(x, entry.value) for x, entry in pairs if isinstance(x, int)]
        for index, old in (*enumerate(captured.ir.inputs_of(Role.NUMBER)), *numbered):
            self._replacements[old] = self._number(captured.numbers[index])

    def _number(self, origin: origins.NumberOrigin) -> Value:
        if isinstance(origin, origins.Seed):
            return self._input(SEED, Role.NUMBER, INT64)
        if isinstance(origin, origins.IsFirstStep):
            key = "is_first_step", id(origin.guard.optimizer)
            held = self._scalar(key, key[0], origin.guard.is_first_step, INT64)
            self.write(held, ops.constant(0, INT64))
            return self._read(held)
        entry, item = origin.entry, origin.item
        if entry.section == "group" and entry not in self._written_entries:
            name = self.holdings.hyperparameter(entry, item)
            return self._input(name, Role.NUMBER, origin.dtype)
        self.holdings.note_written(entry)
        value = entry.container()[entry.key]
        value = value if item is None else value[item]
        name = f"optimizer.{entry.key}"
        return self._read(self._scalar(entry_key(entry, item), name, value, origin.dtype))

    def _scalar(self, key: Hashable, name: str, value: float, dtype: DType) -> Held:
        tensor = torch.tensor(value, dtype=torch_dtype(dtype), device="cpu")
        return self.holdings.hold(tensor, name, key)

    def value(self, stand_in: Tensor) -> Value:
        recipe: TensorRecipe = self.recipes[id(stand_in)]
        if isinstance(recipe.base, int):
            value = self.captured.ir.outputs[recipe.base]
        else:
            value = self._memory_of(recipe.base, recipe.view is not None)
        if recipe.view is None:
            return value
        assert recipe.dtype is not None
        dtype = ir_dtype(recipe.dtype)
        if dtype.itemsize != value.dtype.itemsize:
            raise ArtifactError(
                f"the step returns a {dtype} view of {value.dtype} memory that it also keeps. "
                "Return a .clone() of the view."
            )
        value = geometry.read(value, recipe.view)
        value = value if dtype == value.dtype else ops.bitcast(value, dtype)
        return ops.conj(value) if recipe.conj else value

    def _memory_of(self, origin: origins.Origin, as_it_lies: bool) -> Value:
        """What an input holds after the call."""
        argument = self._argument_of(origin)
        index, tensor = next(
            (i, x)
            for i, x in enumerate(self.captured.tensors)
            if x.origin is origin
            or (argument is not None and self._argument_of(x.origin) == argument)
        )
        value, strides = self.final[index], tensor.traits.strides
        if not as_it_lies:
            return value
        is_known = strides is not None and not is_symbolic(value.shape)
        view = Geometry(value.shape, strides or ()) if is_known else None
        if view is None or view.is_dense():
            return _permuted(value, tensor.order)
        return geometry.write(ops.full((view.span,), 0, value.dtype), view, value)
