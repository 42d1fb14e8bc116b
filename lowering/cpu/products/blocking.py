"""How a matrix product is cut into tasks and cache-sized blocks, chosen by estimated cycles.

One operand supplies vectors, and is usually packed. The other is read one element at a time, from
wherever it lies. Either can take either part, so a large weight need not be packed for few rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...fusion.index import Axis, Index, axes_of
from ...fusion.kernels import Factor, Product
from ..machine import MAX_TASKS, Machine
from .tiles import Depth, contiguous_run, merged

TILE_ROWS = 6
STRIP_ROWS = 48
"""Whole tiles, and whole vectors once transposed."""
_PANELS_BYTES = 192 << 10
_SUMS_BYTES = 768 << 10
_MAX_COLUMNS = 256
_MIN_DEPTH_BLOCK = 256
# With steps up to this long, rows do not compete for the same few sets of the first-level cache.
_NEAR_BYTES = 512
# Cycles for each element.
_COPY, _TRANSPOSE, _GATHER, _STREAM, _ADD_UP = 0.35, 0.6, 1.0, 0.15, 0.25
_FROM_FAR_CACHE = 1.2
_TASK_CYCLES = 400
_OUTWEIGHS = 2


class Side(NamedTuple):
    buffer: int
    axis: Axis
    offset: Index
    """Along `axis`."""
    batch_offset: Index


class Blocking(NamedTuple):
    cycles: float
    scalars: Side
    vectors: Side
    is_transposed: bool
    """Whether the vectors run along the result's rows."""
    depth: Depth
    """With the strides of `scalars` and of `vectors`."""
    packs_scalars: bool
    packs_vectors: bool
    panel_width: int
    rows: int
    columns: int
    """Of one block, which one thread finishes."""
    depth_block: int
    """Along the outermost summed axis."""
    tasks: int

    @property
    def strip_width(self) -> int:
        """Of packed scalars. If it can be, a tile's own are together, to fill fewer cache lines."""
        run = contiguous_run(self.scalars.axis, self.scalars.offset)
        return TILE_ROWS if run == self.scalars.axis.size or run % TILE_ROWS == 0 else STRIP_ROWS


def choose_blocking(kernel: Product, machine: Machine) -> Blocking:
    options = [x for transposed in (False, True) for x in _options(kernel, machine, transposed)]
    return min(options, key=lambda option: option.cycles)


def _side(factor: Factor, axis: Axis) -> Side:
    own = [term for term in factor.offset.terms if axis in axes_of(term[0])]
    others = [term for term in factor.offset.terms if term not in own]
    return Side(factor.buffer, axis, Index(0, own), Index(factor.offset.constant, others))


def _extent(factor: Factor, kernel: Product) -> int:
    reach = sum((size - 1) * abs(x) for size, x in zip(kernel.depth, factor.strides, strict=True))
    return factor.offset.high - factor.offset.low + reach


def _packing_cycles(side: Side, strides: Sequence[int], lanes: int) -> float:
    run = contiguous_run(side.axis, side.offset)
    if run == side.axis.size or run % lanes == 0:
        return _COPY
    return _TRANSPOSE if 1 in strides else _GATHER


def _sizes(total: int, unit: int, limit: int, most_parts: int) -> list[int]:
    """Block sizes that cut `total` into nearly equal parts."""
    fewest = -(-total // max(limit // unit * unit, unit))
    counts = {
        *range(fewest, fewest + 8),
        *(fewest << shift for shift in range(most_parts.bit_length() + 1)),
    }
    return sorted({-(-total // (count * unit)) * unit for count in counts})


def _options(kernel: Product, machine: Machine, is_transposed: bool) -> Iterator[Blocking]:
    pairs = [(kernel.left, kernel.rows), (kernel.right, kernel.columns)]
    first, second = pairs[::-1] if is_transposed else pairs
    scalars, vectors = _side(*first), _side(*second)
    summed = zip(kernel.depth, first[0].strides, second[0].strides, strict=True)
    # Only the smaller operand can bear to be read out of order.
    lead = 1 if _extent(first[0], kernel) > _OUTWEIGHS * _extent(second[0], kernel) else 2
    depth = merged(tuple(sorted(summed, key=lambda axis: (-abs(axis[lead]), -abs(axis[3 - lead])))))
    dtype = kernel.parameters[scalars.buffer].dtype
    lanes, itemsize = machine.lanes(dtype), dtype.itemsize
    height, width, batches = scalars.axis.size, vectors.axis.size, kernel.batch.size
    terms, (outermost, _, _), panel = (
        math.prod(kernel.depth),
        depth[0],
        lanes * machine.registers // 8,
    )

    packs_scalars = min(abs(a) for _, a, _ in depth) * itemsize > _NEAR_BYTES and width > panel
    is_near = abs(depth[-1][2]) * itemsize <= _NEAR_BYTES
    run = contiguous_run(vectors.axis, vectors.offset)
    packs_vectors = not is_near or run % (lanes if run == width else panel) > 0
    per_scalar = (
        _packing_cycles(scalars, [x[1] for x in depth], lanes) if packs_scalars else _STREAM
    )
    per_vector = (
        _packing_cycles(vectors, [x[2] for x in depth], lanes) if packs_vectors else _STREAM
    )
    # Two multiply-adds start in each cycle, and each takes four.
    count = -(-width // lanes)
    full, rest = divmod(count, panel // lanes)
    step = sum(
        tiles * max(4, rows * wide / 2) * panels
        for tiles, rows in (
            (height // TILE_ROWS, TILE_ROWS),
            (height % TILE_ROWS > 0, height % TILE_ROWS),
        )
        for panels, wide in ((full, panel // lanes), (rest > 0, rest))
    )
    fixed = step * terms + height * width * (_ADD_UP + _TRANSPOSE * is_transposed)
    threads = machine.threads_for(fixed * batches)
    unit = STRIP_ROWS if is_transposed or packs_scalars else TILE_ROWS
    for columns in _sizes(width, panel, _MAX_COLUMNS, max(threads, _MAX_COLUMNS // panel)):
        fitting = max(_PANELS_BYTES // (columns * itemsize), _MIN_DEPTH_BLOCK)
        fitting = _MIN_DEPTH_BLOCK if packs_scalars else fitting
        passes = min(-(-terms // fitting), outermost)
        held = -(-outermost // passes) * (terms // outermost) * columns * itemsize
        slowed = fixed * (_FROM_FAR_CACHE if held > 2 * _PANELS_BYTES else 1)
        limit = height + unit if passes == 1 else _SUMS_BYTES // (columns * itemsize)
        for rows in _sizes(height, unit, limit, threads):
            down, across = -(-height // rows), -(-width // columns)
            work = slowed + terms * (per_vector * width * down + per_scalar * height * across)
            work += height * width * _ADD_UP * (passes - 1)
            blocks = batches * down * across
            largest = work * min(rows, height) * min(columns, width) / (height * width)
            even = work * batches / threads + largest / 2 * (blocks > threads)
            cycles = min(
                even if blocks > 2 * threads else math.inf, -(-blocks // threads) * largest
            )
            tasks = (
                min(blocks, max(machine.tasks_for(work * batches), 1) * 4, MAX_TASKS)
                if threads > 1
                else 1
            )
            if work * batches < tasks * 50_000:
                tasks = min(blocks, threads)
            yield Blocking(
                cycles + _TASK_CYCLES * blocks / threads,
                scalars,
                vectors,
                is_transposed,
                depth,
                packs_scalars,
                packs_vectors,
                panel,
                rows,
                columns,
                -(-outermost // passes),
                tasks,
            )
