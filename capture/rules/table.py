"""How an ATen op gets its meaning. In order of preference:

1. An `equivalent`: a function of tensors, written with other torch ops.
2. A `rule`: a function of IR values.
3. PyTorch's own definition by other ops, or its decomposition. A `prims` op is its ATen form.
4. A `foreign` node, which only a back end that can call PyTorch runs.

Views need none of these, and in-place and `out=` forms follow from the pure op. An equivalent or a
rule may return NotImplemented to pass a call on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from ...ir.types import TensorType, widened
from ...ir.value import Value
from ..context import current
from ..internals import Op, OpPacket
from ..scalars.numbers import SYMBOLIC, own_number
from ..schemas import signature
from ..tensors.memory import current_memory
from .layouts import pointwise_layout
from .operands import promoted, rounded

aten = torch.ops.aten
_SELECTING = (aten.where, aten.masked_fill)
F = TypeVar("F", bound=Callable[..., Any])


class Rule(NamedTuple):
    build: Callable[..., Any]
    fills: bool
    layout: Callable[..., Any] | None
    rounded_on_host: Sequence[int] = ()

    def build_for(self, device: Callable[[], torch.device]) -> Callable[..., Any]:
        """`device` gives the op's device, and is asked only if that matters."""

        def rounding(out: TensorType, *arguments: Any) -> Any:
            given = list(arguments)
            if out.dtype != widened(out.dtype) and device().type == "cpu":
                for position in (n for n in self.rounded_on_host if n < len(given)):
                    given[position] = rounded(given[position], out.dtype)
            return self.build(out, *given)

        return rounding if self.rounded_on_host else self.build


class WithWrites(NamedTuple):
    """A rule's result, and new contents for arguments, by their position in the schema."""

    result: Any
    writes: dict[int, Value]


RULES: dict[Op, Rule] = {}
_EQUIVALENTS: dict[Op, Callable[..., Any]] = {}
FAMILIES: dict[str, Callable[[Op], Callable[..., Any] | None]] = {}
"""Maps a prefix of op names to a function that makes the equivalent of each such op."""


def _overloads(targets: tuple[Op | OpPacket, ...]) -> Iterator[Op]:
    """Expands each packet, such as `aten.add`, into all its overloads except the `out=` ones."""
    for target in targets:
        if isinstance(target, OpPacket):
            overloads = (getattr(target, name) for name in target.overloads())
            yield from (op for op in overloads if not signature(op).has_out)
        else:
            yield target


def rule(
    *targets: Op | OpPacket,
    fills: bool = False,
    layout: Callable[..., Any] | None = None,
    rounded_on_host: Sequence[int] = (),
) -> Callable[[F], F]:
    """Registers `build(out, *arguments)`.

    `out` is the result's TensorType, or a list of them. The arguments are the schema's, in order
    and with defaults filled in, without `device`, `layout` and the like. A tensor is a Value, a
    dtype is the IR's, and a symbolic number is a Number. The result is cast and broadcast to
    `out`; for an in-place op it is stored in the first argument.

    `fills` lets an in-place op write to an expanded tensor. `layout(meta, *torch arguments)`
    corrects the result's strides where the meta kernel's are not the real kernel's.
    `rounded_on_host` are the positions of the scalars that a CPU's kernel rounds to a 16-bit result
    type before it computes, and a GPU's does not.
    """

    def register(build: F) -> F:
        for op in _overloads(targets):
            # `pointwise_layout` promotes both operands, which would be wrong for a mask.
            is_plain = torch.Tag.pointwise in op.tags and op.overloadpacket not in _SELECTING
            usual = pointwise_layout if is_plain else None
            RULES[op] = Rule(build, fills, layout or usual, rounded_on_host)
        return build

    return register


def promoting(*targets: Op | OpPacket) -> Callable[[F], F]:
    """Like `rule`, but `build` gets only the operands, promoted to the type to compute in."""

    def register(build: F) -> F:
        rule(*targets)(lambda out, *operands: build(*promoted(out.dtype, *operands)))
        return build

    return register


def equivalent(*targets: Op | OpPacket) -> Callable[[F], F]:
    """Registers a function that takes the op's own arguments. It runs below autograd."""

    def register(function: F) -> F:
        _EQUIVALENTS.update(dict.fromkeys(_overloads(targets), function))
        return function

    return register


def self_typed(*targets: Op) -> Callable[[F], F]:
    """Like `rule`, for an op whose meta kernel is missing, or reads data.

    `build` gets no `out`, and must check its arguments and cast its results.
    """

    def register(build: F) -> F:
        for op in targets:
            equivalent(op)(functools.partial(_record_self_typed, op, build))
        return build

    return register


def _record_self_typed(op: Op, build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    memory = current_memory()

    def read(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return memory.read(argument)
        return own_number(argument, current()) if isinstance(argument, SYMBOLIC) else argument

    def tensor(value: Value) -> Tensor:
        return memory.new_tensor(value, Geometry.contiguous(value.shape), args[0].device)

    result = build(*map(read, signature(op).bind(args, kwargs)))
    return tensor(result) if isinstance(result, Value) else tuple(map(tensor, result))


@functools.cache
def equivalent_for(op: Op) -> Callable[..., Any] | None:
    if op in _EQUIVALENTS:
        return _EQUIVALENTS[op]
    for prefix, make in FAMILIES.items():
        if op.__name__.startswith(prefix):
            return make(op)
    return None
