"""The Python half of the mock GPU. It needs cuda.c preloaded: see ../test_mock_gpu.py.

PyTorch's allocator, streams and graphs are the real ones, and so are Triton's launcher and our own
runtime. Generated kernels run in the interpreter, and the library calls on the CPU's kernels.
"""

import collections
import ctypes
import functools
import traceback

import torch
from torch.utils._pytree import tree_map_only

from wholestep.runtime import devices
from wholestep.runtime.backends.triton.interpreter import Interpreter

aten = torch.ops.aten
_Hook = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_char_p, *[ctypes.c_size_t] * 4)
_WRITERS = "copy_", "fill_.Scalar", "zero_", "mm.out", "addmm.out", "bmm.out"


def _on_host(x):
    """Does not keep the memory alive, as a kernel's argument does not."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=x.dtype).set_(alias, x.storage_offset(), x.shape, x.stride())


class MockGpu:
    def __init__(self):
        self.faults, self.codes = [], {}
        self.log = []
        """Each launch, replay and wait, with its streams."""
        self._tapes, self._events = collections.defaultdict(list), {}
        self._recording = None
        self._interpreter, self._hook = Interpreter(), _Hook(self._handle)
        slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "hook")
        slot.value = ctypes.cast(self._hook, ctypes.c_void_p).value
        devices._BUILT_IN["cuda"] = devices._BUILT_IN["cuda"]._replace(device_files=())
        self._library = torch.library.Library("aten", "IMPL")
        for name in _WRITERS:
            self._library.impl(name, functools.partial(self._write, name), "CUDA")
        for name in "convolution", "convolution_backward":
            self._library.impl(name, functools.partial(self._compute, name), "CUDA")

    def _handle(self, event, *arguments):
        try:
            getattr(self, f"_on_{event.decode()}")(*arguments)
        except Exception:
            self.faults.append(traceback.format_exc())
        return 0

    def _enqueue(self, action, stream=None):
        stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
        if self._recording is None:
            action()
        else:
            assert stream == self._recording[0], "work on another stream escapes the recording"
            self._tapes[self._recording[1]].append(action)

    def _write(self, name, *args, **kwargs):
        op = functools.reduce(getattr, name.split("."), aten)
        on_host = tree_map_only(torch.Tensor, _on_host, (args, kwargs))
        self._enqueue(lambda: op(*on_host[0], **on_host[1]))
        return kwargs.get("out", args[0])

    def _compute(self, name, *args):
        def op(*operands):
            """On channels-last tensors, oneDNN has a fault that cuDNN has not."""
            dense = tree_map_only(torch.Tensor, torch.Tensor.contiguous, operands)
            return getattr(aten, name)(*dense)

        on_host = tree_map_only(torch.Tensor, _on_host, args)
        like = functools.partial(torch.empty_like, device="cuda")
        results = tree_map_only(torch.Tensor, like, op(*on_host))
        is_one = isinstance(results, torch.Tensor)
        places = [x if x is None else _on_host(x) for x in ([results] if is_one else results)]

        def run():
            for place, x in zip(places, [op(*on_host)] if is_one else op(*on_host), strict=True):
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
        self._recording = stream, graph

    def _on_end(self, *_):
        self._recording = None

    def _on_replay(self, graph, stream, *_):
        self.log.append(("replay", stream))
        for action in self._tapes[graph]:
            action()

    def _on_event(self, event, stream, *_):
        self._events[event] = stream

    def _on_wait(self, event, stream, *_):
        self.log.append(("wait", stream, self._events[event]))

    def _on_illegal(self, name, *_):
        self.faults.append(f"{ctypes.string_at(name)}\n{''.join(traceback.format_stack(limit=8))}")
