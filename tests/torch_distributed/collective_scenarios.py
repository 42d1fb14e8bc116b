"""Collectives that a step makes by itself."""

import contextlib
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import wholestep as ws
from ranks import assert_like_eager, own, quick, scenario
from support import assert_close, compile_whole
from wholestep.pieces import race


def calls_of(step, count=3):
    def story(wrap):
        compiled = wrap(step)
        for seed in range(count):
            x = own(dist.get_world_size() * 2, 3, seed=seed)
            yield compiled(x), x

    return story


def every_collective(x):
    rank, size = dist.get_rank(), dist.get_world_size()
    total, largest, first, at_root = x * 2, x.t() + 1, x.exp(), x.clone()
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.all_reduce(x[0])
    dist.broadcast(first, src=size - 1)
    dist.barrier()
    dist.reduce(at_root, dst=0)
    listed, joined = [torch.empty_like(x) for _ in range(size)], x.new_empty(size * len(x), 3)
    dist.all_gather(listed, total * x)
    dist.all_gather_into_tensor(joined, x.sin())
    part, other_part, exchanged = x.new_empty(2, 3), x.new_empty(2, 3), torch.empty_like(x)
    dist.reduce_scatter_tensor(part, x.cos())
    dist.reduce_scatter(other_part, list(x.chunk(size)))
    dist.all_to_all_single(exchanged, x)
    gathered = [torch.empty_like(part) for _ in range(size)] if rank == 0 else None
    dist.gather(part, gathered, dst=0)
    scattered = torch.empty_like(part)
    dist.scatter(scattered, gathered and gathered[::-1], src=0)
    count = (x > 0).sum()
    dist.all_reduce(count)
    kept = at_root if rank == 0 else x
    return [total, largest, first, kept, listed, joined, other_part, exchanged, scattered, count]


@quick
def each_collective():
    report = assert_like_eager(calls_of(every_collective), captures=1)
    assert not report.fallbacks


@scenario
def each_collective_on_other_devices():
    for device in ("flex", "tch", "triton:interpret"):
        assert not assert_like_eager(calls_of(every_collective, 2), device, captures=1).fallbacks


def overlapped(x):
    rank, size = dist.get_rank(), dist.get_world_size()
    halves, incoming = x * 3, torch.empty_like(x)
    works = [
        dist.all_reduce(halves[:1], async_op=True),
        dist.irecv(incoming, (rank - 1) % size),
        dist.isend(x + 1, (rank + 1) % size),
    ]
    meanwhile = (halves[1:] @ x.t()).tanh()
    for work in reversed(works):
        work.wait()
    return halves, incoming, meanwhile, works[0].is_completed()


@quick
def work_handles():
    report = assert_like_eager(calls_of(overlapped), captures=1)
    steps = [x.ops for x in report.profiles[0].executable.launches]
    calls = [i for i, ops in enumerate(steps) if "foreign" in ops]
    product = next(i for i, ops in enumerate(steps) if "dot" in ops)
    assert calls[2] < product < calls[3], steps


@scenario
def functional_collectives():
    def step(x):
        group = dist.group.WORLD
        total = functional.all_reduce(x * 2, "sum", group)
        joined = functional.all_gather_tensor(x, 1, group)
        part = functional.reduce_scatter_tensor(x, "sum", 0, group)
        unused = functional.broadcast(x, 0, group)
        return total + 1, functional.wait_tensor(joined) * 1, part.sum(), len(unused)

    assert_like_eager(calls_of(step), captures=1)


@scenario
def gradients_through_collectives():
    from torch.distributed.nn.functional import all_reduce

    def story(wrap):
        layer = nn.Linear(3, 3)

        @wrap
        def step(x):
            layer.zero_grad()
            hidden = all_reduce(layer(x)).tanh()
            (hidden * x).sum().backward()

        for seed in range(2):
            step(own(4, 3, seed=seed))
            yield layer

    assert_like_eager(story, captures=1)


@scenario
def subgroups():
    groups = [dist.new_group([x]) for x in range(dist.get_world_size())]
    groups.append(dist.new_group([0, 1]))

    def story(wrap):
        chosen = {}

        @wrap
        def step(x):
            dist.all_reduce(x, group=chosen["group"])
            return x + 1

        for group in (groups[dist.get_rank()], groups[-1], dist.group.WORLD):
            chosen["group"] = group
            yield step(own(3))

    assert_like_eager(story, captures=3)


@quick
def ranks_take_different_branches():
    """Before, between and after the collectives, and at other calls on each rank."""

    def step(x, signs):
        y = x * 2 if signs[0] > 0 else x - 1
        dist.all_reduce(y)
        z = y.sin() if signs[1] > 0 else y.cos()
        dist.all_reduce(z)
        return z + 1 if signs[2] > 0 else z

    def story(wrap):
        compiled = wrap(step)
        patterns = [[1, 1, 1], [1, -1, 1], [1, 1, -1], [-1, 1, 1], [1, 1, 1], [1, -1, 1]]
        for call in range(5):
            signs = patterns[(call + dist.get_rank()) % len(patterns)]
            yield compiled(own(3, seed=call), torch.tensor(signs))

    assert_like_eager(story, "tch")


@scenario
def a_branch_on_what_was_received_runs_in_python():
    def step(x):
        total = x.sum()
        dist.all_reduce(total)
        return x + 1 if total > 0 else x - 1

    assert_like_eager(calls_of(step, 4), split="comes from a collective")


@quick
def a_check_fails_on_one_rank():
    """Eager sends what precedes the failing line. The rank then makes up for the rest."""

    def story(wrap):
        seen = torch.zeros(3)

        @wrap
        def step(x, index):
            dist.all_reduce(x)
            picked = x[index] + 1
            dist.all_reduce(picked)
            seen.add_(picked)

        for call in range(4):
            is_bad = dist.get_rank() == call % 2 and call != 2
            index = torch.tensor([0, 1, 7 if is_bad else 2])
            try:
                step(own(3, seed=call), index)
            except IndexError:
                assert is_bad
                dist.all_reduce(torch.zeros(3))
            yield seen

    assert_like_eager(story, captures=1)


@scenario
def a_check_that_the_step_catches():
    def step(x, index):
        try:
            picked = x[index]
        except IndexError:
            picked = x[:1] * 0
        dist.all_reduce(picked)
        return picked

    def story(wrap):
        compiled = wrap(step)
        for call in range(4):
            yield compiled(own(3), torch.tensor([9 if call == 1 + dist.get_rank() % 2 else 1]))

    assert_like_eager(story, split="")


def indexed_after_sending(guard, is_received=False, is_piece=False):
    class Picker(nn.Module):
        def forward(self, x, index):
            dist.all_reduce(y := x * 2)
            if is_received:
                dist.all_reduce(index := index.clone(), dist.ReduceOp.MAX)
            picked = guard(lambda: y[index], y[:1] * 0)
            dist.all_reduce(picked)
            return picked

    def story(wrap):
        picker = Picker()
        step = wrap((lambda x, i: (x.nonzero(), picker(x, i))[1]) if is_piece else picker)
        for call in range(4):
            yield step(own(3), torch.tensor([9 if call == 1 + dist.get_rank() % 2 else 1]))

    return story


def excepting(pick, default):
    try:
        return pick()
    except IndexError:
        return default


def suppressing(pick, default):
    with contextlib.suppress(IndexError):
        return pick()
    return default


@quick
def the_step_catches_an_error_after_it_has_sent():
    for guard in excepting, suppressing:
        report = assert_like_eager(indexed_after_sending(guard), "tch", split="")
        assert report.pieces == 1 and not report.splits  # The last call has no bad index.
    received = indexed_after_sending(excepting, is_received=True)
    assert_like_eager(received, "tch", split="out of the try block")
    assert_like_eager(indexed_after_sending(excepting, is_piece=True), "tch", split="nonzero")


@quick
def a_handler_for_other_errors_keeps_the_step_whole():
    def step(x):
        dist.all_reduce(index := x.argmax(1) * 0)
        try:
            with torch.no_grad():
                return x[index]
        except KeyError:
            return x

    assert_like_eager(calls_of(step), "tch", captures=1)


@quick
def a_limit_of_graphs_on_what_was_received_runs_in_python():
    def step(x):
        dist.all_reduce(labels := x.argmax(1) + 2)
        return labels.bincount(minlength=2)

    assert_like_eager(calls_of(step), "tch", split="only Python could go on")


@quick
def objects_that_only_cpp_hands_out():
    def backend():
        return dist.group.WORLD._get_backend(torch.device("cpu"))

    def summed(x):
        backend().allreduce([y := x * 2]).wait()
        return y

    def waiting(x):
        backend().barrier().wait()
        return x + 1

    def counting(x):
        store, key = dist.group.WORLD.get_group_store(), f"calls of {dist.get_rank()}"
        return x * (store.add(key, 1) - store.add(key, 1))

    for step, name in (summed, "allreduce"), (waiting, "barrier"), (counting, "add"):
        assert_like_eager(calls_of(step), "tch", split=f".{name}, which has an effect")


@scenario
def a_check_fails_between_a_collective_and_a_branch():
    def step(x, index):
        dist.all_reduce(y := x * 2)
        return y + 1 if x[index].sum() > 0 else y

    def story(wrap):
        compiled = wrap(step)
        for call in range(4):
            try:
                yield compiled(own(3, seed=call), torch.tensor([9 if call % 2 == 0 else 1]))
            except IndexError:
                yield None

    assert_like_eager(story, split="")


@scenario
def a_piece_with_a_collective_races_eager():
    class Summed(nn.Linear):
        def forward(self, x):
            dist.all_reduce(y := super().forward(x))
            return y

    def story(wrap):
        layer = Summed(3, 3)
        step = wrap(torch.no_grad()(lambda x: (x.nonzero(), layer(x))[1]))
        for call in range(race.WARM_CALLS + 40):
            yield step(own(3, seed=call))

    assert assert_like_eager(story, split="nonzero").compilations == 1


@scenario
def what_is_refused():
    def unwaited(x):
        dist.all_reduce(x, async_op=True)

    def raced(x):
        work = dist.all_reduce(x, async_op=True)
        y = x + 1
        work.wait()
        return y

    def polled(x):
        return dist.all_reduce(x, async_op=True).is_completed()

    def chained(x):
        return dist.all_reduce(x, async_op=True).get_future()

    def summed(x):
        y = x.clone()
        dist.all_reduce(y)
        return y

    def in_a_branch(x):
        return torch.cond(x.sum() > 0, summed, torch.clone, (x,))

    weight = torch.ones(3, requires_grad=True)

    def before_backward(x):
        return summed(x) * weight

    def objects(x):
        dist.all_gather_object([None] * dist.get_world_size(), "text")

    for step, problem in (
        (unwaited, "is in flight"),
        (raced, "is still writing"),
        (polled, "has completed"),
        (chained, "takes the future"),
        (in_a_branch, "inside torch.cond"),
        (before_backward, "need a backward pass"),
        (objects, None),
    ):
        with pytest.raises(ws.errors.CaptureError, match=problem):
            compile_whole(step)(own(3))
    with pytest.raises(ws.errors.UnsupportedOpError, match="allreduce has no lowering"):
        compile_whole(summed, "ndarray")(own(3))
    with pytest.raises(ws.errors.WholestepError, match="cannot take a step with collectives"):
        ws.verify(summed, own(3))
    graph = ws.trace(summed, own(3))
    refusal = pytest.raises(ws.errors.UnsupportedOpError, match="which a file cannot hold")
    with tempfile.TemporaryDirectory() as folder, refusal:
        ws.save(graph, f"{folder}/step.wstep")
    # None of that has sent anything, so the ranks are still in step.
    assert_close(ws.compile(graph)(own(3)), summed(own(3)))
