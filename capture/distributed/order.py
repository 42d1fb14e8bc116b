"""The collectives of one capture, as a chain that keeps eager's order.

A call that is tried again, on another graph or in Python, must not have sent anything. So a check
whose failure leads to another try is moved in front of the first collective.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...ir import ops
from ...ir.errors import SideEffectError
from ...ir.graph import Check
from ...ir.ops import CollectiveCall, Held, Phase
from ...ir.passes.checks import first_failure
from ...ir.patterns import producer
from ...ir.types import INT32, TensorType
from ...ir.value import Value
from ..frames import user_source
from ..tensors.cells import Place
from ..tensors.memory import TensorMemory
from ..tensors.overlap import may_overlap

_numbers = WeakIdKeyDictionary()
_next_number = itertools.count()


def held(value: Any) -> Held:
    """Numbered in the order of first use, so that the next run of a script finds cached code."""
    if value not in _numbers:
        _numbers[value] = next(_next_number)
    return Held(value, f"<{type(value).__name__} {_numbers[value]}>")


def refuse(problem: str) -> NoReturn:
    raise SideEffectError(problem, user_source())


class _Started(NamedTuple):
    name: str
    targets: Sequence[Tensor]
    waits_by_itself: bool


class Collectives:
    def __init__(self, memory: TensorMemory) -> None:
        self.memory, self._recorder = memory, memory.recorder
        self.held_back: Callable[[], object] | None = None
        """Records the work that was put off until just before the next collective."""
        self._running = threading.local()
        self._first_failure = ops.placeholder(INT32)
        """Among the checks that precede all collectives, which only `finish` knows."""
        self._tokens: list[Check] = []
        """They hold each collective's place among the recorder's checks."""
        self._started: dict[int, _Started] = {}

    @property
    def count(self) -> int:
        return len(self._tokens)

    def flush(self) -> None:
        held_back, self.held_back = self.held_back, None
        if held_back is not None:
            held_back()

    def add(
        self,
        name: str,
        phase: Phase,
        operands: Sequence[Value],
        arguments: tuple[Any, ...],
        types: Sequence[TensorType] = (),
    ) -> list[Value]:
        """Appends one step to the chain, and returns its results."""
        self.flush()
        checks, token, failure, since = self._recorder.checks, _true(), self._first_failure, []
        if self._tokens:
            token, since = self._tokens[-1].passed, checks[self._index(self._tokens[-1]) + 1 :]
            failure = first_failure(since)
        call = CollectiveCall(
            arguments,
            (),
            tuple(range(len(types))),
            phase=phase,
            position=self.count,
            checks=[replace(_after_sending(x), passed=_true()) for x in since],
            running=self._running,
        )
        target = f"distributed.{name}"
        *results, token = ops.foreign(target, [*operands, failure], call, types, token)
        self._tokens.append(Check(token, "the collectives have run", source=user_source()))
        checks.append(self._tokens[-1])
        return results

    def review(self, would_catch: Callable[[], bool], check: Check) -> Check:
        """Has Python take over wherever eager would go on after this check has failed."""
        if not (self._tokens and (check.is_limit or would_catch())):
            return check
        if ops.follows_from_collective(check.passed):
            if check.is_limit:
                refuse(
                    "only Python could go on after this, which depends on a collective and so "
                    f"cannot be ruled out before the step sends: {check.message}."
                )
            refuse(
                "the step may handle the error of an op on data that comes from a collective, "
                "which would run twice. Take the op out of the try block."
            )
        return replace(check, is_limit=True)

    def _index(self, token: Check) -> int:
        checks = self._recorder.checks
        found = next((i for i in reversed(range(len(checks))) if checks[i] is token), None)
        if found is None:
            refuse(
                "the step makes a collective inside torch.cond or a loop's body, or in a backward "
                "pass that comes after the call. Move it out, or move backward() into the step."
            )
        return found

    def start(self, name: str, operands: Sequence[Value], arguments: tuple[Any, ...]) -> int:
        """Returns the position by which `expect` and `wait` know it."""
        self.add(name, Phase.START, operands, arguments)
        return self.count - 1

    def expect(
        self, position: int, name: str, targets: Sequence[Tensor], waits_by_itself: bool = False
    ) -> None:
        """Says where a start's results go. A functional one is waited for at its first use."""
        self._started[position] = _Started(name, targets, waits_by_itself)
        self.memory.before_access = self._before_access

    def wait(self, position: int) -> None:
        name, targets, _ = self._started.pop(position)
        if not self._started:
            self.memory.before_access = None
        places = map(self.memory.place, targets)
        types = [TensorType(place.dtype, place.view.shape) for place in places]
        received = self.add(f"{name}.wait", Phase.WAIT, (), (position,), types)
        for target, value in zip(targets, received, strict=True):
            self.memory.write(target, value)

    def _before_access(self, place: Place) -> None:
        for position, (name, targets, waits_by_itself) in list(self._started.items()):
            if any(may_overlap(place, self.memory.place(x)) for x in targets):
                if not waits_by_itself:
                    refuse(
                        f"the step uses a tensor that {name} is still writing. Call wait() on the "
                        "work handle first."
                    )
                self.wait(position)

    def settle(self) -> None:
        """Call it once the step has returned."""
        self.flush()
        for position, (name, _, waits_by_itself) in list(self._started.items()):
            if not waits_by_itself:
                refuse(
                    f"the step returns while its {name} is in flight. Call wait() on the work "
                    "handle inside the step."
                )
            self.wait(position)

    def finish(self) -> tuple[list[Check], dict[Value, Value]]:
        """The graph's checks, and the value of the placeholder that the chain starts from.

        A check between two collectives is left to the second. No state is written before that.
        """
        checks = self._recorder.checks
        if not self._tokens:
            return checks, {}
        places = [*map(self._index, self._tokens)]
        before = [*checks[: places[0]], *filter(_can_be_moved_up, checks[places[0] :])]
        after = [_after_sending(x) for x in checks[places[-1] :] if not _can_be_moved_up(x)]
        first: CollectiveCall = producer(self._tokens[0].passed).attrs["call"]
        first.checks[:] = [replace(x, passed=_true()) for x in before]
        return [*before, *after], {self._first_failure: first_failure(before)}


def _true() -> Value:
    return ops.constant(True)


def _can_be_moved_up(check: Check) -> bool:
    return (check.is_branch or check.is_limit) and not ops.follows_from_collective(check.passed)


def _after_sending(check: Check) -> Check:
    return replace(check, is_branch=False, is_limit=False, follows_sending=True)
