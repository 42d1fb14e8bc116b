"""A file's arrays as the environment of a call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ...ir.program.environment import Run
from ...ir.program.guards import MismatchError
from ...ir.program.origins import Origin, Saved, Seed
from ...ir.program.program import Program
from ..arrays import to_array
from ..call.checked import CheckedExecutable
from .arguments import ArrayArguments
from .conversion import to_tensor, write_back
from .state import SavedState, Seeds, number_of


class FileArrays:
    def __init__(self, program: Program, executable: CheckedExecutable, state: SavedState) -> None:
        self.program, self.state = program, state
        self.structure = [x.metadata.shape for x in program.tensors if x.per_call]
        self.guards = program.guards
        draws = any(isinstance(number, Seed) for number in program.numbers)
        self.is_interruptible = not (program.graph.updates or program.write_backs or draws)
        names = [x.name for x in program.tensors if not x.per_call]
        self._bind = functools.partial(state.tensors.bind, executable, names)
        self._run, self._moves = self._bind(), state.tensors.moves
        self._hyperparameters: object = None

    def bound(self) -> Run:
        if self._moves != self.state.tensors.moves:
            self._run, self._moves = self._bind(), self.state.tensors.moves
        return self._run

    def numbers(self) -> list[float]:
        values = self.state.hyperparameters.values()
        if values is not self._hyperparameters:
            self._numbers = [
                number_of(values, x.name, x.dtype) if isinstance(x, Saved) else 0
                for x in self.program.numbers
            ]
            self._hyperparameters = values
        return self._numbers

    def admit(self, call: ArrayArguments) -> ArrayArguments:
        if call.structure != self.structure:
            raise MismatchError("the shape of an argument changed")
        for write in self.program.write_backs:
            call.require_writable(write.tensor)
        return call

    def begin(self, call: ArrayArguments) -> _Transaction:
        return _Transaction(self, call)


class _Transaction:
    _drawn_from: Seeds | None = None

    def __init__(self, arrays: FileArrays, call: ArrayArguments) -> None:
        self._arrays, self._call, self.numbers = arrays, call, arrays.numbers

    def read(self, origin: Origin) -> Any:
        assert isinstance(origin, Saved)
        return self._arrays.state.tensors.read(origin.name)

    def inputs(self) -> tuple[Run, Sequence[Any]]:
        return self._arrays.bound(), self._call.tensors

    def draw_seed(self) -> int:
        self._drawn_from = self._arrays.state.seeds
        assert self._drawn_from is not None
        return self._drawn_from.next

    def commit(self, outputs: list[Any]) -> Sequence[Any]:
        call = self._call
        if self._drawn_from is not None:
            self._drawn_from.advance()
        call.outputs = built = [*map(to_tensor if call.wants_tensors else to_array, outputs)]
        for argument, output in self._arrays.program.write_backs:
            write_back(call.given[argument], built[output])
        return built

    def roll_back(self) -> None:
        """Nothing has changed before `commit`: a failed run leaves the arrays as they were."""
