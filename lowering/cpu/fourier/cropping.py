"""Cuts each transform to the modes that are read, and to those that are not known to be zero.

A spectral layer keeps a few modes of a transform, and pads them with zeros for the inverse. A
forward sweep finds the box outside which a value is zero, and a backward sweep the box of it that
is read. The graph is then built again, with each value cut to what the two boxes share.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from ....ir import ops, traits
from ....ir.graph import Graph
from ....ir.source import built_at
from ....ir.value import Value, apply
from .lengths import transform, weigh_mirrored

Box = tuple[range, ...]
"""For each axis, the positions that lie in it. It is empty if any of those ranges is."""
_KEEP_ZEROS = "real", "imag", "complex", "neg", "add", "sub", "cast"


def lower_transforms(graph: Graph) -> Graph:
    """Replaces each `fft`."""
    if not any(node.op == "fft" for node in graph.nodes):
        return graph
    boxes = {entry.value: _whole(entry.value) for entry in graph.inputs}
    for node in graph.nodes:
        boxes[node] = _not_zero(node, boxes)
    read = {root: _whole(root) for root in graph.roots}
    read_as_complex, shown = set(graph.roots), set(graph.roots)
    for node in reversed(graph.nodes):
        # Only a transform is blind to the sign of a zero. What others see is computed as it was.
        if node in shown and node.op != "fft":
            boxes[node] = _whole(node)
        if not _can_crop(node) or (node in shown and node.op != "fft"):
            shown.update(node.operands)
        if _can_crop(node):
            boxes[node] = _shared(boxes[node], read[node])
        for position, x in enumerate(node.operands):
            box = _shared(_operand_box(node, position, boxes[node]), _whole(x))
            read[x] = _around([box, read.get(x, box)])
        read_as_complex.update(node.operands if node.op != "real" else ())
    cropped = _Cropped(graph, boxes)
    for node in graph.nodes:
        with built_at(node.source):
            cropped.add(node, node in read_as_complex)
    return graph.map_roots(lambda root: cropped.part(root, _whole(root)))


def _whole(x: Value) -> Box:
    return tuple(map(range, x.shape))


def _shared(a: Box, b: Box) -> Box:
    return tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )


def _around(boxes: list[Box]) -> Box:
    """The least box that holds them all."""
    sides = zip(*(filter(all, boxes) if any(map(all, boxes)) else boxes[:1]), strict=True)
    return tuple(range(min(x.start for x in side), max(x.stop for x in side)) for side in sides)


def _shifted(box: Box, amounts: Iterable[int]) -> Box:
    return tuple(range(x.start + n, x.stop + n) for x, n in zip(box, amounts, strict=True))


def _within(box: Box, outer: Box) -> ops.Region:
    return tuple((x.start - y.start, len(x), 1) for x, y in zip(box, outer, strict=True))


def _can_crop(node: Value) -> bool:
    """Whether a box of it follows from a box of each operand."""
    if node.op in ("slice", "update_slice"):
        return all(step == 1 for _, _, step in node.attrs["region"])
    if node.op == "pad":
        has_gaps = any(between for _, _, between in node.attrs["padding"])
        fill = ops.uniform_constant(node.operands[1])
        return not has_gaps and fill is not None and not any(fill.tobytes())
    return bool(node.ndim) and (node.op in traits.ELEMENTWISE or node.op in ("transpose", "fft"))


def _offsets(node: Value, position: int) -> list[int]:
    """Where an operand's first element lies in the result."""
    if node.op == "slice":
        return [-start for start, _, _ in node.attrs["region"]]
    if node.op == "pad" or (node.op, position) == ("update_slice", 1):
        return [entry[0] for entry in node.attrs["padding" if node.op == "pad" else "region"]]
    return [0] * node.ndim


def _operand_box(node: Value, position: int, box: Box) -> Box:
    """What a box of the result is computed from. It may reach outside the operand."""
    x = node.operands[position]
    if not _can_crop(node) or not x.ndim:
        return _whole(x)
    if node.op == "transpose":
        return tuple(box[axis] for axis in ops.inverse_order(node.attrs["order"]))
    if node.op == "fft":
        return (*box[:-1], range(x.shape[-1] if box[-1] else 0))
    return _shifted(box, (-n for n in _offsets(node, position)))


def _not_zero(node: Value, boxes: dict[Value, Box]) -> Box:
    if node.op == "broadcast" and ops.uniform_constant(node) == 0:
        return (range(0),) * node.ndim
    if not _can_crop(node):
        return _whole(node)
    first = boxes[node.operands[0]]
    if node.op == "transpose":
        return tuple(first[axis] for axis in node.attrs["order"])
    if node.op == "fft":
        return (*first[:-1], range(node.shape[-1] if first[-1] else 0))
    sources = [(position, x) for position, x in enumerate(node.operands) if x.ndim]
    if node.op == "mul" and (factor := ops.uniform_constant(node.operands[1])) is not None:
        sources = sources[:1] if math.isfinite(abs(factor)) else []
    elif node.op in traits.ELEMENTWISE and node.op not in _KEEP_ZEROS:
        sources = []
    placed = [_shifted(boxes[x], _offsets(node, position)) for position, x in sources]
    return _shared(_around(placed), _whole(node)) if placed else _whole(node)


class _Cropped:
    """The new graph. It holds the box of each old value, and takes the rest to be zero."""

    def __init__(self, graph: Graph, boxes: dict[Value, Box]) -> None:
        self._boxes, self._held = boxes, {entry.value: entry.value for entry in graph.inputs}

    def part(self, x: Value, box: Box) -> Value:
        if box == self._boxes[x] and x in self._held:
            return self._held[x]
        if not all(inside := _shared(box, self._boxes[x])):
            return ops.full(tuple(map(len, box)), 0, x.dtype)
        amounts = (
            (a.start - b.start, b.stop - a.stop, 0) for a, b in zip(inside, box, strict=True)
        )
        return ops.pad(ops.slice_region(self._held[x], _within(inside, self._boxes[x])), amounts)

    def add(self, node: Value, is_read_as_complex: bool) -> None:
        if not _can_crop(node):
            whole = tuple(self.part(x, _whole(x)) for x in node.operands)
            if all(self._boxes[node]) or node.op != "broadcast":
                self._held[node] = node.with_operands(whole)
        elif all(box := self._boxes[node]):
            if node.op == "fft":
                self._held[node] = self._fft(node, box, is_read_as_complex)
            else:
                self._held[node] = self._build(node, box)

    def _build(self, node: Value, box: Box) -> Value:
        def operand(position: int, box: Box = box) -> Value:
            return self.part(node.operands[position], _operand_box(node, position, box))

        if node.op in ("slice", "pad"):
            return operand(0)
        if node.op == "update_slice":
            written = _shared(box, _shifted(_whole(node.operands[1]), _offsets(node, 1)))
            if not all(written):
                return operand(0)
            return ops.update_slice(operand(0), operand(1, written), _within(written, box))
        return apply(node.op, *map(operand, range(len(node.operands))), **node.attrs)

    def _fft(self, node: Value, box: Box, is_read_as_complex: bool) -> Value:
        (x,), kind, length = node.operands, node.attrs["kind"], node.attrs["length"]
        given = self._boxes[x][-1]
        lines, place = self.part(x, (*box[:-1], given)), (length, given.start)
        is_half = kind == "ifft" and length % 2 == 0 and given.stop <= length // 2 + 1
        if is_half and not is_read_as_complex:  # So eager computes the gradient of an `rfft`.
            real = transform("irfft", weigh_mirrored(lines, *place, 0.5), *place, box[-1])
            return ops.cast(real, node.dtype)
        return transform(kind, lines, *place, box[-1])
