"""An op that the IR cannot express, kept whole for a back end that can call PyTorch's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..registry import define
from ..types import TensorType
from ..value import Value, apply, results


@dataclass(frozen=True)
class OperandRef:
    """Stands among a foreign call's arguments for one of the node's operands."""

    index: int
    as_number: bool = False


define("foreign", lambda *operands, target, arguments, types: list(types))


def foreign(
    target: str, operands: Sequence[Value], arguments: Any, types: Sequence[TensorType]
) -> tuple[Value, ...]:
    """`arguments` is `(args, kwargs items)` as nested tuples, with an OperandRef per tensor."""
    return results(apply("foreign", *operands, target=target, arguments=arguments, types=(*types,)))
