"""`Options(winograd=False)`, wherever a graph is compiled, cached or saved."""

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from support import assert_close
from wholestep.cli import main

DIRECT = ws.Options(winograd=False)


def convolve(x, weight):
    return F.conv2d(x, weight, padding=1)


def masked_image():
    x = torch.randn(2, 32, 12, 12)
    x[..., :6] = -1e9
    return x, torch.randn(32, 32, 3, 3) / 17


def error_beside_the_fill(function):
    x, weight = masked_image()
    return (function(x, weight) - convolve(x, weight))[..., 7:].abs().max()


def test_values_beside_a_huge_fill_keep_their_digits(device):
    assert error_beside_the_fill(ws.compile(convolve, device, options=DIRECT)) < 1e-5


def test_the_largest_floats_do_not_overflow():
    x, weight = torch.randn(2, 32, 12, 12) * 3e37, torch.randn(32, 32, 3, 3) / 24
    assert not ws.compile(convolve, "cpu")(x, weight).isfinite().all()
    direct = ws.compile(convolve, "cpu", options=DIRECT)
    assert_close(direct(x, weight) / 3e37, convolve(x, weight) / 3e37)


def test_the_disk_cache_tells_the_two_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "10")
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    assert error_beside_the_fill(ws.compile(convolve, "cpu")) > 1
    assert error_beside_the_fill(ws.compile(convolve, "cpu", options=DIRECT)) < 1e-5


def test_a_later_backward_pass_is_direct_too():
    grad, weight = masked_image()
    x = torch.randn_like(grad, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(function(x, weight), x, grad)[0][..., 7:]
        for function in (ws.compile(convolve, "cpu", options=DIRECT), convolve)
    )
    assert_close(actual, expected)


def test_a_convolution_in_a_branch_is_marked():
    def branching(x, weight):
        return torch.cond(x.sum() < 0, convolve, lambda x, weight: x.clone(), (x, weight))

    graph = ws.trace(branching, *masked_image(), options=DIRECT)
    assert "direct=True" in str(graph)
    assert error_beside_the_fill(ws.compile(graph, "cpu")) < 1e-5


@pytest.mark.parametrize("dynamic", [None, {0: {0: "batch"}}])
def test_a_saved_file_keeps_the_choice(dynamic, tmp_path):
    x, weight = masked_image()
    x = x if dynamic is None else x.repeat(2, 1, 1, 1)
    ws.save(ws.trace(convolve, x, weight, dynamic=dynamic, options=DIRECT), tmp_path / "f.wstep")
    for native in (True, False):
        assert error_beside_the_fill(ws.load(tmp_path / "f.wstep", "cpu", native)) < 1e-5


def test_a_scope_keeps_the_choice():
    examples = masked_image()
    with ws.CaptureDevice(DIRECT).capture_scope() as scope:
        inputs = [scope.input(x) for x in examples]
        graph = scope.complete(inputs, [convolve(*inputs)])
    compiled = ws.compile(graph, "cpu")
    assert error_beside_the_fill(lambda *arguments: compiled(*arguments)[0]) < 1e-5


def test_the_command_line_has_the_option(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "wide_layer.py").write_text(
        "import torch\ndef convolve(x, weight):\n    return torch.conv2d(x, weight, padding=1)\n"
    )
    types = "--input", "f32[2,32,12,12]", "--input", "f32[32,32,3,3]"
    source, path = [f"{tmp_path}/wide_layer.py:convolve", *types], str(tmp_path / "f.wstep")
    assert not main(["compile", *source, "--no-winograd", "-o", path])
    assert error_beside_the_fill(ws.load(path)) < 1e-5
    assert not main(["verify", *source, "--no-winograd", "--steps", "1"])
    for flags, has_transform in (([], True), (["--no-winograd"], False)):
        capsys.readouterr()
        assert not main(["explain", *source, "--passes", *flags])
        assert ("mix(" in capsys.readouterr().out) == has_transform
    assert main(["compile", path, "--no-winograd"])
    assert "fixed at capture" in capsys.readouterr().err
