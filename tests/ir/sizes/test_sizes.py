"""Size expressions against Python's own arithmetic."""

import itertools
import json
import operator
import random

import pytest

from wholestep.ir.program.file_form.dimensions import decode_dimensions, encode_dimensions
from wholestep.ir.sizes import bind, decode, encode, maximum, minimum, named_dim
from wholestep.ir.sizes.dimensions import Constraint, Dimensions, NamedAxis
from wholestep.ir.sizes.expressions import OPERATIONS, compute
from wholestep.ir.sizes.facts import Facts

a, b = named_dim("a", 6), named_dim("b", 4)
POINTS = [{"a": x, "b": y} for x, y in itertools.product((1, 2, 3, 5, 6, 8, 33), (1, 2, 4, 7))]


def random_expression(rng, depth):
    """The expression, and the same steps as a Python function of the sizes."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice(["a", "a", "b", rng.randint(-3, 6)])
        return {"a": a, "b": b}.get(leaf, leaf), lambda sizes: sizes.get(leaf, leaf)
    op = rng.choice(["add", "sub", "mul", "floordiv", "floordiv", "mod", "min", "max"])
    left, f = random_expression(rng, depth - 1)
    right, g = random_expression(rng, depth - 1)
    if op in ("floordiv", "mod"):
        right = rng.choice([2, 3, 4, -2, b, 2 * a, a + b])
        g = lambda sizes: bind(right, sizes)  # noqa: E731
    return compute(op, left, right), lambda sizes: OPERATIONS[op](f(sizes), g(sizes))


def random_condition(rng):
    op = rng.choice(["eq", "ne", "le", "lt"])
    (left, f), (right, g) = random_expression(rng, 2), random_expression(rng, 1)
    return compute(op, left, right), lambda sizes: getattr(operator, op)(f(sizes), g(sizes))


def test_simplifying_and_storing_keep_the_value():
    rng = random.Random(0)
    for _ in range(300):
        for expression, function in (random_expression(rng, 3), random_condition(rng)):
            assert decode(json.loads(json.dumps(encode(expression)))) == expression
            assert [bind(expression, x) for x in POINTS] == list(map(function, POINTS)), expression


def test_every_decision_holds_wherever_the_constraints_do():
    rng = random.Random(1)
    for _ in range(200):
        facts, conditions = Facts(), [random_condition(rng) for _ in range(6)]
        answers = [facts.decide(condition) for condition, _ in conditions]
        allowed = [x for x in POINTS if all(c.evaluate(x) for c in facts.constraints)]
        assert {"a": 6, "b": 4} in allowed
        for sizes in allowed:
            assert [function(sizes) for _, function in conditions] == answers, facts.constraints


def test_equal_sizes_are_one_object():
    assert a * (b - 1) + a is b * a
    assert (a * b * 8 - a * 8) // (b - 1) is 8 * a
    assert ((a + 1) // 2 + 1) // 2 is (a + 3) // 4
    assert compute("trunc", a * 2.0) is 2 * a
    assert compute("le", a, 2 * ((a + 1) // 2)) is True
    assert str(compute("lt", 1, (a - 3) // 2 + 1)) == "a >= 5"


def test_nothing_is_decided_outside_a_capture():
    with pytest.raises(TypeError, match="a >= 3"):
        _ = a > 2


@pytest.mark.parametrize(
    "data",
    [
        ["eval", 1],
        ["dim", "a", 0],
        ["sum", [1, 2]],
        ["sum", 5],
        ["floordiv", 1, 0],
        ["pow", 10, 10**9],
        ["mul", "a", 10],
        json.loads('["neg", ' * 100 + "1" + "]" * 100),
    ],
)
def test_a_malformed_expression_is_refused(data):
    with pytest.raises(ValueError, match="size expression"):
        decode(data)


def test_dimensions_survive_json():
    limit = Constraint(compute("le", a, 9))
    stored = encode_dimensions(Dimensions([NamedAxis(0, 1, "a", "x")], {"a": 6}, [limit]))
    loaded = decode_dimensions(json.loads(json.dumps(stored)))
    assert loaded.broken(loaded.sizes([(3, 10)])) == [limit]
    with pytest.raises(ValueError, match="malformed"):
        decode_dimensions(stored | {"example": {"b": 6}})


def test_a_nested_minimum_or_maximum_takes_nothing_twice():
    a, b, c = (named_dim(name) for name in "abc")
    largest, smallest = maximum(maximum(a, b), c), minimum(a, b)
    assert maximum(largest, a) is maximum(maximum(c, a), largest) is largest
    assert maximum(smallest, a) is minimum(largest, a) is a
    assert minimum(smallest, largest) is smallest
    assert maximum(smallest, c).evaluate({"a": 3, "b": 4, "c": 1}) == 3
