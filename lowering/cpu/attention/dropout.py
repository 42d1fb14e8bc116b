"""Dropout's mask, drawn in registers in both directions. It equals that of the expansion."""

from __future__ import annotations

from ....ir.ops.attention import DRAW_BITS, kept_factor, least_kept_draw
from ....ir.ops.random import GAMMA, ROUNDS
from ..emit.builder import Register
from .visibility import F32


class Dropout:
    """Score number `n` draws `mix(key + n * GAMMA)`, as in `random_bits`."""

    def __init__(self, seed: Register, stream: int, rate: float, keys: Register | int) -> None:
        """`keys` is how many scores each query has in this call."""
        mixed = _mix_top_bits(seed + (stream + 1) * GAMMA)
        self._key = mixed ^ mixed.apply("lshr", 31)
        self._row_step = seed.function.register(keys) * GAMMA
        self._rate = rate

    def counters(self, row: Register, lanes: int) -> Register:
        """Those of the first key, for `lanes` queries from `row` on. Rows count over all heads."""
        return (row + row.function.counting(lanes)) * self._row_step + self._key

    def factors(self, counters: Register, key: Register) -> Register:
        """What one key's probabilities are multiplied by: 0 where they are dropped."""
        bits = _mix_top_bits(counters + key * GAMMA)
        draws = bits.apply("lshr", 64 - DRAW_BITS).convert("trunc", "i32")
        factor = bits.function.constant(kept_factor(self._rate), F32)
        return (draws < least_kept_draw(self._rate)).choose(0, factor)


def _mix_top_bits(bits: Register) -> Register:
    """SplitMix64 without its last step, which leaves the top 31 bits as they are."""
    for shift, multiplier in ROUNDS:
        bits = (bits ^ bits.apply("lshr", shift)) * multiplier
    return bits
