"""The device `xla:cuda` on the mock GPU's tensors. JAX's CPU device stands in for its GPU."""

import weakref

import jax
import numpy as np
import pytest
import torch
from mock_gpu.costs import state_on_host, to, twins
from mock_gpu.device import on_host

import wholestep as ws
from support import assert_close, batch, compile_whole
from wholestep.runtime.arrays import to_tensor
from wholestep.runtime.backends.xla import backend


class Bridge:
    """DLPack between the two, with the ordering and the lifetimes that it has on a GPU."""

    def __init__(self, gpu):
        self._gpu, self._stream, self._import = gpu, torch.cuda.Stream(), jax.dlpack.from_dlpack
        self.imports, self._exported = 0, []

    def to_jax(self, tensor):
        self.imports += 1
        tensor.__dlpack__(stream=self._stream.cuda_stream)
        self._gpu.run(self._stream)
        array = self._import(on_host(tensor))
        weakref.finalize(array, id, tensor)  # It keeps the tensor alive.
        return array

    def to_torch(self, array):
        """XLA's allocator knows nothing of torch's streams, so a dropped array's memory is gone."""
        memory = to_tensor(np.array(array))
        self._exported.append(memory)
        weakref.finalize(array, memory.fill_, -7)
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), torch.device("cuda", 0), memory.nbytes
        )
        return torch.empty(0, dtype=memory.dtype, device="cuda").set_(storage, 0, memory.shape)


@pytest.fixture
def bridge(gpu, monkeypatch):
    bridge, made = Bridge(gpu), backend.XlaBackend("xla:cuda", jax.devices("cpu")[0])
    made.tensor_devices = "cpu", "cuda"
    bridge.device = ws.Device("xla").using(made)
    monkeypatch.setattr(jax.dlpack, "from_dlpack", bridge.to_jax)
    monkeypatch.setattr(torch, "from_dlpack", bridge.to_torch)
    return bridge


def test_state_is_imported_once_and_only_what_is_written_is_copied(gpu, bridge):
    eager, ours = twins()
    step = compile_whole(ours.step, bridge.device)
    for x, y in [batch() for _ in range(3)]:
        given, bridge.imports = to("cuda", (x, y)), 0
        gpu.log.clear()
        loss = step(*given)
        counts = bridge.imports, gpu.count("copy")
        assert_close(loss.cpu(), eager.step(x, y).detach())
    # The arguments and one tensor of the state; four tensors for each parameter, and the loss.
    assert counts == (3, 17)
    assert_close(state_on_host(ours), state_on_host(eager))


def test_a_write_that_torch_has_only_queued_is_seen_in_any_layout(gpu, bridge):
    whole = torch.zeros(4, 33).cuda()
    tensors = [torch.zeros(4).cuda(), torch.zeros(4).cuda(), whole[:, 0], whole[1, 1:5]]
    step = compile_whole(lambda: torch.stack(tensors), bridge.device)
    for number in range(3):
        for tensor in (*tensors[:2], whole):
            tensor.fill_(number)
        assert_close(step().cpu(), torch.full((4, 4), float(number)))


def test_a_loaded_program_takes_and_gives_gpu_tensors(gpu, bridge, tmp_path):
    eager, _ = twins()
    ws.save(ws.trace(eager.step, *batch()), tmp_path / "step.wstep", targets=[])
    program = ws.load(tmp_path / "step.wstep", bridge.device)
    for x, y in [batch() for _ in range(3)]:
        loss = program(*to("cuda", (x, y)))
        assert loss.is_cuda
        assert_close(loss.cpu(), eager.step(x, y).detach())
