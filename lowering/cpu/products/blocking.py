"""How a matrix product is cut into tasks and cache-sized blocks, chosen by estimated cycles.

One operand supplies vectors, and is usually packed. The other is read one element at a time, from
wherever it lies. Either operand can have either role, so a large weight need not be packed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....ir.types import DType, ceil_div
from ...fusion.index import Axis, Index, axes_of
from ...fusion.kernels import Product, Strided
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


class Side(NamedTuple):
    buffer: int
    axis: Axis
    offset: Index
    """The part of an element's offset that depends on `axis`."""
    batch_offset: Index


class Blocking(NamedTuple):
    cycles: float
    scalars: Side
    vectors: Side
    is_transposed: bool
    """Whether the vectors run along the result's rows."""
    depth: Depth
    """The summed axes, with the strides of `scalars` and of `vectors`."""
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
    def strip_width(self) -> int:
        """How many rows of scalars are packed side by side. A tile's worth fills fewest lines."""
        is_contiguous = has_contiguous_vectors(self.scalars.axis, self.scalars.offset, TILE_ROWS)
        return TILE_ROWS if is_contiguous else STRIP_ROWS


def panel_width(machine: Machine, dtype: DType) -> int:
    """The columns of a full tile, whose sums then take three quarters of the vector registers."""
    return machine.lanes(dtype) * machine.registers // 8


def choose_blocking(kernel: Product, machine: Machine) -> Blocking:
    options = [x for transposed in (False, True) for x in _options(kernel, machine, transposed)]
    return min(options, key=lambda option: option.cycles)


def _side(factor: Strided, axis: Axis) -> Side:
    own = [term for term in factor.offset.terms if axis in axes_of(term[0])]
    others = [term for term in factor.offset.terms if term not in own]
    return Side(factor.buffer, axis, Index(0, own), Index(factor.offset.constant, others))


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


def _options(kernel: Product, machine: Machine, is_transposed: bool) -> Iterator[Blocking]:
    pairs = [(kernel.left, kernel.rows), (kernel.right, kernel.columns)]
    first, second = pairs[::-1] if is_transposed else pairs
    scalars, vectors = _side(*first), _side(*second)
    summed = zip(kernel.depth, first[0].strides, second[0].strides, strict=True)
    # The summed axes follow the vectors' order in memory, unless the scalars are much larger.
    lead = 1 if _extent(first[0], kernel) > _OUTWEIGHS * _extent(second[0], kernel) else 2
    depth = merged(sorted(summed, key=lambda axis: (-abs(axis[lead]), -abs(axis[3 - lead]))))
    dtype = kernel.parameters[scalars.buffer].dtype
    lanes, itemsize, panel = machine.lanes(dtype), dtype.itemsize, panel_width(machine, dtype)
    height, width, batches = scalars.axis.size, vectors.axis.size, kernel.batch.size
    terms, outermost = math.prod(kernel.depth), depth[0][0]

    packs_scalars = min(abs(a) for _, a, _ in depth) * itemsize > _NEAR_BYTES and width > panel
    is_near = abs(depth[-1][2]) * itemsize <= _NEAR_BYTES
    run = contiguous_run(vectors.axis, vectors.offset)
    packs_vectors = not is_near or run % (lanes if run == width else panel) > 0
    _, scalar_strides, vector_strides = zip(*depth, strict=True)
    per_scalar = _packing_cycles(scalars, scalar_strides, lanes) if packs_scalars else _STREAM
    per_vector = _packing_cycles(vectors, vector_strides, lanes) if packs_vectors else _STREAM
    step = _multiply_cycles(height, ceil_div(width, lanes), panel // lanes)
    fixed = step * terms + height * width * (_ADD_UP + _TRANSPOSE * is_transposed)
    threads = machine.threads_for(fixed * batches)
    unit = STRIP_ROWS if is_transposed or packs_scalars else TILE_ROWS
    layout = scalars, vectors, is_transposed, depth, packs_scalars, packs_vectors, panel
    for columns in _sizes(width, panel, _MAX_COLUMNS, max(threads, _MAX_COLUMNS // panel)):
        fitting = max(_PANELS_BYTES // (columns * itemsize), _MIN_DEPTH_BLOCK)
        fitting = _MIN_DEPTH_BLOCK if packs_scalars else fitting
        passes = min(ceil_div(terms, fitting), outermost)
        depth_block = ceil_div(outermost, passes)
        held = depth_block * (terms // outermost) * columns * itemsize
        slowed = fixed * (_FROM_FAR_CACHE if held > 2 * _PANELS_BYTES else 1)
        limit = height + unit if passes == 1 else _SUMS_BYTES // (columns * itemsize)
        for rows in _sizes(height, unit, limit, threads):
            down, across = ceil_div(height, rows), ceil_div(width, columns)
            work = slowed + terms * (per_vector * width * down + per_scalar * height * across)
            work += height * width * _ADD_UP * (passes - 1)
            blocks = batches * down * across
            largest = work * min(rows, height) * min(columns, width) / (height * width)
            cycles = ceil_div(blocks, threads) * largest
            if blocks > 2 * threads:  # With this many, the threads finish at nearly the same time.
                cycles = min(work * batches / threads + largest / 2, cycles)
            cycles += _TASK_CYCLES * blocks / threads
            tasks = _tasks(work * batches, blocks, threads, machine)
            yield Blocking(cycles, *layout, rows, columns, depth_block, tasks)
