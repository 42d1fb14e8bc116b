"""Models under fully_shard, whose layers are compiled one by one."""

import gc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from ranks import assert_like_eager, own, scenario
from support import compile_whole


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(width), nn.Linear(width, width + 1)
        self.outer = nn.Linear(width + 1, width)

    def forward(self, x):
        return x + self.outer(self.inner(self.norm(x)).tanh())


class Recomputing(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def sharded(width=8, depth=3, container=nn.Sequential, **settings):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = container(*(Block(width) for _ in range(depth)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(*parts):
        for number, x in enumerate(parts):
            model.set_requires_gradient_sync(number == len(parts) - 1)
            (loss := model(x).float().square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, optimizer, step


def training(parts=1, **settings):
    def story(wrap):
        model, _, step = sharded(**settings)
        step = wrap(step)
        for call in range(3):
            loss = step(*(own(64, 8, seed=10 * call + x) for x in range(parts)))
            yield loss, [x.full_tensor() for x in model.parameters()]

    return story


@scenario
def fully_shard_trains():
    report = assert_like_eager(training(), split="fully_shard")
    assert report.compiled_share > 0.9 and report.pieces == 3


@scenario
def settings_of_fully_shard():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    for settings in ({"parts": 2}, {"reshard_after_forward": False}, {"container": Recomputing}):
        report = assert_like_eager(training(**settings), "tch", split="fully_shard")
        assert report.compiled_share > 0.9
    halved = training(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_like_eager(halved, "tch", split="fully_shard", atol=2e-2, rtol=0)


@scenario
def a_sharded_model_by_itself():
    def story(wrap):
        model = sharded()[0]
        forward = wrap(model)
        with torch.no_grad():
            for call in range(3):
                yield forward(own(64, 8, seed=call))

    assert assert_like_eager(story, "tch", split="fully_shard").compiled_share > 0.9
    with pytest.raises(ws.errors.CaptureError, match="fully_shard"), torch.no_grad():
        compile_whole(sharded()[0])(own(5, 8))


def tensor_bytes():
    gc.collect()
    plain = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    storages = (x.untyped_storage() for x in plain if not x.is_meta)
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())


@scenario
def each_process_holds_only_its_share():
    before = tensor_bytes()
    model, _, step = sharded(width=128, depth=4)
    step = ws.compile(step)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not one graph")
        for call in range(3):
            step(own(2, 128, seed=call))
    whole = 2 * sum(x.numel() * x.element_size() for x in model.parameters())  # With momentum.
    share = (tensor_bytes() - before) / whole * dist.get_world_size()
    assert 0.95 < share < 1.1 and ws.explain(step).pieces == 4, share
