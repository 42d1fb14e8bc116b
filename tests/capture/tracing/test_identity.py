"""Objects that outlive a call, and answers that are remembered or looked up out of sight."""

import functools
import inspect
import types
import typing

import numpy as np
import pytest
import torch

ONE = torch.ones(1)


def test_an_argument_that_is_returned(told_twice):
    def story(wrap):
        step = wrap(lambda batch: batch.update(out=batch["x"] * 2) or batch)
        for value in range(3):
            batch = {"x": ONE * value}
            yield step(batch) is batch, batch

    told_twice(story)


def test_an_argument_that_is_stored_and_completed_later(told_twice):
    def story(wrap):
        memory = []
        step = wrap(lambda transition: memory.append(transition) or transition["seen"] * 2)
        for reward in range(3):
            transition = {"seen": ONE * reward}
            yield step(transition)
            transition["reward"] = reward
        yield memory

    told_twice(story)


@pytest.mark.parametrize(("new", "add"), [(list, list.append), (dict, dict.setdefault)])
def test_one_container_as_two_arguments(told_twice, new, add):
    def story(wrap):
        step = wrap(lambda x, first, second: (add(first, 1), x * len(second)))
        yield step(ONE, new(), new())
        yield step(ONE, same := new(), same)
        yield step(ONE, new(), new())

    told_twice(story, captures=3)


def with_a_list():
    seen = []
    return lambda: seen.append(1) or len(seen)


def with_a_counter():
    count = 0

    def tick():
        nonlocal count
        return (count := count + 1)

    return tick


@pytest.mark.parametrize("make", [with_a_list, with_a_counter])
def test_each_call_makes_its_own_closure(told_twice, make):
    def story(wrap):
        step = wrap(lambda x: make())
        yield [step(ONE)() for _ in range(3)]

    told_twice(story, split="could not build again")


def test_each_call_makes_its_own_generator(told_twice):
    def story(wrap):
        world = types.SimpleNamespace()
        reset = wrap(lambda x: setattr(world, "generator", np.random.default_rng(0)))
        for _ in range(3):
            reset(ONE)
            yield world.generator.random()

    told_twice(story, split="a Generator")


def test_a_cache_sees_what_the_step_has_written(told_twice):
    def story(wrap):
        config = {"length": 1}
        table = functools.cache(lambda _: torch.arange(config["length"]).sum())

        def growing():
            config["length"] += 2
            return table(config["length"]) + 0

        step = wrap(growing)
        yield [step() for _ in range(3)]

    told_twice(story, split="add to its cache")


def test_a_cache_sees_a_tensor_that_the_step_has_updated(told_twice):
    def story(wrap):
        weight = torch.zeros(())
        initial = functools.cache(lambda: weight.clone())
        step = wrap(lambda: weight.add_(1) - initial())
        yield [step() for _ in range(4)]

    assert told_twice(story, split="add to its cache").captures == 1  # Whole, once it is filled.


def test_a_cache_evicts_as_in_eager(told_twice):
    def story(wrap):
        misses = []
        cached = functools.lru_cache(maxsize=1)(lambda key: misses.append(key) or key)
        yield wrap(lambda x: x * cached(1) * cached(2))(ONE), misses

    told_twice(story, split="add to its cache")


def test_a_write_through_a_record_of_an_array(told_twice):
    def story(wrap):
        rows = np.zeros(2, dtype=[("visits", "f4")])

        def visit(x):
            rows[0]["visits"] += 1

        step = wrap(visit)
        for _ in range(3):
            step(ONE)
            yield rows["visits"].tolist()

    told_twice(story, split="NumPy")


@typing.runtime_checkable
class Scaled(typing.Protocol):
    scale: float


READS = {
    "members": lambda cls, _: dict(inspect.getmembers(cls)).get("scale", 1),
    "static": lambda cls, _: inspect.getattr_static(cls, "scale", 1),
    "protocol": lambda _, instance: 1 + isinstance(instance, Scaled),
    "subclasses": lambda cls, _: 1 + len(cls.__subclasses__()),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_what_reflection_finds(told_twice, read):
    def story(wrap):
        cls, instance = type("Config", (), {}), types.SimpleNamespace()
        step = wrap(lambda x: x * read(cls, instance))
        yield step(ONE)
        cls.scale = instance.scale = 2
        subclass = type("Plugin", (cls,), {})
        yield step(ONE), subclass.__name__

    told_twice(story, captures=2)


@pytest.mark.parametrize(
    ("read", "split"), [(lambda x: x.storage_offset(), None), (lambda x: x._base is None, "view")]
)
def test_where_an_argument_lies(told_twice, read, split):
    def story(wrap):
        data, step = torch.arange(8.0), wrap(lambda x: x + read(x))
        yield [step(data[start : start + 2]) for start in range(3)]

    told_twice(story, captures=3, split=split)


def test_a_zero_keeps_its_sign(told_twice):
    def story(wrap):
        step = wrap(lambda value: repr(value))
        yield [step(value) for value in (1.0, -0.0, 0.0, -0.0)]

    told_twice(story, captures=3)
