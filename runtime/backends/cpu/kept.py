"""What a plan's jobs compute from frozen weights: makes it, shares it, and makes it anew."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ....ir.interrupts import Uninterrupted
from ....ir.types import UINT8, Order, TensorType
from ....lowering.cpu.emit.scheduler import Call
from ....lowering.fusion.kernels import Job, Space
from ...arrays import aligned_empty
from ...internals import version_of
from ...stamps import Stamps
from .loaded import Frame, Loaded

if TYPE_CHECKING:
    from torch import Tensor


class Results:
    """Those buffers of one job that calls read."""

    def __init__(self, loaded: Loaded, job: Job, sources: Sequence[int], threads: int) -> None:
        """Runs the job. `sources` are addresses."""
        frame, first = Frame(loaded, ()), loaded.first
        arrays = [aligned_empty(TensorType(UINT8, (nbytes,))) for _, nbytes, _ in job.buffers]
        for number, address in zip(job.sources, sources, strict=True):
            frame.words[first[Space.STATE] + number] = address
        for (number, _, _), array in zip(job.buffers, arrays, strict=True):
            frame.words[first[Space.KEPT] + number] = array.ctypes.data
        for step in job.steps:
            frame.words[Call.STEPS] = loaded.step_addresses[len(loaded.code.steps) + step]
            frame.words[Call.STEP_COUNT] = 1
            frame.call([0] * (loaded.numbers.size // 8), threads)
        self.arrays = [x for x, (_, _, is_read) in zip(arrays, job.buffers, strict=True) if is_read]

    def lend(self, frame: Frame, job: Job) -> None:
        """The frame's calls read these from now on."""
        numbers = (number for number, _, is_read in job.buffers if is_read)
        for number, array in zip(numbers, self.arrays, strict=True):
            frame.words[frame.kept + number] = array.ctypes.data
        frame.held[job.steps[0]] = self


Shelf: TypeAlias = weakref.WeakValueDictionary[Hashable, Any]
"""What is made from live tensors, so that the code for all shapes of a function shares one copy."""
Made = TypeVar("Made")


def shelved(
    shelf: Shelf,
    what: str,
    sources: Sequence[tuple[Tensor, Order, Hashable]],
    make: Callable[[], Made],
) -> Made:
    """Each source comes with its stamp."""
    key = what, *((id(x), x.data_ptr(), x.stride(), *rest) for x, *rest in sources)
    if (found := shelf.get(key)) is None:
        found = shelf[key] = make()
        # The key has their addresses, which nothing else may get meanwhile.
        vars(found)["sources"] = [(x, x.untyped_storage()) for x, *_ in sources]
    return found


class FrozenTensors:
    """Keeps a frame's results up to date with the stamps of live tensors."""

    def __init__(
        self,
        loaded: Loaded,
        frame: Frame,
        shelf: Shelf,
        state: Sequence[Tensor],
        orders: Sequence[Order],
        dense: Sequence[Tensor],
        changing: set[int],
    ) -> None:
        """Kernels read `dense`. The `changing` state may be written with no sign of it."""
        self._loaded, self._frame, self._shelf = loaded, frame, shelf
        self._state, self._orders, self._dense = state, orders, dense
        changing = changing | {n for n, x in enumerate(state) if version_of(x) is None}
        self._always = [x for x in loaded.code.jobs if not changing.isdisjoint(x.sources)]
        self._once = [x for x in loaded.code.jobs if changing.isdisjoint(x.sources)]
        self._watched = [*{n for job in self._once for n in job.sources}]
        self._stamps = Stamps([state[n] for n in self._watched])
        self._seen: object = None

    def refresh(self, threads: int) -> None:
        if (stamps := self._stamps.now()) is not self._seen:
            stamp = dict(zip(self._watched, stamps, strict=True))
            # Python would drop the error of a handler that ran while the shelf forgets old results.
            with Uninterrupted():
                for job in self._once:
                    sources = [(self._state[n], self._orders[n], stamp[n]) for n in job.sources]
                    run = functools.partial(self._run, job, threads)
                    shelved(self._shelf, job.digest, sources, run).lend(self._frame, job)
            self._seen = stamps
        for job in self._always:
            self._run(job, threads).lend(self._frame, job)

    def _run(self, job: Job, threads: int) -> Results:
        return Results(self._loaded, job, [self._dense[n].data_ptr() for n in job.sources], threads)
