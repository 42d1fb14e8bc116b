"""The trackers of one capture. Each follows one kind of state, and can put it back as it was."""

from __future__ import annotations

from .. import internals
from ..context import CurrentPart
from ..distributed.data_parallel import Reducers
from ..distributed.order import Collectives
from ..scalars.numbers import NumberInputs
from ..tensors.memory import TensorMemory
from ..tracing.tracer import Tracer
from .generators import Generators
from .gradients import Gradients
from .optimizers import Optimizers


class Trackers:
    def __init__(
        self,
        tracer: Tracer,
        memory: TensorMemory,
        inputs: NumberInputs,
        mode: internals.DispatchMode,
    ) -> None:
        self.tracer, self.python = tracer, tracer.state
        self.collectives = Collectives(memory)
        self.reducers = Reducers(self.collectives, tracer)
        self.gradients = Gradients(memory, mode, tracer)
        self.optimizers = Optimizers(memory, inputs, tracer)
        self.generators = Generators(memory.recorder.randomness)

    def restore(self) -> None:
        self.optimizers.restore()
        self.gradients.restore()


current_trackers: CurrentPart[Trackers] = CurrentPart()
