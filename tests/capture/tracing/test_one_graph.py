"""Python state that changes, in steps that stay one graph however long they run."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import heapq
import logging
import math
import threading
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import wholestep as ws
from support import batch, compile_whole, state_of, trainer

global_step = 0
logger = logging.getLogger(__name__)


def test_an_actor_trains_on_every_second_step_of_a_global_counter(told_twice):
    def story(wrap):
        global global_step
        critic, actor = trainer(), trainer()

        @wrap
        def update(x, y):
            loss = critic.step(x, y)
            if global_step % 2 == 0:
                actor.step(x, y)
            return loss

        for global_step in range(1, 30):  # noqa: B007
            yield update(*batch()).detach()
        yield state_of(actor)

    told_twice(story, captures=3)


def test_a_counter_with_a_warm_up_and_accumulation(told_twice):
    def story(wrap):
        twin, n = trainer(torch.optim.AdamW), 0

        @wrap
        def step(x, y):
            nonlocal n
            n += 1
            for group in twin.optimizer.param_groups:
                group["lr"] = 1e-2 * min(1, n / 8) * 0.5 * (1 + math.cos(math.pi * n / 40))
            F.cross_entropy(twin.model(x), y).backward()
            if n % 3 == 0:
                twin.optimizer.step()
                twin.optimizer.zero_grad()

        for _ in range(30):
            step(*batch())
            yield n, twin.optimizer.param_groups[0]["lr"]
        yield state_of(twin)

    told_twice(story, captures=5)


class Meter:
    def __init__(self):
        self.last, self.sum, self.count, self.average = 0, 0, 0, 0
        self.recent, self.by_name = collections.deque(maxlen=3), collections.defaultdict(list)

    def update(self, value, n=1):
        self.last = value
        self.sum += value * n
        self.count += n
        self.average = self.sum / self.count
        self.recent.append(value)
        self.by_name["loss"].append(value)


def test_totals_lists_and_meters(told_twice, device):
    def story(wrap):
        twin, meter, losses, counts = trainer(), Meter(), [], collections.Counter()
        totals = {"loss": 0.0, "best": math.inf}

        @wrap
        def step(x, y):
            loss = twin.step(x, y)
            meter.update(loss.item(), len(x))
            losses.append(loss.detach())
            totals["loss"] += float(loss)
            totals["best"] = min(totals["best"], loss.item())
            counts["correct"] += int((twin.model(x).argmax(1) == y).sum())
            return len(losses)

        for _ in range(6):
            yield step(*batch()), totals, counts, losses, meter.average, [*meter.recent]
        yield meter.by_name, meter.count

    told_twice(story, captures=2, device=device)


SCHEDULERS = {
    "step": lambda x: lr_scheduler.StepLR(x, 3),
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 40),
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda n: n / 4 if n < 4 else 0.9 ** (n - 4)),
    "exponential": lambda x: lr_scheduler.ExponentialLR(x, 0.9),
    "linear": lambda x: lr_scheduler.LinearLR(x, total_iters=6),
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.01, total_steps=40),
    "milestones": lambda x: lr_scheduler.MultiStepLR(x, [5, 11]),
    "restarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 5),
    "cyclic": lambda x: lr_scheduler.CyclicLR(x, 1e-4, 1e-2, 4),
    "polynomial": lambda x: lr_scheduler.PolynomialLR(x, 12),
    "sequence": lambda x: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x, total_iters=4), lr_scheduler.CosineAnnealingLR(x, 30)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_in_the_step(told_twice, name):
    def story(wrap):
        twin = trainer()
        scheduler = SCHEDULERS[name](twin.optimizer)

        @wrap
        def step(x, y):
            twin.step(x, y)
            scheduler.step()
            return scheduler.get_last_lr()[0] * 1000

        for _ in range(24):
            yield step(*batch()), scheduler.last_epoch
        yield state_of(twin)

    told_twice(story, captures=5)


def test_an_average_with_its_own_counter(told_twice):
    class Average:
        def __init__(self, model):
            self.model, self.copy, self.updates = model, copy.deepcopy(model), 0

        @torch.no_grad()
        def update(self):
            self.updates += 1
            decay = min(0.999, (1 + self.updates) / (10 + self.updates))
            for ours, theirs in zip(self.copy.parameters(), self.model.parameters(), strict=True):
                ours.mul_(decay).add_(theirs, alpha=1 - decay)

    def story(wrap):
        twin = trainer()
        average = Average(twin.model)
        step = wrap(lambda x, y: (twin.step(x, y), average.update())[1])
        for _ in range(8):
            step(*batch())
        yield average.updates, average.copy.state_dict()

    told_twice(story)


def test_a_distribution_that_is_stored_is_the_one_returned(told_twice):
    def story(wrap):
        policy = types.SimpleNamespace(net=nn.Linear(3, 2), last=None)

        @wrap
        @torch.no_grad()
        def act(x):
            before = policy.last
            policy.last = torch.distributions.Normal(policy.net(x), 0.5)
            return policy.last, x.sum() if before is None else before.mean.sum()

        for _ in range(6):
            now, before = act(torch.randn(3))
            yield now is policy.last, now.log_prob(torch.zeros(2)), before

    told_twice(story, captures=2)


class Batch:
    def __init__(self, x):
        self.x, self.weight, self.handle, self.names = x, x.sum().item(), iter([]), ["a"]


@pytest.mark.parametrize("place", ["argument", "variable"])
def test_a_fresh_object_on_each_call(told_twice, place):
    def story(wrap):
        current = None

        @wrap
        def step(given):
            found = current if given is None else given
            found.result = found.x * found.weight
            found.names.append("b")

        for _ in range(8):
            current = Batch(torch.randn(3))
            step(current if place == "argument" else None)
            yield current.result, current.names

    told_twice(story, captures=2)


def test_a_rebound_tensor_a_fresh_array_and_a_fresh_closure(told_twice):
    def story(wrap):
        target = None
        step = wrap(lambda array, scale: scale(torch.as_tensor(array).float() - target))
        for call in range(8):
            target = torch.randn(3)
            yield step(np.full(3, call), lambda x, far=target: x * call + far + target)  # noqa: B023

    told_twice(story, captures=2)


def test_a_default_that_changes_is_guarded(told_twice):
    def story(wrap):
        step = wrap(lambda x, scale: scale(x))
        for call in range(5):
            yield step(torch.ones(2), lambda x, by=call, *, plus=(call, 1): x * by + plus[0])

    told_twice(story, captures=5)


def test_numbers_as_arguments(told_twice):
    def story(wrap):
        step = wrap(lambda x, call, rate, pair: x * rate + (call % 2 == 0) + pair[1])
        for call in range(20):
            yield step(torch.ones(2), call, np.float64(0.9) ** call, (1, call / 2))

    told_twice(story, captures=3)


def test_a_list_or_a_record_that_is_given_and_changed(told_twice):
    @dataclasses.dataclass
    class Progress:
        seen: int = 0

    def story(wrap):
        @wrap
        def step(x, losses, progress):
            losses.append(x.sum().item())
            progress.seen += len(x)

        losses, progress = [], Progress()
        for _ in range(6):
            step(torch.randn(3), losses, progress)
            yield losses, progress.seen

    told_twice(story, captures=2)


def test_thread_locals_and_context_variables_are_those_of_the_caller(told_twice):
    def story(wrap):
        local, variable, results = threading.local(), contextvars.ContextVar("v", default=1), []

        @wrap
        def step(x):
            local.calls = getattr(local, "calls", 0) + 1
            token = variable.set(variable.get() * 2)
            y = x * variable.get() + local.offset
            variable.reset(token)
            return y * variable.get()

        def work(number):
            local.offset = torch.full((2,), number / 2)
            variable.set(number)
            results.extend([step(torch.ones(2)), step(torch.ones(2)), local.calls, variable.get()])

        for number in range(4):
            thread = threading.Thread(target=work, args=[number])
            thread.start()
            thread.join()
        yield results

    told_twice(story, captures=4)


class Doubling(nn.GELU):
    def forward(self, x):
        return x * 2


def tripled(x):
    return x * 3


def squared(x):
    return x * x


CHANGES = {
    "method": lambda layer: mock.patch.object(nn.GELU, "forward", lambda self, x: x * 2),
    "functional": lambda layer: mock.patch.object(F, "gelu", lambda x, **_: x * 2),
    "builtin": lambda layer: mock.patch.dict(globals(), {"abs": lambda x: -x}),
    "class": lambda layer: _set(layer, "__class__", Doubling),
    "instance": lambda layer: mock.patch.object(layer, "forward", torch.sin),
    "code": lambda layer: _set(tripled, "__code__", squared.__code__),
    "operator": lambda layer: mock.patch.object(nn.GELU, "__call__", lambda self, x: x + 5),
    "namespace": lambda layer: _set(layer, "__dict__", {**vars(layer), "approximate": "tanh"}),
    "environment": lambda layer: mock.patch.dict("os.environ", {"GAIN_OF_A_TEST": "3"}),
}


@contextlib.contextmanager
def _set(owner, name, value):
    old = getattr(owner, name)
    setattr(owner, name, value)
    yield
    setattr(owner, name, old)


@pytest.mark.parametrize("name", CHANGES)
def test_patched_code_is_noticed(told_twice, name):
    import os

    def story(wrap):
        layer, x = nn.GELU(), torch.tensor([-1.5, 2.0])
        step = wrap(lambda x: tripled(abs(layer(x))) * int(os.getenv("GAIN_OF_A_TEST", "1")))
        yield (before := step(x))
        with CHANGES[name](layer):
            yield (during := step(x))
        assert not torch.allclose(before, during)
        yield step(x)

    told_twice(story, captures=2)


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


def test_reads_and_writes_that_built_in_code_makes(told_twice):
    def story(wrap):
        dotted, heap, rates, owner = Dotted(gain=1.0), [5, 7], {"a": 1.0, "b": 2.0}, Meter()
        proxy, push = weakref.proxy(owner), functools.partial(heapq.heapreplace, heap)
        nested = [[1.0], [2.0]]

        @wrap
        def step(x):
            dotted.gain += 1
            proxy.count += 1
            push(6)
            return x * dotted.gain * sum(map(rates.get, "ab")) + torch.tensor([nested]).sum()

        for call in range(6):
            rates["b"], nested[1][0] = call / 2, float(call // 3)
            yield step(torch.ones(2)), dict(dotted), heap, owner.count

    told_twice(story, captures=5)


def test_stand_ins_pass_for_what_they_stand_for(told_twice):
    def story(wrap):
        last = None

        @wrap
        def step(x):
            total = x.sum().item()
            facts = type(x) is torch.Tensor, x.__class__ is nn.Parameter, x is last
            x.seen = total
            return *facts, isinstance(total, float), type(total) is float, getattr(x, "mask", 0) + 1

        last, masked = torch.ones(2), torch.ones(2)
        masked.mask = torch.zeros(2)
        for x in (torch.ones(2), nn.Parameter(torch.ones(2), False), masked):
            yield step(x), x.seen

    told_twice(story, captures=3)


def test_python_arithmetic_keeps_its_meaning(told_twice):
    def story(wrap):
        n = 0

        @wrap
        def step(x):
            try:
                share = 1 / (n - 3)
            except ZeroDivisionError:
                share = -1.0
            try:
                root = math.sqrt(4 - n)
            except ValueError:
                root = 0.0
            return x * share + root, n * 2**50 * 2**20 % 7 if n == 2 else 0, max(n, 2.5)

        for n in range(7):  # noqa: B007
            yield step(torch.ones(2))

    told_twice(story, captures=7)


def test_what_was_not_read_may_change_freely(told_twice):
    def story(wrap):
        class Registry(dict):
            def __getitem__(self, name):
                return super().__getitem__(name)()

        model = nn.Linear(2, 2).requires_grad_(False)
        model.log, registry = {}, Registry(used=lambda: torch.tanh, unused=lambda: 1 / 0)
        step = wrap(lambda x: registry["used"](model(x)))
        for call in range(5):
            model.log[call] = model.last = registry[str(call)] = None if call else object()
            yield step(torch.ones(2))

    told_twice(story)


def test_a_cache_and_a_disabled_logger_stay_whole(told_twice):
    def story(wrap):
        size = 2

        @functools.cache
        def table():
            made.append(size)
            return torch.arange(2.0) * size

        made = []
        step = wrap(lambda x: (logger.debug("%s", x), x + table())[1])
        yield step(torch.ones(2)), step(torch.ones(2)), made
        size = 3
        yield step(torch.ones(2))
        table.cache_clear()
        yield step(torch.ones(2)), step(torch.ones(2)), made

    told_twice(story, captures=2)


def test_a_warning_is_given_by_each_call():
    step = compile_whole(lambda x: (warnings.warn("careful", stacklevel=1), -x)[1], "ndarray")
    with pytest.warns(UserWarning, match="careful") as caught:
        assert [step(torch.ones(())).item() for _ in range(3)] == [-1] * 3
    assert [x.filename for x in caught] == [__file__] * 3 and ws.explain(step).captures == 1


def test_assigning_to_data_leaves_the_old_memory_to_its_views(told_twice, device):
    def story(wrap):
        weight = nn.Parameter(torch.arange(3.0))

        @wrap
        def step(x):
            weight.data.add_(1)
            before = weight.data[:]
            weight.data = weight.data * x
            return before + 0

        for _ in range(3):
            backup = weight.data
            yield step(torch.full((3,), 2.0)), weight, backup

    told_twice(story, device=device)


def test_minibatches_that_numpy_has_shuffled(told_twice):
    def story(wrap):
        observations, visits = torch.randn(16, 3), torch.zeros(16, 2)
        order, rng = np.arange(16), np.random.default_rng(0)

        @wrap
        def step(chosen):
            visits[chosen, 1] += 1
            return observations[chosen]

        for _ in range(8):
            rng.shuffle(order)
            yield step(order[:6]), step(order[6:12]), visits

    told_twice(story, captures=2)


@pytest.mark.parametrize("is_read", [False, True])
def test_the_file_names_in_a_batch(told_twice, is_read):
    def story(wrap):
        step = wrap(lambda batch: batch["x"] * (len(batch["names"][0]) if is_read else 2))
        for call in range(6):
            yield step({"names": ["a" * call, "b"], "x": torch.randn(2)})

    told_twice(story, captures=6 if is_read else 2)


def test_a_graph_says_that_it_keeps_a_number_from_an_iterator():
    numbers = iter(range(7, 9))
    graph = ws.trace(lambda x: x + next(numbers), torch.zeros(2))
    assert "keeps next(numbers) = 7" in str(graph.program)


def test_an_argument_whose_last_tensor_the_step_takes_away(told_twice):
    class Carry:
        value = None

    def story(wrap):
        @wrap
        def step(x, carry):
            y = x if carry.value is None else x + carry.value
            carry.value = x + 1 if carry.value is None else None
            return y

        carry = Carry()
        return ((step(torch.randn(2), carry), carry.value) for _ in range(6))

    told_twice(story, captures=3)
