"""An op that the IR cannot express, kept whole for a back end that can call PyTorch's kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..patterns import inner_graphs
from ..registry import define, require
from ..types import BOOL, INT64, Order, TensorType
from ..value import Value, apply, results


@dataclass(frozen=True)
class OperandRef:
    """Stands among a foreign call's arguments for one of the node's operands."""

    index: int
    as_number: bool = False
    axes: Order = None
    """The kernel gets `operand.permute(axes)`, which has the strides that eager would give it."""

    def __repr__(self) -> str:
        permuted = "" if self.axes is None else f".permute{self.axes}"
        return f"${self.index}{permuted}{'.item()' if self.as_number else ''}"


@dataclass(frozen=True, eq=False)
class ForeignCall:
    """How to call the kernel. Lists are nested tuples, and each tensor is an OperandRef."""

    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    returned: tuple[int, ...]
    """Which leaves of what the kernel returns are results of the node."""
    written: tuple[int, ...] = ()
    """The operands that the kernel writes. It is given copies, which are the next results."""
    seed: int | None = None
    """The operand that the kernel's random draws follow from."""

    # Compared as text, since to Python 1 equals 1.0 and True, and 0.0 equals -0.0.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, ForeignCall) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def _infer_foreign(
    *operands: TensorType, target: str, call: ForeignCall, types: tuple[TensorType, ...]
) -> list[TensorType]:
    flag = TensorType(BOOL, ())
    require(operands[-1:] == (flag,), "the last operand is not a bool[]")
    require(len(types) == len(call.returned), "each returned tensor needs a type")
    require(call.seed is None or operands[call.seed] == (INT64, ()), "the seed is not an i64[]")
    return [*types, *(operands[index] for index in call.written), flag]


define("foreign", _infer_foreign)


def foreign(
    target: str,
    operands: Sequence[Value],
    call: ForeignCall,
    types: Sequence[TensorType],
    enabled: Value,
) -> tuple[Value, ...]:
    """The returned tensors, the written operands, and last `enabled` again.

    Unless `enabled`, the kernel is not called and the results are zeros. What needs the last result
    comes after the call and keeps it alive, which is how a call with side effects is ordered.
    """
    return results(apply("foreign", *operands, enabled, target=target, call=call, types=(*types,)))


def foreign_nodes(nodes: Sequence[Value]) -> Iterator[Value]:
    """The foreign ops among `nodes` and in their inner graphs."""
    for node in nodes:
        if node.op == "foreign":
            yield node
        elif node.parts:
            for graph in inner_graphs(node).values():
                yield from foreign_nodes(graph.nodes)
