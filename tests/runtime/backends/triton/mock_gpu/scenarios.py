"""Tests of the device `cuda` on the mock GPU, with eager on the CPU as the oracle."""

import functools
import gc
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conformance.opinfo_entries import entries, shuffled_samples
from models.architectures import ARCHITECTURES
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import gpu_check
import wholestep as ws
from agreement import Reference, results
from gpu_workloads import build
from support import assert_close, batch, small_model, trainer
from triton_support import program_of
from wholestep.ir import ops

pytestmark = pytest.mark.filterwarnings("error::wholestep.errors.WholestepWarning")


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
    def f(x, rows):
        return chain(x)[rows]

    x, rows = torch.randn(16, 16) / 4, torch.tensor([3, 15])
    ws.save(ws.trace(f, x, rows), tmp_path / "chain.wstep", targets=["cuda:sm_90"])
    monkeypatch.setattr("triton.compile", None)
    program = ws.load(tmp_path / "chain.wstep", "cuda")
    for _ in range(3):
        assert_close(program(x.cuda(), rows.cuda()).cpu(), f(x, rows))
    with pytest.raises(IndexError, match="but got 16"):
        program(x.cuda(), (rows + 1).cuda())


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
    assert gpu.count("replay") == 2 * gpu.count("record") > 0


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
    return step


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_has_its_own_gpu_kernel(gpu, name):
    assert_trains_as_on_the_cpu(LAYERS[name], functools.partial(torch.optim.SGD, lr=0.1), {})


@pytest.mark.parametrize("form", ["fused", "capturable"])
def test_an_optimizer_that_keeps_its_counters_on_the_gpu(gpu, form):
    step = assert_trains_as_on_the_cpu(small_model, torch.optim.AdamW, {form: True})
    given = [x.cuda() for x in batch()]
    gpu.settle()
    step(*given)
    assert [kind for kind, _ in gpu.waits] == ["event"]  # For the labels.


def attended(layer, x):
    return layer(x, x, x, need_weights=False)[0]


def aligned_loss(layer, x):
    scores = layer(x).log_softmax(2).transpose(0, 1)
    labels = torch.ones(8, 2, dtype=torch.int32, device=x.device).cumsum(1)
    return F.ctc_loss(scores, labels, [5] * 8, [2] * 8, reduction="none")[:, None] * x[:, 0]


def warped(layer, x):
    return F.grid_sample(x[:, None], layer(x).view(8, 5, 4, 2).tanh(), align_corners=True)


REACHING_CUDNN = {
    "ctc": lambda: Through(nn.Linear(8, 4), aligned_loss),
    "grid": lambda: Through(nn.Linear(8, 8), warped),
    "flattened": lambda: Through(
        nn.LSTM(8, 4, batch_first=True), lambda layer, x: (layer.flatten_parameters(), layer(x))[1]
    ),
}


@pytest.mark.parametrize("name", REACHING_CUDNN)
def test_an_op_for_which_pytorch_would_pick_cudnn(gpu, name):
    optimizer = functools.partial(torch.optim.SGD, lr=0.01)
    assert_trains_as_on_the_cpu(REACHING_CUDNN[name], optimizer, {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_encoder", [False, True])
def test_the_fast_path_of_torchs_attention_layers(gpu, dtype, is_encoder):
    encoder = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval().to(dtype)
    x = torch.randn(2, 5, 16, dtype=dtype)

    @torch.no_grad()
    def infer(x):
        return encoder(x) if is_encoder else attended(encoder.self_attn, x)

    expected, compiled = infer(x), ws.compile(infer)
    encoder.cuda()
    tolerance = 1e-5 if dtype is torch.float32 else 0.05
    assert_close(compiled(x.cuda()).cpu(), expected, atol=tolerance, rtol=tolerance)
    assert ws.explain(compiled).fallbacks == [] and "def attention_" in ws.explain(compiled).code


@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_stores_no_scores_under_any_fused_back_end(gpu, backend):
    def attend(x):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(x, x, x)

    compiled, x = ws.compile(attend), torch.randn(1, 2, 20, 8)
    assert_close(compiled(x.cuda()).cpu(), F.scaled_dot_product_attention(x, x, x))
    assert "def attention_" in ws.explain(compiled).code


def test_the_step_moves_host_tensors_by_itself(gpu):
    mask, weight, seen = torch.rand(16, 16) > 0.5, torch.randn(16, 16) / 8, torch.zeros(16)
    expected_seen = seen.clone()

    def step(x, rows, weight, seen):
        y = chain(x.to(weight.device) @ weight) * mask.to(weight.device)
        seen += y.sum(0).cpu()
        return y[rows]

    on_gpu = weight.cuda()
    compiled = ws.compile(lambda x, rows: step(x, rows, on_gpu, seen))
    for _ in range(3):
        x, rows = torch.randn(16, 16) / 4, torch.randint(16, (3,))
        mask.logical_not_()
        assert_close(compiled(x, rows).cpu(), step(x, rows, weight, expected_seen))
    assert_close(seen, expected_seen)
    assert (ws.explain(compiled).device, ws.explain(compiled).captures) == ("cuda", 1)
    with pytest.raises(RuntimeError, match="same device"):
        ws.trace(lambda x: x * mask, on_gpu)


def test_a_missing_c_compiler_is_named(compiling, tmp_path):
    ws.save(ws.trace(chain, torch.ones(8, 8)), tmp_path / "chain.wstep", targets=["cuda:sm_90"])
    script = "import sys, device, wholestep; device.MockGpu(); wholestep.load(sys.argv[1], 'cuda')"
    bare = {"CC": "/no/compiler", "TRITON_CACHE_DIR": str(tmp_path)}
    bare["PYTHONPATH"] = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    command = [sys.executable, "-c", script, tmp_path / "chain.wstep"]
    done = subprocess.run(command, env=os.environ | bare, capture_output=True, text=True)
    assert "name a C compiler in CC" in done.stderr.splitlines()[-1], done.stderr


def _outcome(entry, sample, place, is_autocast):
    """The ops that have no lowering, or the error of the capture."""

    def moved(x):
        return x.detach().to(place).requires_grad_(x.requires_grad)

    def run(*args, **kwargs):
        with torch.autocast(place, torch.bfloat16, is_autocast):
            results = tree_leaves(entry.op(*args, **kwargs))
        results = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
        wanting = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
        total = sum(x.real.sum() for x in results)
        return results and wanting and torch.autograd.grad(total, wanting, allow_unused=True)

    args, kwargs = tree_map_only(torch.Tensor, moved, ((sample.input, *sample.args), sample.kwargs))
    kwargs = {**kwargs, "device": place} if "device" in kwargs else kwargs
    try:
        graph = ws.trace(run, *args, kwargs=kwargs).ir
    except Exception as error:
        return [f"{type(error).__name__}: {error}"[:200]]
    return [str(node.attrs["target"]) for node in ops.foreign_nodes(graph.nodes)]


@pytest.mark.filterwarnings("ignore")
def test_opinfo_is_captured_on_gpu_tensors_wherever_it_is_on_the_host(gpu):
    worse = {}
    for name, entry in entries().items():
        if torch.float32 not in entry.supported_dtypes("cpu") & entry.supported_dtypes("cuda"):
            continue
        samples = shuffled_samples(entry, torch.float32, entry.supports_autograd, seed=0)[:2]
        for sample, is_autocast in zip(samples, (False, True), strict=False):
            found = _outcome(entry, sample, "cuda", is_autocast)
            if found and not _outcome(entry, sample, "cpu", is_autocast):
                worse[name, is_autocast] = found
    gpu.faults.clear()  # Some entries make their samples with eager kernels, which the mock lacks.
    # Eager refuses the first three under a GPU's autocast, and moving the last loses its base.
    excused = {"nn.functional.binary_cross_entropy", "svd_lowrank", "pca_lowrank"}
    assert {name for name, _ in worse} <= {*excused, "as_strided.partial_views"}, worse


@pytest.mark.parametrize("is_autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("is_training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_real_model_on_gpu_tensors_is_lowered_with_no_fallback(
    gpu, name, is_training, is_autocast
):
    model, make_batch = ARCHITECTURES[name]()
    model.cuda().train(is_training)

    def step(given):
        with (
            torch.set_grad_enabled(is_training),
            torch.autocast("cuda", torch.bfloat16, is_autocast),
        ):
            loss = model(**given)["loss"]
        if is_training:
            loss.backward()
        return loss.detach()

    program = program_of(step, {key: x.cuda() for key, x in make_batch().items()})
    assert program.fallbacks == [] and program.calls({})


def test_a_tensor_made_on_cuda_is_on_the_current_gpu(gpu):
    def step(x):
        window = torch.signal.windows.hann(4, device="cuda")
        return x * window, window.device == x.device

    found, is_same = ws.compile(step)(torch.ones(4).cuda())
    assert_close((found.cpu(), is_same), (torch.signal.windows.hann(4), True))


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
    x, f = torch.ones(128, 128).cuda(), ws.compile(chain)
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
