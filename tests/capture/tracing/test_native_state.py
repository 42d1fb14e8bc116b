"""State that C code reads or writes, where no instruction shows it."""

import bisect
import collections
import heapq
import io
import operator

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import wholestep as ws
from support import compile_whole, needs_torchscript

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
WRITES = {
    "heap": (list, lambda x: (x.append(9), heapq.heappush(x, 1))),
    "sorted list": (lambda: [3, 5], lambda x: (x.__setitem__(0, 2), bisect.insort(x, 4))),
    "popped heap": (lambda: [1, 5], lambda x: (x.append(9), heapq.heappop(x))),
    "window": (lambda: collections.deque([1], 3), lambda x: (x.append(7), bisect.bisect(x, 3))),
    "counter": (collections.Counter, lambda x: (x.update({"n": 1}), x.update("ab"))),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_by_c_code_beside_one_by_python(told_twice, name):
    def story(wrap):
        make, write = WRITES[name]
        held = make()
        step = wrap(lambda x: (write(held), x + 1)[1])
        for _ in range(4):
            yield step(torch.ones(2)), dict(held) if isinstance(held, dict) else list(held)

    told_twice(story, captures=4)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gains = nn.BatchNorm1d(3, affine=False), [1.0, 2.0]

    def forward(self, x):
        return self.norm(x) * self.gains[1]


@needs_torchscript
def test_the_mode_and_the_attributes_of_a_scripted_module(told_twice):
    def story(wrap):
        model = torch.jit.script(Scaled())
        step = wrap(lambda x: model(x))
        for change in (lambda: None, model.eval, lambda: setattr(model, "gains", [1.0, 5.0])):
            change()
            yield step(torch.randn(4, 3)), step(torch.randn(4, 3))

    told_twice(story, captures=3)


@needs_torchscript
def test_a_new_weight_in_a_traced_module(told_twice):
    def story(wrap):
        model = torch.jit.trace(nn.Linear(3, 3).requires_grad_(False), torch.ones(3))
        step = wrap(lambda x: model(x))
        for call in range(3):
            model.weight = nn.Parameter(torch.full((3, 3), float(call)), requires_grad=False)
            yield step(torch.ones(3)), step(torch.ones(3))

    told_twice(story, captures=4)  # The first call stores the module's `forward`.


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x):
        self.count += 1
        return x * self.count


@needs_torchscript
def test_a_scripted_module_that_counts(told_twice):
    def story(wrap):
        model = torch.jit.script(Counting())
        step = wrap(lambda x: model(x))
        for _ in range(3):
            yield step(torch.ones(2)), model.count

    told_twice(story, split="changes 'count' of a scripted module")


def announced(x):
    print("step")
    return x + 1


@needs_torchscript
def test_scripted_code_that_prints(capfd):
    scripted = torch.jit.script(announced)
    step = ws.compile(lambda x: scripted(x), "ndarray")
    with pytest.warns(ws.errors.WholestepWarning, match="scripted code that prints"):
        assert [step(torch.ones(())).item() for _ in range(3)] == [2] * 3
    assert capfd.readouterr().out == "step\n" * 3


def test_reads_of_the_seed_and_through_eval(told_twice):
    def story(wrap):
        settings = {"k": 1}
        step = wrap(lambda x: x * torch.initial_seed() + eval("k", {}, settings))
        for seed, k in ((0, 1), (0, 1), (3, 1), (3, 2)):
            torch.manual_seed(seed)
            settings["k"] = k
            yield step(torch.ones(2))

    told_twice(story, captures=3)


UNREPEATABLE = {
    "version counter": lambda x, state: x._version,
    "an input's storage": lambda x, state: x[1:].untyped_storage().nbytes(),
    "for an input's storage": lambda x, state: operator.methodcaller("is_shared")(x),
    "for the time": lambda x, state: bool(np.datetime64("now") > np.datetime64("2000")),
    "seeding": lambda x, state: torch.Generator().seed() is None,
    "as a key": lambda x, state: state.setdefault(id(x), len(state)),
    "through exec": lambda x, state: exec("n = n + 1", {}, state),
    "n through exec": lambda x, state: exec("n = n + 1", state),
}


@pytest.mark.parametrize("cause", UNREPEATABLE)
def test_what_no_guard_can_check_runs_in_each_call(told_twice, cause):
    def story(wrap):
        state, inputs = {"n": 0}, [torch.ones(2), torch.ones(2)]
        step = wrap(lambda x: UNREPEATABLE[cause](x, state))
        for x in inputs * 2:
            yield step(x.add_(1)), state["n"]

    told_twice(story, split=cause)


def test_numpys_error_state_is_set_by_each_call(told_twice):
    def story(wrap):
        step = wrap(lambda x: (np.seterr(over="ignore"), x + 1)[1])
        for _ in range(2):
            with np.errstate(over="warn"):
                yield step(torch.ones(2)), np.geterr()["over"]

    told_twice(story, captures=2)


def test_numpys_scalars_keep_their_type(told_twice):
    def story(wrap):
        total = np.float64(0)

        @wrap
        def step(x):
            nonlocal total
            total += (loss := x.sum().item())
            return np.exp(loss), -total / 2, float(total), isinstance(total, np.floating)

        for _ in range(4):
            yield step(torch.randn(2)), total

    told_twice(story)


def test_a_typed_constructor_takes_each_calls_array(told_twice):
    def story(wrap):
        step = wrap(lambda seen, chosen: torch.Tensor(seen)[torch.LongTensor(chosen)])
        for call in range(5):
            yield step(np.arange(5.0) * call, np.array([call], np.int32))

    told_twice(story, captures=2)


def test_an_object_whose_call_is_a_property(told_twice):
    def story(wrap):
        class Reducer:
            function = torch.sin
            __call__ = property(lambda self: Reducer.function)

        step = wrap(lambda x: Reducer()(x))
        yield step(torch.ones(2))
        Reducer.function = torch.cos
        yield step(torch.ones(2))

    told_twice(story, captures=2)


def test_a_step_is_whole_again_after_one_call_that_printed(told_twice):
    def story(wrap):
        out = io.StringIO()

        @wrap
        def step(call, x):
            if call == 4:
                print("once", file=out)
            return x * 2 if call < 8 else x * 3

        for call in range(12):
            yield step(call, torch.ones(2)), out.getvalue()

    report = told_twice(story, split="calls print")
    assert (report.pieces, list(report.splits)) == (1, [])


def test_verify_has_each_steps_effects_once():
    out = io.StringIO()
    assert ws.verify(lambda x: print(x.sum(), file=out), torch.ones(2), device="ndarray")
    assert out.getvalue() == "tensor(2.)\n" * 3


@pytest.mark.parametrize("wrapped", ["model", "step"])
def test_ddp_reduces_in_every_step(told_twice, one_rank, wrapped):
    def story(wrap):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))

        def halve(_, bucket):
            (future := torch.futures.Future()).set_result(bucket.buffer() / 2)
            return future

        model.register_comm_hook(None, halve)
        for _ in range(3):  # Past the rebuilding of its buckets.
            model(torch.ones(2)).sum().backward()
        forward = wrap(model) if wrapped == "model" else model

        def step(x):
            model.zero_grad()
            forward(x).sum().backward()

        step = wrap(step) if wrapped == "step" else step
        for _ in range(5):
            yield step(torch.randn(2)), model.module.weight.grad

    report = told_twice(story, split="the communication hook halve")
    assert report.pieces == 1 and report.compiled_share > 0.5


def test_a_rank_is_only_read_and_a_store_is_written(told_twice, one_rank):
    def ranked(wrap):
        yield wrap(lambda x: x * dist.get_world_size() + dist.get_rank())(torch.ones(2))

    def counting(wrap):
        store = dist.HashStore()
        step = wrap(lambda x: x * store.add("calls", 1))
        return (step(torch.ones(2)) for _ in range(3))

    told_twice(ranked)
    told_twice(counting, split="calls store.add")


def test_a_group_that_is_found_by_name_is_guarded_and_polling_is_an_effect(one_rank):
    find = dist.distributed_c10d._resolve_process_group
    name, work = dist.group.WORLD.group_name, dist.barrier(async_op=True)
    step = compile_whole(lambda x: x + find(name).size(), "ndarray")
    for captures in (1, 2):
        assert step(torch.ones(())) == 2 and ws.explain(step).captures == captures
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(ws.errors.SideEffectError, match=r"calls work\.is_completed"):
        compile_whole(lambda x: x + work.is_completed(), "ndarray")(torch.ones(()))


def test_a_module_under_torch_compile_is_part_of_the_graph(told_twice):
    def story(wrap):
        layers = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.1))
        model = torch.compile(layers, backend="eager")
        step = wrap(lambda x: model(x).detach())
        for slope in (0.1, 0.1, 0.5):
            layers[1].negative_slope = slope
            yield step(torch.randn(8, 2))

    told_twice(story, captures=2)
