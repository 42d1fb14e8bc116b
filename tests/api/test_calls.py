"""Functions, methods and modules; nested arguments and results; symbolic numbers; Python writes."""

import collections
import dataclasses
import functools
import logging
import math

import numpy as np
import pytest
import torch
from torch import nn
from twins import assert_same_story, raises_at

import wholestep as ws
from support import assert_close, assert_matches_eager, batch, compile_whole, small_model, trainer
from wholestep import errors

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    note: str = "note"


class Box:
    def __init__(self, x):
        self.x = x


def test_nested_arguments_and_results_keep_their_structure(lowered_device):
    def f(pair, *rest, table, scale=2):
        total = pair.left + rest[0].x * scale + table["a"][1]
        ordered = collections.OrderedDict(b=total, a=None)
        return Pair([total, 3], ordered), Record(-total, table["name"]), total.max(0), Box(total)

    compiled = ws.compile(f, lowered_device)
    for _ in range(2):
        a, b, c = torch.randn(3, 4)
        args, table = (Pair(a, None), Record(b)), {"a": [1, c], "name": "n"}
        ours, theirs = compiled(*args, table=table), f(*args, table=table)
        assert list(map(type, ours)) == list(map(type, theirs))
        assert_close([ours[0], ours[1].x, ours[2]], [theirs[0], theirs[1].x, theirs[2]])
        assert ours[1].note == "n" and ours[3].x is ours[0].left[0] is ours[0].right["b"]
    assert ws.explain(compiled).captures == 1


def test_a_traced_graph_keeps_the_functions_structure():
    def f(data, *, bias, scale):
        return {"y": [data["x"] * scale + bias]}

    spec = ws.Spec((2,))
    program = ws.compile(ws.trace(f, {"x": spec}, kwargs={"bias": spec, "scale": 3}), "ndarray")
    x, bias = torch.randn(2, 2)
    assert_close(program({"x": x}, scale=3, bias=bias), f({"x": x}, scale=3, bias=bias))


def test_a_decorated_method_serves_each_instance():
    class Scaler(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.register_buffer("scale", torch.tensor(scale))

        @ws.compile(device="ndarray")
        def forward(self, x):
            """Scales."""
            return x * self.scale

    two, three = Scaler(2.0), Scaler(3.0)
    assert [m(torch.ones(())).item() for m in (two, three, two)] == [2, 3, 2]
    assert two.forward.__doc__ == "Scales." and ws.explain(two.forward).captures == 2


def test_a_bound_method_a_partial_and_a_callable_object():
    class Trainer:
        def __init__(self):
            self.twin, self.seen = trainer(), torch.zeros(())

        def __call__(self, x, y):
            self.seen = self.seen + len(x)
            return self.twin.step(x, y)

    def story(wrap):
        owner = Trainer()
        for step in map(wrap, [owner, owner.__call__, functools.partial(Trainer.__call__, owner)]):
            for _ in range(2):
                yield step(*batch()), owner.twin.model, owner.seen

    assert_same_story(story, "ndarray", captures=3)


def test_a_compiled_module_can_be_trained_inside_a_compiled_step():
    def story(wrap):
        twin = trainer(make_model=lambda: wrap(small_model()))
        step = wrap(twin.step)
        for _ in range(2):
            yield step(*batch()), twin.model

    assert_same_story(story, "ndarray")


def test_a_loss_that_was_differentiated_comes_back_detached(lowered_device):
    loss = ws.compile(trainer().step, lowered_device)(*batch())
    assert type(loss) is torch.Tensor and not loss.requires_grad


def test_in_place_ops_and_views(lowered_device):
    def f(x, y):
        x[1:, ::2].mul_(2)
        x.t()[0] = y[:3]
        x.diagonal().add_(1)
        z = x.clone()
        z.view(-1)[::5].neg_()
        z[0], z[1] = z[1].clone(), z[0].clone()
        torch.add(y, 1, out=y)
        return z, z.unbind(1), x.unsqueeze(0).expand(2, 3, 4)

    assert_matches_eager(f, torch.randn(3, 4), torch.randn(4), device=lowered_device)


def test_each_write_bumps_the_version_and_a_read_does_not(lowered_device):
    written, read, large = torch.zeros(2), torch.ones(2), torch.zeros(4000)
    f = ws.compile(lambda a, b: (a.add_(b), written.add_(read), large.add_(1)), lowered_device)
    tensors = [torch.zeros(2), written, large, torch.ones(2), read]
    for _ in range(3):
        before = [x._version for x in tensors]
        assert f(tensors[0], tensors[3])[0] is tensors[0]
        assert [x._version > v for x, v in zip(tensors, before, strict=True)] == [1, 1, 1, 0, 0]


NUMBERS = {
    "arithmetic": lambda a, n: (
        a * 2 - 1,
        3 / a,
        a**2,
        2**a,
        -a,
        abs(a),
        n // 2,
        n % 3,
        n / 2,
        n**2,
    ),
    "mixed": lambda a, n: (a + n, n - 1, a // 2, a % 2, 7 - n, divmod(n, 3), np.float64(2) * a),
    "rounding": lambda a, n: (round(a), round(a, 2), math.floor(a), math.ceil(a), math.trunc(a)),
    "math": lambda a, n: (math.exp(a), math.sqrt(abs(a)), math.log(abs(a), 2), math.log10(abs(a))),
    "numpy": lambda a, n: (np.exp(a), np.sqrt(abs(a)), np.minimum(a, 1.0)),
    "extremes": lambda a, n: (max(a, 1e-3), min(n, 2), min(a, 1.0, -a), max([a, 0.5])),
    "comparison": lambda a, n: (a > 0, n == 5, (a > 0) + 1, (a > 0) & (n > 0)),
    "scalar": lambda a, n: (torch.ones(2) * a, a - torch.ones(2), torch.arange(2) + n),
    "to_tensor": lambda a, n: (torch.tensor(a), torch.tensor([a, 2.0]), torch.full((2,), n)),
    "assignment": lambda a, n: torch.where(torch.arange(2) > 0, a, 0.0).index_fill(
        0, torch.tensor(0), n
    ),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_item_gives_a_number_that_is_recorded(name):
    def story(wrap):
        f = wrap(lambda a, n: NUMBERS[name](a.item(), n.item()))
        for a, n in (2.675, 5), (-0.75, -7):
            result = f(torch.tensor(a), torch.tensor(n))
            yield result, [isinstance(x, kind) for x in result for kind in (bool, int, float)]

    assert_same_story(story, "ndarray", captures=1)


def test_a_tensor_of_constants_can_be_read():
    def f(x):
        sizes = torch.tensor([1, 2]) * 2
        return x.split(sizes.tolist()), x * int(sizes.sum()) if sizes[0] > 1 else x

    assert_matches_eager(f, torch.randn(6), device="ndarray")


def test_saving_and_restoring_the_random_state_is_recorded(lowered_device):
    def f():
        state = torch.get_rng_state()
        first = torch.rand(8)
        torch.set_rng_state(state)
        with torch.random.fork_rng(devices=[]):
            forked = torch.rand(8)
        return first, forked, torch.rand(8, generator=torch.default_generator), torch.rand(8)

    first, forked, again, other = ws.compile(f, lowered_device)()
    assert torch.equal(first, forked) and torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_dict_argument_can_be_changed():
    def story(wrap):
        @wrap
        def f(data):
            data["z"] = data.pop("y") + data["x"]

        for _ in range(2):
            data = {"x": torch.randn(2), "y": torch.randn(2)}
            f(data)
            yield data

    assert_same_story(story, "ndarray", captures=1)


def test_a_fresh_object_of_tensors_per_call_is_read_afresh():
    def story(wrap):
        f = wrap(lambda box: box.x * 2)
        for _ in range(3):
            yield f(Box(torch.randn(2)))

    assert_same_story(story, "ndarray", captures=1)


def test_a_numpy_array_is_read_afresh():
    def story(wrap):
        held = np.ones(2, np.float32)
        f = wrap(lambda x: torch.from_numpy(held) + torch.tensor(held) + torch.as_tensor(x))
        for index in range(3):
            yield f(np.full(2, index, np.float32))
            held += 1

    assert_same_story(story, "ndarray")


def test_a_rebound_buffer_and_closure_tensor_are_replayed(lowered_device):
    def story(wrap):
        module, total = nn.Module(), torch.zeros(2)
        module.register_buffer("mean", torch.zeros(2))

        @wrap
        def f(x):
            nonlocal total
            module.mean = 0.9 * module.mean + 0.1 * x
            total = total + x

        kept = []
        for _ in range(3):
            f(torch.randn(2))
            kept.append((module.mean, total))
            yield module, kept

    assert_same_story(story, lowered_device, captures=1)


def test_two_tensors_can_swap_places():
    def story(wrap):
        pair = Box(None)
        pair.x, pair.y = torch.ones(2), torch.zeros(2)

        @wrap
        def f():
            pair.x, pair.y = pair.y, pair.x

        for _ in range(3):
            yield f(), pair.x, pair.y

    assert_same_story(story, "ndarray", captures=1)


def test_a_leaf_that_is_made_anew_by_each_step_has_its_own_gradient(lowered_device):
    def story(wrap):
        weight = torch.randn(3, requires_grad=True)

        @wrap
        def step():
            nonlocal weight
            weight.square().sum().backward()
            weight = (weight - 0.1 * weight.grad).detach().requires_grad_()

        for _ in range(3):
            old = weight
            yield step(), weight, old.grad

    assert_same_story(story, lowered_device, captures=1)


def test_state_may_be_kept_on_a_tensor():
    def story(wrap):
        p = torch.ones(2)
        p.velocity = torch.zeros(2)

        @wrap
        def f(x):
            p.velocity = p.velocity + x * x.weight
            p.add_(p.velocity)

        for weight in 1, 1, 2:
            x = torch.randn(2)
            x.weight = weight
            yield f(x), p, p.velocity

    assert_same_story(story, "ndarray", captures=2)


def test_a_flag_for_the_first_call_is_followed():
    class Average:
        def __init__(self):
            self.is_first, self.mean = True, torch.zeros(2)

        def update(self, x):
            self.mean.lerp_(x, 1.0 if self.is_first else 0.1)
            self.is_first = False

    def story(wrap):
        average = Average()
        update = wrap(average.update)
        for index in range(6):
            average.is_first |= index == 3
            yield update(torch.randn(2)), average.mean, average.is_first

    assert_same_story(story, "ndarray", captures=2)


def test_a_cache_of_constants_is_filled():
    def story(wrap):
        ramps = {}

        @wrap
        def f(x):
            if len(x) not in ramps:
                ramps[len(x)] = torch.arange(len(x))
            return x * ramps[len(x)]

        for size in 2, 2, 3, 2:
            yield f(torch.randn(size)), ramps

    assert_same_story(story, "ndarray")


def test_a_mutable_result_belongs_to_the_caller():
    f = ws.compile(lambda: (np.zeros(1), set(), []), "ndarray")
    array, members, items = f()
    array.fill(1), members.add(1), items.append(1)
    assert f() == (0, set(), [])


def test_taking_a_batch_from_an_iterator_is_refused():
    batches = iter(torch.utils.data.DataLoader(torch.ones(4, 2)))
    with raises_at(errors.PythonWriteError, "the step takes its data", "next(batches)"):
        compile_whole(lambda: next(batches).sum(), "ndarray")()


def test_an_argument_whose_class_redefines_functions_is_refused():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    with pytest.raises(errors.CaptureError, match="as_subclass"):
        compile_whole(torch.neg, "ndarray")(torch.ones(2).as_subclass(Logged))


class Meter:
    last = None

    def __init__(self):
        self.total, self.history = 0.0, collections.defaultdict(list)
        self.recent = collections.deque([0.0], maxlen=1)


LEAKS = {
    "sum": lambda meter, loss: setattr(meter, "total", meter.total + loss.item()),
    "tensor_sum": lambda meter, loss: setattr(meter, "total", meter.total + loss),
    "table": lambda meter, loss: meter.history["loss"].append(loss.detach()),
    "deque": lambda meter, loss: meter.recent.append(loss.item()),
    "class": lambda meter, loss: setattr(Meter, "last", loss.item()),
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_graph_refuses_to_leave_a_captured_value_in_an_object(name):
    meter, leak = Meter(), LEAKS[name]
    with pytest.raises(errors.PythonWriteError, match="Return the value"):
        ws.trace(lambda x: leak(meter, x.sum()), torch.ones(2))
    assert vars(meter) == vars(Meter()) and Meter.last is None


def test_a_graph_refuses_a_list_on_a_module_that_grows():
    module = nn.Identity()
    module.log = []
    module.register_forward_hook(lambda m, x, y: m.log.append(y * 2))
    with pytest.raises(errors.PythonWriteError, match="log"):
        ws.trace(module, torch.ones(2))
    assert module.log == []


def test_a_graph_moves_a_python_counter_once_and_reports_it(caplog):
    meter = Meter()

    def count(x):
        meter.total += 1
        return x * meter.total

    with caplog.at_level(logging.WARNING, "wholestep"):
        f = ws.compile(ws.trace(count, torch.ones(())), "ndarray")
        assert [f(torch.ones(())).item() for _ in range(3)] == [1, 1, 1]
    assert meter.total == 1 and "meter.total" in caplog.text


def test_a_lazy_module_asks_for_one_eager_pass():
    model = nn.LazyLinear(2)
    with pytest.raises(errors.CaptureError, match="eager forward"):
        compile_whole(model, "ndarray")(torch.ones(3))
    assert_close(model(torch.ones(3)), compile_whole(model, "ndarray")(torch.ones(3)))
