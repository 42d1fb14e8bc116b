"""A file's code on machines with other cores and other instructions."""

import platform
import struct

import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close
from wholestep.cli import main
from wholestep.errors import DeviceError, WholestepWarning
from wholestep.runtime.artifact import file
from wholestep.runtime.backends.cpu import llvm, loaded, portable
from wholestep.runtime.backends.cpu.code import from_bytes
from wholestep.runtime.backends.cpu.executable import GENERATED

pytestmark = pytest.mark.filterwarnings("error::wholestep.errors.WholestepWarning")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")


@pytest.fixture(scope="module")
def model():
    layers = nn.Sequential(nn.Linear(256, 256), nn.GELU()).requires_grad_(False)
    x = torch.randn(384, 256)
    return ws.trace(layers, x), x, layers(x)


def code_run_by(path, model):
    program = ws.load(path, "cpu")
    assert_close(program(model[1]), model[2])
    assert ws.explain(program).compilations == 0
    return program.variants.callers[0].executable.inner.loaded.code


def pretend_cores(monkeypatch, count):
    machine = llvm.host_machine()._replace(threads=count)
    monkeypatch.setattr(llvm, "host_machine", lambda: machine)
    for module in (portable, loaded):
        monkeypatch.setattr(module, "core_count", lambda: count)


def test_stored_code_has_work_for_any_number_of_cores(model, tmp_path, monkeypatch):
    pretend_cores(monkeypatch, 2)
    ws.save(model[0], tmp_path / "f.wstep")
    for cores, sized_for in {1: 2, 2: 2, 6: 8, 16: 32, 96: 32}.items():
        pretend_cores(monkeypatch, cores)
        code = code_run_by(tmp_path / "f.wstep", model)
        assert code.threads == sized_for
        assert max(tasks for _, tasks, *_ in code.steps) >= sized_for


def test_the_cache_does_not_serve_code_for_fewer_cores(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "10")
    for cores, compilations in (1, 1), (1, 0), (8, 1):
        pretend_cores(monkeypatch, cores)
        compiled = ws.compile(torch.neg, "cpu")
        assert compiled(torch.ones(1)) == -1
        assert ws.explain(compiled).compilations == compilations


@on_x86
def test_the_fastest_named_instruction_set_that_fits_is_run(model, tmp_path, monkeypatch):
    path, own = tmp_path / "f.wstep", llvm.host_instruction_sets()
    ws.save(model[0], path, targets=[f"cpu:x86-64-v{level}" for level in (2, 3, 4)])
    for position, name in enumerate(own):
        monkeypatch.setattr(llvm, "host_instruction_sets", lambda rest=own[position:]: rest)
        assert code_run_by(path, model).instruction_set == name
    ws.save(ws.load(path, "cpu"), path)
    assert code_run_by(path, model).instruction_set is None
    assert len(file.read(str(path)).code) == 4


@on_x86
def test_code_has_no_instruction_beyond_its_set(model, tmp_path):
    """`vzeroupper` ends each function that has used AVX's registers."""
    ws.save(model[0], tmp_path / "f", targets=["cpu:x86-64-v2", "cpu:x86-64-v3"])
    codes = [from_bytes(x.data[len(GENERATED) :])[0] for x in file.read(str(tmp_path / "f")).code]
    assert [b"\xc5\xf8\x77" in b"".join(code.objects) for code in codes] == [False, True]


@on_x86
def test_the_command_saves_for_another_architecture(model, tmp_path):
    ws.save(model[0], path := str(tmp_path / "f.wstep"), targets=[])
    assert main(["compile", path, "--target", "cpu:aarch64"]) == 0
    (stored,) = file.read(path).code
    for code in from_bytes(stored.data[len(GENERATED) :]):
        assert struct.unpack_from("<H", code.objects[0], 18) == (183,)  # ELF's EM_AARCH64.
    with pytest.warns(WholestepWarning, match="its code is for linux aarch64, and this is linux x"):
        assert_close(ws.load(path, "cpu")(model[1]), model[2])


@pytest.mark.parametrize(
    ("function", "target", "message"),
    [
        (torch.neg, "cpu:avx2", "names no instruction set. Give one of .*'cpu:x86-64-v3'"),
        (torch.erfinv, "cpu:x86-64-v3", "program's erfinv on x86-64-v3"),
    ],
)
def test_a_target_that_cannot_be_served_is_refused(tmp_path, function, target, message):
    with pytest.raises(DeviceError, match=message):
        ws.save(ws.trace(function, torch.ones(8)), tmp_path / "f.wstep", targets=[target])
    assert not list(tmp_path.iterdir())
