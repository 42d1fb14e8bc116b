"""One call of a compiled program: check it, gather its inputs, run it, and apply its effects.

Every call pays for this code, so whatever can be decided once is decided in `__init__`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, Protocol

import numpy as np

from ...ir.graph import OtherBranch, Role
from ...ir.interpreter import Interpreter
from ...ir.interrupts import Uninterrupted
from ...ir.program.effects import Call
from ...ir.program.environment import Environment, Transaction
from ...ir.program.guards import MismatchError, OtherBranchError
from ...ir.program.origins import Found, Seed
from ...ir.program.program import Program
from ...ir.program.trees import Builder, Container, builder
from ...ir.program.turns import notify, turns, wait_for, waiting
from .checked import CheckedExecutable
from .footprints import ProgramUse


class Idle(Protocol):
    """The environments that no call is using. A list will do."""

    def pop(self) -> Any:
        """Raises IndexError if there is none."""

    def append(self, environment: Any, /) -> None: ...


class Caller:
    """A program with its code and its state. Any number of threads may call it."""

    slot_shapes: tuple[Callable[[Any], object], object] | None = None
    """A reader of the sizes that a call has in objects, and what it gives for this program's.

    A growing cache has a variant for each length, and this tells them apart with one reading."""

    def __init__(
        self,
        program: Program,
        executable: CheckedExecutable,
        environment: Environment,
        saved_state: object = None,
        idle: Idle | None = None,
        like: Caller | None = None,
    ) -> None:
        """`saved_state` is what the variants of a loaded program share.

        `like` is a caller of the same capture at other sizes, which has worked out the rest.
        """
        self.program, self.executable, self.environment = program, executable, environment
        is_thread_safe = executable.is_thread_safe
        like = like if like and like.executable.is_thread_safe == is_thread_safe else None
        self._use: ProgramUse = (
            like._use if like else ProgramUse(program, is_thread_safe, saved_state)
        )
        self._idle: Idle = [environment] if idle is None else idle
        """Each call that is running has an environment to itself, with its own bound code."""
        self._changes_nothing = self._use.changes_nothing and executable.is_thread_safe
        self._is_interruptible = self._changes_nothing or environment.is_interruptible
        self._guards: list[Callable[[Any], str | None]]
        self._guards = [guard.violation for guard in environment.guards]
        if executable.expiry is not None:
            self._guards.append(executable.expiry)
        self._conditions = _ConditionChecker(program) if program.conditions.graph.checks else None
        self._number_count = len(program.graph.inputs_of(Role.NUMBER))
        self._sizes = [*executable.sizing.numbers]
        self._seed = next((i for i, x in enumerate(program.numbers) if isinstance(x, Seed)), None)
        self._found = [(i, x.index) for i, x in enumerate(program.numbers) if isinstance(x, Found)]
        self._finds_objects = program.signature.fixed_objects is not None
        self._effects = [effect.apply for effect in program.effects]
        values = [program.result, *(effect.value for effect in program.effects)]
        built = Container(list, values, list) if self._effects else program.result
        self._build: Builder = like._build if like else builder(built)

    def call(self, call: Call) -> Any:
        """Raises MismatchError, having changed nothing, if the program does not fit."""
        # This is `turns.holding`, without the microsecond that a context manager would cost.
        try:
            turns[call] = [self._use, get_ident()]
            if len(turns) > 1:
                wait_for(call)
            try:
                environment = self._idle.pop()
            except IndexError:
                environment = self.environment.another()
            try:
                result = self._call_in(environment, call)
            except BaseException as error:
                # A signal may have struck anywhere in such a call, and left its buffers unusable.
                if isinstance(error, MismatchError) or not self._changes_nothing:
                    self._idle.append(environment)
                raise
            self._idle.append(environment)
            del turns[call]
        except BaseException:
            turns.pop(call, None)
            raise
        finally:
            if waiting:
                notify()
        return result

    def _call_in(self, environment: Environment, call: Call) -> Any:
        call = environment.admit(call)
        leaves = call.tensors
        for violation in self._guards:
            if (problem := violation(leaves)) is not None:
                raise MismatchError(problem)
        if self._is_interruptible:
            return self._transact(environment.begin(), call)
        with Uninterrupted():
            return self._transact(environment.begin(), call)

    def _transact(self, transaction: Transaction, call: Call) -> Any:
        try:
            numbers = transaction.numbers()
            for position, index in self._found:
                numbers[position] = call.tensors.objects[index]  # type: ignore[attr-defined]
            if self._conditions is not None:
                self._conditions.require(call, numbers, transaction)
            run, arguments = transaction.inputs(call)
            if self._seed is not None:
                numbers[self._seed] = transaction.draw_seed()
            outputs = run(arguments, numbers[: self._number_count] + self._sizes)
        except BaseException as error:
            transaction.roll_back()
            if isinstance(error, OtherBranch):
                raise OtherBranchError(str(error)) from None
            raise
        tensors = transaction.commit(call, outputs)
        if self._finds_objects:
            tensors = [*tensors, *reversed(call.tensors.objects)]  # type: ignore[attr-defined]
        if not self._effects:
            return self._build(tensors, outputs)
        # All values are built first, so that one that fails leaves no effect half made.
        result, *values = self._build(tensors, outputs)
        for apply, value in zip(self._effects, values, strict=True):
            apply(call, value)
        return result


class _ConditionChecker:
    """Checks the branches that Python took on hyperparameters and step counters."""

    def __init__(self, program: Program) -> None:
        graph, origins = program.conditions
        self._checks, self._inputs = graph.checks, [entry.value for entry in graph.inputs]
        self._evaluate = Interpreter(self._inputs, graph.roots)
        positions: dict[Any, int] = {origin: i for i, origin in enumerate(program.numbers)}
        self._places: list[Any] = [positions.get(origin, origin) for origin in origins]
        """A position among the numbers, or the origin of a tensor."""
        self._last_passed: list[Any] | None = None

    def require(self, call: Call, numbers: Sequence[float], transaction: Transaction) -> None:
        values = [
            numbers[place] if type(place) is int else transaction.read(call, place).tolist()
            for place in self._places
        ]
        last = self._last_passed
        if values == last and (0 not in values or repr(values) == repr(last)):  # Zero has a sign.
            return
        arrays = [
            np.array(value, x.dtype).reshape(x.shape) if x.shape else x.dtype.type(value)
            for x, value in zip(self._inputs, values, strict=True)
        ]
        for check, passed in zip(self._checks, self._evaluate(arrays), strict=True):
            if not passed:
                where = f" (decided under {check.source})" if check.source else ""
                raise MismatchError(check.message + where)
        self._last_passed = values
