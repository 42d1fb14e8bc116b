"""Steps over DistributedDataParallel."""

import contextlib
import datetime
import os
import signal
import tempfile
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from ranks import assert_like_eager, own, quick, scenario
from support import assert_close, compile_whole, state_of


def network():
    return nn.Sequential(
        nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 3)
    )


def plain_network():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))


def batch(call, size=6):
    return own(size, 8, seed=call), own(size, 3, seed=call + 100).argmax(1)


def trainer(make_model=network, prepare=None, **settings):
    model = DDP(make_model(), **{"bucket_cap_mb": 1e-4, **settings})
    if prepare is not None:
        prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


def training(*args, calls=4, size=lambda call: 6, **settings):
    def story(wrap):
        model, optimizer, step = trainer(*args, **settings)
        step = wrap(step)
        for call in range(calls):
            yield step(*batch(call, size(call))), model, optimizer

    return story


def assert_buckets_overlap(report):
    steps = [x.ops for x in report.profiles[0].executable.launches]
    calls = [i for i, ops in enumerate(steps) if "foreign" in ops]
    # The first two are the start of the forward pass, and the broadcast of the buffers.
    assert any("dot" in ops for ops in steps[calls[2] : calls[-1]]), steps


@quick
def a_step_is_whole_and_buckets_overlap_the_backward_pass():
    report = assert_like_eager(training(), captures=1)
    assert_buckets_overlap(report)
    assert not report.fallbacks
    if dist.get_rank() == 0:  # Explaining sends nothing, so one rank can do it alone.
        assert str(report) and report.time_by_line


@scenario
def ddp_on_other_devices():
    for device in ("flex", "tch", "triton:interpret"):
        report = assert_like_eager(training(calls=3), device, captures=1)
    assert_buckets_overlap(report)  # Triton's plans put off the kernels that can share a launch.


@scenario
def settings_of_ddp():
    for settings in (
        {"bucket_cap_mb": None},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"prepare": lambda x: x.register_comm_hook(None, default_hooks.allreduce_hook)},
    ):
        assert_like_eager(training(**settings), "tch", captures=1)
    halved = training(
        prepare=lambda x: x.register_comm_hook(None, default_hooks.fp16_compress_hook)
    )
    assert_like_eager(halved, "tch", captures=1, atol=2e-3, rtol=0)
    assert_like_eager(training(static_graph=True), "tch", split="")


@scenario
def channels_last_and_tied_and_frozen_weights():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.tied = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)
            self.wide, self.narrow = nn.Conv2d(2, 4, 2), nn.Conv2d(4, 3, 1)
            self.to(memory_format=torch.channels_last)

        def forward(self, x):
            x = self.tied(self.tied(self.frozen(x)).tanh())
            return self.narrow(self.wide(x.view(-1, 2, 2, 2))).flatten(1)

    assert_like_eager(training(Model), captures=1)


@scenario
def checkpointed_layers():
    class Model(nn.Module):
        def __init__(self, is_reentrant):
            super().__init__()
            self.first, self.rest, self.is_reentrant = (
                nn.Linear(8, 8),
                plain_network(),
                is_reentrant,
            )

        def forward(self, x):
            return checkpoint(self.rest, self.first(x), use_reentrant=self.is_reentrant)

    for is_reentrant in (False, True):
        assert_like_eager(training(lambda x=is_reentrant: Model(x)), "tch", captures=1)


def accumulation(is_inside, **settings):
    def story(wrap):
        model, optimizer, _ = trainer(**settings)

        def micro_step(x, y):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss.detach()

        def step(first, second):
            with model.no_sync():
                micro_step(*first)
            loss = micro_step(*second)
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss)
            return loss

        step, micro_step = (wrap(step), micro_step) if is_inside else (step, wrap(micro_step))
        for call in range(3):
            yield step(batch(call), batch(call + 10)), model, optimizer

    return story


@quick
def no_sync_inside_the_step():
    assert_like_eager(accumulation(True), "tch", captures=1)


@scenario
def no_sync_around_the_step():
    assert_like_eager(accumulation(False))
    searching = {"find_unused_parameters": True, "bucket_cap_mb": 5e-4}
    for settings in (searching, {"gradient_as_bucket_view": True}):
        for is_inside in (False, True):
            assert_like_eager(accumulation(is_inside, **settings), "tch")


@quick
def ranks_capture_at_different_calls():
    sizes = training(calls=5, size=lambda call: 6 + (call > dist.get_rank()) + 2 * (call > 3))
    assert_like_eager(sizes, "tch")


@scenario
def one_piece_of_code_serves_every_batch_size():
    report = assert_like_eager(training(plain_network, calls=8, size=lambda call: 18 + call))
    assert report.compilations <= 2


@scenario
def one_rank_runs_in_pieces():
    def story(wrap):
        model, optimizer, step = trainer()

        @wrap
        def logged(x, y, logs):
            loss = step(x, y)
            if logs:
                x.nonzero()
            return loss

        for call in range(5):
            yield logged(*batch(call), call in (0, 2) and dist.get_rank() == 0), model, optimizer

    assert_like_eager(story, split="")


@scenario
def eager_steps_and_evaluation_in_between():
    def story(wrap):
        model, optimizer, eager = trainer()
        step, evaluate = wrap(eager), wrap(torch.no_grad()(lambda x: model(x)))
        model(batch(0)[0])  # It leaves the reducer waiting for a backward pass.
        for call in range(5):
            yield (eager if call == 2 else step)(*batch(call)), model, optimizer
            if call % 2:
                model.eval()
                yield evaluate(batch(9)[0]), evaluate(batch(10)[0]), model
                model.train()

    assert_like_eager(story, "tch")


@scenario
def two_models_and_collectives_in_the_backward_pass():
    def story(wrap):
        first = DDP(nn.Linear(8, 8), bucket_cap_mb=1e-4)
        second = DDP(network(), bucket_cap_mb=1e-4)

        def summed(grad):
            dist.all_reduce(total := grad.clone())
            return total

        @wrap
        def step(x, y):
            hidden = first(x)
            hidden.register_hook(summed)
            F.cross_entropy(second(hidden), y).backward()

        for call in range(3):
            step(*batch(call))
            yield first, second

    assert_like_eager(story, "tch", atol=1e-5, rtol=1e-4)


@scenario
def a_bad_label_on_every_rank_changes_nothing():
    model, _, step = trainer()
    step, (x, y) = compile_whole(step), batch(0)
    step(x, y)
    before = [x.detach().clone() for x in (*model.parameters(), *model.buffers())]
    with pytest.raises(IndexError, match="collectives before this line have run"):
        step(x, y + 3)
    assert all(map(torch.equal, before, (*model.parameters(), *model.buffers())))
    assert step(x, y).isfinite()


def scaled_steps(wrap, model, optimizer, bad_call):
    """Four steps under a GradScaler, in one of which rank 0 has a NaN."""
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()

    for call in range(4):
        x, y = batch(call)
        step(x * (torch.nan if (call, dist.get_rank()) == (bad_call, 0) else 1), y)
        yield [*model.parameters()], scaler.get_scale()


@scenario
def grad_scaler_skips_on_every_rank():
    def story(wrap):
        model, optimizer, _ = trainer(plain_network)
        yield from scaled_steps(wrap, model, optimizer, bad_call=2)

    assert_like_eager(story, "tch")


@scenario
def grad_scaler_skips_a_first_step_that_only_python_can():
    def story(wrap):
        model = DDP(plain_network())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5)
        yield from scaled_steps(wrap, model, optimizer, bad_call=0)

    assert not assert_like_eager(story, "tch", split="").splits


@scenario
def an_optimizer_that_broadcasts():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def story(wrap):
        model = DDP(plain_network())
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
        )

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        for call in range(4):
            step(*batch(call))
            yield model

    assert_like_eager(story, "tch")


@scenario
def what_runs_in_pieces():
    class Sometimes(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.extra = plain_network(), nn.Linear(3, 3)

        def forward(self, x):
            return self.extra(self.used(x)) if dist.get_rank() == 0 else self.used(x)

    def halve(_, bucket):
        work = dist.all_reduce(bucket.buffer().div_(4), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    hooked = training(prepare=lambda x: x.register_comm_hook(None, halve))
    assert_like_eager(hooked, "tch", split="communication hook halve")
    unused = training(Sometimes, find_unused_parameters=True)
    assert_like_eager(unused, "tch", split="get no gradient" if dist.get_rank() else None)

    def uneven(wrap):
        model, _, step = trainer()
        step = wrap(step)
        with model.join():
            for call in range(2 + dist.get_rank()):
                step(*batch(call))
        yield model.state_dict()

    assert_like_eager(uneven, "tch", split="join()")

    def only_the_model(wrap):
        model = DDP(network())
        forward = wrap(model)
        for call in range(4):
            with model.no_sync() if call == 1 else contextlib.nullcontext():
                forward(batch(call)[0]).square().sum().backward()
            yield model

    assert_like_eager(only_the_model, "tch", split="backward pass", atol=1e-4, rtol=1e-4)


@scenario
def gradients_left_in_the_buckets():
    def story(wrap):
        model = DDP(plain_network(), gradient_as_bucket_view=True)

        def eager(x):
            before = model.module[0].weight.grad
            before = 0 if before is None else before.clone()
            model(x).square().sum().backward()
            return model.module[0].weight.grad - before

        step = wrap(eager)
        for call in range(5):
            yield (eager if call == 2 else step)(batch(call)[0]), model

    assert_like_eager(story, split="left in DDP's buckets", atol=1e-4, rtol=1e-4)


@scenario
def code_comes_from_the_disk_cache():
    model, _, step = trainer()
    step(*batch(0))  # An optimizer with no state would give the first capture another graph.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WHOLESTEP_CACHE_DIR", folder)
        patch.setenv("WHOLESTEP_CACHE_MB", "50")
        first, second = compile_whole(step), compile_whole(step)
        for call, compiled in enumerate((first, second, first, second)):
            compiled(*batch(call))
    assert [ws.explain(x).compilations for x in (first, second)] == [1, 0]
    weights = [torch.empty(32, 8) for _ in range(dist.get_world_size())]
    dist.all_gather(weights, model.module[0].weight.detach())
    assert all(x.equal(weights[0]) for x in weights)


@scenario
def a_traced_graph():
    (model, _, step), (twin, _, eager) = (torch.manual_seed(0) and trainer() for _ in range(2))
    graph = ws.compile(ws.trace(step, *batch(0)))
    for call in range(3):
        torch.testing.assert_close(graph(*batch(call)), eager(*batch(call)))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def lose_the_last_rank(how):
    """In the middle of a step. The others raise, with their state whole."""
    model, optimizer, step = trainer()
    is_victim = dist.get_rank() == dist.get_world_size() - 1
    step = compile_whole(step)
    for call in range(3):
        step(*batch(call))
    twin = SimpleNamespace(model=model, optimizer=optimizer)
    before = state_of(twin)
    dist.barrier()
    if how == signal.SIGSTOP:  # A killed process closes its sockets, and a frozen one does not.
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=5))
    if is_victim:  # It still makes the step's first collective, the broadcast of the buffers.
        model(batch(0)[0])
        os.kill(os.getpid(), how)
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"It was raised by distributed\."):
        step(*batch(3))
    print(f"rank {dist.get_rank()} raised {time.monotonic() - start:.2f} s after {how.name}")
    assert_close(state_of(twin), before, atol=0, rtol=0)
