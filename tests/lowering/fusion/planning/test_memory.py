"""Temporaries share memory, and state is written in place, without either changing a value."""

import itertools

import pytest

from kernel_support import Sketch
from plan_support import checked_plan
from wholestep.ir import ops
from wholestep.ir.graph import Role
from wholestep.ir.types import INT64
from wholestep.lowering.fusion.ops import stored


@pytest.mark.parametrize("change", [lambda x: x, ops.neg, lambda x: ops.transpose(x, (1, 0))])
@pytest.mark.parametrize("size", [1, 3])
def test_any_assignment_among_three_states_reads_their_old_contents(size, change):
    for sources in itertools.product(range(3), repeat=3):
        sketch = Sketch()
        state = [sketch.argument((size, size), role=Role.STATE, limit=1000) for _ in sources]
        updates = {x: change(state[source]) for x, source in zip(state, sources, strict=True)}
        checked_plan(sketch, [], updates)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_history_is_shifted_in_any_order_of_updates(order):
    sketch = Sketch()
    now, before, oldest = (sketch.state([20]) for _ in range(3))
    updates = [(now, now + sketch.argument([20])), (before, now), (oldest, before)]
    checked_plan(sketch, [now, updates[0][1]], dict(updates[n] for n in order))


def test_state_may_be_shifted_within_itself():
    sketch = Sketch()
    queue, window = sketch.state([30]), sketch.state([30])
    updates = {
        queue: ops.concat([sketch.argument([1]), ops.narrow(queue, 0, 0, 29)], 0),
        window: ops.update_slice(window, ops.narrow(window, 0, 0, 29), [(1, 29, 1)]),
    }
    checked_plan(sketch, [], updates)


def test_one_value_may_end_up_in_several_places():
    sketch = Sketch()
    x, read, unread = sketch.argument((4, 5)), sketch.state((4, 5)), sketch.state([20])
    total = x + read
    checked_plan(sketch, [total, x, total], {read: total, unread: ops.reshape(total, [20])})


def test_one_row_of_a_cache_is_written_without_a_copy():
    sketch = Sketch()
    cache, row = sketch.state((100, 8)), sketch.argument((1, 8))
    written = ops.scatter(cache, row, [sketch.argument([1], INT64)], [0])
    plan = checked_plan(sketch, [ops.reduce_sum(written, [1])], {cache: written})
    assert plan.scratch_bytes == 0
    assert plan.steps[0].work.bytes_moved < 4 * row.type.nbytes


def test_a_cache_whose_old_contents_are_needed_is_not_written_early():
    sketch = Sketch()
    cache = sketch.state((10, 8))
    written = ops.update_slice(cache, sketch.argument((1, 8)), [(3, 1, 1), (0, 8, 1)])
    checked_plan(sketch, [written - cache], {cache: written})


def test_a_deep_network_takes_the_memory_of_two_layers():
    sketch = Sketch()
    x = sketch.argument((16, 16))
    for _ in range(10):
        x = ops.rem(ops.matmul(x, sketch.state((16, 16))), 7)
    assert checked_plan(sketch, [x]).scratch_bytes <= 2 * x.type.nbytes


def test_freed_neighbours_make_room_for_a_larger_temporary():
    sketch = Sketch()
    x = sketch.argument([64])
    for copies in (4, 8):
        halves = [stored(ops.broadcast(x + n, (copies, 64))) for n in range(2)]
        x = ops.reduce_sum(halves[0] * ops.reverse(halves[1], [1]), [0])
    plan = checked_plan(sketch, [x])
    assert plan.scratch_bytes <= 2 * halves[0].type.nbytes + 3 * x.type.nbytes


def test_empty_values_take_no_kernel():
    sketch = Sketch()
    empty = sketch.state((0, 3))
    assert checked_plan(sketch, [ops.exp(empty)], {empty: empty + 1}).steps == []
