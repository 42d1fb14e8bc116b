"""The Python half of the mock GPU. It needs cuda.c preloaded: see ../test_mock_gpu.py.

PyTorch's allocator, streams and graphs are the real ones, and so are Triton's launcher and our own
runtime. Generated kernels run in the interpreter, and the library calls on the CPU's kernels.

It is as slow as a GPU may be: work runs only once the host, or another stream, waits for it. So
reading a result too early gives wrong numbers, and so does changing pinned memory in mid-copy.
"""

import collections
import ctypes
import functools
import traceback

import torch
from torch.utils._pytree import tree_map_only

from wholestep.capture.tracing.events import Unobserved
from wholestep.runtime import devices
from wholestep.runtime.backends.torch.foreign import plain_kernels
from wholestep.runtime.backends.triton.interpreter import Interpreter

aten = torch.ops.aten
_Hook = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_char_p, *[ctypes.c_size_t] * 4)
_WRITERS = "fill_.Scalar", "zero_", "mm.out", "addmm.out", "bmm.out", "mul.out", "div.out"
_MAX_STAGED = 1 << 16
"""CUDA may wait for the stream before it uploads more than this from pageable memory."""


def on_host(x):
    """Does not keep the memory alive, as a kernel's argument does not."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=x.dtype).set_(alias, x.storage_offset(), x.shape, x.stride())


class _Stream:
    def __init__(self):
        self.pending, self.done = collections.deque(), 0

    @property
    def issued(self):
        return self.done + len(self.pending)

    def run_until(self, position):
        # The host may be waiting in any mode, which is none of the GPU's business.
        with torch._C._DisableTorchDispatch(), torch.inference_mode(), plain_kernels():
            while self.done < position:
                self.done += 1
                self.pending.popleft()()


class MockGpu:
    def __init__(self):
        self.faults, self.codes = [], {}
        self.log = []
        """Each launch, recording, replay, copy on the GPU and wait between streams."""
        self.waits = []
        """What the host has waited for each time, and how many launches stayed queued behind it."""
        self._streams, self._pinned = collections.defaultdict(_Stream), {}
        self._tapes, self._events = collections.defaultdict(list), {}
        self._recording = None
        self._interpreter, self._hook = Interpreter(), _Hook(self._handle)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "hook")
        slot.value = ctypes.cast(self._hook, ctypes.c_void_p).value
        devices._BUILT_IN["cuda"] = devices._BUILT_IN["cuda"]._replace(device_files=())
        self._library = torch.library.Library("aten", "IMPL")
        self._real_copy = torch.library.get_kernel("aten::copy_", "CUDA")
        self._library.impl("copy_", self._copy, "CUDA", with_keyset=True)
        for name in _WRITERS:
            self._library.impl(name, functools.partial(self._write, name), "CUDA")
        for name in "convolution", "convolution_backward", "cat":
            self._library.impl(name, functools.partial(self._compute, name), "CUDA")

    def _handle(self, event, *arguments):
        try:
            with Unobserved():  # A real driver is no Python for a capture to follow.
                return int(getattr(self, f"_on_{event.decode()}")(*arguments) or 0)
        except Exception:
            self.faults.append(traceback.format_exc())
        return 0

    def _enqueue(self, action, stream=None):
        stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
        if self._recording is None:
            self._streams[stream].pending.append(action)
        else:
            assert stream == self._recording[0], "work on another stream escapes the recording"
            self._tapes[self._recording[1]].append(action)

    def count(self, kind):
        return sum(entry[0] == kind for entry in self.log)

    def run(self, stream):
        """Lets a stream catch up, as it may at any time without the host's waiting for it."""
        found = self._streams[stream.cuda_stream]
        found.run_until(found.issued)

    def settle(self):
        """Finishes all work, and forgets what has been counted."""
        torch.cuda.synchronize()
        self.log.clear()
        self.waits.clear()

    def _copy(self, keys, target, source, non_blocking=False):
        """PyTorch's own code crosses to and from the host, so that its waits are the real ones."""
        if target.is_cuda != source.is_cuda:
            return self._real_copy.call_boxed(keys, target, source, non_blocking)
        self.log.append(("copy", torch.cuda.current_stream().cuda_stream))
        return self._write("copy_", target, source)

    def _write(self, name, *args, **kwargs):
        op = functools.reduce(getattr, name.split("."), aten)
        aliases = tree_map_only(torch.Tensor, on_host, (args, kwargs))
        self._enqueue(lambda: op(*aliases[0], **aliases[1]))
        return kwargs.get("out", args[0])

    def _compute(self, name, *args):
        def op(*operands):
            """On channels-last tensors, oneDNN has a fault that cuDNN has not."""
            dense = tree_map_only(torch.Tensor, torch.Tensor.contiguous, operands)
            return getattr(aten, name)(*dense)

        aliases = tree_map_only(torch.Tensor, on_host, args)
        like = functools.partial(torch.empty_like, device="cuda")
        results = tree_map_only(torch.Tensor, like, op(*aliases))
        is_one = isinstance(results, torch.Tensor)
        places = [x if x is None else on_host(x) for x in ([results] if is_one else results)]

        def run():
            for place, x in zip(places, [op(*aliases)] if is_one else op(*aliases), strict=True):
                place is None or place.copy_(x)

        self._enqueue(run)
        return results

    def launch(self, code, programs, addresses, stream=None):
        def everywhere():
            return [(1, 2**63)]

        self.log.append(("launch", stream))
        run = functools.partial(self._interpreter.launch, code, programs, addresses, everywhere)
        self._enqueue(run, stream)

    def _on_launch(self, function, programs, parameters, stream):
        code = self.codes[function]
        pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
        self.launch(code, programs, [pointers[i][0] for i in range(len(code.parameters))], stream)

    def _on_begin(self, stream, graph, *_):
        self.log.append(("record", stream))
        self._recording = stream, graph

    def _on_end(self, *_):
        self._recording = None

    def _on_replay(self, graph, stream, *_):
        self.log.append(("replay", stream))
        self._streams[stream].pending += self._tapes[graph]

    def _on_event(self, event, stream, *_):
        self._events[event] = stream, self._streams[stream].issued

    def _on_wait(self, event, stream, *_):
        other, position = self._events[event]
        self.log.append(("wait", stream, other))
        self._enqueue(functools.partial(self._streams[other].run_until, position), stream)

    def _on_is_pending(self, event, *_):
        stream, position = self._events[event]
        return self._streams[stream].done < position

    def _finish(self, kind, stream, position):
        assert self._recording is None, "the host waits while a graph is being recorded"
        self._streams[stream].run_until(position)
        self.waits.append((kind, len(self._streams[stream].pending)))

    def _on_finish_event(self, event, *_):
        self._finish("event", *self._events[event])

    def _on_finish_stream(self, stream, *_):
        if self._streams[stream].pending or self._recording:
            self._finish("stream", stream, self._streams[stream].issued)

    def _on_finish_device(self, *_):
        for stream in list(self._streams):
            self._on_finish_stream(stream)

    def _on_pin(self, address, size, *_):
        self._pinned[address] = size

    def _on_is_pinned(self, address, *_):
        return any(0 <= address - start < size for start, size in self._pinned.items())

    def _on_upload(self, target, source, size, stream):
        if not self._on_is_pinned(source):
            if size > _MAX_STAGED:
                self._on_finish_stream(stream)
            source = ctypes.string_at(source, size)
        self._enqueue(functools.partial(ctypes.memmove, target, source, size), stream)

    def _on_download(self, target, source, size, stream):
        self._enqueue(functools.partial(ctypes.memmove, target, source, size), stream)
        if not self._on_is_pinned(target):
            self._on_finish_stream(stream)

    def _on_illegal(self, name, *_):
        self.faults.append(f"{ctypes.string_at(name)}\n{''.join(traceback.format_stack(limit=8))}")
