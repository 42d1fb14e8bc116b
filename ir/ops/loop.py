"""A loop over the rows of sequences, which carries values from trip to trip and stacks others.

Its operands are the number of trips, then the first `carried` values, then `scanned` sequences of
`length` rows, then values that every trip reads whole. The body takes the carried values, a row of
each sequence and those others. It returns the next carried values, and then a row of each stack.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..cost import total_flops
from ..graph import Graph
from ..registry import define, require
from ..traits import CONTROL_FLOW
from ..types import INT64, TensorType
from ..value import Value, apply, constant, results
from .control_flow import inner_interpreter, inner_output_types
from .creation import full, uniform_constant
from .elementwise import select
from .movement import slice_at, stack

Item = TypeVar("Item")


class LoopInputs(NamedTuple, Generic[Item]):
    """The inputs of a loop's body, or its operands after the number of trips, by their role."""

    carried: list[Item]
    scanned: list[Item]
    shared: list[Item]

    @staticmethod
    def of(items: Sequence[Item], carried: int, scanned: int, **_: object) -> LoopInputs[Item]:
        end = carried + scanned
        return LoopInputs([*items[:carried]], [*items[carried:end]], [*items[end:]])

    def joined(self) -> list[Item]:
        return [*self.carried, *self.scanned, *self.shared]


def _infer_loop(
    trips: TensorType,
    *operands: TensorType,
    body: Graph,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[TensorType]:
    require(trips == TensorType(INT64, ()), "the number of trips is not an i64[]")
    require(0 <= carried <= carried + scanned <= len(operands), "it has too few operands")
    given = LoopInputs.of(operands, carried, scanned)
    require(all(x.shape[:1] == (length,) for x in given.scanned), "a sequence has another length")
    rows = [TensorType(x.dtype, x.shape[1:]) for x in given.scanned]
    types = inner_output_types(body, given._replace(scanned=rows).joined())
    require(types[:carried] == given.carried, "the body changes the carried types")
    return [*given.carried, *(TensorType(x.dtype, (length, *x.shape)) for x in types[carried:])]


def run_loop(
    step: Callable[[list[Any]], Sequence[Any]],
    zeros: Callable[[TensorType], Any],
    trips: Any,
    *operands: Any,
    body: Graph,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Any]:
    """Runs a `loop` op on arrays of any library. `step` computes `body`."""
    state, sequences, shared = LoopInputs.of(operands, carried, scanned)
    stacks = [zeros(TensorType(x.dtype, (length, *x.shape))) for x in body.outputs[carried:]]
    for row in range(min(int(trips), length))[:: -1 if reverse else 1]:
        found = step([*state, *(x[row] for x in sequences), *shared])
        state = [*found[:carried]]
        for whole, part in zip(stacks, found[carried:], strict=True):
            whole[row] = part
    return [*state, *stacks]


def _evaluate(*operands: Any, **attrs: Any) -> list[Any]:
    step = inner_interpreter(attrs["body"])
    return run_loop(step, lambda x: np.zeros(x.shape, x.dtype), *operands, **attrs)


def _unrolled(
    trips: Value,
    *operands: Value,
    body: Graph,
    carried: int,
    scanned: int,
    length: int,
    reverse: bool,
) -> list[Value]:
    state, sequences, shared = LoopInputs.of(operands, carried, scanned)
    known, rows, step = uniform_constant(trips), [], -1 if reverse else 1
    for row in range(length)[::step]:
        found = body.applied_to([*state, *(slice_at(x, 0, row) for x in sequences), *shared])
        if known is not None and row < known:
            state = found[:carried]
        else:
            state = [select(trips > row, *pair) for pair in zip(found, state, strict=False)]
        rows.append(found[carried:])
    if not rows:
        return [*state, *(full((0, *x.shape), 0, x.dtype) for x in body.outputs[carried:])]
    return [*state, *(stack(column, 0) for column in zip(*rows[::step], strict=True))]


# A back end that does not claim the loop gets it unrolled.
define(
    "loop",
    _infer_loop,
    _evaluate,
    expand=_unrolled,
    traits=[CONTROL_FLOW],
    flops=lambda *_, body, length, **__: length * total_flops(body),
)


def loop(
    operands: LoopInputs[Value],
    body: Graph,
    length: int,
    reverse: bool = False,
    trips: Value | None = None,
) -> tuple[Value, ...]:
    """The last carried values, then the stacks.

    It visits the first `trips` rows, or all, from the last of them if `reverse`. The stacks' other
    rows may hold anything.
    """
    counts = {"carried": len(operands.carried), "scanned": len(operands.scanned)}
    given = constant(length, INT64) if trips is None else trips, *operands.joined()
    return results(apply("loop", *given, body=body, **counts, length=length, reverse=reverse))
