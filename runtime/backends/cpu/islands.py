"""Runs the steps that are XLA's, on the memory that the plan has given them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....ir.types import Array, DType
from ....lowering.cpu.emit.scheduler import Call
from ....lowering.fusion.kernels import Library, Plan, View
from ...arrays import memory_at
from ...backend import Executable
from .loaded import Frame, Loaded

_TIMESPEC_BYTES = 16


def island_kernels(plan: Plan) -> dict[int, Library]:
    """By the number of their step."""
    kernels = enumerate(step.kernel for step in plan.steps)
    return {n: x for n, x in kernels if isinstance(x, Library) and x.node.op == "island"}


class Island(NamedTuple):
    kernel: Library
    executable: Executable


class FrameWithIslands(Frame):
    """Runs the generated steps up to each island, and then that."""

    def __init__(self, loaded: Loaded, state: Sequence[int], islands: Mapping[int, Island]) -> None:
        super().__init__(loaded, state)
        self._islands = {n: (x.kernel, x.executable.bind_arrays([])) for n, x in islands.items()}
        self._ends = [*(number + 1 for number in islands), len(loaded.code.steps)]

    def call(self, numbers: Sequence[float], threads: int) -> None:
        words, loaded, times = self.words, self._loaded, self.words[Call.TIMES]
        try:
            for start, end in itertools.pairwise([0, *self._ends]):
                if start < end:
                    words[Call.STEPS] = loaded.steps[loaded.starts[start] :].ctypes.data
                    words[Call.STEP_COUNT] = end - start
                    words[Call.TIMES] = times and times + start * _TIMESPEC_BYTES
                    super().call(numbers, threads)
                    if end - 1 in self._islands:
                        self._run_island(end - 1)
        finally:
            words[Call.TIMES] = times

    def _run_island(self, step: int) -> None:
        (kernel, call), first = self._islands[step], self._loaded.first
        places = self._loaded.code.steps[step][2]
        addresses = [self.words[first[space] + number] + offset for space, number, offset in places]
        operands, results = (
            [_array(x, addresses[x.buffer], kernel.parameters[x.buffer].dtype) for x in side]
            for side in (kernel.operands, kernel.results)
        )
        for result, found in zip(results, call(operands, ()), strict=True):
            np.copyto(result, found)


def _array(view: View, address: int, dtype: DType) -> Array:
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    strides = [stride * dtype.itemsize for stride in view.strides]
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
    memory = memory_at(address + view.offset * dtype.itemsize, reach + dtype.itemsize, owner=None)
    return np.ndarray(view.shape, dtype, memory, strides=strides)
