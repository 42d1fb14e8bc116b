"""Times a piece against eager, on calls that the program makes anyway."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

WARM_CALLS = 128
"""Of the compiled function, before any of its pieces is timed."""
WARM_RUNS = 4096
"""Of the piece, which is enough too: one call may be a whole training run."""
_CLEAR_LOSS, _CLEAR_WIN = 1.1, 0.85
_FEWEST_TURNS = 3
# Irregular, or else a program that alternates two kinds of work would give one to each side.
_IS_EAGER = [turn == "e" for turn in "cceceeceecceceeccceecece"]


class Race:
    """For the runs of one piece on inputs of about one size."""

    def __init__(self, calls: int) -> None:
        """`calls` is how often the compiled function has been called by now."""
        self.is_over = False
        self.loss: float | None = None
        """How many times as long the piece took, once it has lost."""
        self._calls_before, self._runs = calls, 0
        self._seconds: tuple[list[float], list[float]] = [], []

    def is_due(self, calls: int, patience: int) -> bool:
        """Counts a run, and tells whether to time it."""
        self._runs += 1
        warm_calls = min(self._runs, calls - self._calls_before)
        return warm_calls > WARM_CALLS * patience or self._runs > WARM_RUNS * patience

    @property
    def is_eagers_turn(self) -> bool:
        return _IS_EAGER[sum(map(len, self._seconds)) % len(_IS_EAGER)]

    def timed(self, run: Callable[[], Any], is_eager: bool) -> Any:
        random_state = torch.default_generator.get_state()
        start = time.perf_counter()
        result = run()
        self._seconds[is_eager].append(time.perf_counter() - start)
        # Compiled draws are not eager's bits, and a seeded run must not depend on a clock.
        draws = not torch.equal(random_state, torch.default_generator.get_state())
        if draws or torch.cuda.is_initialized():  # A GPU's ops return before they have run.
            self.is_over = True
        else:
            self._judge(*self._seconds)
        return result

    def _judge(self, compiled: list[float], eager: list[float]) -> None:
        if min(len(compiled), len(eager)) < _FEWEST_TURNS:
            return
        # Noise only ever adds time, so a verdict needs the best runs and the typical ones to agree.
        ratios = [best(compiled) / best(eager) for best in (statistics.median, min)]
        is_last = len(compiled) + len(eager) >= len(_IS_EAGER)
        if is_last and min(ratios) > _CLEAR_LOSS:
            self.loss = ratios[0]
        self.is_over = is_last or max(ratios) < _CLEAR_WIN
