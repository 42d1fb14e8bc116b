"""Capture and its guards read what a container stores, and run none of a subclass's own readers."""

import collections

import pytest
import torch

import wholestep as ws
from support import assert_close


def unreadable(base, *items):
    def refuse(self, *_):
        raise AssertionError("capture ran a method that the step never calls")

    readers = ("__getitem__", "__iter__", "__len__", "__contains__", "keys", "items", "values")
    return type("Lazy", (base,), dict.fromkeys((*readers, "get", "copy"), refuse))(*items)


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
