"""A file's arrays as the environment of a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...ir.program.environment import Run
from ...ir.program.guards import MismatchError
from ...ir.program.origins import Origin, Saved, Seed
from ...ir.program.program import Program
from ..arrays import to_array, to_tensor
from ..call.checked import CheckedExecutable
from .arguments import ArrayArguments
from .conversion import write_back
from .state import SavedState


class FileArrays:
    """It is also the transaction of each call, since nothing changes before `commit`."""

    def __init__(self, program: Program, executable: CheckedExecutable, state: SavedState) -> None:
        self._program, self._state, self.guards = program, state, program.guards
        self.another = functools.partial(FileArrays, program, executable, state)
        self.structure = [x.metadata.shape for x in program.tensors if x.per_call]
        self._seeds = state.seeds if any(isinstance(x, Seed) for x in program.numbers) else None
        self.is_interruptible = not (program.graph.updates or program.write_backs or self._seeds)
        names = [x.name for x in program.tensors if not x.per_call]
        self._bind = functools.partial(executable.bind_stored, state.store, names)
        self._run, self._moves = self._bind(), state.store.moves
        self._numbers: list[float] = []
        self._groups: object = None
        """The `param_groups` that `_numbers` were read from."""

    def admit(self, call: ArrayArguments) -> ArrayArguments:
        if call.structure != self.structure:
            raise MismatchError("the shape of an argument changed")
        for write in self._program.write_backs:
            call.require_writable(write.tensor)
        return call

    def begin(self) -> FileArrays:
        return self

    def numbers(self) -> list[float]:
        state = self._state
        try:
            if state.param_groups == self._groups:
                return self._numbers
        except (RuntimeError, ValueError):  # An array has no truth value. The check below names it.
            pass
        groups = state.checked_groups()
        self._numbers = [
            state.hyperparameter(groups, x) if isinstance(x, Saved) else 0
            for x in self._program.numbers
        ]
        self._groups = groups
        return self._numbers

    def read(self, call: ArrayArguments, origin: Origin) -> Any:
        assert isinstance(origin, Saved)
        return self._state.store.peek(origin.name)

    def inputs(self, call: ArrayArguments) -> tuple[Run, Sequence[Any]]:
        if self._moves != self._state.store.moves:
            self._run, self._moves = self._bind(), self._state.store.moves
        return self._run, call.tensors

    def draw_seed(self) -> int:
        assert self._seeds is not None
        return self._seeds.next

    def commit(self, call: ArrayArguments, outputs: list[Any]) -> Sequence[Any]:
        if self._seeds is not None:
            self._seeds.advance()
        call.outputs = built = [*map(to_tensor if call.wants_tensors else to_array, outputs)]
        for argument, output in self._program.write_backs:
            write_back(call.given[argument], built[output])
        return built

    def roll_back(self) -> None:
        """A failed run leaves the arrays as they were."""
