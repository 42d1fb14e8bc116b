"""Packs a graph's small inputs and results into a few buffers, since each has a fixed cost."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir import ops
from ...ir.graph import Graph, Input, Role
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.types import Array, DType, TensorType
from ...ir.value import Value, ancestors
from ...ir.verifier import verified

# Two more copies of this many bytes take about as long as handing XLA one more buffer.
MAX_PACKED_BYTES = 8192


class Packed(NamedTuple):
    """Where a tensor lies in a one-dimensional buffer."""

    box: Value
    start: int
    type: TensorType

    def view(self, boxes: Mapping[Value, Array]) -> Array:
        return boxes[self.box][self.start : self.start + self.type.size].reshape(self.type.shape)


def _lay_out(values: Sequence[Value]) -> list[Packed]:
    sizes: collections.Counter[DType] = collections.Counter()
    starts = []
    for value in values:
        starts.append(sizes[value.dtype])
        sizes[value.dtype] += value.size
    boxes = {dtype: ops.placeholder(dtype, (max(size, 1),)) for dtype, size in sizes.items()}
    return [Packed(boxes[x.dtype], start, x.type) for x, start in zip(values, starts, strict=True)]


def is_small(value: Value) -> bool:
    return value.type.nbytes <= MAX_PACKED_BYTES


class PackedGraph:
    """`graph` takes `resident` and `outboxes`, then `inboxes`, `borrowed` and the arguments."""

    def __init__(self, whole: Graph) -> None:
        read = set(ancestors(whole.roots))
        state = whole.inputs_of(Role.STATE)
        arguments = whole.inputs_of(Role.ARGUMENT)
        # Step counters come first, side by side, since they are read and written as one vector.
        written = sorted(filter(is_small, whole.updates), key=lambda x: x.ndim > 0)
        incoming = [*filter(is_small, arguments), *whole.inputs_of(Role.NUMBER)]
        incoming += [x for x in written if x in read]
        self.incoming = dict(zip(incoming, _lay_out(incoming), strict=True))

        small_outputs = list(filter(is_small, whole.outputs))
        outgoing = [*(whole.updates[x] for x in written), *small_outputs]
        places = _lay_out(outgoing)
        self.stored = dict(zip(written, places, strict=False))
        returned = iter(places[len(written) :])
        self.returned = [next(returned) if is_small(x) else None for x in whole.outputs]

        self.inboxes = list(dict.fromkeys(place.box for place in self.incoming.values()))
        self.outboxes = list(dict.fromkeys(place.box for place in places))
        self.resident = [x for x in whole.updates if not is_small(x)]
        self.borrowed = [x for x in state if x not in whole.updates]

        updates = {x: whole.updates[x] for x in self.resident}
        for box in self.outboxes:
            pairs = zip(outgoing, places, strict=True)
            parts = [ops.reshape(x, (x.size,)) for x, place in pairs if place.box is box and x.size]
            updates[box] = ops.concat(parts, 0) if parts else ops.full_like(box, 0)
        inputs = [
            *(Input(x, Role.STATE, "state") for x in (*updates, *self.inboxes, *self.borrowed)),
            *(Input(x, Role.ARGUMENT, "argument") for x in arguments if not is_small(x)),
        ]
        unpacked = {
            x: ops.reshape(ops.narrow(place.box, 0, place.start, x.size), x.shape)
            for x, place in self.incoming.items()
        }
        outputs = [x for x in whole.outputs if not is_small(x)]
        packed = rewrite(Graph(inputs, outputs, updates), Rules(), unpacked)
        self.graph = verified("pack small tensors", packed)
