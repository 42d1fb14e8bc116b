"""Records an op that has no rule and no decomposition as one `foreign` node, which PyTorch runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import UnsupportedOpError
from ...ir.graph import Check
from ...ir.types import INT64, Order
from ...ir.value import Value
from .. import internals
from ..frames import user_source
from ..scalars.numbers import SYMBOLIC
from ..shapes.meta import Meta, result_types
from ..tensors.cells import Place
from ..tensors.overlap import may_overlap
from .call import Call

_LITERALS = (
    *(type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_WAS_SKIPPED = "a PyTorch kernel was skipped, because an earlier check failed"


def record_fallback(call: Call) -> Any:
    recorder, declared = call.memory.recorder, internals.schema(call.op).returns
    operands = _Operands(call)
    args = operands.template(call.args)
    kwargs = tuple((name, operands.template(x)) for name, x in call.kwargs.items())
    bound = call.signature.bind(call.args, call.kwargs)
    pairs = zip(bound, call.signature.parameters, strict=True)
    written = _leaves([x for x, parameter in pairs if parameter.written])
    targets = [x for x in written if x is not None]
    operands.require_apart(targets)

    described = call.infer() if declared else None
    per_return = [described] if len(declared) == 1 else list(described or ())
    aliases = [_aliased_argument(call, bound, x.alias_info) for x in declared]
    kept = _new_tensors(call, per_return, aliases)
    is_custom = call.op.namespace != "aten"
    seed = None
    # A custom op may draw without saying so, and would draw differently when it is recomputed.
    may_repeat = is_custom and recorder.randomness.may_rewind
    if may_repeat or torch.Tag.nondeterministic_seeded in call.op.tags:
        seed = operands.add(ops.bitcast(recorder.randomness.bits(()), INT64))
    *values, was_called = ops.foreign(
        str(call.op),
        operands.values,
        ops.ForeignCall(args, kwargs, tuple(kept), tuple(map(operands.index_of, targets)), seed),
        result_types(list(kept.values())),
        all_passed(recorder.checks),
    )
    if is_custom or not values:
        # It may have side effects. A check makes it run once and in order, even if it is unused.
        recorder.checks.append(Check(was_called, _WAS_SKIPPED, source=user_source()))
    for target, value in zip(targets, values[len(kept) :], strict=True):
        call.memory.write(target, ops.from_order(value, operands.order_of(target)))

    remaining = iter(values)

    def wrapped(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(wrapped, item))
        return None if item is None else call.wrap(next(remaining), item, call.device())

    returned = [wrapped(x) if y is None else y for x, y in zip(per_return, aliases, strict=True)]
    return returned[0] if len(returned) == 1 else tuple(returned) or None


def all_passed(checks: Sequence[Check]) -> Value:
    """Whether eager would have come this far. After a failed check, values are meaningless."""
    passed = ops.constant(True)
    for check in reversed(checks):
        passed &= check.passed
        if check.message is _WAS_SKIPPED and check.passed.operands[0].op == "foreign":
            break  # That op ran only if all earlier checks passed.
    return passed


class _Operands:
    """The tensors and symbolic numbers among a call's arguments."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.values: list[Value] = []
        # Equal views share one operand, so that the kernel sees them as one tensor.
        self._indices: dict[tuple[Place, bool, bool], int] = {}

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def index_of(self, tensor: Tensor) -> int:
        key = self._call.memory.place(tensor), tensor.is_conj(), tensor.is_neg()
        if key not in self._indices:
            value = self._call.memory.read(tensor)
            self._indices[key] = self.add(ops.in_order(value, self.order_of(tensor)))
        return self._indices[key]

    def order_of(self, tensor: Tensor) -> Order:
        """A kernel may need eager's layout, and a transposed weight then takes no copy."""
        return self._call.memory.place(tensor).view.memory_order()

    def template(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self.template, argument))
        if isinstance(argument, Tensor):
            order = self.order_of(argument)
            return ops.OperandRef(self.index_of(argument), axes=order and ops.inverse_order(order))
        if isinstance(argument, SYMBOLIC):
            return ops.OperandRef(self.add(self._call.for_rule(argument).value), as_number=True)
        if isinstance(argument, torch.Generator):
            return None  # Dispatch has made sure that it is the default one.
        if not isinstance(argument, _LITERALS):
            raise _refusal(self._call, f"it takes a {type(argument).__name__}")
        return argument

    def require_apart(self, targets: Sequence[Tensor]) -> None:
        """Refuses overlapping arguments: the kernel gets copies, which would not see its writes."""
        for target, ((place, *_), index) in itertools.product(targets, self._indices.items()):
            if index != self.index_of(target) and may_overlap(
                self._call.memory.place(target), place
            ):
                raise _refusal(self._call, "it writes to memory that another argument also views")


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list):
        for item in nested:
            yield from _leaves(item)
    else:
        yield nested


def _aliased_argument(call: Call, bound: Sequence[Any], alias: Any) -> Any:
    """The written argument that an in-place or `out=` op returns."""
    if alias is None:
        return None
    for value, argument in zip(bound, internals.schema(call.op).arguments, strict=True):
        theirs = argument.alias_info
        if theirs is not None and theirs.is_write and theirs.before_set == alias.before_set:
            return value
    raise _refusal(call, "it returns a view of an argument")


def _new_tensors(call: Call, per_return: Sequence[Any], aliases: Sequence[Any]) -> dict[int, Meta]:
    """The results that are not arguments, by their position in the kernel's flattened result."""
    found, positions = {}, itertools.count()
    for described, alias in zip(per_return, aliases, strict=True):
        for item, position in zip(_leaves(described), positions, strict=False):
            if item is None:
                continue
            if not isinstance(item, Meta):
                raise _refusal(call, f"it returns a Python {type(item).__name__}, not a tensor")
            if isinstance(alias, Tensor) and item.view.shape != alias.shape:
                raise _refusal(call, "it resizes an argument")
            if alias is None:
                found[position] = item
    return found


def _refusal(call: Call, reason: str) -> UnsupportedOpError:
    return UnsupportedOpError(
        f"{call.op} cannot be captured: {reason}. "
        "Write it with other ops, or run it outside the step.",
        user_source(),
    )
