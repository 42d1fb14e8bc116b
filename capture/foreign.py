"""Records an op that has no rule and no decomposition, whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.errors import CaptureError, UnsupportedOpError
from ..ir.value import Value
from .frames import user_source
from .meta import Meta, result_types
from .numbers import SYMBOLIC

if TYPE_CHECKING:
    from .dispatch import Call


def record_foreign(call: Call) -> Any:
    if call.signature.mutates or torch.Tag.nondeterministic_seeded in call.op.tags:
        raise UnsupportedOpError(
            f"{call.op} cannot be captured. Write it with other ops, or run it outside the step.",
            user_source(),
        )
    operands: list[Value] = []

    def template(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(template, argument))
        if not isinstance(argument, (Tensor, *SYMBOLIC)):
            return argument
        passed = call.for_rule(argument)
        operands.append(passed if isinstance(passed, Value) else passed.value)
        return ops.OperandRef(len(operands) - 1, as_number=not isinstance(passed, Value))

    described = call.infer()
    listed = described if isinstance(described, list) else [described]
    if not listed or not all(isinstance(item, Meta) for item in listed):
        raise CaptureError(f"{call.op} does not return only tensors.", user_source())
    arguments = template(call.args), tuple((k, template(x)) for k, x in call.kwargs.items())
    values = ops.foreign(str(call.op), operands, arguments, result_types(listed))
    return call.wrap(values if listed is described else values[0], described, call.device())
