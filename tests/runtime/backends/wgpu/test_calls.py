"""The contract on `wgpu`, and what crosses to the GPU for it. `make test-wgpu` has all the rest."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from device_support import assert_training_survives_edits_and_a_failed_check
from torch import nn

import wholestep as ws
from support import assert_close, batch, compile_whole, state_of, trainer
from wgpu_support import BASELINE, DEVICES, FULL, check, device_or_skip
from wholestep.errors import DeviceError, StateLostError

WEIGHT_BYTES = 40 * 64 * 4


@pytest.fixture
def device():
    return device_or_skip(BASELINE)


@pytest.fixture
def traffic(device, monkeypatch):
    """Counts bytes each way and command buffers with kernels. `fails` stands for a lost GPU."""
    import wgpu

    from wholestep.runtime.backends.wgpu.memory import Commands

    seen, queue = (
        SimpleNamespace(up=0, down=0, submits=0, fails=False),
        device.backend.gpu.device.queue,
    )
    write, finish = queue.write_buffer, Commands.finish

    def write_buffer(buffer, offset, data):
        seen.up += data.nbytes
        write(buffer, offset, data)

    def counted_finish(commands, wanted):
        seen.submits += 1
        seen.down += sum(type.nbytes for _, type in wanted)
        arrays = finish(commands, wanted)
        if seen.fails:
            raise wgpu.GPUInternalError("the device is lost")
        return arrays

    monkeypatch.setattr(queue, "write_buffer", write_buffer)
    monkeypatch.setattr(Commands, "finish", counted_finish)
    seen.reset = lambda: vars(seen).update(up=0, down=0, submits=0)
    return seen


@pytest.fixture(scope="module")
def training_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("wgpu") / "step.wstep"
    ws.save(ws.trace(trainer().step, *batch()), path, targets=[])
    return path


@pytest.mark.parametrize("name", DEVICES)
def test_training_matches_eager_through_edits_and_a_failed_check(name):
    report = assert_training_survives_edits_and_a_failed_check(device_or_skip(name))
    assert "ops on float64 scalars before each call" in str(report)


def test_a_live_step_is_one_command_buffer_and_a_failure_leaves_the_model(device, traffic):
    twin = trainer()
    step = compile_whole(twin.step, device)
    step(*batch())
    traffic.reset()
    step(*batch())
    weights = sum(x.nbytes for x in twin.model.parameters())
    # Weights and two moments go up. Those and the gradients come back.
    assert (traffic.submits, traffic.up // weights, traffic.down // weights) == (1, 3, 4)
    before, traffic.fails = state_of(twin), True
    with pytest.raises(DeviceError, match="the device is lost"):
        step(*batch())
    assert_close(state_of(twin), before, rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_is_copied_on_each_call_unless_it_is_frozen(device, traffic, frozen):
    layer, x = nn.Linear(40, 64).requires_grad_(False), torch.randn(2, 40)
    compiled = ws.compile(layer, device, options=ws.Options(whole=True, frozen=frozen))
    compiled(x)
    traffic.reset()
    assert_close(compiled(x), layer(x))
    assert (traffic.up < WEIGHT_BYTES, traffic.down) == (frozen, 2 * 64 * 4)
    layer.weight.mul_(2)
    assert_close(compiled(x), layer(x))
    layer.weight.data.mul_(2)
    assert_close(compiled(x), layer(x))
    layer.weight.data = torch.randn(64, 40)
    assert_close(compiled(x), layer(x))


def test_a_loaded_step_keeps_its_state_on_the_gpu(device, traffic, training_file):
    program, eager = ws.load(training_file, device), trainer()
    for _ in range(3):
        x, y = batch()
        traffic.reset()
        assert_close(torch.as_tensor(program(x.numpy(), y.numpy())), eager.step(x, y).detach())
    assert traffic.submits == 1 and traffic.up < x.nbytes + 200 and traffic.down < 50
    assert_close(program.state_dict(), dict(eager.model.state_dict()))
    assert ws.explain(program).fallbacks == []
    traffic.fails = True
    with pytest.raises(StateLostError):
        program(x, y)
    traffic.fails = False
    with pytest.raises(StateLostError):
        program.state_dict()


def test_a_loaded_step_needs_no_torch_and_refuses_a_forked_child(device, training_file):
    script = """
import ctypes, os, sys
sys.modules.update(torch=None, jax=None, llvmlite=None)
import numpy as np, wholestep as ws
program = ws.load(sys.argv[1], "webgpu:baseline")
x, y = np.ones((8, 40), "f"), np.zeros(8, int)
print(program(x, y), program(x, y), flush=True)
assert not hasattr(ctypes.CDLL(None), "LLVMContextCreate")  # That would crash Triton.
if (child := os.fork()) == 0:
    try:
        program(x, y)
    except ws.errors.DeviceError as error:
        os._exit("forked" not in str(error))
    os._exit(1)
assert os.waitpid(child, 0)[1] == 0
"""
    command = [sys.executable, "-c", script, training_file]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    eager, data = trainer(), (torch.ones(8, 40), torch.zeros(8, dtype=torch.int64))
    wanted = [eager.step(*data).item() for _ in range(2)]
    np.testing.assert_allclose([*map(float, printed.split())], wanted, 1e-5)


def test_sizes_that_vary_share_their_code(device):
    weight = torch.randn(5, 6)

    def f(x):
        return F.linear(x, weight).softmax(0)

    compiled = compile_whole(f, device, dynamic={0: {0: "n"}})
    for length in (15, 9, 12):
        assert_close(compiled(x := torch.randn(length, 6)), f(x))
    assert ws.explain(compiled).compilations == 1


def test_the_host_runs_a_factorization_between_kernels():
    def solve(x):
        return torch.linalg.cholesky(x @ x.t() + torch.eye(4)).t() * 2

    assert (
        "host call cholesky"
        in check(solve, torch.randn(4, 4), fallbacks=["cholesky (float32)"]).code
    )


def test_a_branch_runs_as_kernels():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: -x, (x,))

    assert "exp_f32" in check(branch, torch.ones(3)).code


def test_a_deterministic_scatter_of_floats_goes_to_the_host(device):
    def add(x, index):
        return torch.zeros(2).index_add(0, index, x)

    compiled, given = compile_whole(add, device), (torch.randn(9), torch.randint(2, (9,)))
    assert_close(compiled(*given), add(*given))
    assert ws.explain(compiled).fallbacks == []
    torch.use_deterministic_algorithms(True)
    try:
        compiled(*given)
        assert_close(compiled(*given), add(*given), rtol=0, atol=0)
        assert "host call scatter" in ws.explain(compiled).code
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["vulkan", "metal"])
def test_a_name_picks_its_kind_of_adapter_or_says_that_there_is_none(name):
    device_or_skip(FULL)
    import wgpu

    if name.title() in {x.info["backend_type"] for x in wgpu.gpu.enumerate_adapters_sync()}:
        assert f"through {name.title()}" in str(check(torch.neg, torch.ones(2), device=name))
    else:
        with pytest.raises(
            DeviceError, match=f"is not enabled. This machine has no {name.title()}"
        ):
            ws.compile(torch.neg, name)(torch.ones(2))
