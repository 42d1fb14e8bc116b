"""`shard=` on four virtual CPU devices."""

import collections
import copy
import gc
import pickle
import re

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from sharding_support import normalized_trainer
from support import assert_close, assert_same_state, batch, state_of, trainer
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.types import FLOAT32
from wholestep.runtime.sharding import cluster
from wholestep.runtime.sharding.layout import choose_layouts


def bytes_by_device():
    gc.collect()
    held = collections.Counter()
    for array in jax.live_arrays():
        shape = array.sharding.shard_shape(array.shape)
        for device in array.sharding.device_set:
            held[device] += torch.Size(shape).numel() * array.dtype.itemsize
    return held


def listing(compiled):
    return compiled.variants.callers[0].executable.inner.listing()


@pytest.mark.parametrize(("shard", "size"), [("data", 8), ("fsdp", 7)])
def test_training_equals_eager_with_edits_between_the_steps(shard, size):
    ours, eager = normalized_trainer(), normalized_trainer()
    step = ws.compile(ours.step, shard=shard)
    view = ours.model[0].weight.detach().numpy()
    start = copy.deepcopy(ours.model.state_dict())
    edits = [
        lambda twin: None,
        lambda twin: twin.model[0].weight.data[-1].zero_(),  # No version counter moves.
        lambda twin: twin.optimizer.param_groups[0].update(lr=0.3),
        lambda twin: twin.model.load_state_dict(start),
        lambda twin: twin.step(torch.eye(4, 40), torch.zeros(4, dtype=torch.int64)),
        lambda twin: None,
    ]
    for edit in edits:
        edit(ours), edit(eager)
        x, y = batch(size)
        assert_close(step(x, y), eager.step(x, y))
        assert_same_state(ours, eager)
    assert_close(torch.from_numpy(view), eager.model[0].weight.detach())
    report = ws.explain(step)
    assert (report.devices, report.compilations) == (4, 1)
    # Each device sees two samples, and never all.
    assert "f32[2,30]" in listing(step) and f"f32[{size},30]" not in listing(step)

    before = state_of(ours)
    with pytest.raises(IndexError):
        step(x, y + 3)
    assert_close(state_of(ours), before, atol=0, rtol=0)


def test_data_sends_all_gradients_at_once_and_copies_no_state():
    ours, eager = trainer(), trainer()
    step = ws.compile(ours.step, shard="data")
    for x, y in (batch(8), batch(8)):
        assert_close(step(x, y), eager.step(x, y))
    assert_same_state(ours, eager)
    sent = [line for line in listing(step).splitlines() if " all-reduce(" in line]
    assert sent and not any("f32[64,40]" in line or "f32[3,64]" in line for line in sent)
    assert not re.search(r"f32\[64,40\]\S* copy\(", listing(step))


def test_a_weight_that_is_used_at_every_time_step_is_sent_once():
    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.RNNCell(8, 16), nn.Linear(16, 3)

        def forward(self, x, hidden=None):
            for part in x.chunk(5, 1):
                hidden = self.cell(part, hidden)
            return self.head(hidden)

    ours, eager = (trainer(make_model=Unrolled) for _ in range(2))
    step, (x, y) = ws.compile(ours.step, shard="data"), batch(8)
    assert_close(step(x, y), eager.step(x, y))
    assert_close(state_of(ours)["grads"], state_of(eager)["grads"])
    sizes = re.findall(r"f32\[(\d+)\]\S* all-reduce\(", listing(step))
    assert 400 < max(map(int, sizes)) < 1.1 * sum(p.numel() for p in ours.model.parameters())


def test_a_step_with_collectives_of_its_own_is_refused(one_rank):
    step = ws.compile(lambda x: torch.distributed.all_reduce(x), shard="data")
    with pytest.raises(ws.errors.DeviceError, match="makes a collective of its own"):
        step(torch.ones(4))


def test_fsdp_leaves_a_quarter_of_the_state_on_each_device_and_resumes_on_one():
    before = bytes_by_device()
    ours, resumed, eager = trainer(), trainer(), trainer()
    step = ws.compile(ours.step, device="xla", shard="fsdp")
    for x, y in (batch(8), batch(8), batch(2)):  # Two programs, which share what the devices hold.
        assert_close(step(x, y), eager.step(x, y))
    moments = [x for state in ours.optimizer.state.values() for x in state.values()]
    total = sum(x.nbytes for x in [*ours.model.parameters(), *moments])
    shares = [nbytes / total for nbytes in (bytes_by_device() - before).values()]
    assert len(shares) == 4 and all(0.25 <= share <= 0.26 for share in shares), shares

    resumed.model.load_state_dict(ours.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(ours.optimizer.state_dict()))
    x, y = batch()
    assert_close(ws.compile(resumed.step, device="ndarray")(x, y), eager.step(x, y))
    assert_same_state(resumed, eager)
    del step
    assert bytes_by_device() == before


@pytest.mark.parametrize("shard", ["data", "fsdp"])
@pytest.mark.parametrize("name", [None, "cpu", "flex"])
def test_the_usual_devices_shard_and_say_that_xla_runs_them(name, shard):
    weight, x = torch.randn(8, 5), torch.randn(6, 5)
    step = ws.compile(lambda x: weight.add_(x.mean(0)).sum(), device=name, shard=shard)
    expected = weight + x.mean(0)
    assert_close((step(x), weight), (expected.sum(), expected))
    report = str(ws.explain(step))
    assert f"device: {name or 'flex'} x 4" in report
    assert "XLA runs this graph, since it is sharded" in report
    assert ("and the state" in report) == (shard == "fsdp")


def test_one_device_alone_gets_a_warning(monkeypatch):
    first = jax.devices("cpu")[:1]
    monkeypatch.setattr(jax, "devices", lambda platform: first)
    monkeypatch.setattr(cluster, "cluster_for", cluster.cluster_for.__wrapped__)
    with pytest.warns(ws.errors.WholestepWarning, match="has found one cpu device"):
        step = ws.compile(ws.trace(torch.sin, torch.ones(3)), "cpu", shard="data")
    assert ws.explain(step).devices == 1


def test_a_check_that_fails_on_the_devices_changes_nothing():
    table, total = torch.randn(8, 5), torch.zeros(8, 5)

    def look_up(x):
        total.add_(table[(x @ x.T).sum(1).long()])

    step = ws.compile(look_up, device="cpu", shard="fsdp")
    x = torch.eye(8)
    step(x)
    x[-1] *= 3
    with pytest.raises(IndexError):
        step(x)
    assert_close(total, table[1].expand(8, 5))
    step(torch.eye(8))
    assert_close(total, 2 * table[1].expand(8, 5))


def test_a_module_keeps_its_batch_split_through_a_convolution():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Conv2d(3, 5, 3)).requires_grad_(False)
    compiled = pickle.loads(pickle.dumps(ws.compile(model, device="xla:cpu", shard="data")))
    x = torch.randn(8, 2, 6, 6)
    assert_close(compiled(x), model(x))
    assert not re.search("all-gather|all-to-all", listing(compiled._wholestep_call))


def test_a_module_under_eager_autograd_with_a_batch_that_does_not_divide():
    model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 3))
    eager, tokens = copy.deepcopy(model), torch.randint(11, (7, 2))
    for module in (ws.compile(model, device="cpu", shard="fsdp"), eager):
        module(tokens).square().sum().backward()
    assert_close(*([x.grad for x in module.parameters()] for module in (model, eager)))


def test_two_windows_over_the_batch_keep_their_own_fills():
    def function(x):
        return x.cumprod(0), x.cummax(0)[0], *(F.pad(x, (0, 0, 3, 1), value=n) for n in (1, 2))

    x = -torch.rand(8, 2)
    assert_close(ws.compile(function, device="cpu", shard="data")(x), function(x))


def test_a_graph_draws_and_writes_as_on_one_device():
    def noisy(x, counts, scale):
        counts += 2**40
        return F.dropout(x, 0.5) * scale, x.to(torch.bfloat16), x[:0]

    def outcome(**settings):
        torch.manual_seed(0)
        x, counts, scale = torch.randn(6, 9).T, torch.arange(9), torch.tensor(2.0).double()
        return ws.compile(ws.trace(noisy, x, counts, scale), **settings)(x, counts, scale), counts

    assert_close(outcome(device="cpu", shard="data"), outcome(device="ndarray"))


@pytest.mark.filterwarnings("ignore::wholestep.errors.WholestepWarning")
def test_flex_shards_around_an_op_with_no_lowering():
    @torch.library.custom_op("sharding_tests::flipped", mutates_args=())
    def flipped(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    flipped.register_fake(torch.empty_like)

    def function(x):
        return flipped(x.sin()) * x

    step, x = ws.compile(function, device="flex", shard="data"), torch.randn(8, 3)
    assert_close(step(x), function(x))
    assert (ws.explain(step).devices, len(ws.explain(step).fallbacks)) == (4, 1)
    with pytest.raises(ws.errors.UnsupportedOpError):
        ws.compile(function, device="cpu", shard="data")(x)


@pytest.mark.filterwarnings("ignore::wholestep.errors.WholestepWarning")
def test_split_state_is_written_only_after_an_op_with_no_lowering_has_returned():
    @torch.library.custom_op("sharding_tests::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        if x.min() < 0:
            raise ValueError("it is negative")
        return x.sqrt()

    positive.register_fake(torch.empty_like)
    weight, x = torch.ones(8, 8), torch.rand(8, 8)

    def function(x):
        product = x @ weight
        weight.mul_(2)
        return torch.cond(x.sum() != 0, positive, torch.neg, (positive(product),)) + weight

    step = ws.compile(function, device="flex", shard="fsdp")
    assert_close(step(x), (x @ torch.ones(8, 8)) ** 0.25 + 2)
    with pytest.raises(ValueError, match="it is negative"):
        step(-x)
    assert_close(weight, torch.full((8, 8), 2.0))


def test_awkward_shapes_are_split_with_little_padding():
    shapes = [(50257, 768), (1001, 1001), (3, 70001), (768,), ()]
    state = [ops.placeholder(FLOAT32, shape) for shape in shapes]
    graph = Graph([Input(x, Role.STATE, "x") for x in state], [])
    assert [x[1:] for x in choose_layouts(graph, 4, split_state=True).values()] == [
        (1, (50257, 768)),
        (0, (1004, 1001)),
        (None, (3, 70001)),  # These three are under a hundredth of the state.
        (None, (768,)),
        (None, ()),
    ]


@pytest.mark.parametrize("name", ["ndarray", "tch", "triton:interpret"])
def test_a_device_that_cannot_shard_says_so(name, monkeypatch):
    opening = re.escape(f"Distributed operations are not supported for device Device('{name}')")
    with pytest.raises(ws.errors.DeviceError, match=f"^{opening}"):
        ws.compile(torch.sin, device=name, shard="data")
    monkeypatch.setenv("BURN_DEVICE", name)
    with pytest.raises(ws.errors.DeviceError, match=f"^{opening}"):
        ws.compile(shard="fsdp")


@pytest.mark.parametrize("shard", ["tensor", True, ["data"]])
def test_an_unknown_strategy_is_refused(shard):
    with pytest.raises(ws.errors.WholestepError, match=r"shard is .* Give 'data'"):
        ws.compile(torch.sin, shard=shard)


def test_half_of_torchruns_environment_is_refused(monkeypatch):
    from wholestep.runtime.sharding.launch import join_processes

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ws.errors.DeviceError, match="RANK='', WORLD_SIZE='2'"):
        join_processes()
