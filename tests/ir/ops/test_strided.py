"""Views as pure ops, against `as_strided` on real memory."""

import random

import numpy as np
import torch

from wholestep.ir import ops
from wholestep.ir.interpreter import Interpreter
from wholestep.ir.ops import strided
from wholestep.ir.ops.strided import Geometry

SIZE = 360


def evaluate(value):
    return torch.tensor(np.array(Interpreter([], [value])([])[0]))


def chained_view(tensor, rng):
    """As programs make them."""
    for _ in range(rng.randrange(4)):
        if not tensor.ndim:
            break
        axis = rng.randrange(tensor.ndim)
        size, choice = tensor.shape[axis], rng.randrange(6)
        if choice == 0:
            tensor = tensor.transpose(axis, rng.randrange(tensor.ndim))
        elif choice == 1:
            part = slice(rng.randint(0, size // 2), rng.randint(size // 2, size), rng.randint(1, 3))
            tensor = tensor[(slice(None),) * axis + (part,)]
        elif choice == 2 and size:
            tensor = tensor.select(axis, rng.randrange(size))
        elif choice == 3:
            tensor = tensor.unsqueeze(0).expand(2, *tensor.shape)
        elif choice == 4 and size:
            tensor = tensor.unfold(axis, rng.randint(1, size), rng.randint(1, 3))
        elif tensor.ndim > 1:
            tensor = tensor.diagonal(rng.randint(-1, 1))
    return tensor


def views(count):
    rng = random.Random(0)
    for _ in range(count):
        shape = rng.choice([(SIZE,), (18, 20), (6, 6, 10), (3, 4, 5, 6)])
        yield Geometry.of(chained_view(torch.empty(shape), rng))
        rank = rng.randrange(4)
        sizes, strides = (tuple(rng.randrange(n) for _ in range(rank)) for n in (5, 25))
        yield Geometry(sizes, strides, rng.randrange(100))


def test_reading_picks_the_elements_that_as_strided_does():
    memory = torch.arange(SIZE)
    for view in views(400):
        read = evaluate(strided.read(ops.constant(memory.numpy()), view))
        assert torch.equal(read, memory.as_strided(*view)), view


def test_writing_changes_the_viewed_elements_and_no_others():
    memory = torch.arange(SIZE)
    for view in views(400):
        addresses = memory.as_strided(*view)
        new = ops.constant((addresses + SIZE).numpy())
        written = evaluate(strided.write(ops.constant(memory.numpy()), view, new))
        expected = memory.index_put((addresses.flatten(),), addresses.flatten() + SIZE)
        assert torch.equal(written.flatten(), expected), view


def test_a_view_of_a_tensor_with_gaps_is_found_in_its_packed_copy():
    memory, rng, found = torch.arange(SIZE), random.Random(1), 0
    for whole in views(400):
        if whole.interleaves() or not whole.span:
            continue
        tensor = memory.as_strided(*whole)
        part = chained_view(tensor, rng)
        inside = strided.packed(Geometry.of(part), whole)
        assert inside is not None, (whole, Geometry.of(part))
        if part.numel():
            found += 1
            assert torch.equal(tensor.unique().as_strided(*inside), part)
    assert found > 200


def test_a_view_that_leaves_the_tensor_is_not_found():
    every_other = Geometry((4,), (2,), 2)
    for view in [Geometry((2,), (1,), 2), Geometry((5,), (2,), 2), Geometry((1,), (2,), 0)]:
        assert strided.packed(view, every_other) is None
