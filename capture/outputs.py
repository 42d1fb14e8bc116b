"""Works out how a call rebuilds the step's results from the graph's outputs."""

from __future__ import annotations

import collections
import copy
import dis
import enum
import functools
import types
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ..ir.errors import CaptureError, PythonWriteError
from ..ir.ops import strided
from ..ir.program.guards import is_plain
from ..ir.program.origins import MISSING, Leaf, is_a
from ..ir.program.tensors import TensorRecipe
from ..ir.program.trees import Constant, Container, Copy, NumberAt, TensorAt, Tree
from ..ir.value import Value
from .binding.trees import split, split_object
from .frames import user_source
from .patches.kernels.indexed_views import IndexedView
from .scalars.numbers import number_of, own_number
from .tensors.captured import CapturedTensor
from .tensors.cells import Cell
from .tensors.memory import TensorMemory
from .tracing.calls import RANDOM_GENERATORS
from .tracing.held import is_captured, reachable
from .tracing.natives import native_base
from .tracking.python_state import PythonState
from .tracking.trackers import Trackers


def _can_be_rebuilt(value: Any) -> bool:
    """Whether its attributes and its items are all there is to it."""
    base = native_base(type(value))
    is_singleton = isinstance(value, enum.Enum) or type(value) is object
    return base in _OPEN_CLASSES and not is_singleton


_OPEN_CLASSES = (object, dict, list, set, collections.OrderedDict, types.SimpleNamespace)
_GENERATORS = (*RANDOM_GENERATORS, torch.Generator)
_KEEPING_STATE = (types.FunctionType, types.MethodType, types.BuiltinMethodType, *_GENERATORS)
_MUTABLE = (list, dict, set, collections.deque, bytearray, np.ndarray, *_GENERATORS)


def _can_change(value: Any) -> bool:
    """Whether using it can change it, so that each call of the step has to make its own."""
    if not is_a(value, types.FunctionType):
        return is_a(value, _MUTABLE)
    code = value.__code__
    stores = (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_DEREF")
    return not set(code.co_freevars).isdisjoint(stores)


class Outputs:
    def __init__(
        self,
        memory: TensorMemory,
        trackers: Trackers,
        python: PythonState,
        stand_ins: dict[int, Leaf],
    ) -> None:
        self._python = python
        self._memory, self._trackers, self._stand_ins = memory, trackers, stand_ins
        self.values: list[Value] = []
        self.views_arguments = False
        self.purpose = "returns its result inside an object"
        """What the step does with the value whose tree is being made, for error messages."""
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._open: set[int] = set()
        self._made: dict[int, tuple[Any, Tree]] = {}
        """By id, the step's own objects. One that is met twice is built once."""

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._tensors.values()]

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def tree(self, value: Any) -> Tree:
        """How a call builds `value`. A captured value left in it would keep the capture alive."""
        if isinstance(value, Tensor):
            self._memory.place(value)  # A real tensor that is only passed on is an input too.
            index, _ = self._tensors.setdefault(id(value), (len(self._tensors), value))
            return TensorAt(index)
        if number_of(value) is not None:
            number = own_number(value, self._memory.recorder)
            return NumberAt(self.add(number.value), number.python_type if number.is_numpy else None)
        if isinstance(value, torch.Size) and any(map(number_of, value)):
            return Container(tuple, [*map(self.tree, value)], torch.Size)
        if is_plain(value) or value is MISSING:
            return Constant.of(value)
        if (outer := self._python.tree_of(value)) is not None:
            return outer
        if id(value) in self._open:
            raise CaptureError(
                f"the step's result, a {type(value).__name__}, contains itself. "
                "Return its tensors in a tuple or a dict.",
                user_source(),
            )
        if id(value) not in self._made:
            self._open.add(id(value))
            self._made[id(value)] = value, self._own_object(value)
            self._open.remove(id(value))
        return self._made[id(value)][1]

    def kept_in(self, label: str, value: Any) -> Tree:
        self.purpose = f"keeps a value for its next call inside {label}"
        return self.tree(value)

    def _own_object(self, value: Any) -> Tree:
        state = self._trackers.python
        held = [x for x in reachable(value, state.known) if x is not value]
        differs = any(is_captured(x) or self._python.is_loose(x) for x in held)
        branch = split(value)
        if branch is None and _can_be_rebuilt(value) and (differs or not state.is_for_graph):
            branch = split_object(value)
        keys = dict.keys(value) if isinstance(value, dict) else ()
        if branch is not None and not any(map(is_captured, keys)):
            return branch._replace(children=[*map(self.tree, branch.children)])
        is_iterator = hasattr(type(value), "__next__") and not state.is_for_graph
        own = [x for x in (value, *held) if id(x) not in state.known]
        has_own_state = is_a(value, _KEEPING_STATE) and any(map(_can_change, own))
        if differs or is_iterator or (has_own_state and not state.is_for_graph):
            raise PythonWriteError(
                f"the step {self.purpose}, a {type(value).__name__}, which later calls could not "
                "build again. Keep its tensors in an attribute, a list or a dict.",
                user_source(),
            )
        is_mutable = isinstance(value, np.ndarray | bytearray | set | collections.deque)
        return Copy(copy.copy(value)) if is_mutable else Constant.of(value)

    def recipes(self) -> list[TensorRecipe]:
        """One for each tensor that a tree refers to. Call it once, after the last `tree`."""
        tensors = self.tensors
        sharing = collections.Counter(self._memory.place(tensor).cell for tensor in tensors)
        wholes: dict[Cell, int] = {}
        recipes = [self._recipe(tensor, sharing, wholes) for tensor in tensors]
        externals = self._memory.externals.all
        wanting = tuple(x.origin for x in externals if x.real is not None and x.real.requires_grad)
        return [replace(x, wanting=wanting) if x.autograd == "refuses" else x for x in recipes]

    def _recipe(
        self, tensor: Tensor, sharing: collections.Counter[Cell], wholes: dict[Cell, int]
    ) -> TensorRecipe:
        memory = self._memory
        if not isinstance(tensor, CapturedTensor):
            return TensorRecipe(memory.external(tensor).origin, autograd="base's")
        if id(tensor) in self._stand_ins:
            return TensorRecipe(self._stand_ins[id(tensor)], autograd="base's")
        cell, view, dtype, _ = memory.place(tensor)
        if isinstance(cell, IndexedView) and memory.recorder.host_values.left_to_graph:
            raise CaptureError("a view at a counter's position would leave the step as a copy.")
        autograd: Literal["none", "leaf", "refuses", "base's"] = "none"
        if self._trackers.gradients.awaits_backward(tensor):
            autograd = "leaf" if tensor.is_leaf else "refuses"
        external = cell.external
        if external and external.place is external.home and external.view == external.home.view:
            self.views_arguments |= isinstance(external.origin, Leaf)
            start = external.view.offset * external.home.dtype.itemsize // dtype.itemsize
            view = view._replace(offset=view.offset - start)
            autograd = "base's" if autograd == "refuses" and not external.written else autograd
            return TensorRecipe(external.origin, view, tensor.dtype, tensor.is_conj(), autograd)
        output = functools.partial(TensorRecipe, autograd=autograd, device=tensor.device)
        if external is None and sharing[cell] > 1 and not tensor.is_neg():
            if cell not in wholes:
                wholes[cell] = self.add(cell.contents)
            return output(wholes[cell], view, tensor.dtype, tensor.is_conj())
        value = memory.read(tensor)
        if view.memory_order() is None:
            return output(self.add(value))
        position = self.add(strided.in_memory_order(value, view))
        return output(position, view._replace(offset=0), tensor.dtype)
