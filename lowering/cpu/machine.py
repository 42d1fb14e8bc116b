"""What the generator needs to know of a processor."""

from __future__ import annotations

from typing import NamedTuple

from ...ir.types import DType

MAX_TASKS = 255
# Handing work to another core and hearing back takes about a tenth of this.
_MIN_TASK_CYCLES = 5_000
# Longer work is cut finer, so that a core which is held up does not hold up the rest.
_FINE_TASK_CYCLES = 150_000


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    threads: int
    is_x86: bool = True
    has_half: bool = True
    """Whether it converts float16 by itself."""
    instruction_set: str | None = None
    """A name such as "x86-64-v3", or None for all that this processor has."""
    features: frozenset[str] = frozenset()
    """LLVM's names for its extensions, by which the instruction of a product is chosen."""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def threads_for(self, cycles: float) -> int:
        return max(1, min(self.threads, int(cycles // _MIN_TASK_CYCLES), MAX_TASKS))

    def tasks_for(self, cycles: float) -> int:
        threads = self.threads_for(cycles)
        rounds = min(int(cycles // (threads * _FINE_TASK_CYCLES)), 4, MAX_TASKS // threads)
        return threads * max(rounds, 1) if threads > 1 else 1


PLAIN = Machine(vector_bytes=32, registers=16, threads=1)
"""A processor with no instruction for narrow products."""
