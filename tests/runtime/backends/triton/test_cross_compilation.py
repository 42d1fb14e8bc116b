"""Compiling for GPUs that are not there. `make gpu-compile` does so for the nine workloads."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from gpu_plan import TARGETS, faults_of, kernels_of
from support import assert_close
from triton_support import DEVICE, program_of
from wholestep.lowering.triton.target import Target
from wholestep.runtime.artifact import file
from wholestep.runtime.backends.triton import binaries
from wholestep.runtime.backends.triton.backend import cross_backend
from wholestep.runtime.call.checked import without_checks


@pytest.fixture(autouse=True)
def _own_triton_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def block(x, weight):
    heads = F.gelu(F.layer_norm(x, (64,)) @ weight).view(1, 1, 64, 64)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_bfloat16_block_compiles_to_tensor_core_instructions(target):
    x = torch.empty(64, 64, dtype=torch.bfloat16)
    calls = kernels_of(program_of(block, x, x.clone(), target=target), every_form=False)
    faults, summary = faults_of(calls, Target.named(target))
    assert faults == [] and ", 2 on tensor cores, 0 spill" in summary


def test_a_spill_is_found_and_the_stack_of_a_sine_is_none():
    def faults():
        return faults_of([call], Target.named("cuda:sm_90"))[0]

    (call,) = program_of(torch.sin, torch.empty(512)).calls({})
    assert faults() == []
    (call,) = program_of(lambda x: x - x.sum(), torch.empty(4096, dtype=torch.float64)).calls({})
    call = call._replace(code=dataclasses.replace(call.code, warps=1))
    assert "spills" in faults()[0]


def test_a_kernel_beyond_the_shared_memory_is_refused(monkeypatch):
    x = torch.empty(16, 16, dtype=torch.bfloat16)
    (call,) = program_of(torch.mm, x, x.clone()).calls({})
    monkeypatch.setattr(Target, "shared_bytes", 16)
    with pytest.raises(ws.errors.DeviceError, match="bytes of shared memory"):
        binaries.build([call.code], Target.named("cuda:sm_80"))


def test_a_file_holds_binaries_for_each_named_gpu(tmp_path):
    path, x = tmp_path / "softmax.wstep", torch.randn(4, 9)
    ws.save(ws.trace(lambda x: x.softmax(1), x), path, targets=["cuda:sm_90", "rocm:gfx942"])
    stored = {code.target: json.loads(bytes(code.data)) for code in file.read(str(path), True).code}
    for target, suffix in ("cuda:sm_90", ".cubin"), ("rocm:gfx942", ".hsaco"):
        (files,) = stored[target]["kernels"].values()
        assert files[suffix].startswith("f0VMR")  # An ELF file, in base 64.
    assert_close(ws.load(path, DEVICE)(x), x.softmax(1))


def test_stored_binaries_come_back_without_the_compiler(monkeypatch):
    graph = without_checks(ws.trace(torch.sin, torch.ones(4)).ir)
    backend = cross_backend("cuda:sm_90")
    compiled = backend.compile(graph)
    stored = json.loads(compiled.serialize())["kernels"]
    monkeypatch.setattr("triton.compile", None)
    (call,) = compiled.calls
    (restored,) = binaries.build([call.code], Target.named("cuda:sm_90"), stored).values()
    assert restored.kernel == compiled.kernels[call.code.digest].kernel
    with pytest.raises(ws.errors.DeviceError, match="only compiled for cuda:sm_90"):
        compiled.bind([], [])


@pytest.mark.parametrize(
    ("target", "message"), [("cuda:sm_70", "sm_80 or later"), ("cuda:hopper", "not a GPU target")]
)
def test_a_bad_target_is_refused(tmp_path, target, message):
    with pytest.raises(ws.errors.DeviceError, match=message):
        ws.save(ws.trace(torch.sin, torch.ones(2)), tmp_path / "x.wstep", targets=[target])
    assert not list(tmp_path.glob("*.wstep*"))
