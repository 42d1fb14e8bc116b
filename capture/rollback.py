"""Takes back an eager run of the beginning of a step, as far as a failed capture has come."""

from __future__ import annotations

import torch

from ..ir.program.origins import store
from .binding.trees import is_number
from .context import suspended
from .scalars.numbers import number_of
from .session import Session
from .tracking.gradients import set_grad
from .tracking.python_changes import Assignment, changes_of
from .tracking.tracked_optimizer import Snapshot


class Rollback:
    """Make it while the session is open. It keeps no part of the capture alive."""

    def __init__(self, session: Session) -> None:
        trackers = session.trackers
        changes = list(changes_of(trackers.python))
        assignments = [x for x in changes if isinstance(x, Assignment)]
        has_counted = any(is_number(x.new) or number_of(x.new) for x in assignments)
        self.is_wanted = len(changes) == len(assignments) and not has_counted
        """False if the step has counted or branched, since a count that is undone comes again."""
        self.is_wanted &= not session.recorder.has_branched
        targets = [(*x.target(), x.old) for x in assignments]
        self._slots = [(outer.value, key, old) for outer, key, old in targets]
        self._optimizers = [x.optimizer for x in trackers.optimizers.tracked.values()]
        self._grads = [(x.owner.real, x.before) for x in trackers.gradients.records.values()]
        flags = trackers.gradients.flags_before.values()
        self._flags = [(trackers.gradients.owner_of(x).real, flag) for x, flag in flags]
        self._written = [x.real for x in session.memory.externals.all if x.changed]

    def prepare(self) -> None:
        """Call it just before the eager run."""
        with suspended():
            written = [x for x in self._written if x is not None]
            self._contents = [(x, x.data, x.detach().clone()) for x in written]
            self._tables = [*map(Snapshot, self._optimizers)]
            self._random_state = torch.default_generator.get_state()

    def apply(self) -> None:
        for tensor, data, contents in self._contents:
            tensor.data = data.copy_(contents)
        for owner, flag in self._flags:
            if owner is not None and owner.is_leaf:
                owner.requires_grad = flag
        for owner, grad in self._grads:
            set_grad(owner, grad)
        for snapshot in self._tables:
            snapshot.restore()
        for container, key, old in self._slots:
            store(container, key, old)
        torch.default_generator.set_state(self._random_state)
