"""Opens the user's containers, and flattens a call into its tensors and its structure."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import pathlib
import types
import weakref
from collections.abc import Callable
from collections.abc import Container as Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...ir.errors import CaptureError
from ...ir.program.guards import PLAIN_TYPES
from ...ir.program.origins import LeavesAndObjects, builtin_base
from ...ir.program.signature import Structure
from ...ir.program.trees import (
    ArrayArgument,
    Constant,
    Container,
    Identical,
    ObjectAt,
    Spelled,
    TensorArgument,
    TensorAt,
    Tree,
)
from .. import internals
from ..context import StandIn, outside_scope
from ..frames import user_source
from .slots import attributes, contents

_BY_VALUE = (
    *(type(None), int, str, bytes, range, slice, frozenset, enum.Enum, pathlib.PurePath),
    *(torch.dtype, torch.device, torch.Size, torch.memory_format, types.MethodType),
)
_RECORDS = (types.SimpleNamespace, collections.UserDict)
_BY_IDENTITY = (nn.Module, nn.Parameter, torch.optim.Optimizer, type, types.ModuleType, enum.Enum)
_WRAPPERS = (types.MethodType, functools.partial, weakref.ref)
LARGEST_EXACT_INT = 2**53


def is_number(value: Any) -> bool:
    """Whether it could be an input of the graph, and be computed with there as Python would."""
    cls = type(value)
    return abs(value) < LARGEST_EXACT_INT if cls is int else cls is float or cls is np.float64


def can_be_loose(value: Any) -> bool:
    """Whether another object of its class would do as well, if the step read the same from it."""
    cls = type(value)
    if (
        cls in PLAIN_TYPES
        or cls is frozenset
        or issubclass(cls, _BY_IDENTITY)
        or internals.is_wrapper(cls)
    ):
        return False
    if cls is types.FunctionType:
        return "<" in value.__qualname__  # A lambda or a nested function is made again and again.
    is_native_function = callable(value) and not isinstance(
        cls.__call__, types.FunctionType | property
    )
    return not is_native_function or issubclass(cls, _WRAPPERS)


def split(value: Any) -> Container | None:
    """Opens a tuple, a list, a dict, a record or a pytree node. Its children are still values."""
    cls = type(value)
    if cls is tuple or cls is list:
        return Container(cls, value, cls)
    if cls is dict:
        keys = tuple(value)
        return Container(keys, [*value.values()], lambda items: dict(zip(keys, items, strict=True)))
    if cls is not torch.Size and (node := internals.tree_node(value)) is not None:
        children, context = node.flatten_fn(value)
        return Container((cls, context), children, lambda items: node.unflatten_fn(items, context))
    is_record = dataclasses.is_dataclass(cls) or isinstance(value, _RECORDS) or _is_batch(value)
    return split_object(value) if is_record and not isinstance(value, nn.Module) else None


def _is_batch(value: Any) -> bool:
    """Whether it is a plain object of data, of which each call is likely to bring a new one."""
    cls = type(value)
    if cls.__new__ is not object.__new__ or hasattr(cls, "__slots__") or callable(value):
        return False
    held = getattr(value, "__dict__", {}).values()
    tensors = [x for x in held if not isinstance(x, (*_BY_VALUE, float))]
    return bool(tensors) and all(type(x) is Tensor or isinstance(x, StandIn) for x in tensors)


def split_object(value: Any) -> Container:
    """Opens any object by its attributes, and by its items if it is a dict, a list or a set."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = tuple(dict.fromkeys([*(x.name for x in fields), *attributes(value)]))
    children = [getattr(value, name, None) for name in names]
    base = builtin_base(value) if isinstance(value, dict | list | set) else None
    if base is not None:
        stored = contents(value)
        children.append(stored if isinstance(value, dict) else [*stored.values()])
    cls = type(value)
    native: Any = (
        types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else base or object
    )

    def rebuild(items: list[Any]) -> Any:
        fresh = native.__new__(cls)
        for name, item in zip(names, items, strict=False):
            object.__setattr__(fresh, name, item)
        if base in (list, set):
            native.__init__(fresh, items[-1])
        elif base is not None:
            for key, item in items[-1].items():
                base.__setitem__(fresh, key, item)
        return fresh

    return Container((cls, names), children, rebuild)


class Flattened:
    """The tensors of a call, and `structure`: everything else that its graph may depend on."""

    __slots__ = ("_positions", "containers", "found", "objects", "strides", "structure", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.strides: list[tuple[int, ...]] = []
        self.containers: list[Any] = []
        self.objects: list[Any] = []
        """The arguments that are compared by identity."""
        self.found: list[Any] = []
        """The numbers and the objects of which only the type is compared."""
        self._positions: Any = {}
        """Each tensor's position, by its id. `of_tensors` leaves it None, to save the time."""
        describe = self.describe
        self.structure: Structure = (
            [*map(describe, args)],
            [(name, describe(x)) for name, x in kwargs.items()] if kwargs else [],
        )

    @staticmethod
    def of_tensors(tensors: list[Tensor], structure: Any, strides: list[Any]) -> Flattened:
        """A call whose arguments are these distinct tensors. Only a `fork` has positions."""
        call = _new(Flattened)
        call.tensors, call.structure, call.strides = tensors, structure, strides
        call.containers = call.objects = call.found = _NOTHING
        call._positions = None
        return call

    def describe(self, value: Any) -> Tree:
        """Its tree in a signature. Adds the tensors and containers in it to those of the call."""
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position < len(self.tensors):
                return TensorAt(position)
            extras = None
            if (
                type(value) is not Tensor
                or value.layout is not _STRIDED
                or value.is_conj()
                or value.is_neg()
                or value.__dict__
            ):
                require_plain(value)
                extras = _extras(value)
            self.tensors.append(value)
            self.strides.append(value.stride())
            autograd = value.requires_grad and (value.is_leaf, internals.has_hooks(value))
            fields = position, value.shape, value.dtype, value.device, autograd, extras
            return _node(TensorArgument, fields)
        if isinstance(value, _BY_VALUE):
            return _node(Constant, (type(value), value))
        if isinstance(value, float | complex | np.generic):
            return Spelled(type(value), repr(value))
        if isinstance(value, np.ndarray):
            return ArrayArgument(value.tobytes(), value.dtype, value.shape)
        if isinstance(value, set):
            return Constant(set, frozenset(value))
        if (branch := split(value)) is not None:
            self.containers.append(value)
            return _node(Container, (branch.kind, [*map(self.describe, branch.children)], list))
        self.objects.append(value)
        return Identical(value)

    def find(self, value: Any) -> Tree:
        """Like `describe`, but assumes only the type, and which of these are the same object."""
        position, cls = len(self.found), type(value)
        if cls in PLAIN_TYPES:
            if not is_number(value):
                return Constant.of(value)
        elif (position := self._positions.setdefault(-id(value), position)) < len(self.found):
            return _node(ObjectAt, (position, cls))
        self.found.append(value)
        return _node(ObjectAt, (position, cls))

    def position(self, tensor: Tensor) -> int:
        return self._positions[id(tensor)]

    def fork(self) -> Flattened:
        """A copy that `describe` can add to, since the next variant may need the original."""
        leaves = LeavesAndObjects(self.tensors)
        other = Flattened.of_tensors(leaves, self.structure, [*self.strides])
        other.containers, other.objects = [*self.containers], [*self.objects]
        other.found = leaves.objects = [*self.found]
        positions = self._positions or {id(x): i for i, x in enumerate(self.tensors)}
        other._positions = dict(positions)
        return other


class LooselyFlattened(Flattened):
    """Numbers the parts of the arguments that are no tensors, and `find`s those in `loose`."""

    __slots__ = ("_loose", "parts")

    def __init__(self, args: Any, kwargs: dict[str, Any], loose: Collection[int]) -> None:
        self.parts: list[Any] = []
        self._loose = loose
        super().__init__(args, kwargs)

    def describe(self, value: Any) -> Tree:
        if not isinstance(value, Tensor):
            self.parts.append(value)
            if len(self.parts) - 1 in self._loose and (is_number(value) or can_be_loose(value)):
                return self.find(value)
        return super().describe(value)


_NOTHING: Any = ()
_CLASS = "__class__"
_STRIDED, _new = torch.strided, object.__new__
_node = tuple.__new__  # Twice as fast as a NamedTuple's own constructor, which is Python code.


def require_plain(tensor: Tensor) -> None:
    if isinstance(tensor, StandIn):
        raise outside_scope(tensor.made_at)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        problem = "only dense tensors with memory can be captured. Convert this one first"
    elif type(tensor).__module__.startswith("torch.distributed.tensor"):
        problem = (
            "a DTensor, such as a parameter under fully_shard, runs its ops in Python. The layers "
            "that get plain tensors are compiled one by one, so nothing needs to change"
        )
    elif type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        problem = f"{type(tensor).__name__} redefines ops. Pass the plain tensors inside it"
    elif tensor.is_conj() or tensor.is_neg():
        problem = "this tensor is a lazy conjugate. Call .resolve_conj().resolve_neg() on it first"
    else:
        return
    raise CaptureError(f"{problem}.", user_source())


def plain_attributes(tensor: Tensor) -> dict[str, Any]:
    """What Python code has noted on a tensor, and must also find on its stand-in."""
    return {name: x for name, x in vars(tensor).items() if isinstance(x, (*_BY_VALUE, float))}


def _extras(tensor: Tensor) -> dict[str, Any] | None:
    if internals.redefines_functions(type(tensor)):
        raise CaptureError(
            f"{type(tensor).__name__} redefines torch's functions, which capture would bypass. "
            "Pass .as_subclass(torch.Tensor) of it.",
            user_source(),
        )
    others = dict.fromkeys(vars(tensor), ...)
    return {
        **others,
        **plain_attributes(tensor),
        **({} if type(tensor) is Tensor else {_CLASS: type(tensor)}),
    } or None


def map_leaves(
    value: Any, change: Callable[[Any], Any], containers: list[Any] | None = None
) -> Any:
    """Rebuilds `value` with changed leaves. Lists the new containers in the order of `describe`."""
    branch = None if isinstance(value, (Tensor, *_BY_VALUE)) else split(value)
    if branch is None:
        return change(value)
    containers = [] if containers is None else containers
    position = len(containers)
    containers.append(None)
    rebuilt = branch.rebuild([map_leaves(x, change, containers) for x in branch.children])
    containers[position] = rebuilt
    return rebuilt
