"""Nested arguments and results."""

from __future__ import annotations

import collections
import dataclasses
import enum
import pathlib
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...ir.errors import CaptureError
from .. import internals
from ..context import StandIn, outside_scope
from ..frames import user_source
from .slots import MISSING, MismatchError

_BY_VALUE = (
    *(type(None), int, str, bytes, range, slice, frozenset, enum.Enum, pathlib.PurePath),
    *(torch.dtype, torch.device, torch.Size, torch.memory_format, types.MethodType),
)
_KINDS = {"tensor": "a tensor", "array": "a NumPy array", "container": "a container"}
_RECORDS = (types.SimpleNamespace, collections.UserDict)


class Branch(NamedTuple):
    kind: Any
    """Equal for two containers exactly when they differ at most in their children."""
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]


def split(value: Any) -> Branch | None:
    """Opens a container. Tuples, lists, dicts, dataclasses and torch's pytree nodes are ones."""
    cls = type(value)
    if cls is tuple or cls is list:
        return Branch(cls, value, cls)
    if cls is dict:
        keys = tuple(value)
        return Branch(keys, list(value.values()), lambda items: dict(zip(keys, items, strict=True)))
    if cls is not torch.Size and (node := internals.tree_node(value)) is not None:
        children, context = node.flatten_fn(value)
        return Branch((cls, context), children, lambda items: node.unflatten_fn(items, context))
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


def split_object(value: Any) -> Branch:
    """Opens any object by its attributes, and by its items if it is a dict or a list."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = tuple(dict.fromkeys([*(x.name for x in fields), *getattr(value, "__dict__", ())]))
    children = [getattr(value, name, None) for name in names]
    base = next((base for base in (dict, list) if isinstance(value, base)), None)
    if base is not None:
        children.append(base(value))
    cls = type(value)
    native: Any = (
        types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else base or object
    )

    def rebuild(items: list[Any]) -> Any:
        fresh = native.__new__(cls)
        for name, item in zip(names, items, strict=False):
            object.__setattr__(fresh, name, item)
        if base is not None:
            base.__init__(fresh, items[-1])
        return fresh

    return Branch((cls, names), children, rebuild)


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value

    def __repr__(self) -> str:
        if self.value is MISSING:
            return "nothing"
        return f"the {type(self.value).__name__} at {id(self.value):#x}"


class Flattened:
    """The tensors of a call, and `structure`: everything else that its graph may depend on."""

    __slots__ = ("_positions", "containers", "objects", "strides", "structure", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.strides: list[tuple[int, ...]] = []
        self.containers: list[Any] = []
        self.objects: list[Any] = []
        """The arguments that are compared by identity."""
        self._positions: Any = {}
        """By a tensor's id. None until it is needed, after `of_tensors`."""
        describe = self.describe
        self.structure = (
            [*map(describe, args)],
            [(name, describe(x)) for name, x in kwargs.items()] if kwargs else [],
        )

    @staticmethod
    def of_tensors(tensors: list[Tensor], structure: Any, strides: list[Any]) -> Flattened:
        """For arguments that are just these distinct tensors. Only a fork can be added to."""
        call = _new(Flattened)
        call.tensors, call.structure, call.strides = tensors, structure, strides
        call.containers, call.objects, call._positions = [], [], None
        return call

    def describe(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position < len(self.tensors):
                return "alias", position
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
            return "tensor", value.shape, value.dtype, value.device, autograd, extras
        if isinstance(value, _BY_VALUE):
            return "value", type(value), value
        if isinstance(value, float | complex | np.generic):
            return "value", type(value), _Spelled(repr(value))  # Tells -0.0 from 0.0; NaN is NaN.
        if isinstance(value, np.ndarray):
            return "array", value.dtype, value.shape, value.tobytes()
        if isinstance(value, set):
            return "value", set, frozenset(value)
        if (branch := split(value)) is not None:
            self.containers.append(value)
            return "container", branch.kind, [*map(self.describe, branch.children)]
        self.objects.append(value)
        return "value", type(value), _Identity(value)

    def position(self, tensor: Tensor) -> int:
        return (self._positions or self._listed_positions())[id(tensor)]

    def _listed_positions(self) -> dict[int, int]:
        return {id(tensor): position for position, tensor in enumerate(self.tensors)}

    def fork(self) -> Flattened:
        """A copy to which more can be added."""
        other = Flattened.of_tensors([*self.tensors], self.structure, [*self.strides])
        other.containers, other.objects = [*self.containers], [*self.objects]
        other._positions = self._listed_positions()
        return other


class _Spelled(str):
    __repr__ = str.__str__


_STRIDED, _new = torch.strided, object.__new__


def require_plain(tensor: Tensor) -> None:
    if isinstance(tensor, StandIn):
        raise outside_scope(tensor.made_at)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        problem = "only dense tensors with memory can be captured. Convert this one first"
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
    return plain_attributes(tensor) or None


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


def difference(label: str, old: tuple[Any, ...], new: tuple[Any, ...]) -> str | None:
    """Names the first difference between two results of `describe`."""
    if old == new:
        return None
    if "alias" in (old[0], new[0]):
        return f"{label} is now {'' if new[0] == 'alias' else 'not '}the same tensor as another"
    if old[0] == new[0] == "tensor":
        for name, a, b in zip(("shape", "dtype", "device"), old[1:], new[1:], strict=False):
            if a != b:
                a, b = (tuple(x) if name == "shape" else x for x in (a, b))
                return f"the {name} of {label} changed from {a} to {b}"
        if old[4] == new[4]:
            return f"the class or the attributes of {label} changed"
        return f"requires_grad, the history or the hooks of {label} changed"
    if old[0] == new[0] == "container":
        if old[1] != new[1] or len(old[2]) != len(new[2]):
            return f"the type, keys or length of {label} changed"
        pairs = enumerate(zip(old[2], new[2], strict=True))
        return next(filter(None, (difference(f"{label}[{i}]", *pair) for i, pair in pairs)))
    a, b = (repr(x[2]) if x[0] == "value" else _KINDS[x[0]] for x in (old, new))
    return f"{label} changed" if old[0] == new[0] == "array" else f"{label} changed from {a} to {b}"


class ArgumentMismatchError(MismatchError):
    """Takes the old and the new structure. Worded only if asked, as most lead to another graph."""

    def __str__(self) -> str:
        return argument_difference(*self.args)


def argument_difference(old: Any, new: Any) -> str:
    (old_args, old_kwargs), (new_args, new_kwargs) = old, new
    if len(old_args) != len(new_args):
        return f"the number of arguments changed from {len(old_args)} to {len(new_args)}"
    old_names, new_names = ([name for name, _ in kwargs] for kwargs in (old_kwargs, new_kwargs))
    if old_names != new_names:
        return f"the keyword arguments changed from {old_names} to {new_names}"
    pairs = zip(
        [*enumerate(old_args), *old_kwargs], [*enumerate(new_args), *new_kwargs], strict=True
    )
    return next(filter(None, (difference(f"argument {key!r}", a, b) for (key, a), (_, b) in pairs)))
