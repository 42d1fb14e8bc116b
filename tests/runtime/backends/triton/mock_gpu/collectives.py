"""Collectives and DistributedDataParallel on the mock GPU, over torch's fake process group."""

import pytest
import torch
import torch.distributed as dist
from mock_gpu.costs import regression, state_on_host, to, warmed
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.distributed.fake_pg import FakeStore

import wholestep as ws
from support import assert_close, batch, compile_whole, small_model, trainer
from wholestep.runtime.distributed.collectives import Collective

pytestmark = pytest.mark.filterwarnings("error::wholestep.errors.WholestepWarning")


@pytest.fixture
def sent(gpu, monkeypatch):
    """The group has one rank, which changes nothing and never waits. Gives each step's name."""
    names, communicate = [], Collective._communicate

    def noting(self, *arguments):
        assert not torch.cuda.is_current_stream_capturing()
        names.append(self._node.attrs["target"].removeprefix("distributed."))
        communicate(self, *arguments)

    monkeypatch.setattr(Collective, "_communicate", noting)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield names
    dist.destroy_process_group()


def chain(x):
    for _ in range(3):
        x = (x @ x).tanh()
    return x


def test_every_replay_sends_in_order_and_the_host_never_waits(gpu, sent):
    def step(x):
        work = dist.all_reduce(first := chain(x), async_op=True)
        dist.broadcast(second := chain(x.cos() / 8), 0)
        work.wait()
        return chain(first + second)

    compiled, inputs = compile_whole(step), torch.randn(5, 16, 16) / 4
    on_gpu = to("cuda", [*inputs])
    warmed(gpu, compiled, on_gpu[0])
    found = [*map(compiled, on_gpu)]
    assert (gpu.waits, gpu.count("replay")) == ([], 5 * 3)
    assert sent == ["allreduce", "broadcast", "broadcast.wait", "allreduce.wait"] * 7
    assert_close(to("cpu", found), [*map(step, inputs)])


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_bad_index_stops_the_collectives_after_it(gpu, sent, position, has_state):
    total = torch.zeros(16, 16).cuda()

    def step(x, rows):
        for number in range(3):
            x = chain(x[rows] if number == position else x)
            if number < 2:
                dist.all_reduce(x)
        return total.add_(x) if has_state else x

    compiled, x, rows = compile_whole(step), torch.randn(16, 16) / 4, torch.arange(16)
    bad, good = to("cuda", [(x, rows + 1), (x, rows)])
    for calls in range(3):  # Launched, recorded and replayed.
        sent.clear()
        with pytest.raises(IndexError) as caught:
            compiled(*bad)
        assert sent == ["allreduce", "allreduce.wait"] * position
        assert caught.value.follows_sending == (position > 0)
        assert_close(total.cpu(), chain(chain(chain(x))) * calls * has_state)
        gpu.settle()
        compiled(*good)
        assert len(gpu.waits) == 1


def test_a_call_that_takes_another_branch_has_sent_nothing(gpu, sent):
    def step(x):
        dist.all_reduce(y := chain(x))
        return y + 1 if x[0, 0] > 0 else y - 1

    x = torch.rand(16, 16) / 4
    compiled = ws.compile(step)
    for sign in (1, 1, 1, -1, 1, -1):
        assert_close(compiled((x * sign).cuda()).cpu(), step(x * sign))
    assert sent == ["allreduce", "allreduce.wait"] * 6


class Alone(dist.ProcessGroup):
    """DDP's reducer needs a result in its future, which the fake group leaves out."""

    def allreduce(self, tensors, _):
        (future := torch.futures.Future()).set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(future)

    broadcast = allreduce

    def getBackendName(self):
        return "alone"


def normalized():
    return nn.Sequential(nn.Linear(40, 40, bias=False), nn.BatchNorm1d(40), *small_model())


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("make", [small_model, normalized])
def test_a_step_over_ddp_waits_only_for_its_labels(gpu, sent, make, has_labels):
    eager = trainer(torch.optim.AdamW, make)
    settings = {"process_group": Alone(0, 1), "init_sync": False, "bucket_cap_mb": 1e-4}
    ours = trainer(torch.optim.AdamW, lambda: DDP(make().cuda(), **settings))
    expected, step = (x.step if has_labels else regression(x) for x in (eager, ours))
    step = compile_whole(step)
    for _ in range(13):  # DDP waits for its own timers in the first ten.
        given = batch()[: 1 + has_labels]
        on_gpu = to("cuda", given)
        gpu.settle()
        sent.clear()
        loss = step(*on_gpu)
        waits, replays = list(gpu.waits), gpu.count("replay")
        assert_close(loss.detach().cpu(), expected(*given).detach())
    # After the broadcast of the buffers, the labels are for the next collective to look at.
    assert [kind for kind, _ in waits] == ["stream" if make is normalized else "event"] * has_labels
    assert replays and sent[-2:] == ["ddp.feed", "ddp.finish"]
    ours.model = ours.model.module
    assert_close(state_on_host(ours), state_on_host(eager), atol=1e-4, rtol=1e-4)
