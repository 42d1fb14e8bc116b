"""One capture, from its first op to the restoring of all that it touched."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..ir.errors import ScopeActiveError
from ..ir.interrupts import Uninterrupted
from ..ir.program import turns
from ..ir.program.origins import Leaf
from ..ir.source import origin
from ..ir.temporary import temporarily
from . import internals
from .binding.guards import in_present_modes, restore_modes
from .context import active, suspended
from .dispatch.mode import RecordingMode
from .distributed.groups import current_collectives
from .frames import OpSources, user_source
from .patches import installer
from .recording.recorder import InterruptedBetweenOps, Probe, Recorder
from .scalars.numbers import NumberInputs, expire
from .shapes.named_sizes import NamedSizes
from .tensors.captured import CapturedTensor
from .tensors.cells import External
from .tensors.evaluation import Evaluation, Interpret
from .tensors.memory import TensorMemory, current_memory
from .tensors.named_indexing import take_named_indices
from .tracing.events import Unobserved, unobserved
from .tracing.history import History
from .tracing.state import OuterState
from .tracing.tracer import Tracer
from .tracking.graph_policy import GraphPolicy
from .tracking.python_changes import changes_of
from .tracking.trackers import Trackers, current_trackers


class Adaptation(NamedTuple):
    """What the capture of a compiled function has, which can be captured again or run eagerly."""

    history: History
    interpret: Interpret | None = None
    """If it is given, a branch on data is taken, and becomes a check."""
    probe: Probe | None = None
    on_failure: Callable[[Session], None] = lambda _: None
    """Called when the step raises, before anything is put back."""
    would_catch: Callable[[], bool] | None = None
    """Whether the step handles an error of the op being recorded. None if its Python never runs."""


@contextlib.contextmanager
def _outside_the_step() -> Iterator[None]:
    """A signal's handler works on the real objects and tensors, as when it saves a checkpoint."""
    with Unobserved(), suspended():
        yield


class Session:
    """Builds the parts of a capture and switches them on. No part knows of the session."""

    def __init__(
        self,
        max_nodes: int,
        named_sizes: NamedSizes | None = None,
        adaptation: Adaptation | None = None,
    ) -> None:
        """With no `adaptation`, the capture is for a graph, which has no function behind it."""
        self.modes_guard = in_present_modes()
        self.is_assembled = False
        self._undo = contextlib.ExitStack()
        labels: dict[int, str] = {}
        interrupts = InterruptedBetweenOps(_outside_the_step)
        self.recorder = Recorder(max_nodes, OpSources(labels), named_sizes is not None, interrupts)
        self.numbers = NumberInputs(self.recorder)
        self.memory = TensorMemory(self.recorder, named_sizes)
        self.mode = RecordingMode(self.memory)
        state = OuterState(self.numbers, adaptation and adaptation.history, labels)
        self.tracer = Tracer(self.recorder, state, installer.callees(), installer.attributes())
        self.trackers = Trackers(self.tracer, self.memory, self.numbers, self.mode)
        if adaptation is not None:
            self.recorder.shows_values, self.recorder.probe = True, adaptation.probe
            if adaptation.would_catch is not None:
                review = self.trackers.collectives.review
                self.recorder.review = functools.partial(review, adaptation.would_catch)
            if adaptation.interpret is not None:
                evaluation = Evaluation(self.memory, self.numbers, adaptation.interpret)
                self.recorder.evaluate = unobserved(evaluation)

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
            undo.enter_context(temporarily(current_collectives, "part", self.trackers.collectives))
            undo.enter_context(temporarily(active, "recorder", self.recorder))
            undo.callback(setattr, origin, "source", None)
            undo.callback(self.complete)

    def argument(
        self, example: Tensor, leaf: Leaf, name: str = ""
    ) -> tuple[External, CapturedTensor]:
        """Makes `example` an input of the graph. Returns that input and the step's stand-in."""
        external, stand_in = self.memory.argument(example, leaf, name)
        self.trackers.gradients.add_argument(stand_in, external)
        return external, stand_in

    def require_nothing_left(self) -> None:
        """Refuses the effects that could not be held back, which `complete` then undoes."""
        state, gradients = self.tracer.state, self.trackers.gradients
        if state.is_for_graph:
            return
        if self.tracer.containers.restore_arrays():
            state.refuse(
                "the step writes to a NumPy array from outside it. Keep that data in a tensor."
            )
        if (changed := self.tracer.calls.settings.restore()) is not None:
            state.refuse(f"the step leaves torch's {changed} changed. Set it outside the step.")
        if (changed := state.scripted.restore()) is not None:
            state.refuse(f"the step changes '{changed}' of a scripted module. Use the original.")
        if (problem := self.modes_guard.violation(())) is not None:
            state.refuse(f"the step leaves a mode on: {problem}. Use a with statement.")
        if any(handle.id in internals.handle_table(handle) for handle in gradients.hooks):
            state.refuse("the step leaves a hook on a parameter. Register it before the step.")

    def complete(self) -> None:
        """Puts every real tensor and object back as it was. No op is recorded after this."""
        if not self.recorder.completed:
            with Uninterrupted(), suspended():
                self.recorder.completed, self.recorder.shows_values = True, False
                self.trackers.restore()
                self.tracer.containers.restore_arrays()
                self.memory.externals.restore()
                for reference in self.recorder.symbolics:
                    if (symbolic := reference()) is not None:
                        expire(symbolic)

    def stop(self) -> None:
        self._undo.close()
        state = self.tracer.state
        if not state.is_for_graph:
            self.tracer.calls.settings.restore()
            state.scripted.restore()
            restore_modes(self.modes_guard)
        elif not self.is_assembled:
            self.is_assembled = True
            for change in GraphPolicy(state, self.memory, None).once_after_failure(
                changes_of(state)
            ):
                change.apply()
