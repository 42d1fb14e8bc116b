"""One capture, from its first op to the restoring of all that it touched."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from ..ir.errors import ScopeActiveError
from ..ir.interrupts import Uninterrupted
from ..ir.program import turns
from ..ir.program.origins import Leaf
from ..ir.source import origin
from ..ir.temporary import temporarily
from .binding.guards import in_present_modes
from .context import active, suspended
from .dispatch.mode import RecordingMode
from .frames import OpSources, user_source
from .patches import installer
from .recording.recorder import Recorder
from .scalars.numbers import NumberInputs, expire
from .shapes.named_sizes import NamedSizes
from .tensors.captured import CapturedTensor
from .tensors.cells import External
from .tensors.memory import TensorMemory, current_memory
from .tensors.named_indexing import take_named_indices
from .tracking.objects import ObjectWatcher
from .tracking.trackers import Trackers, current_trackers


class Session:
    """Builds the parts of a capture and switches them on. No part knows of the session."""

    def __init__(self, max_nodes: int, named_sizes: NamedSizes | None = None) -> None:
        self.modes_guard = in_present_modes()
        self._undo = contextlib.ExitStack()
        objects = ObjectWatcher(installer.patch_globals)
        self.recorder = Recorder(max_nodes, OpSources(objects.labels), named_sizes is not None)
        self.numbers = NumberInputs(self.recorder)
        self.memory = TensorMemory(self.recorder, named_sizes)
        self.mode = RecordingMode(self.memory)
        self.trackers = Trackers(objects, self.memory, self.numbers, self.mode)

    def start(self) -> None:
        """The caller must reach `stop`, even if this raises."""
        if active.recorder is not None:
            raise ScopeActiveError(
                "this thread is already capturing. Complete and leave that scope first.",
                user_source(),
            )
        undo = self._undo
        undo.enter_context(self.recorder.interrupts)
        with Uninterrupted():
            undo.enter_context(turns.capturing())
            # Autocast's cached copies of weights must cross neither into the graph nor out of it.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            undo.enter_context(installer.installed())
            # A GPU's backward pass would otherwise run on another thread, which is not capturing.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(self.mode)
            if self.memory.named_sizes is not None:
                take_named_indices(CapturedTensor)
                undo.enter_context(self.memory.named_sizes.active(self.recorder))
            undo.enter_context(temporarily(current_memory, "part", self.memory))
            undo.enter_context(temporarily(current_trackers, "part", self.trackers))
            undo.enter_context(temporarily(active, "recorder", self.recorder))
            undo.callback(setattr, origin, "source", None)
            undo.callback(self.complete)

    def argument(self, example: Tensor, leaf: Leaf) -> tuple[External, CapturedTensor]:
        """Makes `example` an input of the graph. Returns that input and the step's stand-in."""
        external, stand_in = self.memory.argument(example, leaf)
        self.trackers.gradients.add_argument(stand_in, external)
        return external, stand_in

    def complete(self) -> None:
        """Puts every real tensor and object back as it was. No op is recorded after this."""
        if not self.recorder.completed:
            with Uninterrupted(), suspended():
                self.recorder.completed = True
                self.trackers.restore()
                self.memory.externals.restore()
                for reference in self.recorder.symbolics:
                    if (symbolic := reference()) is not None:
                        expire(symbolic)

    def stop(self) -> None:
        self._undo.close()
