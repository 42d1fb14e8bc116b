"""An NVIDIA or AMD GPU, through PyTorch's streams, allocator and graphs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ...lowering.triton.code import Code
from ...lowering.triton.target import Target
from . import binaries
from .machine import Action, Machine, Span

_REPEATS, _ROUNDS = 8, 5


class Gpu(Machine):
    can_record = True

    def __init__(self, index: int) -> None:
        super().__init__()
        found: Any = torch.cuda.get_device_properties(index)
        if torch.version.hip:
            self.target = Target.named(f"rocm:{found.gcnArchName.partition(':')[0]}")
        else:
            self.target = Target.named(f"cuda:sm_{found.major}{found.minor}")
        self.device, self.identity = torch.device("cuda", index), found.name
        self._stream: torch.cuda.Stream | None = None

    def load(self, codes: Iterable[Code], stored: Any = None) -> dict[str, Any]:
        kernels = binaries.build(codes, self.target, stored)
        with torch.cuda.device(self.device):
            for kernel in kernels.values():
                kernel[1, 1, 1]  # Loads it now: that could fail, and must not in mid-step.
        return kernels

    @contextlib.contextmanager
    def session(self) -> Iterator[Any]:
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)  # It may still be using the scratch memory.
            self._stream = stream
            yield stream

    def launch(
        self, kernel: Any, programs: int, addresses: Sequence[int], spans: Callable[[], list[Span]]
    ) -> None:
        kernel[programs, 1, 1](*addresses)

    @functools.cached_property
    def _recording_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def record(self, action: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the device and empties the user's memory cache.
        with torch.cuda.stream(self._recording_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                action()
            finally:
                graph.capture_end()
        return graph.replay

    def time(self, action: Action) -> float:
        def repeat() -> None:
            for _ in range(_REPEATS):
                action()

        action()  # A library sets itself up on its first call, which cannot be recorded.
        replay = self.record(repeat)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
        for event in events:
            replay()
            event.record()
        events[-1].synchronize()
        return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000 / _REPEATS


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
