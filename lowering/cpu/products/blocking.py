"""How a matrix product is cut into tasks and cache-sized blocks, chosen by estimated cycles.

One operand supplies vectors, and is usually packed. The other is read one element at a time, from
wherever it lies. Either operand can have either role, so a large weight need not be packed. All
sizes along the summed axes count words, each of which holds one term or several.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ....ir.types import DType, ceil_div
from ...fusion.expr import Expr, walk
from ...fusion.index import Axis, Index, axes_of
from ...fusion.kernels import Extent, Product, Strided
from ..emit.builder import Register
from ..emit.spans import Span, nested
from ..machine import MAX_TASKS, Machine
from .tiles import Depth, contiguous_run, has_contiguous_vectors, merged
from .words import Factors, as_words, choose_factors

TILE_ROWS = 6
STRIP_ROWS = 48
"""The rows that are finished together: a multiple of a tile's rows, and of a vector's lanes."""
SKEW = 16
"""Elements added to a stride in scratch memory, so that its rows use different cache sets."""
_PANELS_BYTES = 192 << 10
_SUMS_BYTES = 768 << 10
_MAX_COLUMNS = 256
_MIN_DEPTH_BLOCK = 256
# Rows with a stride up to this do not compete for the same few sets of the L1 cache.
_NEAR_BYTES = 512
# Cycles per element: to pack in three ways, to read without packing, and to add to a partial sum.
_COPY, _TRANSPOSE, _GATHER, _STREAM, _ADD_UP = 0.35, 0.6, 1.0, 0.15, 0.25
_FROM_FAR_CACHE = 1.2
# Up to this many rows use a converted panel straight from registers.
_MAX_STREAMED_ROWS = 4
_TASK_CYCLES = 400
_MIN_FINE_TASK_CYCLES = 50_000
_OUTWEIGHS = 2
# With sizes at run time, the cycles are estimated where each size is these shares of its greatest.
_SAMPLES = 0.55, 0.8
Count = TypeVar("Count", int, Register)


class Side(NamedTuple):
    buffer: int
    axis: Axis
    offset: Index
    """The part of an element's offset that depends on `axis`."""
    batch_offset: Index
    extents: tuple[Extent, ...]
    element: Expr | None
    """Set if memory does not hold its words. Then offsets and strides count the elements there."""
    is_across: bool
    """Whether vectors of its words can be read along `axis`."""


class Summed(NamedTuple):
    """A summed axis, with the strides of the scalars and of the vectors."""

    size: int
    scalar_stride: int
    vector_stride: int
    extent: Extent | None
    axis: Axis


class Blocking(NamedTuple):
    cycles: float
    factors: Factors
    scalars: Side
    vectors: Side
    is_transposed: bool
    """Whether the vectors run along the result's rows."""
    depth: Depth
    """The summed axes, with the strides of `scalars` and of `vectors`."""
    leading: tuple[Summed, ...]
    """The summed axes up to the last that has an extent. Together they are the first of `depth`."""
    trailing: tuple[Summed, ...]
    """The others. If a side is converted, each is one axis of `depth`."""
    packs_scalars: bool
    packs_vectors: bool
    panel_width: int
    rows: int
    columns: int
    """The size of one block of the result, which one thread computes."""
    depth_block: int
    """How much of the outermost summed axis one pass over a block covers."""
    tasks: int

    @property
    def row_unit(self) -> int:
        return _row_unit(self.is_transposed, self.packs_scalars)

    @property
    def strip_width(self) -> int:
        """How many rows of scalars are packed side by side. A tile's worth fills fewest lines."""
        side = self.scalars
        is_contiguous = has_contiguous_vectors(side.axis, side.offset, TILE_ROWS)
        return TILE_ROWS if is_contiguous and side.element is None else STRIP_ROWS

    @property
    def has_scalar_rows(self) -> bool:
        """Whether the scalars are packed row after row, and not side by side."""
        return self.scalars.element is not None and not self.scalars.is_across


class _Call(NamedTuple):
    """The sizes of one call, and the cycles of one of its products if nothing had to be packed."""

    batches: int
    height: int
    width: int
    terms: int
    cycles: float


class _Estimate(NamedTuple):
    cycles: float
    tasks: int


def panel_width(machine: Machine, dtype: DType) -> int:
    """The columns of a full tile, whose sums then take three quarters of the vector registers."""
    return machine.lanes(dtype) * machine.registers // 8


def _row_unit(is_transposed: bool, packs_scalars: bool) -> int:
    """What the rows of a block are a multiple of."""
    return STRIP_ROWS if is_transposed or packs_scalars else TILE_ROWS


def choose_blocking(kernel: Product, machine: Machine) -> Blocking:
    factors = choose_factors(kernel, machine)
    operands = zip((kernel.left, kernel.right), factors.elements, strict=True)
    sides = [
        _side(*operand, axis, kernel, factors, machine)
        for operand, axis in zip(operands, (kernel.rows, kernel.columns), strict=True)
    ]
    swapped = factors._replace(multiplier=factors.multiplier.swapped())
    options = [
        *_options(kernel, machine, factors, *sides),
        *_options(kernel, machine, swapped, *reversed(sides)),
    ]
    return min(options, key=lambda option: option.cycles)


def _side(
    factor: Strided, element: Expr, axis: Axis, kernel: Product, factors: Factors, machine: Machine
) -> tuple[Side, Strided]:
    words, terms = as_words(factor, element, axis, kernel, factors), factors.multiplier.terms
    steps = zip(kernel.depth_axes, factor.strides, strict=True)
    strides = tuple(x * terms if own == factors.grouped else x for own, x in steps)
    factor = words or factor._replace(strides=strides)
    own = [term for term in factor.offset.terms if axis in axes_of(term[0])]
    others = [term for term in factor.offset.terms if term not in own]
    offset, word = Index(0, own), 1 if words else terms
    # Vectors cannot skip gaps. They run along the result's columns, and along contiguous rows.
    has_gaps = axis == kernel.rows and contiguous_run(axis, offset, word) == 1
    is_across = has_contiguous_vectors(axis, offset, machine.lanes(factors.multiplier.total), word)
    place = factor.buffer, axis, offset, Index(factor.offset.constant, others)
    extents = nested(kernel.extents, axis, has_gaps)
    return Side(*place, extents, None if words else element, is_across), factor


def _summed(kernel: Product, factors: Factors, scalars: Strided, vectors: Strided) -> list[Summed]:
    extents = {x.axis: x for x in kernel.extents}
    axes = [
        Summed(factors.words_along(axis), a, b, extents.get(axis), axis)
        for axis, a, b in zip(kernel.depth_axes, scalars.strides, vectors.strides, strict=True)
        if factors.words_along(axis) > 1
    ]
    # The summed axes follow the vectors' order in memory, unless the scalars are much larger.
    lead = 1 if _extent(scalars, axes, 1) > _OUTWEIGHS * _extent(vectors, axes, 2) else 2
    return sorted(axes, key=lambda axis: (-abs(axis[:3][lead]), -abs(axis[:3][3 - lead])))


def _depth(
    axes: Sequence[Summed], merges: bool
) -> tuple[Depth, tuple[Summed, ...], tuple[Summed, ...]]:
    count = max((number for number, x in enumerate(axes, 1) if x.extent), default=0)
    leading, trailing = tuple(axes[:count]), tuple(axes[count:])
    depth = (merged if merges else tuple)(x[:3] for x in trailing)
    if leading:
        depth = (math.prod(x.size for x in leading), *leading[-1][1:3]), *depth
    return depth, leading, trailing


def _count_at(share: float, axis: Axis, extents: Sequence[Extent]) -> int:
    count = Span.of(axis, extents, {x: math.ceil(x.size * share) for x in extents}).count()
    assert isinstance(count, int)
    return count


def _extent(factor: Strided, axes: Sequence[Summed], which: int) -> int:
    reach = sum((x.size - 1) * abs(x[:3][which]) for x in axes)
    return factor.offset.high - factor.offset.low + reach


def _packing_cycles(side: Side, strides: Sequence[int], lanes: int, terms: int) -> float:
    """For one word. A converted side that is not read across only gets as far as rows for these."""
    if side.element is not None:
        steps = len(walk([side.element])) * terms / lanes
        return steps / 2 + (_COPY if side.is_across or min(map(abs, strides)) <= terms else _GATHER)
    if side.is_across:
        return _COPY
    return _TRANSPOSE if 1 in strides else _GATHER


def _sizes(total: int, unit: int, limit: int, most_parts: int) -> list[int]:
    """Block sizes that cut `total` into nearly equal parts."""
    fewest = ceil_div(total, max(limit // unit * unit, unit))
    doubled = (fewest << shift for shift in range(most_parts.bit_length() + 1))
    counts = {*range(fewest, fewest + 8), *doubled}
    return sorted({ceil_div(total, count * unit) * unit for count in counts})


def _multiply_cycles(height: int, vectors: int, per_panel: int) -> float:
    """For one term of the sum, over all tiles of a result that is `vectors` vectors wide."""
    # Two multiply-adds start in each cycle, and each takes four.
    return sum(
        tiles * max(4, rows * wide / 2) * panels
        for tiles, rows in _whole_and_rest(height, TILE_ROWS)
        for panels, wide in _whole_and_rest(vectors, per_panel)
    )


def _whole_and_rest(total: int, unit: int) -> list[tuple[int, int]]:
    """Cuts `total` into pieces of `unit`: the count and size of the whole ones, then the last's."""
    return [(total // unit, unit), (total % unit > 0, total % unit)]


def _tasks(work: float, blocks: int, threads: int, machine: Machine) -> int:
    tasks = min(blocks, max(machine.tasks_for(work), 1) * 4, MAX_TASKS) if threads > 1 else 1
    return min(blocks, threads) if work < tasks * _MIN_FINE_TASK_CYCLES else tasks


def block_length(count: Count, blocks: int, unit: int) -> Count:
    """That of each of up to `blocks` blocks of a side with extents, in a call that has `count`."""
    return (count + (blocks * unit - 1)) // (blocks * unit) * unit


def _options(
    kernel: Product,
    machine: Machine,
    factors: Factors,
    first: tuple[Side, Strided],
    second: tuple[Side, Strided],
) -> Iterator[Blocking]:
    scalars, vectors, (dtype, *_), word = (
        first[0],
        second[0],
        factors.multiplier,
        factors.multiplier.terms,
    )
    is_transposed, converts = scalars.axis == kernel.columns, (scalars.element, vectors.element)
    depth, leading, trailing = _depth(
        _summed(kernel, factors, first[1], second[1]), not any(converts)
    )
    lanes, itemsize, panel = machine.lanes(dtype), dtype.itemsize, panel_width(machine, dtype)
    height, width = scalars.axis.size, vectors.axis.size
    terms, outermost = math.prod(kernel.depth) // word, depth[0][0]

    packs_scalars = min(abs(a) for _, a, _ in depth) * itemsize > _NEAR_BYTES and width > panel
    packs_scalars |= scalars.element is not None
    is_near = abs(depth[-1][2]) * itemsize <= _NEAR_BYTES
    run = contiguous_run(vectors.axis, vectors.offset, word if vectors.element else 1)
    packs_vectors = not is_near or run % (lanes if run == width else panel) > 0
    if vectors.element is not None:
        has_extents = scalars.extents or vectors.extents or leading
        packs_vectors = run != panel or height > _MAX_STREAMED_ROWS or bool(has_extents)
    if len(leading) > 1:  # Packing closes the gaps between the terms.
        packs_scalars = packs_vectors = True
    _, scalar_strides, vector_strides = zip(*depth, strict=True)
    per_scalar = _packing_cycles(scalars, scalar_strides, lanes, word) if packs_scalars else _STREAM
    per_vector = _packing_cycles(vectors, vector_strides, lanes, word) if packs_vectors else _STREAM
    per_vector += _TRANSPOSE * (vectors.element is not None and not vectors.is_across)

    def call_at(share: float) -> _Call:
        batches = _count_at(share, kernel.batch, nested(kernel.extents, kernel.batch, True))
        rows, columns = (_count_at(share, x.axis, x.extents) for x in (scalars, vectors))
        summed = math.ceil(terms * share ** sum(x.extent is not None for x in leading))
        step = _multiply_cycles(rows, ceil_div(columns, lanes), panel // lanes)
        fixed = step * summed + rows * columns * (_ADD_UP + _TRANSPOSE * is_transposed)
        return _Call(batches, rows, columns, summed, fixed)

    calls = [*map(call_at, _SAMPLES if kernel.extents else [1])]
    threads = machine.threads_for(calls[-1].cycles * calls[-1].batches)
    unit = _row_unit(is_transposed, packs_scalars)

    def estimate(call: _Call, rows: int, columns: int, passes: int, slowing: float) -> _Estimate:
        if scalars.extents:
            rows = block_length(call.height, ceil_div(height, rows), unit)
        if vectors.extents:
            columns = block_length(call.width, ceil_div(width, columns), panel)
        down, across = ceil_div(call.height, rows), ceil_div(call.width, columns)
        packing = per_vector * call.width * down + per_scalar * call.height * across
        work = call.cycles * slowing + call.terms * packing
        work += call.height * call.width * _ADD_UP * (passes - 1)
        blocks, area = call.batches * down * across, call.height * call.width
        largest = work * min(rows, call.height) * min(columns, call.width) / area
        cycles = ceil_div(blocks, threads) * largest
        if blocks > 2 * threads:  # With this many, the threads finish at nearly the same time.
            cycles = min(work * call.batches / threads + largest / 2, cycles)
        cycles += _TASK_CYCLES * blocks / threads
        return _Estimate(cycles, _tasks(work * call.batches, blocks, threads, machine))

    sides = factors, scalars, vectors, is_transposed
    layout = *sides, depth, leading, trailing, packs_scalars, packs_vectors, panel
    for columns in _sizes(width, panel, _MAX_COLUMNS, max(threads, _MAX_COLUMNS // panel)):
        fitting = max(_PANELS_BYTES // (columns * itemsize), _MIN_DEPTH_BLOCK)
        fitting = _MIN_DEPTH_BLOCK if packs_scalars else fitting
        # With one tile of rows, a panel that is not packed is used once, and needs no cache.
        is_streamed = height <= TILE_ROWS and not packs_vectors and run == panel
        passes = 1 if is_streamed else min(ceil_div(terms, fitting), outermost)
        depth_block = ceil_div(outermost, passes)
        held = depth_block * (terms // outermost) * columns * itemsize
        slowing = _FROM_FAR_CACHE if held > 2 * _PANELS_BYTES and not is_streamed else 1
        limit = height + unit if passes == 1 else _SUMS_BYTES // (columns * itemsize)
        for rows in _sizes(height, unit, limit, threads):
            found = [estimate(call, rows, columns, passes, slowing) for call in calls]
            cycles = sum(x.cycles for x in found)
            yield Blocking(cycles, *layout, rows, columns, depth_block, found[-1].tasks)
