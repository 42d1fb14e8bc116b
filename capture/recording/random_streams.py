"""Random draws. Each call takes one seed from torch's generator, and each op is a stream of it."""

from __future__ import annotations

from ...ir import ops
from ...ir.types import INT64, Shape
from ...ir.value import Value


class RandomStreams:
    def __init__(self) -> None:
        self.seed: Value | None = None
        """The graph's input for the seed, once an op has drawn."""
        self.stream = 0
        """The number of the next stream. Setting it back repeats earlier draws."""
        self.may_rewind = False
        """Whether the step has saved the generator's state, as checkpointing does."""

    def bits(self, shape: Shape) -> Value:
        if self.seed is None:
            self.seed = ops.placeholder(INT64)
        self.stream += 1
        return ops.random_bits(self.seed, self.stream - 1, shape)
