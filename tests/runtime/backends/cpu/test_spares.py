"""A compiled module uses its last pass's memory again, but never memory that someone holds."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from support import assert_close, compile_whole
from wholestep.runtime.backends.cpu.internals import can_move_memory

needs_moves = pytest.mark.skipif(not can_move_memory(), reason="this torch cannot move memory")


@pytest.fixture(scope="module")
def models():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    return model, compile_whole(model, "cpu", dynamic={0: {0: "batch"}}), copy.deepcopy(model)


def gradient(module, *batches):
    module.zero_grad()
    sum(module(x).square().mean() for x in batches).backward()
    return next(module.parameters()).grad


@needs_moves
def test_a_freed_gradient_lends_its_memory_to_the_next(models):
    model, compiled, eager = models
    address = gradient(compiled, torch.randn(200, 256)).data_ptr()
    model.zero_grad()
    rivals = [torch.empty(256, 256) for _ in range(20)]
    assert address not in [x.data_ptr() for x in rivals]
    found = gradient(compiled, x := torch.randn(140, 256))
    assert found.data_ptr() == address and found.untyped_storage().nbytes() == found.nbytes
    assert_close(found, gradient(eager, x))


HOLDERS = {
    "tensor": (lambda x: x, lambda x: x),
    "view": (lambda x: x[:], lambda x: x),
    "array": (lambda x: x.numpy(), torch.from_numpy),
    "capsule": (torch.to_dlpack, torch.from_dlpack),
    "storage": (lambda x: x.untyped_storage(), lambda x: torch.empty(0).set_(x).view(-1, 256)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_the_user_holds_keeps_its_contents(models, holder):
    (_, compiled, eager), (hold, read) = models, HOLDERS[holder]
    x = torch.randn(200, 256)
    held = [hold(gradient(compiled, x)), hold(compiled(x).detach())]
    for _ in range(2):
        gradient(compiled, torch.randn(200, 256))
    assert_close([*map(read, held)], [gradient(eager, x), eager(x).detach()])


@pytest.mark.parametrize("change", ["share_memory_", "numpy", "free"])
def test_the_next_gradient_has_an_ordinary_storage_whatever_became_of_the_last(models, change):
    _, compiled, eager = models
    last = gradient(compiled, x := torch.randn(200, 256))
    last.untyped_storage().resize_(0) if change == "free" else getattr(last, change)()
    del last
    found = gradient(compiled, x)
    assert found.untyped_storage().resizable() and not found.is_shared()
    assert_close(found, gradient(eager, x))


def test_two_forward_passes_keep_their_own_activations(models):
    _, compiled, eager = models
    for sizes in [(200, 200), (200, 150, 200)]:
        batches = [torch.randn(n, 256) for n in sizes]
        assert_close(gradient(compiled, *batches), gradient(eager, *batches))


@needs_moves
def test_only_the_latest_pass_is_kept(models):
    compiled = models[1]
    storage = weakref.ref(compiled(torch.randn(200, 256)).untyped_storage())
    gc.collect()
    assert storage() is not None
    compile_whole(nn.Linear(256, 128), "cpu")(torch.randn(300, 256))
    assert storage() is None
