"""A branch or a loop as one step, which holds a plan for each of its graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from ....ir.graph import Graph, Role
from ....ir.patterns import inner_graphs
from ....ir.types import UINT8, strides_of
from ....ir.value import Value
from ..index import ZERO
from ..kernels import Buffer, Place, Plan, Space, Strided, carried_count
from .factors import strided
from .pieces import Domain, Draft, Piece
from .reading import Held

Planner = Callable[[Graph], Plan]


def add_nested(draft: Draft, node: Value, results: Sequence[Held], plan: Planner) -> None:
    """Lays out the operands and results as `kernels.Nested` describes them."""
    count = carried_count(node)
    plans = tuple(plan(_with_state(graph, count)) for graph in inner_graphs(node).values())
    operands = [_dense(draft, x) for x in node.operands]
    for array in (array for inner in plans for array in inner.constants):
        place = Place(Space.CONSTANT, len(draft.reader.constants))
        draft.reader.constants.append(array)
        operands.append(Strided(Buffer(array.dtype, array.size, place), ZERO, (1,)))
    scratch = Held(Buffer(UINT8, max(x.scratch_bytes for x in plans)), (1,))
    written = [Strided(buffer, ZERO, strides) for buffer, strides in (*results, scratch)]
    draft.reader.restart()
    draft.add(Piece(Domain(0), [], [], operands, written, plans=plans), node)


def _with_state(body: Graph, count: int) -> Graph:
    """The carried values become state, which a plan updates in place wherever it can."""
    state = [replace(entry, role=Role.STATE) for entry in body.inputs[:count]]
    pairs = zip(state, body.outputs, strict=False)
    updates = {entry.value: new for entry, new in pairs if new is not entry.value}
    return Graph([*state, *body.inputs[count:]], body.outputs[count:], updates)


def _dense(draft: Draft, value: Value) -> Strided:
    wanted, found = strides_of(value.shape), strided(draft, value)
    if all(a == b or n == 1 for a, b, n in zip(found.strides, wanted, value.shape, strict=True)):
        return found._replace(strides=wanted)
    return Strided(draft.copy(value, tuple(range(value.ndim))).buffer, ZERO, wanted)
