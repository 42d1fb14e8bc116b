"""A stable `argsort`: short rows by counting what comes before each key, long ones by radix."""

from __future__ import annotations

import numpy as np

from ....ir import ops
from ....ir.passes.rewrite import Rules
from ....ir.types import INT32, INT64, DType, is_complex
from ....ir.value import Value
from ...fusion.index import Axis
from ...fusion.kernels import LINE_AXES, Library
from ...fusion.passes.sorting import sort_keys
from .builder import Register
from .elementwise import register_type
from .entry import KernelWriter

rules = Rules()
_SHORT_ROW = 64
_BUCKETS = 256
_CYCLES_PER_KEY = 30


def is_claimed(node: Value) -> bool:
    if node.op != "argsort":
        return False
    return node.ndim == 2 and node.attrs["axis"] == 1 and node.operands[0].dtype in (INT32, INT64)


@rules("argsort")
def _on_rows_of_integers(node: Value) -> Value | None:
    (x,), axis = node.operands, node.attrs["axis"]
    if not x.size:
        return ops.full_like(node, 0)
    if is_claimed(node) or is_complex(x.dtype):
        return None
    keys = ops.move_axis(sort_keys(x), axis, -1)
    order = ops.argsort(ops.reshape(keys, (x.size // x.shape[axis], x.shape[axis])), 1)
    return ops.move_axis(ops.reshape(order, keys.shape), -1, axis)


class Sort(KernelWriter[Library]):
    def write(self) -> None:
        f, (keys,), (result,) = self.f, self.kernel.operands, self.kernel.results
        (rows, length), dtype = keys.shape, self.kernel.node.operands[0].dtype
        base, self.scratch_bytes = register_type(dtype), 3 * length * INT64.itemsize
        tasks = self.machine.tasks_for(rows * length * _CYCLES_PER_KEY)
        span = self.span(Axis(LINE_AXES[0], rows), self.kernel.extents)
        with self.own_share(span.count(), rows, tasks) as share, f.loop(*share) as number:
            row = span.position(number.counter)
            source, order = (
                self.pointers[view.buffer].at(row * view.strides[0] + view.offset, element)
                for view, element in ((keys, base), (result, "i64"))
            )
            with f.loop(0, length) as loop:
                key = source.at(loop.counter * keys.strides[1], base).load(base)
                self.scratch.at(loop.counter, base).store(key)
            if length == 1:
                order.store(f.constant(0))
            elif length <= _SHORT_ROW:
                self._by_counting(order, base, length)
            else:
                self._by_radix(order, dtype, length)

    def _by_counting(self, order: Register, base: str, length: int) -> None:
        others, places = self.scratch.load(base, length), self.f.counting(length)
        with self.f.loop(0, length) as loop:
            key = self.scratch.at(loop.counter, base).load(base)
            is_earlier = places.convert("trunc", "i32") < loop.counter.convert("trunc", "i32")
            is_before = (others < key) | (others.compare("eq", key) & is_earlier)
            rank = is_before.convert("zext", "i32").reduce("add")
            order.at(rank.convert("zext", "i64"), "i64").store(loop.counter)

    def _by_radix(self, order: Register, dtype: DType, length: int) -> None:
        """Each byte's pass swaps two buffers. The passes are even in number, so `order` is last."""
        f, base = self.f, register_type(dtype)
        starts = f.allocate("i64", _BUCKETS)
        spare_keys, spare_order = (self.scratch.at(n * length, "i64") for n in (1, 2))
        with f.loop(0, length) as loop:
            order.at(loop.counter, "i64").store(loop.counter)
        sides = [self.scratch, order, spare_keys, spare_order]
        with f.loop(0, dtype.itemsize * 8, 8, sides) as byte:
            keys, places, next_keys, next_places = byte.carried

            def start_of(key: Register) -> Register:
                unsigned = key ^ np.iinfo(dtype).min
                wide = unsigned if base == "i64" else unsigned.convert("zext", "i64")
                return starts.at(wide.apply("lshr", byte.counter) & (_BUCKETS - 1), "i64")

            with f.loop(0, _BUCKETS) as loop:
                starts.at(loop.counter, "i64").store(f.constant(0))
            with f.loop(0, length) as loop:
                count = start_of(keys.at(loop.counter, base).load(base))
                count.store(count.load("i64") + 1)
            with f.loop(0, _BUCKETS, carried=[f.constant(0)]) as loop:
                start = starts.at(loop.counter, "i64")
                following = loop.carried[0] + start.load("i64")
                start.store(loop.carried[0])
                loop.carried = [following]
            with f.loop(0, length) as loop:
                key = keys.at(loop.counter, base).load(base)
                start = start_of(key)
                place = start.load("i64")
                start.store(place + 1)
                next_keys.at(place, base).store(key)
                next_places.at(place, "i64").store(places.at(loop.counter, "i64").load("i64"))
            byte.carried = [next_keys, next_places, keys, places]
