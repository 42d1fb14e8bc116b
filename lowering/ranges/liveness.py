"""Finds the padding that no result depends on, so that kernels can stop short of it.

A forward sweep finds the sums whose last terms are all masked, and a backward sweep the box of each
value that something reads. A mask that only fills what nothing reads is then dropped. Each sweep
may give a larger box than it could, which costs time and never changes a result.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...ir import ops, traits
from ...ir.graph import Graph
from ...ir.ops.attention import operand_names
from ...ir.ops.contraction import free_axes
from ...ir.patterns import producer
from ...ir.sizes import Formula, Size
from ...ir.types import is_float
from ...ir.value import Value
from . import boxes
from .arrays import neutral
from .ops import SIZED, Box, has_run_time_sizes, leaves_of, numbers_of

_PRODUCTS = "dot", "padded_dot"
_INFINITE = float("inf"), float("-inf")


@dataclass(frozen=True)
class Liveness:
    needed: dict[Value, Box] = field(default_factory=dict)
    """The elements of a value that have to be computed. Computing more does no harm."""
    terms: dict[Value, Box] = field(default_factory=dict)
    """The terms that a kernel must keep to: along the axes of a reduction's operand, of a product's
    left operand or of a scatter's updates, or along attention's batch, queries and keys."""
    numbers: dict[Formula, Value] = field(default_factory=dict)
    """The inputs that hold the leaves of the sizes."""


class _Filled(NamedTuple):
    """Each element outside `box` is `number`."""

    number: Any
    box: Box


def find_liveness(graph: Graph, stops_short: Container[str]) -> tuple[Graph, Liveness]:
    """The graph for kernels that keep to its liveness, in which sized ops have no numbers.

    `stops_short` has the ops whose kernels can leave out terms.
    """
    if not has_run_time_sizes(graph):
        return graph, Liveness()
    numbers = {k: v for x in graph.nodes if x.op in SIZED for k, v in numbers_of(x).items()}

    def at_run_time(box: Box) -> Box:
        named = (x for x in box if isinstance(x.extent, Size))
        return tuple(x for x in named if numbers.keys() >= {*leaves_of([x.extent])})

    terms, filled = dict[Value, Box](), dict[Value, _Filled]()
    for node in graph.nodes:
        if (found := _filled(node, filled)) is not None and found.box:
            filled[node] = found
        if node.op in stops_short:
            terms[node] = at_run_time(_terms(node, filled))
    needed: dict[Value, Box] = dict.fromkeys(graph.roots, ())
    for node in reversed(graph.nodes):
        for position, x in enumerate(node.operands):
            box = _read(node, position, needed[node], terms.get(node, ())) if x.ndim else ()
            needed[x] = boxes.union(needed.get(x, box), box)

    live, new = Liveness(numbers=numbers), {entry.value: entry.value for entry in graph.inputs}
    for node in graph.nodes:
        made = new[node] = _rebuilt(node, [new[x] for x in node.operands], needed[node])
        if node.op in ("mask", "trim") and made is new[node.operands[0]]:
            continue
        live.needed[made], live.terms[made] = at_run_time(needed[node]), terms.get(node, ())
    return graph.map_roots(new.__getitem__), live


def _rebuilt(node: Value, operands: list[Value], needed: Box) -> Value:
    attrs = node.attrs
    if node.op == "trim":
        return operands[0]
    if node.op in SIZED:
        operands = operands[: 2 if node.op == "mask" else 1]
    if node.op == "mask":
        if not (box := tuple(x for x in attrs["box"] if not boxes.implies(needed, x))):
            return operands[0]
        attrs = attrs | {"box": box}
    if node.op in traits.ATTENTION and operand_names(node)[-1] == "bias":
        fill = ops.uniform_constant(operands[-1])
        operands = operands[:-1] if fill is not None and fill == 0 else operands
    return Value(node.op, tuple(operands), attrs, node.type, node.parts, node.source)


def _shared_axes(node: Value, position: int) -> dict[int, int]:
    """The axes of an operand that are axes of the result, position for position."""
    x, attrs = node.operands[position], node.attrs
    if node.op == "transpose":
        return {axis: new for new, axis in enumerate(attrs["order"])}
    if node.op == "reduce":
        return {a: n for n, a in enumerate(a for a in range(x.ndim) if a not in attrs["axes"])}
    if node.op in _PRODUCTS:
        pairs = attrs["contract"], attrs["batch"]
        free, batch = free_axes(x.ndim, position, *pairs), attrs["batch"][position]
        first = node.ndim - len(free) if position else len(batch)
        return {a: n for n, a in (*enumerate(batch), *enumerate(free, first))}
    if node.op == "gather" and position:
        return {axis: axis for axis in range(x.ndim)}
    if node.op in ("gather", "scatter") and position == (node.op == "scatter"):
        whole, listed = node.operands[0], node.operands[-1].ndim
        rest = list(enumerate((a for a in range(whole.ndim) if a not in attrs["axes"]), listed))
        return dict(rest) if position else {a: n for n, a in rest}
    if node.op == "windows":
        first, rank = attrs["first"], len(attrs["sliding"])
        return {a: a + rank * (a >= first) for a in range(x.ndim) if not first <= a < first + rank}
    if node.op == "take" and position:
        return {0: attrs["axis"]}
    if node.op in ("scan", "argsort", "take"):
        return {a: a for a in range(x.ndim) if a != attrs["axis"]}
    if node.op in ("reverse", "mix"):
        return {a: a for a in range(x.ndim) if a not in attrs["axes"]}
    keeps_axes = node.op in traits.ELEMENTWISE or node.op in traits.KEEPS_AXES
    if keeps_axes or node.op in ("broadcast", "stored") or (node.op, position) == ("scatter", 0):
        return {a: a for a, size in enumerate(x.shape) if size == node.shape[a]}
    return {}


def _placement(node: Value, position: int) -> list[tuple[int, int]] | None:
    """The start and the step of each axis of an operand that is a part of the result."""
    if node.op == "pad":
        return [(before, between + 1) for before, _, between in node.attrs["padding"]]
    if node.op == "update_slice" and position:
        return [(start, step) for start, _, step in node.attrs["region"]]
    if node.op == "concat":
        axis = node.attrs["axis"]
        start = sum(x.shape[axis] for x in node.operands[:position])
        return [(start * (a == axis), 1) for a in range(node.ndim)]
    return node.attrs["regions"][position] if node.op == "mosaic" else None


def _read(node: Value, position: int, needed: Box, terms: Box) -> Box:
    """The box of an operand that the node reads, to compute the `needed` box of its result."""
    x, attrs = node.operands[position], node.attrs
    if node.op == "reshape":
        return boxes.reshaped(needed, node.shape, x.shape)
    if node.op == "pack":
        sizes = enumerate(zip(x.shape, attrs["extents"], strict=True))
        return sum((boxes.limit(axis, 1, size, extent) for axis, (size, extent) in sizes), ())
    if node.op in traits.ATTENTION:
        name = operand_names(node)[position]
        axes = {0: 0, 1: 2, 2: 3} if name == "bias" else {0: 0, 1 + (name in ("key", "value")): 2}
        return boxes.moved(terms, axes) if name != "bias" or x.ndim == 4 else ()
    if node.parts or producer(node) is not node:
        return ()
    shared = _shared_axes(node, position)
    found = boxes.moved(needed, {new: old for old, new in shared.items()})
    others = [axis for axis in range(x.ndim) if axis not in shared]
    if node.op == "slice":
        for axis in others:
            start, count, step = attrs["region"][axis]
            found += boxes.of_slice(needed, axis, count, start, step, x.shape[axis])
    elif others and (placement := _placement(node, position)) is not None:
        for axis in others:
            found += boxes.in_slice(needed, axis, x.shape[axis], *placement[axis], node.shape[axis])
    elif node.op == "windows":
        for axis, sliding, start in zip(others, attrs["sliding"], attrs["starts"], strict=True):
            count, step, taps, gap = sliding
            last = start + max((taps - 1) * gap, 0)
            if step > 0:
                reach = last + (boxes.extent_along(needed, axis, count) - 1) * step + 1
                found += boxes.limit(axis, 1, x.shape[axis], reach)
    elif node.op == "scan":
        (axis,) = others
        length = x.shape[axis]
        found += boxes.limit(axis, 1, length, boxes.extent_along(needed, axis, length))
    elif node.op in ("mask", "trim", "take") and not position:
        return boxes.intersection(found, attrs["box"])
    elif node.op in _PRODUCTS:
        contract = attrs["contract"]
        found += boxes.moved(terms, dict(zip(contract[0], contract[position], strict=True)))
    elif node.op == "reduce" or position:
        found += terms
    return boxes.in_order(found)


def _filled(node: Value, known: dict[Value, _Filled]) -> _Filled | None:
    found = [known.get(x) for x in node.operands]
    if node.op == "mask":
        if (fill := ops.uniform_constant(node.operands[1])) is None:
            return None
        inner = found[0].box if found[0] is not None and found[0].number == fill else ()
        return _Filled(fill.item(), boxes.intersection(inner, node.attrs["box"]))
    if not found or (first := found[0]) is None:
        return None
    if node.op == "reshape":
        return first._replace(box=boxes.reshaped(first.box, node.operands[0].shape, node.shape))
    if node.op == "cast":
        is_kept = first.number == 0 or (is_float(node.dtype) and first.number in (1, *_INFINITE))
    elif node.op == "pad":
        is_kept = ops.uniform_constant(node.operands[1]) == first.number
    elif node.op in ("mul", "concat", "mix"):
        is_kept = all(x is not None and x.number == 0 for x in found)
    else:
        is_kept = node.op in traits.VIEW or node.op == "stored"
    if not is_kept:
        return None
    box = boxes.moved(first.box, _shared_axes(node, 0))
    for position, other in enumerate(found[1:], 1):
        if other is not None:
            box = boxes.union(box, boxes.moved(other.box, _shared_axes(node, position)))
    return first._replace(box=box)


def _terms(node: Value, filled: dict[Value, _Filled]) -> Box:
    def unless(number: Any, x: Value, axes: dict[int, int]) -> Box:
        """The box along `axes` outside which `x` is `number`."""
        found = filled.get(x)
        return () if found is None or found.number != number else boxes.moved(found.box, axes)

    attrs = node.attrs
    if node.op in traits.ATTENTION:
        named = dict(zip(operand_names(node), node.operands, strict=True))
        sizes = (*named["query"].shape[::2], named["key"].shape[2])
        pairs = enumerate(zip(sizes, attrs.get("extents", sizes), strict=True))
        box = sum((boxes.limit(axis, 1, size, extent) for axis, (size, extent) in pairs), ())
    elif node.op in _PRODUCTS:
        # Zeros on one side are not enough, since they may meet a NaN on the other.
        (a, b), (left, right) = node.operands, attrs["contract"]
        as_left = dict(zip(right, left, strict=True))
        box = boxes.union(unless(0, a, {axis: axis for axis in left}), unless(0, b, as_left))
    elif node.op == "reduce":
        axes = {axis: axis for axis in attrs["axes"]}
        box = unless(neutral(attrs["kind"], node.dtype), node.operands[0], axes)
    elif attrs["combine"] == "set":
        box = ()
    else:
        listed = {axis: axis for axis in range(node.operands[-1].ndim)}
        box = unless(neutral(attrs["combine"], node.dtype), node.operands[1], listed)
    return box
