"""The Python numbers that each call passes to the graph, such as a learning rate."""

from __future__ import annotations

from ...ir import ops
from ...ir.program.origins import NumberOrigin, Seed
from ...ir.value import Value
from ..recording.recorder import Recorder
from .numbers import Number


class NumberInputs:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._origins: dict[Value, NumberOrigin] = {}

    def add(self, origin: NumberOrigin, current: float) -> Number:
        """A new input. The host knows its `current` value, so Python may branch on it."""
        recorder, placeholder = self._recorder, ops.placeholder(origin.dtype)
        self._origins[placeholder] = origin
        recorder.host_values.offer(placeholder, ops.constant(current, origin.dtype).attrs["data"])
        return Number(placeholder, recorder, next(recorder.ids))

    def origins(self) -> dict[Value, NumberOrigin]:
        """Where a call finds each input, the random seed included, in the order of first use."""
        seed = self._recorder.randomness.seed
        origins = self._origins if seed is None else {**self._origins, seed: Seed()}
        return dict(sorted(origins.items(), key=lambda item: item[0].serial))
