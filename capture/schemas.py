"""What an ATen op's schema says about it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from . import internals
from .internals import Op

aten = torch.ops.aten
# These return views, but their schemas hide that to spare autograd the bookkeeping.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_SYMBOLIC_TYPES = ("number", "Tensor")


class Parameter(NamedTuple):
    name: str
    default: Any
    written: bool
    is_out: bool
    takes_symbolic: bool


class Signature(NamedTuple):
    parameters: tuple[Parameter, ...]
    is_view: bool
    mutates: bool
    has_out: bool
    changes_geometry: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Every argument in the schema's order, with defaults filled in."""
        rest = self.parameters[len(args) :]
        return [*args, *[kwargs.get(parameter.name, parameter.default) for parameter in rest]]


@functools.cache
def signature(op: Op) -> Signature:
    parameters = tuple(
        Parameter(
            argument.name,
            argument.default_value if argument.has_default_value() else None,
            argument.alias_info is not None and argument.alias_info.is_write,
            argument.is_out,
            any(name in str(argument.type) for name in _SYMBOLIC_TYPES),
        )
        for argument in internals.schema(op).arguments
    )
    mutates = any(parameter.written for parameter in parameters)
    return Signature(
        parameters,
        is_view=(op.is_view and not mutates) or op.overloadpacket in _UNDECLARED_VIEWS,
        mutates=mutates,
        has_out=any(parameter.is_out for parameter in parameters),
        changes_geometry=torch.Tag.inplace_view in op.tags,
    )


def _input_types(op: Op) -> list[str]:
    return [str(x.type) for x in internals.schema(op).arguments if not x.is_out]


def sibling(op: Op, name: str) -> Op | None:
    """The pure overload of `name` that takes the arguments of `op`, apart from any `out`."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    wanted = _input_types(op)
    pure = [other for other in overloads if not signature(other).mutates]
    exact = [other for other in pure if _input_types(other) == wanted]
    # A factory's `out=` form lacks options such as `dtype`, which it takes from `out`.
    longer = [other for other in pure if _input_types(other)[: len(wanted)] == wanted]
    return next(iter(exact + (longer if signature(op).has_out else [])), None)


@functools.cache
def functional_form(op: Op) -> Op | None:
    """The op that returns what this in-place or `out=` op stores."""
    name = op.overloadpacket.__name__
    if signature(op).has_out:
        return sibling(op, name)
    if name.startswith("__i"):
        return sibling(op, f"__{name[3:]}")
    only_self = [x.written for x in signature(op).parameters[1:]].count(True) == 0
    return sibling(op, name[:-1]) if name.endswith("_") and only_self else None
