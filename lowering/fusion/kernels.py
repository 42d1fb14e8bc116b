"""The kernel IR: plain data that a code generator turns into loops.

A kernel names memory only by its parameters' numbers, so the layers of a model share kernels, and
equal kernels compare equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from ...ir.graph import Graph, Role
from ...ir.passes.partition import Executor
from ...ir.patterns import inner_graphs
from ...ir.source import Source
from ...ir.types import Array, DType, Order, Shape
from ...ir.value import Value
from . import layout
from .expr import Access, Expr, Store, make
from .index import Axis, Index, of, weighted_sum


class Parameter(NamedTuple):
    """A pointer. Two may point into one buffer; then an element is read before it is written."""

    dtype: DType
    written: bool


class Extent(NamedTuple):
    """A call needs only the positions with `axis // unit % size < value`."""

    axis: Axis
    unit: int
    size: int
    value: Expr
    """An int64 that is computed from the call's numbers. It may lie outside `range(size + 1)`."""


class Loops(NamedTuple):
    """Runs `stores` at each position on the outer axes. All loads of a row precede its stores.

    A store whose offset has inner axes runs at each position on those too. Reductions run over all
    inner axes, and may use each other's results.
    """

    parameters: tuple[Parameter, ...]
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    extents: tuple[Extent, ...] = ()
    """Each is of a whole axis. Running past one changes no result."""


class Strided(NamedTuple):
    """An operand of a product. Its element is at `offset` plus `strides` times the depth axes.

    While planning, it also describes an operand or a result of a library call or a host call.
    """

    buffer: Any
    """As in `Access`."""
    offset: Index
    """A sum of terms in the batch axis alone and in the rows, or the columns, alone."""
    strides: Shape


class Product(NamedTuple):
    """A batch of matrix products. `stores` are its epilogue, where `product` is the sum."""

    parameters: tuple[Parameter, ...]
    batch: Axis
    rows: Axis
    columns: Axis
    depth: Shape
    """The sizes of the axes that are summed over."""
    left: Strided
    right: Strided
    stores: tuple[Store, ...]
    skips_padding: bool = False
    """Whether it is a `padded_dot`, which only a back end that builds that op will meet."""
    extents: tuple[Extent, ...] = ()
    """Running past one changes no result, but the sum must stop at those of `depth_axes`."""
    computed: tuple[Expr, ...] = ()
    """`elements`, if one is more than a load. `left` and `right` are then their largest loads."""

    @property
    def depth_axes(self) -> list[Axis]:
        return [Axis(f"k{number}", size) for number, size in enumerate(self.depth)]

    @property
    def elements(self) -> tuple[Expr, ...]:
        """The left and the right factor of a term. Their indices are linear in `depth_axes`."""
        return self.computed or (self._load(self.left), self._load(self.right))

    def _load(self, x: Strided) -> Expr:
        offset = x.offset + weighted_sum(map(of, self.depth_axes), x.strides)
        return make("load", self.parameters[x.buffer].dtype, attr=Access(x.buffer, offset))


class View(NamedTuple):
    buffer: int
    shape: Shape
    strides: Shape
    offset: int


class Library(NamedTuple):
    """An op that the back end has claimed. The results are dense, and overlap no operand."""

    parameters: tuple[Parameter, ...]
    node: Value
    operands: tuple[View, ...]
    results: tuple[View, ...]
    extents: tuple[Extent, ...] = ()
    """Attention must stop at those of `ATTENTION_AXES`. A scan or a sort may at `LINE_AXES`."""


ATTENTION_AXES = "batch", "queries", "keys"
LINE_AXES = "outer", "along", "inner"
"""All axes before the one that an op works along, that one, and all after it."""


class HostCall(NamedTuple):
    """A graph that the runtime has `executor` run, between two kernels.

    The results are dense, and overlap no operand. Host calls keep the program's order, and a plan
    writes no state until the last one has returned, so one that raises changes nothing.
    """

    parameters: tuple[Parameter, ...]
    graph: Graph
    executor: Executor
    target: str
    """The op that it is made for, by the name that reports use."""
    operands: tuple[View, ...]
    results: tuple[View, ...]


class Nested(NamedTuple):
    """A branch or a loop, with a plan for each of its graphs. Its views are all dense.

    The operands are the node's, and then the plans' constants. The results are the node's, and then
    the plans' scratch memory. A loop first copies what it carries into its results, and those are
    the state of its plan. A plan writes no state of its own until its last `while` has ended.
    """

    parameters: tuple[Parameter, ...]
    node: Value
    plans: tuple[Plan, ...]
    operands: tuple[View, ...]
    results: tuple[View, ...]

    @property
    def graph_names(self) -> list[str]:
        return [*inner_graphs(self.node)]

    def slots(self, number: int) -> dict[Slot, tuple[View, int]]:
        """The memory of plan `number`: a view, and the bytes that it moves by from row to row."""
        node, count = self.node, carried_count(self.node)
        first_constant = len(node.operands) + sum(len(x.constants) for x in self.plans[:number])
        spaces = {
            Space.STATE: self.results[:count],
            Space.ARGUMENT: self.operands[(node.op != "while") + count : len(node.operands)],
            Space.OUTPUT: self.results[count:-1],
            Space.CONSTANT: self.operands[first_constant:],
            Space.SCRATCH: self.results[-1:],
        }
        found = {}
        for space, views in spaces.items():
            for n, view in enumerate(views):
                is_scanned = space is Space.ARGUMENT and n < node.attrs.get("scanned", 0)
                moves = is_scanned or (space is Space.OUTPUT and node.op == "loop")
                width = self.parameters[view.buffer].dtype.itemsize
                found[space, n] = view, math.prod(view.shape[1:]) * width * moves
        return found


def carried_count(node: Value) -> int:
    return len(node.parts) if node.op == "while" else node.attrs.get("carried", 0)


Kernel: TypeAlias = Loops | Product | Library | HostCall | Nested


class Space(StrEnum):
    ARGUMENT = "argument"
    STATE = "state"
    NUMBER = "number"
    OUTPUT = "output"
    CONSTANT = "constant"
    SCRATCH = "scratch"
    KEPT = "kept"
    """Computed from frozen weights by a `Job`, and kept between calls."""
    ROW = "row"
    """In no plan. A back end may use it for the row of a sequence that a loop has come to."""
    STATUS = "status"
    """In no plan. A back end that makes a graph's checks may use it for their outcome."""


Slot: TypeAlias = tuple[Space, int]
"""One block of memory whose address the runtime provides."""
SCRATCH: Slot = Space.SCRATCH, 0


def slot_values(graph: Graph) -> dict[Slot, Value]:
    """The graph's inputs and outputs, by the slot that each lies in."""
    values = {Space(role.value): graph.inputs_of(role) for role in Role}
    spaces = (*values.items(), (Space.OUTPUT, graph.outputs))
    return {(space, number): x for space, own in spaces for number, x in enumerate(own)}


class Place(NamedTuple):
    """Arguments, state and outputs are contiguous. There is one scratch block, number 0."""

    space: Space
    number: int
    offset: int = 0
    """In bytes."""

    def shifted(self, elements: int, dtype: DType) -> Place:
        return self._replace(offset=self.offset + elements * dtype.itemsize)


@dataclass(eq=False)
class Buffer:
    """The memory of one value."""

    dtype: DType
    size: int
    place: Place | None = None
    """None for a temporary, until memory is planned."""
    replaces: Buffer | None = None
    """For the new contents of state, the old ones: these have to be read first."""
    is_short: bool = False
    """Whether it is an output whose memory ends where the call's sizes say, before `size`."""

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_state(self) -> bool:
        return self.place is not None and self.place.space is Space.STATE


class PlacedView(NamedTuple):
    """A strided array whose first element is at `place`."""

    place: Place
    dtype: DType
    shape: Shape
    strides: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Work(NamedTuple):
    """What a step computes and costs, for reports. The fields are those of `Launch`."""

    ops: tuple[str, ...]
    sources: tuple[Source, ...]
    flops: int
    bytes_moved: int
    nodes: tuple[Value, ...]


class Step(NamedTuple):
    kernel: Kernel
    places: tuple[Place, ...]
    """Where each parameter points."""
    buffers: tuple[Buffer, ...]
    """The buffer that each parameter points into."""
    after: tuple[int, ...]
    """The earlier steps that it has to follow, leaving aside the reuse of scratch memory."""
    work: Work

    @property
    def written(self) -> list[Place]:
        return [x for x, p in zip(self.places, self.kernel.parameters, strict=True) if p.written]

    def placed(self, views: Sequence[View]) -> tuple[PlacedView, ...]:
        """The operands or results of this step's library call or host call, in memory."""
        dtypes = [self.kernel.parameters[view.buffer].dtype for view in views]
        return tuple(
            PlacedView(self.places[x.buffer].shifted(x.offset, dtype), dtype, x.shape, x.strides)
            for x, dtype in zip(views, dtypes, strict=True)
        )


class Job(NamedTuple):
    """Steps that read only frozen state and constants, and so run once. Its fields are plain."""

    digest: str
    """Equal for two jobs, of any plans, that give equal results from equal sources."""
    steps: Sequence[int]
    """Positions in the plan's `setup`."""
    sources: Sequence[int]
    """The state that they read."""
    buffers: Sequence[tuple[int, int, bool]]
    """What they write: a number in `Space.KEPT`, its bytes, and whether calls read it."""
    rearranges: tuple[Shape, Shape] | None
    """If it only moves the elements of one source: the result's shape, and its strides there."""


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    constants: Sequence[Array]
    scratch_bytes: int
    setup: Sequence[Step] = ()
    jobs: Sequence[Job] = ()


@dataclass(frozen=True)
class Target:
    """What a back end tells the planner."""

    is_library: Callable[[Value], bool]
    """Whether the back end runs a node whole, as it must if the planner has no kernel for it."""
    chunk: Callable[[int, int, bool], int]
    """How many terms one partial sum takes, given the rows, the terms of each, and whether those
    are neighbours in memory. Less than all terms splits the reduction into several kernels."""
    inline_scalars: bool = False
    """Whether each kernel computes the 0-d values that it needs, which saves launches."""
    result_order: Callable[[Value, int], Order] = layout.result_order
    """The order in memory of a library result's axes, the outermost first, if it is not theirs."""
    batch: Callable[[Kernel], object] | None = None
    """Steps whose kernels give equal keys, other than None, are placed side by side where their
    dependencies allow, and share no scratch memory there, so that one launch can run them all."""
    alignment: int = 64
    page_bytes: int | None = None
    """If scratch memory comes in pages of this size, no smaller temporary lies across two."""
    stops_short: Container[str] = ("reduce", "scatter")
    """The ops whose kernels can leave out the terms past a size at run time. Others get masks."""
    computed_in: Callable[[Value], Collection[Value]] = lambda _: ()
    """The elementwise nodes that a product computes as it reads its operands, such as a cast."""
    frozen: Container[Value] = ()
    """The state that keeps its contents from call to call."""
