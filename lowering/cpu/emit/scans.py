"""Running sums, products and extremes, one element after another.

Floats accumulate in float64, as in PyTorch. So a running sum of probabilities never decreases.
"""

from __future__ import annotations

import math

from ....ir.passes.rewrite import Rules
from ....ir.types import FLOAT64, ceil_div, is_complex, is_float
from ....ir.value import Value, apply
from ...fusion.index import Axis
from ...fusion.kernels import LINE_AXES, Library
from ...fusion.ops import stored
from .builder import Register, product
from .elementwise import combine, compute, from_memory, memory_type, to_memory
from .entry import KernelWriter

rules = Rules()
_COLUMNS = 16  # Scanned side by side, as the lanes of one vector.


@rules("scan")
def _on_dense_memory(node: Value) -> Value | None:
    (x,) = node.operands
    if x.op == "stored" or is_complex(x.dtype):
        return None
    return apply("scan", stored(x), **node.attrs)


class Scan(KernelWriter[Library]):
    def write(self) -> None:
        f, axis, shape = self.f, self.kernel.node.attrs["axis"], self.kernel.node.shape
        lines = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        outer, along, inner = map(Axis, LINE_AXES, lines)
        self.length, self.inner, extents = along.size, inner.size, self.kernel.extents
        rows, self.stop = self.span(outer, extents), self.span(along, extents, False).count()
        strips = (self.span(inner, extents, False).count() + (_COLUMNS - 1)) // _COLUMNS
        most, (whole, rest) = (
            outer.size * ceil_div(inner.size, _COLUMNS),
            divmod(inner.size, _COLUMNS),
        )
        units, tasks = (
            product([rows.count(), strips]),
            self.machine.tasks_for(most * along.size * 4),
        )
        with self.own_share(units, most, tasks) as share, f.loop(*share) as loop:
            strip = loop.counter % strips
            start = (
                rows.position(loop.counter // strips) * (along.size * inner.size) + strip * _COLUMNS
            )
            if whole:
                with f.when(strip < whole):
                    self._strip(start, _COLUMNS)
            if rest:
                with f.when(strip.compare("eq", whole)):
                    self._strip(start, rest)

    def _strip(self, start: Register, lanes: int) -> None:
        dtype, kind = self.kernel.node.dtype, self.kernel.node.attrs["kind"]
        base, wide = memory_type(dtype), FLOAT64 if is_float(dtype) else dtype
        source, target = (
            self.pointers[view.buffer].at(start + view.offset, base)
            for view in (*self.kernel.operands, *self.kernel.results)
        )

        def advance(offset: Register | int, total: Register | None) -> Register:
            term = from_memory(source.at(offset, base).load(base, lanes), dtype)
            term = term if wide == dtype else compute("cast", wide, dtype, term)
            total = term if total is None else combine(kind, wide, total, term)
            result = total if wide == dtype else compute("cast", dtype, wide, total)
            target.at(offset, base).store(to_memory(result, dtype))
            return total

        first = advance(0, None)
        if self.length > 1:
            with self.f.loop(1, self.stop, carried=[first]) as loop:
                loop.carried = [advance(loop.counter * self.inner, loop.carried[0])]
