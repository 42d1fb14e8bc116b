"""The contract on `remote`, and what travels to keep it. `make test-remote` has all the rest."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from device_support import assert_training_survives_edits_and_a_failed_check
from torch import nn

import wholestep as ws
from remote_support import PATIENCE, TOKEN, serving
from support import assert_close, assert_matches_eager, assert_same_state, batch, trainer
from wholestep.ir.types import DTYPES

FROZEN = ws.Options(frozen=True)
WEIGHT_BYTES = 512 * 512 * 4
LITTLE = 20_000
"""More than a small graph or a batch takes, and far less than that weight."""


@pytest.fixture(scope="module")
def cpu_server():
    with serving(device="cpu") as started:
        yield started


@pytest.fixture(scope="module", autouse=True)
def _one_session(server):
    """A compiled function that lives on keeps the session open, so that tests share its worker."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHOLESTEP_TOKEN", TOKEN)
        compiled = ws.compile(ws.trace(torch.neg, torch.ones(1)), device=server.device)
    yield compiled


def test_training_matches_eager_through_edits_and_a_failed_check(cpu_server):
    assert_training_survives_edits_and_a_failed_check(cpu_server.device)


@pytest.mark.skipif(os.environ.get("WHOLESTEP_TEST_DEVICES") != "remote", reason="slow")
@pytest.mark.parametrize("name", ["xla:cpu", "tch", "flex", "triton:interpret"])
def test_a_server_on_another_device_trains_live_and_loaded(name, training_file):
    ours, eager, twin = trainer(), trainer(), trainer()
    with serving(device=name) as server:
        step, program = ws.compile(ours.step, server.device), ws.load(training_file, server.device)
        for size in (8, 8, 5, 8):
            x, y = batch(size)
            assert_close(step(x, y), eager.step(x, y))
            for model in (ours.model, eager.model):
                model[0].weight.data.mul_(0.9)
            x, y = batch()
            assert_close(program(x, y), twin.step(x, y))
        assert_same_state(ours, eager)
        assert_close(program.state_dict(), twin.model.state_dict())
        assert f"runs this graph on '{name}'" in str(ws.explain(step))


def test_the_report_has_the_servers_kernels_at_the_clients_lines(cpu_server, tmp_path):
    layer, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    there, here = (
        ws.explain(assert_matches_eager(lambda x: layer(x).tanh(), x, device=device))
        for device in (cpu_server.device, "cpu")
    )
    assert (there.launches, there.code) == (here.launches, here.code)
    assert f"the server at {cpu_server.address} runs this graph on 'cpu'" in str(there)
    assert "measured for each kernel" in str(there)
    assert any(line.startswith(__file__) for line in there.time_by_line)
    there.save_html(tmp_path / "page.html")


def test_every_element_type_and_layout_travels(server):
    base = torch.arange(24).reshape(2, 3, 4) % 5
    tensors = [base.to(getattr(torch, name)) for name in DTYPES]
    tensors += [base.permute(2, 0, 1), base[:, ::2], base[:0], base[0, 0, 1], torch.randn(300_000)]
    assert_matches_eager(lambda *xs: [x.clone() for x in xs], *tensors, device=server.device)


def test_gradients_flow_through_a_compiled_module(server):
    ours, eager, (x, _) = trainer(), trainer(), batch()
    compiled = ws.compile(ours.model, device=server.device)
    for model in (compiled, eager.model):
        model(x).square().sum().backward()
    assert_same_state(ours, eager)
    assert ws.explain(compiled).compilations == 2


def test_a_custom_op_is_refused_at_its_line(server):
    @torch.library.custom_op("remote_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    with pytest.raises(ws.errors.UnsupportedOpError, match=r"(?s)a server calls no.*test_calls.py"):
        ws.compile(lambda x: twice(x), device=server.device)(torch.ones(2))


def served_layer(wire, options=None):
    """A layer, and a call of it that checks the result and gives the bytes that were sent."""
    layer = nn.Linear(512, 512, bias=False).requires_grad_(False)
    compiled = ws.compile(lambda x: layer(x), device=wire.device, options=options)

    def call(rows=1):
        result, sent, received = wire.traffic(compiled, x := torch.randn(rows, 512))
        assert_close(result, layer(x))
        assert received < LITTLE
        return sent

    assert call() > WEIGHT_BYTES
    return layer, call


def test_a_weight_is_sent_again_only_when_it_has_changed_by_any_means(wire):
    layer, call = served_layer(wire)
    assert call() < LITTLE
    assert call(rows=2) < LITTLE
    layer.weight.numpy()[7, 7] = 5
    assert call() > WEIGHT_BYTES
    assert call(rows=2) < LITTLE


def test_a_frozen_weight_is_sent_again_after_a_write_that_torch_sees(wire):
    layer, call = served_layer(wire, FROZEN)
    assert call() < LITTLE
    assert call(rows=2) < LITTLE
    layer.weight.mul_(2)
    assert call() > WEIGHT_BYTES
    layer.load_state_dict({"weight": torch.eye(512)})
    assert call(rows=2) > WEIGHT_BYTES
    assert call() < LITTLE


def test_a_frozen_weight_is_only_sampled(server):
    weight, x = torch.ones(64, 64), torch.ones(64, 64)
    compiled = ws.compile(lambda x: x * weight, device=server.device, options=FROZEN)
    assert_close(compiled(x), x)
    weight.numpy()[0] = 2  # This breaks the promise.
    assert_close(compiled(x), x)
    weight.numpy()[:] = 2
    assert_close(compiled(x), x * 2)


def test_a_frozen_weight_with_new_data_at_its_old_address_is_read_again(server):
    memory, x = np.ones(3, "f"), torch.ones(3)
    weight = torch.from_numpy(memory)
    compiled = ws.compile(lambda x: x * weight, device=server.device, options=FROZEN)
    assert_close(compiled(x), x)
    memory[:] = 2
    weight.data = torch.from_numpy(memory)
    assert_close(compiled(x), x * 2)


def test_frozen_covers_neither_written_state_nor_tensors_with_no_version_counter(server):
    with torch.inference_mode():
        scale = torch.ones(3)
    total = torch.zeros(3)
    step = ws.compile(lambda: total.add_(scale).sum(), device=server.device, options=FROZEN)
    assert step() == 3
    total.numpy()[:], scale.numpy()[:] = 10, 2
    assert step() == 36


def test_trained_state_comes_back_and_is_not_sent_again(wire):
    ours, eager = (trainer(make_model=lambda: nn.Linear(40, 4096)) for _ in range(2))
    step = ws.compile(ours.step, device=wire.device)
    evaluate = ws.compile(torch.no_grad()(lambda x: ours.model(x)), wire.device, options=FROZEN)
    for number in range(3):
        x, y = batch()
        loss, sent, _ = wire.traffic(step, x, y)
        assert_close(loss, eager.step(x, y))
        assert sent < LITTLE or number == 0
        result, sent, _ = wire.traffic(evaluate, x)
        assert_close(result, ours.model(x))
        assert sent < LITTLE
    assert_same_state(ours, eager, atol=1e-4, rtol=1e-3)


def test_a_loaded_program_keeps_its_state_there_until_it_is_asked_for(wire, tmp_path):
    ours, eager = (trainer(torch.optim.SGD, lambda: nn.Linear(40, 4096)) for _ in range(2))
    ws.save(ws.trace(ours.step, *batch()), path := tmp_path / "step.wstep", targets=[])
    for _ in range(2):
        program = ws.load(path, device=wire.device)
        for _ in range(2):
            x, y = batch()
            loss, sent, received = wire.traffic(program, x, y)
            assert_close(loss, eager.step(x, y))
            assert sent + received < LITTLE
        assert_close(program.state_dict(), eager.model.state_dict())
        ws.save(program, path)


def test_a_check_on_a_loaded_programs_state_follows_that_state(server, tmp_path):
    cache, position = torch.zeros(3), torch.zeros(1, dtype=torch.int64)

    def append(x):
        cache.index_copy_(0, position, x)
        position.add_(1)
        return cache.clone()

    ws.save(ws.trace(append, torch.ones(1)), path := tmp_path / "append.wstep", targets=[])
    program = ws.load(path, device=server.device)
    for x in torch.randn(3, 1):
        assert_close(program(x), append(x))
    with pytest.raises(ws.errors.IndexOutOfRangeError, match="but got 3"):
        program(x)


def test_a_loaded_program_has_one_state_for_all_sizes(server, tmp_path):
    ours, eager, dynamic = trainer(), trainer(), {0: {0: "batch"}, 1: {0: "batch"}}
    ws.save(ws.trace(ours.step, *batch(), dynamic=dynamic), tmp_path / "step.wstep", targets=[])
    program = ws.load(tmp_path / "step.wstep", device=server.device)
    for size in (8, 5, 8):
        x, y = batch(size)
        assert_close(program(x, y), eager.step(x, y))
    assert_close(program.state_dict(), eager.model.state_dict())


def test_threads_call_loaded_programs_side_by_side(server, training_file):
    x, y = batch()
    waiting = ws.load(training_file, device=server.device)
    worker = server.newest_worker()
    other, eager = ws.load(training_file, device=server.device), trainer()
    expected = [eager.step(x, y) for _ in range(4)]
    with ThreadPoolExecutor(5) as pool:
        worker.suspend()
        try:
            held = pool.submit(waiting, x, y)
            losses = list(pool.map(other, [x] * 4, [y] * 4, timeout=PATIENCE))
        finally:
            worker.resume()
    assert_close((held.result(), sorted(losses)), (expected[0], sorted(expected)))


def test_neither_side_of_a_loaded_program_needs_torch(cpu_server, training_file):
    script = f"""
import sys
sys.modules["torch"] = sys.modules["jax"] = sys.modules["llvmlite"] = None
import numpy as np, psutil, wholestep as ws
program = ws.load({str(training_file)!r}, device={cpu_server.device!r})
print(*(program(np.ones((8, 40), "f"), np.zeros(8, int)) for _ in range(2)))
for worker in psutil.Process({cpu_server.process.pid}).children():
    assert not any("libtorch" in x.path for x in worker.memory_maps())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    eager, x, y = trainer(), torch.ones(8, 40), torch.zeros(8, dtype=torch.int64)
    expected = [eager.step(x, y).item() for _ in range(2)]
    assert list(map(float, printed.split())) == pytest.approx(expected, rel=1e-5)


def test_the_bare_name_reads_the_address_from_the_environment(server, monkeypatch):
    assert "remote" not in map(str, ws.devices())
    monkeypatch.setenv("WHOLESTEP_REMOTE", f" {server.address} ")
    assert ws.Device("remote") in ws.devices()
    compiled = assert_matches_eager(torch.neg, torch.ones(2), device="remote")
    assert server.address in str(ws.explain(compiled))


@pytest.mark.parametrize("address", ["", "localhost", ":7311", "localhost:0", "::1:80", "a/b:80"])
def test_a_malformed_address_is_refused_at_once(address):
    with pytest.raises(ws.errors.DeviceError, match=r"^Unknown BURN_DEVICE override.*HOST:PORT"):
        ws.Device(f"remote:{address}")


def test_without_its_package_it_is_not_enabled(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "websockets", None)
    with pytest.raises(ws.errors.DeviceError, match=r"is not enabled.*pip install websockets"):
        ws.Device(server.device)
