"""Tests of the device `cuda` on the mock GPU, with eager on the CPU as the oracle."""

import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from mock_gpu.device import MockGpu
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpu_check
import wholestep as ws
from agreement import Reference, results
from gpu_workloads import build
from support import assert_close, batch, small_model, trainer
from wholestep.runtime.backends.triton.gpu import Gpu

pytestmark = pytest.mark.filterwarnings("error::wholestep.errors.WholestepWarning")
_the_gpu = functools.cache(MockGpu)


@pytest.fixture
def compiling():
    """Kernels are compiled, and go through Triton's launcher."""
    gpu, load = _the_gpu(), Gpu.load

    def remembering(self, codes, stored=None):
        kernels = load(self, codes := list(codes), stored)
        gpu.codes |= {kernels[code.digest].function: code for code in codes}
        return kernels

    gpu.log.clear()
    gpu.faults.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "load", remembering)
        yield gpu
    assert not gpu.faults, gpu.faults[0]


@pytest.fixture
def gpu(compiling):
    """Quicker: no kernel is compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "load", lambda _, codes, stored=None: {x.digest: x for x in codes})
        patch.setattr(Gpu, "launch", lambda _, *arguments: compiling.launch(*arguments[:3]))
        yield compiling


def chain(x):
    for _ in range(6):
        x = (x @ x).tanh()
    return x


def test_work_goes_to_the_current_stream_and_waits_for_the_last_one(compiling):
    f, streams = ws.compile(chain), [torch.cuda.Stream() for _ in range(3)]
    for stream, x in zip(streams, torch.randn(3, 16, 16) / 4, strict=True):
        with torch.cuda.stream(stream):
            assert_close(f(x.cuda()).cpu(), chain(x))
    first, second, third = (stream.cuda_stream for stream in streams)
    assert ws.explain(f).device == "cuda" and compiling.log.count(("launch", first)) == 6
    assert ("wait", second, first) in compiling.log and ("replay", second) in compiling.log
    assert compiling.log[-2:] == [("wait", third, second), ("replay", third)]


def test_a_cross_compiled_file_runs_without_the_compiler(compiling, tmp_path, monkeypatch):
    x = torch.randn(16, 16) / 4
    ws.save(ws.trace(chain, x), tmp_path / "chain.wstep", targets=["cuda:sm_90"])
    monkeypatch.setattr("triton.compile", None)
    program = ws.load(tmp_path / "chain.wstep", "cuda")
    for _ in range(3):
        assert_close(program(x.cuda()).cpu(), chain(x))


@pytest.mark.parametrize("bfloat16", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", gpu_check.WORKLOADS)
def test_a_workload_is_captured_on_gpu_tensors_and_replayed(gpu, name, bfloat16):
    """PyTorch takes other paths for GPU tensors: cuDNN, fused cells and foreach optimizers."""
    twin = functools.partial(build, name, True)
    eager = twin(bfloat16=bfloat16)
    batches = [eager.batch() for _ in range(3)]
    wide = twin()
    wide.model.double()
    widened = [[x.double() if x.is_floating_point() else x for x in each] for each in batches]
    reference = Reference(batches, results(wide.step, widened), results(eager.step, batches))
    step = ws.compile(twin("cuda", bfloat16).step)
    found = results(lambda *given: step(*(x.cuda() for x in given)).cpu(), batches)
    assert reference.distance(found) <= reference.bound + bfloat16 * 2**-8
    assert (ws.explain(step).captures, ws.explain(step).fallbacks) == (1, [])
    assert [entry[0] for entry in gpu.log].count("replay") == 2


class Through(nn.Module):
    """Gives a layer the rank that it needs, and keeps its first result."""

    def __init__(self, layer, call=lambda layer, x: layer(x)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        result = self.call(self.layer, x.view(8, 5, 8))
        return (result[0] if isinstance(result, tuple) else result).flatten(1)


LAYERS = {
    "lstm": lambda: Through(nn.LSTM(8, 4, batch_first=True)),
    "rms norm": lambda: Through(nn.RMSNorm(8)),
    "group norm": lambda: Through(nn.GroupNorm(5, 5)),
    "instance norm": lambda: Through(nn.InstanceNorm1d(5, affine=True)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(40, 3)),
    "depthwise": lambda: Through(nn.Conv1d(5, 5, 3, groups=5)),
    "transposed": lambda: Through(nn.ConvTranspose1d(5, 2, 3, stride=2)),
    "encoder": lambda: Through(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)),
    "checkpoint": lambda: Through(
        nn.Linear(8, 8), lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    ),
}


def assert_trains_as_on_the_cpu(make_model, optimizer, on_the_gpu):
    eager = trainer(optimizer, make_model)
    with torch.backends.cudnn.flags(enabled=False):  # Moving an LSTM would start cuDNN.
        ours = trainer(functools.partial(optimizer, **on_the_gpu), lambda: make_model().cuda())
    step = ws.compile(ours.step)
    for x, y in [batch() for _ in range(3)]:
        assert_close(step(x.cuda(), y.cuda()).cpu(), eager.step(x, y).detach())
    assert ws.explain(step).fallbacks == []


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_has_its_own_gpu_kernel(gpu, name):
    assert_trains_as_on_the_cpu(LAYERS[name], functools.partial(torch.optim.SGD, lr=0.1), {})


@pytest.mark.parametrize("form", ["fused", "capturable"])
def test_an_optimizer_that_keeps_its_counters_on_the_gpu(gpu, form):
    assert_trains_as_on_the_cpu(small_model, torch.optim.AdamW, {form: True})


def test_products_are_tuned_and_launches_are_timed(gpu, monkeypatch):
    monkeypatch.setattr("wholestep.lowering.triton.products.MIN_TIMED_FLOPS", 0)
    x, f = torch.randn(16, 16) / 4, ws.compile(chain)
    for _ in range(3):
        assert_close(f(x.cuda()).cpu(), chain(x))
    assert sum(ws.explain(f).time_by_line.values()) > 0.5e-3


def test_dropout_differs_between_replays(gpu):
    f, x = ws.compile(lambda x: F.dropout(chain(x))), torch.ones(16, 16).cuda()
    assert len(torch.stack([f(x).cpu() for _ in range(4)]).unique(dim=0)) == 4


def test_a_bad_label_raises(gpu):
    workload = build("train_mlp", True, "cuda")
    step, (x, y) = ws.compile(workload.step), workload.batch()
    step(x, y)
    with pytest.raises(IndexError):
        step(x, (y.cpu() + 10).cuda())


def test_a_module_has_a_backward_pass(gpu):
    layer, x = torch.nn.Linear(4, 3), torch.randn(5, 4)
    (expected,) = torch.autograd.grad(layer(x), layer.weight, torch.ones(5, 3))
    result = ws.compile(layer.cuda())(x.cuda())
    (found,) = torch.autograd.grad(result, layer.weight, torch.ones(5, 3).cuda())
    assert_close(found.cpu(), expected)


def test_each_result_is_on_the_device_that_eager_gives_it(gpu):
    def f(x):
        return x * 2, (x * 3).cpu(), torch.arange(3), x.sum().item()

    found = ws.compile(f)(torch.ones(2).cuda())
    assert [x.device.type for x in found[:3]] == ["cuda", "cpu", "cpu"]
    assert_close((found[0].cpu(), *found[1:]), f(torch.ones(2)))


def test_recordings_in_and_out_of_inference_mode(gpu):
    f, x = ws.compile(chain), torch.randn(16, 16) / 4
    for mode in [torch.inference_mode] * 3 + [torch.no_grad] * 3:
        with mode():
            assert_close(f(x.cuda()).cpu(), chain(x))


def test_a_dropped_program_gives_its_memory_back(gpu):
    gc.collect()
    x, f = torch.ones(16, 16).cuda(), ws.compile(chain)
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        f(x)
    held = torch.cuda.memory_allocated()
    del f
    assert torch.cuda.memory_allocated() <= before + 1024 < held  # The generator keeps two words.


def test_a_call_inside_the_users_own_graph_is_refused(gpu):
    f, x = ws.compile(chain), torch.ones(16, 16).cuda()
    f(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), pytest.raises(ws.errors.DeviceError, match="being captured"):
        f(x)
