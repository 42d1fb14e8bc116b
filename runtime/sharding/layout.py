"""Chooses how each input of a graph lies across the devices."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.graph import Graph, Role
from ...ir.types import Shape
from ...ir.value import Value

# Each split tensor costs collectives of its own. The smallest stay whole, up to this much of all.
_WHOLE_SHARE = 0.01


class Layout(NamedTuple):
    shape: Shape
    axis: int | None
    """The axis that is split. None puts the whole tensor on every device."""
    stored: Shape
    """`shape`, with that axis padded until it divides. The program slices the padding off."""


def _split(value: Value, axis: int, devices: int) -> Layout:
    stored = list(value.shape)
    stored[axis] += -stored[axis] % devices
    return Layout(value.shape, axis, tuple(stored))


def _least_padded(value: Value, devices: int) -> Layout:
    axis = min(range(value.ndim), key=lambda axis: -value.shape[axis] % devices / value.shape[axis])
    return _split(value, axis, devices)


def _largest_kept_whole(state: Sequence[Value]) -> int:
    """The bytes of the largest unsplit tensor. A weight and its moments so get one layout."""
    totals: collections.Counter[int] = collections.Counter()
    for value in state:
        totals[value.type.nbytes] += value.type.nbytes
    allowed, largest = _WHOLE_SHARE * totals.total(), 0
    for nbytes in sorted(totals):
        allowed -= totals[nbytes]
        if allowed < 0:
            break
        largest = nbytes
    return largest


def choose_layouts(graph: Graph, devices: int, split_state: bool) -> dict[Value, Layout]:
    layouts = {x.value: Layout(x.value.shape, None, x.value.shape) for x in graph.inputs}
    arguments = [x for x in graph.inputs_of(Role.ARGUMENT) if x.ndim and x.size]
    for value in arguments:
        if value.shape[0] == arguments[0].shape[0]:
            layouts[value] = _split(value, 0, devices)
    if split_state:
        state = graph.inputs_of(Role.STATE)
        small = _largest_kept_whole(state)
        large = (x for x in state if x.size > 1 and x.type.nbytes > small)
        layouts |= {value: _least_padded(value, devices) for value in large}
    return layouts
