"""What both directions of attention do to a block of queries and a block of keys.

Scores are held transposed, with the queries along the vectors. So a softmax never sums across
lanes, and keys and values need no packing. A *panel* is as many queries as one tile is wide.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ....ir.ops.attention import operand_names
from ....ir.types import BFLOAT16, FLOAT32, ceil_div, round_up
from ...fusion.index import Axis, of
from ...fusion.kernels import ATTENTION_AXES, Library, View
from ..emit.builder import Function, Module, Register, digits, product
from ..emit.entry import KernelWriter
from ..machine import Machine
from ..products.blocking import SKEW, TILE_ROWS, panel_width
from ..products.multipliers import multipliers
from ..products.tiles import PER_CALL, Pack, Tile, first_lanes, merged
from .dropout import Dropout
from .pairs import ColumnPairs, RowPairs
from .visibility import F32, visible_keys

_QUERY_BLOCK = 64


class Matrix(NamedTuple):
    """One head of an operand or a result."""

    start: Register
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    real_rows: Register | None = None
    """How many of the rows this call has, if that may be fewer."""

    def row(self, number: Register) -> Register:
        return self.start.at(number * self.row_stride, F32)


class Rows(NamedTuple):
    """Copies `count` strided rows into contiguous ones. Rows past row `last` repeat it."""

    columns: int
    lanes: int
    row_stride: int
    column_stride: int
    target_stride: int

    def call(self, source: Register, count: Register, last: Register, target: Register) -> None:
        source.function.call_shared(self, self._write, source, count, last, target)

    def _write(self, f: Function) -> None:
        source, count, last, target = f.parameters
        with f.loop(0, count) as row:
            read = source.at(row.counter.intrinsic("smin", last) * self.row_stride, F32)
            written = target.at(row.counter * self.target_stride, F32)
            if self.column_stride != 1:
                with f.loop(0, self.columns) as column:
                    value = read.at(column.counter * self.column_stride, F32).load(F32)
                    written.at(column.counter, F32).store(value)
                return
            for first in range(0, self.columns, self.lanes):
                lanes = min(self.lanes, self.columns - first)
                written.at(first, F32).store(read.at(first, F32).load(F32, lanes))


class AttentionWriter(KernelWriter[Library]):
    def __init__(self, module: Module, name: str, kernel: Library, machine: Machine) -> None:
        super().__init__(module, name, kernel, machine)
        self.views = dict(zip(operand_names(kernel.node), kernel.operands, strict=True))
        self.is_causal, self.scale = kernel.node.attrs["causal"], kernel.node.attrs["scale"]
        self.batch, self.heads, self.length, self.key_width = self.views["query"].shape
        _, self.key_heads, self.key_count, self.value_width = self.views["value"].shape
        self._extents = {x.axis.name: n for x, n in self.extent_values(kernel.extents).items()}
        sizes = zip(ATTENTION_AXES, (self.batch, self.length, self.key_count), strict=True)
        self.real_batch, self.real_length, self.real_keys = (self._extents.get(*x) for x in sizes)
        self.group, self.lanes = self.heads // self.key_heads, machine.lanes(FLOAT32)
        self.panel = min(panel_width(machine, FLOAT32), round_up(self.length, self.lanes))
        self.block = round_up(min(_QUERY_BLOCK, self.length), self.panel)
        self.key_rows = round_up(self.key_count, TILE_ROWS)
        self.keys = self.rows(self.key_rows, self.key_width)
        self.values = self.rows(self.key_rows, self.value_width)
        self.queries = self.floats(self.block * self.key_width)
        self._bias = self.floats(self.block * self.key_rows * ("bias" in self.views))
        self._transposed = self.rows(self.panel, max(self.key_width, self.value_width))
        narrow = multipliers(machine, FLOAT32, BFLOAT16, BFLOAT16)
        is_even = self.key_width % 2 == self.value_width % 2 == 0
        takes_pairs = is_even and kernel.node.attrs.get("was_bfloat16")
        self.multiplier = next(narrow, None) if takes_pairs else None
        """If there is one, each product's operands are paired along the axis that it sums over."""
        self._dropout = None
        if seed := self.views.get("seed"):
            number, attrs = self.pointers[seed.buffer].at(seed.offset, "i64"), kernel.node.attrs
            settings = attrs["stream"], attrs["rate"], self.real_keys
            self._dropout = Dropout(number.load("i64"), *settings)

    def words(self, terms: Register | int) -> Any:
        return terms if self.multiplier is None else (terms + 1) // 2

    def pair_rows(self, x: Matrix, rows: Register | int, target: Matrix | None = None) -> None:
        if self.multiplier is not None:
            pairs = RowPairs(x.columns, self.lanes, x.row_stride)
            pairs.call(x.start, self.f.register(rows), (target or x).start)

    def pair_columns(self, x: Matrix, rows: Register, columns: Register | int) -> None:
        if self.multiplier is not None:
            ColumnPairs(self.lanes, x.row_stride).call(x.start, rows, self.f.register(columns))

    def pair_panels(self, panels: Register, count: Register, depth: int) -> None:
        if self.multiplier is not None:
            with self.f.loop(0, count, self.panel) as loop:
                start = panels.at(loop.counter * depth, F32)
                self.pair_rows(Matrix(start, depth, self.panel, self.panel, 1), depth)

    def tile(self, *settings: Any) -> Tile:
        return Tile(F32, *settings)._replace(multiplier=self.multiplier)

    def cycles(self, products: float) -> float:
        """An estimate for a kernel that takes this many matrix products per block of scores."""
        scores = self.batch * self.heads * self.length * self.key_count / (1 + self.is_causal)
        return scores * products * (self.key_width + self.value_width) / (4 * self.lanes)

    def floats(self, count: int) -> Register:
        return self.reserve((count + SKEW) * FLOAT32.itemsize)

    def rows(self, count: int, width: int) -> Matrix:
        """Reserves a matrix in scratch memory, with each row padded to whole vectors."""
        stride = round_up(width, self.lanes)
        return Matrix(self.floats(count * stride), count, width, stride, 1)

    def head(self, view: View, batch: Register, head: Register, rows: str = "queries") -> Matrix:
        """One head of `view`. A bias may lack the leading axes; a log-sum-exp is one column."""
        shape, strides = view.shape, view.strides
        if view is self.views.get("bias"):
            shape = self.batch, self.heads, self.length, self.key_count
            strides = (*[0] * (4 - len(strides)), *strides)
        shape, strides = (*shape, 1)[:4], (*strides, 0)[:4]
        start = batch * strides[0] + head * strides[1] + view.offset
        first = self.pointers[view.buffer].at(start, F32)
        return Matrix(first, shape[2], shape[3], strides[2], strides[3], self._extents.get(rows))

    def stop_at_hidden_keys(self) -> None:
        """Leaves out the trailing keys that the bias hides from every query."""
        f, bias = self.f, self.views["bias"]
        strides = (*[0] * (4 - len(bias.strides)), *bias.strides)
        sizes = self.real_batch, self.heads, self.real_length
        rows = [size if stride else 1 for size, stride in zip(sizes, strides, strict=False)]
        with f.loop(0, product(rows), carried=[f.constant(1)]) as loop:
            batch, head, query = digits(loop.counter, rows)
            row = self.head(bias, batch, head).row(query)
            seen = visible_keys(row, strides[3], f.register(self.real_keys), self.lanes)
            loop.carried = [seen.intrinsic("smax", loop.carried[0])]
        self.real_keys = self._extents["keys"] = loop.carried[0]

    def copy(self, source: Matrix, first: Register, count: Register, target: Matrix) -> None:
        """Copies `count` rows of `source`, from row `first` on, to the start of `target`."""
        columns = min(source.columns, target.columns)
        rows = Rows(columns, self.lanes, source.row_stride, source.column_stride, target.row_stride)
        last = self.f.register((source.real_rows or source.rows) - 1) - first
        rows.call(source.row(first), count, last, target.start)

    def load_keys(self, batch: Register, key_head: Register) -> None:
        """Copies keys and values to scratch: in place, all rows may map to one cache set."""
        first, count = self.f.constant(0), self.real_key_rows()
        for name, target in (("key", self.keys), ("value", self.values)):
            self.copy(self.head(self.views[name], batch, key_head, "keys"), first, count, target)

    def real_key_rows(self) -> Register:
        return self.f.register((self.real_keys + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS)

    def to_panels(
        self, source: Matrix, first: Register, count: Register, panels: Register, depth: int = 0
    ) -> None:
        """Transposes rows of `source` into panels of [its columns, queries].

        With a `depth` its columns are the keys, and a panel has room for that many.
        """
        axis, panel = Axis("p", source.rows), self.panel
        rows = [] if source.real_rows is None else [source.real_rows]
        keys = [self.real_keys] if depth and isinstance(self.real_keys, Register) else []
        strides = merged(((PER_CALL if keys else source.columns, source.column_stride, panel),))
        offset, spacing = of(axis) * source.row_stride, (depth or source.columns) * panel
        pack = Pack(
            F32, self.lanes, axis, offset, strides, panel, spacing, (axis.size,) * len(rows)
        )
        pack.call(source.start, first, (count + (panel - 1)) // panel * panel, panels, *rows, *keys)

    def from_panel(self, panel: Register, target: Matrix, first: Register) -> None:
        """Transposes a panel back into the rows of `target` from `first` on, up to its end."""
        f, axis, rows = self.f, Axis("p", target.columns), self._transposed
        strides = ((self.panel, 1, rows.row_stride),)
        pack = Pack(F32, self.lanes, axis, of(axis) * self.panel, strides, rows.row_stride, 0)
        pack.call(panel, f.constant(0), f.constant(target.columns), rows.start)
        place = target._replace(start=target.row(first))
        self.copy(rows, f.constant(0), self.count_from(first, self.panel), place)

    def count_from(self, first: Register, most: int) -> Register:
        return (self.f.register(self.real_length) - first).intrinsic("smin", most)

    def load_queries(self, batch: Register, head: Register, first: Register) -> Register:
        """Packs a block of queries, and their bias, into panels. Returns how many there are."""
        count = self.count_from(first, self.block)
        if self._dropout:
            self._first_row = (batch * self.heads + head) * self.real_length + first
        self.to_panels(self.head(self.views["query"], batch, head), first, count, self.queries)
        self.pair_panels(self.queries, count, self.key_width)
        if "bias" in self.views:
            bias = self.head(self.views["bias"], batch, head)
            self.to_panels(bias, first, count, self._bias, self.key_rows)
        return count

    def keys_seen(self, end: Register) -> Register:
        """How many keys the queries before position `end` attend to."""
        everything = self.f.register(self.real_keys)
        return end.intrinsic("smin", everything) if self.is_causal else everything

    @contextlib.contextmanager
    def each_panel(
        self, first: Register, count: Register, key: Register, most_keys: int
    ) -> Iterator[tuple[Register, Register]]:
        """Loops over the panels that see a key from `key` on: (offset in block, keys seen)."""
        with self.f.loop(0, count, self.panel) as loop:
            end = first + (loop.counter + self.panel).intrinsic("smin", count)
            keys = (self.keys_seen(end) - key).intrinsic("smin", most_keys)
            with self.f.when(keys > 0):
                yield loop.counter, keys

    def multiply_rows(
        self, rows: Matrix, key: Register, keys: Register, panel: Register, scores: Matrix
    ) -> None:
        """scores[key, query] = rows[key] . panel[:, query], for whole tiles of keys."""
        depth = merged(((self.words(rows.columns), 1, self.panel),))
        vectors = self.panel // self.lanes
        tile = self.tile(TILE_ROWS, rows.row_stride, vectors, self.lanes, depth, scores.row_stride)
        with self.f.loop(0, keys, TILE_ROWS) as loop:
            row, target = rows.row(key + loop.counter), scores.row(loop.counter)
            tile.call([row], panel, target, self.f.constant(False, "i1"))

    def weigh_rows(
        self, rows: Matrix, key: Register, keys: Register, weights: Matrix, panel: Register
    ) -> None:
        """panel[:, query] (+)= the sum over keys of weights[key, query] * rows[key]."""
        depth, vectors = (
            ((PER_CALL, rows.row_stride, weights.row_stride),),
            self.panel // self.lanes,
        )
        start, first, terms = rows.row(self.words(key)), 0, self.words(keys)
        for height, count in _tile_heights(rows.columns):
            tile = self.tile(height, 1, vectors, self.lanes, depth, self.panel)
            with self.f.loop(first, first + height * count, height) as loop:
                target = panel.at(loop.counter * self.panel, F32)
                tile.call([start.at(loop.counter, F32)], weights.start, target, key > 0, terms)
            first += height * count

    def score(self, product: Register, first: Register, at: Register, key: Register) -> Register:
        """Scales, biases and masks one key's products with the panel at query `first + at`."""
        if "bias" in self.views:
            bias = self._bias.at(at * self.key_rows + key * self.panel, F32).load(F32, self.panel)
            score = product.intrinsic("fmuladd", self.scale, bias)
        else:
            score = product * self.scale
        if not self.is_causal:
            return score
        return first_lanes(key - first - at, self.panel).choose(-math.inf, score)

    def dropping(self, at: Register) -> Callable[..., list[Register]]:
        """For the panel at `at` in the block: a function that masks values, given their key."""
        if (dropout := self._dropout) is None:
            return lambda key, *values: [*values]
        counters = dropout.counters(self._first_row + at, self.panel)

        def dropped(key: Register, *values: Register) -> list[Register]:
            factors = dropout.factors(counters, key)
            return [x * factors for x in values]

        return dropped


def _tile_heights(rows: int) -> list[tuple[int, int]]:
    """(height, count) of nearly equal tiles. A very low one would stall on its own additions."""
    tiles = ceil_div(rows, TILE_ROWS)
    height, higher = divmod(rows, tiles)
    return [pair for pair in ((height + 1, higher), (height, tiles - higher)) if pair[1]]
