"""The gradients of pooling, in which each input position gathers from the windows that cover it."""

from __future__ import annotations

import functools
import itertools
import math

from ....ir import ops
from ....ir.ops.window import Phase
from ....ir.passes.rewrite import Rules
from ....ir.types import strides_of
from ....ir.value import Value
from ..ops import mosaic

rules = Rules()
# The graph grows with the taps, so a larger window is left to the reference expansion.
_MAX_TAPS = 27


@rules("max_pool_grad", "sum_pool_grad")
def _gather_from_windows(node: Value) -> Value | None:
    window, (grad, *chosen) = node.attrs["window"], node.operands
    if max(math.prod(window.size), math.prod(window.stride)) > _MAX_TAPS or not grad.size:
        return None
    first = node.ndim - len(window.size)
    parts = {}
    for own in window.phases(node.shape[first:]):
        shape = (*node.shape[:first], *(phase.positions for phase in own))
        terms = []
        for taps in itertools.product(*(phase.taps for phase in own)):
            starts = [phase.window_of(tap) for phase, tap in zip(own, taps, strict=True)]
            term = _shifted(grad, starts, shape)
            if chosen:
                is_winner = ops.eq(_shifted(chosen[0], starts, shape), _flat_positions(own, node))
                term = ops.select(is_winner, term, 0)
            terms.append(term)
        region = (*[(0, 1)] * first, *((phase.residue, phase.stride) for phase in own))
        parts[region] = functools.reduce(ops.add, terms or [ops.full(shape, 0, node.dtype)])
    return mosaic(parts, node.shape)


def _shifted(x: Value, starts: list[int], shape: tuple[int, ...]) -> Value:
    """The box of `shape` that begins at `starts` in `x`, with zeros where it reaches outside."""
    starts = [0] * (x.ndim - len(starts)) + starts
    sizes = zip(starts, shape, x.shape, strict=True)
    return ops.pad(x, [(-start, start + count - size, 0) for start, count, size in sizes])


def _flat_positions(own: tuple[Phase, ...], node: Value) -> Value:
    rank = len(own)
    terms = (
        ops.along(ops.iota(phase.positions) * phase.stride + phase.residue, axis, rank) * unit
        for axis, (phase, unit) in enumerate(zip(own, strides_of(node.shape[-rank:]), strict=True))
    )
    return functools.reduce(ops.add, terms)
