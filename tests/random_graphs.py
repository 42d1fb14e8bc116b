"""Random IR graphs with state, whose values stay whole and small, so that results are exact."""

import contextlib
import math

from kernel_support import Sketch
from wholestep.ir import ops
from wholestep.ir.graph import Role
from wholestep.ir.types import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64
from wholestep.lowering.fusion.ops import stored

_LIMIT = 50


class _TooLargeError(Exception):
    pass


class RandomGraph(Sketch):
    """Axes take their lengths from `sizes`. No value has over `most` elements."""

    def __init__(self, seed, sizes, most, steps=18):
        super().__init__(seed)
        self._sizes, self._most = [self.choice(sizes) for _ in range(3)], most
        self._values, self._state = [], []
        self._values.append(self._fresh(self._shape(self.between(1, 3))))
        favoured = [self.choice(_STEPS) for _ in range(6)]
        for _ in range(self.between(2, steps)):
            x = self.choice(self._values[-2:] if self.between(0, 2) else self._values)
            with contextlib.suppress(_TooLargeError):
                new = self.choice(self.choice([favoured, _STEPS]))(self, x)
                if new is not None and new.size <= most:
                    self._values.append(new)
        self.outputs = [self._values[-1]] * self.between(0, 1)
        self.outputs += [self.choice(self._values) for _ in range(self.between(0, 3))]
        written = [self._state[n] for n in self.random.permutation(len(self._state))]
        written += [self.state(self.choice(self._values).shape) for _ in range(self.between(0, 1))]
        self.updates = {}
        for state in (x for x in written if self.between(0, 5)):
            options = [x for x in (*self._values, *self._state, state) if x.size == state.size]
            self.updates[state] = ops.reshape(self.choice(options), state.shape)

    def _shape(self, rank):
        shape = [self.choice(self._sizes) for _ in range(rank)]
        while math.prod(shape) > self._most:
            shape.pop(0)
        return shape

    def _fresh(self, shape):
        if math.prod(shape) > self._most:
            raise _TooLargeError
        kind = self.between(0, 6)
        if kind == 0:
            return ops.constant(self.random.integers(-4, 5, shape), FLOAT32)
        if kind < 3:
            return self.view(tuple(shape))
        self._state.append(self.state(shape))
        return self._state[-1]

    def _like(self, shape):
        """An earlier value, if one can be given this shape."""
        shape = tuple(shape)
        fitting = [x for x in self._values + self._state if x.size == math.prod(shape)]
        if fitting and self.between(0, 3):
            return ops.reshape(self.choice(fitting), shape)
        return self._fresh(shape)

    def _small(self, x):
        if self.between(0, 3):
            return ops.minimum(ops.maximum(x, -_LIMIT), _LIMIT)
        return ops.rem(x, _LIMIT)

    def _axis(self, x):
        return self.between(0, x.ndim - 1)

    def _region(self, x):
        steps = [self.choice([1, 1, 2, 3]) for _ in x.shape]
        starts = [self.between(0, size - 1) * self.between(0, 1) for size in x.shape]
        return [
            (start, max(len(range(start, size, step)) - self.between(0, 1), 1), step)
            for start, size, step in zip(starts, x.shape, steps, strict=True)
        ]

    def _indices(self, shape):
        return ops.cast(self._like(shape), INT64)

    def combine(self, x):
        other = self._like(size if self.between(0, 4) else 1 for size in x.shape)
        return self._small(self.choice([ops.add, ops.sub, ops.mul, ops.maximum])(x, other))

    def choose(self, x):
        return ops.select(x > self._like(x.shape), x, self._like(x.shape))

    def scale(self, x):
        number = ops.cast(self.argument((), self.choice([FLOAT64, INT64]), Role.NUMBER), FLOAT32)
        return self._small(x * number)

    def retype(self, x):
        return ops.cast(1 - ops.cast(x, self.choice([FLOAT64, INT32, INT64, BFLOAT16])), FLOAT32)

    def count(self, x):
        if x.ndim:
            return self._small(x + ops.cast(ops.positions(x.shape, self._axis(x)), FLOAT32))
        return None

    def hold(self, x):
        return stored(x)

    def transpose(self, x):
        return ops.transpose(x, self.random.permutation(x.ndim).tolist())

    def reshape(self, x):
        shape, left = [], x.size
        for _ in range(self.between(0, 3)):
            shape.append(self.choice([n for n in range(1, min(left, 70) + 1) if left % n == 0]))
            left //= shape[-1]
        return ops.reshape(x, (*shape, left))

    def slice(self, x):
        return ops.slice_region(x, self._region(x))

    def reverse(self, x):
        return ops.reverse(x, [axis for axis in range(x.ndim) if self.between(0, 1)])

    def repeat(self, x):
        x = ops.unsqueeze(x, self.between(0, x.ndim))
        return ops.broadcast(x, [n if n > 1 else self.choice(self._sizes) for n in x.shape])

    def pad(self, x):
        amounts = [[self.choice([0, 0, 1, 2]) for _ in range(3)] for _ in x.shape]
        return ops.pad(x, map(tuple, amounts), self.choice([0, 3, self._like(())]))

    def concat(self, x):
        if not x.ndim:
            return None
        axis, parts = self._axis(x), [x]
        for _ in range(self.choice([1, 1, 2, 5])):
            size = self.choice([1, x.shape[axis]])
            parts.append(self._like(size if a == axis else n for a, n in enumerate(x.shape)))
        return ops.concat([parts[n] for n in self.random.permutation(len(parts))], axis)

    def reduce(self, x):
        axes = [axis for axis in range(x.ndim) if self.between(0, 1)]
        return self._small(ops.reduce(self.choice(["sum", "sum", "max", "min"]), x, axes))

    def centre(self, x):
        axes = self.choice([[-1], [0], range(x.ndim)]) if x.ndim else []
        return self._small(x - ops.reduce(self.choice(["sum", "max"]), x, axes, keep=True))

    def find(self, x):
        if x.ndim:
            found = ops.arg_reduce(self.choice(["min", "max"]), x, self._axis(x))
            return self._small(ops.cast(found, FLOAT32))
        return None

    def scan(self, x):
        kind = self.choice(["sum", "max"])
        return self._small(ops.scan(kind, x, self._axis(x))) if x.ndim else None

    def multiply(self, x):
        if not x.ndim or x.shape[axis := self._axis(x)] > 4000:
            return None
        other = self._like([x.shape[axis], self.choice(self._sizes)])
        if self.between(0, 1):
            return self._small(ops.dot(x, other, ([axis], [0])))
        return self._small(ops.dot(other, x, ([0], [axis])))

    def gather(self, x):
        if not x.ndim:
            return None
        if self.between(0, 1):
            return ops.take_along(x, self._indices(x.shape), self._axis(x))
        return ops.gather(x, [self._indices(self._shape(self.between(0, 1)))], [self._axis(x)])

    def scatter(self, x):
        if not x.ndim:
            return None
        axis, index = self._axis(x), self._indices(self._shape(self.between(0, 1)))
        updates = self._like(ops.gather(x, [index], [axis]).shape)
        # Which update to one place is "set" is unspecified.
        kind = self.choice(["add", "max", "min"]) if index.ndim else "set"
        result = ops.scatter(x, updates, [index], [axis], kind)
        return self._small(result) if kind == "add" else result

    def overwrite(self, x):
        region = self._region(x)
        return ops.update_slice(x, self._like(count for _, count, _ in region), region)

    def overwrite_state(self, x):
        state = self.state([2, *x.shape])
        region = [(self.between(0, 1), 1, 1), *ops.whole_region(x.shape)]
        self._values.append(ops.update_slice(state, ops.unsqueeze(x, 0), region))
        self._state.append(state)


_STEPS = [RandomGraph.combine] * 3 + [
    step for name, step in vars(RandomGraph).items() if callable(step) and name[0] != "_"
]
