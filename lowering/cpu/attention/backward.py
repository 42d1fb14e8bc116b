"""The gradients of attention. Probabilities are computed again, a block at a time.

One thread takes a whole key head, with all its query heads, so no two threads add to one sum.
"""

from __future__ import annotations

from ....ir.types import FLOAT32
from ..emit.builder import Register
from ..emit.functions.exponential import exp_of_nonpositive
from ..products.blocking import SKEW, TILE_ROWS, panel_width
from ..products.tiles import PER_CALL
from .blocks import F32, AttentionWriter, Matrix

_KEY_BLOCK = 48


class Backward(AttentionWriter):
    def write(self) -> None:
        f, widths = self.f, (self.key_width, self.value_width)
        self._key_sums, self._value_sums = (self.rows(self.key_rows, width) for width in widths)
        self._query_rows, self._grad_rows = (self.rows(self.block, width) for width in widths)
        self._query_sums, self._grads = (self.floats(self.block * width) for width in widths)
        self._outputs = self.floats(self.block * self.value_width)
        self._log_totals, self._expected = self.floats(self.block), self.floats(self.block)
        self._weights = self.rows(_KEY_BLOCK, self.block + SKEW)
        self._score_grads = self.rows(_KEY_BLOCK, self.block + SKEW)
        self._keys_to_weigh, self._grads_to_weigh = self.keys, None
        if self.multiplier is not None:  # These two are summed over both of their axes.
            self._keys_to_weigh = self.rows(self.key_rows // 2, self.key_width)
            self._grads_to_weigh = self.rows(_KEY_BLOCK // 2, self.block + SKEW)
        tasks = self.machine.tasks_for(self.cycles(5))
        units, most = self.real_batch * self.key_heads, self.batch * self.key_heads
        with self.own_share(units, most, tasks) as share, f.loop(*share) as loop:
            self._key_head(loop.counter // self.key_heads, loop.counter % self.key_heads)

    def _key_head(self, batch: Register, key_head: Register) -> None:
        f, all_sums = self.f, (self._key_sums, self._value_sums)
        self.load_keys(batch, key_head)
        self.pair_rows(self.keys, self.real_keys, self._keys_to_weigh)
        for rows in (self.keys, self.values):
            self.pair_columns(rows, self.real_key_rows(), rows.columns)
        for sums in all_sums:
            with f.loop(0, self.real_key_rows() * sums.row_stride, self.lanes) as loop:
                sums.start.at(loop.counter, F32).store(f.constant(0, F32, self.lanes))
        with f.loop(0, self.group) as member, f.loop(0, self.real_length, self.block) as block:
            self._query_block(batch, key_head * self.group + member.counter, block.counter)
        for sums, view in zip(all_sums, self.kernel.results[1:], strict=True):
            target = self.head(view, batch, key_head, "keys")
            self.copy(sums, f.constant(0), f.register(self.real_keys), target)

    def _query_block(self, batch: Register, head: Register, first: Register) -> None:
        f, count = self.f, self.load_queries(batch, head, first)
        self._load_gradients(batch, head, first, count)
        seen = self.keys_seen(first + count)
        with f.loop(0, seen, _KEY_BLOCK) as loop:
            key = loop.counter
            with self.each_panel(first, count, key, _KEY_BLOCK) as (at, keys):
                self._panel(first, at, key, keys)
            keys = (seen - key).intrinsic("smin", _KEY_BLOCK)
            spans = first, count, key, keys
            self._add_to_keys(self._weights, self._grad_rows, self._value_sums, *spans)
            self._add_to_keys(self._score_grads, self._query_rows, self._key_sums, *spans)
        target = self.head(self.kernel.results[0], batch, head)
        with f.loop(0, count, self.panel) as loop:
            sums = self._query_sums.at(loop.counter * self.key_width, F32)
            self.from_panel(sums, target, first + loop.counter)

    def _load_gradients(
        self, batch: Register, head: Register, first: Register, count: Register
    ) -> None:
        f, panel = self.f, self.panel
        query, grad, output, log_totals = (
            self.head(self.views[name], batch, head)
            for name in ("query", "grad", "output", "log_total")
        )
        self.copy(query, first, count, self._query_rows)
        self.copy(grad, first, count, self._grad_rows)
        self.to_panels(grad, first, count, self._grads)
        self.to_panels(output, first, count, self._outputs)
        self.to_panels(log_totals, first, count, self._log_totals)
        with f.loop(0, count, panel) as outer:
            with f.loop(0, self.value_width, carried=[f.constant(0, F32, panel)]) as loop:
                place = outer.counter * self.value_width + loop.counter * panel
                a, b = (x.at(place, F32).load(F32, panel) for x in (self._grads, self._outputs))
                loop.carried = [a.intrinsic("fmuladd", b, loop.carried[0])]
            self._expected.at(outer.counter, F32).store(loop.carried[0])
        self.pair_panels(self._grads, count, self.value_width)
        for rows in (self._query_rows, self._grad_rows):
            self.pair_rows(rows, count)

    def _panel(self, first: Register, at: Register, key: Register, keys: Register) -> None:
        """Fills a panel's weights and score gradients, and adds to its queries' gradients."""
        blocks = self._weights, self._score_grads
        weights, grads = (x._replace(start=x.start.at(at, F32)) for x in blocks)
        self.multiply_rows(self.keys, key, keys, self.queries.at(at * self.key_width, F32), weights)
        output_grads = self._grads.at(at * self.value_width, F32)
        self.multiply_rows(self.values, key, keys, output_grads, grads)
        log_total = self._log_totals.at(at, F32).load(F32, self.panel)
        expected = self._expected.at(at, F32).load(F32, self.panel)
        dropped = self.dropping(at)
        with self.f.loop(0, (keys + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS) as loop:
            places = [x.row(loop.counter) for x in (weights, grads)]
            product, weight_grad = (place.load(F32, self.panel) for place in places)
            score = self.score(product, first, at, key + loop.counter)
            weight = exp_of_nonpositive(score - log_total)
            kept, weight_grad = dropped(key + loop.counter, weight, weight_grad)
            places[0].store(kept)
            places[1].store(weight * (weight_grad - expected) * self.scale)
        self.pair_rows(grads._replace(columns=self.panel), keys, self._grads_to_weigh)
        sums = self._query_sums.at(at * self.key_width, F32)
        self.weigh_rows(self._keys_to_weigh, key, keys, self._grads_to_weigh or grads, sums)

    def _add_to_keys(
        self,
        weights: Matrix,
        rows: Matrix,
        sums: Matrix,
        first: Register,
        count: Register,
        key: Register,
        keys: Register,
    ) -> None:
        """sums[key] += the sum over queries of weights[key, query] * rows[query]."""
        f, depth, lanes = self.f, ((PER_CALL, 1, rows.row_stride),), self.lanes
        widest = panel_width(self.machine, FLOAT32)
        self.pair_columns(weights, (keys + (TILE_ROWS - 1)) // TILE_ROWS * TILE_ROWS, count)
        for column in range(0, rows.row_stride, widest):
            vectors = min(widest, rows.row_stride - column) // lanes
            tile = self.tile(TILE_ROWS, weights.row_stride, vectors, lanes, depth, sums.row_stride)
            with f.loop(0, keys, TILE_ROWS) as loop:
                # The panels before the first query that sees these keys have not been computed.
                ahead = (key + loop.counter - first).intrinsic("smax", 0)
                skipped = (
                    ahead // (2 if self.multiplier else 1) if self.is_causal else f.constant(0)
                )
                tile.call(
                    [weights.start.at(loop.counter * weights.row_stride + skipped, F32)],
                    rows.start.at(skipped * rows.row_stride + column, F32),
                    sums.start.at((key + loop.counter) * sums.row_stride + column, F32),
                    f.constant(True, "i1"),
                    self.words(count) - skipped,
                )
