"""How a matrix product is cut into tasks and cache-sized blocks, chosen by estimated cycles.

One operand supplies vectors, and is usually packed. The other is read one element at a time, from
wherever it lies. Either operand can have either role, so a large weight need not be packed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ....ir.types import DType, ceil_div
from ...fusion.index import Axis, Index, axes_of
from ...fusion.kernels import Extent, Product, Strided
from ..emit.builder import Register
from ..emit.spans import Span, nested
from ..machine import MAX_TASKS, Machine
from .tiles import Depth, contiguous_run, has_contiguous_vectors, merged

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


class Summed(NamedTuple):
    """A summed axis, with the strides of the scalars and of the vectors."""

    size: int
    scalar_stride: int
    vector_stride: int
    extent: Extent | None


class Blocking(NamedTuple):
    cycles: float
    scalars: Side
    vectors: Side
    is_transposed: bool
    """Whether the vectors run along the result's rows."""
    depth: Depth
    """The summed axes, with the strides of `scalars` and of `vectors`."""
    leading: tuple[Summed, ...]
    """The summed axes up to the last that has an extent. Together they are the first of `depth`."""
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
        is_contiguous = has_contiguous_vectors(self.scalars.axis, self.scalars.offset, TILE_ROWS)
        return TILE_ROWS if is_contiguous else STRIP_ROWS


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
    options = [x for transposed in (False, True) for x in _options(kernel, machine, transposed)]
    return min(options, key=lambda option: option.cycles)


def _side(factor: Strided, axis: Axis, kernel: Product) -> Side:
    own = [term for term in factor.offset.terms if axis in axes_of(term[0])]
    others = [term for term in factor.offset.terms if term not in own]
    # Vectors cannot skip gaps. They run along the result's columns, and along contiguous rows.
    has_gaps = axis == kernel.rows and contiguous_run(axis, Index(0, own)) == 1
    extents = nested(kernel.extents, axis, has_gaps)
    return Side(factor.buffer, axis, Index(0, own), Index(factor.offset.constant, others), extents)


def _depth(kernel: Product, scalars: Strided, vectors: Strided) -> tuple[Depth, tuple[Summed, ...]]:
    extents = {x.axis: x for x in kernel.extents}
    axes = [
        Summed(axis.size, a, b, extents.get(axis))
        for axis, a, b in zip(kernel.depth_axes, scalars.strides, vectors.strides, strict=True)
    ]
    # The summed axes follow the vectors' order in memory, unless the scalars are much larger.
    lead = 1 if _extent(scalars, kernel) > _OUTWEIGHS * _extent(vectors, kernel) else 2
    axes.sort(key=lambda axis: (-abs(axis[:3][lead]), -abs(axis[:3][3 - lead])))
    count = max((number for number, x in enumerate(axes, 1) if x.extent), default=0)
    leading, rest = tuple(axes[:count]), merged(x[:3] for x in axes[count:])
    if not leading:
        return rest, ()
    return ((math.prod(x.size for x in leading), *leading[-1][1:3]), *rest), leading


def _count_at(share: float, axis: Axis, extents: Sequence[Extent]) -> int:
    count = Span.of(axis, extents, {x: math.ceil(x.size * share) for x in extents}).count()
    assert isinstance(count, int)
    return count


def _extent(factor: Strided, kernel: Product) -> int:
    reach = sum((size - 1) * abs(x) for size, x in zip(kernel.depth, factor.strides, strict=True))
    return factor.offset.high - factor.offset.low + reach


def _packing_cycles(side: Side, strides: Sequence[int], lanes: int) -> float:
    if has_contiguous_vectors(side.axis, side.offset, lanes):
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


def _options(kernel: Product, machine: Machine, is_transposed: bool) -> Iterator[Blocking]:
    pairs = [(kernel.left, kernel.rows), (kernel.right, kernel.columns)]
    first, second = pairs[::-1] if is_transposed else pairs
    scalars, vectors = _side(*first, kernel), _side(*second, kernel)
    depth, leading = _depth(kernel, first[0], second[0])
    dtype = kernel.parameters[scalars.buffer].dtype
    lanes, itemsize, panel = machine.lanes(dtype), dtype.itemsize, panel_width(machine, dtype)
    height, width = scalars.axis.size, vectors.axis.size
    terms, outermost = math.prod(kernel.depth), depth[0][0]

    packs_scalars = min(abs(a) for _, a, _ in depth) * itemsize > _NEAR_BYTES and width > panel
    is_near = abs(depth[-1][2]) * itemsize <= _NEAR_BYTES
    run = contiguous_run(vectors.axis, vectors.offset)
    packs_vectors = not is_near or run % (lanes if run == width else panel) > 0
    if len(leading) > 1:  # Packing closes the gaps between the terms.
        packs_scalars = packs_vectors = True
    _, scalar_strides, vector_strides = zip(*depth, strict=True)
    per_scalar = _packing_cycles(scalars, scalar_strides, lanes) if packs_scalars else _STREAM
    per_vector = _packing_cycles(vectors, vector_strides, lanes) if packs_vectors else _STREAM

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

    layout = scalars, vectors, is_transposed, depth, leading, packs_scalars, packs_vectors, panel
    for columns in _sizes(width, panel, _MAX_COLUMNS, max(threads, _MAX_COLUMNS // panel)):
        fitting = max(_PANELS_BYTES // (columns * itemsize), _MIN_DEPTH_BLOCK)
        fitting = _MIN_DEPTH_BLOCK if packs_scalars else fitting
        passes = min(ceil_div(terms, fitting), outermost)
        depth_block = ceil_div(outermost, passes)
        held = depth_block * (terms // outermost) * columns * itemsize
        slowing = _FROM_FAR_CACHE if held > 2 * _PANELS_BYTES else 1
        limit = height + unit if passes == 1 else _SUMS_BYTES // (columns * itemsize)
        for rows in _sizes(height, unit, limit, threads):
            found = [estimate(call, rows, columns, passes, slowing) for call in calls]
            cycles = sum(x.cycles for x in found)
            yield Blocking(cycles, *layout, rows, columns, depth_block, found[-1].tasks)
