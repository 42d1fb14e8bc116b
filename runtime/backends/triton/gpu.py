"""An NVIDIA or AMD GPU, through PyTorch's streams, allocator and graphs."""

from __future__ import annotations

import contextlib
import functools
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....ir import collector
from ....ir.errors import DeviceError
from ....lowering.triton.code import Code
from ....lowering.triton.target import Target
from . import binaries
from .machine import Action, Machine, Span

_REPEATS, _ROUNDS = 8, 5
_MAX_PINNED_UPLOAD = 1 << 18
"""The host may be hundreds of calls ahead, and each keeps a pinned copy until its turn."""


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
        self._pool_owner: torch.cuda.CUDAGraph | None = None
        """Keeps alive the memory that all recordings share for the libraries' temporaries.

        cuBLAS takes its workspace from the first recording, and later ones go on using it.
        """

    def load(self, codes: Iterable[Code], stored: Any = None) -> dict[str, Any]:
        kernels = binaries.build(codes, self.target, stored)
        try:
            with torch.cuda.device(self.device):
                for kernel in kernels.values():
                    kernel[1, 1, 1]  # Indexing loads the binary, which must not fail in mid-step.
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            if isinstance(error, RuntimeError) and "compiler" not in str(error):
                raise
            raise DeviceError(
                f"Triton cannot build its launcher, which stored kernels need too: {error} "
                "Install gcc or clang and Python's headers, or name a C compiler in CC."
            ) from error
        return kernels

    @contextlib.contextmanager
    def session(self) -> Iterator[Any]:
        with torch.cuda.device(self.device):
            if torch.cuda.is_current_stream_capturing():
                raise DeviceError(
                    "a compiled call is made while a CUDA graph is being captured, which would "
                    "freeze its learning rate and its random seed. Call it outside "
                    "torch.cuda.graph: it replays a graph of its own."
                )
            stream = torch.cuda.current_stream()
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)  # It may still be using the scratch memory.
            self._stream = stream
            yield stream

    def launch(
        self, kernel: Any, programs: int, addresses: Sequence[int], spans: Callable[[], list[Span]]
    ) -> None:
        kernel[programs, 1, 1](*addresses)

    def upload(self, target: Tensor, source: Tensor) -> None:
        if source.nbytes > _MAX_PINNED_UPLOAD:
            target.copy_(source)
            return
        # CUDA may wait for the stream before it reads pageable memory. PyTorch's allocator keeps
        # a pinned block until the copy from it has run, so each upload takes a new one.
        pinned = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        target.copy_(pinned.copy_(source), non_blocking=True)

    def download_buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=nbytes > 0)

    def download(self, target: Tensor, source: Tensor) -> Action:
        target.copy_(source, non_blocking=True)
        return torch.cuda.current_stream().record_event().synchronize

    @functools.cached_property
    def _recording_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def record(self, action: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        pool = None if self._pool_owner is None else self._pool_owner.pool()
        # Not `torch.cuda.graph`, which waits for the device and empties the user's memory cache.
        with (
            collector.paused(),  # Destroying a dead program's graph or kernels ends a recording.
            torch.inference_mode(False),  # The generator's tensors serve all graphs, in any mode.
            torch.cuda.stream(self._recording_stream),
        ):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                action()
            finally:
                graph.capture_end()
        self._pool_owner = self._pool_owner or graph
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


gpu = functools.cache(Gpu)
