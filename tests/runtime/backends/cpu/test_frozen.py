"""Weights that are packed once: live ones under `frozen=True`, and a loaded program's."""

import copy
import gc
import weakref

import pytest
import torch
import torchao.quantization as ao
from torch import nn

import wholestep as ws
from support import assert_close, compile_whole
from wholestep.runtime.backends.cpu import kept

FROZEN = ws.Options(whole=True, frozen=True)
CONFIGS = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def jobs(monkeypatch):
    """A weak reference to the results of each job that has run."""
    ran, run = [], kept.Results.__init__

    def counted(self, *args):
        ran.append(weakref.ref(self))
        run(self, *args)

    monkeypatch.setattr(kept.Results, "__init__", counted)
    return ran


def layers():
    return nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 64))


def convolutions():
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 1))
    model(torch.randn(4, 64, 5, 5) * 3 + 1)
    return model.eval()


def saved(function, x, path, **settings):
    ws.save(ws.trace(function, x, **settings), path / "model.wstep", targets=["cpu"])
    return ws.load(path / "model.wstep", "cpu")


def test_weights_are_packed_once_for_all_shapes_and_again_after_a_write(jobs):
    model = layers()
    compiled = ws.compile(model, "cpu", options=FROZEN)
    for rows in (5, 5, 1, 9, 40):
        assert_close(compiled(x := torch.randn(rows, 96)), model(x))
    assert len(jobs) == 2
    model[0].weight.mul_(2)
    for rows in (40, 1, 5):
        assert_close(compiled(x := torch.randn(rows, 96)), model(x))
    assert len(jobs) == 3
    del compiled
    gc.collect()
    assert not any(job() for job in jobs)


def test_winograds_filters_and_a_batch_norm_are_folded_once(jobs):
    model, x = convolutions(), torch.randn(2, 64, 20, 20)
    compiled = ws.compile(model, "cpu", options=FROZEN)
    assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    assert not any(
        "rsqrt" in launch.ops for launch in ws.explain(compiled).profiles[0].executable.launches
    )
    count = len(jobs)
    model.train()(x * 5)  # This moves no version counter of the statistics.
    model.eval()
    assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)
    assert (count, len(jobs)) == (3, 4)


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @torch.enable_grad()
    def step():
        model(torch.ones(2, 96)).sum().backward()
        optimizer.step()

    compile_whole(step, "cpu")()


def fused_step_of_one_row(model):
    weight = model[2].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[0] = 1
    torch.optim.SGD([weight], 1.0, fused=True).step()
    torch.optim.SGD([nn.UninitializedParameter(), nn.Parameter(torch.eye(2).to_sparse())]).step()


@pytest.mark.parametrize(
    "change",
    [
        train,
        lambda model: model.load_state_dict(layers().state_dict()),
        lambda model: model.load_state_dict(layers().state_dict(), assign=True),
        lambda model: setattr(model[0].weight, "data", torch.randn(128, 96)),
        lambda model: setattr(model[0].weight, "data", torch.randn(96, 256).T[::2]),
        lambda model: model[2].weight[3].zero_(),
        fused_step_of_one_row,
        lambda model: model[0].weight.data.add_(torch.randn(128, 1) @ torch.randn(1, 96)),
        lambda model: model[2].weight.numpy()[21:43].fill(0),
    ],
    ids=["compiled step", "load", "assign", "data", "gaps", "view", "fused", "merge", "a third"],
)
def test_a_change_reaches_the_next_call(change):
    model, x = layers(), torch.randn(4, 96)
    compiled = ws.compile(model, "cpu", options=FROZEN)
    compiled(x)
    change(model)
    assert_close(compiled(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_weight_with_no_version_counter_or_that_the_step_writes_is_not_frozen():
    with torch.inference_mode():
        weight = torch.randn(64, 96)
    memory, x = torch.randn(2, 64, 96), torch.randn(4, 96)
    read, written = memory[0], memory.view(-1)[100:200].data

    def step(x):
        result = x @ weight.T + x @ read.T
        written.add_(1)
        return result

    compiled = ws.compile(step, "cpu", options=FROZEN)
    for _ in range(3):
        expected = x @ weight.T + x @ read.T
        assert_close(compiled(x), expected, atol=1e-4, rtol=1e-4)
        weight.numpy()[0] += 1


def test_a_loaded_program_holds_each_weight_once_and_gives_it_back(tmp_path, jobs):
    model = layers()
    program = saved(model, torch.randn(3, 96), tmp_path, dynamic={0: {0: "rows"}})
    for rows in (3, 1, 50):
        assert_close(program(x := torch.randn(rows, 96)), model(x))
    assert len(jobs) == 2 and {*program.state.store.held} == {"0.bias", "2.bias"}
    assert_close(program.state_dict(), dict(model.state_dict()), atol=0, rtol=0)
    ws.save(program, tmp_path / "again.wstep")
    assert_close(ws.load(tmp_path / "again.wstep", "ndarray")(x), model(x))


def test_a_loaded_program_keeps_little_besides_its_weights(tmp_path, jobs):
    model, x = convolutions(), torch.randn(2, 64, 20, 20)
    program = saved(model, x, tmp_path)
    assert_close(program(x), model(x), atol=1e-4, rtol=1e-4)
    held = [*program.state.store.held.values(), *(x for job in jobs for x in job().arrays)]
    assert sum(x.nbytes for x in held) < 1.02 * sum(x.nbytes for x in model.state_dict().values())


def test_a_weight_that_one_case_of_a_file_writes_is_not_frozen_in_another(tmp_path):
    def build():
        weight = torch.ones(64, 96)

        def step(x):
            if len(x) > 1:
                weight.add_(x.sum(0))
            return x @ weight.T

        return step

    eager, program = build(), saved(build(), torch.ones(3, 96), tmp_path, dynamic={0: {0: "n"}})
    for rows in (1, 3, 1, 2, 1):
        assert_close(program(x := torch.ones(rows, 96)), eager(x))


@pytest.mark.parametrize("kind", CONFIGS)
def test_torchaos_layers_run_as_they_are(kind, tmp_path):
    model = nn.Linear(128, 64)
    ao.quantize_(model, CONFIGS[kind]())
    program = saved(model, torch.randn(3, 128), tmp_path, dynamic={0: {0: "rows"}})
    for side in (compile_whole(model, "cpu"), ws.compile(model, "cpu", options=FROZEN), program):
        for rows in (1, 20):
            assert_close(side(x := torch.randn(rows, 128)), model(x), atol=1e-5, rtol=1e-5)
    assert torch.equal(program.state_dict()["weight.qdata"], model.weight.qdata)
    stored = program.contents.tensors["weight.qdata"].nbytes
    assert stored == 64 * 128 // (2 if kind == "int4" else 1)


@pytest.mark.parametrize("kind", ["int8-dynamic", "int4"])
def test_loading_a_quantized_checkpoint_that_differs_in_one_row_is_seen(kind, jobs):
    model, x = nn.Linear(128, 64), torch.randn(2, 128)
    other = copy.deepcopy(model)
    other.weight[0] *= -1
    for layer in model, other:
        ao.quantize_(layer, CONFIGS[kind]())
    compiled = ws.compile(model, "cpu", options=FROZEN)
    compiled(x)
    model.load_state_dict(other.state_dict())
    assert_close(compiled(x), other(x), atol=1e-5, rtol=1e-5)
    count = len(jobs)
    compiled(x)
    assert len(jobs) == count


def test_a_model_with_only_quantized_weights_is_saved_and_verified(tmp_path):
    model, x = nn.Linear(128, 64, bias=False), torch.randn(2, 128)
    ao.quantize_(model, CONFIGS["int4"]())
    assert torch.equal(saved(model, x, tmp_path).state_dict()["weight.qdata"], model.weight.qdata)
    assert ws.verify(model, x, device="cpu").ok


def test_frozen_bytes_are_read_as_four_bits_only_while_they_fit():
    levels, x = torch.randint(-8, 8, (64, 128), dtype=torch.int8), torch.randn(2, 128)
    compiled = ws.compile(lambda x: x @ levels.float().T, "cpu", options=FROZEN)
    for level, is_packed in ((7, True), (-8, True), (8, False)):
        levels[5, 9] = level
        assert_close(compiled(x), x @ levels.float().T, atol=1e-4, rtol=1e-4)
        assert ("shift_right" in ws.explain(compiled).code) == is_packed


def test_autocast_rounds_a_frozen_weight_once(jobs):
    model, x = layers(), torch.randn(8, 96)
    forward = torch.autocast("cpu", torch.bfloat16)(copy.deepcopy(model).forward)
    compiled = ws.compile(forward, "cpu", options=FROZEN)
    assert_close(compiled(x), forward(x), atol=2e-2, rtol=2e-2)
    assert sum(x.nbytes for job in jobs for x in job().arrays) < 2.1 * (96 + 64) * 128


def test_a_quantized_weight_that_is_replaced_is_seen():
    model, ids = nn.Embedding(64, 128), torch.tensor([3, 60])
    compiled = compile_whole(model, "cpu")
    for _ in range(2):
        layer = nn.Linear(128, 64)
        ao.quantize_(layer, CONFIGS["int8"]())
        model.weight = layer.weight
        assert_close(compiled(ids), model(ids))
        model.weight.scale = model.weight.scale * 2
        assert_close(compiled(ids), model(ids))
