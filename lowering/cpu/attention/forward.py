"""Attention with a running softmax (Dao et al., 2022), so that no matrix of scores is stored."""

from __future__ import annotations

import math

from ....ir.types import ceil_div
from ..emit.builder import Register, product
from ..emit.functions.exponential import exp_of_nonpositive
from ..emit.functions.logarithm import log
from .blocks import F32, AttentionWriter, Matrix

_KEY_BLOCK = 240


class Forward(AttentionWriter):
    def write(self) -> None:
        f, blocks = self.f, (self.real_length + (self.block - 1)) // self.block
        if "bias" in self.views and self.key_count >= max(_KEY_BLOCK, 2 * self.length):
            self.stop_at_hidden_keys()
        self._scores = self.rows(_KEY_BLOCK, self.panel)
        self._sums = self.floats(self.block * self.value_width)
        self._peaks, self._totals = self.floats(self.block), self.floats(self.block)
        units = product([self.real_batch, self.heads, blocks])
        most = self.batch * self.heads * ceil_div(self.length, self.block)
        tasks = self.machine.tasks_for(self.cycles(2))
        with self.own_share(units, most, tasks) as (start, stop), f.loop(start, stop) as loop:
            unit = loop.counter
            batch, head = unit // (blocks * self.heads), unit // blocks % self.heads
            with f.when(unit.compare("eq", start) | (unit % (blocks * self.group) < 1)):
                self.load_keys(batch, head // self.group)
                self.pair_columns(self.keys, self.real_key_rows(), self.key_width)
                self.pair_rows(self.values, self.real_keys)
            self._query_block(batch, head, unit % blocks * self.block)

    def _query_block(self, batch: Register, head: Register, first: Register) -> None:
        f, count = self.f, self.load_queries(batch, head, first)
        with (
            f.loop(0, self.keys_seen(first + count), _KEY_BLOCK) as loop,
            self.each_panel(first, count, loop.counter, _KEY_BLOCK) as (at, keys),
        ):
            key, queries = loop.counter, self.queries.at(at * self.key_width, F32)
            self.multiply_rows(self.keys, key, keys, queries, self._scores)
            self._exponentiate(first, at, key, keys)
            self.pair_rows(self._scores, keys)
            sums = self._sums.at(at * self.value_width, F32)
            self.weigh_rows(self.values, key, keys, self._scores, sums)
        output, log_totals = (self.head(view, batch, head) for view in self.kernel.results)
        with f.loop(0, count, self.panel) as loop:
            self._finish(loop.counter, first + loop.counter, output, log_totals)

    def _exponentiate(self, first: Register, at: Register, key: Register, keys: Register) -> None:
        """Turns scores into weights, and rescales the earlier keys' sums to the new maximum."""
        f, panel = self.f, self.panel
        peaks, totals = self._peaks.at(at, F32), self._totals.at(at, F32)
        before = (key > 0).choose(peaks.load(F32, panel), -math.inf)
        with f.loop(0, keys, carried=[before]) as loop:
            place = self._scores.row(loop.counter)
            score = self.score(place.load(F32, panel), first, at, key + loop.counter)
            place.store(score)
            loop.carried = [(score > loop.carried[0]).choose(score, loop.carried[0])]
        peaks.store(loop.carried[0])
        peak = _finite(loop.carried[0])
        rescale = exp_of_nonpositive(before - peak)
        with f.when(key > 0):
            self._scale_sums(at, rescale)
        dropped = self.dropping(at)
        with f.loop(0, keys, carried=[f.constant(0, F32, panel)]) as loop:
            place = self._scores.row(loop.counter)
            weight = exp_of_nonpositive(place.load(F32, panel) - peak)
            place.store(*dropped(key + loop.counter, weight))
            loop.carried = [loop.carried[0] + weight]
        totals.store((key > 0).choose(totals.load(F32, panel) * rescale, 0) + loop.carried[0])

    def _scale_sums(self, at: Register, factor: Register) -> None:
        with self.f.loop(0, self.value_width) as loop:
            place = self._sums.at(at * self.value_width + loop.counter * self.panel, F32)
            place.store(place.load(F32, self.panel) * factor)

    def _finish(self, at: Register, first: Register, output: Matrix, log_totals: Matrix) -> None:
        f, peaks = self.f, self._peaks.at(at, F32)
        total = self._totals.at(at, F32).load(F32, self.panel)
        total = total.compare("oeq", 0).choose(1, total)
        self._scale_sums(at, total.like(1) / total)
        self.from_panel(self._sums.at(at * self.value_width, F32), output, first)
        peaks.store(_finite(peaks.load(F32, self.panel)) + log(total))
        with f.loop(0, self.count_from(first, self.panel)) as loop:
            log_totals.row(first + loop.counter).store(peaks.at(loop.counter, F32).load(F32))


def _finite(peak: Register) -> Register:
    """The maximum score, or 0 for a query that sees no key, where -inf would give NaN."""
    return peak.compare("oeq", -math.inf).choose(0, peak)
