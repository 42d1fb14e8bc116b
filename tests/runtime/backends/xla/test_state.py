"""State on `cpu`: updated in place where that is safe, and right everywhere."""

import functools
import gc
import mmap
import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, trainer
from wholestep.runtime.backends.xla import backend, compiler, resident

LARGE = (64, 64)


def is_resident(tensor):
    return tensor.data_ptr() in resident._adopted


def host_executable(compiled):
    return compiled.variants.callers[0].executable.inner


def incrementer(state):
    return ws.compile(lambda: state.add_(1).sum(), device="xla:cpu")


@pytest.mark.parametrize("device", ["xla:cpu", "xla"])
def test_parameters_gradients_and_moments_are_updated_where_they_lie(device):
    eager, twin = trainer(), trainer()
    step = ws.compile(twin.step, device=device)
    addresses = set()
    for _ in range(4):
        x, y = batch()
        assert_close(step(x, y), eager.step(x, y))
        weight = twin.model[0].weight
        tensors = [weight, weight.grad, twin.optimizer.state[weight]["exp_avg"]]
        assert all(map(is_resident, tensors))
        addresses.add(tuple(tensor.data_ptr() for tensor in tensors))
        del tensors
    assert len(addresses) == 1
    assert_same_state(twin, eager)
    assert ws.explain(step).compilations == 1


def test_xla_copies_no_weight_inside_the_step():
    twin = trainer(make_model=lambda: nn.Sequential(nn.Linear(40, 96), nn.Linear(96, 80)))
    step = ws.compile(twin.step, device="xla:cpu")
    step(*batch())
    entry = host_executable(step).compiled.as_text().partition("\nENTRY")[2]
    assert "f32[80,96]" in entry
    assert not re.search(r"f32\[(80,96|96,40)\]\S* copy\(", entry)


def test_a_channels_last_tensor_keeps_its_strides_and_is_not_copied():
    state = torch.randn(4, 16, 8, 8).to(memory_format=torch.channels_last)
    expected, strides = state + 1, state.stride()
    incrementer(state)()
    assert_close(state, expected)
    assert (is_resident(state), state.stride()) == (True, strides)


def test_an_aliased_tensor_is_copied_back_until_the_alias_is_gone():
    state = torch.zeros(LARGE)
    alias, step = state[3], incrementer(state)
    step()
    assert (alias[0], is_resident(state)) == (1, False)
    del alias
    step()
    assert (state[0, 0], is_resident(state)) == (2, True)


@pytest.mark.parametrize(
    "export", [torch.Tensor.numpy, np.from_dlpack, torch.Tensor.untyped_storage]
)
def test_earlier_exports_stay_live(export):
    state = torch.zeros(LARGE)
    exported, step = export(state), incrementer(state)
    step(), step()
    if isinstance(exported, torch.UntypedStorage):
        exported = torch.empty(0).set_(exported).numpy()
    assert (exported == 2).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(LARGE).share_memory_(),
        lambda: torch.frombuffer(mmap.mmap(-1, 4 * 4096), dtype=torch.float32),
        lambda: torch.zeros(64, 128)[:, 1::2],
        lambda: torch.zeros(4097)[1:],
    ],
    ids=["shared", "mapped", "strided", "offset"],
)
def test_memory_that_cannot_move_is_updated_and_read_afresh(make):
    state = make()
    address, step = state.data_ptr(), incrementer(state)
    read = ws.compile(lambda: state.sum(), device="xla:cpu")
    assert (step(), read()) == (4096, 4096)
    state.fill_(5)
    assert (read(), step()) == (5 * 4096, 6 * 4096)
    assert (state.data_ptr(), state.min()) == (address, 6)


def test_a_reader_follows_state_that_another_program_has_moved():
    state = torch.zeros(LARGE)
    read = ws.compile(lambda: state.mean(), device="xla:cpu")
    assert read() == 0
    incrementer(state)()
    assert is_resident(state)
    assert read() == 1


def test_state_outlives_the_program_and_is_freed_with_its_tensor():
    state = torch.zeros(LARGE)
    ws.compile(lambda state=state: state.add_(1).sum(), device="xla:cpu")()
    gc.collect()
    address = state.data_ptr()
    assert (address in resident._adopted, state.sum()) == (True, 4096)
    del state
    gc.collect()
    assert address not in resident._adopted


def test_two_tensors_can_swap_their_contents():
    a, b = torch.zeros(LARGE), torch.ones(LARGE)

    def swap():
        old = a.clone()
        a.copy_(b), b.copy_(old)
        return old

    old = ws.compile(swap, device="xla:cpu")()
    assert (a.min(), b.max(), old.max()) == (1, 0, 0)


def test_a_copied_argument_or_state_comes_back_in_memory_of_its_own():
    state, x = torch.ones(LARGE), torch.ones(LARGE)
    for result in ws.compile(lambda x: (x.clone(), x * 1, state.clone()), device="xla:cpu")(x):
        assert result.add_(1).max() == 2
    assert (x.max(), state.max()) == (1, 1)


def test_a_large_argument_is_read_afresh_at_an_address_seen_before():
    total, x = (
        ws.compile(lambda x: x.sum(), device="xla:cpu"),
        torch.zeros(LARGE, dtype=torch.int64),
    )
    assert [total(x.fill_(n)).item() for n in (1, 2**40)] == [4096, 2**52]


def test_a_kept_gradient_is_not_overwritten():
    twin = trainer()
    step = ws.compile(twin.step, device="xla:cpu")
    kept = []
    for keep in (lambda g: g, torch.Tensor.detach, torch.Tensor.numpy, lambda g: g[0]):
        step(*batch())
        held = keep(twin.model[0].weight.grad)
        kept.append((held, torch.tensor(held.tolist())))
        del held
    step(*batch())
    for held, snapshot in kept:
        assert torch.equal(torch.as_tensor(held), snapshot)


def test_a_fault_during_the_update_is_reported_and_further_calls_are_refused():
    state = torch.zeros(LARGE)
    step = incrementer(state)
    step()
    bound = step.variants.callers[0].environment.state._bound.executable._buffers
    run = bound._compiled

    def fail_after_running(*arrays):
        bound._compiled = run
        fail_after_running.results = run(*arrays)
        raise RuntimeError("the device is gone")

    bound._compiled = fail_after_running
    for _ in range(2):
        with pytest.raises(ws.errors.StateLostError, match="contents are lost"):
            step()


def test_an_option_that_xla_lacks_is_left_out(monkeypatch):
    monkeypatch.setitem(compiler._TUNED, "xla_cpu_option_of_another_release", True)
    assert ws.compile(lambda x: x + 1, device="xla:cpu")(torch.ones(())) == 2


@pytest.fixture
def accelerator():
    """The path for accelerators, on JAX's own CPU device."""
    import jax

    return ws.Device("xla").using(backend.XlaBackend("xla", jax.devices("cpu")[0]))


def test_an_accelerator_updates_live_host_state(accelerator):
    eager, twin = trainer(), trainer()
    step = ws.compile(twin.step, device=accelerator)
    for x, y in (batch(), batch()):
        assert_close(step(x, y), eager.step(x, y))
    assert_same_state(twin, eager)


def test_an_accelerator_updates_the_arrays_that_a_server_holds(accelerator):
    total, scale = torch.zeros(3), torch.full((3,), 2.0)
    graph = ws.trace(lambda x: total.add_(x * scale).sum(), torch.ones(3)).ir
    state = [np.full(3, 2, np.float32) for _ in range(2)]
    run = accelerator.backend.compile(graph).bind_arrays(state)
    assert [run([np.ones(3, np.float32)], [])[0] for _ in range(2)] == [12, 18]
    assert sorted(x[0] for x in state) == [2, 6]


@pytest.fixture
def loaded_twins(accelerator, tmp_path):
    eager = trainer()
    ws.save(ws.trace(eager.step, *batch()), tmp_path / "step.wstep", targets=[])
    return eager, ws.load(tmp_path / "step.wstep", accelerator)


def test_a_loaded_programs_state_stays_on_the_accelerator(loaded_twins, monkeypatch):
    import jax

    (eager, program), crossed = loaded_twins, []

    def counted(transfer, arrays, *rest):
        crossed.extend(x.shape for x in jax.tree.leaves(arrays))
        return transfer(arrays, *rest)

    def addresses():
        return {x.unsafe_buffer_pointer() for x in program.state.store._held.values()}

    for name in "device_put", "device_get":
        monkeypatch.setattr(jax, name, functools.partial(counted, getattr(jax, name)))
    seen = []
    for x, y in (batch(), batch()):
        with pytest.raises(IndexError):
            program(x, y + 3)
        assert_close(program(x, y), eager.step(x, y))
        seen.append(addresses())
    assert crossed == [(8, 40), (8,), ()] * 2 and seen[0] == seen[1]
    assert_close(list(program.state_dict().values()), list(eager.model.state_dict().values()))


def test_a_fault_on_the_accelerator_loses_a_loaded_programs_state(loaded_twins, monkeypatch):
    def fail(_):
        raise RuntimeError("the device has gone")

    with monkeypatch.context() as patch, pytest.raises(ws.errors.StateLostError):
        patch.setattr("jax.block_until_ready", fail)
        loaded_twins[1](*batch())
    with pytest.raises(ws.errors.StateLostError, match="Load the program again"):
        loaded_twins[1].state_dict()


@pytest.mark.parametrize(("given", "expected"), [(None, "false"), ("true", "true")])
def test_jax_takes_a_gpus_memory_only_as_it_needs_it(given, expected, monkeypatch):
    name, seen = "XLA_PYTHON_CLIENT_PREALLOCATE", []
    monkeypatch.setattr(os, "environ", {} if given is None else {name: given})
    monkeypatch.setattr("jax.devices", lambda _: [seen.append(os.environ[name])])
    backend.create("xla:cuda")
    assert seen == [expected]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc needs it")
def test_programs_share_one_scratch_block_and_small_ones_get_none():
    script = (
        "from wholestep.runtime.backends.xla.scratch import scratch_for\n"
        "held = scratch_for(40 << 20)\n"
        "with held: pass\n"
        "assert scratch_for(35 << 20) is held and scratch_for(1 << 20) is None\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
