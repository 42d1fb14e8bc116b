"""Lets a signal's handler end a loop that XLA is running, with the state as it was.

Python runs handlers only between its own instructions, on the main thread. So that thread runs a
program with loops for a bounded amount of work. If that is not enough, it gives the call to another
thread and waits. Should a handler raise meanwhile, it lowers the bound, which every pass rereads.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any

import numpy as np

from ....ir.interrupts import deliver_held, raise_when_whole
from ....ir.program.environment import Run
from ....ir.types import Array, Order
from ....lowering.xla.work_limit import LIMIT_TYPE, STOPPED
from ...arrays import aligned_empty, tensor_at
from ...backend import ArrayCall, BoundExecutable, Executable, Launch

if TYPE_CHECKING:
    from torch import Tensor

STOPPABLE = b"stoppable\n"
"""The prefix of its stored code."""
_SHORT_WORK = 100_000_000
"""In FLOPs. It takes some hundredths of a second, beside which starting a thread costs nothing."""
_NO_LIMIT = np.iinfo(np.int64).max
_POLL_SECONDS = 0.02


class Stoppable(Executable):
    """`inner` is the code of a graph that `with_work_limit` has made."""

    def __init__(self, inner: Executable) -> None:
        self.inner, self.scratch_bytes = inner, inner.scratch_bytes

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        limit = aligned_empty(LIMIT_TYPE)
        tensor = tensor_at(limit.ctypes.data, LIMIT_TYPE, limit)
        bound = self.inner.bind([*state, tensor], [*orders, None])
        return _Bound(bound.run, limit, bound)

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        limit = aligned_empty(LIMIT_TYPE)
        return _Bound(self.inner.bind_arrays([*state, limit]), limit).run

    def move_arrays(self, state: list[Array]) -> None:
        self.inner.move_arrays(state)  # It moves only what is written, which the limit is not.

    @property
    def launches(self) -> Sequence[Launch]:  # type: ignore[override]
        return self.inner.launches

    def listing(self) -> str:
        return self.inner.listing()

    def time_launches(self) -> list[float] | None:
        return self.inner.time_launches()

    def serialize(self) -> bytes | None:
        return (code := self.inner.serialize()) and STOPPABLE + code


class _Bound(BoundExecutable):
    def __init__(self, run: Run, limit: Array, inner: BoundExecutable | None = None) -> None:
        self._run, self._limit, self._inner = run, limit, inner
        self._was_long = False

    def wants_rebinding(self) -> bool:
        return self._inner is not None and self._inner.wants_rebinding()

    def run(self, arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        if threading.current_thread() is not threading.main_thread():
            self._limit[0] = _NO_LIMIT
            return self._run(arguments, numbers)[:-1]
        if not self._was_long:
            self._limit[0] = _SHORT_WORK
            *outputs, work = self._run(arguments, numbers)
            if work.item() != STOPPED:
                return outputs
        *outputs, work = self._run_on_a_thread(arguments, numbers)
        self._was_long = work.item() > _SHORT_WORK
        return outputs

    def _run_on_a_thread(self, arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        self._limit[0] = _NO_LIMIT
        with futures.ThreadPoolExecutor(1, "wholestep") as thread:
            future = None
            try:
                future = thread.submit(self._run, arguments, numbers)
                while not futures.wait([future], _POLL_SECONDS).done:
                    deliver_held()
            except BaseException as error:
                self._limit[0] = 0
                if future is None or future.result()[-1].item() == STOPPED:
                    raise
                raise_when_whole(error)  # The loops had ended, so the state has been updated.
        assert future is not None
        return future.result()
