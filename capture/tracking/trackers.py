"""The trackers of one capture. Each follows one kind of state, and can put it back as it was."""

from __future__ import annotations

from .. import internals
from ..context import CurrentPart
from ..scalars.numbers import NumberInputs
from ..tensors.memory import TensorMemory
from .generators import Generators
from .gradients import Gradients
from .objects import ObjectWatcher
from .optimizers import Optimizers


class Trackers:
    def __init__(
        self,
        objects: ObjectWatcher,
        memory: TensorMemory,
        inputs: NumberInputs,
        mode: internals.DispatchMode,
    ) -> None:
        self.objects = objects
        self.gradients = Gradients(memory, mode)
        self.optimizers = Optimizers(memory, inputs, objects)
        self.generators = Generators(memory.recorder.randomness)

    def restore(self) -> None:
        for tracker in (self.optimizers, self.objects, self.gradients, self.generators):
            tracker.restore()


current_trackers: CurrentPart[Trackers] = CurrentPart()
