"""Capture and its guards read what a container stores, and run none of a subclass's own readers."""

import collections
import dataclasses
import functools
import types

import pytest
import torch

import wholestep as ws
from support import assert_close, compile_whole
from wholestep.errors import PythonWriteError


def unreadable(base, *items):
    def refuse(self, *_):
        raise AssertionError("capture ran a method that the step never calls")

    special = ("__getitem__", "__iter__", "__len__", "__bool__", "__contains__")
    readers = (*special, "keys", "items", "values", "get", "copy")
    return type("Lazy", (base,), dict.fromkeys(readers, refuse))(*items)


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, list, collections.deque])
def test_a_tensor_in_a_subclass_is_found_and_guarded(base):
    key = "weight" if issubclass(base, dict) else 0
    held = unreadable(base, {key: torch.ones(2)} if key else [torch.ones(2)])
    step = ws.compile(lambda x: x * base.__getitem__(held, key), "ndarray")
    x = torch.arange(2.0)
    assert_close([step(x), step(x)], [x, x])
    base.__setitem__(held, key, torch.full((2,), 3.0))
    assert_close(step(x), 3 * x)
    assert ws.explain(step).captures == 2


@pytest.mark.parametrize("base", [dict, collections.OrderedDict])
def test_a_result_that_computes_its_items_is_rebuilt_from_what_it_stores(base):
    class Doubling(base):
        def __getitem__(self, key):
            return 2 * super().__getitem__(key)

        def __iter__(self):
            return super().__iter__()

    def step(x):
        return Doubling(b=x + 1, a=x)

    compiled, x = ws.compile(step, "ndarray"), torch.ones(2)
    result = compiled(x)
    assert type(result) is Doubling and list(result) == ["b", "a"]
    assert_close(result["b"], step(x)["b"])
    assert ws.explain(compiled).captures == 1


def test_an_unset_slot_does_not_reach_getattr():
    class Slotted:
        __slots__ = ("unset", "weight")

        def __getattr__(self, name):
            assert name.startswith("__"), "capture asked for an attribute that the step never reads"
            raise AttributeError(name)

    holder = Slotted()
    holder.weight = torch.ones(2)
    step = ws.compile(lambda x: x + holder.weight, "ndarray")
    assert_close(step(torch.ones(2)), torch.full((2,), 2.0))
    assert ws.explain(step).captures == 1


@pytest.mark.parametrize("base", [tuple, frozenset])
def test_an_immutable_subclass_is_searched_and_verified(base):
    state = [torch.ones(2)]
    held = unreadable(base, [lambda: state[0]])

    def step(x):
        return x * next(base.__iter__(held))()

    compiled, x = ws.compile(step, "ndarray"), torch.arange(2.0)
    assert_close([compiled(x), compiled(x)], [x, x])
    assert ws.explain(compiled).captures == 1
    assert ws.verify(step, x, device="ndarray").ok
    state[0] = torch.full((2,), 3.0)
    assert_close(compiled(x), 3 * x)


def test_a_tensor_is_rebound_in_a_list_subclass():
    held = unreadable(list, [torch.ones(2)])

    def step(x):
        held[0] = list.__getitem__(held, 0) + x

    compiled = ws.compile(step, "ndarray")
    for _ in range(3):
        compiled(torch.ones(2))
    assert_close(list.__getitem__(held, 0), torch.full((2,), 4.0))
    assert ws.explain(compiled).captures == 1


@pytest.mark.parametrize("base", [dict, list])
def test_a_subclass_that_the_step_makes_is_searched_for_its_tensors(base):
    key = "y" if base is dict else 0
    compiled = ws.compile(lambda x: unreadable(base, {key: x + 1} if key else [x + 1]), "ndarray")
    for x in torch.eye(2):
        assert_close(base.__getitem__(compiled(x), key), x + 1)
    assert ws.explain(compiled).captures == 1


@pytest.mark.parametrize("base", [tuple, list])
def test_a_subclass_that_the_step_drops_is_searched_for_its_tensors(base):
    state = {"last": unreadable(base, [torch.ones(2)])}

    def step(x):
        state["last"] = None
        return x + 1

    before = state["last"]
    ws.trace(step, torch.ones(2))
    assert state["last"] is before


def test_a_module_is_never_asked_for_its_truth():
    class Layer(torch.nn.Linear):
        def __bool__(self):
            raise AssertionError("capture ran a method that the step never calls")

    layer = Layer(2, 2).requires_grad_(False)
    assert ws.verify(lambda x: layer(x), torch.ones(2), device="ndarray").ok


class Slots:
    __slots__ = ("total", "unset")

    def __init__(self, total):
        self.total = total


class SlotsAndDict(Slots):
    def __init__(self, total):
        self.total, self.name = total, "sum"


@dataclasses.dataclass(slots=True, frozen=True)
class Record:
    total: torch.Tensor


class NotedList(list):
    def __init__(self, total):
        self.total = total


class Summing(torch.nn.Module):
    """Wraps its running total in a new object on every call."""

    def __init__(self, wrap, unwrap):
        super().__init__()
        self.wrap, self.unwrap, self.held = wrap, unwrap, wrap(torch.zeros(2))

    def forward(self, x):
        self.held = self.wrap(self.unwrap(self.held) + x)
        return self.held


def any_item(items):
    return next(iter(items))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        *((cls, lambda held: held.total) for cls in (Slots, SlotsAndDict, Record, NotedList)),
        (lambda total: {total}, any_item),
    ],
)
def test_state_advances_in_an_object_that_each_call_makes(wrap, unwrap):
    model = Summing(wrap, unwrap)
    compiled = ws.compile(model, "ndarray")
    totals = [unwrap(compiled(torch.full((2,), value))) for value in (1.0, 2.0, 3.0)]
    assert [total.tolist() for total in totals] == [[1, 1], [3, 3], [6, 6]]
    assert unwrap(model.held).tolist() == [6, 6]
    assert ws.explain(compiled).captures >= 1


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda total: lambda: total, lambda held: held()),
        (lambda total: functools.partial(torch.clone, total), lambda held: held()),
        (lambda total: total.clone, lambda held: held()),
        (lambda total: frozenset([total]), any_item),
        (lambda total: {total: "key"}, any_item),
        (lambda total: types.MappingProxyType({"total": total}), lambda held: held["total"]),
    ],
)
def test_state_in_an_object_that_no_call_could_make_is_refused(wrap, unwrap):
    model = Summing(wrap, unwrap)
    with pytest.raises(PythonWriteError, match="later calls could not build again"):
        compile_whole(model, "ndarray")(torch.ones(2))
    assert unwrap(model.held).tolist() == [0, 0]
