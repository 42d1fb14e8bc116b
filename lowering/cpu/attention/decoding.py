"""Attention for a few queries, as in generating a token: each is one pass over keys and values.

The vectors lie along a key, so the cache is read where it is, in its own type.
"""

from __future__ import annotations

import math

from ....ir.ops.attention import operand_names
from ....ir.types import FLOAT32, round_up
from ...fusion.kernels import ATTENTION_AXES, Library, View
from ..emit.builder import Register, digits, product
from ..emit.elementwise import from_memory, memory_type
from ..emit.entry import KernelWriter
from ..emit.functions.exponential import exp_of_nonpositive
from ..emit.functions.logarithm import log
from .visibility import F32, visible_keys

_CYCLES_PER_VECTOR = 1.5


class Decoding(KernelWriter[Library]):
    def write(self) -> None:
        f, kernel = self.f, self.kernel
        self._views = dict(zip(operand_names(kernel.node), kernel.operands, strict=True))
        self._lanes = lanes = self.machine.lanes(FLOAT32)
        batch, heads, length, key_width = self._views["query"].shape
        _, key_heads, keys, value_width = self._views["value"].shape
        extents = {x.axis.name: n for x, n in self.extent_values(kernel.extents).items()}
        sizes = zip(ATTENTION_AXES, (batch, length, keys), strict=True)
        real_batch, real_length, real_keys = (extents.get(*x) for x in sizes)
        self._scores = self.reserve(round_up(keys, lanes) * FLOAT32.itemsize)
        most = batch * heads * length
        cycles = most * keys * (key_width + value_width) / lanes * _CYCLES_PER_VECTOR
        units, tasks = product([real_batch, heads, real_length]), self.machine.tasks_for(cycles)
        with self.own_share(units, most, tasks) as share, f.loop(*share) as loop:
            row = digits(loop.counter, [real_batch, heads, real_length])
            count = self._load_bias(row, f.register(real_keys))
            key_head = [row[0], row[1] // (heads // key_heads)]
            peak = self._score(row, key_head, count)
            total = self._exponentiate(peak, count)
            self._weigh(row, key_head, count, total)
            self._at(kernel.results[1], row).store(peak + log(total))

    def _at(self, view: View, position: list[Register]) -> Register:
        """Where the part of `view` starts that has these leading coordinates."""
        steps = zip(position, view.strides, strict=False)
        offset = sum((x * stride for x, stride in steps), self.f.constant(view.offset))
        return self.pointers[view.buffer].at(offset, self._stored_as(view))

    def _stored_as(self, view: View) -> str:
        return memory_type(self.kernel.parameters[view.buffer].dtype)

    def _row(self, view: View, position: list[Register]) -> list[Register]:
        """The last axis at `position`, as vectors of float32."""
        start, base, lanes = self._at(view, position), self._stored_as(view), self._lanes
        step, dtype = view.strides[3], self.kernel.parameters[view.buffer].dtype

        def load(first: int) -> Register:
            if step == 1:
                return start.at(first, base).load(base, lanes)
            return self.f.join(
                [start.at((first + n) * step, base).load(base) for n in range(lanes)]
            )

        return [from_memory(load(first), dtype) for first in range(0, view.shape[3], lanes)]

    def _load_bias(self, row: list[Register], count: Register) -> Register:
        """Starts the scores with the bias, and -inf past the keys. Gives how many keys are seen."""
        f, bias = self.f, self._views.get("bias")
        if self.kernel.node.attrs["causal"]:
            count = count.intrinsic("smin", row[2] + 1)
        if bias is not None:
            strides = (*[0] * (4 - len(bias.strides)), *bias.strides)
            start = self._at(bias._replace(strides=strides), row)
            count = visible_keys(start, strides[3], count, self._lanes)
        last = self._scores.at((count - 1) // self._lanes * self._lanes, F32)
        last.store(f.constant(-math.inf, F32, self._lanes))
        with f.loop(0, count) as key:
            found = (
                f.constant(0, F32)
                if bias is None
                else start.at(key.counter * strides[3], F32).load(F32)
            )
            self._scores.at(key.counter, F32).store(found)
        return count

    def _score(self, row: list[Register], key_head: list[Register], count: Register) -> Register:
        """Adds the scaled products to the scores. Gives their maximum, or 0 if that is -inf."""
        f, lanes = self.f, self._lanes
        query = self._row(self._views["query"], row)
        with f.loop(0, count, lanes, [f.constant(-math.inf, F32, lanes)]) as loop:
            sums = []
            for lane in range(lanes):
                key = (loop.counter + lane).intrinsic("smin", count - 1)
                pairs = zip(query, self._row(self._views["key"], [*key_head, key]), strict=True)
                total = f.constant(0, F32, lanes)
                for a, b in pairs:
                    total = a.intrinsic("fmuladd", b, total)
                sums.append(total)
            place, scale = self._scores.at(loop.counter, F32), self.kernel.node.attrs["scale"]
            score = _sum_of_each(sums).intrinsic("fmuladd", scale, place.load(F32, lanes))
            place.store(score)
            loop.carried = [(score > loop.carried[0]).choose(score, loop.carried[0])]
        peak = loop.carried[0].reduce("fmax")
        return peak.compare("oeq", -math.inf).choose(0, peak)

    def _exponentiate(self, peak: Register, count: Register) -> Register:
        """Turns the scores into weights. Gives their sum, or 1 for a query that sees no key."""
        f, lanes = self.f, self._lanes
        with f.loop(0, count, lanes, [f.constant(0, F32, lanes)]) as loop:
            place = self._scores.at(loop.counter, F32)
            weights = exp_of_nonpositive(place.load(F32, lanes) - peak)
            place.store(weights)
            loop.carried = [loop.carried[0] + weights]
        total = _sum_of_each(loop.carried * lanes).lane(0)
        return total.compare("oeq", 0).choose(1, total)

    def _weigh(
        self, row: list[Register], key_head: list[Register], count: Register, total: Register
    ) -> None:
        f, lanes, output = self.f, self._lanes, self.kernel.results[0]
        columns = range(0, output.shape[3], lanes)
        with f.loop(0, count, carried=[f.constant(0, F32, lanes)] * len(columns)) as loop:
            weight = self._scores.at(loop.counter, F32).load(F32).spread(lanes)
            values = self._row(self._views["value"], [*key_head, loop.counter])
            pairs = zip(values, loop.carried, strict=True)
            loop.carried = [weight.intrinsic("fmuladd", x, earlier) for x, earlier in pairs]
        assert output.strides[3] == 1
        for column, sums in zip(columns, loop.carried, strict=True):
            self._at(output, row).at(column, F32).store(sums / total)


def _sum_of_each(vectors: list[Register]) -> Register:
    """Lane n of the result is the sum of vector n. There are as many vectors as lanes."""
    lanes = len(vectors)
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.shuffle(b, even) + a.shuffle(b, odd) for a, b in pairs]
    return vectors[0]
