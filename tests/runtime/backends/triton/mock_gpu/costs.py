"""What a steady call costs on the mock GPU: the host's waits, copies, and memory."""

import functools
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import wholestep as ws
from gpu_workloads import build
from support import assert_close, batch, compile_whole, small_model, trainer
from triton_support import program_of

pytestmark = pytest.mark.filterwarnings("error::wholestep.errors.WholestepWarning")


def to(place, tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(place), tree)


def twins(optimizer=torch.optim.AdamW):
    return trainer(optimizer), trainer(optimizer, lambda: small_model().cuda())


def state_on_host(twin):
    grads = [x.grad for x in twin.model.parameters()]
    return to("cpu", (twin.model.state_dict(), grads, twin.optimizer.state_dict()["state"]))


def regression(twin, scheduler=None):
    """A step with no index to check."""

    def step(x):
        twin.optimizer.zero_grad()
        loss = twin.model(x).square().mean()
        loss.backward()
        twin.optimizer.step()
        if scheduler is not None:
            scheduler.step()
        return loss.detach()

    return step


def warmed(gpu, step, *arguments, calls=2):
    for _ in range(calls):
        step(*arguments)
    gpu.settle()


def test_the_mock_punishes_reading_early_and_reusing_pinned_memory(gpu):
    source, target = torch.ones(4).pin_memory(), torch.zeros(4).pin_memory()
    on_gpu = source.to("cuda", non_blocking=True)
    target.copy_(on_gpu, non_blocking=True)
    source += 1
    assert (target.sum(), gpu.waits) == (0, [])
    torch.cuda.synchronize()
    assert (target.sum(), gpu.waits) == (8, [("stream", 0)])


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam", "Adagrad"])
def test_a_steady_step_never_waits_and_the_host_counts_the_steps(gpu, name):
    eager, ours = twins(functools.partial(getattr(torch.optim, name), lr=0.01))
    step, inputs = compile_whole(regression(ours)), [batch()[0] for _ in range(5)]
    found, expected = [], []
    for number, (x, on_gpu) in enumerate(zip(inputs, to("cuda", inputs), strict=True)):
        if number == 2:
            gpu.settle()
        for twin in eager, ours:  # The GPU is several calls behind, and each has its own rate.
            twin.optimizer.param_groups[0]["lr"] *= 0.5
        found.append(step(on_gpu))
        expected.append(regression(eager)(x))
    assert [x["step"].item() for x in ours.optimizer.state.values()] == [5] * 4
    assert (gpu.waits, gpu.count("replay"), gpu.count("launch"), gpu.count("copy")) == ([], 3, 0, 0)
    assert_close((to("cpu", found), state_on_host(ours)), (expected, state_on_host(eager)))


def test_nor_does_it_wait_for_a_schedulers_numbers_or_a_small_host_argument(gpu):
    eager, ours = twins()
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(x.optimizer, 0.9) for x in (eager, ours)]
    expected, on_gpu = regression(eager, schedulers[0]), regression(ours, schedulers[1])
    step, x = compile_whole(lambda x: on_gpu(x.cuda())), torch.empty(8, 40).pin_memory()
    for number in range(8):
        if number == 5:
            gpu.settle()
        step(x.normal_())
        expected(x)
    assert gpu.waits == []
    assert schedulers[1].get_last_lr() == pytest.approx(schedulers[0].get_last_lr())
    assert_close(state_on_host(ours), state_on_host(eager))


@pytest.mark.parametrize("name", ["train_mlp", "train_llama", "infer_minilm"])
def test_an_index_check_is_one_wait_with_the_rest_of_the_step_queued(gpu, name):
    workload = build(name, True, "cuda")
    step, arguments = compile_whole(workload.step), workload.batch()
    warmed(gpu, step, *arguments)
    step(*arguments)
    ((kind, queued),) = gpu.waits
    assert kind == "event" and queued >= ws.explain(step).launches - 2
    assert gpu.count("copy") == 0


def labelled_by_a_product(twin):
    return lambda x, y: twin.step(x, (y.float()[:, None] @ x.new_ones(1, 1))[:, 0].long())


@pytest.mark.parametrize("form", ["kernels", "library", "late"])
def test_a_bad_index_changes_nothing_and_costs_a_good_call_one_wait(gpu, form, monkeypatch):
    if form == "library":  # It would write gradients where no kernel can stop it.
        monkeypatch.setattr("wholestep.lowering.triton.products.MIN_TIMED_FLOPS", 0)
        monkeypatch.setattr("wholestep.lowering.triton.products._MIN_LIBRARY_FLOPS", 0)
        monkeypatch.setattr(
            "wholestep.runtime.backends.triton.executable.pick_forms", lambda *_: {}
        )
    eager, ours = twins()
    step = compile_whole(labelled_by_a_product(ours) if form == "late" else ours.step)
    for _ in range(3):  # Launched, recorded and replayed.
        (x, y), before = batch(), state_on_host(ours)
        bad, good = to("cuda", [(x, y.index_fill(0, torch.tensor(5), 7)), (x, y)])
        with pytest.raises(IndexError, match="changed no state" if form == "late" else "but got 7"):
            step(*bad)
        assert_close(state_on_host(ours), before, rtol=0, atol=0)
        gpu.settle()
        loss = step(*good)
        waits = list(gpu.waits)
        assert_close(loss.cpu(), eager.step(x, y).detach())
    assert [(kind, queued > 0) for kind, queued in waits] == [("event", True)]
    assert_close(state_on_host(ours), state_on_host(eager))
    assert ("library call" in ws.explain(step).code) == (form == "library")


def test_host_state_that_follows_the_gpus_results_shares_the_one_wait(gpu):
    total, table = torch.zeros(4), torch.randn(3, 4)
    on_gpu = table.cuda()
    step, row = compile_whole(lambda row: total.add_(on_gpu[row][0].cpu())), torch.ones(1).long()
    warmed(gpu, step, row := row.cuda())
    step(row)
    assert gpu.waits == [("event", 0)]
    assert_close(total, 3 * table[1])


def test_a_position_that_the_host_knows_is_checked_without_a_wait(gpu):
    cache, counter = torch.zeros(8, 4).cuda(), {"position": 0}

    def append(x):
        cache[counter["position"]] = x
        counter["position"] += 1

    step, x = compile_whole(append), torch.ones(4).cuda()
    warmed(gpu, step, x, calls=5)
    step(x)
    assert gpu.waits == [] and counter == {"position": 6} and cache.cpu().sum() == 24


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(8, 6)

    def forward(self, x):
        return self.layer(x.view(40, 2, 8))[0]


def deep():
    layers = (x for _ in range(6) for x in (nn.Linear(40, 40), nn.LayerNorm(40), nn.GELU()))
    return nn.Sequential(*layers)


def convolutional():
    layers = (x for n in (1, 3, 3) for x in (nn.Conv1d(n, 3, 3), nn.Tanh()))
    return nn.Sequential(nn.Unflatten(1, (1, 40)), *layers)


def model_twins(make):
    with torch.backends.cudnn.flags(enabled=False):
        return [trainer(make_model=x).model for x in (make, lambda: make().cuda())]


@pytest.mark.parametrize("make", [deep, Recurrent, convolutional])
def test_a_module_under_an_eager_backward_copies_no_activation(gpu, make):
    eager, ours = model_twins(make)
    compiled, inputs = compile_whole(ours), [batch(16)[0] for _ in range(4)]
    expected, on_gpu = [*map(eager, inputs)], to("cuda", inputs)
    tangents = [*map(torch.randn_like, expected)]
    given = to("cuda", tangents)
    # All calls are alive at once, so each replay meets other addresses.
    results = [*map(compiled, on_gpu[:2])]
    found = [
        torch.autograd.grad(y, [*ours.parameters()], g)
        for y, g in zip(results, given[:2], strict=True)
    ]
    gpu.settle()
    results += map(compiled, on_gpu[2:])
    found += [torch.autograd.grad(results[n], [*ours.parameters()], given[n]) for n in (2, 3)]
    # PyTorch returns each convolution in memory of its own, in a whole step too.
    convolutions = 2 * (3 + 3 + 2) * (make is convolutional)
    assert (gpu.waits, gpu.count("copy")) == ([], convolutions)
    assert convolutions or (gpu.count("replay"), gpu.count("launch")) == (4, 0)
    wanted = [
        torch.autograd.grad(y, [*eager.parameters()], g)
        for y, g in zip(expected, tangents, strict=True)
    ]
    assert_close(to("cpu", (results, found)), to("cpu", (expected, wanted)), atol=1e-4, rtol=1e-4)


def test_activations_are_held_once_and_only_until_backward(gpu):
    model, x, tangent = deep().cuda(), torch.randn(128, 40).cuda(), torch.ones(128, 40).cuda()
    compiled = compile_whole(model)
    gc.collect()
    start = torch.cuda.memory_allocated()
    for _ in range(3):
        y = compiled(x)
        saved = sum(t.nbytes for t in y.grad_fn.saved_tensors if not t.requires_grad)
        between = torch.cuda.memory_allocated() - start
        y.backward(tangent)
        model.zero_grad()
        del y
    # What stays is the scratch memory of the two passes.
    stays = torch.cuda.memory_allocated() - start
    assert saved > 18 * x.nbytes and stays < saved / 2 and between - stays < 1.1 * saved


def attended(attend, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = attend(*inputs)
    return output.detach(), torch.autograd.grad(output.sin().sum(), inputs)


def biased_inputs(bias_shape, length=70, keys=40):
    return [torch.randn(shape) for shape in [(2, 2, length, 8), *[(2, 1, keys, 8)] * 2, bias_shape]]


biased = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
BIAS_SHAPES = [(2, 2, 70, 40), (1, 2, 70, 40), (70, 40), (2, 1, 1, 40), (2, 70, 1), (1, 1)]


@pytest.mark.parametrize("shape", BIAS_SHAPES, ids=str)
def test_the_gradient_of_an_attention_bias(gpu, shape):
    step, inputs = compile_whole(functools.partial(attended, biased)), biased_inputs(shape)
    if shape[-1] > 1:
        inputs[3][..., 3] = -torch.inf
    found = to("cpu", step(*to("cuda", inputs)))
    assert_close(found, attended(biased, *inputs), atol=1e-4, rtol=1e-4)
    assert "def attention_bias_grad" in ws.explain(step).code


@pytest.mark.parametrize("form", ["dropout", "second order", "named length", "wide heads"])
def test_the_other_forms_of_a_bias_that_needs_a_gradient(gpu, form):
    inputs = biased_inputs((1, 2, 20, 8), 20, 8)
    function = reference = functools.partial(attended, biased)
    settings = {"dynamic": {"query": {2: "n"}, "bias": {2: "n"}}} if form == "named length" else {}
    if form == "wide heads":
        inputs[:3] = [x.repeat(1, 1, 1, 17) / 4 for x in inputs[:3]]
    if form == "second order":

        def penalty(*inputs):
            output = biased(*inputs).sin().sum()
            return torch.autograd.grad(output, inputs[3], create_graph=True)[0]

        function = reference = functools.partial(attended, penalty)
    if form == "dropout":  # With the identity as the values, the output shows what was dropped.
        inputs[2] = torch.eye(8).repeat(2, 1, 1, 1)
        function = functools.partial(attended, functools.partial(biased, dropout_p=0.25))

        def dropping(query, key, value, bias):
            return ((query @ key.mT / 8**0.5 + bias).softmax(3) * (found[0] != 0) / 0.75) @ value

        reference = functools.partial(attended, dropping)
    step = compile_whole(
        lambda query, key, value, bias: function(query, key, value, bias), **settings
    )
    found = to("cpu", step(*to("cuda", inputs)))
    assert_close(found, reference(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_expanded", [False, True])
def test_attention_stores_no_scores_for_the_gradient_of_its_bias(gpu, is_expanded, dtype):
    def attend(query, key, value, bias):
        return biased(query, key, value, bias.expand(1, 16, -1, -1) if is_expanded else bias)

    query, bias = (
        torch.empty(x, dtype=dtype, device="cuda") for x in [(1, 16, 2048, 64), (2048, 2048)]
    )
    program = program_of(
        functools.partial(attended, attend), query, *map(torch.empty_like, [query] * 2), bias
    )
    scratch, scores = program.scratch_bytes(program.calls({})), 16 * bias.nbytes
    assert scratch < scores / 4
