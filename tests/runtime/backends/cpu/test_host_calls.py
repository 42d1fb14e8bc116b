"""An op with no generated kernel goes to XLA, and the rest of a model does not."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import wholestep as ws
from wholestep.ir.passes.partition import host_calls, whole_graph_call
from wholestep.lowering.cpu.machine import PLAIN
from wholestep.lowering.cpu.pipeline import prepare
from wholestep.runtime.backends.xla import host


def spectral(h):
    """The complex `asinh` has no kernel."""
    return torch.fft.irfft((torch.fft.rfft(h) / 64).asinh(), h.shape[-1])


def filtered(h):
    spectrum = torch.fft.rfft(h)
    gate = spectrum.abs().mean(-1, keepdim=True).sigmoid()
    return torch.fft.irfft(spectrum * gate, h.shape[-1])


ANGLES = torch.polar(torch.ones(256, 128), torch.linspace(0, 9, 256 * 128).view(256, 128))


def rotary(h):
    return torch.view_as_real(torch.view_as_complex(h.view(256, 128, 2)) * ANGLES).flatten(1)


def whitened(h):
    factor = torch.linalg.cholesky(h[:, :8].T @ h[:, :8] / 256 + torch.eye(8))
    return h * torch.linalg.solve_triangular(factor, h[:8, :1], upper=False).sum()


def branching(h):
    with torch.no_grad():
        scale = torch.cond(
            h.sum() > 0, lambda x: spectral(x).mean(), lambda x: x.sin().mean(), (h,)
        )
    return h * scale


def training(model, middle):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss = (model[1](middle(model[0](x))) - x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def two_layers():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(256, 256), nn.Linear(256, 256)])


@pytest.mark.parametrize("middle", [spectral, whitened, branching, filtered, rotary])
def test_training_through_a_host_call_only_where_it_needs_one(middle):
    ours = two_layers()
    theirs = copy.deepcopy(ours)
    step, eager = ws.compile(training(ours, middle), device="cpu"), training(theirs, middle)
    for x in torch.randn(3, 256, 256):
        torch.testing.assert_close(step(x), eager(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    needs_xla = "of this graph's steps, since no kernel is generated" in str(ws.explain(step))
    assert needs_xla == ("XLA runs" in str(ws.explain(step))) == (middle not in (filtered, rotary))
    assert all(seconds >= 0 for seconds in ws.explain(step).time_by_line.values())


@pytest.mark.parametrize("device", ["cpu", "flex"])
@pytest.mark.parametrize("rows", [2, 256], ids=["whole graph", "one call"])
def test_the_log_gives_the_line_that_needs_xla(device, rows, caplog):
    model = two_layers().requires_grad_(False)
    with caplog.at_level("INFO", "wholestep"):
        ws.compile(lambda x: spectral(model[0](x)), device=device)(torch.randn(rows, 256))
    assert re.search(r"compiling with XLA, for asinh at .*test_host_calls.py:\d+", caplog.text)


def test_stored_code_holds_its_host_calls(tmp_path):
    model, x = two_layers().requires_grad_(False), torch.randn(256, 256)

    def forward(x):
        return model[1](spectral(model[0](x)))

    ws.save(ws.trace(forward, x), tmp_path / "model.wstep", targets=["cpu"])
    program = ws.load(tmp_path / "model.wstep", device="cpu")
    torch.testing.assert_close(torch.from_numpy(program(x.numpy())), forward(x))
    assert ws.explain(program).compilations == 0
    assert "HloModule" in ws.explain(program).code
    script = """
import sys
sys.modules["torch"] = None
import numpy, wholestep
program = wholestep.load(sys.argv[1], device="cpu")
assert numpy.isfinite(program(numpy.ones((256, 256), "float32"))).all()
assert wholestep.explain(program).compilations == 0
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.wstep"], check=True)


def test_a_saved_transform_runs_without_torch_and_jax(tmp_path):
    ws.save(ws.trace(lambda x: torch.fft.fft2(x), torch.ones(6, 8)), tmp_path / "f.wstep")
    script = """
import sys
sys.modules["torch"] = sys.modules["jax"] = None
import numpy, wholestep
x = numpy.arange(48, dtype="float32").reshape(6, 8) % 5
assert numpy.allclose(wholestep.load(sys.argv[1], device="cpu")(x), numpy.fft.fft2(x), atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "f.wstep"], check=True)


def test_an_op_with_no_kernel_for_one_type_leaves_the_rest_compiled():
    def function(x):
        return torch.nextafter((x @ x).half(), x.half())

    compiled, x = ws.compile(function, device="cpu"), torch.randint(-2, 3, (320, 320)).float()
    torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0)
    assert "of this graph's steps" in str(ws.explain(compiled))


def test_xla_gets_float16_where_the_processor_cannot_convert_it():
    graph = ws.trace(lambda x: x + 1, torch.ones(3).half()).ir
    assert whole_graph_call(prepare(graph, PLAIN._replace(has_half=False))) is not None
    assert host_calls(prepare(graph)) == []


def test_a_failed_factorization_leaves_the_state_as_it_was():
    model = two_layers()
    step = ws.compile(
        training(model, lambda h: h * torch.linalg.cholesky(h[:2, :2] * 0 - 1).sum()), device="cpu"
    )
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ws.errors.CheckFailedError, match="positive-definite"):
        step(torch.randn(256, 256))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("uses_up_its_buffers", [False, True])
def test_a_failure_of_xla_changes_nothing_and_can_be_retried(monkeypatch, uses_up_its_buffers):
    """Only the plan orders the host call before the optimizer and the batch norm's update."""
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 256))
    optimizer, failures = torch.optim.SGD(model.parameters(), 0.1), [MemoryError("XLA failed")]

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        return (x * model[0].weight.detach().sum()).sin().mul(0.5).erfinv().max()

    class Failing:
        def __init__(self, compiled):
            self.compiled, self.memory_analysis = compiled, compiled.memory_analysis

        def __call__(self, *buffers):
            if not failures:
                return self.compiled(*buffers)
            if uses_up_its_buffers:
                buffers[0].delete()
            raise failures.pop()

    compile_graph = host.compile_graph
    monkeypatch.setattr(host, "compile_graph", lambda *given: Failing(compile_graph(*given)))
    x, before = torch.randn(256, 256), copy.deepcopy(model.state_dict())
    compiled = ws.compile(ws.trace(step, x), device="cpu")
    with pytest.raises(MemoryError, match="XLA failed"):
        compiled(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    found = compiled(x)
    expected = (x * model[0].weight.sum()).sin().mul(0.5).erfinv().max()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    assert not torch.equal(model[0].weight, before["0.weight"])
