"""A loaded program's tensors. A weight that is only read in panels is held only as those."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ....ir.types import Array, Shape, TensorType
from ....lowering.fusion.kernels import Job
from ...arrays import aligned_empty
from ...backend import ArrayCall, Backend, Executable
from ...local_store import LocalStore
from .executable import CpuExecutable
from .kept import Results


class _Rearranged(NamedTuple):
    """A tensor's elements, as a dense array of `shape` that has `strides` in the tensor."""

    type: TensorType
    elements: Array
    shape: Shape
    strides: Shape

    def restored(self) -> Array:
        tensor, dtype = aligned_empty(self.type), self.type.dtype
        view = np.ndarray(
            self.shape, dtype, tensor, strides=[x * dtype.itemsize for x in self.strides]
        )
        view[...] = self.elements.view(dtype).reshape(self.shape)
        return tensor


class OwnedWeights(LocalStore):
    def __init__(self, arrays: dict[str, Array], backend: Backend) -> None:
        super().__init__(arrays, backend, "cpu")
        self._rearranged: dict[str, _Rearranged] = {}
        self._in_use: set[str] = set()
        """The tensors that some code reads as they are."""
        self._results: dict[Hashable, Results] = {}
        self._locks: dict[int, threading.RLock] = {}

    @property
    def _lock(self) -> threading.RLock:
        """Each process has its own, since a thread that holds it does not survive a fork."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def read(self, name: str) -> Array:
        with self._lock:
            return self.held[name] if name in self.held else self._rearranged[name].restored()

    def bind(self, executable: Executable, names: Sequence[str]) -> ArrayCall:
        with self._lock:
            if not isinstance(executable, CpuExecutable):
                self._use(names)
                return super().bind(executable, names)
            jobs = executable.loaded.code.jobs
            always = [x for x in jobs if any(names[n] in self.changing for n in x.sources)]
            read = executable.loaded.state_in_use.union(*(x.sources for x in always))
            self._use([names[number] for number in read])
            state = [self.held[name] if n in read else None for n, name in enumerate(names)]
            frame = executable.frame([0 if x is None else x.ctypes.data for x in state])
            once = [x for x in jobs if x not in always]
            last_reader = {names[number]: job for job in once for number in job.sources}
            for job in once:
                sources = [names[number] for number in job.sources]
                self._run(executable, job, sources).lend(frame, job)
                # One at a time, so that no more than one tensor is ever held twice.
                for name in sources:
                    is_needed = name in self._in_use or last_reader[name] is not job
                    if name in self._rearranged and not is_needed:
                        self.held.pop(name, None)
            return functools.partial(executable.call_on_arrays, frame, state, always)

    def _use(self, names: Sequence[str]) -> None:
        self._in_use.update(names)
        self.held.update({name: self.read(name) for name in names})

    def _run(self, executable: CpuExecutable, job: Job, names: Sequence[str]) -> Results:
        if (key := (job.digest, *names)) not in self._results:
            sources = [*map(self.read, names)]
            self._results[key] = results = executable.run_job(job, sources)
            if job.rearranges is not None:
                (source,), (elements,), (shape, strides) = sources, results.arrays, job.rearranges
                type = TensorType(source.dtype, source.shape)
                self._rearranged[names[0]] = _Rearranged(type, elements, shape, strides)
        return self._results[key]
